"""Backward elimination on t-statistics."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import variances
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import Remainder, moved
from torchsparse_ts.linalg.rows import take

# The best of many stand-ins for a preferred term passes the cutoff by chance. So theirs rises by up to this
# share, with the squared correlation of the two estimates.
HANDICAP = 0.3


@dataclass(frozen=True, eq=False)
class Rule:
    """The masks of `Terms`, and the t that each term must exceed: (..., p), or for a fit's slots."""

    kept: Tensor
    positive: Tensor
    preferred: Tensor
    cutoff: Tensor


def prune(fit: Regression, rule: Rule, cov_type: str) -> Regression:
    """Drop the weakest term of `fit` until each passes its cutoff.

    t uses the larger of the classical and the sandwich error, and keeps its sign for `positive` terms.
    A term that fails with the classical error fails anyway, so those go first, with no pass over the data.
    """
    on_gpu, rest = not fit.coef.is_cpu, None
    while not rest:
        slots = Rule(*(take(part, fit.index) for part in vars(rule).values()))
        slots = replace(slots, kept=slots.kept | ~fit.used)
        classical, robust = (fit.coef, fit.inverse, fit.mean_square, fit.degrees_of_freedom), None
        if on_gpu:
            # The small loop runs on the host. The sandwich goes along, so that the GPU is waited for once.
            slots, classical, robust = moved((slots, classical, variances(fit, cov_type)), CPU)
        dropped = _fail_classically(slots, *classical)
        if not dropped.any():
            dropped = _weakest(slots, classical[0], variances(fit, cov_type) if robust is None else robust)
            if not dropped.any():
                break
            rest = None if on_gpu else Remainder.of(dropped.any(-1, keepdim=True))
        support = fit.spread(fit.used & ~dropped.to(fit.used.device))
        if rest:
            some, rank, its_rule = rest.take((fit, ranked(support, rule.kept), rule))
            support = rest.put(support, prune(some.model.regress(rank, some), its_rule, cov_type).support)
        fit = fit.model.regress(ranked(support, rule.kept), within=fit)
    return fit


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
    inverse, kept = inverse.expand(*coef.shape, -1).clone(), rule.kept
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
        coef, mean_square = coef - ratio * value, mean_square + (value.square() / pivot).nan_to_num(0.0)
        freedom, rule = freedom + selector.sum(-1, keepdim=True), replace(rule, kept=rule.kept | weakest)
    return rule.kept & ~kept
