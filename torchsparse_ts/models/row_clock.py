"""The times of a panel's rows, for a model that needs their order and a trend but no even grid."""

from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.models.inputs import listed
from torchsparse_ts.models.timeline import iso_dates


class RowClock:
    """The order of the fitted rows, and the time of any row since their mean time (zero with no trend)."""

    def __init__(self, index: pd.Index, has_trend: bool) -> None:
        index = _with_dates_read(index)
        self._has_trend, self._dated = has_trend, _is_dated(index)
        ticks = np.arange(len(index), dtype=float)
        named = index.name is not None and index.is_unique
        if self._dated or ((has_trend or named) and _is_time(index)):
            ticks = _ticks(index)
            if index.has_duplicates:
                raise ValueError(f"X has more than one row at {listed(index[index.duplicated()].unique())}.")
        self.order = slice(None) if (np.diff(ticks) > 0).all() else ticks.argsort()
        self._origin = ticks.mean()
        self.time = (ticks - self._origin) * has_trend

    def remember(self, *tables: np.ndarray) -> None:
        """Note the fitted rows and their scores, which can then be passed back without their times."""
        self._row_sums = [table.sum(axis=1) for table in tables]

    def read(self, given: Any, table: pd.DataFrame, time: Any) -> np.ndarray:
        if not self._has_trend:
            return np.zeros(len(table))
        if time is None and isinstance(given, pd.DataFrame) and _is_time(_with_dates_read(given.index)):
            time = given.index
        if time is None and self._is_remembered(table.to_numpy().sum(axis=1)):
            return self.time
        index = _with_dates_read(pd.Index([] if time is None else time))
        if len(index) != len(table) or not _is_time(index) or _is_dated(index) != self._dated:
            kind = "date" if self._dated else "time (a number, counted as in fit)"
            raise ValueError(f"detrend=True needs each row's {kind}: index X by it, or pass time=.")
        return _ticks(index) - self._origin

    def _is_remembered(self, sums: np.ndarray) -> bool:
        return any(
            sums.shape == known.shape and np.allclose(sums, known, rtol=0, atol=1e-12 * abs(known).max())
            for known in self._row_sums
        )


def _with_dates_read(index: pd.Index) -> pd.Index:
    """ISO text as dates. Other text may name anything, so it is left alone."""
    dates = iso_dates(index) if index.inferred_type == "string" else index
    return index if dates.hasnans else dates


def _is_dated(index: pd.Index) -> bool:
    return index.inferred_type in ("datetime64", "datetime", "date", "period")


def _is_time(index: pd.Index) -> bool:
    return _is_dated(index) or index.dtype.kind in "iuf"


def _ticks(index: pd.Index) -> np.ndarray:
    """Days since 1970 for dates, and otherwise the labels themselves."""
    if index.hasnans:
        raise ValueError(f"X has no date or time in row {index.isna().argmax()}.")
    if not _is_dated(index):
        return index.to_numpy(dtype=float)
    dates = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    return (
        pd.to_datetime(dates, utc=True).tz_localize(None).to_numpy() - np.datetime64(0, "s")
    ) / np.timedelta64(1, "D")
