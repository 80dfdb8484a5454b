"""What is kept of a group of refitted terms. `Digest`, in `infer/double_selection.py`, has the arguments."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.matrix import padded


def estimate_and_variance(estimate: Tensor, covariances: Tensor, _: Tensor) -> Tensor:
    """The estimate of a single term and its sandwich variance, which is NaN wherever the estimate is."""
    return torch.cat([estimate, covariances[..., 0, 0, :] + 0 * estimate], -1)


def estimate_and_larger_variance(estimate: Tensor, covariances: Tensor, _: Tensor) -> Tensor:
    """The same with the larger of the sandwich and the classical variance, for rare outcomes."""
    return torch.cat([estimate, covariances[..., 0, :].amax(-2) + 0 * estimate], -1)


def wald(estimate: Tensor, covariances: Tensor, freedom: Tensor) -> Tensor:
    """F for the group's being zero, and its two degrees of freedom.

    It is the smaller of the sandwich and the classical one: alone, the sandwich collapses on rare counts.
    """
    used = ~estimate.isnan().unsqueeze(-2)
    values = estimate.nan_to_num(0.0).unsqueeze(-2)
    statistics = (values * solved(padded(covariances, used), values)).sum(-1)
    count = used.sum((-2, -1))
    weaker = statistics[..., 0].nan_to_num(torch.inf).minimum(statistics[..., 1])
    return torch.stack([weaker.clamp_min(0) / count, count, freedom], -1)
