"""Operations for which NumPy or compiled code, on views of CPU tensors, is several times faster than torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from torch.nn.functional import pad

from torchsparse_ts.linalg.lanes import LANES
from torchsparse_ts.linalg.tiles import tiled_gram

# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
MAX_TILED = 256  # columns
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


def self_product(chunk: Tensor) -> Tensor:
    """XᵀX for X (..., n, p), without a gradient."""
    # A tile needs the registers of AVX-512. From three threads on, torch's slower products win.
    tiles = chunk.is_cpu and torch.get_num_threads() <= 2 and get_cpu_capability() == "AVX512"
    if not (tiles and chunk.is_contiguous() and chunk.dtype == torch.float64 and LANES <= chunk.shape[-1] <= MAX_TILED):
        return product(chunk.mT, chunk)
    flat = chunk.detach().view(chunk.shape[:-2].numel(), *chunk.shape[-2:])
    return torch.from_numpy(tiled_gram(flat.numpy())).view(*chunk.shape[:-2], chunk.shape[-1], -1)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array six times faster."""
    if not like.is_cpu or math.prod(shape) < LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return empty(shape, like).zero_()
