"""Operations for which NumPy, on views of CPU tensors, is several times faster than torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# NumPy multiplies a vector by a matrix of fewer numbers without starting threads, which would fight torch's.
ONE_THREAD = 9000
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. Of XᵀX, NumPy computes one triangle."""
    if not left.is_cpu or (
        torch.get_num_threads() > 1 and not (left.shape[-2] == 1 and right.shape[-2:].numel() < ONE_THREAD)
    ):
        return left @ right
    with np.errstate(all="ignore"):
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())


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


def argmax(values: Tensor) -> Tensor:
    """The first largest entry of each row of (B, P), as (B, 1)."""
    if not values.is_cpu:
        return values.argmax(1, keepdim=True)
    return torch.from_numpy(values.numpy().argmax(1, keepdims=True))


def nonzero(mask: Tensor) -> tuple[Tensor, ...]:
    """The rows and the columns at which (B, L) is true."""
    if not mask.is_cpu:
        return mask.nonzero(as_tuple=True)
    return tuple(map(torch.from_numpy, np.divmod(np.flatnonzero(mask.numpy()), max(1, mask.shape[1]))))
