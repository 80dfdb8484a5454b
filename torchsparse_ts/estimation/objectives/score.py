"""The scores ψₙ and Ψₙ of section 3.1, and their Jacobians, by autograd."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.func import vjp, vmap
from torch.nn.functional import pad

from torchsparse_ts.core.design import Bounds, Design, column_means, with_intercept
from torchsparse_ts.core.drift import Drift
from torchsparse_ts.core.loss import TINY, Working
from torchsparse_ts.estimation.linearised import Linearised, WeightedRows, rounding
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows

PERFECT = 1e-6  # a total loss
# In standard errors. Fisher scoring converges linearly, so each further digit costs as much as the first.
SCORING_TOLERANCE = 3e-3
SATURATED = 1e-6  # a row's variance, as a share of the mean one


@dataclass(frozen=True, eq=False)
class WeightedScore(Objective, WeightedRows):
    """The score of a drift under its loss, in the form in which the engine uses it.

    For a quasi-likelihood it is (1/n) Σ fᵢ wᵢ ∂S(yᵢ; θ) (xᵢ − S(yᵢ; θ)) / V(S).
    `frequency` f (..., n) is how many observations a row stands for, 0 if it is left out, and n is its
    sum. `precision` w (..., n or 1) weights an observation without adding to n. With `end_features`,
    the S in the residual is its average over both ends of the step: the trapezoid rule. With `instruments`,
    ∂S is taken at those features. An `offset` (..., n) is a known part of the mean.
    """

    drift: Drift
    features: Rows
    response: Tensor
    frequency: Tensor
    precision: Tensor
    end_features: Rows | None = None
    instruments: Rows | None = None
    offset: Tensor | None = None
    spread: Tensor | None = None  # by which `balanced` divided the precision
    bounds: Bounds | None = None
    resolution: Tensor | None = None  # see `Design`
    clusters: Tensor | None = None  # see `Design`

    @property
    def is_gradient(self) -> bool:
        """Whether the score is minus the gradient of `loss`."""
        return self.end_features is None and self.instruments is None

    def __call__(self, theta: Tensor, unit_variance: bool = True) -> Tensor:
        start, pull_back = vjp(partial(self.drift.mean, self.instruments or self.features), theta)[:2]
        start = self.drift.mean(self.features, theta) if self.instruments else start
        working = self._working(self._completed(start, theta))
        weight = self.weight / self.drift.loss.variance(start) if unit_variance else self.weight
        return pull_back(weight * working.residual)[0]

    def jacobian_rows(self, theta: Tensor, directions: Tensor, unit_variance: bool = True) -> Tensor:
        """dᵀVₙ(θ) for each d in `directions` (..., m, p)."""
        pull_back = vjp(lambda point: self(point, unit_variance), theta)[1]
        # Some drifts hold an n × d array for each direction.
        chunk = max(
            1, STORED_ELEMENTS // (theta[..., 0].numel() * self.features.n_rows * self.features.n_columns)
        )
        directions = directions.expand(*theta.shape[:-1], -1, -1)
        return vmap(pull_back, in_dims=-2, out_dims=-2, chunk_size=chunk)(directions)[0]

    def mean(self, theta: Tensor) -> Tensor:
        return self._completed(self.drift.prediction(self.features, theta), theta)

    def trial_mean(self, theta: Tensor) -> Tensor:
        return self._completed(self.drift.for_trials().prediction(self.features, theta), theta)

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        losses = self.drift.loss.value(self.response, mean)
        if self.resolution is not None:
            losses = losses + self.resolution / 2
        return (self.weight * losses).sum(-1, keepdim=True).maximum(self.least_loss)

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Those of Fisher scoring, which for least squares is the Gauss–Newton method."""
        working = self.drift.loss.for_descent(self.response, mean, self.frequency)
        slopes = working.columns(self.drift.slopes_of(self.features, theta, index))
        weight = _for_each_output(self.weight, working) * working.weight
        gram = weighted_gram(slopes, weight)
        gradient = slopes.cross(weight * working.residual)
        return gram.nan_to_num(0.0, 0.0, 0.0), gradient.nan_to_num(0.0, 0.0, 0.0)

    def dispersion(self, loss: Tensor) -> Tensor:
        return 2 * loss / self.n

    def deviance(self, loss: Tensor) -> Tensor:
        """With the noise's variance profiled out."""
        return self.n * loss.log()

    def has_settled(self, loss: Tensor, at_root: Tensor, in_valley: Tensor) -> Tensor:
        """Whether to trust θ. That of a drift which saturates must leave some row in doubt."""
        if not self.drift.saturates:
            return at_root | in_valley
        # A valley leads to an infinite coefficient. If no row is left in doubt, as where a plane separates
        # the classes, all of them are infinite and none means anything.
        return at_root & (self.n * loss >= PERFECT) | in_valley & (self.n * loss >= math.log(2))

    @cached_property
    def least_loss(self) -> Tensor:
        """What rounding leaves of an exact fit."""
        return rounding(self.response, self.weight).clamp_min(TINY) / 2

    def weighted(self, variance: Tensor, theta: Tensor) -> "WeightedScore":
        """Ψₙ: the score whose rows have weight 1 / `variance` at θ."""
        unit = 1.0 if self.drift.is_linear else self.drift.loss.variance(self.mean(theta))
        unit = unit if self.spread is None else unit * self.spread
        precision = unit / variance
        if self.drift.saturates:
            # A saturated row's variance is only a floor, which would take away all of its weight.
            precision = precision.where(~self.is_saturated(theta), precision.mean(-1, keepdim=True))
        return replace(self, precision=self.precision * precision, spread=None)

    def calibrated(self, theta: Tensor) -> "WeightedScore":
        """The score with its dispersion measured at θ, if the loss itself does not show that."""
        return self

    def smoothings(self, theta: Tensor) -> "list[WeightedScore]":
        """The scores under `Loss.smoothings`, for a θ near the minimum."""
        return []

    def is_saturated(self, theta: Tensor) -> Tensor:
        """Whether each row's mean lies at the end of its range, for all purposes."""
        variance = self.drift.loss.variance(self.mean(theta))
        return variance < SATURATED * variance.mean(-1, keepdim=True)

    def balanced(self) -> "WeightedScore":
        """Until a vector drift's outputs have their variances, their spreads keep units from mattering."""
        outputs = self.response.unflatten(-1, (self.drift.outputs, -1))
        spread = outputs.var(-1, keepdim=True).expand_as(outputs).flatten(-2)
        spread = spread.where(spread > 0, spread.amax(-1, keepdim=True))
        return replace(self, precision=self.precision / spread, spread=spread)

    def linearised(self, theta: Tensor) -> Linearised:
        """The linear regression that has the same score at θ, and the same expected Jacobian."""
        return self._linear_form if self.drift.is_linear else self._linearise(theta)

    @cached_property
    def _linear_form(self) -> Linearised:
        return self._linearise(self.response.new_zeros(self.features.n_columns))

    def _linearise(self, theta: Tensor) -> Linearised:
        """The working regression at θ: the working residuals plus the slopes times θ, on the slopes."""
        slopes = self.drift.slopes(self.features, theta)
        instruments = None
        if self.end_features is not None:
            instruments = slopes
            slopes = slopes.map(_midpoint, self.drift.slopes(self.end_features, theta).read())
        if self.instruments is not None:
            instruments = self.drift.slopes(self.instruments, theta)
        if self.drift.is_linear:
            response = self.response if self.offset is None else self.response - self.offset
            return Linearised(
                slopes,
                response,
                self.frequency,
                self.precision,
                instruments,
                resolution=self.resolution,
                clusters=self.clusters,
            )
        working = self._working(self.mean(theta))
        slopes = working.columns(slopes)
        return Linearised(
            slopes,
            response=working.residual + slopes.times(theta),
            frequency=_for_each_output(self.frequency, working),
            # The outputs multiply the regression's n, and must not dilute the score.
            precision=_for_each_output(self.precision, working) * working.weight * working.outputs,
            instruments=instruments,
            outputs=self.drift.outputs * working.outputs,
            resolution=self.resolution,
            dispersion=self._mean_square(working),
            clusters=self.clusters,
        )

    def _mean_square(self, working: Working) -> Tensor | None:
        """What stands for the mean square of the working residuals. By default they show it themselves."""
        return None

    def _working(self, prediction: Tensor) -> Working:
        return self.drift.loss.working(self.response, prediction, self.frequency)

    def _completed(self, start: Tensor, theta: Tensor) -> Tensor:
        """The response's mean, from the drift at `features`."""
        if self.end_features is not None:
            start = _midpoint(start, self.drift.mean(self.end_features, theta))
        return start if self.offset is None else start + self.offset


