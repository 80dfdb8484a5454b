"""Operations for which NumPy, on views of CPU tensors, is several times faster than torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
CACHED = 2**17  # numbers that stay in a core's cache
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
    return product(chunk.mT, chunk)


def small_moments(X: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """XᵀX and Xᵀy for many small problems (B, n, p), a few at a time, so that X is read from memory once."""
    (count, _, p), step = X.shape, max(1, CACHED // X.shape[1:].numel())
    gram, cross = X.new_empty(count, p, p), X.new_empty(count, 1, p)
    features, responses, grams, crosses = (part.numpy() for part in (X, y.unsqueeze(1), gram, cross))
    with np.errstate(all="ignore"):
        for span in (slice(start, start + step) for start in range(0, count, step)):
            np.matmul(features[span].mT, features[span], out=grams[span])
            np.matmul(responses[span], features[span], out=crosses[span])
    return gram, cross.squeeze(1)


def row_products(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row of (B, k) times its own matrix of (B, k, m)."""
    return product(rows.unsqueeze(-2), matrices).squeeze(-2)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array six times faster."""
    if not like.is_cpu or math.prod(shape) < LARGE:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, like.new_empty(0).numpy().dtype))


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return empty(shape, like).zero_()
