"""From labels to times: dates, periods, durations or numbers."""

import re
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.calendars import LEAST_CODES, from_codes, from_text
from torchsparse_ts.data.foreign import as_pandas, numpy_backed
from torchsparse_ts.data.steps import skips_some_weekday
from torchsparse_ts.data.tables import as_table, listed

LOOKS_LIKE_A_DATE = re.compile(r"\d[-/.]\d|\b(19|20)\d\d(\b|[QMW])|[A-Za-z]{3}[- ]\d\d\b")
UTC_OFFSET = r"(?<=\d) ?(Z|[+-]\d\d:?\d\d)$"
HOW_TO_PASS_RUNS = (
    "For a long table, with a row for each series and time, use ts.from_long. For several runs, a series "
    "model takes a list of them, or rows indexed by (run, time)."
)
LEAST_FILLED = 0.2  # of the even grid through shuffled numbers, if they are to be times


def as_times(index: pd.Index, name: str) -> pd.Index | None:
    """The labels as times, or None if they are other labels."""
    if isinstance(index, pd.MultiIndex):
        return None
    index = numpy_backed(index)
    is_time = index.dtype.kind in "iufMm" or isinstance(index, pd.PeriodIndex)
    if index.dtype.kind in "iuf" and (coded := from_codes(index, name)) is not None:
        return coded
    if not is_time and index.dtype.kind == "O" and (written := from_text(index, name)) is not None:
        return written
    if not is_time and (index.dtype.kind != "O" or _iso_dates(index.dropna()).hasnans):
        return None
    if index.hasnans:
        raise ValueError(
            f"{name} has no date or time in row {index.isna().argmax()}; fill it in or drop the row."
        )
    return index if is_time else _iso_dates(index)


def row_times(index: pd.Index, name: str) -> pd.Index:
    """The time of each row of a series; row numbers if the labels say nothing of time."""
    if isinstance(index, pd.MultiIndex):
        raise ValueError(
            f"{name} has several index levels, but the series is one run. Give it one, the time."
        )
    times = as_times(index, name)
    if times is None:
        if any(LOOKS_LIKE_A_DATE.search(str(label)) for label in index):
            raise _no_date(index, f"The index of {name}")
        return pd.RangeIndex(len(index))
    if isinstance(times, pd.PeriodIndex) and times.freqstr == "D" and skips_some_weekday(times):
        times = times.to_timestamp()
    elif times.dtype.kind in "iu" and times.name is None and not times.is_monotonic_increasing:
        # Sorting a frame by a date column leaves its old row numbers, shuffled, as the index.
        if times.has_duplicates:
            raise ValueError(
                f"The row numbers of {name} repeat, as after pd.concat. {HOW_TO_PASS_RUNS} If they are one "
                "record in time order, use .reset_index(drop=True)."
            )
        if times.min() > 0:
            raise ValueError(
                f"The index of {name} is not increasing. Use .sort_index() if it is the time, "
                "or .reset_index(drop=True) if the rows are in time order."
            )
        times = pd.RangeIndex(len(times))
    elif isinstance(times, pd.TimedeltaIndex) and index.dtype.kind == "O" and not _is_monotonic(times):
        raise ValueError(
            f"The times of day of {name} run neither forward nor backward. Add their dates, or use "
            ".reset_index(drop=True) if the rows are in time order."
        )
    return once_each(times, name)


def given_times(times: Any, name: str, dated: bool | None = None) -> pd.Index:
    """One time or many that a user passes as values. Text that holds numbers is numbers.

    Numbers such as 20191231 are dates if the times are known to be `dated`, or else if there are several.
    """
    times = times.detach().cpu().numpy() if isinstance(times, torch.Tensor) else as_pandas(times)
    index = pd.Index(times if np.ndim(times) else [times[()] if isinstance(times, np.ndarray) else times])
    index = numpy_backed(index)
    if index.hasnans:
        raise ValueError(f"{name} has no value in row {index.isna().argmax()}; fill it in or drop the event.")
    if index.dtype.kind in "Mm" or isinstance(index, pd.PeriodIndex) or not len(index):
        return index
    if index.dtype.kind != "O" or pd.to_numeric(index, errors="coerce").notna().any():
        numbers = pd.Index(as_table(pd.Series(index, name=name), name, allow_1d=True).iloc[:, 0])
        coded = None if dated is False else from_codes(numbers, name, 1 if dated else LEAST_CODES)
        return numbers if coded is None else coded
    if (dates := as_times(index, name)) is None:
        raise _no_date(index, name)
    return dates


def once_each(times: pd.Index, name: str) -> pd.Index:
    """Refuse labels that cannot be the times of one run."""
    if times.dtype.kind in "iuf" and not _is_monotonic(times):
        steps = np.diff(np.unique(times))
        if len(steps) and steps.min() < LEAST_FILLED * steps.mean():
            raise ValueError(
                f"The index of {name} is no time: its values are uneven and in no order. If it is a series, "
                "read the file without index_col; if it is the time, use .sort_index()."
            )
    if times.has_duplicates:
        repeated = listed(times[times.duplicated()].unique())
        raise ValueError(f"{name} has more than one row for {repeated}. {HOW_TO_PASS_RUNS}")
    return times


def _is_monotonic(times: pd.Index) -> bool:
    return times.is_monotonic_increasing or times.is_monotonic_decreasing


def is_dated(index: pd.Index) -> bool:
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)


def _no_date(index: pd.Index, subject: str) -> ValueError:
    row = _iso_dates(index).isna().argmax()
    return ValueError(
        f"{subject} has {index[row]!r} in row {row}, which is not an unambiguous date. "
        "Convert it with pd.to_datetime(..., format=...)."
    )


def _iso_dates(index: pd.Index) -> pd.DatetimeIndex:
    """Text as dates, with NaT where it is not ISO 8601.

    Offsets that change, as in summer, give UTC. Rows that keep step with the wall clock, as days do, stay on
    that instead.
    """
    text = index.astype(str)
    if text.str.extract(UTC_OFFSET, expand=False).nunique(dropna=False) < 2:
        return pd.to_datetime(index, format="ISO8601", errors="coerce")
    utc = pd.to_datetime(index, format="ISO8601", errors="coerce", utc=True)
    if utc.hasnans:
        return utc
    wall = pd.to_datetime(text.str.replace(UTC_OFFSET, "", regex=True), format="ISO8601", errors="coerce")
    return wall if not wall.hasnans and _common_step(wall) > _common_step(utc) else utc


def _common_step(dates: pd.DatetimeIndex) -> int:
    return int(np.gcd.reduce(np.diff(dates.as_unit("us").asi8)))
