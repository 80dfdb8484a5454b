"""Linear recursions with coefficients that change from row to row, solved with no loop over the rows."""

import torch
from torch import Tensor


def linear_recursion(factors: Tensor, inputs: Tensor) -> Tensor:
    """sₜ = Aₜ sₜ₋₁ + Bₜ from s₋₁ = 0, for `factors` A (..., n, s, s) and `inputs` B (..., n, s, m).

    Pairs of rows merge into a recursion of half the length, whose solution gives the rows between. The work
    is linear in n, and takes log n rounds.
    """
    n = inputs.shape[-3]
    if n == 1:
        return inputs
    first_factors, second_factors = factors[..., : n - 1 : 2, :, :], factors[..., 1::2, :, :]
    first_inputs, second_inputs = inputs[..., : n - 1 : 2, :, :], inputs[..., 1::2, :, :]
    of_pairs = linear_recursion(
        small_product(second_factors, first_factors),
        small_product(second_factors, first_inputs).add_(second_inputs),
    )
    states = inputs.clone()
    states[..., 1::2, :, :] = of_pairs
    states[..., 2::2, :, :] += small_product(factors[..., 2::2, :, :], of_pairs[..., : (n - 1) // 2, :, :])
    return states


def small_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for many small matrices. Those of a single column need no sum."""
    return left * right if left.shape[-1] == 1 else torch.matmul(left, right)
