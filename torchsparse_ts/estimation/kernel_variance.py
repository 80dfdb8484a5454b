"""Nadaraya–Watson smoothing of squared residuals, in bounded memory."""

import math

import torch
from torch import Tensor

from torchsparse_ts.solvers.rows import CHUNK_ELEMENTS, Rows, apply

# In standard deviations. The widest is all but a constant variance.
BANDWIDTHS = (0.15, 0.25, 0.4, 0.6, 1.0, 1.6, 2.5, 10.0)
# Longer data are averaged over this many evenly spaced rows, which keeps the time linear in n.
MAX_ANCHORS = 4096


def smooth_squares(
    features: Rows, columns: Tensor, squares: Tensor, frequency: Tensor, bandwidth: float | None, floor: float
) -> tuple[Tensor, Tensor]:
    """Each row's average of the other rows' `squares` (..., n), and the bandwidth (..., 1) used."""
    used, index = columns.to(squares.dtype).topk(max(1, int(columns.count_nonzero(-1).max())))
    points = features.columns(index).rowwise(lambda _, chunk: chunk, dim=-2)
    share = frequency / frequency.sum(-1, keepdim=True)
    points = points - apply(points.mT, share).unsqueeze(-2)
    points = points * (used * apply(points.square().mT, share).rsqrt()).nan_to_num(0.0, 0.0).unsqueeze(-2)

    n = features.n_rows
    anchors = torch.arange(0, n, math.ceil(n / MAX_ANCHORS), device=squares.device)
    widths = BANDWIDTHS if bandwidth is None else (bandwidth,)
    step = max(1, CHUNK_ELEMENTS // (len(anchors) * squares[..., 0].numel()))
    estimates = []
    for rows in torch.arange(n, device=squares.device).split(step):
        distance = torch.cdist(points[..., rows, :], points[..., anchors, :]).square()
        # Its own residual would let a row set its own weight.
        prior = frequency[..., None, anchors].log().masked_fill(rows.unsqueeze(-1) == anchors, -torch.inf)
        kernels = ((prior - distance / (2 * width**2)).softmax(-1) for width in widths)
        estimates.append(torch.stack([apply(kernel, squares[..., anchors]) for kernel in kernels], -1))
    variances = torch.cat(estimates, -2).clamp_min(floor)
    best = apply((variances.log() + squares.unsqueeze(-1) / variances).mT, share).argmin(-1, keepdim=True)
    return variances.take_along_dim(best.unsqueeze(-1), -1).squeeze(-1), squares.new_tensor(widths)[best]
