"""Exponential smoothing: a level and a season that adapt, on a fixed slope (additive Holt–Winters)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import columns_at
from torchsparse_ts.blocks.season import Periodic
from torchsparse_ts.core.run import Run, held
from torchsparse_ts.core.within_runs import run_means
from torchsparse_ts.forecast.holt_winters import Filtered, filtered

LEVEL_RATES = torch.tensor([0.03, 0.07, 0.15, 0.25, 0.4, 0.6, 0.8, 1.0], dtype=torch.float64)
SEASON_RATES = torch.tensor([0.0, 0.1, 0.2, 0.4, 0.7], dtype=torch.float64)
FIRST_CYCLES = 8  # from which the season starts
STEEP = 15.0  # standard errors of a random walk's drift
CLEAR = 3.0  # standard errors of an autocorrelation


@dataclass(frozen=True, eq=False)
class FixedCycles:
    """Functions of time, and the series' `coef` (columns, series) on them."""

    parts: list[Periodic]
    coef: Tensor

    @classmethod
    def of(cls, parts: list[Periodic], run: Run) -> "FixedCycles":
        values = run.observed
        if not parts:
            return cls(parts, values[:0])
        columns = _columns(parts, run.position)
        line = torch.stack([torch.ones_like(run.position), run.position / run.position.abs().max()], 1)
        values = values.where(~values.isnan(), values.nanmean(0))
        coef = torch.linalg.lstsq(torch.cat([columns, line], 1), values, driver="gelsd").solution
        return cls(parts, coef[:-2])

    def at(self, position: Tensor) -> Tensor | float:
        return _columns(self.parts, position) @ self.coef if self.parts else 0.0


@dataclass(frozen=True, eq=False)
class Smoother:
    """Additive Holt–Winters smoothing, for each series.

    `level_rate` and `season_rate` (..., series) are its smoothing constants α and γ. The drift `slope` is
    fixed, and forecasts extrapolate the share `lasting` of it. `season` (period, series) holds the initial
    seasonal indices, by position modulo the period. Other cycles are `fixed`: removed first, and added back.
    """

    level_rate: Tensor
    season_rate: Tensor
    slope: Tensor
    lasting: Tensor
    season: Tensor
    fixed: FixedCycles

    @classmethod
    def of(cls, run: Run, period: int, fixed: FixedCycles) -> "Smoother":
        """The rates are averaged over a grid, by likelihood."""
        run = replace(run, values=run.values - fixed.at(run.position))
        season = _first_season(run, period)
        level_rate, season_rate = torch.cartesian_prod(
            LEVEL_RATES, SEASON_RATES[: None if period > 1 else 1]
        ).T
        season_rate = season_rate * (1 - level_rate / 2)
        slope = _slope(run, run.observed - season[_slots(run, period)])
        grid = cls(
            level_rate.unsqueeze(1), season_rate.unsqueeze(1), slope, torch.ones_like(slope), season, fixed
        )
        squares = grid._filtered(run).squares.clamp_min(1e-300)
        n = (~run.observed.isnan()).sum(0)
        belief = (-squares.log() * n / 2).softmax(0)
        # A slope through a level that wanders is half chance, unless it is far too steep for that.
        t = slope.abs() * n / squares.amin(0).sqrt()
        lasting = 1 - level_rate @ belief / 2 * (STEEP / t).nan_to_num(1.0).clamp_max(1) ** 2
        return replace(
            grid, level_rate=level_rate @ belief, season_rate=season_rate @ belief, lasting=lasting
        )

    @property
    def n_parameters(self) -> int:
        """The first season, the slope and the level's rate. Each flatters the errors on the fitted rows."""
        return len(self.season) + 2

    def states(self, run: Run) -> "States":
        _, levels, seasons = self._filtered(replace(run, values=run.values - self.fixed.at(run.position)))
        return States(self, run, levels, seasons)

    def _filtered(self, run: Run) -> Filtered:
        rates = torch.stack([self.level_rate, self.season_rate])
        rates = rates.view(2, -1, rates.shape[-1]).expand(-1, -1, len(self.slope))
        return filtered(run.observed, run.age, _slots(run, len(self.season)), rates, self.slope, self.season)


