"""How much to trust each member of a combination.

A series' weights are pulled towards those of its whole panel, and the panel's towards equal weights. Series
move together, so the panel counts for the square root of their number.
"""

import torch
from torch import Tensor

from torchsparse_ts.linalg.small import non_negative_solve

# Leaving the weights that it is pulled to costs a series this much χ² for a unit of squared distance.
PULL = 20.0


def stacked(errors: Tensor) -> Tensor:
    """Weights (series, members) that are not negative and sum to 1, from errors (series, n, members)."""
    count = errors.shape[-1]
    n_series = max(1, int(errors.any(2).any(1).sum()))  # A constant series has no say.
    average = errors.mean(-1, keepdim=True)
    # Where members disagree most, as in outbreaks, the noise is largest too, and the evidence weaker.
    disagreement = (errors - average).square().sum(-1, keepdim=True)
    least = errors.square().mul_(disagreement).sum(1).amin(-1) / disagreement.sum((1, 2))
    noise = least.nan_to_num(0.0).maximum(1e-9 * average.square().mean((1, 2))).clamp_min(1e-200)
    squares = errors.mT @ errors / noise.view(-1, 1, 1)
    identity = torch.eye(count)
    of_panel = _least(squares.sum(0, keepdim=True) / n_series**0.5 + PULL * identity)
    if n_series == 1:
        return of_panel.expand(len(errors), -1)
    away = identity - of_panel.T  # takes weights that sum to 1 to their distance from the panel's
    return _least(squares + PULL * away.T @ away)


def second_weight(moments: Tensor, n: Tensor, prior: Tensor) -> Tensor:
    """The same for two members, from their errors' products (..., series, 2, 2), which are worth `n` rows.

    The pull is towards the weight `prior` (..., series).
    """
    first = moments[..., 0, 0]
    second = moments[..., 1, 1]
    both = moments[..., 0, 1]
    precision = n / first.minimum(second).maximum(1e-9 * (first + second))
    slope = (precision * (first - both)).nan_to_num(0.0)
    curvature = (precision * (first + second - 2 * both)).nan_to_num(0.0)
    guide = prior
    if (n_series := int(curvature.any(0).sum())) > 1:
        pull = 2 * PULL * n_series**0.5
        towards = slope.sum(-1, keepdim=True) + pull * prior.mean(-1, keepdim=True)
        guide = (towards / (curvature.sum(-1, keepdim=True) + pull)).clamp(0, 1)
    return ((slope + 2 * PULL * guide) / (curvature + 2 * PULL)).clamp(0, 1)


def _least(matrix: Tensor) -> Tensor:
    """The w ≥ 0 that sums to 1 and has the least wᵀ`matrix`w."""
    weights = non_negative_solve(matrix, matrix.new_ones(matrix.shape[:-1]))
    return weights / weights.sum(1, keepdim=True)
