"""The steps that a sorted index may have, likeliest first."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.core.calendar import HOURS, MONTH, WEEK, WORKING_DAYS

# Markets close for a few weekdays at most. A longer absence from a weekday series is a gap.
LONGEST_HOLIDAY = pd.Timedelta(days=WEEK)
FULL_WEEKS = 3  # a day of the week that is absent for so long is not a working day


def candidate_steps(index: pd.Index) -> Iterator[Any]:
    """The index's own step, if it names one, and then those that its times suggest."""
    if getattr(index, "freq", None) is not None:
        yield pd.Timedelta(index.freq) if isinstance(index, pd.TimedeltaIndex) else index.freq
    if not isinstance(index, pd.PeriodIndex):
        yield from _suggested_steps(index)


def _suggested_steps(index: pd.Index) -> list[Any]:
    """The steps that the commonest gap between the times may stand for, such as a month for 31 days."""
    if len(index) < 2:
        return [pd.offsets.Day() if isinstance(index, pd.DatetimeIndex) else 1]
    if index.dtype.kind == "f":
        gaps = np.diff(index)
        return [(index[-1] - index[0]) / (gaps / np.median(gaps)).round().sum()]
    usual = pd.Series(index[1:] - index[:-1]).mode().iloc[0]
    if not isinstance(index, pd.DatetimeIndex):
        return [usual]
    days = usual / pd.Timedelta(days=1)
    offsets = pd.offsets
    if days < 1 - 1 / HOURS:  # A day may lose an hour when the clocks change.
        return [pd.tseries.frequencies.to_offset(usual)]
    steps = [offsets.Day(round(days)), offsets.Hour(HOURS * round(days))]
    if round(days) == 1 and index.day_of_week.max() < WORKING_DAYS and index[-1] - index[0] > LONGEST_HOLIDAY:
        return [offsets.BusinessDay()]
    if round(days) == 1 and skips_some_weekday(index):
        return [
            offsets.CustomBusinessDay(weekmask="".join("01"[day in index.day_of_week] for day in range(WEEK)))
        ]
    if months := round(days / MONTH):
        monthly = offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd
        return [*(kind(months) for kind in monthly), pd.DateOffset(months=months), *steps]
    return steps


def skips_some_weekday(index: pd.Index) -> bool:
    return len(index) > FULL_WEEKS * WEEK and index.day_of_week.nunique() < WEEK
