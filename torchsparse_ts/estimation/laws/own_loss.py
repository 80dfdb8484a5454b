"""A loss that the user wrote as a torch function of the response and the prediction, and the quantile's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from torchsparse_ts.core.loss import TINY, Loss, Working
from torchsparse_ts.linalg.rows import take

LossFunction = Callable[[Tensor, Tensor], Tensor]
# Where a loss is straight, this share of its secant's curvature keeps a row's working residual finite.
LEAST_CURVATURE = 0.01
LEAST_DISTANCE = 1e-6  # from the response, as a share of the mean distance
# A window's few rows cannot give the curvature in many directions, so all rows share this much of it.
POOLED_CURVATURE = 0.25
WINDOW_SHARES = (1 / 4, 1 / 16, 1 / 64, 1 / 256)  # in which a fit closes in on the kinks


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, whose fit is the conditional quantile at the level `q`.

    Parameters
    ----------
    q : float
        Between 0 and 1; 0.5 is the median.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> model = ts.Autoregression(12, loss=ts.Quantile(0.9)).fit(ts.datasets.load_sunspots())
    >>> round(float((model.residuals() < 0).mean()), 1)
    0.9
    """

    q: float

    def __post_init__(self) -> None:
        if not (isinstance(self.q, Real) and 0 < self.q < 1):
            raise ValueError(f"A quantile's level must lie strictly between 0 and 1; got {self.q!r}.")

    def __call__(self, response: Tensor, prediction: Tensor) -> Tensor:
        residual = response - prediction
        return torch.maximum(self.q * residual, (self.q - 1) * residual)


@dataclass(frozen=True)
class SmoothLoss(Loss):
    """The user's `function`, whose slope and curvature come from autograd."""

    function: LossFunction

    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        return self.function(*torch.broadcast_tensors(response, prediction))

    def working(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        slope, curvature = derivatives(self.function, response, prediction)
        # Weights cannot be negative, so the rows in which a robust loss bends down lower all the others'.
        positive = curvature.clamp_min(0)
        share = (_average(curvature, frequency) / _average(positive, frequency)).nan_to_num(0.0)
        least = LEAST_CURVATURE * _secant(slope, response, prediction)
        return _working(slope, torch.maximum(positive * share, least))


class KinkedLoss(SmoothLoss):
    """A loss of straight pieces, such as the pinball. Its expected curvature is the density at its kinks."""

    def working(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        """Powell's (1991) estimate of that density, from the change of slope across a window."""
        width = _window(response, prediction, frequency)
        below, slope, above = (
            derivatives(self.function, response, prediction + h)[0] for h in (-width, 0, width)
        )
        curvature = (above - below) / (2 * width)
        return _working(slope, curvature.lerp(_average(curvature, frequency), POOLED_CURVATURE))

    def for_descent(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        """Iteratively reweighted least squares, which gets near the minimum from anywhere."""
        slope, _ = derivatives(self.function, response, prediction)
        return _working(slope, _secant(slope, response, prediction))

    def smoothings(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> list[Loss]:
        width = _window(response, prediction, frequency)
        return [SmoothLoss(partial(_averaged, self.function, share * width)) for share in WINDOW_SHARES]


def _window(response: Tensor, prediction: Tensor, frequency: Tensor) -> Tensor:
    """The distance (..., 1) within which n^(2/3) rows lie for a median, and fewer in a thin tail."""
    distance = (response - prediction).abs()
    n = frequency.sum(-1, keepdim=True)
    level = _average((response < prediction).double(), frequency)
    count = (n ** (2 / 3) * (4 * level * (1 - level)).sqrt()).clamp_min(n.sqrt())
    ordered = distance.masked_fill(frequency == 0, torch.inf).sort(-1).values
    return take(ordered, count.long()).maximum(LEAST_DISTANCE * _average(distance, frequency)) + TINY


def _averaged(function: LossFunction, width: Tensor, response: Tensor, prediction: Tensor) -> Tensor:
    """The mean of a kinked loss over predictions within `width` of these, in closed form."""
    ends = prediction - width, prediction + width
    low, high = (function(response, end) for end in ends)
    low_slope, high_slope = (derivatives(function, response, end)[0] for end in ends)
    jump = high_slope - low_slope
    past_kink = ((high - low) / (2 * width) - low_slope) / jump.where(jump != 0, 1.0)
    return (low + high) / 2 - jump * width * past_kink * (1 - past_kink)


def as_loss(function: LossFunction, response: Tensor) -> Loss:
    """The user's `function` as a `Loss`, once it has been tried on the `response`."""
    if not callable(function):
        raise TypeError(f"loss must be a torch function of (response, prediction); got {function!r}.")
    values = response.flatten()
    values = values[values.isfinite()]
    # Predictions all over the responses' range, none of which meets its response.
    prediction = torch.linspace(0, 1, len(values) + 2).to(values)[1:-1] * (values.max() - values.min())
    prediction = prediction + values.min()
    found = function(values, prediction.clone().requires_grad_())
    if not isinstance(found, Tensor) or found.shape != values.shape or not found.requires_grad:
        raise ValueError(
            "loss(response, prediction) must give a value for each row, by torch operations. For a loss of "
            "torch.nn, pass reduction='none'; note that those take the prediction first."
        )
    slope, curvature = derivatives(function, values, prediction)
    if not slope.nan_to_num(0.0).any():
        raise ValueError("The loss has no slope in the prediction, so no fit can lower it. Smooth it.")
    return SmoothLoss(function) if curvature.nan_to_num(0.0).any() else KinkedLoss(function)


def derivatives(function: LossFunction, response: Tensor, prediction: Tensor) -> tuple[Tensor, Tensor]:
    """The first and second derivatives of each row's loss in its prediction."""
    with torch.enable_grad():
        response, prediction = torch.broadcast_tensors(response, prediction)
        prediction = prediction.detach().clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(response, prediction).sum(), prediction, create_graph=True)
        if not slope.requires_grad:
            return slope, torch.zeros_like(slope)
        (curvature,) = torch.autograd.grad(slope.sum(), prediction, materialize_grads=True)
    return slope.detach(), curvature


def _secant(slope: Tensor, response: Tensor, prediction: Tensor) -> Tensor:
    """The curvature of the parabola that has this `slope`, and its minimum at the response."""
    distance = (response - prediction).abs()
    return slope.abs() / (distance + LEAST_DISTANCE * distance.mean(-1, keepdim=True) + TINY)


def _working(slope: Tensor, curvature: Tensor) -> Working:
    return Working(-slope / (curvature + TINY), curvature + TINY)


def _average(values: Tensor, frequency: Tensor) -> Tensor:
    return (frequency * values).sum(-1, keepdim=True) / frequency.sum(-1, keepdim=True)
