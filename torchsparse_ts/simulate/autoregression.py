"""Nonlinear autoregressions (section 3.1 of the two-step paper)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.following import Following
from torchsparse_ts.simulate.arguments import (
    BURN_IN,
    as_parameter,
    as_shape,
    device_of,
    gaussian_noise,
    without_explosions,
)


def autoregression(
    drift: Callable[[Tensor, Any], Tensor],
    theta: Any,
    max_lag: int,
    n: int,
    *,
    noise: float | Callable[[Tensor], Tensor] = 1.0,
    batch: int | tuple[int, ...] = (),
    burn_in: int = BURN_IN,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Simulate Xₜ = S(lags; θ) + σ(lags) εₜ with standard normal εₜ, from a history of zeros.

    Parameters
    ----------
    drift : callable
        `drift(lags[m, max_lag], theta) -> [m]`, as in `Autoregression`: column i is lag i + 1.
    theta : array or dict of arrays
        The result is on the generator's device, or else on that of θ.
    max_lag, n : int
    noise : float or callable
        The standard deviation σ, or `noise(lags[m, max_lag]) -> [m]`.
    batch : int or tuple of int
        Leading dimensions: independent replications.
    burn_in : int
        Steps dropped from the start.
    generator : torch.Generator, optional

    Returns
    -------
    Tensor (*batch, n), in float64
    """
    batch = as_shape(batch)
    require_positive_integers(max_lag=max_lag, n=n)
    named = theta if isinstance(theta, Mapping) else {None: theta}
    device = device_of(next(iter(named.values())), generator)
    named = {name: as_parameter(value, device, "theta") for name, value in named.items()}
    theta = named.get(None, named)
    shape = torch.Size(batch).numel(), max_lag + burn_in + n
    path = gaussian_noise(shape, burn_in + n, next(iter(named.values())), generator)
    drift = Following(drift)
    path[:, :max_lag] = 0.0
    if not callable(noise):
        path *= noise
    for now in range(max_lag, path.shape[1]):
        lags = path[:, now - max_lag : now].flip(1)
        values = path[:, now]
        if callable(noise):
            values *= Following(noise)(lags)
        values += drift(lags, theta)
    paths = path[:, -n:].reshape(*batch, n)
    return without_explosions(paths, batch, "the drift or the noise is not stationary")