@dataclass(frozen=True, eq=False)
class LossScore(WeightedScore):
    """The score of a law or of a user's loss. That weights the rows itself, so no variance is fitted.

    The covariance of θ is `scale` (..., 1) / n times the inverse of the loss's expected Hessian.
    """

    scale: Tensor | float = 1.0

    def __call__(self, theta: Tensor, unit_variance: bool = True) -> Tensor:
        model = self.linearised(theta)
        return model.slopes.cross(model.weight * (model.response - model.slopes.times(theta)))

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        losses = self.drift.loss.value(self.response, mean).where(self.frequency > 0, 0.0)
        return (self.weight * losses).sum(-1, keepdim=True)

    def dispersion(self, loss: Tensor) -> Tensor:
        return self.scale / self.n * torch.ones_like(loss)

    def deviance(self, loss: Tensor) -> Tensor:
        return 2 * loss / self.dispersion(loss)

    @cached_property
    def least_loss(self) -> Tensor:
        return SCORING_TOLERANCE**2 * self.scale / self.n

    def weighted(self, variance: Tensor, theta: Tensor) -> "LossScore":
        return self

    def calibrated(self, theta: Tensor) -> "LossScore":
        if self.drift.loss.is_likelihood:
            return self
        return replace(self, scale=self._mean_square(self._working(self.mean(theta))))

    def smoothings(self, theta: Tensor) -> "list[WeightedScore]":
        losses = self.drift.loss.smoothings(self.response, self.mean(theta), self.frequency)
        return [replace(self.calibrated(theta), drift=replace(self.drift, loss=loss)) for loss in losses]

    def _mean_square(self, working: Working) -> Tensor:
        """A law's is fixed. That of another loss is the mean square of its slope, over its mean curvature."""
        if self.drift.loss.is_likelihood:
            return torch.full_like(self.n, working.outputs)
        slopes = working.weight * working.residual
        squares = (self.weight * self.precision * slopes.square()).sum(-1, keepdim=True)
        return squares / (self.weight * working.weight).sum(-1, keepdim=True) + TINY


