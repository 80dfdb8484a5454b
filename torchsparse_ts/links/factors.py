"""Hidden factors: common causes of several series, which would otherwise pass for links among them.

If sparse edges and a few factors make the series' surprises, their precision is a sparse matrix less one of
low rank (Chandrasekaran, Parrilo and Willsky, 2012). So the factors are a robust low-rank fit to the z of the
partial correlations, in which no edge counts for much.
"""

from dataclasses import dataclass

import torch
from scipy import special, stats
from torch import Tensor

from torchsparse_ts.core.loss import TINY
from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.links.controls import Controls, fading_in

HUBER = 3.0  # No pair pulls on the factors by more than this z.
# A pair counts as tied as its |z| crosses a span. The first shows weak factors of many series. The second
# ignores noise, and shows strong factors of a few.
TIES = (0.0, HUBER), (1.5, 4.0)
# A factor fades in over this span of `_breadth`. Three series that are all tied are left to the edges.
BREADTH = 1.0, 1.5
SERIES_PER_FACTOR = 3  # With fewer, factors would fit any correlations.
STEPS = 30


@dataclass(frozen=True, eq=False)
class HiddenFactors:
    """The factors' scores are `weights` (k, series) times the series, and count by their `shares` (k,).

    `loadings` (k, series) are the correlations of the surprises with the scores. `beyond` (series, series) is
    the |z| of each partial correlation that the factors leave.
    """

    weights: Tensor
    shares: Tensor
    loadings: Tensor
    beyond: Tensor

    @classmethod
    def of(cls, surprises: Tensor, count: int | None = None) -> "HiddenFactors":
        """Those that the `surprises` (series, n) show, with 0 in their gaps; or the best `count` factors."""
        unit = _normal_scores(surprises)
        correlation = unit @ unit.T
        n = max(1, int(surprises.any(0).sum()))
        # This ridge turns partial correlations into plain ones as the series come to outnumber the rows.
        ridge = DEPENDENT**0.5 + (len(unit) / n) ** 2
        z, spread = _partial_z(correlation, n, ridge)
        # Plain correlations of noise have a skewed spectrum (Marchenko and Pastur, 1967).
        by_chance = 2 * len(unit) / n**0.5 / HUBER * ridge / (1 + ridge)
        factors = z.new_zeros(len(z), 0)
        shares: list[float] = []
        explained = torch.zeros_like(z)
        while len(shares) < (len(z) // SERIES_PER_FACTOR if count is None else count):
            common = factors @ factors.T
            left = (z - common).fill_diagonal_(0)
            share = float(fading_in(_breadth(left) - by_chance, BREADTH)) if count is None else 1.0
            if not share:
                break
            shares.append(min([share, *shares]))
            leading = torch.linalg.eigh(left.clamp(-HUBER, HUBER)).eigenvectors[:, -1:]
            factors = _robust_fit(z, torch.cat([factors, leading], 1))
            explained += shares[-1] * (factors @ factors.T - common)
        weights = factors.T * spread
        covariance = weights @ correlation
        loadings = covariance / (covariance * weights).sum(1, keepdim=True).sqrt().clamp_min(TINY)
        per_unit = surprises.norm(dim=1).reciprocal().nan_to_num(posinf=0.0)
        return cls(weights * per_unit, z.new_tensor(shares), loadings, (z - explained).abs())

    def lags(self, values: Tensor, memory: int) -> Controls:
        """The scores' lags, as controls of every series in `values` (T, series)."""
        scores = self.weights.to(values.device) @ (values - values.mean(0)).T
        columns = torch.cat([scores[:, memory - lag : -lag] for lag in range(1, memory + 1)])
        shares = self.shares.to(values.device).repeat(memory)
        return Controls(columns.expand(values.shape[1], -1, -1), shares.expand(values.shape[1], -1))


def _normal_scores(surprises: Tensor) -> Tensor:
    """From ranks, so that heavy tails make no correlation look sharper than it is. Each row has length 1."""
    ranks = stats.rankdata(surprises.numpy(), axis=1)
    scores = torch.from_numpy(special.ndtri(ranks / (surprises.shape[1] + 1))) * (surprises != 0)
    return torch.nn.functional.normalize(scores, eps=TINY)


def _partial_z(correlation: Tensor, n: int, ridge: float) -> tuple[Tensor, Tensor]:
    """The z of each partial correlation from `n` rows, and each series' spread in the precision."""
    precision = torch.linalg.inv(correlation + ridge * torch.eye(len(correlation), device=correlation.device))
    spread = (precision @ correlation * precision).sum(1).clamp_min(DEPENDENT).sqrt()
    return (-precision * n**0.5 / torch.outer(spread, spread)).fill_diagonal_(0), spread


def _breadth(z: Tensor) -> Tensor:
    """The sum of the largest and least eigenvalues of the ties among the series.

    It is m − 2 if m series are all tied. It is about 0 for noise, and for a chain, a star or any other tree.
    """
    spectra = torch.linalg.eigvalsh(torch.stack([z.sign() * fading_in(z.abs(), span) for span in TIES]))
    return (spectra[:, -1] + spectra[:, 0]).max()


def _robust_fit(z: Tensor, factors: Tensor) -> Tensor:
    """G (series, k) such that GGᵀ fits `z` off its diagonal under Huber's loss, by subspace iteration."""
    for _ in range(STEPS):
        common = factors @ factors.T
        image = (common + (z - common).clamp(-HUBER, HUBER).fill_diagonal_(0)) @ torch.linalg.qr(factors).Q
        directions, sizes, _ = torch.linalg.svd(image, full_matrices=False)
        factors = directions * sizes.sqrt()
    return factors
