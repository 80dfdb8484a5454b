"""The scores ψₙ and Ψₙ of section 3.1, and their Jacobians, by autograd."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor
from torch.func import vjp, vmap

from torchsparse_ts.estimation.linearised import Linearised, rounding
from torchsparse_ts.estimation.means.drift import TINY, Drift
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows


@dataclass(frozen=True, eq=False)
class WeightedScore:
    """(1/n) Σ fᵢ wᵢ ∂S(yᵢ; θ) (xᵢ − S(yᵢ; θ)) / V(S), the form in which the engine uses a score.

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
    bounds: tuple[Tensor, Tensor] | None = None

    @property
    def is_gradient(self) -> bool:
        """Whether the score is minus the gradient of `loss`."""
        return self.end_features is None and self.instruments is None

    @cached_property
    def weight(self) -> Tensor:
        return self.frequency * self.precision / self.frequency.sum(-1, keepdim=True)

    def __call__(self, theta: Tensor, unit_variance: bool = True) -> Tensor:
        start, pull_back = vjp(partial(self.drift.mean, self.instruments or self.features), theta)[:2]
        start = self.drift.mean(self.features, theta) if self.instruments else start
        weight = self.weight / self.drift.unit_variance(start) if unit_variance else self.weight
        return pull_back(weight * (self.response - self._completed(start, theta)))[0]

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
        return self._completed(self.drift.mean(self.features, theta), theta)

    def loss(self, theta: Tensor) -> Tensor:
        return self.loss_of(self.mean(theta))

    def loss_of(self, mean: Tensor) -> Tensor:
        return (
            (self.weight * self.drift.loss(self.response, mean))
            .sum(-1, keepdim=True)
            .maximum(self.least_loss)
        )

    @cached_property
    def least_loss(self) -> Tensor:
        """What rounding leaves of an exact fit."""
        return rounding(self.response, self.weight).clamp_min(TINY) / 2

    def within_bounds(self, theta: Tensor) -> Tensor:
        return theta if self.bounds is None else theta.clamp(*self.bounds)

    def weighted(self, variance: Tensor, theta: Tensor) -> "WeightedScore":
        """Ψₙ: the score whose rows have weight 1 / `variance` at θ."""
        unit = self.drift.unit_variance(self.mean(theta))
        unit = unit if self.spread is None else unit * self.spread
        return replace(self, precision=self.precision * unit / variance, spread=None)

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
        slopes, instruments = self.drift.slopes(self.features, theta), None
        if self.end_features is not None:
            instruments, at_end = slopes, self.drift.slopes(self.end_features, theta).read()
            slopes = slopes.map(_midpoint, at_end)
        if self.instruments is not None:
            instruments = self.drift.slopes(self.instruments, theta)
        if self.drift.is_linear:
            response = self.response if self.offset is None else self.response - self.offset
            return Linearised(slopes, response, self.frequency, self.precision, instruments)
        mean = self.mean(theta)
        precision = self.precision / self.drift.unit_variance(mean)
        response = self.response - mean + slopes.times(theta)
        return Linearised(slopes, response, self.frequency, precision, instruments, self.drift.outputs)

    def _completed(self, start: Tensor, theta: Tensor) -> Tensor:
        """The response's mean, from the drift at `features`."""
        if self.end_features is not None:
            start = _midpoint(start, self.drift.mean(self.end_features, theta))
        return start if self.offset is None else start + self.offset


def _midpoint(start: Tensor, end: Tensor) -> Tensor:
    return (start + end) / 2
