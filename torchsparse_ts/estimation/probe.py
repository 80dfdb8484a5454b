"""What columns would gain if they were added to a regression, with its own terms free to move.

A `Probe` is the orthonormal basis of a `Regression`. An `Addition` extends it by one step of Gram and
Schmidt, so that nothing is fitted twice.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Design, shift_intercept
from torchsparse_ts.core.terms import Group
from torchsparse_ts.estimation.batches import in_parts
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.objectives.score import scores_of
from torchsparse_ts.estimation.sandwich import bartlett_window
from torchsparse_ts.estimation.separable import Separation
from torchsparse_ts.linalg.filters import lagged_products
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import crossed, weighted_gram
from torchsparse_ts.linalg.nested import Matrices, moved
from torchsparse_ts.linalg.power import irregular, power_iteration
from torchsparse_ts.linalg.rows import Rows, apply, working_numbers
from torchsparse_ts.linalg.small import whitening

# A column of which the fit leaves less than this share adds nothing but rounding.
SPANNED = 1e-8
ROWS_PER_COVARIATE = 10
POWER_STEPS, SAMPLED_TARGETS = 6, 64


class Dependence(NamedTuple):
    """The largest eigenvalue of the correlations between targets' residuals, and the sum of all squared."""

    largest: float
    squares: float


