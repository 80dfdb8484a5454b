"""Models of the conditional variance σ²(y; h), fitted to the squared residuals of a pilot estimate."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.estimation.design import Problem, shift_intercept
from torchsparse_ts.estimation.linearised import DEPENDENT, ROUNDING, padded
from torchsparse_ts.estimation.means.drift import Linear, Logistic, UserDrift
from torchsparse_ts.estimation.means.drift_check import check_drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.select.automatic import Terms, select
from torchsparse_ts.estimation.variances.smoother import Smoother
from torchsparse_ts.linalg.rows import Rows, apply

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
        return (self.problem.response - self.mean).square_() * self.problem.duration

    @cached_property
    def level(self) -> Tensor:
        """The mean squared residual, kept positive when the fit is exact."""
        level = torch.maximum(self.average(self.squares), ROUNDING**2 * self.average(self.mean.square()))
        return level.masked_fill(level == 0, 1.0)

    @cached_property
    def largest_square(self) -> Tensor:
        return self.squares.masked_fill(self.problem.frequency == 0, 0.0).amax(-1, keepdim=True)

    @cached_property
    def typical_mean(self) -> Tensor:
        typical = self.average(self.mean.abs())
        return typical.masked_fill(typical == 0, 1.0)

    def positive(self, mean: Tensor) -> Tensor:
        return torch.maximum(mean, MEAN_FLOOR * self.typical_mean)

    @property
    def columns(self) -> Tensor:
        """The features that the selected drift depends on, (..., d)."""
        return self.problem.drift.columns_used(self.problem.features, self.theta * self.support)

    def floored(self, variance: Tensor) -> Tensor:
        return torch.maximum(variance, VARIANCE_FLOOR * self.level)

    def regression_of(self, response: Tensor) -> Problem:
        return Problem.of(Linear(), self.problem.features, response, frequency=self.problem.frequency)


class VarianceModel:
    name: ClassVar[str]

    def fit(self, pilot: Pilot) -> Tensor:
        """h, (..., q)."""
        raise NotImplementedError

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        """σ² for rows with these features and means, (..., n)."""
        raise NotImplementedError

    def weighting(self, variance: Tensor) -> Tensor:
        """What the second step divides each row by."""
        return variance


class Constant(VarianceModel):
    """σ² = h V(S), which leaves the score as it is: the unweighted second step of Lemma 3.7."""

    name = "constant"

    def fit(self, pilot: Pilot) -> Tensor:
        return pilot.level / pilot.average(pilot.problem.drift.unit_variance(pilot.mean))

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return h * pilot.problem.drift.unit_variance(mean).expand_as(mean)


class Proportional(VarianceModel):
    """σ² = h S, as for Poisson counts (Remark 3.16)."""

    name = "mean"

    def fit(self, pilot: Pilot) -> Tensor:
        return pilot.level / pilot.average(pilot.positive(pilot.mean))

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return h * pilot.positive(mean)


class Quadratic(VarianceModel):
    """σ² = h₀ + h₁S + h₂S² with h ≥ 0, by least squares reweighted by 1/σ⁴."""

    name = "quadratic"

    def fit(self, pilot: Pilot) -> Tensor:
        relative = pilot.positive(pilot.mean) / pilot.typical_mean
        basis = torch.stack([torch.ones_like(relative), relative, relative.square()], -2)
        variance = pilot.level
        for _ in range(1 + REWEIGHTINGS):
            weighted = basis * (pilot.problem.frequency * (pilot.level / variance).square()).unsqueeze(-2)
            h = _non_negative_solve(weighted @ basis.mT, apply(weighted, pilot.squares))
            variance = pilot.floored(apply(basis.mT, h))
        return h / pilot.typical_mean ** torch.arange(3, device=h.device)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        mean = pilot.positive(mean)
        return pilot.floored(h[..., :1] + mean * (h[..., 1:2] + mean * h[..., 2:]))


class QuadraticUnweighted(Quadratic):
    """The quadratic variance for forecasts and diagnostics, with a second step that weights no row."""

    name = "quadratic, unweighted"

    def weighting(self, variance: Tensor) -> Tensor:
        return variance.mean(-1, keepdim=True).expand_as(variance)


class LinearOnSupport(VarianceModel):
    """σ² = hᵀ(y, 1) on the selected columns, by least squares (Example 2a, section 3.2)."""

    name = "linear"

    def fit(self, pilot: Pilot) -> Tensor:
        problem = pilot.regression_of(pilot.squares)
        score, _, origin = problem.scores()
        return shift_intercept(
            refit(score, pad(pilot.columns, (0, 1), value=True), problem.theta_init).theta, -origin
        )

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return pilot.floored(features.times(h[..., :-1]) + h[..., -1:])


class SparseLogLinear(VarianceModel):
    """log σ² = hᵀ(y, 1), on columns that a second Dantzig selector picks (Example 2b)."""

    name = "sparse"

    def fit(self, pilot: Pilot) -> Tensor:
        squares = pilot.squares / pilot.level
        problem = pilot.regression_of((squares + LOG_OFFSET).log())
        score, _, origin = problem.scores()
        start = problem.theta_init.expand(*problem.batch, -1)
        terms = Terms(problem.keep, problem.positive, pilot.solver)
        fit = score.linearised(start).regress(
            select(score, terms, start, problem.keep.expand_as(start)).support
        )
        # Fisher scoring for a Gamma model with a log link: its weights are constant, so one inverse serves.
        h = fit.coef
        for _ in range(GAMMA_STEPS):
            step = apply(
                fit.inverse, fit.slopes.cross(fit.model.weight * (squares / fit.slopes.times(h).exp() - 1))
            )
            h = h + step / fit.model.mean_square(fit.slopes.times(step)).sqrt().clamp_min(1.0)
        return shift_intercept(fit.spread(h) + problem.keep * pilot.level.log(), -origin)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        # An exponential would feed on itself in a simulation, so it stops at the largest square seen.
        variance = (features.times(h[..., :-1]) + h[..., -1:]).exp()
        return pilot.floored(torch.minimum(variance, pilot.largest_square))


@dataclass(frozen=True)
class KernelVariance(VarianceModel):
    """σ² as a kernel average of squared residuals over the selected columns (Example 3).

    Parameters
    ----------
    bandwidth : float, optional
        In standard deviations of each column. By default, the best by leave-one-out likelihood.
    """

    name = "kernel"
    bandwidth: float | None = None

    def fit(self, pilot: Pilot) -> Tensor:
        if self.bandwidth is None:
            return self._smoother(pilot).best_bandwidth(VARIANCE_FLOOR)
        if not self.bandwidth > 0:
            raise ValueError(f"bandwidth must be positive; got {self.bandwidth!r}.")
        return torch.full_like(pilot.level, self.bandwidth)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return pilot.floored(pilot.level * self._smoother(pilot).at(features, h)[..., 0])

    @staticmethod
    def _smoother(pilot: Pilot) -> Smoother:
        return Smoother(
            pilot.problem.features, pilot.columns, pilot.squares / pilot.level, pilot.problem.frequency
        )


@dataclass(frozen=True, eq=False)
class Parametric(VarianceModel):
    """The user's σ²(y; h), by least squares on the squared residuals (Example 1)."""

    name = "function"
    function: UserDrift
    h_init: Tensor

    def fit(self, pilot: Pilot) -> Tensor:
        problem, start = (
            pilot.problem,
            self.h_init.to(pilot.mean.device).expand(*pilot.squares.shape[:-1], -1),
        )
        score = WeightedScore(
            self.function, problem.features, pilot.squares, problem.frequency, problem.precision
        )
        return refit(score, torch.ones_like(start), start).theta

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return pilot.floored(self.function.mean(features, h))


