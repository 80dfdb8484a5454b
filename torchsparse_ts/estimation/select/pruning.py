"""Backward elimination of terms by their t, and of groups of terms by their F."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance
from torchsparse_ts.estimation.select.elimination import eliminated
from torchsparse_ts.estimation.select.groups import equivalent_z, group_wald
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import Remainder, changed, moved
from torchsparse_ts.linalg.rows import take

FEW_SLOTS = 2**15  # in a batch. The host eliminates among so many sooner than a GPU has launched its steps.


@dataclass(frozen=True, eq=False)
class Rule:
    """What a term needs in order to stay: the masks of `Terms`, and the t that it must exceed.

    Each is (..., p), or has an entry for each slot of a fit. Terms with the same `leader`, if that is given,
    stay or go together. Their F must be as rare as that t.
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
            dropped = _failing_terms(fit, slots, covariance(fit, cov_type))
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
    """The mask of the slots that backward elimination drops, by the classical t or with a `sandwich`."""
    estimates = fit.coef, fit.inverse, sandwich, fit.mean_square, fit.degrees_of_freedom
    parts = *estimates, slots.cutoff, slots.kept, slots.positive, slots.preferred
    if not fit.coef.is_cpu and fit.coef.numel() <= FEW_SLOTS:
        parts = moved(parts, CPU)
    return eliminated(*parts)


def _failing_group(fit: Regression, slots: Rule, leader: Tensor, cov_type: str) -> Tensor:
    """The mask of the slots of the weakest group, if its F fails its cutoff."""
    tested = ~slots.kept
    robust, size = group_wald(fit.coef, covariance(fit, cov_type), leader, tested)
    classical, _ = group_wald(fit.coef, classical_covariance(fit), leader, tested)
    z = equivalent_z(robust.minimum(classical), size, fit.degrees_of_freedom)
    margin, weakest = (z / slots.cutoff).nan_to_num(0.0).masked_fill(~tested, torch.inf).min(-1, keepdim=True)
    return tested & (leader == take(leader, weakest)) & (margin <= 1)


def ranked(terms: Tensor, keep: Tensor) -> Tensor:
    """The rank for `regress` of a mask of terms: of dependent ones, those that are kept stay."""
    return terms * (1 + keep.to(torch.int8))
