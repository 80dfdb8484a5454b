"""Operations for which NumPy, on views of CPU tensors, is much faster than torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from torchsparse_ts.linalg.threads import is_alone

# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
LARGE = 2**19  # numbers; from here on, memory costs more than calls


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient. Of XᵀX, a CPU computes one triangle."""
    left = left.detach()
    right = right.detach()
    rows = left.shape[-2]
    numbers = right.shape[-2:].numel()
    in_numpy = is_alone() or (rows == 1 and numbers < ONE_THREAD)
    with np.errstate(all="ignore"):
        if in_numpy and left.is_cpu and _suits_blas(left) and _suits_blas(right):
            return torch.from_numpy(left.numpy() @ right.numpy())
    return left @ right


def _suits_blas(matrix: Tensor) -> bool:
    rows, columns = matrix.shape[-2:]
    by_row, by_column = matrix.stride()[-2:]
    return (by_column == 1 and by_row >= columns) or (by_row == 1 and by_column >= rows)


def rfft(values: Tensor, length: int) -> Tensor:
    """Along the last dimension, padded to `length`. SciPy keeps its plans, and asks for huge pages."""
    if not values.is_cpu:
        return torch.fft.rfft(values, length)
    return torch.from_numpy(fft.rfft(values.detach().numpy(), length, workers=torch.get_num_threads()))


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array six times faster."""
    if not like.is_cpu or math.prod(shape) < LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return empty(shape, like).zero_()
