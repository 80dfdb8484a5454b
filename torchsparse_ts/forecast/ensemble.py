"""The members of the combined forecast, each run forward with no noise from any rows of a history."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.core.run import Run, held
from torchsparse_ts.core.terms import Group
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.members import History, Ridge, Smoother, extremes, windows
from torchsparse_ts.forecast.scales import BoxCox, Range
from torchsparse_ts.forecast.seasons import Seasons

# After the sparse model, each of these comes twice: on the series' own scale, and in logarithms.
DENSE_MEMBERS = ("changes", "smoothing", "near lags", "pooled")
LEAST_ROWS_PER_LAG = 4  # A short series gets fewer lags than the sparse model has.


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The way from series (T, d) to what the dense members see, (T, 2, d), and back.

    They see each series and its logarithm, without their seasons, in standard deviations from their mean.
    """

    logarithm: BoxCox
    seasons: Seasons
    centre: Tensor
    unit: Tensor
    smearing: Tensor  # which takes a forecast of the logarithm from the median to the mean

    @classmethod
    def of(cls, values: Tensor, run: Run, allowed: Tensor, waves: Tensor, period: int) -> "Adjustment":
        """The adjustment that suits the `values` (T, series), with a season of `period` steps.

        `allowed` marks the series that may have logarithms, and `waves` the seasonal covariates.
        """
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

    def history(self, values: Tensor, run: Run, seasons: Tensor) -> History:
        """The `values` as the dense members see them, given the `seasons` of both scales."""
        both = torch.cat([values, self.logarithm.to(values)], 1)
        standardised = (both - seasons - self.centre) / self.unit
        shape = len(values), 2, -1
        if run.closed is not None:
            standardised = standardised.where(run.closed.isnan().tile(2), torch.nan)
        return History(held(standardised).view(shape), ~standardised.isnan().view(shape), run.age)

    def back(self, forecasts: Tensor, seasons: Tensor, highest: Tensor) -> list[Tensor]:
        """One member's `forecasts` (..., 2, d) from each of its scales, in the data's units."""
        plain, logarithms = (forecasts.flatten(-2) * self.unit + self.centre + seasons).chunk(2, -1)
        return [plain, self.logarithm.back(logarithms + self.smearing, highest)]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The `sparse` model, and dense members that were fitted to the rows up to each of the `stops`.

    The dense members forecast a series less the effect that the sparse model gives its covariates, compared
    with `usual` covariates. `low` and `high` (stops, series) are the extremes that each series had reached.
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
        """The `sparse` model with the dense members, fitted to the `run`. See `Adjustment.of`."""
        drift = sparse.fit.design.drift
        bounds = Range.of(run.observed, 0.0 if sparse.has_law else drift.lower, drift.upper, run.is_log)
        filled = run.filled()
        usual = replace(
            run.between(0, 1),
            values=filled.values.mean(0, keepdim=True),
            covariates=filled.covariates.mean(0, keepdim=True),
            exposure=None if run.exposure is None else run.exposure.mean(0, keepdim=True),
        )
        values = run.values - _covariates_effect(sparse, filled, usual)
        adjustment = Adjustment.of(values, run, bounds.may_bend & ~(values < 0).any(0), waves, period)
        history = adjustment.history(values, run, adjustment.seasons.at(run))
        lags = max(1, min(sparse.memory, len(values) // LEAST_ROWS_PER_LAG))
        on_levels: tuple[Smoother | Ridge, ...] = Smoother.of(history, stops), Ridge.of(history, lags, stops)
        if len(run.series) > sparse.n_apart:
            on_levels += (Ridge.of(history, lags, stops, is_pooled=True),)
        changes = Ridge.of(history.changes, lags, stops)
        return cls(
            sparse, bounds, usual, adjustment, stops, *extremes(held(run.values), stops), changes, on_levels
        )

    def ahead(self, run: Run, origins: Tensor, steps: int, fits: Tensor | None = None) -> Tensor:
        """Each member's forecasts (members, steps, origins, series) from the rows `origins` of the `run`.

        `fits` numbers the stop at which the members of each origin were fitted: by default the last.
        """
        fits = torch.full_like(origins[:1], -1) if fits is None else fits
        targets = rows_after(origins, steps).clamp_max(len(run.values) - 1)
        filled = run.filled()
        window = windows(filled.values, run.age, origins, self.sparse.memory)
        low = self.low[fits].minimum(window.amin(0))
        high = self.high[fits].maximum(window.amax(0))

        effect = _covariates_effect(self.sparse, filled, self.usual)
        seasons = self.adjustment.seasons.at(run)
        history = self.adjustment.history(run.values - effect, run, seasons)
        dense = [
            history.values[origins] + self.changes.ahead(history.changes, origins, fits, steps).cumsum(0)
        ]
        dense += [member.ahead(history, origins, fits, steps) for member in self.on_levels]
        forecasts = [self._sparse_ahead(filled, window, targets, low, high)]
        seasons, effect = seasons[targets], effect[targets]
        for both in dense:
            forecasts += [each + effect for each in self.adjustment.back(both, seasons, high)]
        return torch.stack(forecasts)

    def _sparse_ahead(self, run: Run, window: Tensor, targets: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The sparse model's means at the `targets`. Its lags stay from `low` to `high`, and so bounded."""
        means = []
        for now in targets:
            means.append(self.sparse.step(window.transpose(0, 1), run, now, None)[0].nan_to_num(0.0))
            latest = means[-1].maximum(low).minimum(high)
            if run.closed is not None:  # A closed cell holds the one before.
                latest = latest.where(run.closed[now].isnan(), window[-1])
            window = torch.cat([window[1:], latest.unsqueeze(0)])
        return torch.stack(means)


def rows_after(origins: Tensor, steps: int) -> Tensor:
    """The rows (steps, origins) that follow each of the `origins`."""
    return origins + torch.arange(1, steps + 1, device=origins.device).unsqueeze(1)


def _covariates_effect(sparse: LagProcess, run: Run, usual: Run) -> Tensor:
    """What the user's covariates and exposure add to the sparse model's mean at usual lags, (T, series)."""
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
