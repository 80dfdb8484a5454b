"""The second step: the root of the score on a support, by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.newton import EXACT, ROUGH, Descent, descended
from torchsparse_ts.estimation.objectives.root import DistanceToRoot
from torchsparse_ts.estimation.objectives.score import WeightedScore

JACOBIANS, STEPS_PER_JACOBIAN = 3, 10
CORRECTIONS = 4
WORST_LOSS = 10.0  # of a root, over that of the start. Between rows that are independent, the ratio is 1.6.
NEAR_ROOT = 1e-7  # the damping for a θ that another score has fitted already


@dataclass(frozen=True, eq=False)
class Refit:
    """θ (..., p), and whether it is a root (..., 1). The regression that is linearised there is costly."""

    theta: Tensor
    converged: Tensor
    linearise: Callable[[], Regression]

    @cached_property
    def regression(self) -> Regression:
        return self.linearise()


def refit(score: WeightedScore, rank: Tensor, theta: Tensor, tolerance: float = EXACT) -> Refit:
    """Solve the score for the terms of positive `rank`, from `theta`. Other terms stay where they are."""
    if score.drift.is_linear:
        regression = score.linearised(theta).regress(rank)
        return Refit(regression.theta, regression.coef.isfinite().all(-1, keepdim=True), lambda: regression)
    if not score.is_gradient:
        return _root(score, rank, theta)
    found = descended(score.calibrated(theta), theta, rank > 0, tolerance=tolerance)
    for smoothed in score.smoothings(found.theta) if tolerance == EXACT else []:
        found = descended(smoothed, found.theta, rank > 0)
    return Refit(found.theta, found.converged, lambda: score.linearised(found.theta).regress(rank))


def _root(score: WeightedScore, rank: Tensor, theta: Tensor) -> Refit:
    """For a score that is the gradient of no loss."""
    start = theta
    for _ in range(JACOBIANS):
        regression = score.linearised(theta).regress(rank)
        objective = DistanceToRoot(score, regression, score.bounds)
        found = descended(objective, theta, regression.support, steps=STEPS_PER_JACOBIAN, damping=NEAR_ROOT)
        is_near = bool((objective.deviance(objective.loss(theta)) < 1).all())
        has_run_off = _has_run_off(score, start, found.theta)
        theta = theta.where(has_run_off, found.theta)
        converged = found.converged & ~has_run_off
        if (converged | has_run_off).all():
            break
    if score.instruments is None and not converged.all():
        found = _by_correction(score, rank, start)
        theta = theta.where(converged, found.theta)
        converged = converged | found.converged
    elif is_near or score.drift.is_linear_in_theta:  # Within a standard error, the Jacobian is the same.
        return Refit(theta, converged, lambda: regression)
    return Refit(theta, converged, lambda: score.linearised(theta).regress(rank))


def _has_run_off(score: WeightedScore, start: Tensor, theta: Tensor) -> Tensor:
    """Where a curve flattens out, as tanh does, its score is zero however bad the fit. That is no root."""
    if score.drift.is_linear_in_theta:
        return torch.zeros_like(theta[..., :1], dtype=torch.bool)
    return score.loss(theta) > WORST_LOSS * score.loss(start)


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


def refit_non_negative(score: WeightedScore, rank: Tensor, theta: Tensor, positive: Tensor) -> Refit:
    """`refit`, dropping the most negative of the `positive` terms until none is negative."""
    while True:
        fit = refit(score, rank, theta * (rank > 0))
        negative = positive & (fit.theta < 0) & (rank > 0)
        if not negative.any():
            return fit
        spread = fit.regression.spread(fit.regression.inverse.diagonal(dim1=-2, dim2=-1).abs().sqrt())
        worst = torch.where(negative, fit.theta / spread, 0.0).argmin(-1, keepdim=True)
        dropped = torch.zeros_like(negative).scatter(-1, worst, True) & negative
        rank = rank * ~dropped
        theta = fit.theta
