"""A level for each slot of a calendar cycle: the hours of a week, the days of a month or of a year."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from torchsparse_ts.blocks.season import Periodic
from torchsparse_ts.core.calendar import LONGEST_MONTH, MONTH, MONTHS, WEEK  # noqa: F401

LAST_DAYS = 3  # of a month are counted from its end
WEEKS = 5  # that a month reaches into
# Holidays are counted from the start of a month, except for those of the last week of May and August.
COUNTED_FROM_END = (4, 7)


class Dates(NamedTuple):
    """How positions turn into dates. Position 0 is `origin` days after 1970 began.

    A day has so many `steps`, unless only `weekdays` count.
    """

    origin: float
    steps: float
    weekdays: bool

    def days(self, position: np.ndarray) -> np.ndarray:
        if self.weekdays:
            return np.busday_offset(np.datetime64(int(self.origin), "D"), position.astype(int), "forward")
        return np.floor(self.origin + position / self.steps + 1e-9).astype(int).astype("datetime64[D]")


def slots_of(unit: str, period: float, dates: Dates | None, position: np.ndarray) -> tuple[np.ndarray, int]:
    """The slot of each position, and how many there are.

    The `unit` is "steps", "month", "year", or "weekdays of the year", which places the fourth Thursday of
    November and the last Monday of May.
    """
    if dates is None or unit == "steps":
        return position.round().astype(int) % round(period), round(period)
    days = dates.days(position)
    months = days.astype("datetime64[M]")
    next_months = months + np.timedelta64(1, "M")
    day = (days - months).astype(int)
    to_come = (next_months - days).astype(int)
    month = months.astype(int) % MONTHS
    if unit == "year":
        return LONGEST_MONTH * month + day, LONGEST_MONTH * MONTHS
    if unit == "weekdays of the year":
        week = np.where((to_come <= WEEK) & np.isin(month, COUNTED_FROM_END), WEEKS - 1, day // WEEK)
        return WEEK * (WEEKS * month + week) + days.astype(int) % WEEK, WEEK * WEEKS * MONTHS
    if dates.weekdays:
        day = np.busday_count(months.astype("datetime64[D]"), days)
        to_come = np.busday_count(days, next_months.astype("datetime64[D]"))
    return np.where(to_come <= LAST_DAYS, LONGEST_MONTH - to_come, day), LONGEST_MONTH


@dataclass(frozen=True)
class Cycle(Periodic):
    """One series' `levels` in the slots of a cycle, beyond any smooth season of the same `period`."""

    kind: ClassVar[str] = "cycle"
    unit: str
    dates: tuple[float, float, bool] | None
    levels: tuple[float, ...]

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        slot, _ = slots_of(self.unit, self.period, self.dates and Dates(*self.dates), position)
        return {f"slots of {self.period:g}": np.array(self.levels)[slot]}
