"""The law of a forecast, from its own past errors. No noise passes through a recursion, so none can grow."""

from dataclasses import dataclass

import torch
from scipy import special, stats
from torch import Tensor

from torchsparse_ts.forecast.members import TINY
from torchsparse_ts.forecast.scales import BoxCox, Range
from torchsparse_ts.forecast.track_record import TrackRecord

POWERS = (1.0, 0.5, 0.0)  # of the Box–Cox scales on which errors may be even
# Errors are clipped at this quantile of the first step's, times this factor and the root of the step. The
# median would be near zero for a series that seldom moves, such as a policy rate.
LARGE, OUTLIER = 0.95, 1.25
TAILS = 6.0  # Student's degrees of freedom
# Past errors understate new ones, since the largest are clipped and the scale and the season have seen them.
WIDEN = 1.08
LEAST_VARIATION = 1e-4
# A law is tabulated at normal scores this far apart, and out to here. Beyond lies one path in 15,000.
SPACING, FARTHEST = 0.25, 4.0
SCORES = torch.arange(-FARTHEST, FARTHEST + SPACING / 2, SPACING, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class PowerOfStep:
    """A size that grows with the horizon, as `first` × step ^ `growth`, for each series."""

    first: Tensor
    growth: Tensor

    @classmethod
    def fitted(cls, sizes: Tensor, weight: Tensor) -> "PowerOfStep":
        """The least-squares fit to the logarithms of `sizes` (steps, series), with a growth from 0 to 1.

        The errors of later steps overlap, and so have less of the `weight`.
        """
        steps = step_numbers(len(sizes), sizes)
        weight = weight / steps * (sizes > 0)
        weight = weight / weight.sum(0)
        x, y = steps.log(), sizes.log().where(sizes > 0, 0.0)
        centre = (weight * x).sum(0)
        slope = (weight * (x - centre) * y).sum(0) / ((weight * (x - centre).square()).sum(0) + TINY)
        growth = slope.nan_to_num(0.0).clamp(0, 1)
        return cls(((weight * y).sum(0) - growth * centre).exp().nan_to_num(0.0), growth)

    def at(self, steps: Tensor) -> Tensor:
        return self.first * steps**self.growth


@dataclass(frozen=True, eq=False)
class Band:
    """The distribution of a forecast's errors at each horizon, estimated from its past errors.

    `size` is their mean absolute value on a Box–Cox `scale`. `dispersion` is their variance over the series'
    mean, for intermittent series. The past `errors` (steps, origins, series) give their correlation.
    """

    scale: BoxCox
    size: PowerOfStep
    dispersion: PowerOfStep
    errors: Tensor
    spread: Tensor  # each series' mean distance from its own mean

    @classmethod
    def of(cls, track: TrackRecord, values: Tensor, bounds: Range) -> "Band":
        """The law of the errors in a `track` record, on the scale that makes all series' likeliest."""
        actual, forecasts = track.actual, track.forecasts
        total = track.recency.sum(1)

        def mean(each: Tensor) -> Tensor:
            return ((track.recency * each).nansum(1) / total).nan_to_num(0.0)

        def cost(scale: BoxCox) -> float:
            size = mean((scale.to(actual) - scale.to(forecasts)).abs())
            return float((size.log() + mean(scale.stretch(actual).log())).where(size > 0, 0.0).sum())

        scale = min((BoxCox.of(values, power, bounds.may_bend) for power in POWERS), key=cost)
        errors = (scale.to(actual) - scale.to(forecasts)).nan_to_num(0.0)
        usual = _large_value(errors[0].abs(), track.recency[0])
        limit = OUTLIER * usual * step_numbers(len(errors), errors).unsqueeze(1).sqrt()
        limit = limit.where((usual > 0) & ~bounds.is_intermittent, torch.inf)
        errors = errors.clamp(-limit, limit)
        ratio = mean((actual - forecasts).square()) / mean((actual + forecasts) / 2)
        sizes = mean(errors.abs())

        # A series that has no recent value is known only by its spread.
        is_unseen = total[0] == 0
        scaled = scale.to(values)
        spread = (scaled - scaled.nanmean(0)).abs().nanmean(0)
        sizes = sizes.where(~is_unseen, spread)
        ratio = ratio.where(~is_unseen, (values - values.nanmean(0)).square().nanmean(0) / values.nanmean(0))
        weight = total + is_unseen
        return cls(
            scale, PowerOfStep.fitted(sizes, weight), PowerOfStep.fitted(ratio, weight), errors, spread
        )

    def size_at(self, steps: Tensor) -> Tensor:
        """The errors' mean size so many `steps` ahead, up to the distance between two unrelated values."""
        return self.size.at(steps).minimum(self.size.first.maximum(2**0.5 * self.spread))

    def sample(self, steps: int) -> tuple[Tensor, Tensor]:
        """A sample (origins, steps × series) of past errors, and their root mean square (steps, series).

        The sample's columns have unit length. Beyond the track record's last step, the errors of that step
        serve, from origins as much later.
        """
        last = len(self.errors)
        later = [self.errors[-1].roll(last - step, 0) for step in range(last + 1, steps + 1)]
        errors = torch.stack([*self.errors[:steps], *later], 1)
        spread = errors.norm(dim=0) / errors.count_nonzero(0).clamp_min(1).sqrt()
        spread = spread * (step_numbers(steps, spread) / last).clamp_min(1) ** self.size.growth
        errors = errors.flatten(1)
        # A cell with no past error is independent of the others.
        numbers = torch.arange(errors.shape[1], device=errors.device) % len(errors)
        alone = numbers == torch.arange(len(errors), device=errors.device).unsqueeze(1)
        errors = errors.where(errors.any(0), alone.double())
        return errors / errors.norm(dim=0), spread

    def quantiles(
        self, centre: Tensor, size: Tensor, dispersion: Tensor, highest: Tensor, bounds: Range
    ) -> Tensor:
        """The quantiles at `SCORES`, (scores, ...), of a law with the mean `centre` (..., series).

        The law is Student's on the band's scale, with errors of this `size`. For an intermittent series it is
        zero or else gamma, with this `dispersion`.
        """
        scores = SCORES.view(-1, *[1] * centre.ndim)
        shares = special.ndtr(scores.numpy())
        mean_size = 2 * TAILS / (TAILS - 1) * stats.t.pdf(0, TAILS)
        student = centre.new_tensor(special.stdtrit(TAILS, shares) / mean_size)
        found = bounds.nearest(
            self.scale.back(self.scale.to(centre, highest) + WIDEN * size * student, highest)
        )
        if (which := bounds.is_intermittent).any():
            parts = centre, dispersion, bounds.variation, bounds.upper
            found[..., which] = _intermittent(scores.to(centre), *(part[..., which] for part in parts))
        mean = ((-scores.square() / 2).softmax(0).to(centre) * found).sum(0)
        rescaled = found * (centre / mean).nan_to_num(1.0, 1.0)
        is_skewed = self.scale.bent | which
        return bounds.nearest(rescaled.where(is_skewed, found))


def _intermittent(
    scores: Tensor, mean: Tensor, dispersion: Tensor, variation: Tensor, upper: Tensor
) -> Tensor:
    """The quantiles of a law that is zero or else gamma, whose variance is `dispersion` times its `mean`.

    Its positive values have the squared coefficient of `variation` that was seen, or less if none is zero.
    """
    size = ((dispersion + mean) / (1 + variation)).maximum(mean).where(upper.isinf(), upper / (1 + variation))
    chance = (mean / size).nan_to_num(0.0).clamp(0, 1)
    variation = variation.minimum((dispersion + mean) / size - 1).nan_to_num(0.0).clamp_min(LEAST_VARIATION)
    above = (torch.special.ndtr(-scores) / chance).clamp_max(1 - LEAST_VARIATION)
    # Wilson and Hilferty's cube root makes a gamma law normal.
    variance = variation / 9
    root = 1 - variance - torch.special.ndtri(above) * variance.sqrt()
    # The step up from zero is as wide as the table's spacing, so that interpolation gives it its chance.
    step = ((scores + torch.special.ndtri(chance)) / SPACING + 0.5).clamp(0, 1)
    return size * root.clamp_min(0) ** 3 * step


def values_at(scores: Tensor, quantiles: Tensor) -> Tensor:
    """Normal `scores` (..., paths) as values, by interpolation among the `quantiles` (..., scores)."""
    place = scores.clamp_(-FARTHEST, FARTHEST).add_(FARTHEST).div_(SPACING)
    below = place.long()
    rises = quantiles.diff(append=quantiles[..., -1:])
    return quantiles.gather(-1, below).addcmul_(rises.gather(-1, below), place.frac_())


def step_numbers(count: int, like: Tensor) -> Tensor:
    """A column from 1 to `count`."""
    return torch.arange(1, count + 1).to(like).unsqueeze(1)


def _large_value(values: Tensor, weight: Tensor) -> Tensor:
    """The weighted quantile `LARGE` of each column."""
    ordered, order = values.sort(0)
    below = weight.gather(0, order).cumsum(0) < LARGE * weight.sum(0)
    return ordered.gather(0, below.sum(0, keepdim=True))[0]
