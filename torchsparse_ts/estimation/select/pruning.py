"""Backward elimination on t-statistics."""

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.sandwich import covariance
from torchsparse_ts.linalg.rows import take


def prune(fit: Regression, keep: Tensor, positive: Tensor, cutoff: Tensor, cov_type: str) -> Regression:
    """Drop the weakest term of `fit` until each has |t| above its `cutoff` (..., p).

    t uses the larger of the classical and the sandwich error, and keeps its sign for `positive` terms.
    A term that fails with the classical error fails anyway, so those go first, with no pass over the data.
    """
    while True:
        rule = fit.used & ~take(keep, fit.index), take(positive, fit.index), take(cutoff, fit.index)
        dropped = _fail_classically(fit, *rule)
        if not dropped.any():
            variance = covariance(fit, cov_type).diagonal(dim1=-2, dim2=-1)
            dropped = _weakest(fit.coef, variance, *rule)
            if not dropped.any():
                return fit
        fit = fit.model.regress(ranked(fit.spread(fit.used & ~dropped), keep), within=fit)


def ranked(terms: Tensor, keep: Tensor) -> Tensor:
    """The rank for `regress` of a mask of terms: of dependent ones, those that are kept stay."""
    return terms * (1 + keep.to(torch.int8))


def _weakest(coef: Tensor, variance: Tensor, free: Tensor, signed: Tensor, cutoff: Tensor) -> Tensor:
    """A mask of the one slot furthest below its cutoff, if any is below."""
    margin = (torch.where(signed, coef, coef.abs()) / (variance.sqrt() * cutoff)).nan_to_num(0.0)
    lowest, slot = margin.masked_fill(~free, torch.inf).min(-1, keepdim=True)
    return torch.zeros_like(margin, dtype=torch.bool).scatter_(-1, slot, lowest <= 1)


def _fail_classically(fit: Regression, free: Tensor, signed: Tensor, cutoff: Tensor) -> Tensor:
    coef, mean_square, freedom = fit.coef, fit.mean_square, fit.degrees_of_freedom
    inverse, remaining = fit.inverse.expand(*coef.shape, -1).clone(), free.expand_as(coef)
    while True:
        diagonal = inverse.diagonal(dim1=-2, dim2=-1)
        weakest = _weakest(coef, diagonal * mean_square / freedom, remaining, signed, cutoff)
        if not weakest.any():
            return free & ~remaining
        # Sweep the slot out of the inverse and the coefficients.
        selector = weakest.to(coef.dtype)
        column = (selector.unsqueeze(-2) @ inverse).squeeze(-2)
        pivot, value = ((part * selector).sum(-1, keepdim=True) for part in (column, coef))
        ratio = (column / pivot).nan_to_num(0.0)
        inverse.addcmul_(column.unsqueeze(-1), ratio.unsqueeze(-2), value=-1)
        coef, mean_square = coef - ratio * value, mean_square + (value.square() / pivot).nan_to_num(0.0)
        freedom, remaining = freedom + selector.sum(-1, keepdim=True), remaining & ~weakest
