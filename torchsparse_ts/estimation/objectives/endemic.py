"""The endemic–epidemic model of counts (Held, Höhle and Hofmann, 2005)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.estimation.objectives.objective import Objective

PRIOR_COUNT = 0.5  # spread over all rows and put down to the background, which keeps its logarithm finite
# A mean stays above this share of the mean count, so that no row gets all the weight.
LEAST_MEAN = 1e-6


def count_loss(response: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    """What depends on the mean in minus the negative binomial's log probability."""
    return (size + response) * (mean / size).log1p() - torch.xlogy(response, mean)


@dataclass(frozen=True, eq=False)
class Endemic(Objective):
    """Negative binomial regression with mean aᵀx + exposure × exp(bᵀz), where θ = (a, b) and a ≥ 0.

    The `lags` x are (m, n). The `covariates` z are (q, n), and end with ones. The law has the `size` (n,).
    """

    lags: Tensor
    covariates: Tensor
    exposure: Tensor
    response: Tensor
    frequency: Tensor
    size: Tensor
    bounds: Bounds

    @classmethod
    def of(
        cls, lags: Tensor, covariates: Tensor, exposure: Tensor, response: Tensor, frequency: Tensor
    ) -> "Endemic":
        """With a geometric law, until a size has been estimated."""
        upper = lags.new_full((len(lags) + len(covariates),), torch.inf)
        lower = -upper
        lower[: len(lags)] = 0.0
        return cls(lags, covariates, exposure, response, frequency, lags.new_ones(1), (lower, upper))

    def start(self) -> Tensor:
        """Lags and background explain half of the counts each."""
        half = (self.frequency @ self.response).clamp_min(1) / 2
        on_lags = (half / len(self.lags) / (self.lags @ self.frequency)).nan_to_num(0.0, 0.0)
        level = (half / (self.frequency @ self.exposure)).log()
        return torch.cat([on_lags.clamp_max(1), on_lags.new_zeros(len(self.covariates) - 1), level[None]])

    def background(self, theta: Tensor) -> Tensor:
        return self.exposure * self._log_background(theta).exp()

    def mean(self, theta: Tensor) -> Tensor:
        least = LEAST_MEAN * self.response.mean().clamp_min(LEAST_MEAN)
        return (theta[: len(self.lags)] @ self.lags + self.background(theta)).clamp_min(least)

    def slopes(self, theta: Tensor) -> Tensor:
        """∂mean/∂θ, (p, n)."""
        return torch.cat([self.lags, self.covariates * self.background(theta)])

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        loss = self.frequency @ count_loss(self.response, mean, self.size)
        return (loss - self._prior @ self._log_background(theta))[None]

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        slopes = self.slopes(theta)
        weighted = slopes * (self.frequency / (mean + mean.square() / self.size))
        information = weighted @ slopes.T
        score = weighted @ (self.response - mean)
        m = len(self.lags)
        information[m:, m:] += self._prior_information
        score[m:] += self.covariates @ self._prior
        return information[index][:, index], score[index]

    @cached_property
    def _prior(self) -> Tensor:
        return PRIOR_COUNT * self.frequency / self.frequency.sum()

    @cached_property
    def _prior_information(self) -> Tensor:
        return self.covariates * self._prior @ self.covariates.T

    def _log_background(self, theta: Tensor) -> Tensor:
        return theta[len(self.lags) :] @ self.covariates
