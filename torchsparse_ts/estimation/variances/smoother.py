"""Nadaraya–Watson smoothing of squared residuals, in bounded memory."""

import math

import torch
from torch import Tensor

from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS, Rows, apply

# In standard deviations. The widest is all but a constant variance.
BANDWIDTHS = (0.15, 0.25, 0.4, 0.6, 1.0, 1.6, 2.5, 10.0)
# Longer data are averaged over this many evenly spaced rows, which keeps the time linear in n.
MAX_ANCHORS = 4096


class KernelSmoother:
    """Gaussian kernel averages of `squares` (..., n) over the standardised `columns` (..., d)."""

    def __init__(self, features: Rows, columns: Tensor, squares: Tensor, frequency: Tensor) -> None:
        """Standardise the chosen `columns`, and pick evenly spread rows at which to smooth the `squares`."""
        self.features = features
        self.squares = squares
        self.share = frequency / frequency.sum(-1, keepdim=True)
        used, self.index = columns.to(squares.dtype).topk(max(1, int(columns.count_nonzero(-1).max())))
        points = self._chosen(features)
        self.centre = apply(points.mT, self.share).unsqueeze(-2)
        variance = apply((points - self.centre).square().mT, self.share)
        self.unit = (used * variance.rsqrt()).nan_to_num(0.0, 0.0).unsqueeze(-2)
        self.anchors = torch.arange(
            0, features.n_rows, math.ceil(features.n_rows / MAX_ANCHORS), device=used.device
        )
        self.anchor_points = (points[..., self.anchors, :] - self.centre) * self.unit

    def at(self, features: Rows, bandwidths: Tensor) -> Tensor:
        """The averages (..., n, L) for `bandwidths` (..., L). A row never sets its own variance."""
        points = (self._chosen(features) - self.centre) * self.unit
        prior = self.share[..., None, self.anchors].log()
        squares = self.squares[..., self.anchors]
        step = max(1, CHUNK_ELEMENTS // squares.numel())
        averages = []
        for rows in torch.arange(features.n_rows, device=points.device).split(step):
            distance = torch.cdist(points[..., rows, :], self.anchor_points).square()
            if features is self.features:
                distance.masked_fill_(rows.unsqueeze(-1) == self.anchors, torch.inf)
            kernels = (
                (prior - distance / (2 * width[..., None, None] ** 2)).softmax(-1)
                for width in bandwidths.unbind(-1)
            )
            averages.append(torch.stack([apply(kernel, squares) for kernel in kernels], -1))
        return torch.cat(averages, -2)

    def best_bandwidth(self, floor: float) -> Tensor:
        """The bandwidth (..., 1) with the best leave-one-out Gaussian likelihood."""
        bandwidths = self.squares.new_tensor(BANDWIDTHS)
        variances = self.at(self.features, bandwidths).clamp_min(floor)
        loss = apply((variances.log() + self.squares.unsqueeze(-1) / variances).mT, self.share)
        return bandwidths[loss.argmin(-1, keepdim=True)]

    def _chosen(self, features: Rows) -> Tensor:
        return features.columns(self.index).rowwise(lambda _, chunk: chunk, dim=-2)
