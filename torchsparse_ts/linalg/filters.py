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
