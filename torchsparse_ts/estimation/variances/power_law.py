"""One negative binomial law for many count series, whose size is a power of the mean."""

import torch
from scipy.optimize import minimize
from torch import Tensor

from torchsparse_ts.estimation.objectives.endemic import count_loss
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.rows import Rows

LOG_EXCESS, POWERS = (-12.0, 12.0), (0.5, 2.0)
SERIES_SPREAD = 1.0  # of the log of their excess variances
MAX_ROWS = 100_000  # enough for two parameters


class PowerLaw(VarianceModel):
    """σ² = S + h₀ S^h₁."""

    name = "power"

    def at(self, pilot: Pilot, h: Tensor, features: Rows, mean: Tensor) -> Tensor:
        return self.variance(h, mean)

    @staticmethod
    def variance(h: Tensor, mean: Tensor) -> Tensor:
        return mean + h[..., :1] * mean ** h[..., 1:]

    @staticmethod
    def size(h: Tensor, mean: Tensor) -> Tensor:
        return mean ** (2 - h[..., 1:]) / h[..., :1]

    @classmethod
    def for_each(cls, response: Tensor, mean: Tensor, frequency: Tensor) -> Tensor:
        """h (series, 2), from rows (series, n). A series scales the common law as far as its rows show."""
        h = cls.best(response.flatten(), mean.flatten(), frequency.flatten())
        rows = slice(None, None, 1 + response.numel() // (10 * MAX_ROWS))
        response = response[:, rows]
        mean = mean[:, rows]
        frequency = frequency[:, rows]
        steps = torch.linspace(-3, 3, 13, dtype=h.dtype) * SERIES_SPREAD
        losses = [
            (_whole_loss(response, mean, cls.size(h, mean) / step.exp()) * frequency).sum(1) for step in steps
        ]
        belief = (-torch.stack(losses, 1) - (steps / SERIES_SPREAD).square() / 2).softmax(1)
        return torch.stack([h[0] * (belief @ steps).exp(), h[1].expand(len(mean))], 1)

    @staticmethod
    def best(response: Tensor, mean: Tensor, frequency: Tensor, start: Tensor | None = None) -> Tensor:
        """h (2,) by maximum likelihood, from rows (n,)."""
        rows = frequency.nonzero()[:: 1 + len(frequency) // MAX_ROWS, 0]
        response = response[rows]
        mean = mean[rows]
        logs = mean.log()
        centre = float(logs.mean())  # At the typical mean, the two parameters hardly correlate.

        def loss(point: list[float]) -> tuple[float, list[float]]:
            size = (logs - point[0] + (1 - point[1]) * (logs - centre)).exp()
            slope = size.digamma() - (response + size).digamma() + (mean / size).log1p()
            slope = size * (slope + (response - mean) / (size + mean))
            value = _whole_loss(response, mean, size)
            return float(value.mean()), [-float(slope.mean()), -float((slope * (logs - centre)).mean())]

        first = (
            [0.0, 1.5]
            if start is None
            else [float(start[0].log() + (start[1] - 1) * centre), float(start[1])]
        )
        # Zeros alone are likeliest with any mean and a boundless variance, so they are taken as Poisson.
        bounds = [LOG_EXCESS if response.any() else LOG_EXCESS[:1] * 2, POWERS]
        excess, power = minimize(loss, first, jac=True, bounds=bounds).x
        return torch.stack([mean.new_tensor(excess + (1 - power) * centre).exp(), mean.new_tensor(power)])


def _whole_loss(response: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    gammas = (response + size).lgamma() - size.lgamma()
    return count_loss(response, mean, size) - gammas + response * size.log()
