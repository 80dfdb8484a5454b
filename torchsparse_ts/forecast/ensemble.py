"""The members of the combined forecast, each run forward with no noise from any rows of a history."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.core.run import Run, held
from torchsparse_ts.core.terms import Group
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.members import Past, Ridge, Smoother, extremes, windows
from torchsparse_ts.forecast.scales import BoxCox, Range
from torchsparse_ts.forecast.seasons import Seasons

# After the sparse model, each of these comes twice: on the series' own scale, and in logarithms.
DENSE_MEMBERS = ("changes", "smoothing", "near lags", "pooled")
LEAST_ROWS_PER_LAG = 4  # A short record gets fewer lags than the sparse model has.


@dataclass(frozen=True, eq=False)
class Adjustment:
    """From series (T, d) to what the dense members see, (T, 2, d), and back.

    That is each series and its logarithm, without their seasons, in standard deviations from their mean.
    """

    logarithm: BoxCox
    seasons: Seasons
    centre: Tensor
    unit: Tensor
    smearing: Tensor  # which takes a forecast of the logarithm from the median to the mean

    @classmethod
    def of(cls, values: Tensor, run: Run, allowed: Tensor, waves: Tensor, period: int) -> "Adjustment":
        """`allowed` marks the series that may have logarithms, and `waves` the seasonal covariates."""
        logarithm = BoxCox.of(values, 0.0, allowed)
        both = torch.cat([values, logarithm.to(values)], 1)
        seasons = Seasons.of(both, run, waves, period)
        both = both - seasons.at(run)
        centre = both.nanmean(0).nan_to_num(0.0)
        unit = (both - centre).square().nanmean(0).sqrt()
        # Noise that leaves no trace makes consecutive changes cancel, by as much as its variance.
        changes = both.chunk(2, 1)[1].diff(dim=0)
        noise = -(changes[1:] * changes[:-1]).nanmean(0).nan_to_num(0.0).clamp_max(0)
        return cls(logarithm, seasons, centre, unit.where(unit > 0, 1.0), noise / 2 * logarithm.bent)

    def past(self, values: Tensor, run: Run) -> Past:
        both = torch.cat([values, self.logarithm.to(values)], 1)
        standardised = (both - self.seasons.at(run) - self.centre) / self.unit
        shape = len(values), 2, -1
        if run.closed is not None:
            standardised = standardised.where(run.closed.isnan().tile(2), torch.nan)
        return Past(held(standardised).view(shape), ~standardised.isnan().view(shape), run.age)

    def back(self, forecasts: Tensor, seasons: Tensor, record: Tensor) -> list[Tensor]:
        """One member's `forecasts` (..., 2, d) on each scale, in the data's units."""
        plain, logarithms = (forecasts.flatten(-2) * self.unit + self.centre + seasons).chunk(2, -1)
        return [plain, self.logarithm.back(logarithms + self.smearing, record)]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The `sparse` model, and dense members that were fitted at each of the `stops`.

    These forecast a series less the effect that the sparse model gives its covariates, beside `usual` ones.
    `low` and `high` (stops, series) are the extremes that each series had reached.
    """

    sparse: LagProcess
    range: Range
    usual: Run
    adjustment: Adjustment
    stops: Tensor
    low: Tensor
    high: Tensor
    changes: Ridge
    on_levels: tuple[Smoother | Ridge, ...]

    @classmethod
    def of(cls, sparse: LagProcess, run: Run, stops: Tensor, waves: Tensor, period: int) -> "Ensemble":
        drift = sparse.fit.design.drift
        bounds = Range.of(run.observed, 0.0 if sparse.has_law else drift.lower, drift.upper)
        filled = run.filled()
        usual = replace(
            run.between(0, 1),
            values=filled.values.mean(0, keepdim=True),
            covariates=filled.covariates.mean(0, keepdim=True),
            exposure=None if run.exposure is None else run.exposure.mean(0, keepdim=True),
        )
        values = run.values - _covariates_effect(sparse, filled, usual)
        adjustment = Adjustment.of(values, run, bounds.may_bend & ~(values < 0).any(0), waves, period)
        past = adjustment.past(values, run)
        lags = max(1, min(sparse.memory, len(values) // LEAST_ROWS_PER_LAG))
        pooled = [Ridge.of(past, lags, stops, is_pooled=True)] if len(run.series) > 1 else []
        on_levels: tuple[Smoother | Ridge, ...] = (
            Smoother.of(past, stops),
            Ridge.of(past, lags, stops),
            *pooled,
        )
        changes = Ridge.of(past.changes, lags, stops)
        return cls(
            sparse, bounds, usual, adjustment, stops, *extremes(held(run.values), stops), changes, on_levels
        )

    def ahead(self, run: Run, origins: Tensor, steps: int, fits: Tensor | None = None) -> Tensor:
        """(members, steps, origins, series). By default the members have seen all of the fitted rows."""
        fits = torch.full_like(origins[:1], -1) if fits is None else fits
        targets = rows_after(origins, steps).clamp_max(len(run.values) - 1)
        filled = run.filled()
        window = windows(filled.values, run.age, origins, self.sparse.memory)
        low = self.low[fits].minimum(window.amin(0))
        high = self.high[fits].maximum(window.amax(0))

        effect = _covariates_effect(self.sparse, filled, self.usual)
        past = self.adjustment.past(run.values - effect, run)
        dense = [past.values[origins] + self.changes.ahead(past.changes, origins, fits, steps).cumsum(0)]
        dense += [member.ahead(past, origins, fits, steps) for member in self.on_levels]
        seasons = self.adjustment.seasons.at(run)[targets]
        forecasts = [self._sparse_ahead(filled, window, targets, low, high)]
        forecasts += [
            each + effect[targets] for both in dense for each in self.adjustment.back(both, seasons, high)
        ]
        return torch.stack(forecasts)

    def _sparse_ahead(self, run: Run, window: Tensor, targets: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The lags stay within the range that was seen, so that no feedback can run away."""
        means = []
        for now in targets:
            means.append(self.sparse.step(window.transpose(0, 1), run, now, None)[0].nan_to_num(0.0))
            latest = means[-1].maximum(low).minimum(high)
            if run.closed is not None:  # A closed cell holds the one before.
                latest = latest.where(run.closed[now].isnan(), window[-1])
            window = torch.cat([window[1:], latest.unsqueeze(0)])
        return torch.stack(means)


def rows_after(origins: Tensor, steps: int) -> Tensor:
    """(steps, origins)."""
    return origins + torch.arange(1, steps + 1, device=origins.device).unsqueeze(1)


def _covariates_effect(sparse: LagProcess, run: Run, usual: Run) -> Tensor:
    """(T, series): what the user's covariates and exposure add to the sparse model's mean, at usual lags."""
    if not sparse.uses_covariates and run.exposure is None:
        return torch.zeros_like(run.values)
    is_given = np.isin(run.covariate_terms.group, (Group.EXOG, Group.EXOG_LAG))
    covariates = usual.covariates.where(torch.as_tensor(is_given, device=run.age.device), run.covariates)
    exposure = None if usual.exposure is None else usual.exposure.expand_as(run.values)
    lags = usual.values.repeat(len(run.values), sparse.memory)
    actual, plain = (
        torch.atleast_2d(sparse.expected(lags, each, slice(None))[0])
        for each in (run, replace(run, covariates=covariates, exposure=exposure))
    )
    return (actual - plain).T
