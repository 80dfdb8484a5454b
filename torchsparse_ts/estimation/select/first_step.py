"""The first step: min ‖θ‖₁ on standardised columns subject to |ψₙ(θ)| ≤ λ, for the true score."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.newton import LOSS_ROUNDING
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.standardised import Standardised, reciprocal
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import Reduced, padded
from torchsparse_ts.linalg.rows import apply, take
from torchsparse_ts.solvers.certificate import Solution
from torchsparse_ts.solvers.dantzig import solve
from torchsparse_ts.solvers.lasso import lasso
from torchsparse_ts.solvers.problems import Pair

FEASIBILITY = 1e-6  # relative to λ
# The Lasso aims this far inside the constraint, so that a rough solution is already feasible.
LASSO_MARGIN = 0.02
MAX_LASSO_STEPS = 50
MAX_HALVINGS = 60
MAX_RELINEARISATIONS = 8  # at a vertex they converge quadratically; elsewhere they cycle


@dataclass(frozen=True, eq=False)
class FirstStep:
    """θ̂ (..., p), the bound on each |ψⱼ| in the user's units, and whether θ̂ is within it (..., 1)."""

    theta: Tensor
    bound: Tensor
    converged: Tensor


def has_exact_first_step(score: WeightedScore) -> bool:
    """Whether the true score can be held within λ. Else its working regression at the fit stands for it.

    The scores of a kinked loss jump, and those of a law or a recursion have no cheap second derivatives.
    """
    return score.drift.loss.is_quasi_likelihood and not isinstance(score.drift, Recursion)


def first_step(
    score: WeightedScore,
    problem: Standardised,
    lam: Tensor,
    keep: Tensor,
    theta: Tensor,
    solver: str,
) -> FirstStep:
    """Solve at `lam`, on the scale of `problem`'s columns. A nonlinear drift starts from `theta`."""
    bound = lam * problem.scale
    if score.drift.is_linear or not has_exact_first_step(score):
        exact = solve(problem.matrix, problem.b, lam, solver)
        return FirstStep(problem.theta(exact.theta), bound, exact.converged.unsqueeze(-1))

    constraint = _Constraint(score, problem, bound, keep)
    best = theta = _lasso_point(constraint, theta)
    feasible = constraint.holds(best)
    start = None
    moving = torch.ones_like(feasible)
    for _ in range(MAX_RELINEARISATIONS):
        proposal, solution = _relinearised(constraint, lam, theta, solver, start)
        start = solution.pair
        moving = moving & solution.converged.unsqueeze(-1) & proposal.isfinite().all(-1, keepdim=True)
        theta = torch.where(moving, proposal, theta)
        arrived = moving & constraint.holds(theta)
        better = arrived & (~feasible | (constraint.norm(theta) <= constraint.norm(best)))
        settled = arrived & (constraint.norm(theta) >= (1 - FEASIBILITY) * constraint.norm(best))
        best = torch.where(better, theta, best)
        feasible = feasible | better
        moving = moving & ~settled
        if not moving.any():
            break
    return FirstStep(best, bound, feasible)


def first_step_near(
    score: WeightedScore, problem: Standardised, lam: Tensor, keep: Tensor, theta: Tensor, solver: str
) -> FirstStep:
    """One linearised programme, from a `theta` that fits well. The bound is what the true score meets."""
    bound = lam * problem.scale
    found, solution = _relinearised(_Constraint(score, problem, bound, keep), lam, theta, solver, None)
    is_sound = solution.converged.unsqueeze(-1) & (score.loss(found) < score.loss(theta * keep))
    return FirstStep(found, bound.maximum(score(found).abs()), is_sound)


@dataclass(frozen=True, eq=False)
class _Constraint:
    """The Dantzig programme of a nonlinear score: its ℓ1 norm, and the `bound` that the score must meet."""

    score: WeightedScore
    problem: Standardised
    bound: Tensor
    keep: Tensor

    def norm(self, theta: Tensor) -> Tensor:
        return (theta * self.problem.scale).abs().sum(-1, keepdim=True)

    def holds(self, theta: Tensor) -> Tensor:
        """Whether each candidate's score is within its bound, and each kept term's is zero."""
        value = self.score(theta)
        kept = self.problem.kept
        noise = FEASIBILITY * (kept.mean_square / kept.model.n).sqrt()
        allowance = (1 + FEASIBILITY) * self.bound + (self.bound == 0) * noise * self.problem.scale
        within = ((value.abs() <= allowance) | (self.problem.scale == 0)).all(-1, keepdim=True)
        on_kept = take(value, kept.index)
        return within & ((on_kept * apply(kept.inverse, on_kept)).sum(-1, keepdim=True) <= 4 * noise.square())


