"""Backward elimination within a fit's own matrices, with no pass over its rows."""

import torch
from torch import Tensor


def eliminated(
    coef: Tensor,
    inverse: Tensor,
    sandwich: Tensor | None,
    mean_square: Tensor,
    freedom: Tensor,
    cutoff: Tensor,
    kept: Tensor,
    positive: Tensor,
    preferred: Tensor,
) -> Tensor:
    """The mask of the terms that go when each problem drops its weakest until every t passes its `cutoff`.

    Tensors are (..., k) or (..., k, k), or (..., 1) for `mean_square` and `freedom`. The classical covariance
    is `inverse` times their ratio. t uses that or any `sandwich`, whichever is larger, and keeps its sign for
    `positive` terms. Terms that are `kept` stay, and `preferred` ones go last.
    """
    square = (*coef.shape, coef.shape[-1])
    inverse = inverse.expand(square).clone()
    sandwich = None if sandwich is None else sandwich.expand(square).clone()
    settled = kept.expand_as(coef).clone()
    for n_dropped in range(coef.shape[-1]):
        variance = inverse.diagonal(dim1=-2, dim2=-1) * (mean_square / (freedom + n_dropped))
        if sandwich is not None:
            robust = sandwich.diagonal(dim1=-2, dim2=-1)
            variance = variance.where(robust <= variance, robust)
        margin = coef.where(positive, coef.abs()) / (variance.sqrt() * cutoff)
        order = margin.nan_to_num(0.0)
        order = torch.where(preferred, 1 + order.exp(), order).masked_fill_(settled | (margin > 1), torch.inf)
        least, weakest = order.min(-1, keepdim=True)
        if not (goes := least < torch.inf).any():
            break
        settled.scatter_(-1, weakest, goes | settled.gather(-1, weakest))

        # The term is swept out of the coefficients and both matrices.
        row = _row(inverse, weakest)
        pivot = row.gather(-1, weakest)
        goes &= pivot.abs() > 0
        ratio = (row / pivot).where(goes, 0.0)
        value = coef.gather(-1, weakest)
        mean_square = mean_square + (value.square() / pivot).where(goes, 0.0)
        coef = coef - ratio * value
        inverse.addcmul_(ratio.unsqueeze(-1), row.unsqueeze(-2), value=-1)
        if sandwich is not None:
            row = _row(sandwich, weakest)
            crossed = row - ratio * row.gather(-1, weakest) / 2
            sandwich.addcmul_(ratio.unsqueeze(-1), crossed.unsqueeze(-2), value=-1)
            sandwich.addcmul_(crossed.unsqueeze(-1), ratio.unsqueeze(-2), value=-1)
    return settled & ~kept


def _row(matrices: Tensor, index: Tensor) -> Tensor:
    return matrices.take_along_dim(index.unsqueeze(-1), -2).squeeze(-2)
