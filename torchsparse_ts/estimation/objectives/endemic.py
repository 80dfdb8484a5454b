"""The endemic–epidemic model of counts (Held, Höhle and Hofmann, 2005)."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.design import Bounds
from torchsparse_ts.estimation.objectives.objective import Objective
from torchsparse_ts.linalg.matrix import weighted_gram
from torchsparse_ts.linalg.rows import Rows

PRIOR_COUNT = 0.5  # spread over all rows and put down to the background, which keeps its logarithm finite
# A mean stays above this share of the mean count, so that no row gets all the weight.
LEAST_MEAN = 1e-6


def count_loss(response: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    """What depends on the mean in minus the negative binomial's log probability."""
    return (size + response) * (mean / size).log1p() - torch.xlogy(response, mean)


@dataclass(frozen=True, eq=False)
class Endemic(Objective):
    """Negative binomial regression with mean aᵀx + exposure × exp(bᵀz), where θ = (a, b) and a ≥ 0.

    The series lie end to end in n rows. x begins with the `links` (count, times), each of which acts on one
    of its `targets` (count,) alone, and goes on with the `lags` (m, n). The `covariates` z are (q, n), and
    end with ones. The law has the `size` (n,).
    """

    links: Tensor
    targets: Tensor
    lags: Tensor
    covariates: Tensor
    exposure: Tensor
    response: Tensor
    frequency: Tensor
    size: Tensor
    bounds: Bounds

    @classmethod
    def of(
        cls,
        targets: Tensor,
        lags: Tensor,
        covariates: Tensor,
        exposure: Tensor,
        response: Tensor,
        frequency: Tensor,
    ) -> "Endemic":
        """From rows (..., series, times), whose `lags` begin with the links. The law is geometric."""
        upper = lags.new_full((len(lags) + len(covariates),), torch.inf)
        lower = -upper
        lower[: len(lags)] = 0.0
        return cls(
            links=lags[torch.arange(len(targets)), targets],
            targets=targets,
            lags=lags[len(targets) :].flatten(1),
            covariates=covariates.flatten(1),
            exposure=exposure.flatten(),
            response=response.flatten(),
            frequency=frequency.flatten(),
            size=lags.new_ones(1),
            bounds=(lower, upper),
        )

    def start(self) -> Tensor:
        """Lags and background explain half of the counts each."""
        half = (self.frequency @ self.response).clamp_min(1) / 2
        on_lags = (half / len(self.lags) / (self.lags @ self.frequency)).nan_to_num(0.0, 0.0)
        level = (half / (self.frequency @ self.exposure)).log()
        others = pad(level[None], (len(self.covariates) - 1, 0))
        return torch.cat([on_lags.new_zeros(len(self.links)), on_lags.clamp_max(1), others])

    def background(self, theta: Tensor) -> Tensor:
        return self.exposure * self._log_background(theta).exp()

    def mean(self, theta: Tensor) -> Tensor:
        least = LEAST_MEAN * self.response.mean().clamp_min(LEAST_MEAN)
        on_links, on_lags, _ = theta.split([len(self.links), len(self.lags), len(self.covariates)])
        mean = on_lags @ self.lags + self.background(theta)
        self._by_series(mean).index_add_(0, self.targets, on_links.unsqueeze(1) * self.links)
        return mean.clamp_min(least)

    def shared_slopes(self, theta: Tensor) -> Tensor:
        """∂mean/∂θ, (m + q, n), of all terms but the links."""
        return torch.cat([self.lags, self.covariates * self.background(theta)])

    def loss_at(self, theta: Tensor, mean: Tensor) -> Tensor:
        loss = self.frequency @ count_loss(self.response, mean, self.size)
        return (loss - self._prior @ self._log_background(theta))[None]

    def normal_equations(self, theta: Tensor, mean: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.frequency / (mean + mean.square() / self.size)
        # With the residual as a last column, one matrix of products holds the score too.
        shared = torch.cat([self.shared_slopes(theta), (self.response - mean)[None]])
        weighted_links = self.links * self._by_series(weight)[self.targets]
        among_links = weighted_links @ self.links.T * (self.targets == self.targets.unsqueeze(1))
        crossed = shared.new_empty(len(self.links), len(shared))
        for target in self.targets.unique():
            own = self.targets == target
            crossed[own] = weighted_links[own] @ self._by_series(shared)[:, target].T
        products = torch.cat(
            [
                torch.cat([among_links, crossed], 1),
                torch.cat([crossed.T, weighted_gram(Rows((shared.T,)), weight)], 1),
            ]
        )
        information = products[:-1, :-1]
        score = products[:-1, -1]
        q = len(self.covariates)
        information[-q:, -q:] += self._prior_information
        score[-q:] += self.covariates @ self._prior
        return information[index][:, index], score[index]

    def _by_series(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.links.shape[1]))

    @cached_property
    def _prior(self) -> Tensor:
        return PRIOR_COUNT * self.frequency / self.frequency.sum()

    @cached_property
    def _prior_information(self) -> Tensor:
        return self.covariates * self._prior @ self.covariates.T

    def _log_background(self, theta: Tensor) -> Tensor:
        return theta[-len(self.covariates) :] @ self.covariates
