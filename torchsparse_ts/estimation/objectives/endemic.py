"""The endemic–epidemic model of counts (Held, Höhle and Hofmann, 2005)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.estimation.pooled import SeriesColumns
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import Rows

PRIOR_COUNT = 0.5  # spread over all rows and put down to the background, which keeps its logarithm finite
# A mean stays above this share of the mean count, so that no row gets all the weight.
LEAST_MEAN = 1e-6


def count_loss(response: Tensor, mean: Tensor, size: Tensor | float) -> Tensor:
    """What depends on the mean in minus the negative binomial's log probability."""
    return (size + response) * (mean / size).log1p() - torch.xlogy(response, mean)


@dataclass(frozen=True, eq=False)
class Endemic(Objective):
    """Negative binomial regression with mean aᵀx + exposure × exp(bᵀz), where θ = (a, b) and a ≥ 0.

    Rows are (series, n). x begins with the `links` (count, n), each of which acts on one of its `targets`
    (count,) alone, and goes on with the `lags` (m, series, n). The `covariates` z are (q, series or 1, n),
    and end with ones. The law has the `size`, which at first is 1.
    """

    links: Tensor
    targets: Tensor
    lags: Tensor
    covariates: Tensor
    exposure: Tensor
    response: Tensor
    frequency: Tensor
    size: Tensor | float = 1.0

    @cached_property
    def bounds(self) -> Bounds:  # type: ignore[override]
        upper = self.lags.new_full((len(self.links) + len(self.lags) + len(self.covariates),), torch.inf)
        lower = -upper
        lower[: -len(self.covariates)] = 0.0
        return lower, upper

    def start(self) -> Tensor:
        """Lags and background explain half of the counts each."""
        half = (self.frequency * self.response).sum().clamp_min(1) / 2
        on_lags = (half / len(self.lags) / torch.tensordot(self.lags, self.frequency)).nan_to_num(0.0, 0.0)
        level = (half / (self.frequency * self.exposure).sum()).log()
        others = pad(level[None], (len(self.covariates) - 1, 0))
        return torch.cat([on_lags.new_zeros(len(self.links)), on_lags.clamp_max(1), others])

    def background(self, theta: Tensor) -> Tensor:
        return self.exposure * self._log_background(theta).exp()

    def mean(self, theta: Tensor) -> Tensor:
        """With the series end to end."""
        least = LEAST_MEAN * self.response.mean().clamp_min(LEAST_MEAN)
        on_links, on_lags, _ = theta.split([len(self.links), len(self.lags), len(self.covariates)])
        mean = torch.tensordot(on_lags, self.lags, 1) + self.background(theta)
        mean.index_add_(0, self.targets, on_links.unsqueeze(1) * self.links)
        return mean.clamp_min(least).flatten()

    def slopes(self, theta: Tensor) -> SeriesColumns:
        """∂mean/∂θ."""
        columns = SeriesColumns.of(self.links, self.targets, self.lags, self.covariates)
        columns.values[:, -len(self.covariates) :] *= self.background(theta).unsqueeze(1)
        return columns

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        losses = self.frequency * count_loss(self.response, mean.view_as(self.response), self.size)
        return (losses.sum() - (self._prior * self._log_background(theta)).sum())[None]

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        mean = mean.view_as(self.response)
        weight = self.frequency / (mean + mean.square() / self.size)
        slopes = self.slopes(theta)
        information = slopes.products(weight)
        score = slopes.cross(weight * (self.response - mean))
        q = len(self.covariates)
        information[-q:, -q:] += self._prior_information
        score[-q:] += torch.tensordot(self.covariates, self._prior)
        return information[index][:, index], score[index]

    @cached_property
    def _prior(self) -> Tensor:
        return PRIOR_COUNT * self.frequency.sum_to_size(self.covariates.shape[1:]) / self.frequency.sum()

    @cached_property
    def _prior_information(self) -> Tensor:
        return weighted_gram(Rows((self.covariates.flatten(1).T,)), self._prior.flatten())

    def _log_background(self, theta: Tensor) -> Tensor:
        return torch.tensordot(theta[-len(self.covariates) :], self.covariates, 1)