def _lasso_point(constraint: _Constraint, theta: Tensor) -> Tensor:
    """Minimise loss + Σ boundⱼ|θⱼ| by proximal Gauss–Newton steps. Its stationary points are feasible."""
    score = constraint.score
    keep = constraint.keep
    penalty = (1 - LASSO_MARGIN) * constraint.bound

    def objective(point: Tensor) -> Tensor:
        return score.loss(point) + (penalty * point.abs()).sum(-1, keepdim=True)

    moving = torch.ones_like(theta[..., :1], dtype=torch.bool)
    for _ in range(MAX_LASSO_STEPS):
        local = Standardised.of(score.linearised(theta), keep, barred=constraint.problem.scale == 0)
        lam = penalty * reciprocal(local.scale)
        target = local.theta(lasso(local.matrix, local.b, lam, theta * local.scale, LASSO_MARGIN / 10))
        before = theta
        theta, moving = _line_search(objective, theta, target - theta, moving)
        theta = refit(score, keep, theta).theta
        change = ((theta - before) * local.scale).abs().amax(-1, keepdim=True)
        still = change <= LASSO_MARGIN * lam.amax(-1, keepdim=True)
        moving = moving & ~(still & constraint.holds(theta)) & (change > 0)
        if not moving.any():
            break
    return theta


def _line_search(
    objective: Callable[[Tensor], Tensor], theta: Tensor, step: Tensor, moving: Tensor
) -> tuple[Tensor, Tensor]:
    """Halve each moving problem's step until its objective does not rise. Also say which could move."""
    level = objective(theta)
    level = level + LOSS_ROUNDING * level.abs()
    searching = moving
    result = theta
    for halvings in range(MAX_HALVINGS):
        trial = theta + step / 2**halvings
        accepted = searching & (objective(trial) <= level)
        result = trial.where(accepted, result)
        searching = searching & ~accepted
        if not searching.any():
            break
    return result, moving & ~searching


@dataclass(frozen=True)
class _Curvature:
    """−Vₙ(θ) as a `Matrix`. Working sets ask for a few of its rows, so it is never formed."""

    score: WeightedScore
    theta: Tensor

    def times(self, directions: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return -self.score.jacobian_rows(self.theta, directions.clone())

    def products(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.stack([theta, dual])
        images = self.times(both.view(-1, *self.theta.shape).movedim(0, -2)).movedim(-2, 0).reshape_as(both)
        return images[0], images[1]

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return take(self.rows(rows), columns.unsqueeze(-2))

    def rows(self, index: Tensor) -> Tensor:
        return self.times(torch.nn.functional.one_hot(index, self.theta.shape[-1]).to(self.theta.dtype))


def _relinearised(
    constraint: _Constraint, lam: Tensor, theta: Tensor, solver: str, start: Pair | None
) -> tuple[Tensor, Solution]:
    """The programme with A = −Vₙ(θ) and b = ψₙ(θ) + Aθ, with the kept terms' scores held at zero."""
    curvature = _Curvature(constraint.score, theta)
    kept = constraint.problem.kept
    inverse_scale = reciprocal(constraint.problem.scale)
    kept_rows = curvature.rows(kept.index)
    inverse = inverse_of(padded(take(kept_rows, kept.index.unsqueeze(-2)), kept.used))
    inverse = inverse * kept.used.unsqueeze(-1)
    projection = inverse @ kept_rows
    b = constraint.score(theta) + curvature.times(theta.unsqueeze(-2)).squeeze(-2)
    on_kept = apply(inverse, take(b, kept.index))
    matrix = Reduced(curvature, kept_rows.mT, projection, inverse_scale)
    solution = solve(matrix, (b - apply(kept_rows.mT, on_kept)) * inverse_scale, lam, solver, start=start)
    penalised = solution.theta * inverse_scale
    held = theta * (constraint.keep & ~kept.support)
    return held + penalised + kept.spread(on_kept - apply(projection, penalised)), solution
