"""Drifts S(y; θ): the user's own, differentiated by autograd, and the ready ones."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor
from torch.func import grad, vmap

from torchsparse_ts.core.loss import BinomialDeviance, Loss, PoissonDeviance, SquaredError
from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import (
    CHUNK_ELEMENTS,
    STORED_ELEMENTS,
    Rows,
    take,
    working_numbers,
)


def over_batch(function: Callable[[Tensor, Tensor], Tensor], features: Tensor, theta: Tensor) -> Tensor:
    """`function(features[n, d], theta[p])` over leading dimensions that broadcast, with no copies."""
    depth = max(features.ndim - 2, theta.ndim - 1)
    if not depth:
        return function(features, theta)
    features = features[(None,) * (depth + 2 - features.ndim)]
    theta = theta[(None,) * (depth + 1 - theta.ndim)]
    if len(features) == len(theta) == 1:
        return over_batch(function, features[0], theta[0]).unsqueeze(0)
    in_dims = tuple(0 if len(part) > 1 else None for part in (features, theta))
    inner = vmap(lambda y, parameters: over_batch(function, y, parameters), in_dims)
    return inner(features.squeeze(0), theta.squeeze(0))


@dataclass(frozen=True)
class Drift:
    """A prediction S(y; θ) of the response from the features y, and the `loss` by which it is judged."""

    loss: Loss = field(default=SquaredError(), kw_only=True)

    is_curved = False  # whether its loss may have several valleys; those of the ready drifts are convex
    has_intercept = True  # as a last term, which the design adds
    companions = 1  # so many problems of a batch are always worked out together
    opaque = True  # a user's function keeps its own tensors
    lower, upper = -math.inf, math.inf  # of the response
    requirement = ""
    outputs = 1  # for so many outputs, which lie end to end, errors are clustered by time

    @property
    def is_linear(self) -> bool:
        """Whether its fit is linear least squares, which needs no iteration."""
        return False

    @property
    def is_linear_in_theta(self) -> bool:
        return False

    @property
    def saturates(self) -> bool:
        """Whether it can fit exactly only by sending θ to infinity."""
        return isinstance(self.loss, PoissonDeviance | BinomialDeviance)

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        raise NotImplementedError

    def for_trials(self) -> "Drift":
        """The drift for a θ that is only being tried. It may give up, with NaN, where it would be slow."""
        return self

    def prediction(self, features: Rows, theta: Tensor) -> Tensor:
        """What the loss is given, and what `slopes` differentiates: the mean, or a law's parameters."""
        return self.mean(features, theta)

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        """∂S/∂θ, (..., n, p)."""
        raise NotImplementedError

    def slopes_of(self, features: Rows, theta: Tensor, index: Tensor) -> Rows:
        """The columns `index` (..., k) of the slopes."""
        return self.slopes(features, theta).columns(index).stored_if_small()

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        """Which of the d features the mean depends on at θ."""
        return theta[..., : features.n_columns] != 0


@dataclass(frozen=True)
class UserDrift(Drift):
    """The user's `function(features[n, d], theta[p]) -> [n]`. It `is_curved` unless it is linear in θ.

    It jumps with the parameters at the positions `thresholds`, as `torch.where(y > c, ...)` does with c.
    """

    has_intercept = False
    function: Callable[[Tensor, Tensor], Tensor]
    _: KW_ONLY
    is_curved: bool = True
    companions: int = 1
    thresholds: tuple[int, ...] = ()

    @property
    def is_linear_in_theta(self) -> bool:
        return not self.is_curved

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return features.rowwise(lambda _, chunk: over_batch(self.function, chunk, theta))

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        slopes = features.map(self._row_gradients, theta.unsqueeze(-2))
        if features.n_rows * theta.numel() > CHUNK_ELEMENTS:
            return slopes.stored_if_small()
        return Rows((slopes.read().mT.contiguous().mT,))  # in one call to autograd

    def slopes_of(self, features: Rows, theta: Tensor, index: Tensor) -> Rows:
        """The columns `index` (..., k) of the slopes, without storing the others."""
        n = features.n_rows
        if n * theta.numel() > STORED_ELEMENTS:
            return super().slopes_of(features, theta, index)
        # A few rows at a time, so that what autograd builds on the way stays in a CPU's cache.
        step = max(1, working_numbers(theta.device) // theta.numel())
        batch = broadcast(features.batch, theta.shape[:-1], index.shape[:-1])
        slopes = empty((*batch, n, index.shape[-1]), theta)
        for start in range(0, n, step):
            rows = self._row_gradients(features.read(slice(start, start + step)), theta.unsqueeze(-2))
            slopes[..., start : start + step, :] = take(rows, index.unsqueeze(-2))
        return Rows((slopes,))

    def columns_used(self, features: Rows, theta: Tensor) -> Tensor:
        sensitivity = grad(lambda y, parameters: self.function(y, parameters).sum())
        return features.total(lambda _, chunk: over_batch(sensitivity, chunk, theta).abs().sum(-2)) != 0

    def _row_gradients(self, chunk: Tensor, theta: Tensor) -> Tensor:
        one_row = grad(lambda row, parameters: self.function(row.unsqueeze(0), parameters)[0], argnums=1)
        return over_batch(vmap(one_row, (0, None)), chunk, theta.squeeze(-2))


class Linear(Drift):
    """S = θᵀy."""

    @property
    def is_linear(self) -> bool:
        return isinstance(self.loss, SquaredError)

    @property
    def is_linear_in_theta(self) -> bool:
        return True

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return features.times(theta)

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        return features


class _CanonicalLink(Drift):
    """S = g(θᵀy), where g′ is the variance function of the `canonical` loss.

    Under that loss the score is Σ y (x − S), which survives where g saturates.
    """

    canonical: Loss

    def slopes(self, features: Rows, theta: Tensor) -> Rows:
        return features.map(torch.mul, self.canonical.variance(self.mean(features, theta)).unsqueeze(-1))


class Exponential(_CanonicalLink):
    """S = exp(θᵀy)."""

    canonical = PoissonDeviance()
    lower = 0.0
    requirement = "An exponential mean needs a response that is never negative."

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return features.times(theta).exp()


class Logistic(_CanonicalLink):
    """S = 1 / (1 + exp(−θᵀy))."""

    canonical = BinomialDeviance()
    lower = 0.0
    upper = 1.0
    requirement = "A logistic mean needs a response between 0 and 1."

    def mean(self, features: Rows, theta: Tensor) -> Tensor:
        return features.times(theta).sigmoid()


READY_DRIFTS: dict[str | None, Drift] = {
    None: Linear(),
    "linear": Linear(),
    "exponential": Exponential(loss=Exponential.canonical),
    "logistic": Logistic(loss=Logistic.canonical),
}