class BySign(VarianceModel):
    """Quadratic where the response is non-negative and sparse elsewhere. h holds both, in that order."""

    name = "quadratic or sparse"

    def fit(self, pilot: Pilot) -> Tensor:
        return torch.cat([Quadratic().fit(pilot), SparseLogLinear().fit(pilot)], -1)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        quadratic = Quadratic().at(pilot, h[..., :3], features, mean)
        sparse = SparseLogLinear().at(pilot, h[..., 3:], features, mean)
        return torch.where(is_non_negative(pilot.problem), quadratic, sparse)


NAMED_MODELS = {
    model.name: model
    for model in (
        Constant(),
        Proportional(),
        Quadratic(),
        LinearOnSupport(),
        SparseLogLinear(),
        KernelVariance(),
    )
}


def is_non_negative(problem: Problem) -> Tensor:
    return ~((problem.response < 0) & (problem.frequency > 0)).any(-1, keepdim=True)


def as_variance_model(variance: Any, h_init: Any, problem: Problem) -> VarianceModel:
    if isinstance(variance, VarianceModel):
        return variance
    if callable(variance):
        if h_init is None and not isinstance(variance, torch.nn.Module):
            raise ValueError("A variance function of (y, h) needs h_init, the starting values of h.")
        function, start, _ = as_drift(variance, h_init, problem.features.first)
        assert isinstance(function, UserDrift)
        check_drift(function, problem.features, start, role="variance function")
        return Parametric(function, start.cpu())
    if not isinstance(variance, str) or variance not in ("auto", *NAMED_MODELS):
        raise ValueError(
            f"variance must be a function or one of {['auto', *NAMED_MODELS]}; got {variance!r}."
        )
    if variance != "auto":
        return NAMED_MODELS[variance]
    if isinstance(problem.drift, Logistic):
        return Constant()
    non_negative = is_non_negative(problem)
    return Quadratic() if non_negative.all() else BySign() if non_negative.any() else SparseLogLinear()


def _non_negative_solve(matrix: Tensor, b: Tensor) -> Tensor:
    """Minimise ½hᵀAh − bᵀh over h ≥ 0 in three dimensions, by trying every support, smallest first."""
    subsets = sorted(
        itertools.product((False, True), repeat=3), key=lambda subset: (sum(subset), subset[::-1])
    )
    used = torch.tensor(subsets, device=b.device)
    h = torch.linalg.solve_ex(padded(matrix.unsqueeze(-3), used), (b.unsqueeze(-2) * used).unsqueeze(-1))[0][
        ..., 0
    ]
    gain = 2 * (h * b.unsqueeze(-2)).sum(-1) - (h * (h @ matrix)).sum(-1)
    gain = gain.masked_fill(~((h >= 0) & h.isfinite()).all(-1), -1.0)
    good = gain >= (1 - DEPENDENT) * gain.amax(-1, keepdim=True)
    return h.take_along_dim(good.to(torch.int8).argmax(-1)[..., None, None], -2).squeeze(-2)
