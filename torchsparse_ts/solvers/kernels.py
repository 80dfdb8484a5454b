"""Operations for which NumPy, on views of CPU tensors, is several times faster than torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

Array = Any  # a NumPy array on a CPU, else a tensor; used only in ways that suit both
# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
# Rows beyond a multiple of this cost as much as a whole block, on a matrix of more than so many numbers.
ROW_BLOCK, LARGE = 4, 2**20
NUMPY_DEVICES = {"cpu"}
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, by NumPy where that is faster. Of XᵀX it computes one triangle."""
    rows, numbers = left.shape[-2], right.shape[-2:].numel()
    # With more threads, NumPy's would fight torch's. For two rows, torch's two passes beat NumPy's packing.
    in_numpy = rows != 2 if torch.get_num_threads() == 1 else rows == 1 and numbers < ONE_THREAD
    if not (in_numpy and left.is_cpu and _suits_blas(left) and _suits_blas(right)):
        return left @ right
    if left.ndim == 2 and 2 < rows < 32 and numbers > LARGE:
        left = pad(left, (0, 0, 0, -rows % ROW_BLOCK))
    with np.errstate(all="ignore"):
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())[..., :rows, :]


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (by_row, by_column) = matrix.shape[-2:], matrix.stride()[-2:]
    return (by_column == 1 and by_row >= columns) or (by_row == 1 and by_column >= rows)


def self_product(chunk: Tensor) -> Tensor:
    return product(chunk.mT, chunk)


def row_products(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row of (B, k) times its own matrix of (B, k, m)."""
    return product(rows.unsqueeze(-2), matrices).squeeze(-2)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which makes the first write to a large array six times faster."""
    return (
        torch.from_numpy(np.empty(shape, NUMPY_TYPES[like.dtype])) if like.is_cpu else like.new_empty(shape)
    )


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return empty(shape, like).zero_()


def array(values: Tensor) -> Array:
    """A view on which small operations and indexing are cheapest."""
    return values.numpy() if values.device.type in NUMPY_DEVICES else values


def tensor(values: Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def signs(values: Array) -> Array:
    return values.sign() if isinstance(values, Tensor) else np.sign(values)


def clamped(values: Array, lower: Array, upper: Array) -> Array:
    if isinstance(values, Tensor):
        return values.clamp(lower, upper)
    raised = np.maximum(values, lower)
    return np.minimum(raised, upper, out=raised)


def at_least(values: Array, floor: float) -> Array:
    """In place."""
    return values.clamp_min_(floor) if isinstance(values, Tensor) else np.maximum(values, floor, out=values)


def indices(values: Array) -> Array:
    return values.long() if isinstance(values, Tensor) else values.astype(np.int64)


def select(values: Array, dim: int, index: Array) -> Array:
    return values.index_select(dim, index) if isinstance(values, Tensor) else values.take(index, dim)


def nonzero(mask: Array) -> Array:
    return mask.nonzero()[:, 0] if isinstance(mask, Tensor) else mask.nonzero()[0]


def add_product(target: Array, left: Array, right: Array) -> None:
    """`target += left * right` in one pass, which NumPy cannot do."""
    tensor(target).addcmul_(tensor(left), tensor(right))
