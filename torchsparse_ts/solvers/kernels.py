"""Operations for which NumPy, on views of CPU tensors, is several times faster than torch."""

import numpy as np
import torch
from torch import Tensor

TINY_MATRIX = 400  # numbers, below which torch multiplies by a plain loop


def self_product(chunk: Tensor) -> Tensor:
    """XᵀX, of which NumPy computes one triangle. With more threads, NumPy's would fight torch's."""
    return _product(chunk.mT, chunk, in_numpy=torch.get_num_threads() == 1)


def row_products(rows: Tensor, matrices: Tensor) -> Tensor:
    """Each row of (B, k) times its own matrix of (B, k, m)."""
    return _product(rows.unsqueeze(1), matrices, in_numpy=matrices.shape[1:].numel() < TINY_MATRIX).squeeze(1)


def argmax(values: Tensor) -> Tensor:
    """The first largest entry of each row of (B, P), as (B, 1)."""
    if not values.is_cpu:
        return values.argmax(1, keepdim=True)
    return torch.from_numpy(values.numpy().argmax(1, keepdims=True))


def _product(left: Tensor, right: Tensor, in_numpy: bool) -> Tensor:
    if not (in_numpy and left.is_cpu):
        return left @ right
    with np.errstate(all="ignore"):
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
