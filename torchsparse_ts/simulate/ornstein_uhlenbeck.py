"""The Ornstein–Uhlenbeck process (section 4.2 of the two-step paper), from its exact transition law."""

import math
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_memory, require_positive_integers
from torchsparse_ts.linalg.draws import matrix_root, units_of
from torchsparse_ts.simulate.arguments import (
    as_parameter,
    as_shape,
    device_of,
    gaussian_noise,
    time_steps,
    without_explosions,
)

FORGOTTEN = 40.0  # after this many of its slowest time constants, a start leaves no trace in float64
WORKING_MATRICES = 60  # of size d × d, in the exponential of one 3d × 3d matrix
ROUNDING = 1e-10


def ornstein_uhlenbeck(
    coef: Any,
    n: int,
    dt: Any,
    *,
    mean: Any = 0.0,
    covariance: Any = 1.0,
    start: Any = None,
    batch: int | tuple[int, ...] = (),
    generator: torch.Generator | None = None,
) -> Tensor:
    """Simulate dY = A (Y − μ) dt + dW, where W has covariance Σ per unit of time, with no step error.

    Parameters
    ----------
    coef : float or array (target, source)
        A, as in `OrnsteinUhlenbeck.coef_`. The result is on the generator's device, or else this tensor's.
    n : int
        The number of rows.
    dt : float or array (n − 1,)
        The time between rows.
    mean : float or array (series,)
    covariance : float or array (series, series)
        Σ. A number multiplies the identity.
    start : float or array (series,), optional
        The first row. By default it is drawn from the stationary law.
    batch : int or tuple of int
        Leading dimensions: independent replications.
    generator : torch.Generator, optional

    Returns
    -------
    Tensor (*batch, n, series), in float64; (*batch, n) if `coef` is a number
    """
    batch = as_shape(batch)
    require_positive_integers(n=n)
    device = device_of(coef, generator)
    coef = as_parameter(coef, device, "coef")
    mean = as_parameter(mean, device, "mean")
    if coef.ndim not in (0, 2) or coef.shape[:1] != coef.shape[1:]:
        raise ValueError(f"coef must be a number or a square matrix; got {tuple(coef.shape)}.")
    matrix = torch.atleast_2d(coef)
    covariance = _as_covariance(as_parameter(covariance, device, "covariance"), len(matrix))

    path = gaussian_noise((n, *batch, len(matrix)), n, matrix, generator)
    if start is None:
        path[0] = path[0] @ matrix_root(stationary_covariance(matrix, covariance)).T
    else:
        path[0] = as_parameter(start, device, "start") - mean
    lengths, which = time_steps(dt, n, device).unique(return_inverse=True)
    integrals, spreads = transition(matrix, covariance, lengths)
    changes = (integrals @ matrix).mT.unbind()
    roots = matrix_root(spreads).mT.unbind()
    before = path[0].view(-1, len(matrix))
    for row, step in enumerate(which.tolist(), 1):
        state = path[row].view_as(before)
        before = state.copy_(before.addmm(before, changes[step]).addmm_(state, roots[step]))
    path = (path + mean).movedim(0, -2).contiguous()
    path = without_explosions(path, batch, "coef has an eigenvalue with a positive real part")
    return path if coef.ndim else path.squeeze(-1)


def transition(coef: Tensor, covariance: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """G = ∫ exp(As) ds and Q = ∫ exp(As) Σ exp(Aᵀs) ds over each of the `steps` (m,), both (m, d, d).

    A step from y has mean y + G × (the drift at y) and covariance Q. Van Loan's block exponential
    overflows on long steps, so it is taken over a short one, which is then doubled.
    """
    d = len(coef)
    require_memory(WORKING_MATRICES * len(steps) * d * d, f"{len(steps):,} different time steps", coef.device)
    unit = units_of(covariance)
    ratio = unit[:, None] / unit
    product = unit[:, None] * unit
    longest = max((steps * (coef / ratio).abs().sum(1).max()).tolist(), default=0.0)
    doublings = math.ceil(math.log2(max(1.0, longest)))
    short = steps[:, None, None] / 2**doublings

    blocks = coef.new_zeros(len(steps), 3, 3, d, d)
    blocks[:, 0, 0], blocks[:, 2, 2] = coef / ratio * short, -(coef / ratio).T * short
    blocks[:, 0, 1], blocks[:, 0, 2] = torch.eye(d, device=coef.device), covariance / product
    top = torch.linalg.matrix_exp(blocks.transpose(2, 3).reshape(-1, 3 * d, 3 * d))[:, :d]
    flow, integral, spread = top.split(d, -1)
    integral = integral * short
    spread = spread @ flow.mT * short
    for _ in range(doublings):
        flow, integral, spread = flow @ flow, integral + flow @ integral, spread + flow @ spread @ flow.mT
    return integral * ratio, spread * product


def stationary_covariance(coef: Tensor, covariance: Tensor) -> Tensor:
    slowest = -torch.linalg.eigvals(coef).real.max()
    if slowest <= 0:
        raise ValueError("This coef is not stationary, so there is no law to start from; pass start.")
    return transition(coef, covariance, FORGOTTEN / slowest[None])[1][0]


def _as_covariance(covariance: Tensor, d: int) -> Tensor:
    """A (d, d) covariance, from such a matrix or from one variance for all series."""
    if not covariance.ndim:
        covariance = covariance.expand(d).diag()
    if covariance.shape != (d, d):
        raise ValueError(f"covariance must be a number or ({d}, {d}); got {tuple(covariance.shape)}.")
    scaled = covariance / units_of(covariance) / units_of(covariance)[:, None]
    if (scaled - scaled.T).abs().max() > ROUNDING or torch.linalg.eigvalsh(scaled)[0] < -ROUNDING:
        raise ValueError("covariance must be symmetric and positive semi-definite.")
    return covariance
