"""The second step: the root of the score on a support, by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.newton import EXACT, ROUGH, Descent, descended
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.linalg.rows import apply, take

MAX_HALVINGS, ROOT_HALVINGS = 60, 8
STEPS_PER_JACOBIAN = 8  # A score costs much less than its Jacobian, which changes little near the root.
CORRECTIONS = 4
LOSS_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Refit:
    """θ (..., p), the regression linearised there, and whether θ is a root (..., 1)."""

    theta: Tensor
    regression: Regression
    converged: Tensor


def refit(score: WeightedScore, rank: Tensor, theta: Tensor, tolerance: float = EXACT) -> Refit:
    """Solve the score for the terms of positive `rank`, from `theta`. Other terms stay where they are."""
    if score.drift.is_linear:
        regression = score.linearised(theta).regress(rank)
        return Refit(regression.theta, regression, regression.coef.isfinite().all(-1, keepdim=True))

    if not score.is_gradient:
        return _root(score, rank, theta)
    found = descended(score, theta, rank > 0, tolerance=tolerance)
    return Refit(found.theta, score.linearised(found.theta).regress(rank), found.converged)


def _root(score: WeightedScore, rank: Tensor, theta: Tensor) -> Refit:
    """Newton's method for a score that is the gradient of no loss. A step must shrink the score instead."""
    start = theta
    for count in range(3 * STEPS_PER_JACOBIAN):
        if count % STEPS_PER_JACOBIAN == 0:
            regression = score.linearised(theta).regress(rank)
        step = regression.spread(apply(regression.inverse, take(score(theta), regression.index)))
        step = (score.within_bounds(theta + step) - theta) * regression.support
        change = regression.model.mean_square(regression.slopes.times(take(step, regression.index)))
        converged = (
            change <= EXACT**2 * regression.mean_square / regression.model.n + regression.model.rounding
        )
        if (converged | ~change.isfinite()).all():
            break
        theta, _ = descend(
            partial(_score_length, score, regression),
            theta,
            step,
            ~converged & change.isfinite(),
            ROOT_HALVINGS,
        )
    if score.instruments is None and not converged.all():
        found = _by_correction(score, rank, start)
        theta, converged = theta.where(converged, found.theta), converged | found.converged
    return Refit(theta, score.linearised(theta).regress(rank) if count else regression, converged)


def _by_correction(score: WeightedScore, rank: Tensor, theta: Tensor) -> Descent:
    """With the trapezoid rule's correction held as a known part of the mean, there is a loss again.

    This is slower than Newton's method, but needs no Jacobian of full rank, which a network never has.
    """
    euler = replace(score, end_features=None)
    for _ in range(CORRECTIONS):
        correction = score.mean(theta) - score.drift.mean(score.features, theta)
        found = descended(replace(euler, offset=correction), theta, rank > 0, tolerance=ROUGH)
        change = (score.weight * (score.mean(found.theta) - score.mean(theta)).square()).sum(-1, keepdim=True)
        theta = found.theta
    is_within_noise = change * score.frequency.sum(-1, keepdim=True) < 2 * score.loss(theta)
    return replace(found, converged=found.converged & is_within_noise)


def _score_length(score: WeightedScore, regression: Regression, theta: Tensor) -> Tensor:
    """The mean square of the change in the fit that the score at θ calls for."""
    step = apply(regression.inverse, take(score(theta), regression.index))
    return regression.model.mean_square(regression.slopes.times(step))


def refit_non_negative(score: WeightedScore, rank: Tensor, theta: Tensor, positive: Tensor) -> Refit:
    """`refit`, dropping the most negative of the `positive` terms until none is negative."""
    while True:
        fit = refit(score, rank, theta * (rank > 0))
        regression = fit.regression
        spread = regression.spread(regression.inverse.diagonal(dim1=-2, dim2=-1).abs().sqrt())
        negative = positive & (fit.theta < 0) & (rank > 0)
        if not negative.any():
            return fit
        worst = torch.where(negative, fit.theta / spread, 0.0).argmin(-1, keepdim=True)
        dropped = torch.zeros_like(negative).scatter(-1, worst, True) & negative
        rank, theta = rank * ~dropped, fit.theta


def descend(
    objective: Callable[[Tensor], Tensor],
    theta: Tensor,
    step: Tensor,
    moving: Tensor,
    halvings: int = MAX_HALVINGS,
) -> tuple[Tensor, Tensor]:
    """Halve each moving problem's step until its objective does not rise. Also say which could move."""
    level = objective(theta)
    level = level + LOSS_ROUNDING * level.abs()
    searching, result = moving, theta
    for _ in range(halvings):
        trial = theta + step
        accepted = searching & (objective(trial) <= level)
        result, searching, step = torch.where(accepted, trial, result), searching & ~accepted, step / 2
        if not searching.any():
            break
    return result, moving & ~searching
