"""A level for each slot of a calendar cycle: the hours of a week, the days of a month or of a year."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from torchsparse_ts.blocks.season import Periodic

YEAR, MONTH = 365.25, 365.25 / 12  # days
LAST_DAYS = 3  # of a month are counted from its end


class Dates(NamedTuple):
    """Position 0 is `origin` days after 1970 began. A day has so many `steps`, or only `weekdays` count."""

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
    if unit == "year":
        return 31 * (months.astype(int) % 12) + day, 31 * 12
    if unit == "weekdays of the year":
        month = months.astype(int) % 12
        # Holidays are counted from the start of a month, except for those of its last week in May and August.
        is_last = ((next_months - days).astype(int) <= 7) & np.isin(month, (4, 7))
        return 35 * month + 7 * np.where(is_last, 4, day // 7) + days.astype(int) % 7, 35 * 12
    if dates.weekdays:
        day = np.busday_count(months.astype("datetime64[D]"), days)
        to_come = np.busday_count(days, next_months.astype("datetime64[D]"))
    else:
        to_come = (next_months - days).astype(int)
    return np.where(to_come <= LAST_DAYS, 31 - to_come, day), 31


@dataclass(frozen=True)
class Cycle(Periodic):
    """One series' `levels`, beyond any smooth season of the same `period`, which is in steps."""

    kind: ClassVar[str] = "cycle"
    unit: str
    dates: tuple[float, float, bool] | None
    levels: tuple[float, ...]

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        slot, _ = slots_of(self.unit, self.period, self.dates and Dates(*self.dates), position)
        return {f"slots of {self.period:g}": np.array(self.levels)[slot]}
