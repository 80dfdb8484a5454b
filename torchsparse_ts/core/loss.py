"""Losses: what a fit minimises in each row, as a function of the response and the drift's prediction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.linalg.rows import Rows

TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Working:
    """A loss near a prediction, as weighted least squares: ½ `weight` (`residual` − change of prediction)².

    A row may predict K numbers, such as a location and a scale. Its weight is then a matrix RᵀR, with the
    `root` R (..., n, K, K). The K uncorrelated residuals of the n rows lie end to end, output by output.
    """

    residual: Tensor
    weight: Tensor
    root: Tensor | None = None

    @property
    def outputs(self) -> int:
        return 1 if self.root is None else self.root.shape[-1]

    def columns(self, slopes: Rows) -> Rows:
        """The regression's columns, from the `slopes` of the prediction."""
        if self.root is None:
            return slopes
        by_output = slopes.read().mT.unflatten(-1, (self.outputs, -1))
        root = self.root.movedim(-3, -1).unsqueeze(-4)
        mixed = root[..., 0, :] * by_output[..., :1, :]
        for output in range(1, self.outputs):
            mixed.addcmul_(root[..., output, :], by_output[..., output, None, :])
        return Rows((mixed.flatten(-2).mT,))


class Loss:
    """A loss for each row. Selection, refits, standard errors and tests read a model only through it.

    A subclass writes `value` and `working`. Responses and predictions are (..., n).
    """

    # Whether it needs only the response's mean. The second step then weights rows by a fitted variance.
    is_quasi_likelihood = False
    # Whether it is minus a log density. Its dispersion is then 1, and is not estimated.
    is_likelihood = False
    responses = 1  # of a row, which lie end to end

    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        raise NotImplementedError

    def working(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        """The quadratic that has the loss's slope and its expected curvature. Rows have this `frequency`."""
        raise NotImplementedError

    def for_descent(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        """The quadratic whose minimum is the next step of a fit."""
        return self.working(response, prediction, frequency)

    def smoothings(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> "list[Loss]":
        """For a loss with kinks, at which steps stall: smooth ones, whose minima lead on to its own."""
        return []

    def variance(self, mean: Tensor) -> Tensor:
        """The variance function V(S), to which the response's variance is taken to be proportional."""
        return mean.new_ones(1)


@dataclass(frozen=True)
class QuasiLikelihood(Loss):
    """A loss whose slope in the mean S is −(x − S) / V(S) (Wedderburn, 1974)."""

    is_quasi_likelihood = True

    def working(self, response: Tensor, prediction: Tensor, frequency: Tensor) -> Working:
        return Working(response - prediction, 1 / self.variance(prediction))


class SquaredError(QuasiLikelihood):
    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        return (response - prediction).square() / 2


class PoissonDeviance(QuasiLikelihood):
    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        return prediction - response + torch.xlogy(response, response / prediction.clamp_min(TINY))

    def variance(self, mean: Tensor) -> Tensor:
        return mean.clamp_min(TINY**0.25)


class BinomialDeviance(QuasiLikelihood):
    def value(self, response: Tensor, prediction: Tensor) -> Tensor:
        return -torch.xlogy(response, prediction) - torch.xlogy(1 - response, 1 - prediction)

    def variance(self, mean: Tensor) -> Tensor:
        return (mean * (1 - mean)).clamp_min(torch.finfo(mean.dtype).eps)
