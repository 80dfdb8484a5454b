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
from torchsparse_ts.estimation.batches import in_parts
from torchsparse_ts.estimation.digests import wald
from torchsparse_ts.estimation.infer.full_regression import uncentring, with_covariance
from torchsparse_ts.estimation.infer.neighbours import NeighbourSearch
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.objectives.score import WeightedScore, scores_of
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance, covariance_from
from torchsparse_ts.estimation.select.candidates import MAX_SHARE_OF_ROWS, largest
from torchsparse_ts.linalg.nested import cut
from torchsparse_ts.linalg.rows import Rows, apply, take, working_numbers

CACHED_COLUMNS = 4  # for each term of a refit, in the count of how many refits the cache holds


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
        near = local.neighbours(terms) if table is None else table
        return local.refits.digested(
            flat.expand(*design.batch, -1).unflatten(-1, (m, g)), near, digest
        ).flatten(-2)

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
        """The contrasts of a part of the batch."""
        local = Local(design, fit)
        refits = local.refits
        if trusts_support:
            selected = local.whole.regress(fit.active)
            return refits.contrasts(selected, weights * fit.active.unsqueeze(-2), own_residuals=True)
        if ((involved | fit.active).sum(-1, keepdim=True) >= refits.model.n).any():
            raise ValueError("These combinations involve as many terms as there are rows; use fewer.")
        terms = involved.nonzero().squeeze(-1)
        near = None if (involved | fit.active).all() else local.neighbours(terms)[..., terms, :]
        return refits.contrasts(refits.model.regress(refits.rank(involved, near)), weights)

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
    def refits(self) -> "Refits":
        """The regressions of what the `held` terms leave."""
        model = replace(
            self.whole, response=self.whole.response - self.whole.slopes.times(self.theta * self.held)
        )
        kept = self.keep.sum(-1, keepdim=True)
        room = kept + (MAX_SHARE_OF_ROWS * (model.n - kept)).floor()
        standing = (self.fit.active | self.keep).long() + self.keep
        return Refits(model, standing, ~self.held, room, self.origin, self.fit.cov_type)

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
        """The table (..., p, most) of the columns that predict those of the `terms`."""
        solver = self.fit.solver
        search = NeighbourSearch(
            self.columns, self.kept_by_all, self.held, self.origin, solver, self.design.has_feedback
        )
        return search.of_terms(terms)


@dataclass(frozen=True, eq=False)
class Refits:
    """Regressions of a `model` on its selected terms and on some others, of those that are `free` (..., p).

    A term's `standing` (..., p) is 2 if it is kept, 1 if it is selected, and else 0. A refit has `room`
    (..., 1) for so many terms. The columns are measured from `origin`.
    """

    model: Linearised
    standing: Tensor
    free: Tensor
    room: Tensor
    origin: Tensor
    cov_type: str

    def rank(self, wanted: Tensor, near: Tensor | None = None) -> Tensor:
        """Who stays if columns are dependent: kept terms, then selected, wanted and `near` (..., g, most)."""
        rank = 2 * (2 * self.standing + wanted) * self.free
        if near is None:
            return rank
        strength = torch.arange(near.shape[-1], 0, -1, device=near.device).expand_as(near) * (near >= 0)
        sizes = near.new_zeros(*near.shape[:-2], rank.shape[-1])
        sizes.scatter_reduce_(-1, near.clamp_min(0).flatten(-2), strength.flatten(-2), "amax")
        return rank + largest(sizes * (self.free & (rank == 0)), self.room - (rank > 0).sum(-1, keepdim=True))

    def contrasts(self, regression: Regression, weights: Tensor, own_residuals: bool = False) -> Tensor:
        """The estimates of `weights` (..., q, p) times θ in a refit, beside their covariance."""
        maps = take(weights, regression.index.unsqueeze(-2)) @ uncentring(regression, self.origin)
        if own_residuals or self.cov_type == "hac":  # HAC errors count what a refit's own terms absorb.
            spread = covariance(regression, self.cov_type, maps)
        else:
            spread = self._sandwich(regression, maps)
        return with_covariance(regression, weights, apply(maps, regression.coef), spread)

    def digested(self, groups: Tensor, table: Tensor, digest: Digest) -> Tensor:
        """The `digest` (..., m, q) of a refit for each of the `groups`, with neighbours from the `table`."""
        m, g = groups.shape[-2:]
        at_once = max(1, working_numbers(groups.device) // (self.model.slopes.n_rows * g * CACHED_COLUMNS))
        step = 1 if m > at_once else at_once
        if groups.ndim == 3 and len(groups) > step:  # The rows of a few problems stay in cache.
            table = table.expand(len(groups), -1, -1)
            spans = (slice(start, start + step) for start in range(0, len(groups), step))
            return torch.cat(
                [cut(self, -1, span).digested(groups[span], table[span], digest) for span in spans]
            )
        # Many refits of one problem share the products of its columns.
        refits = replace(self, model=self.model.summarised(m)) if m > at_once else self
        if refits.model.moments:  # Then no refit holds any columns.
            at_once *= CACHED_COLUMNS**2
        # All refits of a part take as long as its widest, so those of like width go together.
        widths = take((table >= 0).sum(-1), groups.flatten(-2).clamp_min(0)).view_as(groups)
        order = widths.sum(-1, keepdim=True).argsort(-2)
        parts = groups.take_along_dim(order, -2).split(max(1, at_once // groups.shape[:-2].numel()), -2)
        found = torch.cat([digest(*refits._refitted(part, table)) for part in parts], -2)
        return found.take_along_dim(order.argsort(-2), -2)

    def _refitted(self, groups: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of a `Digest`."""
        groups = groups.movedim(-2, 0)
        absent = groups.unsqueeze(-1) < 0
        terms = groups.clamp_min(0)
        own = one_hot(terms, table.shape[-2]).masked_fill_(absent, 0)
        near = take(table.mT, terms.unsqueeze(-2)).mT.masked_fill(absent, -1)
        regression = self.model.regress(self.rank(own.any(-2), near))
        found = self.contrasts(regression, own.double())
        slots = take(own, regression.index.unsqueeze(-2)).double()
        covariances = torch.stack([found[..., 1:], classical_covariance(regression, slots)], -3)
        estimate = found[..., 0].masked_fill(absent[..., 0], torch.nan)
        freedom = regression.degrees_of_freedom[..., 0]
        return estimate.movedim(0, -2), covariances.movedim(0, -4), freedom.movedim(0, -1)

    def _sandwich(self, refits: Regression, maps: Tensor) -> Tensor:
        """The covariance of the combinations `maps` (..., g, k) of the `refits`.

        All take the residuals of the selected terms, so that one product with the columns serves them all.
        """
        weights = refits.spread((maps @ refits.inverse).movedim(-2, 0))
        pulls = (self.model.instruments or self.model.slopes).times(weights).movedim(0, -1)
        return covariance_from(Rows((pulls,)), self._selected, self.cov_type)

    @cached_property
    def _selected(self) -> Regression:
        return self.model.regress(self.standing * self.free)
