"""What columns would gain if they were added to a fit, with its own terms free to move."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from scipy.fft import next_fast_len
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
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import padded, weighted_gram
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.power import irregular, power_iteration
from torchsparse_ts.linalg.rows import CACHED_ELEMENTS, Rows, apply
from torchsparse_ts.linalg.small import lower_inverse, whitening

# A column of which the fit leaves less than this share adds nothing but rounding.
SPANNED = 1e-8
ROWS_PER_COVARIATE = 10
POWER_STEPS, SAMPLED_TARGETS = 6, 64


class Dependence(NamedTuple):
    """The largest eigenvalue of the correlations between targets' residuals, and the sum of all squared."""

    largest: float
    squares: float


@dataclass(frozen=True, eq=False)
class Probe:
    """A weighted regression for each of d targets. Its rows are multiplied by `root` (d, n).

    `basis` (d, k, n) spans its terms with vectors that are orthonormal or zero. The `residual` (d, n) has a
    sum of squares of `freedom` (d, 1), or is zero if the fit is exact.
    """

    root: Tensor
    basis: Matrices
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
            probe = replace(probe, basis=pad(probe.basis, (0, 0, 0, slots - probe.basis.shape[1])))
            return probe if design.batch else probe.only(0)

        probe = in_parts(work, fit.design, fit.theta, fit.variance**fit.power, rank)
        return probe if fit.batch else probe.only(None)

    @classmethod
    def _of_outputs(cls, fit: DesignFit) -> "Probe":
        """Of a vector drift. Each output is free to move the parameters its own way."""
        if separation := Separation.of(fit.design):
            return cls.of(fit.separated(separation))
        theta = fit.theta.nan_to_num(0.0)
        model = scores_of(fit.design)[0].weighted(fit.variance**fit.power, theta).linearised(theta)
        shape = fit.design.drift.outputs, -1
        slopes = Rows((model.slopes.read().unflatten(0, shape),))
        apart = Linearised(
            slopes, model.response.view(shape), model.frequency.view(shape), model.precision.view(shape)
        )
        return cls.regressing(apart, fit.active.expand(shape))

    @classmethod
    def regressing(cls, model: Linearised, rank: Tensor) -> "Probe":
        fit = model.regress(rank)
        n = model.slopes.n_rows
        root = model.weight.sqrt().expand_as(fit.residual)
        factor = torch.linalg.cholesky_ex(padded(fit.gram, fit.used)).L
        basis = (lower_inverse(factor) * fit.used.unsqueeze(-2)) @ fit.slopes.read().mT
        informative = fit.mean_square > 2 * model.rounding
        residual = root * fit.residual * (fit.degrees_of_freedom / fit.mean_square).sqrt()
        return cls(
            root.reshape(-1, n),
            basis.mul_(root.unsqueeze(-2)).nan_to_num_(0.0).reshape(-1, basis.shape[-2], n),
            residual.where(informative, 0.0).reshape(-1, n),
            fit.degrees_of_freedom.expand_as(informative).reshape(-1, 1),
        )

    def only(self, targets: Any) -> "Probe":
        return Probe(*(part[targets] for part in (self.root, self.basis, self.residual, self.freedom)))

    def by_targets(self, work: Callable[["Probe", slice], Tensor], width: int) -> Tensor:
        """`work` on so few targets at a time that `width` vectors for each stay in cache."""
        step = max(1, CACHED_ELEMENTS // (width * self.root.shape[1]))
        spans = [slice(start, start + step) for start in range(0, len(self.root), step)]
        return torch.cat([work(self.only(span), span) for span in spans])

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

    def effects(self, columns: Tensor) -> Tensor:
        """The t of each of `columns` (m, n) or (d, m, n) after those before it; NaN if those span it."""
        return self._swept(columns)[0]

    def ratio(self, squares: Tensor) -> Tensor:
        """The likelihood ratio of a fall in the sum of squares, (d, ...)."""
        return -self.freedom * (-(squares / self.freedom).clamp_max(1 - SPANNED)).log1p()

    def inflation(self, columns: Tensor) -> Tensor:
        """By what factors (d, 2) uneven and serially dependent noise overstate the gain of `columns`."""

        effects, change, overlap = self._swept(columns)
        coef = apply(change.mT, effects.nan_to_num(0.0))
        fitted = apply(columns.mT, coef) * self.root - apply(self.basis.mT, apply(overlap.mT, coef))
        both = torch.stack([fitted, self.residual - fitted])
        both = both / both.norm(dim=-1, keepdim=True)
        uneven = both.prod(0).square().sum(-1) * (self.root > 0).sum(-1)
        # Bartlett's window, on the products of the two autocorrelations.
        n = fitted.shape[1]
        reach = min(n - 1, round(2 * n ** (1 / 3)))
        length = next_fast_len(n + reach, real=True)
        power = torch.view_as_real(torch.fft.rfft(both, length)).square().sum(-1)
        shared = torch.fft.irfft(power, length)[..., 1 : reach + 1].prod(0)
        serial = 1 + 2 * shared @ bartlett_window(torch.arange(1, reach + 1).double(), reach + 1)
        return torch.stack([uneven, serial], 1).nan_to_num(1.0)

    def absorbing(self, columns: Tensor, targets: Tensor) -> "Probe":
        """With `columns` added for the `targets` (d,)."""
        effects, directions = self.only(targets)._directions(
            columns if columns.ndim == 2 else columns[targets]
        )
        basis = pad(self.basis, (0, 0, 0, columns.shape[-2]))
        basis[targets, self.basis.shape[1] :] = directions
        residual = self.residual.clone()
        freedom = self.freedom.clone()
        left = residual[targets] - (effects.unsqueeze(1) @ directions)[:, 0]
        freedom[targets] = (freedom[targets] - effects.count_nonzero(1).unsqueeze(1)).clamp_min(1)
        share = left.square().sum(1, keepdim=True) / freedom[targets]
        residual[targets] = torch.where(share > SPANNED, left / share.sqrt(), 0.0)
        return replace(self, basis=_packed(basis), residual=residual, freedom=freedom)

    @cached_property
    def _weight(self) -> Tensor:
        return self.root.square()

    @cached_property
    def _weighted(self) -> Tensor:
        """The basis and then the residual, ready to be multiplied by columns that have no weights."""
        return torch.cat([self.basis, self.residual.unsqueeze(1)], 1).mul_(self.root.unsqueeze(1))

    def _swept(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The effects, the matrix that makes the columns orthonormal, and their overlap with the basis."""
        gram = weighted_gram(Rows((columns.mT,)), self._weight)
        if columns.ndim == 2:
            crossed = product(self._weighted.flatten(0, 1), columns.T).unflatten(0, self._weighted.shape[:2])
        else:
            crossed = self._weighted @ columns.mT
        overlap, score = crossed.mT.split([self.basis.shape[1], 1], -1)
        change, used = whitening(gram - overlap @ overlap.mT, gram.diagonal(dim1=1, dim2=2), SPANNED)
        return (change @ score)[..., 0].masked_fill(~used, torch.nan), change, overlap

    def _directions(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        effects, change, overlap = self._swept(columns)
        directions = change @ (columns * self.root.unsqueeze(1) - overlap @ self.basis)
        return effects.nan_to_num(0.0), directions.nan_to_num_(0.0)


def _packed(basis: Tensor) -> Tensor:
    """Without the zero vectors that every target can spare."""
    used = basis.norm(dim=-1) > 0
    order = used.char().topk(max(1, int(used.sum(1).max()))).indices
    return basis if order.shape[1] == basis.shape[1] else basis[torch.arange(len(basis)).unsqueeze(1), order]
