"""Models of the conditional variance σ²(y; h), fitted to the squared residuals of a pilot estimate."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import shift_intercept
from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.log_variance import LogVariance
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.select.automatic import select
from torchsparse_ts.estimation.variances.pilot import VARIANCE_FLOOR, Pilot
from torchsparse_ts.estimation.variances.smoother import KernelSmoother
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import Rows, apply
from torchsparse_ts.linalg.small import non_negative_solve

REWEIGHTINGS = 2
LOG_OFFSET = 0.01  # keeps log r² from being ruled by residuals near zero
GAMMA_TOLERANCE = 1e-3  # standard errors


class VarianceModel:
    """A form σ²(y; h) for the conditional variance, fitted to the squared residuals of a pilot."""

    name: ClassVar[str]

    def fit(self, pilot: Pilot) -> Tensor:
        """h, (..., q)."""
        raise NotImplementedError

    def fit_again(self, pilot: Pilot, h: Tensor) -> Tensor:
        """h, after the means have changed for some targets whose variance `follows_mean`."""
        return self.fit(pilot)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        """σ² for rows with these features and means, (..., n)."""
        raise NotImplementedError

    def follows_mean(self, pilot: Pilot, h: Tensor) -> Tensor:
        """Where the variance is taken to rise with the mean, (..., 1)."""
        return pilot.bounded

    def direction(self, h: Tensor) -> Tensor:
        """−1 where the variance follows the mean downwards, else 1."""
        return torch.ones_like(h[..., :1])

    @property
    def of_one_output(self) -> "VarianceModel":
        return self

    def narrowed(self, h: Tensor) -> tuple["VarianceModel", Tensor]:
        """The simplest model and parameters that give the same variances."""
        return self, h


class Constant(VarianceModel):
    """σ² = h V(S), which leaves the score as it is: the unweighted second step of Lemma 3.7."""

    name = "constant"

    def fit(self, pilot: Pilot) -> Tensor:
        return pilot.level / pilot.average(pilot.design.drift.loss.variance(pilot.mean))

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return h * pilot.design.drift.loss.variance(mean).expand_as(mean)


class OfTheLaw(VarianceModel):
    """A law states each row's variance itself, and its likelihood needs no further weights."""

    name = "law"

    def fit(self, pilot: Pilot) -> Tensor:
        return pilot.theta[..., :0]

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return torch.ones_like(pilot.design.frequency)

    def follows_mean(self, pilot: Pilot, h: Tensor) -> Tensor:
        return torch.zeros_like(pilot.support[..., :1])


class Proportional(VarianceModel):
    """σ² = h S, as for Poisson counts (Remark 3.16)."""

    name = "mean"

    def fit(self, pilot: Pilot) -> Tensor:
        return pilot.level / pilot.average(pilot.height(pilot.mean)[0])

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return h * pilot.height(mean)[0]


@dataclass(frozen=True)
class Quadratic(VarianceModel):
    """σ² = h₀ + h₁S + h₂S² with h ≥ 0, by least squares reweighted by 1/σ⁴.

    S counts from zero, or `from_bottom`: see `Pilot.bottom`. If the noise grows as the mean falls, it then
    counts down from the top, and h₁ and h₂ are stored with a minus sign.
    """

    name = "quadratic"
    from_bottom: bool = False

    def fit(self, pilot: Pilot) -> Tensor:
        if not self.from_bottom:
            return self._rising(pilot)
        falls = pilot.average((pilot.mean - pilot.average(pilot.mean)) * pilot.squares) < 0
        sign = torch.where(falls & ~pilot.bounded, -1.0, 1.0)
        h = self._rising(pilot.mirrored(sign))
        return torch.cat([h[..., :1], sign * h[..., 1:]], -1)

    def direction(self, h: Tensor) -> Tensor:
        return torch.where((h < 0).any(-1, keepdim=True), -1.0, 1.0)

    def _rising(self, pilot: Pilot) -> Tensor:
        """The non-negative coefficients of a quadratic in the mean, by reweighted least squares."""
        height, typical = pilot.height(pilot.mean, torch.ones_like(pilot.level) if self.from_bottom else None)
        relative = height / typical
        # With the squares as a last column, one matrix of products holds both sides of the equations.
        columns = torch.stack(
            torch.broadcast_tensors(relative.new_ones(1), relative, relative.square(), pilot.squares), -2
        )
        variance = pilot.level
        for _ in range(1 + REWEIGHTINGS):
            weight = pilot.design.frequency * (pilot.level / variance).square_()
            products = weighted_gram(Rows((columns.mT,)), weight)
            h = non_negative_solve(products[..., :3, :3], products[..., :3, 3])
            variance = pilot.floored(apply(columns[..., :3, :].mT, h))
        return h / typical ** torch.arange(3, device=h.device)

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        sign = self.direction(h)
        height, _ = pilot.height(mean, sign if self.from_bottom else None)
        constant, linear, square = h.split(1, -1)
        return pilot.floored(height.mul(sign * square).add_(sign * linear).mul_(height).add_(constant))


class LinearOnSupport(VarianceModel):
    """σ² = hᵀ(y, 1) on the selected columns, by least squares (Example 2a, section 3.2)."""

    name = "linear"

    def fit(self, pilot: Pilot) -> Tensor:
        score, _, origin = pilot.regression_of(pilot.squares)
        return shift_intercept(
            score.linearised(origin).regress(pad(pilot.columns, (0, 1), value=True)).theta, -origin
        )

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return pilot.floored(features.times(h[..., :-1]) + h[..., -1:])


class SparseLogLinear(VarianceModel):
    """log σ² = hᵀ(y, 1), on columns that a second Dantzig selector picks (Example 2b)."""

    name = "sparse"

    def fit(self, pilot: Pilot) -> Tensor:
        """Select on the logarithm of the squares, and then refit by the gamma likelihood."""
        squares = pilot.squares / pilot.level
        score, terms, origin = pilot.regression_of((squares + LOG_OFFSET).log())
        start = squares.new_zeros(len(terms)).expand(*squares.shape[:-1], -1)
        fit = score.linearised(start).regress(
            select(score, terms, Options(solver=pilot.solver), start).support
        )
        h = descended(LogVariance(fit, squares), fit.coef, fit.used, tolerance=GAMMA_TOLERANCE).theta
        return shift_intercept(fit.spread(h) + terms.kept * pilot.level.log(), -origin)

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
    def _smoother(pilot: Pilot) -> KernelSmoother:
        return KernelSmoother(
            pilot.design.features, pilot.columns, pilot.squares / pilot.level, pilot.design.frequency
        )


@dataclass(frozen=True, eq=False)
class Parametric(VarianceModel):
    """The user's σ²(y; h), by least squares on the squared residuals (Example 1)."""

    name = "function"
    function: UserDrift
    h_init: list[float]

    def fit(self, pilot: Pilot) -> Tensor:
        design = pilot.design
        start = pilot.mean.new_tensor(self.h_init).expand(*pilot.squares.shape[:-1], -1)
        score = WeightedScore(
            self.function, design.features, pilot.squares, design.frequency, design.precision
        )
        return refit(score, torch.ones_like(start), start).theta

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return pilot.floored(self.function.mean(features, h))
