"""Backward elimination of terms by their t, and of groups of terms by their F."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import classical_covariance, covariance, variances
from torchsparse_ts.estimation.select.groups import equivalent_z, group_wald
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import Remainder, changed, moved
from torchsparse_ts.linalg.rows import take

# The best of many stand-ins for a preferred term passes the cutoff by chance. So theirs rises by up to this
# share, with the squared correlation of the two estimates.
HANDICAP = 0.3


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


def prune(fit: Regression, rule: Rule, cov_type: str) -> Regression:
    """Drop the weakest term or group of `fit` until each passes its cutoff.

    t uses the larger of the classical and the sandwich error, and keeps its sign for `positive` terms.
    """
    while True:
        slots = rule.for_slots(fit)
        is_last_stage = True
        if slots.leader is None:
            dropped, is_last_stage = _failing_terms(fit, slots, cov_type)
        else:
            dropped = _failing_group(fit, slots, slots.leader, cov_type)
        if not dropped.any():
            return fit
        support = fit.spread(fit.used & ~dropped.to(fit.used.device))
        if is_last_stage and fit.coef.is_cpu and (rest := Remainder.of(dropped.any(-1, keepdim=True))):
            # The problems that dropped nothing are done, and the others go on without them.
            some, rank, its_rule = rest.take((fit, ranked(support, rule.kept), rule))
            support = rest.put(support, prune(some.model.regress(rank, some), its_rule, cov_type).support)
            return fit.model.regress(ranked(support, rule.kept), within=fit)
        fit = fit.model.regress(ranked(support, rule.kept), within=fit)


def _failing_terms(fit: Regression, slots: Rule, cov_type: str) -> tuple[Tensor, bool]:
    """A mask of slots, and whether it took the sandwich to find them.

    A term that fails with the classical error fails anyway, so those go first, with no pass over the data.
    """
    classical = fit.coef, fit.inverse, fit.mean_square, fit.degrees_of_freedom
    robust = None
    if not fit.coef.is_cpu:
        # The small loop runs on the host. The sandwich goes along, so that the GPU is waited for once.
        slots, classical, robust = moved((slots, classical, variances(fit, cov_type)), CPU)
    dropped = _fail_classically(slots, *classical)
    if dropped.any():
        return dropped, False
    return _weakest(slots, classical[0], variances(fit, cov_type) if robust is None else robust), True


def _failing_group(fit: Regression, slots: Rule, leader: Tensor, cov_type: str) -> Tensor:
    tested = ~slots.kept
    robust, size = group_wald(fit.coef, covariance(fit, cov_type), leader, tested)
    classical, _ = group_wald(fit.coef, classical_covariance(fit), leader, tested)
    z = equivalent_z(robust.minimum(classical), size, fit.degrees_of_freedom)
    weakest = _weakest(slots, z, torch.ones_like(z))
    return tested & (leader == (leader * weakest).sum(-1, keepdim=True)) & weakest.any(-1, keepdim=True)


def ranked(terms: Tensor, keep: Tensor) -> Tensor:
    """The rank for `regress` of a mask of terms: of dependent ones, those that are kept stay."""
    return terms * (1 + keep.to(torch.int8))


def _weakest(rule: Rule, coef: Tensor, variance: Tensor) -> Tensor:
    """A mask of the one slot furthest below its cutoff, if any is below. Preferred ones go last."""
    margin = (torch.where(rule.positive, coef, coef.abs()) / (variance.sqrt() * rule.cutoff)).nan_to_num_(0.0)
    passes = rule.kept | (margin > 1)
    order = torch.where(rule.preferred, margin.exp() + 1, margin).masked_fill_(passes, torch.inf)
    return torch.zeros_like(passes).scatter_(-1, order.argmin(-1, keepdim=True), True) & ~passes


def _fail_classically(
    rule: Rule, coef: Tensor, inverse: Tensor, mean_square: Tensor, freedom: Tensor
) -> Tensor:
    inverse = inverse.expand(*coef.shape, -1).clone()
    kept = rule.kept
    diagonal = inverse.diagonal(dim1=-2, dim2=-1)
    if (contested := rule.preferred & ~kept).any():
        unit = diagonal.reciprocal().nan_to_num_(0.0, 0.0)
        likeness = (inverse.square() * (unit * contested).unsqueeze(-2)).amax(-1) * unit
        rule = replace(rule, cutoff=rule.cutoff * (1 + HANDICAP * likeness.clamp_(0, 1) * ~rule.preferred))
    while (weakest := _weakest(rule, coef, diagonal * (mean_square / freedom))).any():
        # Sweep the slot out of the inverse and the coefficients.
        selector = weakest.to(coef.dtype)
        column = (selector.unsqueeze(-2) @ inverse).squeeze(-2)
        pivot, value = ((part * selector).sum(-1, keepdim=True) for part in (column, coef))
        ratio = (column / pivot).nan_to_num(0.0)
        inverse.addcmul_(column.unsqueeze(-1), ratio.unsqueeze(-2), value=-1)
        coef = coef - ratio * value
        mean_square = mean_square + (value.square() / pivot).nan_to_num(0.0)
        freedom = freedom + selector.sum(-1, keepdim=True)
        rule = replace(rule, kept=rule.kept | weakest)
    return rule.kept & ~kept
