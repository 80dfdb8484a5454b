"""The endemic–epidemic model of counts (Held, Höhle and Hofmann, 2005)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.estimation.pooled import PooledRegression
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import Rows, apply

PRIOR_COUNT = 0.5  # spread over all rows and put down to the background, which keeps its logarithm finite
# A mean stays above this share of the mean count, so that no row gets all the weight.
LEAST_MEAN = 1e-6


def count_loss(response: Tensor, mean: Tensor, size: Tensor | float) -> Tensor:
    """What depends on the mean in minus the negative binomial's log probability."""
    return (size + response) * (mean / size).log1p() - torch.xlogy(response, mean)


@dataclass(frozen=True, eq=False)
class Endemic(Objective):
    """Negative binomial regression with mean aᵀx + exposure × exp(bᵀz), where θ = (a, b) and a ≥ 0.

    Rows are (series, n). The `columns` (series, k, n) and their `term` are as in `PooledRegression`. The last
    `q` of them are z, and end with ones. Those of z that are marked in `scales` multiply aᵀx too, and so the
    whole mean. The law has the `size`, which at first is 1.
    """

    columns: Tensor
    term: Tensor
    q: int
    exposure: Tensor
    response: Tensor
    frequency: Tensor
    size: Tensor | float = 1.0
    scales: Tensor | float = 0.0

    @cached_property
    def bounds(self) -> Bounds:  # type: ignore[override]
        upper = self.columns.new_full((int(self.term[0, -1]) + 1,), torch.inf)
        lower = -upper
        lower[: -self.q] = 0.0
        return lower, upper

    def start(self, n_lags: int) -> Tensor:
        """The θ at which the `n_lags` terms before z, and the background, explain half of the counts each."""
        half = (self.frequency * self.response).sum().clamp_min(1) / 2
        lags = slice(-n_lags - self.q, -self.q)
        totals = apply(self.columns[:, lags], self.frequency).sum(0)
        theta = torch.zeros_like(self.bounds[0])
        theta[lags] = (half / n_lags / totals).nan_to_num(0.0, 0.0).clamp_max(1)
        theta[-1] = (half / (self.frequency * self.exposure).sum()).log()
        return theta

    def background(self, theta: Tensor) -> Tensor:
        return self.exposure * (theta[-self.q :] @ self.columns[:, -self.q :]).exp()

    def mean(self, theta: Tensor) -> Tensor:
        """The means, with the series end to end."""
        least = LEAST_MEAN * self.response.mean().clamp_min(LEAST_MEAN)
        epidemic = apply(self.columns[:, : -self.q].mT, theta[self.term[:, : -self.q]])
        return (epidemic * self._ratio(theta) + self.background(theta)).clamp_min(least).flatten()

    def _ratio(self, theta: Tensor) -> Tensor:
        """The factor (series, n) on the whole mean."""
        return ((self.scales * theta[-self.q :]) @ self.columns[:, -self.q :]).exp()

    def linearised(self, theta: Tensor, mean: Tensor) -> PooledRegression:
        """The weighted regression that has the same score at θ, where the means are `mean`."""
        mean = mean.view_as(self.response)
        columns = self.columns.clone()
        columns[:, : -self.q] *= self._ratio(theta).unsqueeze(1)
        background = self.background(theta).unsqueeze(2)
        columns[:, -self.q :] *= (background + self.scales * (mean.unsqueeze(2) - background)).mT
        slopes = Rows((columns.mT,))
        working = self.response - mean + slopes.times(theta[self.term])
        precision = 1 / (mean + mean.square() / self.size)
        return PooledRegression(Linearised(slopes, working, self.frequency, precision), self.term)

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        losses = self.frequency * count_loss(self.response, mean.view_as(self.response), self.size)
        return (losses.sum() - self._prior_information[-1] @ theta[-self.q :])[None]

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Fisher's information and the score of the terms at `index`, both with the prior count."""
        regression = self.linearised(theta, mean)
        information = regression.gram
        score = regression.score(regression.residual(theta))
        information[-self.q :, -self.q :] += self._prior_information
        score[-self.q :] += self._prior_information[-1]
        return information[index][:, index], score[index]

    @cached_property
    def _prior_information(self) -> Tensor:
        """The mean of zzᵀ, times the prior count. Its last row is the same for z, which ends with ones."""
        weight = PRIOR_COUNT * self.frequency / self.frequency.sum()
        return weighted_gram(Rows((self.columns[:, -self.q :].mT,)), weight).sum(0)
