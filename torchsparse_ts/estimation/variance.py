"""Models of the conditional variance σ²(y; h), fitted to the squared residuals of a pilot estimate."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.estimation.drift import Linear, Logistic, UserDrift
from torchsparse_ts.estimation.drift_check import check_drift
from torchsparse_ts.estimation.kernel_variance import smooth_squares
from torchsparse_ts.estimation.linearised import DEPENDENT, ROUNDING, padded
from torchsparse_ts.estimation.parameters import as_drift
from torchsparse_ts.estimation.problem import Problem, shift_intercept
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.selection import Terms, select
from torchsparse_ts.solvers.rows import apply

# Shares of the mean squared residual and of the mean fitted value. A variance fitted near zero would
# give a few rows all the weight.
VARIANCE_FLOOR, MEAN_FLOOR = 0.1, 0.05
REWEIGHTINGS = 2
LOG_OFFSET = 0.01  # keeps log r² from being ruled by residuals near zero
GAMMA_STEPS = 12


@dataclass(frozen=True, eq=False)
class Pilot:
    """A first estimate θ (..., p) in the user's terms, its fitted means, and its support."""

    problem: Problem
    theta: Tensor
    mean: Tensor
    support: Tensor
    solver: str

    def average(self, values: Tensor) -> Tensor:
        frequency = self.problem.frequency
        return (frequency * values).sum(-1, keepdim=True) / frequency.sum(-1, keepdim=True)

    @cached_property
    def squares(self) -> Tensor:
        return (self.problem.response - self.mean).square()

    @cached_property
    def level(self) -> Tensor:
        """The mean squared residual, kept positive when the fit is exact."""
        level = torch.maximum(self.average(self.squares), ROUNDING**2 * self.average(self.mean.square()))
        return level.masked_fill(level == 0, 1.0)

    @cached_property
    def positive_mean(self) -> Tensor:
        typical = self.average(self.mean.abs())
        return torch.maximum(self.mean, MEAN_FLOOR * typical.masked_fill(typical == 0, 1.0))

    @property
    def columns(self) -> Tensor:
        """The features that the selected drift depends on, (..., d)."""
        return self.problem.drift.columns_used(self.problem.features, self.theta * self.support)

    def floored(self, variance: Tensor) -> Tensor:
        return torch.maximum(variance, VARIANCE_FLOOR * self.level)

    def regression_of(self, response: Tensor) -> Problem:
        return Problem.of(Linear(), self.problem.features, response, frequency=self.problem.frequency)


# A model returns the variances (..., n) and its parameters h (..., q).
VarianceModel = Callable[[Pilot], tuple[Tensor, Tensor]]


