"""From a `Hawkes` model and its events to a fit: by the exact likelihood, or by the paper's regression."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.events import read_covariates, refuse_heaped, wall_times
from torchsparse_ts.data.levels import levels_of
from torchsparse_ts.data.periods import YEAR
from torchsparse_ts.design.closures import opening_hours
from torchsparse_ts.design.deterministic import named_terms, require_harmonics
from torchsparse_ts.design.event_baseline import Varying
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.event_blocks import Blocks
from torchsparse_ts.design.factors import LEAST_SERIES
from torchsparse_ts.design.opening_hours import OpeningHours
from torchsparse_ts.estimation.events.fit import EventFit, Problem
from torchsparse_ts.estimation.events.likelihood import LEAST_IMMIGRANTS
from torchsparse_ts.estimation.family import Gaussian
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.select.kernels import whole_kernels
from torchsparse_ts.forecast.intensity import Baseline, Intensity
from torchsparse_ts.linalg.devices import choose_device
from torchsparse_ts.models.base import Engine, fitted
from torchsparse_ts.models.series_fit import is_auto

CALENDAR = {1.0: "day", 7.0: "week", YEAR: "year"}
# Times that are numbers may count days, hours, minutes, seconds or milliseconds.
DAYS = 1, 24, 1440, 86_400, 86_400_000
HARMONICS = 3  # of a period that comes with no number of them


@dataclass(frozen=True, eq=False)
class Observed:
    """The realisations, their clock and the marks' labels; the blocks, and the longest lag as given."""

    events: list[Events]
    clock: Clock
    marks: pd.Index
    blocks: Blocks
    max_lag: float
    sized: bool

    def fitted(self, model: Any, exog: Any, options: Options) -> tuple[Fit | EventFit, Intensity]:
        levels = levels_of(exog, "exog")
        names, times, values = read_covariates(
            exog, levels, self.clock, min(part.start for part in self.events)
        )
        known = {
            "exog_names": names,
            "exog_levels": levels,
            "exog_times": times,
            "exog": values,
            "given": self._given(model.deterministic),
        }
        varying = Varying.of(
            self.windows,
            len(self.marks),
            self.blocks.unit,
            self.clock.in_days,
            hours=OpeningHours(partial(wall_times, self.clock)),
            **known,
        )
        if self.blocks.literal or not options.is_automatic or options.variance != "mean":
            if len(varying.terms) or self.sized or model.signed:
                raise ValueError(
                    "sizes, exog, deterministic terms and signed need the default fit. Leave bin_width, lam, "
                    "threshold and variance as they are."
                )
            fit: Fit | EventFit = self.regression(options, fitted)
        else:
            if model.deterministic is not None:
                varying = self._searched(varying, is_auto(model.deterministic))
            fit = EventFit.of(self.problem(varying, model, options), self.sizes)
        return fit, self.intensity(fit, varying)

    @cached_property
    def windows(self) -> list[Events]:
        return self.blocks.windows(self.events)

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self.events])

    def regression(self, options: Options, engine: Engine) -> Fit:
        options = replace(options, revise=whole_kernels if options.threshold == "auto" else None)
        return engine(self.blocks.design(self.events, options), Gaussian(lower=0.0), options)

    def problem(self, varying: Varying, model: Any, options: Options) -> Problem:
        common = is_auto(model.factors, "factors") and len(self.marks) >= LEAST_SERIES
        record, cells, terms = self.blocks.rows(self.events, varying, options.keep, model.signed, common)
        return Problem(
            record, cells, terms, model.signed, options.solver, choose_device(options.device, None, 0)
        )

    def intensity(self, fit: Fit | EventFit, varying: Varying) -> Intensity:
        least = LEAST_IMMIGRANTS / sum(part.end - part.start for part in self.windows)
        strays = self._strays(varying.hours)
        kernels = self.blocks.lags, fit.terms.arranged(np.atleast_2d(fit.theta.numpy()))
        if not isinstance(fit, EventFit):
            levels = fit.intercept.numpy().reshape(-1, 1)
            return Intensity(Baseline(varying, levels, np.full(len(levels), least), least, strays), *kernels)
        kernels = kernels[0], kernels[1] + fit.common[..., None] * (1 - np.eye(len(self.marks)))
        coef = np.array([each.latent[-1 - len(varying.terms) :] for each in fit.targets])
        baseline, sizes = (
            Baseline(varying, coef, np.array([each.knee for each in fit.targets]), least, strays),
            self.sizes,
        )
        if not (effect := np.nan_to_num(fit.size_effect[0])):
            return Intensity(baseline, *kernels)
        usual = sizes.max() + np.log(np.exp(effect * (sizes - sizes.max())).mean()) / effect
        return Intensity(baseline, *kernels, effect, usual)

    def _searched(self, varying: Varying, background: bool) -> Varying:
        dated, windows, unit = self.clock.in_days, self.windows, self.blocks.unit
        if dated and unit < 1 / 2:
            refuse_heaped(wall_times(self.clock, np.concatenate([part.times for part in windows])))
        calendars = ([day * days for days in CALENDAR] for day in ((1,) if dated else DAYS))
        varying = replace(varying, hours=opening_hours(varying.hours, windows, calendars, self.max_lag, unit))
        calendar = list(CALENDAR if dated else {each.period for each in varying.hours.closures})
        return (
            varying.searched(windows, len(self.marks), self.max_lag, calendar, unit)
            if background
            else varying
        )

    def _strays(self, hours: OpeningHours) -> np.ndarray:
        """Each mark's rate while closed."""
        counts, closed = np.zeros(len(self.marks)), 0.0
        for part in self.windows if hours.closures else ():
            strays = part.counted & ~hours.is_open(part.times)
            counts += np.bincount(part.marks[strays], minlength=len(counts))
            closed += part.end - part.start - hours.open_time(part.start, part.end)
        return counts / closed if counts.any() else counts

    def _given(self, wanted: Any) -> list:
        """Each "trend", and each season as a pair of its period in units of time and its harmonics."""
        given: list = []
        for item in named_terms(None if is_auto(wanted) else wanted):
            if item != "trend":
                require_harmonics(harmonics := HARMONICS if item[1] is None else item[1])
                item = self.clock.length(item[0], "a period in deterministic"), int(harmonics)
            given.append(item)
        return given
