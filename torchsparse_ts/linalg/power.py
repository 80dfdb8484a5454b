"""The power iteration."""

from collections.abc import Callable

import torch
from torch import Tensor


def unit(vectors: Tensor) -> Tensor:
    """Vectors (..., p) scaled to length one. Zero stays zero."""
    return torch.nn.functional.normalize(vectors, dim=-1, eps=torch.finfo(vectors.dtype).tiny)


def irregular(like: Tensor) -> Tensor:
    """A start (..., p) to which no patterned leading vector is orthogonal."""
    index = torch.arange(like.shape[-1], dtype=like.dtype, device=like.device)
    return (index.square().sin() + 0.5).expand_as(like)


def power_iteration(times: Callable[[Tensor], Tensor], vector: Tensor, steps: int) -> Tensor:
    """The leading eigenvector of the symmetric map `times`, with about its eigenvalue as its length."""
    for _ in range(steps):
        vector = times(unit(vector))
    return vector
