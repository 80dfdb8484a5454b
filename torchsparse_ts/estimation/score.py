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
        return replace(self, precision=self.precision * unit / variance)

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
        return Linearised(
            slopes, self.response - mean + slopes.times(theta), self.frequency, precision, instruments
        )

    def _completed(self, start: Tensor, theta: Tensor) -> Tensor:
        """The response's mean, from the drift at `features`."""
        if self.end_features is not None:
            start = _midpoint(start, self.drift.mean(self.end_features, theta))
        return start if self.offset is None else start + self.offset


def _midpoint(start: Tensor, end: Tensor) -> Tensor:
    return (start + end) / 2


def as_data(features: Any, response: Any) -> tuple[Tensor, Tensor]:
    features, response = common_float(features=features, response=response)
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
    """

    @with_autograd
    def __init__(self, drift: Any, features: Tensor, response: Tensor) -> None:
        features, response = as_data(features, response)
        ones = response.new_ones(response.shape[-1])
        self._score = WeightedScore(
            as_drift(drift, None, features)[0], Rows((features,)), response, ones, ones
        )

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
        score, like = self._score, self._score.response
        theta = torch.as_tensor(theta, dtype=like.dtype, device=like.device)
        if variance is not None:
            variance = torch.as_tensor(variance, dtype=like.dtype, device=like.device)
            if (variance <= 0).any():
                raise ValueError("variance must be positive.")
            score = replace(score, precision=1 / variance)
        shapes = {"theta": theta.shape[:-1], "features": score.features.batch}
        batch = require_broadcast(
            {**shapes, "response": like.shape[:-1], "variance": score.precision.shape[:-1]}
        )
        return score, theta.expand(*batch, -1).clone()
