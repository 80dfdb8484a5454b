"""The one clock: how far apart times are, the grid that they lie on, and the times that follow."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.steps import LONGEST_HOLIDAY, candidate_steps
from torchsparse_ts.data.times import is_dated

# An index that leaves more of its grid empty than this is taken to have no regular step.
MAX_EMPTY_SHARE = 0.8
ROUND_UNITS = ("D", "h", "min", "s", "100ms", "10ms", "ms")
JITTER = 0.05  # A time within this share of a step from a point of the grid lies on it.
STEP_NAMES = {"h": "an hour", "D": "a day", "W": "a week", "M": "a month", "Q": "a quarter", "Y": "a year"}


@dataclass(frozen=True)
class Clock:
    """Time since `origin`: in days for dates, periods and durations, else in the numbers' own unit.

    A series also has an even grid, whose `step` is a pandas offset for dates and periods, else a number.
    If the times are `free`, they need not lie on the grid: it only continues them.
    """

    origin: Any
    step: Any = None
    name: Any = "time"
    free: bool = False

    @property
    def in_days(self) -> bool:
        return not isinstance(self.origin, Real)

    def adopted(self, times: pd.Index, name: str) -> pd.Index:
        """The `times` in this clock's zone. They must be of its kind: dates, durations or numbers."""
        wanted, given = (_kind(instants(each)) for each in (pd.Index([self.origin]), times))
        if given != wanted:
            raise ValueError(f"{name} must be {wanted}, as the first fitted time is; got {given}.")
        return times.tz_convert(self.origin.tz) if getattr(times, "tz", None) else times

    def elapsed(self, times: pd.Index, name: str) -> np.ndarray:
        if not len(times):
            return np.zeros(0)
        spans = instants(self.adopted(times, name)) - instants(pd.Index([self.origin]))[0]
        return np.asarray(spans / pd.Timedelta(days=1) if self.in_days else spans, dtype=float)

    def length(self, span: Any, name: str, may_be_zero: bool = False) -> float:
        """A `span` of time that the user gave as the argument `name`, checked, in this clock's unit."""
        if isinstance(span, Real) and not isinstance(span, np.timedelta64):
            if self.in_days:
                raise ValueError(f"The times are dates, so {name} needs a unit, such as '{span}D'.")
            length = float(span)
        elif self.in_days:
            if re.search(r"[\d\s][MQY][SE]?$", f" {span}"):  # pandas would read "1MS" as a millisecond
                raise ValueError(f"Months and years vary in length, so give {name} in days; got {span!r}.")
            length = pd.Timedelta(span) / pd.Timedelta(days=1)
        else:
            raise ValueError(
                f"The times are numbers, so {name} must be a number in their unit; got {span!r}."
            )
        if not (0 < length < np.inf or (may_be_zero and length == 0)):
            raise ValueError(f"{name} must be positive and finite; got {span!r}.")
        return length

    def labels(self, elapsed: np.ndarray) -> pd.Index:
        """The times that lie so far after the origin: the inverse of `elapsed`."""
        spans = elapsed
        if self.in_days:
            fraction = pd.Timedelta(getattr(self.origin, "nanosecond", 0), "ns")
            spans = (pd.to_timedelta(elapsed, unit="D") + fraction).round("us") - fraction
        return pd.Index(instants(pd.Index([self.origin]))[0] + spans, name=self.name)

    @classmethod
    def through(cls, index: pd.Index, name: str, free: bool = False) -> "Clock":
        """The grid that a sorted index lies on, though some of its points may be absent."""
        for step in candidate_steps(index):
            clock = cls(index[0], step, index.name, free)
            if clock._holds(index):
                return clock
        if free:
            return cls(index[0], pd.Series(index[1:] - index[:-1]).median(), index.name, free)
        raise ValueError(
            f"The times of {name} are not evenly spaced, so a step has no one length. Resample it, "
            "or use .reset_index(drop=True) to treat its rows as consecutive."
        )

    @property
    def is_fixed(self) -> bool:
        """Whether a step is a fixed duration. A day follows the wall clock, whatever pandas 2 says."""
        return isinstance(self.step, pd.offsets.Tick) and not isinstance(self.step, pd.offsets.Day)

    @property
    def skips_holidays(self) -> bool:
        return isinstance(self.step, pd.offsets.BusinessDay)

    def __str__(self) -> str:
        if self.skips_holidays:
            return "weekdays, holidays skipped"
        code = str(getattr(self.step, "freqstr", self.step))
        return STEP_NAMES.get(code.partition("-")[0].rstrip("SE"), code)

    def filled(self, index: pd.Index, name: str) -> pd.Index:
        """`index` with its absent times put back, so that no two rows are spliced across a gap."""
        if self.free:
            return index
        if not self._holds(index):
            raise ValueError(f"The times of {name} do not have the step seen in fit, {self}.")
        grid = self._between(index[0], index[-1])
        if index.dtype.kind == "f":
            grid = grid.delete(np.asarray((index - index[0]) / self.step).round().astype(int)).union(index)
        grid = self._without_holidays(grid, index) if len(index) > 1 else grid
        return index if len(grid) == len(index) else grid

    def after(self, last: Any, steps: int) -> pd.Index:
        if isinstance(last, pd.Timestamp | pd.Period):
            return self._calendar(last, periods=steps + 1)[1:]
        return pd.Index(last + self.step * np.arange(1, steps + 1), name=self.name)

    def positions(self, index: pd.Index) -> np.ndarray:
        """How many steps each time lies after the origin."""
        if not isinstance(self.step, pd.offsets.BaseOffset):
            return np.asarray((index - self.origin) / self.step, dtype=float)
        if self.is_fixed and isinstance(index, pd.DatetimeIndex):
            # Daily habits follow the wall clock, also when it changes.
            return np.asarray((on_wall(index) - on_wall(self.origin)) / pd.Timedelta(self.step), dtype=float)
        return self._counted(index)

    def _counted(self, index: pd.Index) -> np.ndarray:
        grid = self._between(min(index[0], self.origin), max(index[-1], self.origin))
        return (grid.searchsorted(index) - grid.searchsorted(self.origin)).astype(float)

    def _without_holidays(self, grid: pd.Index, index: pd.Index) -> pd.Index:
        """The `grid` without the days of short absences from the `index`, if the clock skips holidays."""
        if not self.skips_holidays:
            return grid
        is_open = on_wall(grid).normalize().isin(on_wall(index).normalize())
        absence = (index[1:] - index[:-1])[(index.searchsorted(grid) - 1).clip(0)]
        return grid[is_open | (absence > LONGEST_HOLIDAY)]

    def _calendar(self, first: Any, last: Any = None, periods: int | None = None) -> pd.Index:
        """The grid of dates from `first` to `last`, or with so many `periods`."""
        if isinstance(first, pd.Period):
            return pd.period_range(first, last, periods, self.step, self.name)
        if first.tz is None or self.is_fixed:
            last = last and last.tz_convert(first.tz) if first.tz else last
            return pd.date_range(first, last, periods, self.step, name=self.name)
        days = pd.date_range(on_wall(first), last and on_wall(last), periods, self.step, name=self.name)
        return zoned(days, first.tz)

    def _between(self, first: Any, last: Any) -> pd.Index:
        if isinstance(first, pd.Timestamp | pd.Period):
            return self._calendar(first, last)
        return pd.Index(first + self.step * np.arange(round((last - first) / self.step) + 1), name=self.name)

    def _holds(self, index: pd.Index) -> bool:
        """Whether a sorted `index` lies on this clock's grid, and fills enough of it."""
        if is_dated(index) != isinstance(self.step, pd.offsets.BaseOffset):
            return False
        first, last = (on_wall(end) for end in _far_reaching(index[[0, -1]]))
        if len(index) > 1 and last > first + self.step * int(len(index) / (1 - MAX_EMPTY_SHARE)):
            return False
        if index.dtype.kind == "f":
            places = np.asarray((index - index[0]) / self.step)
            return bool(np.abs(places - places.round()).max() < JITTER and np.diff(places.round()).all())
        return bool(index.isin(self._between(index[0], index[-1])).all())