@dataclass(frozen=True, eq=False)
class Directions:
    """For each of d targets, an orthonormal basis of some of its weighted terms. Spare vectors are zero.

    `duals` (d, k, n) holds them times the root of the weights once more, so that a product with a plain
    column gives its coordinates. `known` keeps sums over the rows, which later directions do not change.
    """

    duals: Matrices
    known: dict[Hashable, Tensor] = field(default_factory=dict)

    def remembered(self, key: Hashable, work: Callable[[], Tensor]) -> Tensor:
        """The result of `work`, which is done only once unless the `key` is None."""
        if key is None or key not in self.known:
            self.known[key] = work()
        return self.known[key]

    def coordinates(self, columns: Tensor, key: Hashable) -> Tensor:
        """The coordinates (d, m, k) of `columns` (m, n) or (d, m, n)."""
        return self.remembered(key, lambda: crossed(columns.mT, self.duals.mT))

    def scanned(self, key: Hashable, scan: Callable[[Tensor], Tensor]) -> Tensor:
        """`scan` of the duals, on so few targets at a time that they stay in cache."""
        step = max(1, working_numbers(self.duals.device) // self.duals[0].numel())
        return self.remembered(key, lambda: torch.cat([scan(part) for part in self.duals.split(step)]))


@dataclass(frozen=True, eq=False)
class Probe:
    """A weighted regression for each of d targets, on its fit's device.

    Rows are multiplied by `root` (d or 1, n), of unit length. The `spans` together span its terms. The
    `residual` (d, n) has a sum of squares of `freedom` (d, 1), or is zero if the fit is exact.
    """

    root: Tensor
    spans: tuple[Directions, ...]
    residual: Tensor
    freedom: Tensor

    @classmethod
    def of(cls, fit: DesignFit, links: bool = True) -> "Probe":
        """The probe of a fit, with or without the `links` that were selected between series.

        The user's covariates are in, selected or not, so that no background stands in for one.
        """
        if fit.joint is not None:
            return cls._of_outputs(fit.joint)
        terms = fit.design.terms
        is_covariate = torch.from_numpy(terms.group == Group.EXOG)
        is_main = torch.from_numpy(terms.group < Group.EXOG)
        rank = fit.active if links else fit.active & (~is_main | terms.preferred | terms.kept)
        if ROWS_PER_COVARIATE * is_covariate.sum() <= fit.n_rows.min():
            rank = rank | is_covariate
        slots = max(1, int(rank.sum(-1).max()))

        def work(design: Design, theta: Tensor, weighting: Tensor, rank: Tensor) -> Probe:
            """The probe of a part of the batch, with as many slots as every other part."""
            score, _, origin = scores_of(design)
            theta = shift_intercept(theta, origin).nan_to_num(0.0)
            probe = cls.regressing(score.weighted(weighting, theta).linearised(theta), rank)
            duals = probe.spans[0].duals
            if spare := slots - duals.shape[1]:
                probe = replace(probe, spans=(Directions(pad(duals, (0, 0, 0, spare))),))
            return probe if design.batch else probe._indexed(0)

        probe = in_parts(
            work, *moved((fit.design, fit.theta, fit.variance**fit.power, rank), fit.work_device)
        )
        probe = probe if fit.batch else probe._indexed(None)
        # Targets with the same weights share the products of any new columns.
        return replace(probe, root=probe.root[:1]) if torch.allclose(probe.root, probe.root[:1]) else probe

    @classmethod
    def _of_outputs(cls, fit: DesignFit) -> "Probe":
        """The probe of a vector drift. Each output is free to move the parameters its own way."""
        if separation := Separation.of(fit.design):
            return cls.of(fit.separated(separation))
        fit = fit.to(fit.work_device)
        theta = fit.theta.nan_to_num(0.0)
        model = scores_of(fit.design)[0].weighted(fit.variance**fit.power, theta).linearised(theta)
        shape = fit.design.drift.outputs, -1
        slopes = Rows((model.slopes.read().unflatten(0, shape),))
        apart = Linearised(
            slopes, model.response.view(shape), model.frequency.view(shape), model.precision.view(shape)
        )
        return cls.regressing(apart, fit.active.expand(shape))

    @classmethod
    def regressing(cls, model: Linearised, rank: Tensor | None = None) -> "Probe":
        """The probe of `model.regress(rank)`."""
        fit = model.regress(rank)
        n = model.slopes.n_rows
        unit = model.weight.sum(-1, keepdim=True).rsqrt()
        root = model.weight.sqrt() * unit
        duals = fit.basis.mul((model.weight * unit).unsqueeze(-2)).nan_to_num_(0.0)
        informative = fit.mean_square > 2 * model.rounding
        residual = root * fit.residual * ((fit.degrees_of_freedom / fit.mean_square).sqrt() / unit)
        return cls(
            root.reshape(-1, n),
            (Directions(duals.reshape(-1, duals.shape[-2], n)),),
            residual.where(informative, 0.0).reshape(-1, n),
            fit.degrees_of_freedom.expand_as(informative).reshape(-1, 1),
        )

    def only(self, targets: Tensor) -> "Probe":
        """The probe of the `targets` (m,) alone. What was added to them becomes one narrow span."""
        added = torch.cat([span.duals[targets] for span in self.spans[1:]], 1)
        is_used, slots = added.any(2).char().sort(descending=True, stable=True)
        added = added.take_along_dim(slots[:, : is_used.sum(1).max(), None], 1)
        own = replace(self, root=self.root.expand_as(self.residual))._indexed(targets)
        root = self.root if len(self.root) == 1 else own.root
        return replace(own, root=root, spans=(*own.spans, Directions(added)))

    def _indexed(self, index: Any) -> "Probe":
        spans = (Directions(self.spans[0].duals[index]),)
        return Probe(self.root[index], spans, self.residual[index], self.freedom[index])

    @property
    def device(self) -> torch.device:
        return self.root.device

    @cached_property
    def weight(self) -> Tensor:
        return self.root.square()

    @cached_property
    def inverse_root(self) -> Tensor:
        return self.root.reciprocal().nan_to_num_(0.0, 0.0)

    @cached_property
    def weighted_residual(self) -> Tensor:
        return self.root * self.residual

    @cached_property
    def dependence(self) -> Dependence:
        """How the targets' residuals correlate, by the power method and from a sample of the targets."""
        count = len(self.residual)
        shocks = self.residual / self.freedom.sqrt()
        top = power_iteration(
            lambda v: shocks @ (v @ shocks), irregular(self.freedom[:, 0]), POWER_STEPS
        ).norm()
        sample = shocks[:: math.ceil(count / SAMPLED_TARGETS)]
        squares = (sample @ shocks.T).square().sum() * count / len(sample) - count**2 / self.freedom.mean()
        return Dependence(max(1.0, float(top)), max(count, float(squares), float(top) ** 2))

    def ratio(self, squares: Tensor) -> Tensor:
        """The likelihood ratio of a fall in the sum of squares, (d, ...)."""
        return -self.freedom * (-(squares / self.freedom).clamp_max(1 - SPANNED)).log1p()

    def coordinates(self, columns: Tensor, key: Hashable = None) -> Tensor:
        """The coordinates (d, m, k) of `columns` (m, n) or (d, m, n) in all spans."""
        return torch.cat([span.coordinates(columns, key) for span in self.spans], -1)

    def adding(self, columns: Tensor, key: Hashable = None) -> "Addition":
        """The test of `columns` (m, n) or (d or 1, m, n). Those that will be tested again have a `key`."""
        columns = columns.to(self.device)
        columns = columns.squeeze(0) if columns.ndim == 3 else columns
        gram = self.spans[0].remembered(
            key and ("gram", key), lambda: weighted_gram(Rows((columns.mT,)), self.weight)
        )
        overlap = self.coordinates(columns, key)
        change, used = whitening(gram - overlap @ overlap.mT, gram.diagonal(dim1=1, dim2=2), SPANNED)
        effects = apply(change, apply(columns, self.weighted_residual)).nan_to_num(0.0)
        return Addition(self, columns, effects, used, change, overlap)


@dataclass(frozen=True, eq=False)
class Addition:
    """New `columns` (m, n) or (d, m, n) beside the terms of a `probe`.

    `effects` (d, m) holds the t of each column after those before it, and 0 for one that is not `used`
    because they span it. `overlap` (d, m, k) holds the columns' coordinates in the probe, and the lower
    triangle `change` (d, m, m) makes what is left of them orthonormal.
    """

    probe: Probe
    columns: Tensor
    effects: Tensor
    used: Tensor
    change: Tensor
    overlap: Tensor

    @property
    def gain(self) -> Tensor:
        """Each target's likelihood ratio, (d,)."""
        return self.probe.ratio(self.effects.square().sum(1, keepdim=True))[:, 0]

    @property
    def coef(self) -> Tensor:
        return apply(self.change.mT, self.effects)

    def first(self, counts: Any) -> "Addition":
        """The addition of only the first `counts` (d or 1,) columns. They may come from the host."""
        width = int(counts.max())
        wanted = (torch.arange(width) < torch.as_tensor(counts).unsqueeze(1)).to(self.probe.device)
        return Addition(
            self.probe,
            self.columns[..., :width, :],
            self.effects[:, :width] * wanted,
            self.used[:, :width] & wanted,
            self.change[:, :width, :width] * wanted.unsqueeze(2),
            self.overlap[:, :width],
        )

    def inflation(self) -> Tensor:
        """The factors (d, 2) by which uneven and serially dependent noise overstate the gain."""
        probe = self.probe
        fitted = self._unexplained(self.coef.unsqueeze(1)).squeeze(1) * probe.inverse_root
        both = torch.stack([fitted, probe.residual - fitted])
        both = both / both.norm(dim=-1, keepdim=True)
        uneven = both.prod(0).square().sum(-1) * (probe.root > 0).sum(-1)
        # Bartlett's window, on the products of the two autocorrelations.
        n = fitted.shape[1]
        reach = min(n - 1, round(2 * n ** (1 / 3)))
        window = bartlett_window(torch.arange(1, reach + 1, device=probe.device), reach + 1)
        serial = 1 + 2 * lagged_products(both.float(), reach)[..., 1:].prod(0) @ window.float()
        return torch.stack([uneven, serial], 1).nan_to_num(1.0)

    def absorbed(self) -> Probe:
        """The probe of the regression that has these columns too."""
        probe = self.probe
        new = self._unexplained(self.change).nan_to_num_(0.0)
        left = probe.residual - apply(new.mT, self.effects) * probe.inverse_root
        freedom = (probe.freedom - self.used.sum(1, keepdim=True)).clamp_min(1)
        share = left.square().sum(1, keepdim=True) / freedom
        residual = torch.where(share > SPANNED, left / share.sqrt(), 0.0)
        return Probe(probe.root, (*probe.spans, Directions(new)), residual, freedom)

    def _unexplained(self, maps: Tensor) -> Tensor:
        """What the probe leaves of the combinations `maps` (d, q, m) of the columns, as duals (d, q, n)."""
        spans = self.probe.spans
        left = product(maps, self.columns).mul_(self.probe.weight.unsqueeze(1))
        parts = (maps @ self.overlap).split([span.duals.shape[1] for span in spans], -1)
        for part, span in zip(parts, spans, strict=True):
            left.baddbmm_(part, span.duals, alpha=-1)
        return left
