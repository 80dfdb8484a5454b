"""Noise in the measurements of a diffusion.

An error in one row lengthens the step before it and shortens the step after, so it looks like fast reversion,
and makes consecutive residuals correlate negatively. The state one step older is free of it.
"""

import math

import torch
from torch import Tensor

from torchsparse_ts.estimation.coarse_steps import COARSE

FALSE_ALARM = 0.005
# Older states are weaker instruments, so they pay only against a bias of this many standard errors.
LEAST_BIAS = 1.0
MAX_SHARE = 0.98


def noise_share(residuals: Tensor) -> Tensor:
    """The share (series,) of the variance of `residuals` (series, time) that is measurement noise."""
    return (-2 * _correlation(residuals)[0]).clamp(0, MAX_SHARE)


def is_noisy(residuals: Tensor, states: Tensor) -> bool:
    """Whether any series shows enough of it to matter. Both are (series, time), in the states' units."""
    correlation, t = _correlation(residuals)
    cutoff = torch.special.ndtri(residuals.new_tensor(FALSE_ALARM / len(residuals)))
    bias = -correlation * residuals.square().nansum(1).sqrt() / states.std(1)
    # Over coarse steps the rule's own error looks like noise, and an older state says little.
    centred = states - states.mean(1, keepdim=True)
    near, far = ((centred[:, lag:] * centred[:, :-lag]).mean(1) for lag in (1, 2))
    return bool(((t < cutoff) & (bias > LEAST_BIAS) & (far > math.exp(-COARSE) * near.abs())).any())


def _correlation(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """At lag 1, past gaps; and its t, which allows for an uneven variance."""
    products = residuals[:, 1:] * residuals[:, :-1]
    correlation = (products.nanmean(1) / residuals.square().nanmean(1)).nan_to_num(0.0)
    return correlation, products.nansum(1) / products.square().nansum(1).sqrt()
