"""What columns would gain if they were added to a fit, with its own terms free to move."""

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
from torchsparse_ts.linalg.matrix import weighted_gram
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
    column gives its coordinates. `sums` keeps what scans have found, which later directions do not change.
    """

    duals: Matrices
    sums: dict[Hashable, Tensor] = field(default_factory=dict)

    def coordinates(self, columns: Tensor, key: Hashable = None) -> Tensor:
        """(d, m, k), of `columns` (m, n) or (d, m, n). Those of columns with a `key` are kept."""
        if key in self.sums:
            return self.sums[key]
        if columns.ndim == 3:
            found = product(self.duals, columns.mT).mT
        else:
            found = product(self.duals.flatten(0, 1), columns.T).unflatten(0, self.duals.shape[:2]).mT
        if key is not None:
            self.sums[key] = found
        return found

    def scanned(self, key: Hashable, scan: Callable[[Tensor], Tensor]) -> Tensor:
        """`scan` of the duals, on so few targets at a time that they stay in cache."""
        if key not in self.sums:
            step = max(1, working_numbers(self.duals.device) // self.duals[0].numel())
            self.sums[key] = torch.cat([scan(part) for part in self.duals.split(step)])
        return self.sums[key]


@dataclass(frozen=True, eq=False)
class Probe:
    """A weighted regression for each of d targets. Its rows are multiplied by `root` (d, n), of unit length.

    The `spans` together span its terms. The `residual` (d, n) has a sum of squares of `freedom` (d, 1), or is
    zero if the fit is exact.

    A probe lies on its fit's device. Columns and masks may come from the host. Columns that will be tried
    again can be named by a `key`.
    """

    root: Tensor
    spans: tuple[Directions, ...]
    residual: Tensor
    freedom: Tensor

    @classmethod
    def of(cls, fit: DesignFit, links: bool = True) -> "Probe":
        """With or without the `links` that were selected between series.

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
            score, _, origin = scores_of(design)
            theta = shift_intercept(theta, origin).nan_to_num(0.0)
            probe = cls.regressing(score.weighted(weighting, theta).linearised(theta), rank)
            duals = probe.spans[0].duals
            if spare := slots - duals.shape[1]:
                probe = replace(probe, spans=(Directions(pad(duals, (0, 0, 0, spare))),))
            return probe if design.batch else probe.only(0)

        probe = in_parts(
            work, *moved((fit.design, fit.theta, fit.variance**fit.power, rank), fit.work_device)
        )
        return probe if fit.batch else probe.only(None)

    @classmethod
    def _of_outputs(cls, fit: DesignFit) -> "Probe":
        """Of a vector drift. Each output is free to move the parameters its own way."""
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
        root = (model.weight.sqrt() * unit).expand_as(fit.residual)
        duals = fit.basis.mul((model.weight * unit).unsqueeze(-2)).nan_to_num_(0.0)
        informative = fit.mean_square > 2 * model.rounding
        residual = root * fit.residual * ((fit.degrees_of_freedom / fit.mean_square).sqrt() / unit)
        return cls(
            root.reshape(-1, n),
            (Directions(duals.reshape(-1, duals.shape[-2], n)),),
            residual.where(informative, 0.0).reshape(-1, n),
            fit.degrees_of_freedom.expand_as(informative).reshape(-1, 1),
        )

    @property
    def device(self) -> torch.device:
        return self.root.device

    @cached_property
    def weight(self) -> Tensor:
        return self.root.square()

    @cached_property
    def weighted_residual(self) -> Tensor:
        return self.root * self.residual

    @property
    def leverage(self) -> Tensor:
        return sum(span.duals.norm(dim=1).square() for span in self.spans) * self._inverse_root.square()

    def explained(self, values: Tensor) -> Tensor:
        """The sum of squares (d, 1) of weighted `values` (d, n) that the fit's terms account for."""
        return self._coordinates((values * self._inverse_root).unsqueeze(1)).square().sum(2)

    def only(self, targets: Any) -> "Probe":
        spans = tuple(Directions(span.duals[targets]) for span in self.spans)
        return Probe(self.root[targets], spans, self.residual[targets], self.freedom[targets])

    @cached_property
    def dependence(self) -> Dependence:
        count = len(self.root)
        if count == 1:
            return Dependence(1.0, 1.0)
        shocks = self.residual / self.freedom.sqrt()
        top = power_iteration(
            lambda v: shocks @ (v @ shocks), irregular(self.freedom[:, 0]), POWER_STEPS
        ).norm()
        sample = shocks[:: math.ceil(count / SAMPLED_TARGETS)]
        squares = (sample @ shocks.T).square().sum() * count / len(sample) - count**2 / self.freedom.mean()
        return Dependence(max(1.0, float(top)), max(count, float(squares), float(top) ** 2))

    def effects(self, columns: Tensor, key: Hashable = None) -> Tensor:
        """The t of each of `columns` (m, n) or (d, m, n) after those before it; NaN if those span it."""
        return self._swept(columns, key)[0]

    def ratio(self, squares: Tensor) -> Tensor:
        """The likelihood ratio of a fall in the sum of squares, (d, ...)."""
        return -self.freedom * (-(squares / self.freedom).clamp_max(1 - SPANNED)).log1p()

    def inflation(self, columns: Tensor, key: Hashable = None) -> Tensor:
        """By what factors (d, 2) uneven and serially dependent noise overstate the gain of `columns`."""
        columns = columns.to(self.device)
        effects, change, overlap = self._swept(columns, key)
        coef = apply(change.mT, effects.nan_to_num(0.0))
        in_fit = self._combined(coef.unsqueeze(1) @ overlap).squeeze(1)
        fitted = apply(columns.mT, coef) * self.root - in_fit * self._inverse_root
        both = torch.stack([fitted, self.residual - fitted])
        both = both / both.norm(dim=-1, keepdim=True)
        uneven = both.prod(0).square().sum(-1) * (self.root > 0).sum(-1)
        # Bartlett's window, on the products of the two autocorrelations.
        n = fitted.shape[1]
        reach = min(n - 1, round(2 * n ** (1 / 3)))
        shared = lagged_products(both, reach)[..., 1:].prod(0)
        serial = 1 + 2 * shared @ bartlett_window(
            torch.arange(1, reach + 1, device=self.device).double(), reach + 1
        )
        return torch.stack([uneven, serial], 1).nan_to_num(1.0).cpu()

    def absorbing(self, columns: Tensor, targets: Tensor | None = None) -> "Probe":
        """With `columns` added for the mask `targets` (d,), by default for all."""
        columns = columns.to(self.device)
        effects, change, overlap = self._swept(columns)
        if targets is not None:
            chosen = torch.as_tensor(targets, device=self.device).unsqueeze(1)
            effects = effects * chosen
            change = change * chosen.unsqueeze(2)
        effects = effects.nan_to_num(0.0)
        new = change @ (columns * self.weight.unsqueeze(1)).sub_(self._combined(overlap))
        new.nan_to_num_(0.0)
        left = self.residual - apply(new.mT, effects) * self._inverse_root
        freedom = (self.freedom - effects.count_nonzero(1).unsqueeze(1)).clamp_min(1)
        share = left.square().sum(1, keepdim=True) / freedom
        residual = torch.where(share > SPANNED, left / share.sqrt(), 0.0)
        return Probe(self.root, (*self.spans, Directions(new)), residual, freedom)

    def _coordinates(self, columns: Tensor, key: Hashable = None) -> Tensor:
        return torch.cat([span.coordinates(columns, key) for span in self.spans], -1)

    def _combined(self, coordinates: Tensor) -> Tensor:
        """(d, m, n): the duals' combinations with these `coordinates` (d, m, k)."""
        parts = coordinates.split([span.duals.shape[1] for span in self.spans], -1)
        total = parts[0] @ self.spans[0].duals
        for part, span in zip(parts[1:], self.spans[1:], strict=True):
            total.baddbmm_(part, span.duals)
        return total

    @cached_property
    def _inverse_root(self) -> Tensor:
        return self.root.reciprocal().nan_to_num_(0.0, 0.0)

    def _swept(self, columns: Tensor, key: Hashable = None) -> tuple[Tensor, Tensor, Tensor]:
        """The effects, the matrix that makes the columns orthonormal, and their coordinates in the fit."""
        columns = columns.to(self.device)
        gram = weighted_gram(Rows((columns.mT,)), self.weight)
        overlap = self._coordinates(columns, key)
        score = apply(columns, self.weighted_residual)
        change, used = whitening(gram - overlap @ overlap.mT, gram.diagonal(dim1=1, dim2=2), SPANNED)
        return apply(change, score).masked_fill(~used, torch.nan), change, overlap
