"""What kind of response this is: its range, and its law given a conditional mean and variance."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from scipy import stats
from torch import Tensor

from torchsparse_ts.core.drift import Drift
from torchsparse_ts.linalg.draws import MAX_COUNT, negative_binomial, negative_binomial_quantile

POISSON_SIZE = 1e9  # a negative binomial law of this size is Poisson for every purpose
# Numbers this close to whole ones are whole, so that a rounding error cannot change the family.
WHOLE = 1e-3
# From row to row, counts change by a mean square of at least their mean. Whole numbers that change by under
# this share of it, such as prices in cents, are measurements.
LEAST_DISPERSION = 0.25
# A count's least mean is judged as if this many more rows had none, so that a few rows cannot set it.
EMPTY_ROWS = 10


class Family:
    """Arguments are (..., n), with the leading dimensions of the fitted batch."""

    name: ClassVar[str]
    discrete: ClassVar[bool] = False
    lower: Any = 0.0
    upper: float = math.inf
    # Whether a variance may be modelled from the `lower` end up. If not, it is modelled as a measurement's,
    # so that the fit is the same in a unit in which the values are not whole.
    has_origin: bool = True

    @property
    def is_whole(self) -> Tensor | bool:
        """Whether each response takes only whole numbers."""
        return self.discrete

    def variance(self, mean: Tensor, fitted: Tensor) -> Tensor:
        """The variance of the law that comes nearest to the `fitted` one."""
        raise NotImplementedError

    def sample(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def log_density(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        raise NotImplementedError

    def cdf(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        raise NotImplementedError

    def quantile(self, share: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        raise NotImplementedError

    def within_range(self, values: Tensor) -> Tensor:
        if isinstance(self.lower, Tensor):
            return values.maximum(self.lower)
        return values.clamp(self.lower, self.upper)

    def least_mean(self, response: Tensor, mean: Tensor, frequency: Tensor) -> Tensor | float:
        """Where predicted means stop, (..., 1), given the fitted ones."""
        return -math.inf

    def nearest(self, values: Tensor) -> Tensor:
        """The nearest values that the response can take."""
        # Adding zero turns −0 into 0.
        return self.within_range(values.round() + 0.0 if self.discrete else values)

    def uniform(self, value: Tensor, mean: Tensor, variance: Tensor, jitter: Tensor) -> Tensor:
        """The probability integral transform. A uniform `jitter` spreads each whole number over its mass."""
        below = self.cdf(value, mean, variance)
        return below - jitter * self.log_density(value, mean, variance).exp() if self.discrete else below


@dataclass(frozen=True)
class Gaussian(Family):
    """Any measurement. Its law is normal, and draws stop at the ends of its range."""

    name = "continuous"
    lower: float = -math.inf
    upper: float = math.inf

    def variance(self, mean: Tensor, fitted: Tensor) -> Tensor:
        return fitted

    def sample(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        return self.nearest(mean + variance.sqrt() * torch.empty_like(mean).normal_(generator=generator))

    def log_density(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return -((value - mean).square() / variance + (2 * math.pi * variance).log()) / 2

    def cdf(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.special.ndtr((value - mean) / variance.sqrt())

    def quantile(self, share: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.nearest(mean + variance.sqrt() * torch.special.ndtri(share))


@dataclass(frozen=True)
class Counts(Family):
    """Negative binomial, or Poisson where the fitted variance is no more than the mean."""

    name = "counts"
    discrete = True
    has_origin: bool = True

    def variance(self, mean: Tensor, fitted: Tensor) -> Tensor:
        return mean + mean.square() / self._size(mean, fitted)

    def sample(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        counts = negative_binomial(mean.nan_to_num(MAX_COUNT), self._size(mean, variance), generator)
        return counts.masked_fill(counts >= MAX_COUNT / 2, torch.inf)

    def log_density(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._evaluated(stats.nbinom.logpmf, value, mean, variance)

    def cdf(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._evaluated(stats.nbinom.cdf, value, mean, variance)

    def quantile(self, share: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        counts = negative_binomial_quantile(share, mean.nan_to_num(MAX_COUNT), self._size(mean, variance))
        return counts.masked_fill(~(counts < MAX_COUNT / 2), torch.inf)

    def least_mean(self, response: Tensor, mean: Tensor, frequency: Tensor) -> Tensor:
        """The average count in the rows that it raises, and half a count in the whole record."""

        def average_up_to(level: Tensor | float) -> Tensor:
            rows = frequency * (mean <= level)
            return (rows * response).sum(-1, keepdim=True) / (rows.sum(-1, keepdim=True) + EMPTY_ROWS)

        at_zero = average_up_to(0.0)
        return at_zero.minimum(average_up_to(at_zero)) + 0.5 / frequency.sum(-1, keepdim=True)

    def _evaluated(self, function: Any, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        size = self._size(mean, variance)
        arguments = (part.cpu().numpy() for part in (value.round(), size, size / (size + mean)))
        return mean.new_tensor(function(*arguments))

    @staticmethod
    def _size(mean: Tensor, variance: Tensor) -> Tensor:
        size = mean.square() / (variance - mean)
        return torch.where(size > 0, size, POISSON_SIZE).clamp_max(POISSON_SIZE)


class Binary(Family):
    """0 or 1. The mean fixes the law."""

    name = "0 or 1"
    discrete = True
    upper = 1.0

    def variance(self, mean: Tensor, fitted: Tensor) -> Tensor:
        return mean * (1 - mean)

    def sample(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        return torch.bernoulli(mean, generator=generator)

    def log_density(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.where(value > 0.5, mean, 1 - mean).log()

    def cdf(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.where(value > 0.5, 1.0, 1 - mean)

    def quantile(self, share: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return (share > 1 - mean).to(mean.dtype)


@dataclass(frozen=True, eq=False)
class Mixed(Family):
    """A batch in which the responses marked in `counts` (..., 1) are counts, and the others are not."""

    name = "counts and continuous"
    counts: Tensor
    others: Gaussian
    has_origin: bool = True

    @property
    def lower(self) -> Tensor:  # type: ignore[override]
        return torch.where(self.counts, 0.0, self.others.lower).double()

    @property
    def is_whole(self) -> Tensor:
        return self.counts

    def _each(self, method: str, *arguments: Any) -> Tensor:
        counted, measured = (getattr(law, method)(*arguments) for law in (Counts(), self.others))
        return torch.where(self.counts, counted, measured)

    def variance(self, mean: Tensor, fitted: Tensor) -> Tensor:
        return self._each("variance", mean, fitted)

    def sample(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        counts = Counts().sample(mean * self.counts, variance, generator)
        return torch.where(self.counts, counts, self.others.sample(mean, variance, generator))

    def log_density(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._each("log_density", value, mean, variance)

    def cdf(self, value: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._each("cdf", value, mean, variance)

    def quantile(self, share: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._each("quantile", share, mean, variance)

    def least_mean(self, response: Tensor, mean: Tensor, frequency: Tensor) -> Tensor:
        return self._each("least_mean", response, mean, frequency)

    def nearest(self, values: Tensor) -> Tensor:
        return self.within_range((values.round() + 0.0).where(self.counts, values))

    def uniform(self, value: Tensor, mean: Tensor, variance: Tensor, jitter: Tensor) -> Tensor:
        return self._each("uniform", value, mean, variance, jitter)


def family_of(response: Tensor, drift: Drift, positive: bool = False) -> Family:
    """Counts or 0/1 where the response (..., n) is such, else Gaussian-like within the drift's range.

    Only a model that is made for counts, with `positive` terms or such a drift, relies on their origin.
    """
    change = response.diff().square().mean(-1, keepdim=True)
    whole = (response - response.round().clamp_min(0)).abs().amax(
        -1, keepdim=True
    ) <= WHOLE * change.clamp_max(1).sqrt()
    measured = Gaussian(drift.lower, drift.upper)
    if drift.upper == 1:
        return Binary() if whole.all() else measured
    counts = whole & (change >= LEAST_DISPERSION * response.mean(-1, keepdim=True))
    counts = counts.all() if drift.outputs > 1 else counts
    has_origin = positive or drift.lower == 0
    if counts.all():
        return Counts(has_origin)
    return Mixed(counts, measured, has_origin) if counts.any() else measured
