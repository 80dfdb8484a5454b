"""Intervals and tests that hold when selection misses a term, by double selection.

A term, or a group of terms, is refitted with the selected terms and with the columns that predict its own. A
term that is still left out is then weak in both regressions, and biases the estimate at second order only.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchsparse_ts.core.design import Design, shift_intercept
from torchsparse_ts.estimation.batches import in_parts, room_on
from torchsparse_ts.estimation.designs import WORKING_COLUMNS
from torchsparse_ts.estimation.digests import wald
from torchsparse_ts.estimation.infer.full_regression import uncentring, with_covariance
from torchsparse_ts.estimation.infer.neighbours import NeighbourSearch
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.objectives.score import WeightedScore, scores_of
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance
from torchsparse_ts.estimation.select.candidates import MAX_SHARE_OF_ROWS, largest
from torchsparse_ts.linalg.rows import apply, take


@dataclass(frozen=True, eq=False)
class SecondStep:
    """θ (..., p), its support, what each row was divided by (..., n), and how to solve and to judge."""

    theta: Tensor
    active: Tensor
    weighting: Tensor
    solver: str
    cov_type: str


# What to keep of m refits of g terms, as (..., m, q): given their estimates (..., m, g), which are NaN where
# not identified, their sandwich and classical covariances (..., m, 2, g, g), and degrees of freedom (..., m).
Digest = Callable[[Tensor, Tensor, Tensor], Tensor]


def contrast_covariance(fit: Regression, origin: Tensor, cov_type: str) -> Tensor:
    """The covariance of the slots, with the intercept's measured from zero instead of from `origin`."""
    return covariance(fit, cov_type, maps=uncentring(fit, origin))


