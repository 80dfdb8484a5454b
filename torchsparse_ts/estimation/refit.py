"""The second step: the root of the score on a support, by Newton's method."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import apply, take

MAX_NEWTON_STEPS = 60
# A root is accepted once the next step is below this many standard errors.
NEWTON_TOLERANCE = 1e-6
MAX_HALVINGS = 60  # an exponential mean started at 1 may need its first step cut by its whole size
LOSS_ROUNDING = 1e-13
# Damped steps end once they are all but undamped, and gain less than this likelihood ratio.
DAMPING_STEP, LEAST_DAMPING, LEAST_GAIN = 5.0, 1e-6, 0.01


@dataclass(frozen=True, eq=False)
class Refit:
    """θ (..., p), the regression linearised there, and whether θ is a root (..., 1)."""

    theta: Tensor
    regression: Regression
    converged: Tensor


def refit(score: WeightedScore, rank: Tensor, theta: Tensor) -> Refit:
    """Solve the score for the terms of positive `rank`, from `theta`. Other terms stay where they are."""
    if score.drift.is_linear:
        regression = score.linearised(theta).regress(rank)
        return Refit(regression.theta, regression, regression.coef.isfinite().all(-1, keepdim=True))

    moving = torch.ones_like(theta[..., :1], dtype=torch.bool)
    for _ in range(MAX_NEWTON_STEPS):
        regression = score.linearised(theta).regress(rank)
        gradient = take(score(theta), regression.index) * regression.used
        step = apply(regression.inverse, gradient)
        distance = (gradient * step).sum(-1, keepdim=True).abs() * regression.model.n
        converged = distance <= NEWTON_TOLERANCE**2 * regression.mean_square + _rounding(regression)
        moving = moving & ~converged & distance.isfinite()
        if not moving.any():
            break
        if score.is_gradient:
            step = _newton_step(score, theta, regression, gradient, fallback=step)
            theta, moving = descend(score.loss, theta, regression.spread(step), moving)
        else:
            # There is no loss to descend, but the regression has the score's Jacobian.
            theta = torch.where(moving, theta + regression.spread(step), theta)
    return Refit(theta, regression, converged)


def approached(score: WeightedScore, rank: Tensor, theta: Tensor) -> Tensor:
    """Levenberg–Marquardt steps, which keep nearly dependent terms from flying apart as Newton's let them."""
    damping, loss = torch.ones_like(theta[..., :1]), score.loss(theta)
    for _ in range(MAX_NEWTON_STEPS):
        fit = score.linearised(theta).regress(rank)
        scale = fit.gram.diagonal(dim1=-2, dim2=-1)
        damped = padded(fit.gram + torch.diag_embed(damping * scale), scale > 0)
        free = take((rank > 0).expand_as(theta), fit.index)
        gradient = (take(score(theta), fit.index) * free).unsqueeze(-1)
        trial = theta + fit.spread(torch.linalg.solve_ex(damped, gradient).result.squeeze(-1) * free)
        gain = (loss - (tried := score.loss(trial))) / loss * fit.model.n
        theta, loss = trial.where(gain > 0, theta), tried.where(gain > 0, loss)
        damping = torch.where(gain > 0, damping / DAMPING_STEP, damping * DAMPING_STEP)
        if ((gain.abs() < LEAST_GAIN) & (damping < LEAST_DAMPING)).all():
            break
    return theta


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
    objective: Callable[[Tensor], Tensor], theta: Tensor, step: Tensor, moving: Tensor
) -> tuple[Tensor, Tensor]:
    """Halve each moving problem's step until its objective does not rise. Also say which could move."""
    level = objective(theta)
    level = level + LOSS_ROUNDING * level.abs()
    searching, result = moving, theta
    for _ in range(MAX_HALVINGS):
        trial = theta + step
        accepted = searching & (objective(trial) <= level)
        result, searching, step = torch.where(accepted, trial, result), searching & ~accepted, step / 2
        if not searching.any():
            break
    return result, moving & ~searching


def _newton_step(
    score: WeightedScore, theta: Tensor, regression: Regression, gradient: Tensor, fallback: Tensor
) -> Tensor:
    """The step of the exact Jacobian where that is definite, and Gauss–Newton's elsewhere."""
    curvature = padded(-score.jacobian_block(theta, regression.index, regression.index), regression.used)
    factor, info = torch.linalg.cholesky_ex(curvature)
    step = torch.cholesky_solve(gradient.unsqueeze(-1), factor).squeeze(-1)
    return torch.where((info == 0).unsqueeze(-1) & step.isfinite().all(-1, keepdim=True), step, fallback)


def _rounding(regression: Regression) -> Tensor:
    return regression.model.n * regression.model.rounding
