"""Catch, before a fit, the mistakes in a user's drift that autograd would pass on without an error."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.linalg.power import irregular
from torchsparse_ts.linalg.rows import Rows

SAMPLE_ROWS = 61
# Central differences are tried at several steps, since the right one depends on the units.
STEPS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-11)
AGREEMENT = 1e-4
ROUNDING = 1e-14  # A slope that cancels, as that of the keys' bias in attention does, leaves this much.
# So many of the parameters that have no slope are tried as thresholds, each at so many places.
MOST_TRIED, PLACES = 10, 8
TORCH_ONLY = (
    "Build the result from torch operations on the parameters: torch.exp(theta[0]) and torch.stack, not "
    "math.exp, .item(), .detach(), NumPy or torch.tensor([...])."
)


def check_drift(drift: UserDrift, features: Rows, theta: Tensor, role: str = "drift") -> list[int]:
    """The positions of the thresholds in θ. A faulty function raises a ValueError that names the fault."""
    start = "theta_init" if role == "drift" else "h_init"
    first = features.with_sources(lambda part: part[(0,) * (part.ndim - 2)])
    rows = first.read(slice(None, None, max(1, features.n_rows // SAMPLE_ROWS)))
    rows = rows[rows.isfinite().all(-1)]
    theta = theta[(0,) * (theta.ndim - 1)]
    if len(rows) < 2:
        return []
    tried = partial(attempt, role)
    hint = f"It was given {rows.shape[1]} features and {len(theta)} parameters; {start} sets their number."
    mean = tried(lambda: drift.function(rows, theta), hint)
    if not isinstance(mean, Tensor) or mean.shape != rows.shape[:1]:
        got = f"shape {tuple(mean.shape)}" if isinstance(mean, Tensor) else type(mean).__name__
        raise ValueError(
            f"The {role} must return a tensor of shape ({len(rows)},), one value a row"
            f"{', or a column for each series' * (role == 'drift')}; got {got}."
        )
    if not mean.isfinite().all():
        raise ValueError(f"The {role} is NaN or infinite at {start}. Start where it is defined on every row.")
    if mean.requires_grad:
        raise ValueError(
            f"The {role} uses trainable tensors of its own. Pass the module itself, or detach them."
        )

    def slopes_at(point: Tensor) -> Tensor:
        slopes = tried(lambda: drift.slopes(Rows((rows,)), point).read(), TORCH_ONLY)
        if not slopes.isfinite().all():
            raise ValueError(
                f"The {role}'s gradient is NaN or infinite at {start}. Start away from that point."
            )
        return slopes

    tried(lambda: drift.mean(Rows((rows,)), theta.expand(2, -1)), TORCH_ONLY)
    # An irregular direction, in units that move the result by about its own size.
    sizes = slopes_at(theta).abs().amax(0)
    direction = torch.arange(1, len(theta) + 1, dtype=theta.dtype, device=theta.device).square().sin()
    has_slope = sizes > ROUNDING * sizes.max()
    direction *= torch.where(has_slope, mean.abs().max().clamp_min(1.0) / sizes, 1.0) / len(theta) ** 0.5
    # Zero is a special point: mixed rows and lost gradients may show only away from it.
    nearby = theta + STEPS[0] * direction
    nearby = nearby if drift.function(rows, nearby).isfinite().all() else theta
    alone = tried(
        lambda: torch.cat([drift.function(row[None], nearby) for row in rows]), "It must work on one row."
    )
    together = drift.function(rows, nearby)
    if not ((alone - together).abs() <= 1e-9 * together.abs().max()).all():
        raise ValueError(
            f"The {role} mixes rows: a row's value changes with the other rows. Compute means, "
            "cumulative sums and lags beforehand, and pass them as features."
        )
    if not _matches_differences(
        partial(drift.function, rows), nearby, direction, slopes_at(nearby) @ direction
    ):
        raise ValueError(f"Autograd's gradient of the {role} differs from finite differences. {TORCH_ONLY}")
    if not sizes.any():
        raise ValueError(
            f"The {role}'s gradient is zero at {start}, as for squares and products of parameters at zero, "
            f"so a fit could never leave it. Pass a {start} away from that point."
        )
    return _thresholds(partial(drift.function, rows), slopes_at, nearby, rows)


def _thresholds(
    function: Callable[[Tensor], Tensor], slopes_at: Callable[[Tensor], Tensor], theta: Tensor, rows: Tensor
) -> list[int]:
    """The parameters that change the mean across the features' range, with no slope on the way."""
    places = rows.flatten().sort().values[:: max(1, rows.numel() // PLACES)]

    def is_threshold(parameter: int) -> bool:
        points = theta.repeat(len(places), 1)
        points[:, parameter] = places
        means = torch.stack([function(point) for point in points])
        changes = bool(means.isfinite().all() and (means != means[0]).any())
        return changes and not any(slopes_at(point)[:, parameter].any() for point in points)

    has_no_slope = (~slopes_at(theta).any(0)).nonzero()[:MOST_TRIED, 0]
    return [parameter for parameter in has_no_slope.tolist() if is_threshold(parameter)]


def blended(function: Callable[[Tensor, Tensor], Tensor], rows: Tensor, theta: Tensor) -> Tensor:
    """One value a row, in which no output's fault can hide."""
    means = function(rows, theta)
    return (means * irregular(means[0].detach())).sum(-1)


def attempt(role: str, call: Callable[[], Any], hint: str) -> Any:
    """The result of a `call` of the user's function, whose errors become a ValueError with a `hint`."""
    try:
        return call()
    except (RuntimeError, IndexError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise ValueError(f"The {role} failed with {type(error).__name__}: {error}\n{hint}") from error


def _matches_differences(
    function: Callable[[Tensor], Tensor], theta: Tensor, direction: Tensor, expected: Tensor
) -> bool:
    for step in STEPS:
        found = (function(theta + step * direction) - function(theta - step * direction)) / (2 * step)
        if (found - expected).norm() <= AGREEMENT * expected.norm() and (found.any() or step == STEPS[0]):
            return True
    return False
