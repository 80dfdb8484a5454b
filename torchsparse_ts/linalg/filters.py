"""Sums and recursions along time, without a step for each row."""

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.kernels import rfft

NEGLIGIBLE = 1e-17  # a weight below rounding


def lagged_products(values: Tensor, longest: int) -> Tensor:
    """Σₜ xₜ xₜ₊ₖ for k from 0 to `longest`, along the last dimension."""
    length = next_fast_len(values.shape[-1] + longest + 1, real=True)
    waves = rfft(values, length)
    return torch.fft.irfft(waves * waves.conj(), length)[..., : longest + 1]


def exponential_means(values: Tensor, rate: float) -> Tensor:
    """mₜ = (1 − rate) mₜ₋₁ + rate × xₜ₋₁ along the last dimension, from m₀ = 0.

    Each pass doubles the number of earlier rows that a mean holds (Hillis and Steele, 1986).
    """
    means = pad(values, (1, -1)).mul_(rate)
    reach = 1
    while reach < values.shape[-1] and (weight := (1 - rate) ** reach) > NEGLIGIBLE:
        means[..., reach:] += weight * means[..., :-reach]
        reach *= 2
    return means


def decayed_sums(values: Tensor, decay: Tensor) -> Tensor:
    """sₜ = decayₜ sₜ₋₁ + xₜ along the first dimension of the `values` x, by halving the number of rows."""
    if len(values) == 1:
        return values.clone()
    pairs = len(values) // 2
    sums = torch.empty_like(values)
    later = decay[1::2]
    sums[1::2] = decayed_sums(
        values[1::2].addcmul(later, values[: 2 * pairs : 2]), later * decay[: 2 * pairs : 2]
    )
    sums[0] = values[0]
    sums[2::2] = values[2::2].addcmul(decay[2::2], sums[1:-1:2])
    return sums
