"""Monotone proximal descent on Rₙ(β) + λ pen(β), with Rₙ(β) = −½ βᵀΣ̂β + ¼‖β‖⁴."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.pca.covariance import Covariance
from torchsparse_ts.solvers.proximal import Ball, prox_l0, prox_l1

# Steps are in units of 1 / variance, in which 1 is a step of the power method.
SAFE_STEP = 1 / 3  # The Hessian of Rₙ is at most 3‖β‖², whatever Σ̂.
MAX_STEP = 1e4  # Enough for a relative eigengap of 1e-4, and undone by a few rejections.
BACKTRACK = 0.5  # A rejected step is halved, as is usual.
SUFFICIENT_DECREASE = 1e-4  # Armijo's usual constant.
ROUNDING_ULPS = 4  # The error of the objective, below which a rise is not real.


@dataclass(frozen=True)
class SparsePCASolution:
    """What `sparse_pca` found, per problem.

    Attributes
    ----------
    beta : Tensor, shape (..., p)
    objective : Tensor, shape (...)
        Rₙ(β) + λ pen(β).
    stationarity : Tensor, shape (...)
        The length of a proximal gradient step from β, per unit of step size and relative to the scale
        ‖β‖³ of the gradient. It is zero at a stationary point.
    converged, n_iter : Tensor, shape (...)
    """

    beta: Tensor
    objective: Tensor
    stationarity: Tensor
    converged: Tensor
    n_iter: Tensor


class Point(NamedTuple):
    """β (..., p) with the gradient of the risk, and the objective and ‖β‖², both (..., 1)."""

    beta: Tensor
    gradient: Tensor
    objective: Tensor
    length: Tensor


class Problem(NamedTuple):
    """A batch of penalised problems; `lam` is (..., 1)."""

    covariance: Covariance
    lam: Tensor
    penalty: str
    ball: Ball

    def point(self, beta: Tensor) -> Point:
        image = self.covariance.times(beta)
        length = _dot(beta, beta)
        size = (beta.abs() if self.penalty == "l1" else beta != 0).sum(-1, keepdim=True)
        objective = length**2 / 4 - _dot(beta, image) / 2 + self.lam * size
        return Point(beta, length * beta - image, objective, length)

    def proximal_step(self, point: Point, step: Tensor) -> Point:
        target = point.beta - step * point.gradient
        if self.penalty == "l1":
            return self.point(prox_l1(target, step * self.lam, self.ball))
        return self.point(prox_l0(target, step * self.lam, self.ball, point.beta))


def descend(problem: Problem, start: Tensor, tol: float, max_iter: int) -> SparsePCASolution:
    """Descend from feasible points (..., p). Each problem has its own step size, and stops on its own."""
    point = problem.point(start)
    variance = _variance_scale(point)
    step = 1 / variance
    stationarity = torch.full_like(variance, torch.inf)
    n_iter = torch.zeros_like(variance, dtype=torch.long)
    active = stationarity > tol
    for _ in range(max_iter):
        trial = problem.proximal_step(point, step)
        move = trial.beta - point.beta
        distance = move.norm(dim=-1, keepdim=True)
        # A longer step never moves less, so beyond the safe step this errs on the large side.
        residual = distance / step.minimum(SAFE_STEP / variance)
        stationarity = torch.where(active, residual / variance**1.5, stationarity)
        n_iter += active
        active = stationarity > tol
        if not active.any():
            break
        accepted = active & _descends(point, trial, SUFFICIENT_DECREASE * distance**2 / step, variance)
        curvature = _dot(move, trial.gradient - point.gradient) / distance**2
        step = torch.where(accepted, _spectral_step(curvature, variance), BACKTRACK * step)
        point = Point(*(torch.where(accepted, new, old) for new, old in zip(trial, point, strict=True)))
        variance = variance.maximum(point.length)
    return _solution(problem, point, stationarity, n_iter, tol)


def _variance_scale(point: Point) -> Tensor:
    """The larger of ‖β‖² and ‖Σ̂β‖ / ‖β‖, which makes steps and the tolerance free of units."""
    image = point.length * point.beta - point.gradient
    along = (image / point.length.sqrt()).norm(dim=-1, keepdim=True)
    return torch.where(point.length > 0, point.length.maximum(along), 1)


def _descends(point: Point, trial: Point, required: Tensor, variance: Tensor) -> Tensor:
    rounding = ROUNDING_ULPS * torch.finfo(variance.dtype).eps * (point.objective.abs() + variance**2)
    return trial.objective <= point.objective - required + rounding


def _spectral_step(curvature: Tensor, variance: Tensor) -> Tensor:
    """Barzilai and Borwein's step, the inverse curvature along the last move: small eigengaps need it."""
    return 1 / curvature.abs().clamp(variance / MAX_STEP, variance / SAFE_STEP)


def _solution(
    problem: Problem, point: Point, stationarity: Tensor, n_iter: Tensor, tol: float
) -> SparsePCASolution:
    """The solution at the last `point`, or zero where that is feasible and better."""
    objective = point.objective
    # Zero is always stationary, with objective 0, and descent may have stopped above it.
    zero_wins = (objective > 0) & ~problem.ball.excludes(torch.zeros_like(point.beta))
    stationarity = stationarity.masked_fill(zero_wins, 0)
    return SparsePCASolution(
        beta=point.beta.masked_fill(zero_wins, 0),
        objective=objective.masked_fill(zero_wins, 0)[..., 0],
        stationarity=stationarity[..., 0],
        converged=((stationarity <= tol) & objective.isfinite())[..., 0],
        n_iter=n_iter[..., 0],
    )


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
