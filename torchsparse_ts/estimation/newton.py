"""Levenberg–Marquardt steps on a score's loss, within bounds, for a batch of problems."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.linalg.matrix import padded, weighted_gram
from torchsparse_ts.linalg.rows import apply, place, take

MAX_STEPS = 200
# A root is accepted once the next step is below this many standard errors.
EXACT, ROUGH = 1e-6, 0.1
# Damping is a multiple of each column's sum of squares. It falls after a step that helps, and else rises.
CAUTIOUS, BOLD, LEAST_DAMPING, MOST_DAMPING = 1.0, 1e-4, 1e-13, 1e13
EASING, STIFFENING = 0.2, 10.0
# Along a flat valley there is no root to reach. A fit has settled if so many steps gained under one unit of
# deviance, which is the worth of one standard error. It stops early if they gained a negligible part of that.
PATIENCE, NEGLIGIBLE = 10, 0.1


@dataclass(frozen=True, eq=False)
class Descent:
    """θ (..., p), its deviance (..., 1), and whether it has settled there (..., 1)."""

    theta: Tensor
    deviance: Tensor
    converged: Tensor


def descended(
    score: WeightedScore,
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
    n = score.frequency.sum(-1, keepdim=True)
    mean = score.mean(theta)
    loss = score.loss_of(mean)
    dampings = torch.full_like(loss, damping)
    largest = torch.zeros_like(index, dtype=theta.dtype)
    moving = loss.isfinite()
    at_root = torch.zeros_like(moving)
    losses = [loss]
    for _ in range(steps):
        gram, gradient = normal_equations(score, theta, mean, index)
        size = gram.diagonal(dim1=-2, dim2=-1)
        # Moré's scaling: a column that fades keeps its damping, so its term does not fly off.
        largest = largest.maximum(size)
        ridge = _ridge(theta, index, size * n / (2 * loss), shrunk) * size
        gradient = gradient - ridge * take(theta, index)
        used = filled.bool() & (size > 0) & ~_held_at_bound(score, theta, index, gradient)
        gradient = gradient * used
        step = _solved(gram, ridge + dampings * largest, used, gradient)

        # Damping shortens a step, so only a step with little of it can show a root.
        distance = (gradient * step).sum(-1, keepdim=True) * n * (1 + dampings / BOLD)
        at_root = at_root | (distance <= 2 * tolerance**2 * loss + n * score.least_loss)
        moving = moving & ~at_root & (dampings < MOST_DAMPING)
        if not moving.any():
            break

        trial = score.within_bounds(theta + place(step, index, theta.shape[-1])).where(free, theta)
        trial_mean = score.mean(trial)
        if (undefined := moving & ~trial_mean.isfinite().all(-1, keepdim=True)).any():
            # Drifts are mostly undefined where a parameter changes sign. Damping would hold up all the
            # others.
            trial = torch.where(undefined & (trial * theta < 0), theta / 2, trial)
            trial_mean = score.mean(trial)
        trial_loss = score.loss_of(trial_mean)
        penalty = (ridge * (take(trial, index).square() - take(theta, index).square())).sum(-1, keepdim=True)
        helps = moving & (trial_loss + penalty / 2 <= loss * (1 + LEAST_DAMPING))
        theta, mean, loss = (
            trial.where(helps, theta),
            trial_mean.where(helps, mean),
            trial_loss.where(helps, loss),
        )
        dampings = (dampings * torch.where(helps, EASING, STIFFENING)).clamp(LEAST_DAMPING, MOST_DAMPING)
        losses.append(loss)
        if len(losses) > PATIENCE:
            moving = moving & (n * (losses[-1 - PATIENCE] / loss).log() > NEGLIGIBLE)
    recent_gain = n * (losses[max(0, len(losses) - 1 - PATIENCE)] / loss).log()
    # A drift that saturates has a valley only towards infinity, as for classes that a plane separates.
    in_valley = (recent_gain < 1) & (not score.drift.saturates)
    is_perfect = (loss * n < EXACT) & score.drift.saturates
    settled = (at_root | in_valley) & loss.isfinite() & ~is_perfect
    return Descent(theta, (n * loss.log()).nan_to_num(torch.inf, torch.inf), settled)


def normal_equations(
    score: WeightedScore, theta: Tensor, mean: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    """The Gauss–Newton matrix (..., k, k) and the score (..., k) of the terms at `index`."""
    weight = score.weight / score.drift.unit_variance(mean)
    slopes = score.drift.slopes_of(score.features, theta, index)
    gram = weighted_gram(slopes, weight)
    gradient = slopes.cross(weight * (score.response - mean))
    return gram.nan_to_num(0.0, 0.0, 0.0), gradient.nan_to_num(0.0, 0.0, 0.0)


def _solved(gram: Tensor, diagonal: Tensor, used: Tensor, gradient: Tensor) -> Tensor:
    matrix = padded(gram + torch.diag_embed(diagonal), used)
    unit = matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    matrix = matrix * unit.unsqueeze(-1) * unit.unsqueeze(-2)
    step = torch.linalg.solve_ex(matrix, (gradient * unit).unsqueeze(-1)).result.squeeze(-1)
    return (step * unit).nan_to_num(0.0, 0.0, 0.0)


def _ridge(theta: Tensor, index: Tensor, precision: Tensor, shrunk: Tensor | None) -> Tensor:
    """As a share of each column's sum of squares. `precision` is 1 / the variance of each term alone."""
    if shrunk is None:
        return torch.zeros_like(precision)
    squares = place(take(theta, index).square() * precision, index, theta.shape[-1])
    members = shrunk.sum(-1)
    mean_t = (apply(shrunk, squares) / members.clamp_min(1)).sqrt()
    return take((members > 0) / (1 + mean_t), index)


def _held_at_bound(score: WeightedScore, theta: Tensor, index: Tensor, gradient: Tensor) -> Tensor:
    if score.bounds is None:
        return torch.zeros_like(gradient, dtype=torch.bool)
    lower, upper = score.bounds
    return take(theta <= lower, index) & (gradient < 0) | take(theta >= upper, index) & (gradient > 0)
