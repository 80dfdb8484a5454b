"""What simulators and forecasts both draw with."""

import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.linalg.devices import CPU, together

# Beyond 2⁵³ a float64 no longer counts in ones, and only an explosive process gets there.
MAX_COUNT = 2.0**53
MAX_GPU_RATE = 2.0**30  # CUDA's Poisson counts stop at 2³². Here their law has long been normal.
SUMMED_MEAN, SUMMED_COUNT = 40, 200


def negative_binomial(mean: Tensor, size: Tensor | None, generator: torch.Generator | None) -> Tensor:
    """Counts with variance mean + mean² / size; Poisson counts if `size` is None."""
    rate = mean if size is None else mean * gamma(size, generator) / size
    counts = torch.poisson(rate := rate.clamp_max(MAX_COUNT), generator)
    if rate.is_cpu:
        return counts
    normal = rate + rate.sqrt() * torch.empty_like(rate).normal_(generator=generator)
    return torch.where(rate > MAX_GPU_RATE, normal.round(), counts)


def negative_binomial_quantile(share: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    """Small counts add up their probabilities. Larger ones follow a gamma law, whose quantiles SciPy has."""
    shape = mean.shape
    share, mean, size = (part.flatten() for part in (share, mean, size))
    mass = (-size * (mean / size).log1p()).exp()
    counts = torch.zeros_like(mean)
    at = ((share > mass) & (mean < SUMMED_MEAN)).nonzero()[:, 0]
    state = torch.stack([share - mass, mass, size, mean / (mean + size)])[:, at]
    for count in range(1, SUMMED_COUNT):
        if not len(at):
            break
        counts[at] = count
        state[1] *= (count - 1 + state[2]) / count * state[3]
        state[0] -= state[1]
        at = at[more := state[0] > 0]
        state = state[:, more]
    large = torch.cat([at, (mean >= SUMMED_MEAN).nonzero()[:, 0]])
    scale = 1 + mean[large] / size[large]
    on_host = together(CPU, mean[large] / scale, share[large])
    found = scale * scale.new_tensor(special.gammaincinv(*(part.numpy() for part in on_host)))
    counts[large] = found.round().maximum(counts[large])
    return counts.view(shape)


def gamma(shape: Tensor, generator: torch.Generator | None) -> Tensor:
    # torch.distributions takes no generator.
    return torch._standard_gamma(shape, generator)


def matrix_root(covariance: Tensor) -> Tensor:
    """R with RRᵀ = `covariance` (..., d, d), which may be singular."""
    unit = units_of(covariance).unsqueeze(-1)
    values, vectors = torch.linalg.eigh((covariance / unit / unit.mT).nan_to_num(0.0))
    size = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0).sqrt().unsqueeze(-1)
    return size * (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mT


def units_of(covariance: Tensor) -> Tensor:
    """Each series' own scale, in which small series keep their digits beside large ones."""
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    return torch.where(variance > 0, variance, 1.0).sqrt()
