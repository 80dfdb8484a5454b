"""Levenberg–Marquardt steps on any objective, within its bounds, for a batch of problems."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.linalg.lu import inverse_of, solved
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import apply, place, take

MAX_STEPS = 200
# A root is accepted once the next step is below this many standard errors.
EXACT = 1e-6
ROUGH = 0.1
# Damping is a multiple of each column's sum of squares. It falls after a step that helps, and else rises.
CAUTIOUS, BOLD = 1.0, 1e-4
LEAST_DAMPING, MOST_DAMPING = 1e-13, 1e13
EASING, STIFFENING = 0.2, 10.0
LOSS_ROUNDING = 1e-13
# A step must gain this share of what the quadratic model promised. One that gains less has left the region
# where that model holds, and may have run onto a plateau, such as infinite degrees of freedom.
KEPT_PROMISE = 0.25
LEAP = 1e9  # No step multiplies a term by more, so one that runs down a plateau cannot overflow.
# Along a flat valley there is no root to reach. A fit has settled if so many steps gained under one unit of
# deviance, which is the worth of one standard error. It stops early if they gained a negligible part of that.
PATIENCE, NEGLIGIBLE = 10, 0.1
BOUND_ROUNDS = 3
LEAST_LEFT = 0.03  # of a column, by which it is shrunk even if the others span it


@dataclass(frozen=True, eq=False)
class Descent:
    """θ (..., p), its deviance (..., 1), and whether it has settled there (..., 1)."""

    theta: Tensor
    deviance: Tensor
    converged: Tensor


def descended(
    objective: Objective,
    theta: Tensor,
    free: Tensor,
    *,
    steps: int = MAX_STEPS,
    tolerance: float = EXACT,
    damping: float = BOLD,
    shrunk: Tensor | None = None,
) -> Descent:
    """Move the `free` terms (..., p) of `theta` downhill. The others stay where they are.

    `shrunk` (..., p, p) marks the pairs of terms that form a group. Each group gets an ℓ1 penalty on its
    norm, of one standard deviation of its score, as a ridge that is reweighted at every step.
    """
    theta, free = torch.broadcast_tensors(theta, free)
    filled, index = free.char().topk(max(1, int(free.sum(-1).max())))
    mean = objective.mean(theta)
    loss = objective.loss_at(theta, mean)
    deviances = [objective.deviance(loss)]
    dampings = torch.full_like(loss, damping)
    largest = torch.zeros_like(index, dtype=theta.dtype)
    moving = loss.isfinite()
    at_root = torch.zeros_like(moving)
    has_moved = True
    for _ in range(steps):
        if has_moved:
            hessian, score = objective.normal_equations(theta, mean, index)
        size = hessian.diagonal(dim1=-2, dim2=-1)
        dispersion = objective.dispersion(loss)
        # Moré's scaling: a column that fades keeps its damping, so its term does not fly off.
        largest = largest.maximum(size)
        ridge = 0.0 if shrunk is None else _ridge(theta, index, hessian, dispersion, shrunk)
        matrix = hessian + torch.diag_embed(ridge + dampings * largest)
        gradient = score - ridge * take(theta, index)
        used = filled.bool() & (size > 0) & ~_held_at_bound(objective, theta, index, gradient)
        step = _step(matrix, used, gradient)

        # Damping shortens a step, so only a step with little of it can show a root.
        gain = (gradient * step).sum(-1, keepdim=True) * (1 + dampings / BOLD)
        at_root = at_root | (gain <= tolerance**2 * dispersion + objective.least_loss)
        moving = moving & ~at_root & (dampings < MOST_DAMPING)
        if not moving.any():
            break

        reach = LEAP * take(theta, index).abs()
        step = step.where(reach == 0, step.clamp(-reach, reach))
        if objective.bounds is not None:
            lower, upper = (take(bound - theta, index) for bound in objective.bounds)
            step = _step_within(lower, upper, step, matrix, used, gradient)
        trial = objective.within_bounds(theta + place(step, index, theta.shape[-1])).where(free, theta)
        trial, trial_mean = _defined(objective, trial, theta, moving)
        trial_loss = objective.loss_at(trial, trial_mean)
        penalty = (ridge * (take(trial, index).square() - take(theta, index).square())).sum(-1, keepdim=True)
        moved = take(trial - theta, index)
        promised = (moved * (score - apply(hessian, moved) / 2)).sum(-1, keepdim=True) - penalty / 2
        gained = loss - trial_loss - penalty / 2 + LOSS_ROUNDING * loss.abs()
        helps = moving & (gained >= KEPT_PROMISE * promised.clamp_min(0))
        theta = trial.where(helps, theta)
        mean = trial_mean.where(helps, mean)
        loss = trial_loss.where(helps, loss)
        has_moved = not theta.is_cpu or bool(helps.any())  # Asking a GPU costs more than it saves.
        dampings = (dampings * torch.where(helps, EASING, STIFFENING)).clamp(LEAST_DAMPING, MOST_DAMPING)
        deviances.append(objective.deviance(loss))
        if len(deviances) > PATIENCE:
            moving = moving & (deviances[-1 - PATIENCE] - deviances[-1] > NEGLIGIBLE)
    in_valley = deviances[-1 - PATIENCE :][0] - deviances[-1] < 1
    settled = objective.has_settled(loss, at_root, in_valley) & loss.isfinite()
    return Descent(theta, deviances[-1].nan_to_num(torch.inf, torch.inf), settled)


def _step(matrix: Tensor, used: Tensor, gradient: Tensor) -> Tensor:
    """The step in the `used` slots."""
    matrix = padded(matrix, used)
    unit = matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    matrix = matrix * unit.unsqueeze(-1) * unit.unsqueeze(-2)
    step = solved(matrix, gradient * used * unit)
    return (step * unit).nan_to_num(0.0, 0.0, 0.0)


def _step_within(
    lower: Tensor, upper: Tensor, step: Tensor, matrix: Tensor, used: Tensor, gradient: Tensor
) -> Tensor:
    """A term that would cross its bound stops there, and the others make up for it."""
    for _ in range(BOUND_ROUNDS):
        clipped = step.clamp(lower, upper)
        crossing = used & (clipped != step)
        if not crossing.any():
            break
        used = used & ~crossing
        stopped = clipped * ~used
        step = stopped + _step(matrix, used, gradient - apply(matrix, stopped))
    return step


def _held_at_bound(objective: Objective, theta: Tensor, index: Tensor, gradient: Tensor) -> Tensor:
    if objective.bounds is None:
        return torch.zeros_like(gradient, dtype=torch.bool)
    lower, upper = objective.bounds
    return take(theta <= lower, index) & (gradient < 0) | take(theta >= upper, index) & (gradient > 0)


def _defined(objective: Objective, trial: Tensor, theta: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """The `trial` and its mean. Where that is undefined, terms that changed sign are halved instead.

    Drifts are mostly undefined where one parameter changes sign, and damping would hold up all the others.
    """
    mean = objective.trial_mean(trial)
    is_halved = moving & ~mean.isfinite().all(-1, keepdim=True) & (trial * theta < 0)
    if not is_halved.any():
        return trial, mean
    trial = torch.where(is_halved, theta / 2, trial)
    return trial, objective.trial_mean(trial)


def _ridge(theta: Tensor, index: Tensor, hessian: Tensor, dispersion: Tensor, shrunk: Tensor) -> Tensor:
    """A term counts by what the others leave of its column. Else lags that are alike would all be crushed."""
    size = hessian.diagonal(dim1=-2, dim2=-1)
    unit = size.rsqrt().nan_to_num(0.0, 0.0)
    correlation = padded(hessian * unit.unsqueeze(-1) * unit.unsqueeze(-2), size > 0, LEAST_LEFT)
    size = size / inverse_of(correlation).diagonal(dim1=-2, dim2=-1)
    squares = place(take(theta, index).square() * size / dispersion, index, theta.shape[-1])
    members = shrunk.sum(-1)
    mean_t = (apply(shrunk, squares) / members.clamp_min(1)).sqrt()
    return size * take((members > 0) / (1 + mean_t), index)
