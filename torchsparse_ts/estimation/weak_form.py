"""The weak form of an equation of motion (Messenger and Bortz, 2021).

Both sides are averaged over smooth windows of time, which removes most of the noise of measurement. A window
reaches ahead, so noise that drives the path would bias it. It serves only where there is next to none.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Design, shift_intercept
from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.score import scores_of
from torchsparse_ts.linalg.filters import lagged_products
from torchsparse_ts.linalg.rows import Rows

# A window is this many times as long as the fastest series takes to lose half of its autocorrelation,
# or shorter if there would be too few of them.
MEMORIES = 4
LEAST_LENGTH = 8
WINDOWS_PER_TERM = 5
HANN_WIDTH = 2 / 3  # the share of its length that a window averages over, in effect
# Terms that move the fit by less than the trapezoid rule's error get less than this t.
RULE_T = 2.0
SCOUTING_STEPS = 4  # from the fit to single steps, which show whether the weak form is worth a selection
VARIANCE_RATIO = 2.0  # Within this factor, two estimates of the noise's intensity agree.


@dataclass(frozen=True)
class OverWindow:
    """The weighted sum of a drift over the states in a row, each of which ends with its weight."""

    function: Callable[[Tensor, Tensor], Tensor]
    n_features: int

    def __call__(self, rows: Tensor, theta: Tensor) -> Tensor:
        states = rows.reshape(len(rows), -1, self.n_features + 1)
        drift = self.function(states[..., :-1].flatten(0, 1), theta).unflatten(0, states.shape[:2])
        return torch.einsum("nw,nw...->n...", states[..., -1], drift)


def window_length(states: Tensor, design: Design) -> int | None:
    """The steps in a window of a path (T, series), or None if it is too short. Windows overlap by half."""
    centred = states - states.mean(0)
    products = lagged_products(centred.T, len(states) - 1).T
    remembered = (products > products[0] / 2).cumprod(0).sum(0)
    memory = remembered.masked_fill(remembered == 0, len(states)).min()  # A constant series has no say.
    length = max(LEAST_LENGTH, MEMORIES * int(memory))
    while length >= LEAST_LENGTH and not _has_enough_windows(design, length):
        length = 2 * (length // 3)
    return length if length >= LEAST_LENGTH else None


def _has_enough_windows(design: Design, length: int) -> bool:
    outputs = design.drift.outputs
    if design.features.n_rows // outputs <= length:
        return False
    whole = _windows(design.frequency.unflatten(-1, (outputs, -1)), length).amin(-1)
    return bool(whole.sum((-2, -1)).min() >= WINDOWS_PER_TERM * len(design.terms))


def weak_form(design: Design, length: int) -> Design:
    """From a design with a row for each step to one with a row for each window."""
    outputs = design.drift.outputs
    n = design.features.n_rows // outputs

    def windows(rows: Tensor) -> Tensor:
        """(..., outputs, windows, steps)."""
        return _windows(rows.expand(*rows.shape[:-1], outputs * n).unflatten(-1, (outputs, n)), length)

    place = torch.arange(length + 1).double()
    hann = torch.sin(torch.pi * (place + 0.5) / length).square() * (place < length)
    on_steps = hann * windows(design.duration)[0]
    on_steps = on_steps / on_steps.sum(-1, keepdim=True)
    # By the trapezoid rule, a state has half the weight of the step before it and of the step after.
    on_states = (on_steps + on_steps.roll(1, -1)) / 2
    response = (windows(design.response) * on_steps).sum(-1)
    # That rule errs by a twelfth of the rate's second difference.
    second_difference = pad(design.response.diff(n=2), (1, 1))
    rule_error = (windows(second_difference) * on_steps).sum(-1) / 12
    frequency = windows(design.frequency).amin(-1)
    if design.gaps is not None:
        frequency = frequency * ~_windows(design.gaps.read(slice(0, n)).isnan().any(-1), length).any(-1)
    resolution = (frequency * rule_error.square()).sum(-1, keepdim=True) / RULE_T**2

    states = _windows(design.features.read(slice(0, n)).T, length).permute(1, 2, 0)
    drift = design.drift
    if isinstance(drift, UserDrift):
        rows = torch.cat([states, on_states.unsqueeze(-1)], -1).flatten(1)
        drift = replace(drift, function=OverWindow(drift.function, states.shape[-1]))
    else:
        rows = (states * on_states.unsqueeze(-1)).sum(1)
    one = response.new_ones(outputs * len(rows))
    return Design(
        drift=drift,
        features=Rows((rows.repeat(outputs, 1),)),
        response=response.flatten(-2),
        terms=design.terms,
        frequency=frequency.flatten(-2),
        precision=one,
        duration=one,
        theta_init=design.theta_init,
        bounds=design.bounds,
        resolution=resolution.expand_as(response).flatten(-2),
    )


def differs_over_windows(fit: DesignFit, length: int, run: Run) -> bool:
    """Whether a fit of all terms to windows finds little noise, and not what the `fit` to single steps found.

    Noise that drives a path has the same intensity on every scale. Errors of measurement average out.
    """
    design = weak_form(fit.design, length)
    score, _, origin = scores_of(design)
    every = ~design.terms.barred.expand_as(fit.theta)
    theta = descended(score, shift_intercept(fit.theta, origin), every, steps=SCOUTING_STEPS).theta
    residuals = (score.response - score.mean(theta)).where(design.frequency > 0, torch.nan)
    over_windows = _intensity(residuals.view(len(run.series), -1), HANN_WIDTH * length, run)
    ratio = over_windows / _intensity(torch.atleast_2d(fit.by_output().residuals()), 1, run)
    differs = (ratio > VARIANCE_RATIO) | (ratio < 1 / VARIANCE_RATIO)
    return bool(differs.any()) and _moves_no_series(over_windows, run)


def is_undriven(fit: DesignFit, length: int, run: Run) -> bool:
    """Whether the noise that the weak form's `fit` leaves moves no series by its spread, in all.

    The weak form's bias is then under half of its standard error.
    """
    intensity = _intensity(torch.atleast_2d(fit.by_output().residuals()), HANN_WIDTH * length, run)
    return _moves_no_series(intensity, run)


def _moves_no_series(intensity: Tensor, run: Run) -> bool:
    return bool((intensity * run.steps.median() * len(run.steps) <= run.filled().values.var(0)).all())


def _intensity(residuals: Tensor, steps: float, run: Run) -> Tensor:
    """The σ² of each series, from `residuals` (series, rows) of rates averaged over so many `steps`."""
    return residuals.square().nanmean(1) * steps * run.steps.median()


def _windows(rows: Tensor, length: int) -> Tensor:
    """With one more row each, for the state at its end."""
    return rows.unfold(-1, length + 1, length // 2)
