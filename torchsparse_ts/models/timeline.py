"""The time axis of a series: its order, its step, its gaps and the dates that follow it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.models.inputs import as_table, listed

DAYS_PER_MONTH = 30.44
# An index that leaves more of its grid empty than this is taken to have no regular step.
MAX_EMPTY_SHARE = 0.8
# Markets close for a few weekdays at most. A longer absence from a weekday series is a gap.
LONGEST_HOLIDAY = pd.Timedelta(days=7)
FULL_WEEKS = 3  # a day of the week that is absent for so long is not a working day
LOOKS_LIKE_A_DATE = re.compile(r"\d[-/.]\d|\b(19|20)\d\d(\b|[QMW])|[A-Za-z]{3}[- ]\d\d\b")


def in_time_order(data: Any, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """A series or a panel as a table sorted by time, and where each of its rows stood in `data`."""
    table = as_table(data, name, allow_missing=True, allow_1d=True)
    table.index, table.columns = time_index(table.index, name), table.columns.to_flat_index()
    if table.index.is_monotonic_increasing:
        return table, np.arange(len(table))
    order = table.index.argsort()
    return table.iloc[order], order


def time_index(index: pd.Index, name: str) -> pd.Index:
    """Dates, periods or numbers that can be sorted; row numbers if the labels say nothing of time."""
    if isinstance(index, pd.MultiIndex):
        raise ValueError(f"{name} has several index levels. Give it one, the time, with a column per series.")
    if index.hasnans:
        raise ValueError(f"{name} has no time in row {index.isna().argmax()}; fill it in or drop the row.")
    if index.dtype.kind == "O" and not isinstance(index, pd.PeriodIndex):
        index = _parsed(index, name)
    elif isinstance(index, pd.PeriodIndex) and index.freqstr == "D" and _skips_some_weekday(index):
        index = index.to_timestamp()
    elif index.dtype.kind in "iu" and index.name is None and not index.is_monotonic_increasing:
        # Sorting a frame by a date column leaves its old row numbers, shuffled, as the index.
        if index.min() > 0:
            raise ValueError(
                f"The index of {name} is not increasing. Use .sort_index() if it is the time, "
                "or .reset_index(drop=True) if the rows are in time order."
            )
        index = pd.RangeIndex(len(index))
    if index.has_duplicates:
        raise ValueError(f"{name} has more than one row for {listed(index[index.duplicated()].unique())}.")
    return index


def is_dated(index: pd.Index) -> bool:
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)


def elapsed(index: pd.Index, origin: Any) -> np.ndarray:
    """The time since `origin`: in days for dates, periods and durations, else in the labels' own unit."""
    if isinstance(index, pd.PeriodIndex):
        index, origin = index.to_timestamp(), origin.to_timestamp()
    spans = index - origin
    return np.asarray(spans / pd.Timedelta(days=1) if spans.dtype.kind == "m" else spans, dtype=float)


