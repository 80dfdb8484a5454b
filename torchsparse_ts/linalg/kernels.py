"""Operations for which NumPy, on views of CPU tensors, is several times faster than torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
LARGE = 2**19  # numbers; from here on, memory costs more than calls
# NumPy multiplies a few rows by a large matrix in blocks of this many, and a partial block is slower.
ROW_BLOCK, FEW_ROWS = 4, 32


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient. Of XᵀX, NumPy computes one triangle."""
    left, right = left.detach(), right.detach()
    rows, numbers = left.shape[-2], right.shape[-2:].numel()
    # For two rows, torch's two passes over the matrix are quicker than NumPy's copy of it.
    in_numpy = rows != 2 if torch.get_num_threads() == 1 else rows == 1 and numbers < ONE_THREAD
    if not (in_numpy and left.is_cpu and _suits_blas(left) and _suits_blas(right)):
        return left @ right
    if left.ndim == 2 and 2 < rows < FEW_ROWS and numbers > LARGE:
        left = pad(left, (0, 0, 0, -rows % ROW_BLOCK))
    with np.errstate(all="ignore"):
        return torch.from_numpy((left.numpy() @ right.numpy())[..., :rows, :])


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (by_row, by_column) = matrix.shape[-2:], matrix.stride()[-2:]
    return (by_column == 1 and by_row >= columns) or (by_row == 1 and by_column >= rows)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array six times faster."""
    if not like.is_cpu or math.prod(shape) < LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return empty(shape, like).zero_()