def refit_each_group(design: Design, fit: SecondStep, groups: Tensor, digest: Digest) -> Tensor:
    """The `digest` of a refit for each group of terms in `groups` (..., m, g), where −1 is no term."""
    m, g = groups.shape[-2:]
    terms = groups[groups >= 0].unique()
    shared = design.drift.is_linear and design.features.batch.numel() == 1
    table = Local(design, fit).neighbours(terms) if shared else None

    def work(design: Design, fit: SecondStep, flat: Tensor) -> Tensor:
        local = Local(design, fit)
        groups = flat.expand(*design.batch, -1).unflatten(-1, (m, g))
        near = local.neighbours(terms) if table is None else table
        size = design.batch.numel() * (design.features.n_rows + len(design.terms)) * WORKING_COLUMNS * g
        parts = groups.split(max(1, room_on(flat.device) // size), -2)
        return torch.cat([digest(*local.refitted(part, near)) for part in parts], -2).flatten(-2)

    return in_parts(work, design, fit, groups.flatten(-2)).unflatten(-1, (m, -1))


def group_statistics(design: Design, fit: SecondStep, groups: Tensor) -> Tensor:
    """What `wald` gives for each target and each of `groups` (m, g)."""
    return refit_each_group(design, fit, groups, wald)


def refitted_contrasts(design: Design, fit: SecondStep, weights: Tensor, trusts_support: bool) -> Tensor:
    """Estimates of `weights` (q, p) times θ beside their covariance, (..., q, 1 + q), from one refit.

    If it `trusts_support`, that is the second step itself, as in Theorem 2.9.
    """
    involved = weights.any(0)

    def work(design: Design, fit: SecondStep) -> Tensor:
        local = Local(design, fit)
        if trusts_support:
            return local.contrasts(local.whole.regress(fit.active), weights * fit.active.unsqueeze(-2))
        if ((involved | fit.active).sum(-1, keepdim=True) >= local.model.n).any():
            raise ValueError("These combinations involve as many terms as there are rows; use fewer.")
        terms = involved.nonzero().squeeze(-1)
        near = None if (involved | fit.active).all() else local.neighbours(terms)[..., terms, :]
        return local.contrasts(local.model.regress(local.rank(involved, near)), weights)

    return in_parts(lambda *part: work(*part).flatten(-2), design, fit).unflatten(-1, (len(weights), -1))


class Local:
    """The second step's score, linearised at its estimate.

    Refits leave the `held` terms at their fitted values. A factor's lags are sums of the series' lags, so a
    refit that freed both would have only rounding to tell them apart by.
    """

    def __init__(self, design: Design, fit: SecondStep) -> None:
        self.design = design
        self.fit = fit
        self.held = design.terms.derived & design.has_intercept  # A user's drift need not span them.
        self.keep = design.terms.kept & ~self.held
        self.kept_by_all = self.keep.reshape(-1, len(design.terms)).all(0)
        _, self.score, self.origin = scores_of(design)
        self.theta = shift_intercept(fit.theta, self.origin)

    @cached_property
    def whole(self) -> Linearised:
        return self.score.weighted(self.fit.weighting, self.theta).linearised(self.theta)

    @cached_property
    def model(self) -> Linearised:
        """The regression of what the `held` terms leave."""
        return replace(
            self.whole, response=self.whole.response - self.whole.slopes.times(self.theta * self.held)
        )

    @cached_property
    def room(self) -> Tensor:
        """How many terms a refit may hold, the kept ones included."""
        kept = self.keep.sum(-1, keepdim=True)
        return kept + (MAX_SHARE_OF_ROWS * (self.model.n - kept)).floor()

    @cached_property
    def columns(self) -> Linearised:
        """The slopes without the variance's weights, which all targets of a linear drift share."""
        design = self.design
        if self.whole.outputs > design.drift.outputs:  # A law's rows are made of its weights.
            return self.whole
        frequency = design.frequency.reshape(-1, design.features.n_rows).amax(0)
        precision = design.precision
        if design.features.batch.numel() == 1:
            precision = precision.reshape(-1, precision.shape[-1]).mean(0)
        score = WeightedScore(design.drift, self.score.features, frequency, frequency, precision)
        return replace(score.linearised(self.theta), response=frequency)

    def neighbours(self, terms: Tensor) -> Tensor:
        solver = self.fit.solver
        search = NeighbourSearch(
            self.columns, self.kept_by_all, self.held, self.origin, solver, self.design.has_feedback
        )
        return search.of_terms(terms)

    def rank(self, wanted: Tensor, near: Tensor | None) -> Tensor:
        """Who stays if columns are dependent: kept terms, then selected, wanted and `near` (..., g, most)."""
        rank = (2 * wanted + 4 * self.fit.active + 8 * self.keep) * ~self.held
        if near is None:
            return rank
        strength = torch.arange(near.shape[-1], 0, -1, device=near.device).expand_as(near) * (near >= 0)
        sizes = near.new_zeros(*near.shape[:-2], rank.shape[-1])
        sizes.scatter_reduce_(-1, near.clamp_min(0).flatten(-2), strength.flatten(-2), "amax")
        return rank + largest(sizes * (rank == 0), self.room - (rank > 0).sum(-1, keepdim=True))

    def contrasts(self, regression: Regression, weights: Tensor) -> Tensor:
        """The estimates of `weights` (..., q, p) times θ in a refit, beside their covariance."""
        maps = take(weights, regression.index.unsqueeze(-2)) @ uncentring(regression, self.origin)
        spread = covariance(regression, self.fit.cov_type, maps=maps)
        return with_covariance(regression, weights, apply(maps, regression.coef), spread)

    def refitted(self, groups: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of a `Digest`."""
        groups = groups.movedim(-2, 0)
        absent = groups.unsqueeze(-1) < 0
        terms = groups.clamp_min(0)
        own = one_hot(terms, table.shape[-2]).masked_fill_(absent, 0)
        near = take(table.mT, terms.unsqueeze(-2)).mT.masked_fill(absent, -1)
        regression = self.model.regress(self.rank(own.any(-2), near))
        found = self.contrasts(regression, own.double())
        estimate, robust = found[..., 0], found[..., 1:]
        slots = take(own, regression.index.unsqueeze(-2)).double()
        freedom = regression.degrees_of_freedom
        covariances = torch.stack([robust, slots @ classical_covariance(regression) @ slots.mT], -3)
        estimate = estimate.masked_fill(absent[..., 0], torch.nan)
        return estimate.movedim(0, -2), covariances.movedim(0, -4), freedom[..., 0].movedim(0, -1)