def scores_of(design: Design) -> tuple[WeightedScore, WeightedScore, Tensor]:
    """The scores of the first and second steps, and the `origin` (..., p) of their columns.

    Columns beside a free intercept are centred, since a large mean would drown their Gram matrix in
    rounding. The scores' intercept is then the user's plus originᵀθ.
    """
    features = design.features
    at_end = design.end_features
    instruments = design.instruments
    origin = torch.zeros_like(design.theta_init)
    if design.has_intercept:
        means = column_means(features, design.frequency)
        means = means * ~design.terms.positive[..., -1].any()
        origin = pad(means, (0, 1))
        features = features.map(with_intercept, means.unsqueeze(-2))
        at_end = at_end and at_end.map(with_intercept, means.unsqueeze(-2))
        instruments = instruments and instruments.map(with_intercept, means.unsqueeze(-2))
    first = (WeightedScore if design.drift.loss.is_quasi_likelihood else LossScore)(
        drift=design.drift,
        features=features.stored_if_small(),
        response=design.response,
        frequency=design.frequency,
        precision=design.precision * design.duration,
        offset=design.offset,
        bounds=design.bounds,
        resolution=design.resolution,
        clusters=design.clusters,
    )
    if design.drift.outputs > 1:
        first = first.balanced()
    second = replace(first, end_features=at_end, instruments=instruments) if at_end or instruments else first
    return first, second, origin


def _for_each_output(values: Tensor, working: Working) -> Tensor:
    return values if values.shape[-1] == 1 or working.outputs == 1 else values.tile(working.outputs)


def _midpoint(start: Tensor, end: Tensor) -> Tensor:
    return (start + end) / 2
