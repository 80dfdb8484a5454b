"""What a series model looks for beside its links: recording errors, and a background."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.background.closed_slots import closed_slots
from torchsparse_ts.background.codes import coded_cells, is_conventional
from torchsparse_ts.background.factors import leading_factors
from torchsparse_ts.background.recording_errors import WrongCells, wild_cells
from torchsparse_ts.background.search import settled
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.cycle import Dates
from torchsparse_ts.blocks.deterministic import Named, resolved_terms
from torchsparse_ts.core.calendar import MONTH
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.clock import Clock, on_wall
from torchsparse_ts.data.periods import DAY, calendar_periods
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.trading import TradingClock
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.fitting.engine import on_best_device
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.results.cleaned import CleanedData, Layout

AnyProcess = TypeVar("AnyProcess", bound=Process)


def is_auto(value: Any, name: str | None = None) -> bool:
    """If the argument's `name` is given, it must be "auto" or None."""
    auto = isinstance(value, str) and value == "auto"
    if name and not auto and value is not None:
        raise ValueError(f"{name} must be 'auto' or None; got {value!r}.")
    return auto


def factor_count(factors: Any) -> int | None:
    """The number of factors that the setting asks for, or None if they are to be found."""
    if is_auto(factors):
        return None
    if factors is not None and (
        isinstance(factors, bool) or not isinstance(factors, int | np.integer) or factors < 0
    ):
        raise ValueError(f"factors must be 'auto', None or a number of factors; got {factors!r}.")
    return int(factors or 0)


@dataclass(frozen=True)
class Search:
    """The trends and seasons that the user `named`; and whether to look for others, factors and errors.

    What is found beside a drift that is fitted `as_written` is only reported.
    """

    named: list[Named]
    in_time: bool
    factors: bool
    outliers: bool
    as_written: bool
    n_factors: int | None = None  # if the user set their number
    apart: bool = False  # whether each series is cleaned as if it were alone

    @classmethod
    def of(cls, deterministic: Any, factors: Any, outliers: Any, is_own_drift: bool) -> "Search":
        is_asked_for = isinstance(deterministic, str) and deterministic == "search"
        in_time = is_asked_for or is_auto(deterministic)
        named = [] if in_time else resolved_terms(deterministic)
        count = factor_count(factors)
        as_written = is_own_drift and not is_asked_for and not count
        return cls(named, in_time, count is None, is_auto(outliers, "outliers"), as_written, count)

    def cleaned(
        self, given: Runs, device: Any, dt: Any = 1.0, covariate_lags: int = 0, closures: bool = True
    ) -> CleanedData:
        """With gaps for its wild cells, and with any `closures` among the times of a cycle.

        `device` is the one that the user named, if any.
        """
        work = partial(self._cleaned, given, dt, covariate_lags, closures)
        return on_best_device(work, device, given.values.size * given.values.shape[1])

    def _cleaned(
        self, given: Runs, dt: Any, covariate_lags: int, closures: bool, device: torch.device
    ) -> CleanedData:
        """Find the closures first, since a closed day would pass for a recording error."""
        layout = Layout(self.named, covariate_lags)
        data = CleanedData.of(given, layout, dt)
        if self.in_time and closures and not self.as_written:
            values = data.run.values.numpy()
            found = closed_slots(data.run.values.to(device), data.run.position.numpy(), calendar_of(data))
            # A gap may recur too, as when a sensor is calibrated each night.
            codes = values[coded_cells(values)] if found else []
            found = [
                each
                for each in found
                if not (is_conventional(each.value) or (each.value and each.value in codes))
            ]
            data = CleanedData.of(given, replace(layout, closures=found), dt) if found else data
        if self.outliers and len((wrong := _wild_cells(data, device, self.apart)).row):
            data = CleanedData.of(given, data.layout, dt, wrong)
        return replace(data, cleans=self.outliers).filled_with(data.run.guesses())

    def fitted(
        self,
        fit: Callable[[Run, Background, AnyProcess | None], AnyProcess],
        data: CleanedData,
        options: Options,
    ) -> tuple[AnyProcess, AnyProcess]:
        """The process with the background that the data show, and the plain one with none.

        `fit` is also given the process before, if there is one.
        """
        run = data.run
        plain = fit(run, Background(), None)
        design = plain.fit.design
        given = Background(
            loadings=leading_factors(run.filled().values, self.n_factors) if self.n_factors else None
        )
        process = fit(run, given, plain) if given else plain
        if options.lam_rule != "auto" or not plain.leaves_noise or not (self.in_time or self.factors):
            return process, plain
        setting = replace(
            setting_of(data, plain.memory, plain.rows),
            in_time=self.in_time,
            run_levels=self.in_time and len(data.given.parts) > 1 and design.drift.is_linear,
            # One θ for all series says itself how they move together.
            factors=self.factors and plain.fit.joint is None,
            by_series=True,
            apart=plain.n_apart > 1,
            dates=_dates(data.given.clock),
            device=plain.fit.work_device,
        )
        _, process = settled(
            process,
            lambda found, earlier: fit(found.added_to(run), found, earlier),
            setting,
            lambda each, links: Probe.of(each.fit, links),
            given,
        )
        return process, plain


def _wild_cells(data: CleanedData, device: torch.device, apart: bool) -> WrongCells:
    run = data.run
    exog = run.covariates[:, torch.from_numpy(run.covariate_terms.group == Group.EXOG)].numpy()
    return wild_cells(run.observed.numpy(), exog, run.age.numpy(), calendar_of(data), device, apart)


def _dates(clock: Clock) -> Dates | None:
    """For a clock of days or less, whose positions can be turned back into dates."""
    if not isinstance(clock.origin, pd.Timestamp) or isinstance(clock, TradingClock) or clock.free:
        return None
    origin = on_wall(clock.origin).timestamp() / DAY
    if clock.step == pd.offsets.BusinessDay():
        return Dates(origin, 5 / 7, weekdays=True)
    if clock.step == pd.offsets.Day():
        return Dates(origin, 1.0, weekdays=False)
    if clock.is_fixed:
        return Dates(origin, pd.Timedelta(days=1) / pd.Timedelta(clock.step), weekdays=False)
    return None


def calendar_of(data: CleanedData) -> dict[float, str]:
    """The periods, in steps, that the dates of the longest run suggest."""
    runs = data.given
    longest = next(number for number, part in enumerate(runs.parts) if part is runs.model)
    periods = calendar_periods(
        runs.model.values.index, data.run.position[data.run.run_index == longest].numpy()
    )
    dates = _dates(runs.clock)
    return periods | ({MONTH * dates.steps: "month"} if dates else {})


def setting_of(data: CleanedData, memory: int, rows: slice) -> Setting:
    """For a search among functions of time alone."""
    return Setting(data.run.position[rows].numpy(), calendar_of(data), data.run, memory)
