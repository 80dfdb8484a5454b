"""Scales that bring a matrix's entries near 1."""

import torch
from torch import Tensor

# A Gram matrix scaled to a unit diagonal has no entry above 1; far more shows that it is not one.
GRAM_LIKE = 10.0


def equilibrate(matrix: Tensor) -> Tensor:
    """Row and column factors (..., 2, p): for a unit diagonal if A is like a Gram matrix, else unit sizes."""
    sizes = matrix.abs().nan_to_num_(0.0, 0.0)
    diagonal = sizes.diagonal(dim1=-2, dim2=-1)
    filler = positive(diagonal.amax(-1, keepdim=True))
    scale = torch.where(diagonal == 0, filler, diagonal).rsqrt()
    largest = (sizes.mul_(scale.unsqueeze(-2)).amax(-1) * scale).amax(-1, keepdim=True)
    gram_like = (largest <= GRAM_LIKE) & ((largest * GRAM_LIKE >= 1) | (largest == 0))
    # On a GPU, asking costs more than the rest of the work.
    if matrix.is_cpu and gram_like.all():
        return torch.stack([scale, scale], -2)
    sizes = matrix.abs().nan_to_num_(0.0, 0.0)
    left = torch.where(gram_like, scale, 1 / positive(sizes.amax(-1)))
    right = torch.where(gram_like, scale, 1 / positive(sizes.mul_(left.unsqueeze(-1)).amax(-2)))
    return torch.stack([left, right], -2)


def positive(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, 1.0)
