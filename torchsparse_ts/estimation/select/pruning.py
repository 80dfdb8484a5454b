"""Backward elimination on t-statistics."""

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import variances
from torchsparse_ts.linalg.devices import CPU, together
from torchsparse_ts.linalg.nested import Remainder
from torchsparse_ts.linalg.rows import take


def prune(
    fit: Regression, keep: Tensor, positive: Tensor, preferred: Tensor, cutoff: Tensor, cov_type: str
) -> Regression:
    """Drop the weakest term of `fit` until each has |t| above its `cutoff` (..., p).

    t uses the larger of the classical and the sandwich error, and keeps its sign for `positive` terms.
    A term that fails with the classical error fails anyway, so those go first, with no pass over the data.
    """
    while True:
        rule = (
            fit.used & ~take(keep, fit.index),
            *(take(part, fit.index) for part in (positive, preferred, cutoff)),
        )
        classical, rest = (fit.coef, fit.inverse, fit.mean_square, fit.degrees_of_freedom, *rule), None
        # These small loops run on the host. A GPU sends the sandwich along, to be waited for only once.
        on_host = together(CPU, *classical, *([] if keep.is_cpu else [variances(fit, cov_type)]))
        dropped = _fail_classically(*on_host[:8])
        if dropped is None:
            dropped = _weakest(
                on_host[0], variances(fit, cov_type) if keep.is_cpu else on_host[8], *on_host[4:8]
            )
            if not dropped.any():
                return fit
            rest = Remainder.of(dropped.any(-1, keepdim=True)) if keep.is_cpu else None
        support = fit.spread(fit.used & ~dropped.to(keep.device))
        if rest:
            some, chosen, rules = rest.take((fit, ranked(support, keep), (keep, positive, preferred, cutoff)))
            support = rest.put(support, prune(some.model.regress(chosen, some), *rules, cov_type).support)
        fit = fit.model.regress(ranked(support, keep), within=fit)
        if rest:
            return fit


def ranked(terms: Tensor, keep: Tensor) -> Tensor:
    """The rank for `regress` of a mask of terms: of dependent ones, those that are kept stay."""
    return terms * (1 + keep.to(torch.int8))


def _weakest(
    coef: Tensor, variance: Tensor, free: Tensor, signed: Tensor, preferred: Tensor, cutoff: Tensor
) -> Tensor:
    """A mask of the one slot furthest below its cutoff, if any is below. Preferred ones go last."""
    margin = (torch.where(signed, coef, coef.abs()) / (variance.sqrt() * cutoff)).nan_to_num(0.0)
    fails = free & (margin <= 1)
    order = torch.where(preferred, margin.exp() + 1, margin).masked_fill_(~fails, torch.inf)
    return fails & torch.zeros_like(fails).scatter_(-1, order.argmin(-1, keepdim=True), True)


def _fail_classically(
    coef: Tensor,
    inverse: Tensor,
    mean_square: Tensor,
    freedom: Tensor,
    free: Tensor,
    signed: Tensor,
    preferred: Tensor,
    cutoff: Tensor,
) -> Tensor | None:
    inverse, remaining = inverse.expand(*coef.shape, -1).clone(), free
    while True:
        diagonal = inverse.diagonal(dim1=-2, dim2=-1)
        weakest = _weakest(coef, diagonal * mean_square / freedom, remaining, signed, preferred, cutoff)
        if not weakest.any():
            return None if remaining is free else free & ~remaining
        # Sweep the slot out of the inverse and the coefficients.
        selector = weakest.to(coef.dtype)
        column = (selector.unsqueeze(-2) @ inverse).squeeze(-2)
        pivot, value = ((part * selector).sum(-1, keepdim=True) for part in (column, coef))
        ratio = (column / pivot).nan_to_num(0.0)
        inverse.addcmul_(column.unsqueeze(-1), ratio.unsqueeze(-2), value=-1)
        coef, mean_square = coef - ratio * value, mean_square + (value.square() / pivot).nan_to_num(0.0)
        freedom, remaining = freedom + selector.sum(-1, keepdim=True), remaining & ~weakest
