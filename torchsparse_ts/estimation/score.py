"""The scores ψₙ and Ψₙ of section 3.1, and their Jacobians, by autograd."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.func import vjp, vmap

from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.means.drift import Drift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.means.vector import repeated, with_outputs
from torchsparse_ts.linalg.checks import common_float, require_broadcast
from torchsparse_ts.linalg.rows import STORED_ELEMENTS, Rows, take

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_autograd(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Leave `inference_mode` for the call: inside it, autograd returns zeros without an error."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.inference_mode(False):
            return function(*args, **kwargs)

    return wrapped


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

    @property
    def is_gradient(self) -> bool:
        """Whether the score is minus the gradient of `loss`."""
        return self.end_features is None and self.instruments is None

    @property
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

    def jacobian_block(self, theta: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        directions = torch.nn.functional.one_hot(rows, theta.shape[-1]).to(theta.dtype)
        return take(self.jacobian_rows(theta, directions), columns.unsqueeze(-2))

    def mean(self, theta: Tensor) -> Tensor:
        return self._completed(self.drift.mean(self.features, theta), theta)

    def loss(self, theta: Tensor) -> Tensor:
        return (self.weight * self.drift.loss(self.response, self.mean(theta))).sum(-1, keepdim=True)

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


def as_data(features: Any, response: Any, outputs: int = 1) -> tuple[Tensor, Tensor]:
    """The response (..., n, k) of a drift with several `outputs` becomes (..., k, n), a batch of targets."""
    features, response = common_float(features=features, response=response)
    if outputs > 1:
        if response.shape[-2:] != (features.shape[-2], outputs):
            raise ValueError(
                f"The drift returns {outputs} values a row, so the response must be "
                f"(..., {features.shape[-2]}, {outputs}); got {tuple(response.shape)}."
            )
        features, response = features.unsqueeze(-3), response.mT
    if (
        features.ndim < 2
        or response.ndim < 1
        or features.shape[-2] != response.shape[-1]
        or not features.numel()
    ):
        raise ValueError(
            "features must be (..., n, d) and response (..., n), neither empty; "
            f"got {tuple(features.shape)} and {tuple(response.shape)}."
        )
    require_broadcast({"features": features.shape[:-2], "response": response.shape[:-1]})
    return features, response


class Score:
    """ψₙ(θ) = (1/n) Σ ∂S(yₜ; θ) (xₜ − S(yₜ; θ)), from autograd.

    Parameters
    ----------
    drift : callable, torch.nn.Module, "linear", "exponential" or "logistic"
        `drift(features[n, d], theta[p]) -> [n]`, with rows independent. A module's θ is its trainable
        parameters, flattened in order. A named drift has no intercept here, and the last two use the
        quasi-likelihood score.
    features : Tensor (..., n, d)
    response : Tensor (..., n)
        Or (..., n, k), for a drift that returns [n, k]. The score is then the mean over all n·k values.
    """

    @with_autograd
    def __init__(self, drift: Any, features: Tensor, response: Tensor) -> None:
        self._drift, self._data = drift, common_float(features=features, response=response)
        as_drift(drift, None, self._data[0])
        if self._data[1].shape[-2:-1] != self._data[0].shape[-2:-1]:
            as_data(features, response)

    @with_autograd
    def __call__(self, theta: Tensor, variance: Tensor | None = None) -> Tensor:
        """ψₙ(θ), (..., p); or Ψₙ(θ, h), which divides each row by its conditional `variance` (..., n)."""
        score, theta = self._at(theta, variance)
        return score(theta, unit_variance=variance is None)

    @with_autograd
    def jacobian(self, theta: Tensor, variance: Tensor | None = None) -> Tensor:
        """Vₙ(θ), (..., p, p): the derivative of the score, with `variance` held fixed."""
        score, theta = self._at(theta, variance)
        identity = torch.eye(theta.shape[-1], dtype=theta.dtype, device=theta.device)
        return score.jacobian_rows(theta, identity, unit_variance=variance is None)

    def _at(self, theta: Tensor, variance: Tensor | None) -> tuple[WeightedScore, Tensor]:
        like = self._data[1]
        theta = torch.as_tensor(theta, dtype=like.dtype, device=like.device)
        drift = with_outputs(as_drift(self._drift, None, self._data[0])[0], Rows((self._data[0],)), theta)
        features, like = as_data(self._data[0], like, drift.outputs)
        rows, precision = Rows((features,)), like.new_ones(1)
        if variance is not None:
            variance = torch.as_tensor(variance, dtype=like.dtype, device=like.device)
            if (variance <= 0).any():
                raise ValueError("variance must be positive.")
            precision = 1 / variance
        if drift.outputs > 1:
            precision = (precision + torch.zeros_like(like.mT)).mT.flatten(-2)
            rows, like = repeated(rows, drift.outputs), like.flatten(-2)
        score = WeightedScore(drift, rows, like, like.new_ones(like.shape[-1]), precision)
        shapes = {"theta": theta.shape[:-1], "features": score.features.batch}
        batch = require_broadcast(
            {**shapes, "response": like.shape[:-1], "variance": score.precision.shape[:-1]}
        )
        return score, theta.expand(*batch, -1).clone()
