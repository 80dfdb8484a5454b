"""`Score`: ψₙ and Ψₙ for a user's tensors."""

from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.estimation.means.parameters import as_drift
from torchsparse_ts.estimation.means.vector import repeated, with_outputs
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import common_float, require_broadcast
from torchsparse_ts.linalg.rows import Rows


def as_data(features: Any, response: Any, outputs: int = 1) -> tuple[Tensor, Tensor]:
    """The response (..., n, k) of a drift with several `outputs` becomes (..., k, n), a batch of targets."""
    features, response = common_float(features=features, response=response)
    if outputs > 1:
        if response.shape[-2:] != (features.shape[-2], outputs):
            raise ValueError(
                f"The drift returns {outputs} values a row, so the response must be "
                f"(..., {features.shape[-2]}, {outputs}); got {tuple(response.shape)}."
            )
        features = features.unsqueeze(-3)
        response = response.mT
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
        self._drift = drift
        self._data = common_float(features=features, response=response)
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
        """The score with the weights 1 / `variance`, and θ as a tensor like the data."""
        like = self._data[1]
        theta = torch.as_tensor(theta, dtype=like.dtype, device=like.device)
        drift, _, _ = as_drift(self._drift, None, self._data[0])
        if isinstance(drift, UserDrift):
            drift = with_outputs(drift, Rows((self._data[0],)), theta)
        features, like = as_data(self._data[0], like, drift.outputs)
        rows = Rows((features,))
        precision = like.new_ones(1)
        if variance is not None:
            variance = torch.as_tensor(variance, dtype=like.dtype, device=like.device)
            if (variance <= 0).any():
                raise ValueError("variance must be positive.")
            precision = 1 / variance
        if drift.outputs > 1:
            precision = (precision + torch.zeros_like(like.mT)).mT.flatten(-2)
            rows = repeated(rows, drift.outputs)
            like = like.flatten(-2)
        score = WeightedScore(drift, rows, like, like.new_ones(like.shape[-1]), precision)
        shapes = {"theta": theta.shape[:-1], "features": score.features.batch}
        batch = require_broadcast(
            {**shapes, "response": like.shape[:-1], "variance": score.precision.shape[:-1]}
        )
        return score, theta.expand(*batch, -1).clone()
