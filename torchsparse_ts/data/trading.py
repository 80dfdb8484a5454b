"""The clock of bars that cover only some hours of the day, or some days of the week."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.core.calendar import WEEK, WORKING_DAYS
from torchsparse_ts.data.clock import Clock, on_wall, zoned
from torchsparse_ts.data.steps import LONGEST_HOLIDAY

DAY = pd.Timedelta(days=1)
LEAST_DAYS = 3
TELLING_DAYS = 15  # on which to see that a day from Monday to Friday is closed
# Hours are closed if they make up more of the day than the first share, and open ones hold the second.
CLOSED_SHARE, OPEN_SHARE = 0.04, 0.5


@dataclass(frozen=True, kw_only=True)
class TradingClock(Clock):
    """A clock with bars at the same `hours` of all open `days`. Closed times take no steps."""

    hours: pd.TimedeltaIndex
    days: Any

    @classmethod
    def fitting(cls, index: pd.Index, free: bool) -> "TradingClock | None":
        """The clock of an `index` that skips some hours of each day or days of each week; else None."""
        if not isinstance(index, pd.DatetimeIndex) or len(index) < 2:
            return None
        wall = on_wall(index)
        step = pd.Series(index[1:] - index[:-1]).mode().iloc[0]
        days = wall.normalize().unique()
        hours = (wall - wall.normalize()).unique().sort_values()
        if (
            step > DAY / 2
            or DAY % step
            or len(days) < LEAST_DAYS
            or len(wall) < OPEN_SHARE * len(days) * len(hours)
        ):
            return None
        # A Saturday or Sunday that was not seen is closed; other days need a few weeks to show it.
        unseen = set(range(WEEK)) - set(days.day_of_week)
        closed = {day for day in unseen if day >= WORKING_DAYS or len(days) > TELLING_DAYS}
        skips = days[-1] - days[0] > LONGEST_HOLIDAY and closed
        if len(hours) * step > (1 - CLOSED_SHARE) * DAY and not skips:
            return None
        week = pd.offsets.CustomBusinessDay(weekmask=[int(day not in closed) for day in range(WEEK)])
        offset = pd.tseries.frequencies.to_offset(step)
        return cls(index[0], offset, index.name, free, hours=hours, days=week)

    @property
    def skips_holidays(self) -> bool:
        return True

    def __str__(self) -> str:
        first, last = (f"{pd.Timestamp(0) + hour:%H:%M}" for hour in self.hours[[0, -1]])
        return f"{self.step.freqstr}, from {first} to {last}, closed days skipped"

    def after(self, last: Any, steps: int) -> pd.Index:
        grid = self._between(last, last + WEEK * DAY * (steps // len(self.hours) + 2))
        return grid[grid > last][:steps]

    def positions(self, index: pd.Index) -> np.ndarray:
        return self._counted(index)

    def _between(self, first: Any, last: Any) -> pd.Index:
        days = pd.date_range(on_wall(first).normalize(), on_wall(last).normalize(), freq=self.days)
        grid = zoned(days.repeat(len(self.hours)) + np.tile(self.hours, len(days)), first.tz).unique()
        return grid[(grid >= first) & (grid <= last)].rename(self.name)

    def _holds(self, index: pd.Index) -> bool:
        return isinstance(index, pd.DatetimeIndex) and bool(
            index.isin(self._between(index[0], index[-1])).all()
        )


def clock_of(index: pd.Index, name: str, free: bool) -> Clock:
    return TradingClock.fitting(index, free) or Clock.through(index, name, free)
