"""A first sparse estimate, which stands in for the unknown β⁰ at the centre of the paper's ball."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.devices import nanmedian
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.power import power_iteration, unit
from torchsparse_ts.pca.panel import PreparedPanel, rms

# Starts use this many columns of high variance, or so few that covary closely.
GROUP, TIGHT_GROUP = 32, 8
# Enough to separate eigenvalues that differ by a third; the thresholded steps do the rest.
START_POWER_STEPS = 10
# Means of this many rows cut the variance of white noise eightfold, and keep most of an AR(0.85) factor.
SMOOTHING_WINDOW = 8
# The search for a correlated group tries this many columns, so that its cost is linear in p.
MAX_PROBES = 512
# The pilot only places a ball, so it may stop early; a few supports cycle and never settle.
PILOT_TOL = 1e-3
PILOT_MAX_ITER = 50
# Weaker factors lend a start more variance than independent noise would. Any weight from 1.5 to 3 gave
# the same accuracy in simulations, and 1 was worse.
OVERFIT_WEIGHT = 2.0
# Scores are limited to this many median absolute values (2.7 σ), so that a few rows are no evidence.
SCORE_CLIP = 4.0
# The shares of columns with a loading that are tried, and the log-likelihood that all of them may lose by.
LOADED_SHARES, DENSE_ALLOWANCE = (1.0, 0.8, 0.6, 0.4, 0.2, 0.1, 0.03, 0.01), 2.0


class InitialEstimate(NamedTuple):
    """Unit directions v (..., p), and what is known about each (...)."""

    direction: Tensor
    variance: Tensor  # q = vᵀΣ̂v
    noise_level: Tensor  # s², the variance of an entry of Σ̂v off the support
    size: Tensor  # k, the number of non-zero loadings
    evidence: Tensor  # G, which is positive for a detected component


def find_pilot(panel: PreparedPanel, start: Tensor | None = None, size: int | None = None) -> InitialEstimate:
    """Run a thresholded power method from `start` (p,), or from several starts and keep the best.

    It keeps `size` loadings, or else as many as stand out from the noise.
    """
    if start is not None:
        return _best_from(unit(start)[None], panel, size)
    pilot = _best_from(_starts(panel, _promising_groups(panel)), panel, size)
    if panel.p <= TIGHT_GROUP:
        return pilot
    if not (pilot.evidence > 0 and _shows_in_variances(pilot, panel)):
        # This start costs as much as all the others, so it is kept for when they were a poor guide.
        starts = torch.cat([pilot.direction[None], _starts(panel, [_tightest_group(panel)])])
        pilot = _best_from(starts, panel, size)
    if size is None and pilot.evidence > 0 and _looks_dense(pilot, panel):
        whole = assess(panel, _iterate(panel, pilot.direction[None], panel.p)[0])
        return whole._replace(evidence=pilot.evidence)
    return pilot


def assess(panel: PreparedPanel, directions: Tensor) -> InitialEstimate:
    """The unit directions (..., p), each with the evidence G that its columns move together.

    G = n (ρ − 1 − log ρ) / 2κ − k (1 + log(p/k)). The first term is the log-likelihood ratio of a
    variance ρ times that of independent columns, on n/κ effective rows. The second pays for the search
    among supports of size k. The first is at most what the n prewhitened rows give: independent random
    walks share their slowest wave by chance, but not their steps.
    """
    scores = panel.scores(directions)
    variance = scores.square().mean(-1)
    noise_level = panel.noise_level(scores)
    size = (directions != 0).sum(-1).clamp(min=1).to(scores.dtype)
    limit = SCORE_CLIP * nanmedian(scores.abs(), -1)
    ratio = scores.clamp(-limit, limit).square().mean(-1) / panel.null_variance(directions)
    likelihood = torch.minimum(
        panel.effective_rows(directions, scores) * _divergence(ratio),
        panel.n * _divergence(ratio * panel.whitening(directions, scores)),
    )
    evidence = likelihood - size * (1 + (panel.p / size).log())
    return InitialEstimate(directions, variance, noise_level, size, evidence)


def _divergence(ratio: Tensor) -> Tensor:
    """The log-likelihood ratio, for each row, of a variance that is `ratio` times as large as expected."""
    ratio = ratio.nan_to_num(1, 1).clamp(min=1)
    return (ratio - 1 - ratio.log()) / 2


def _best_from(starts: Tensor, panel: PreparedPanel, size: int | None) -> InitialEstimate:
    directions = _iterate(panel, starts, None)
    if size is not None:
        directions = _iterate(panel, directions, size)
    pilots = assess(panel, directions)
    best = _best(pilots, panel.p)
    return InitialEstimate(*(field[best] for field in pilots))


def _promising_groups(panel: PreparedPanel) -> list[Tensor | slice]:
    """All columns, those that vary most, and those that vary most slowly."""
    groups = [_ranking(sizes)[:GROUP] for sizes in (panel.variances, _slow_variances(panel))]
    return [slice(None), *groups] if panel.p > GROUP else [slice(None)]


def _shows_in_variances(pilot: InitialEstimate, panel: PreparedPanel) -> Tensor:
    """Whether most of the pilot lies on the columns of highest variance."""
    return pilot.direction[_ranking(panel.variances)[:GROUP]].square().sum() > 1 / 2


def _looks_dense(pilot: InitialEstimate, panel: PreparedPanel) -> Tensor:
    """Whether the columns' covariances with the scores are one normal sample, well above their noise.

    The rival is a mixture in which only some columns have a loading. Without that spike at zero, a threshold
    loses more signal than noise.
    """
    scores = panel.scores(pilot.direction)
    own_noise = (panel.variances - pilot.variance * pilot.direction.square()).clamp_min(0)
    squares = (scores @ panel.data / panel.n - own_noise * pilot.direction).square() / pilot.noise_level
    signal = squares.mean() - 1
    shares = squares.new_tensor(LOADED_SHARES).unsqueeze(1)
    slab = 1 + signal / shares
    mixed = torch.logaddexp(shares.log() - (slab.log() + squares / slab) / 2, (-shares).log1p() - squares / 2)
    likelihood = mixed.sum(1)
    return (signal > 1) & (likelihood[0] + DENSE_ALLOWANCE >= likelihood.max())


def _starts(panel: PreparedPanel, groups: list[Tensor | slice]) -> Tensor:
    """A rough leading eigenvector of each group of columns, (groups, p)."""
    starts = panel.data.new_zeros(len(groups), panel.p)
    for start, columns in zip(starts, groups, strict=True):
        start[columns] = _rough_leading(panel.data[:, columns], panel.variances[columns])
    return starts


def _ranking(values: Tensor) -> Tensor:
    # In single precision, values that tie but for rounding tie exactly, in any units.
    return (values / values.max()).float().argsort(descending=True, stable=True)


def _rough_leading(data: Tensor, variances: Tensor) -> Tensor:
    start = data[:, _ranking(variances)[0]] @ data
    return unit(power_iteration(lambda direction: data @ direction @ data, start, START_POWER_STEPS))


def _slow_variances(panel: PreparedPanel) -> Tensor:
    """The variances of local sums, in which a persistent factor stands out from quick noise."""
    window = min(SMOOTHING_WINDOW, panel.n)
    half = max(1, window // 2)
    sums = panel.data[: panel.n // half * half].unflatten(0, (-1, half)).sum(1)
    return rms(sums[1:] + sums[:-1] if len(sums) > 1 else sums).square()


def _tightest_group(panel: PreparedPanel) -> Tensor:
    """The few columns that covary most with one probe. Variances reveal nothing in standardised data."""
    blocks = _ranking(panel.variances)[:MAX_PROBES].split(max(1, panel.n // 4))
    tops = [(panel.data[:, block].T @ panel.data).abs_().topk(TIGHT_GROUP) for block in blocks]
    strength = torch.cat([top.values for top in tops]).square().sum(-1)
    return torch.cat([top.indices for top in tops])[strength.argmax()]


def _iterate(panel: PreparedPanel, directions: Tensor, size: int | None) -> Tensor:
    """The directions after thresholded power steps, each until it has settled."""
    moving = torch.ones_like(directions[:, :1], dtype=torch.bool)
    for _ in range(PILOT_MAX_ITER):
        updated = torch.where(moving, _power_step(panel, directions, size), directions)
        moving = (updated - directions).norm(dim=-1, keepdim=True) > PILOT_TOL
        directions = updated
        if not moving.any():
            break
    return directions


def _power_step(panel: PreparedPanel, directions: Tensor, size: int | None) -> Tensor:
    """Keep the m largest entries of g = Σ̂v, by default the m that maximise Σᵢ (g₍ᵢ₎² − s² costᵢ)."""
    scores = panel.scores(directions)
    image = product(scores, panel.data) / panel.n
    squares, order = image.square().sort(descending=True)
    ranks = torch.arange(1, panel.p + 1, dtype=image.dtype, device=image.device)
    gains = squares - panel.noise_level(scores)[:, None] * 2 * (1 + (panel.p / ranks).log())
    kept = ranks <= (size or gains.cumsum(-1).argmax(-1, keepdim=True) + 1)
    return unit(image * torch.zeros_like(order, dtype=torch.bool).scatter(-1, order, kept.expand_as(order)))


def _best(pilots: InitialEstimate, p: int) -> Tensor:
    """The detected pilot that explains most, net of overfitting; failing that, the likeliest one.

    The raw variance would favour dense directions that fit noise, and the evidence alone would put a
    tight minor component before the leading one.
    """
    overfit = pilots.noise_level / pilots.variance * 2 * pilots.size * (2 + (p / pilots.size).log())
    detected = pilots.evidence > 0
    eligible = torch.where(detected.any(), detected, pilots.evidence == pilots.evidence.max())
    return (pilots.variance - OVERFIT_WEIGHT * overfit).masked_fill(~eligible, -torch.inf).argmax()
