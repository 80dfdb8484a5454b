"""How much to trust each member of a combination."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.small import non_negative_solve

# Equal weights are hard to beat out of sample. Leaving them costs this much χ² for a unit of squared
# distance.
PULL = 20.0


def stacked(errors: Tensor) -> Tensor:
    """Weights (series, members) that are not negative and sum to 1, from errors (series, n, members)."""
    count = errors.shape[-1]
    average = errors.mean(-1, keepdim=True)
    # Where members disagree most, as in outbreaks, the noise is largest too, and the evidence is that much
    # weaker.
    disagreement = (errors - average).square().sum(-1, keepdim=True)
    least = errors.square().mul_(disagreement).sum(1).amin(-1) / disagreement.sum((1, 2))
    noise = least.nan_to_num(0.0).maximum(1e-9 * average.square().mean((1, 2))).clamp_min(1e-200)
    matrix = errors.mT @ errors / noise.view(-1, 1, 1) + PULL * torch.eye(count)
    weights = non_negative_solve(matrix, matrix.new_ones(len(errors), count))
    return weights / weights.sum(1, keepdim=True)


def second_weight(moments: Tensor, n: Tensor) -> Tensor:
    """The same for two members, from their errors' products (..., 2, 2), which are worth `n` (...) rows."""
    first = moments[..., 0, 0]
    second = moments[..., 1, 1]
    both = moments[..., 0, 1]
    precision = n / first.minimum(second).maximum(1e-9 * (first + second))
    # Equal weights are no guide where the second errs about three times as much or more.
    guide = (4 * (first / second) ** 2).clamp_max(0.5)
    weight = (precision * (first - both) + 2 * PULL * guide) / (
        precision * (first + second - 2 * both) + 2 * PULL
    )
    return weight.nan_to_num(0.0).clamp(0, 1)