def constant(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """σ² = h V(S), which leaves the score as it is: the unweighted second step of Lemma 3.7."""
    unit = pilot.problem.drift.unit_variance(pilot.mean).expand_as(pilot.mean)
    h = pilot.level / pilot.average(unit)
    return h * unit, h


def proportional(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """σ² = h S, as for Poisson counts (Remark 3.16)."""
    h = pilot.level / pilot.average(pilot.positive_mean)
    return pilot.floored(h * pilot.positive_mean), h


def quadratic(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """σ² = h₀ + h₁S + h₂S² with h ≥ 0, by least squares reweighted by 1/σ⁴."""
    typical = pilot.average(pilot.positive_mean)
    powers = torch.arange(3, device=typical.device)
    relative = pilot.positive_mean / typical
    basis = torch.stack([torch.ones_like(relative), relative, relative.square()], -2)
    variance = pilot.level
    for _ in range(1 + REWEIGHTINGS):
        weighted = basis * (pilot.problem.frequency * (pilot.level / variance).square()).unsqueeze(-2)
        h = _non_negative_solve(weighted @ basis.mT, apply(weighted, pilot.squares))
        variance = pilot.floored(apply(basis.mT, h))
    return variance, h / typical**powers


def linear(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """σ² = hᵀ(y, 1) on the selected columns, by least squares (Example 2a, section 3.2)."""
    problem = pilot.regression_of(pilot.squares)
    score, _, origin = problem.scores()
    h = refit(score, torch.nn.functional.pad(pilot.columns, (0, 1), value=True), problem.theta_init).theta
    return pilot.floored(score.mean(h)), shift_intercept(h, -origin)


def sparse(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """log σ² = hᵀ(y, 1), on columns that a second Dantzig selector picks (Example 2b)."""
    squares = pilot.squares / pilot.level + LOG_OFFSET
    problem = pilot.regression_of(squares.log())
    score, _, origin = problem.scores()
    start = problem.theta_init.expand(*problem.batch, -1)
    terms = Terms(problem.keep, problem.positive, pilot.solver)
    fit = score.linearised(start).regress(select(score, terms, start, problem.keep.expand_as(start)).support)
    # Fisher scoring for a Gamma model with a log link: its weights are constant, so one inverse serves.
    h = fit.coef
    for _ in range(GAMMA_STEPS):
        step = apply(fit.inverse, fit.slopes.cross(fit.model.weight * (squares / fit.slopes.times(h).exp() - 1)))
        h = h + step / fit.model.mean_square(fit.slopes.times(step)).sqrt().clamp_min(1.0)
    variance = pilot.level * fit.slopes.times(h).exp()
    h = fit.spread(h) + problem.keep * pilot.level.log()
    return pilot.floored(variance), shift_intercept(h, -origin)


@dataclass(frozen=True)
class KernelVariance:
    """σ² as a kernel average of squared residuals over the selected columns (Example 3).

    Parameters
    ----------
    bandwidth : float, optional
        In standard deviations of each column. By default, the best by leave-one-out likelihood.
    """

    bandwidth: float | None = None

    def __call__(self, pilot: Pilot) -> tuple[Tensor, Tensor]:
        if self.bandwidth is not None and not self.bandwidth > 0:
            raise ValueError(f"bandwidth must be positive; got {self.bandwidth!r}.")
        problem, squares = pilot.problem, pilot.squares / pilot.level
        relative, bandwidth = smooth_squares(
            problem.features, pilot.columns, squares, problem.frequency, self.bandwidth, VARIANCE_FLOOR
        )
        return relative * pilot.level, bandwidth


@dataclass(frozen=True, eq=False)
class _Parametric:
    """The user's σ²(y; h), by least squares on the squared residuals (Example 1)."""

    function: UserDrift
    h_init: Tensor

    def __call__(self, pilot: Pilot) -> tuple[Tensor, Tensor]:
        problem, start = pilot.problem, self.h_init.expand(*pilot.squares.shape[:-1], -1)
        score = WeightedScore(self.function, problem.features, pilot.squares, problem.frequency, problem.precision)
        h = refit(score, torch.ones_like(start), start).theta
        return pilot.floored(score.mean(h)), h


def by_sign(pilot: Pilot) -> tuple[Tensor, Tensor]:
    """`quadratic` where the response is non-negative and `sparse` elsewhere; h holds both, in turn."""
    non_negative = is_non_negative(pilot.problem)
    (first, first_h), (second, second_h) = quadratic(pilot), sparse(pilot)
    h = torch.cat([first_h.masked_fill(~non_negative, torch.nan), second_h.masked_fill(non_negative, torch.nan)], -1)
    return torch.where(non_negative, first, second), h


VARIANCE_MODELS: dict[str, VarianceModel] = {
    "constant": constant,
    "mean": proportional,
    "quadratic": quadratic,
    "linear": linear,
    "sparse": sparse,
    "kernel": KernelVariance(),
}


def is_non_negative(problem: Problem) -> Tensor:
    return ~((problem.response < 0) & (problem.frequency > 0)).any(-1, keepdim=True)


def as_variance_model(variance: Any, h_init: Any, problem: Problem) -> tuple[str, VarianceModel]:
    """The name and the model that a `variance` argument stands for."""
    if isinstance(variance, KernelVariance):
        return "kernel", variance
    if callable(variance):
        if h_init is None and not isinstance(variance, torch.nn.Module):
            raise ValueError("A variance function of (y, h) needs h_init, the starting values of h.")
        function, start, _ = as_drift(variance, h_init, problem.features.first)
        assert isinstance(function, UserDrift)
        check_drift(function, problem.features, start, role="variance function")
        return "user's function", _Parametric(function, start)
    if not isinstance(variance, str) or variance not in ("auto", *VARIANCE_MODELS):
        raise ValueError(f"variance must be a function or one of {['auto', *VARIANCE_MODELS]}; got {variance!r}.")
    if variance == "auto":
        non_negative = is_non_negative(problem)
        if non_negative.any() and not non_negative.all():
            return "quadratic or sparse", by_sign
        variance = "quadratic" if non_negative.all() else "sparse"
        variance = "constant" if isinstance(problem.drift, Logistic) else variance
    return variance, VARIANCE_MODELS[variance]


def _non_negative_solve(matrix: Tensor, b: Tensor) -> Tensor:
    """Minimise ½hᵀAh − bᵀh over h ≥ 0 in three dimensions, by trying every support, smallest first."""
    subsets = sorted(itertools.product((False, True), repeat=3), key=lambda subset: (sum(subset), subset[::-1]))
    used = torch.tensor(subsets, device=b.device)
    h = torch.linalg.solve_ex(padded(matrix.unsqueeze(-3), used), (b.unsqueeze(-2) * used).unsqueeze(-1))[0][..., 0]
    gain = 2 * (h * b.unsqueeze(-2)).sum(-1) - (h * (h @ matrix)).sum(-1)
    gain = gain.masked_fill(~((h >= 0) & h.isfinite()).all(-1), -1.0)
    good = gain >= (1 - DEPENDENT) * gain.amax(-1, keepdim=True)
    return h.take_along_dim(good.to(torch.int8).argmax(-1)[..., None, None], -2).squeeze(-2)
