"""Diffusions with any drift (section 4.1 of the two-step paper), by Euler–Maruyama steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.following import Following
from torchsparse_ts.simulate.arguments import (
    as_parameter,
    as_shape,
    device_of,
    gaussian_noise,
    time_steps,
    without_explosions,
)

# The scheme's bias is of the order of its step, so this makes it a tenth of an Euler estimator's.
SUBSTEPS = 10


def euler_maruyama(
    drift: Callable[[Tensor, float], Tensor],
    start: Any,
    n: int,
    dt: Any,
    *,
    noise: Any = 1.0,
    substeps: int = SUBSTEPS,
    batch: int | tuple[int, ...] = (),
    generator: torch.Generator | None = None,
) -> Tensor:
    """Simulate dX = S(X, t) dt + σ(X, t) dW, with an independent Brownian motion for each series.

    Parameters
    ----------
    drift : callable
        `drift(x, t)`, of the shape of x: (*batch,) or (*batch, series).
    start : float or array (series,)
        The first row, at t = 0. The result is on the generator's device, or else this tensor's.
    n : int
        The number of rows.
    dt : float or array (n − 1,)
        The time between rows.
    noise : float, array (series,) or callable
        σ, or `noise(x, t)`.
    substeps : int
        Euler steps from one row to the next.
    batch : int or tuple of int
        Leading dimensions: independent replications.
    generator : torch.Generator, optional

    Returns
    -------
    Tensor (*batch, n) or (*batch, n, series), in float64
    """
    batch = as_shape(batch)
    require_positive_integers(n=n, substeps=substeps)
    start = as_parameter(start, device_of(start, generator), "start")
    path = gaussian_noise((n, *batch, *start.shape), n * substeps, start, generator)
    constant = None if callable(noise) else as_parameter(noise, start.device, "noise")
    drift = Following(drift)
    spread = Following(noise)
    path[0] = start
    state = path[0].clone()
    time = 0.0
    for row, step in enumerate((time_steps(dt, n, start.device) / substeps).tolist(), 1):
        shocks = state.new_empty(substeps, *state.shape).normal_(0.0, step**0.5, generator=generator)
        for shock in shocks if constant is None else shocks.mul_(constant):
            if constant is None:
                shock.mul_(spread(state, time))
            state = shock.add_(state).add_(drift(state, time), alpha=step)
            time = time + step
        path[row] = state
    paths = path.movedim(0, len(batch)).contiguous()
    return without_explosions(paths, batch, "the drift is not stationary, or it needs more substeps")
