"""What the pivots compute on: NumPy views on a CPU, where small operations cost a third, else tensors.

Arithmetic and indexing are the same on both. This file holds the few operations that differ.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
NUMPY_DEVICES = {"cpu"}


def array(values: Tensor) -> Array:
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
