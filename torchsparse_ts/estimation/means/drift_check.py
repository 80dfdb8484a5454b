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
MOST_TRIED = 10  # of the parameters that have no slope
TORCH_ONLY = (
    "Build the result from torch operations on the parameters: torch.exp(theta[0]) and torch.stack, not "
    "math.exp, .item(), .detach(), NumPy or torch.tensor([...]); torch.where, not `if`."
)
RECURRENT = (
    "A drift runs under torch.func.vmap, which has no rule for nn.GRU, nn.LSTM and a few other operations. "
    "Write a recurrence as a loop over the lags, with nn.Linear layers."
)


def check_drift(drift: UserDrift, features: Rows, theta: Tensor, role: str = "drift") -> None:
    """Raise a ValueError that says what is wrong with the function and how to mend it."""
    start = "theta_init" if role == "drift" else "h_init"
    first = features.with_sources(lambda part: part[(0,) * (part.ndim - 2)])
    rows = first.read(slice(None, None, max(1, features.n_rows // SAMPLE_ROWS)))
    rows = rows[rows.isfinite().all(-1)]
    theta = theta[(0,) * (theta.ndim - 1)]
    if len(rows) < 2:
        return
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
    direction *= torch.where(sizes > 0, mean.abs().max().clamp_min(1.0) / sizes, 1.0) / len(theta) ** 0.5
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
    if (stepping := _steps_only(partial(drift.function, rows), slopes_at, nearby, rows)) is not None:
        raise ValueError(
            f"The {role} jumps with parameter {stepping}, as in torch.where(x > c, ...), so it has no "
            "gradient to fit by. Smooth the step, as in torch.sigmoid((x - c) / width), or fix it."
        )
    if not sizes.any():
        raise ValueError(
            f"The {role}'s gradient is zero at {start}, as for squares and products of parameters at zero, "
            f"so a fit could never leave it. Pass a {start} away from that point."
        )


def _steps_only(
    function: Callable[[Tensor], Tensor], slopes_at: Callable[[Tensor], Tensor], theta: Tensor, rows: Tensor
) -> int | None:
    """A parameter that changes the mean across the features' range, with no slope on the way."""
    places = (
        rows.flatten().quantile(rows.new_tensor([0.1, 0.3, 0.5, 0.7, 0.9])) if rows.numel() else theta[:0]
    )
    for parameter in (~slopes_at(theta).any(0)).nonzero()[:MOST_TRIED, 0].tolist():
        points = [torch.cat([theta[:parameter], place[None], theta[parameter + 1 :]]) for place in places]
        means = torch.stack([function(point) for point in points])
        changes = means.isfinite().all() and (means != means[0]).any()
        if changes and not any(slopes_at(point)[:, parameter].any() for point in points):
            return parameter
    return None


def blended(function: Callable[[Tensor, Tensor], Tensor], rows: Tensor, theta: Tensor) -> Tensor:
    """One value a row, in which no output's fault can hide."""
    means = function(rows, theta)
    return (means * irregular(means[0].detach())).sum(-1)


def attempt(role: str, call: Callable[[], Any], hint: str) -> Any:
    """The result of a `call` of the user's function, whose errors become a ValueError with a `hint`."""
    try:
        return call()
    except (RuntimeError, IndexError, TypeError, ValueError, KeyError, AttributeError) as error:
        if "dtype" in str(error) or "scalar type" in str(error):
            hint = "Features and parameters are float64, so call .double() on any tensor of your own."
        elif "broadcast shape" in str(error) or "atching rule" in str(error):
            hint = RECURRENT
        raise ValueError(f"The {role} failed with {type(error).__name__}: {error}\n{hint}") from error


def _matches_differences(
    function: Callable[[Tensor], Tensor], theta: Tensor, direction: Tensor, expected: Tensor
) -> bool:
    for step in STEPS:
        found = (function(theta + step * direction) - function(theta - step * direction)) / (2 * step)
        if (found - expected).norm() <= AGREEMENT * expected.norm() and (found.any() or step == STEPS[0]):
            return True
    return False