@dataclass(frozen=True, eq=False)
class States:
    """The `levels` and `seasons` (T, series) after each row of a `run`."""

    smoother: Smoother
    run: Run
    levels: Tensor
    seasons: Tensor

    def ahead(self, origins: Tensor, position: Tensor) -> Tensor:
        """Forecasts (n, series) from the rows `origins` (n,), for a later `position` (n,) each."""
        smoother = self.smoother
        period = len(self.smoother.season)
        slope = smoother.slope * smoother.lasting
        steps = (position - self.run.position[origins]).round().long()
        back = -steps % period
        was_seen = back <= self.run.age[origins].minimum(origins)
        first = smoother.season[(_slots(self.run, period)[origins] + steps) % period]
        season = self.seasons[(origins - back).clamp_min(0)].where(was_seen.unsqueeze(1), first)
        return self.levels[origins] + slope * steps.unsqueeze(1) + season + smoother.fixed.at(position)


def period_of(run: Run, calendar: dict[float, str], longest: int) -> int:
    """The calendar's shortest cycle, or else the lag up to `longest` at which changes repeat most."""
    changes = held(run.observed).diff(dim=0)
    changes = changes[:, changes.std(0) > 0]
    changes = torch.nn.functional.normalize(changes - changes.mean(0), dim=0)
    lags = range(2, min(longest, len(changes)) + 1)
    correlations = {lag: float((changes[lag:] * changes[:-lag]).sum(0).mean()) for lag in lags}
    clear = [lag for lag in lags if correlations[lag] > CLEAR / len(changes) ** 0.5]
    repeating = max(clear, key=correlations.__getitem__, default=1)
    period = round(min(calendar, default=repeating))
    return period if 2 * period < min(len(run.values), int(run.age.max())) else 1


def _columns(parts: list[Periodic], position: Tensor) -> Tensor:
    return torch.from_numpy(np.column_stack(columns_at(parts, position.numpy())))


def _slots(run: Run, period: int) -> Tensor:
    return run.position.round().long() % period


def _slope(run: Run, values: Tensor) -> Tensor:
    """By least squares, with a level for each run."""
    known = (~values.isnan()).T.double()
    run_index = run.run_index - run.run_index.min()
    time = run.position.expand_as(known)
    time = (time - run_means(time, known, run_index)[:, run_index]).nan_to_num(0.0) * known
    return ((time * values.T.nan_to_num(0.0)).sum(1) / time.square().sum(1)).nan_to_num(0.0)


def _first_season(run: Run, period: int) -> Tensor:
    """Classical seasonal indices, shrunk towards zero as by James and Stein."""
    if period == 1:
        return torch.zeros_like(run.values[:1])
    values = run.observed[: (FIRST_CYCLES + 1) * period]
    half = period // 2
    cycles = held(values).unfold(0, 2 * half + 1, 1)
    ends = (cycles[..., 0] + cycles[..., -1]) / 2 * (period % 2 == 0)
    inner = slice(half, len(values) - half)
    rest = values[inner] - (cycles.sum(-1) - ends) / period
    rest = rest.where((run.age[2 * half : len(values)] >= 2 * half).unsqueeze(1), torch.nan)
    in_slot = torch.nn.functional.one_hot(_slots(run, period)[inner], period).double()
    counts = in_slot.T @ (~rest.isnan()).double()
    season = in_slot.T @ rest.nan_to_num(0.0) / counts.clamp_min(1)
    season = season - season.mean(0)
    noise = (rest - in_slot @ season).square().nansum(0) / (counts.sum(0) - period).clamp_min(1)
    return season * (1 - noise * (period - 1) / (counts * season.square()).sum(0)).nan_to_num(0.0).clamp_min(
        0
    )
