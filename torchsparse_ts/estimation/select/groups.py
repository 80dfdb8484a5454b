"""Terms that are selected together, as the levels of a category or a network's weights on one input are."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import apply


def group_wald(coef: Tensor, covariance: Tensor, leader: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """For each slot (..., k), Wald's statistic of its group, and the group's size.

    Slots that are `used` form a group if they have the same `leader`.
    """
    together = (leader.unsqueeze(-1) == leader.unsqueeze(-2)) & used.unsqueeze(-2)
    within = padded(covariance * together, used)
    coef = coef * used
    shares = coef * solved(within, coef)
    return apply(together.to(coef.dtype), shares.nan_to_num(0.0)), together.sum(-1)


def equivalent_z(wald: Tensor, size: Tensor, freedom: Tensor) -> Tensor:
    """The |z| with the p-value of F = `wald` / `size`."""
    return -torch.special.ndtri(rough_p_value(wald, size, freedom) / 2)


def rough_p_value(wald: Tensor, size: Tensor, freedom: Tensor) -> Tensor:
    """Of F = `wald` / `size`, by Paulson's (1942) approximation."""
    ratio = (wald / size) ** (1 / 3)
    above = 2 / (9 * size)
    below = 2 / (9 * freedom)
    one_sided = ((1 - below) * ratio - 1 + above) / (below * ratio.square() + above).sqrt()
    return torch.special.ndtr(-one_sided)
