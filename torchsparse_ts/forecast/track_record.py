"""The combination's track record: its forecasts from past rows, with weights from what was known there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.core.run import Run
from torchsparse_ts.forecast.ensemble import Ensemble, rows_after
from torchsparse_ts.forecast.members import TINY

ORIGINS = 200  # past rows to forecast from
STOPS = 16  # at which the dense members are refitted
MEMORY = 24  # An error of this many origins ago counts a quarter.
# A member's weight is its recent loss to minus the first power, times its mean squared error to minus the
# second for each origin. So the weights follow a change, and yet settle on a member that is right.
SHARPNESS, LEARNING = 16.0, 0.08
POOLING = 0.5  # the whole panel's share in a series' recent loss
OPTIMISM = 2.0  # Each fitted term hides about two terms' worth of error, as in Akaike's criterion.


def origins_in(run: Run) -> Tensor:
    """The rows to forecast from: the last ones, or as many spread evenly over several runs."""
    every = min(int((run.age[1:] == 0).sum()) + 1, -(-len(run.age) // ORIGINS))
    return torch.arange(len(run.age) - 1, 1, -every, device=run.age.device)[:ORIGINS].flip(0)


def stops_among(origins: Tensor) -> Tensor:
    """The `origins` at which the dense members are refitted. They lie closest together at the end."""
    from_end = torch.linspace(1, 0, STOPS).square() * (len(origins) - 1)
    return origins[(len(origins) - 1 - from_end.round().long()).unique().to(origins.device)]


def recency(origins_ago: Tensor) -> Tensor:
    """The weight of an error. One that has not happened yet has none."""
    return (origins_ago >= 0) / (1 + origins_ago.abs().double() / MEMORY) ** 2


@dataclass(frozen=True, eq=False)
class TrackRecord:
    """The combined `forecasts` (steps, origins, series), and the `actual` values, NaN where there are none.

    `recency` is each error's weight, and `weights` (members, steps, series) are those at the last origin.
    """

    forecasts: Tensor
    actual: Tensor
    recency: Tensor
    weights: Tensor

    @classmethod
    def of(cls, ensemble: Ensemble, run: Run, steps: int) -> "TrackRecord":
        """The `ensemble`'s forecasts, up to `steps` ahead, from each origin in the `run`."""
        origins = origins_in(run)
        later = rows_after(origins.new_zeros(1), steps)
        targets = (origins + later).clamp_max(len(run.values) - 1)
        in_run = (run.age[targets] - run.age[origins] == later).unsqueeze(2)
        actual = run.observed[targets].where(in_run & ~run.values[origins].isnan(), torch.nan)
        fits = torch.searchsorted(ensemble.stops, origins, right=True) - 1
        forecasts = ensemble.ahead(run, origins, steps, fits)

        # The sparse model has seen all rows, which flatters it, and the more so the further it looks ahead.
        fit = ensemble.sparse.fit
        optimism = OPTIMISM * fit.active.sum(-1) / fit.n_rows * later.unsqueeze(2).sqrt()
        forecasts[0] += optimism.clamp_max(1) * (forecasts[0] - actual).nan_to_num(0.0)
        forecasts = ensemble.range.nearest(forecasts)

        # A step's error is known so many origins later.
        delays = torch.searchsorted(origins - origins[0], later[:, 0])
        weights = _weights(forecasts - actual, delays, ensemble.range.is_intermittent)
        ago = torch.arange(len(origins) - 1, -1, -1, device=origins.device) - delays.unsqueeze(1)
        weight = recency(ago.clamp_min(0)).unsqueeze(2) * ~actual.isnan()
        return cls(
            torch.linalg.vecdot(weights, forecasts, dim=0),
            actual,
            weight,
            weights[:, :, -1],
        )


def _weights(errors: Tensor, delays: Tensor, is_intermittent: Tensor) -> Tensor:
    """The members' weights at each origin, from the `errors` (members, steps, origins, series) known by then.

    The weights of step h rest on the errors of steps 1 to h, each of which is known `delays` origins later.
    """
    count = errors.shape[2]
    errors = errors.nan_to_num_(0.0).abs_()
    errors = errors.div_(errors.amax((0, 1, 2)).clamp_min(1e-300)).float()
    known = torch.zeros_like(errors)
    for step, delay in enumerate(delays.tolist()):
        known[:, step, delay:] = errors[:, step, : count - delay]
    squares = known.square()
    # No outlier rules the roots of the errors, and origins in a loud time count little more than others.
    # An intermittent series needs its mean, and so squares.
    roots = known.sqrt_()
    losses = squares.where(is_intermittent, (roots / roots.mean(0).sqrt()).nan_to_num_(0.0)).cumsum_(1)

    order = torch.arange(count, device=errors.device).unsqueeze(1)
    memory = recency(order - order.T).float()
    recent = _log_relative(memory @ losses)
    recent.lerp_(recent.mean(-1, keepdim=True), POOLING).mul_(memory.sum(1, keepdim=True) / MEMORY)
    # Forecasts that overlap are one piece of evidence.
    overall = _log_relative(squares.cumsum_(1).cumsum_(2)).mul_(order / delays.view(-1, 1, 1))
    return recent.mul_(-SHARPNESS).sub_(overall, alpha=LEARNING).double().softmax(0)


def _log_relative(loss: Tensor) -> Tensor:
    """The logarithm of each member's `loss` over the mean of all members'."""
    return (loss / loss.mean(0)).nan_to_num_(1.0).add_(TINY).log_()
