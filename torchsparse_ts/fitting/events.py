"""Fit a Hawkes process: by the exact likelihood, or by the paper's regression on bins."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from torchsparse_ts.background.event_closures import opening_hours, outages_of_marks
from torchsparse_ts.background.event_search import cell_length, event_background
from torchsparse_ts.background.factors import LEAST_SERIES
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.deterministic import Named, named_terms, require_harmonics
from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.cells import has_room_for_levels
from torchsparse_ts.blocks.events.opening_hours import OpeningHours
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.data.events import read_covariates, refuse_heaped, refuse_timetable, wall_times
from torchsparse_ts.data.foreign import as_timed
from torchsparse_ts.data.levels import levels_of
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.events.fit import EventFit, EventModel
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.select.kernels import whole_kernels
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.fitting.search import is_auto
from torchsparse_ts.linalg.devices import choose_device
from torchsparse_ts.results.event_log import EventLog
from torchsparse_ts.results.events import CALENDAR, BinnedResult, HawkesResult, LikelihoodResult

# Times that are numbers may count days, hours, minutes, seconds or milliseconds.
DAYS = 1, 24, 1440, 86_400, 86_400_000
LEVELS_P_VALUE = 1e-4
DELAY_Z = 4.0  # the standard errors by which a kernel must rise; it is the best of many blocks and pairs
HARMONICS = 3  # of a period that comes with no number of them


@dataclass(frozen=True, eq=False)
class EventFitter:
    """The settings of a Hawkes fit, and its steps.

    With `common_input`, many marks may share one kernel. With `signed`, kernels may be negative.
    """

    log: EventLog
    signed: bool
    common_input: bool
    options: Options

    def result(self, deterministic: Any, exog: Any, may_divide: bool) -> HawkesResult:
        """The fit by the likelihood, or by the paper's regression if a setting asks for that.

        If it `may_divide` the blocks, it fits again with finer ones where a kernel peaks after a delay.
        """
        varying = given = self._given_baseline(deterministic, as_timed(exog))
        if self.log.blocks.literal or not self.options.is_automatic or self.options.variance != "mean":
            if len(varying.terms) or self.log.sized or self.signed:
                raise ValueError(
                    "sizes, exog, deterministic terms and signed need the default fit. Leave bin_width, lam, "
                    "threshold and variance as they are."
                )
            return BinnedResult(self.log, varying, self.regression())
        if deterministic is not None:
            varying = self._searched(varying, for_background=is_auto(deterministic))
        result = self._by_likelihood(varying)
        if is_auto(deterministic) and _levels_differ(result):
            levelled = replace(given, background=Background(run_levels=True))
            result = self._by_likelihood(self._searched(levelled, for_background=True))
        if may_divide and len(delays := _blocks_of_delays(result)):
            log = replace(self.log, blocks=self.log.blocks.divided(delays))
            return replace(self, log=log)._by_likelihood(result.varying)
        return result

    def regression(self, engine: Engine = fitted) -> DesignFit:
        options = replace(self.options, revise=whole_kernels if self.options.threshold == "auto" else None)
        return engine(self.log.blocks.design(self.log.events, options), Gaussian(lower=0.0), options)

    def problem(self, varying: BaselineTerms) -> EventModel:
        record, cells, terms = self.log.blocks.rows(
            self.log.events, varying, self.options.keep, self.signed, self.common_input
        )
        device = choose_device(self.options.device, None, 0)
        return EventModel(record, cells, terms, self.signed, self.options.solver, device)

    def _by_likelihood(self, varying: BaselineTerms) -> LikelihoodResult:
        return LikelihoodResult(self.log, varying, EventFit.of(self.problem(varying), self.log.sizes))

    def _given_baseline(self, deterministic: Any, exog: Any) -> BaselineTerms:
        """The baseline with the user's covariates and named terms, before any search."""
        log = self.log
        levels = levels_of(exog, "exog")
        names, times, values = read_covariates(
            exog, levels, log.clock, min(part.start for part in log.events)
        )
        step = cell_length(log.windows, len(log.marks), log.blocks.unit, log.clock.in_days)
        named = [] if is_auto(deterministic) else named_terms(deterministic)
        terms = BaselineTerms(
            origin=min(part.start for part in log.windows),
            step=step,
            width=step,
            hours=OpeningHours(partial(wall_times, log.clock)),
            given=[self._in_time(item) for item in named],
            exog_names=names,
            exog_levels=levels,
            exog_times=times,
            exog=values,
            background=Background(),
        )
        return terms.refined(log.blocks.unit)

    def _in_time(self, item: Any) -> Named:
        """A named term: "trend", or a season as its period in units of time and its harmonics."""
        if item == "trend":
            return item
        period, harmonics = item
        harmonics = HARMONICS if harmonics is None else harmonics
        require_harmonics(harmonics)
        return self.log.clock.length(period, "a period in deterministic"), int(harmonics)

    def _searched(self, varying: BaselineTerms, for_background: bool) -> BaselineTerms:
        """The baseline with any opening hours, and with a background too if that is asked for."""
        log = self.log
        dated = log.clock.in_days
        unit = log.blocks.unit
        if dated and unit < 1 / 2:
            shown = wall_times(log.clock, np.concatenate([part.times for part in log.windows]))
            refuse_heaped(shown)
            refuse_timetable(shown, max(unit, log.blocks.lags[1]))
        calendars = ([day * days for days in CALENDAR] for day in ((1,) if dated else DAYS))
        hours = opening_hours(varying.hours, log.windows, calendars, log.max_lag, unit)
        varying = replace(varying, hours=hours)
        if not for_background:
            return varying
        calendar = CALENDAR if dated else {closure.period: "" for closure in hours.closures}
        outages = outages_of_marks(varying, log.windows, len(log.marks), log.max_lag, unit)
        varying = replace(varying, background=replace(varying.background, parts=outages))
        found = event_background(varying, log.windows, len(log.marks), log.max_lag, calendar)
        return replace(varying, background=found).refined(unit)


def _blocks_of_delays(result: LikelihoodResult) -> np.ndarray:
    """The blocks in which some kernel rises furthest above twice its mean height at shorter lags.

    Blocks that double in length suit a kernel that decays. One that holds a sharp delay would blur it, and
    the children of one parent would then seem to trigger each other.
    """
    lags = result.log.blocks.lags[:, None, None]
    earlier = (result.heights.clip(0) * np.diff(lags, axis=0)).cumsum(0) / lags[1:]
    rise = result.heights[1:] - 2 * earlier[:-1] - DELAY_Z * result.arranged(result.fit.theta_stderr)[1:]
    rise = np.pad(rise, ((1, 0), (0, 0), (0, 0)))
    return np.setdiff1d(rise.argmax(0), 0)


def _levels_differ(result: LikelihoodResult) -> bool:
    """Whether the realisations' counts depart from their compensators, by Pearson's test."""
    windows = result.log.windows
    if len(windows) < 2 or not has_room_for_levels(windows, result.varying):
        return False
    counts = np.array([part.counted.sum() for part in windows])
    ends = (result.intensity.integral(np.array([part.start, part.end]), part).sum(1) for part in windows)
    expected = np.array([last - first for first, last in ends]).clip(1e-9)
    dispersion = max(each.dispersion for each in result.fit.targets)
    statistic = ((counts - expected) ** 2 / expected).sum() / dispersion
    return special.chdtrc(len(windows) - 1, statistic) < LEVELS_P_VALUE


def has_common_input(factors: Any, n_marks: int) -> bool:
    return is_auto(factors, "factors") and n_marks >= LEAST_SERIES