@dataclass(frozen=True)
class Timeline:
    """An even grid through `origin`. `step` is a pandas offset for dates and periods, else a number.

    If the times are `free`, they need not lie on the grid: it only continues them.
    """

    origin: Any
    step: Any
    name: Any = None
    free: bool = False

    @classmethod
    def of(cls, index: pd.Index, name: str, free: bool = False) -> "Timeline":
        """The grid that a sorted index lies on, though some of its points may be absent."""
        for step in _candidate_steps(index):
            timeline = cls(index[0], step, index.name, free)
            if timeline._holds(index):
                return timeline
        if free:
            return cls(index[0], pd.Series(index[1:] - index[:-1]).median(), index.name, free)
        raise ValueError(
            f"The times of {name} are not evenly spaced, so a step has no one length. Resample it, "
            "or use .reset_index(drop=True) to treat its rows as consecutive."
        )

    @property
    def is_weekdays(self) -> bool:
        return isinstance(self.step, pd.offsets.BusinessDay)

    def __str__(self) -> str:
        return (
            "weekdays, holidays skipped"
            if self.is_weekdays
            else str(getattr(self.step, "freqstr", self.step))
        )

    def filled(self, index: pd.Index, name: str) -> pd.Index:
        """`index` with its absent times put back, so that no two rows are spliced across a gap."""
        if self.free:
            return index
        if not self._holds(index):
            raise ValueError(f"The times of {name} do not have the step seen in fit, {self}.")
        grid = self._between(index[0], index[-1])
        if index.dtype.kind == "f":
            grid = grid.delete(np.asarray((index - index[0]) / self.step).round().astype(int)).union(index)
        if self.is_weekdays and len(index) > 1:
            absence = (index[1:] - index[:-1])[(index.searchsorted(grid) - 1).clip(0)]
            grid = grid[grid.isin(index) | (absence > LONGEST_HOLIDAY)]
        return index if len(grid) == len(index) else grid

    def after(self, last: Any, steps: int) -> pd.Index:
        if isinstance(last, pd.Timestamp | pd.Period):
            make = pd.date_range if isinstance(last, pd.Timestamp) else pd.period_range
            return make(last, periods=steps + 1, freq=self.step, name=self.name)[1:]
        return pd.Index(last + self.step * np.arange(1, steps + 1), name=self.name)

    def positions(self, index: pd.Index) -> np.ndarray:
        """How many steps each time lies after the origin."""
        if not isinstance(self.step, pd.offsets.BaseOffset):
            return np.asarray((index - self.origin) / self.step, dtype=float)
        grid = self._between(min(index[0], self.origin), max(index[-1], self.origin))
        return (grid.searchsorted(index) - grid.searchsorted(self.origin)).astype(float)

    def _between(self, first: Any, last: Any) -> pd.Index:
        if isinstance(first, pd.Timestamp | pd.Period):
            make = pd.date_range if isinstance(first, pd.Timestamp) else pd.period_range
            return make(first, last, freq=self.step, name=self.name)
        return pd.Index(first + self.step * np.arange(round((last - first) / self.step) + 1), name=self.name)

    def _holds(self, index: pd.Index) -> bool:
        if is_dated(index) != isinstance(self.step, pd.offsets.BaseOffset):
            return False
        if len(index) > 1 and index[-1] > index[0] + self.step * int(len(index) / (1 - MAX_EMPTY_SHARE)):
            return False
        if index.dtype.kind == "f":
            places = np.asarray((index - index[0]) / self.step)
            return bool(np.abs(places - places.round()).max() < 0.05 and np.diff(places.round()).all())
        return bool(index.isin(self._between(index[0], index[-1])).all())


def _candidate_steps(index: pd.Index) -> list[Any]:
    if isinstance(index, pd.PeriodIndex) or getattr(index, "freq", None) is not None:
        return [pd.Timedelta(index.freq) if isinstance(index, pd.TimedeltaIndex) else index.freq]
    if len(index) < 2:
        return [pd.offsets.Day() if isinstance(index, pd.DatetimeIndex) else 1]
    if index.dtype.kind == "f":
        gaps = np.diff(index)
        return [(index[-1] - index[0]) / (gaps / np.median(gaps)).round().sum()]
    usual = pd.Series(index[1:] - index[:-1]).mode().iloc[0]
    if not isinstance(index, pd.DatetimeIndex):
        return [usual]
    days, offsets = usual / pd.Timedelta(days=1), pd.offsets
    if days < 23 / 24:
        return [pd.tseries.frequencies.to_offset(usual)]
    steps = [offsets.Day(round(days)), offsets.Hour(24 * round(days))]
    if round(days) == 1 and index.day_of_week.max() < 5 and index[-1] - index[0] > LONGEST_HOLIDAY:
        return [offsets.BusinessDay()]
    if round(days) == 1 and _skips_some_weekday(index):
        return [
            offsets.CustomBusinessDay(weekmask="".join("01"[day in index.day_of_week] for day in range(7)))
        ]
    if months := round(days / DAYS_PER_MONTH):
        monthly = offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd
        return [*(kind(months) for kind in monthly), pd.DateOffset(months=months), *steps]
    return steps


def _skips_some_weekday(index: pd.Index) -> bool:
    return len(index) > FULL_WEEKS * 7 and index.day_of_week.nunique() < 7


def iso_dates(index: pd.Index) -> pd.DatetimeIndex:
    """Text as dates, with NaT where it is not ISO 8601. Offsets that change, as in summer, give UTC."""
    offsets = index.astype(str).str.extract(r":\d\d(?:\.\d+)? ?(Z|[+-]\d\d:?\d\d)$", expand=False)
    return pd.to_datetime(index, format="ISO8601", errors="coerce", utc=offsets.nunique(dropna=False) > 1)


def _parsed(index: pd.Index, name: str) -> pd.Index:
    dates = iso_dates(index)
    if not dates.hasnans:
        return dates
    if any(LOOKS_LIKE_A_DATE.search(str(label)) for label in index):
        raise ValueError(
            f"The index of {name} holds text such as {index[dates.isna()][0]!r}, which is "
            "not an unambiguous date. Convert it with pd.to_datetime(..., format=...)."
        )
    return pd.RangeIndex(len(index))