def on_grid(times: pd.Index) -> pd.Index:
    """Dates that stray a little from an even grid, as a sensor's stamps do, moved onto it; else the `times`.

    The grid's step is the roundest one that fits. So is its origin, if the times allow that.
    """
    if not isinstance(times, pd.DatetimeIndex) or len(times) < 2 or times.freq is not None:
        return times
    gaps = np.diff(np.sort(on_wall(times).to_numpy()))
    usual = pd.Timedelta(np.median(gaps))
    if usual > LONGEST_HOLIDAY or not gaps.all() or not (gaps % gaps.min()).any():
        return times
    for unit in ROUND_UNITS:
        if not (step := usual.round(unit)):
            continue
        # Days follow the wall clock when it changes, and shorter steps do not.
        stamps = on_wall(times) if unit == "D" or times.tz is None else times.tz_convert(None)
        places = ((stamps - stamps[0]) / step).to_numpy().round().astype(int)
        origins = stamps - pd.Index(places) * step
        middle = origins.sort_values()[len(origins) // 2]
        for origin in [*(middle.round(each) for each in ROUND_UNITS), middle]:
            if abs(origins - origin).max() < JITTER * step and len(set(places)) == len(places):
                return times + (origin - origins)
    return times


def _far_reaching(times: pd.Index) -> pd.Index:
    """Dates in microseconds, if that loses nothing. Nanoseconds span 292 years, and end in the year 2262."""
    is_whole = isinstance(times, pd.DatetimeIndex) and times.unit == "ns" and not (times.asi8 % 1000).any()
    return times.as_unit("us") if is_whole else times


def on_wall(times: Any) -> Any:
    """The `times` as wall-clock times, with no zone."""
    return times.tz_localize(None) if getattr(times, "tz", None) else times


def zoned(wall: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    """Wall-clock times in their time `zone`. A time that the clocks skipped becomes the next one."""
    return wall.tz_localize(zone, ambiguous=np.ones(len(wall), dtype=bool), nonexistent="shift_forward")


def instants(times: pd.Index) -> pd.Index:
    """The `times`, with each period replaced by its start."""
    return _far_reaching(times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times)


def _kind(index: pd.Index) -> str:
    if isinstance(index, pd.DatetimeIndex):
        return "dates with a time zone" if index.tz else "dates with no time zone"
    return "durations" if isinstance(index, pd.TimedeltaIndex) else "numbers"
