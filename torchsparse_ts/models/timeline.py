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
LOOKS_LIKE_A_DATE = re.compile(r"\d[-/.]\d|\b(19|20)\d\d(\b|[QMW])|[A-Za-z]{3}[- ]\d\d\b")


def in_time_order(data: Any, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """A series or a panel as a table sorted by time, and where each of its rows stood in `data`."""
    table = as_table(data, name, allow_missing=True, allow_1d=True)
    table.index = time_index(table.index, name)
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
        grid = self._between(index[0], index[-1])
        if index.dtype.kind == "f":
            return len(grid) == len(index) and bool(np.abs(grid - index).max() < 0.05 * self.step)
        return bool(index.isin(grid).all())


def _candidate_steps(index: pd.Index) -> list[Any]:
    if isinstance(index, pd.PeriodIndex) or getattr(index, "freq", None) is not None:
        return [pd.Timedelta(index.freq) if isinstance(index, pd.TimedeltaIndex) else index.freq]
    if len(index) < 2:
        return [pd.offsets.Day() if isinstance(index, pd.DatetimeIndex) else 1]
    if index.dtype.kind == "f":
        return [(index[-1] - index[0]) / (len(index) - 1)]
    usual = pd.Series(index[1:] - index[:-1]).mode().iloc[0]
    if not isinstance(index, pd.DatetimeIndex):
        return [usual]
    days, offsets = usual / pd.Timedelta(days=1), pd.offsets
    if days < 23 / 24:
        return [pd.tseries.frequencies.to_offset(usual)]
    steps = [offsets.Day(round(days))]
    if round(days) == 1 and index.day_of_week.max() < 5 and index[-1] - index[0] > LONGEST_HOLIDAY:
        return [offsets.BusinessDay()]
    if months := round(days / DAYS_PER_MONTH):
        monthly = offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd
        return [*(kind(months) for kind in monthly), pd.DateOffset(months=months), *steps]
    return steps


def _parsed(index: pd.Index, name: str) -> pd.Index:
    try:
        return pd.to_datetime(index, format="ISO8601")
    except (ValueError, TypeError):
        dated = [label for label in index if LOOKS_LIKE_A_DATE.search(str(label))]
        if dated:
            odd = index[pd.to_datetime(index, format="ISO8601", errors="coerce", utc=True).isna()]
            raise ValueError(
                f"The index of {name} holds text such as {(odd if len(odd) else dated)[0]!r}, which is "
                "not an unambiguous date. Convert it with pd.to_datetime(..., format=...)."
            ) from None
        return pd.RangeIndex(len(index))
