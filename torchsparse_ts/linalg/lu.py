"""Inverses and solves of a batch of matrices. A singular one gives numbers that are not finite."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast

# After `torch.set_num_threads`, MKL hangs or errs on a batch of matrices over 150 wide (pytorch issue
# 142815).
SAFE_WIDTH = 128


def inverse_of(matrix: Tensor) -> Tensor:
    return _safely(lambda each: torch.linalg.inv_ex(each).inverse, matrix)


def solved(matrix: Tensor, vector: Tensor) -> Tensor:
    """A⁻¹v, for a `vector` (..., k)."""
    if vector.shape[-1] == 1:  # LAPACK would be called once for each number.
        return vector / matrix[..., 0]
    found = _safely(lambda *each: torch.linalg.solve_ex(*each).result, matrix, vector.unsqueeze(-1))
    return found.squeeze(-1)


def _safely(work: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    batch = broadcast(*(each.shape[:-2] for each in matrices))
    if matrices[0].shape[-1] <= SAFE_WIDTH or not matrices[0].is_cpu or batch.numel() < 2:
        return work(*matrices)
    flat = [each.expand(*batch, -1, -1).flatten(0, -3) for each in matrices]
    return torch.stack(list(map(work, *flat))).unflatten(0, batch)
