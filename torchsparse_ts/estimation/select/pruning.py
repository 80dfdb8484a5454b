"""Backward elimination of terms by their t, and of groups of terms by their F."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance
from torchsparse_ts.estimation.select.batched_elimination import eliminated_in_step
from torchsparse_ts.estimation.select.groups import equivalent_z, group_wald
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import Remainder, changed, moved
from torchsparse_ts.linalg.rows import take

# The best of many stand-ins for a preferred term passes the cutoff by chance. So theirs rises by up to this
# share, with the squared correlation of the two estimates.
HANDICAP = 0.3
FEW_SLOTS = 2**15  # in a batch. The host eliminates among so many sooner than a GPU has launched its steps.


@dataclass(frozen=True, eq=False)
class Rule:
    """The masks of `Terms`, and the t that each term must exceed: (..., p), or for a fit's slots.

    Terms with the same `leader`, if that is given, stay or go together. Their F must be as rare as that t.
    """

    kept: Tensor
    positive: Tensor
    preferred: Tensor
    cutoff: Tensor
    leader: Tensor | None = None

    def for_slots(self, fit: Regression) -> "Rule":
        slots = changed(self, lambda values, _: take(values, fit.index))
        return replace(slots, kept=slots.kept | ~fit.used)


def prune(fit: Regression, rule: Rule, cov_type: str, roughly: bool = False) -> Regression:
    """Drop the weakest term or group of `fit` until each passes its cutoff.

    t uses the larger of the classical and the sandwich error, and keeps its sign for `positive` terms.
    After a round of drops the sandwich is taken from the new residuals, and the rest are tested once more.
    Pruning `roughly` stops after one round.
    """
    while True:
        # A term that fails with the classical error fails anyway. Those go first, with no pass over the data.
        if rule.leader is None and (dropped := _failing_terms(fit, rule.for_slots(fit), None)).any():
            fit = _without(dropped, fit, rule)
        slots = rule.for_slots(fit)
        if slots.leader is None:
            dropped = _failing_terms(fit, slots, covariance(fit, cov_type, ~slots.kept))
        else:
            dropped = _failing_group(fit, slots, slots.leader, cov_type)
        if not dropped.any():
            return fit
        if roughly:
            return _without(dropped, fit, rule)
        if rest := Remainder.of(dropped.any(-1, keepdim=True).to(fit.used.device)):
            # The problems that dropped nothing are done, and the others go on without them.
            some, its_rule, its_dropped = rest.take((fit, rule, dropped))
            support = rest.put(
                fit.support, prune(_without(its_dropped, some, its_rule), its_rule, cov_type).support
            )
            return fit.model.regress(ranked(support, rule.kept), within=fit)
        fit = _without(dropped, fit, rule)


def _without(dropped: Tensor, fit: Regression, rule: Rule) -> Regression:
    support = fit.spread(fit.used & ~dropped.to(fit.used.device))
    return fit.model.regress(ranked(support, rule.kept), within=fit)


def _failing_terms(fit: Regression, slots: Rule, sandwich: Tensor | None) -> Tensor:
    """A mask of slots."""
    cutoff = _handicapped(slots, fit.inverse) if sandwich is None else slots.cutoff
    estimates = fit.coef, fit.inverse, sandwich, fit.mean_square, fit.degrees_of_freedom
    parts = *estimates, cutoff, slots.kept, slots.positive, slots.preferred
    if not fit.coef.is_cpu and fit.coef.numel() <= FEW_SLOTS:
        parts = moved(parts, CPU)
    return eliminated_in_step(*parts)


def _handicapped(slots: Rule, inverse: Tensor) -> Tensor:
    """The cutoffs of the classical t, which are higher for the stand-ins of preferred terms."""
    contested = slots.preferred & ~slots.kept
    if not contested.any():
        return slots.cutoff
    unit = inverse.diagonal(dim1=-2, dim2=-1).reciprocal().nan_to_num_(0.0, 0.0)
    likeness = (inverse.square() * (unit * contested).unsqueeze(-2)).amax(-1) * unit
    return slots.cutoff * (1 + HANDICAP * likeness.clamp_(0, 1) * ~slots.preferred)


def _failing_group(fit: Regression, slots: Rule, leader: Tensor, cov_type: str) -> Tensor:
    tested = ~slots.kept
    robust, size = group_wald(fit.coef, covariance(fit, cov_type), leader, tested)
    classical, _ = group_wald(fit.coef, classical_covariance(fit), leader, tested)
    z = equivalent_z(robust.minimum(classical), size, fit.degrees_of_freedom)
    margin, weakest = (z / slots.cutoff).nan_to_num(0.0).masked_fill(~tested, torch.inf).min(-1, keepdim=True)
    return tested & (leader == take(leader, weakest)) & (margin <= 1)


def ranked(terms: Tensor, keep: Tensor) -> Tensor:
    """The rank for `regress` of a mask of terms: of dependent ones, those that are kept stay."""
    return terms * (1 + keep.to(torch.int8))
