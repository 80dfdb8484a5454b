"""A series or a panel on its clock's grid, with its covariates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import Clock, on_grid
from torchsparse_ts.data.exog import aligned_exog
from torchsparse_ts.data.tables import as_table, listed, refuse_cells, refuse_extreme_units, require_columns
from torchsparse_ts.data.times import HOW_TO_PASS_RUNS, row_times
from torchsparse_ts.data.trading import clock_of

# A forecast draws the gaps in this many rows before it. Older ones hold their last value.
REDRAWN_ROWS = 100
# Counts with no zero may have lost their rows of zeros, if so many rows, and such a share, are 1 and absent.
LEAST_ONES, LEAST_SHARE = 10, 0.05
LEAST_RUN = 5  # rows, on average, between the restarts of a column that is a time


@dataclass(frozen=True, eq=False)
class SeriesData:
    """`values` and `exog` share one index, with NaN in gaps. `given` is the time of each input row."""

    values: pd.DataFrame
    exog: pd.DataFrame
    clock: Clock
    given: pd.Index
    labelled: bool
    counts: bool
    # Text whose offsets from UTC change is read as UTC, and so has lost its local clock.
    zone_lost: bool = False

    @classmethod
    def of(cls, x: Any, exog: Any, name: str, *, free: bool = False, counts: bool = False) -> "SeriesData":
        """Read data for a fit. `free` allows uneven times, and `counts` only whole numbers ≥ 0."""
        table, given = _in_time_order(x, name, counts, free)
        clock = clock_of(table.index, name, free)
        values = table.reindex(clock.filled(table.index, name)).copy()
        covariates = aligned_exog(exog, given, _is_labelled(x)).reindex(values.index).copy()
        _refuse_restarts(table, name)
        refuse_absent_zeros(table.to_numpy(), values.size - table.size, name)
        refuse_extreme_units(values, name)
        refuse_extreme_units(covariates, "exog")
        zone_lost = (
            str(getattr(given, "tz", "")) == "UTC"
            and x.index.dtype.kind == "O"
            and x.index.astype(str).str.contains(r"[+-](?!00:?00)\d\d:?\d\d$").any()
        )
        return cls(values, covariates, clock, given, _is_labelled(x), counts, zone_lost)

    def like(self, x: Any, name: str) -> "SeriesData":
        """Other data with these series, and so far no covariates. They keep this clock if they can."""
        table, given = _in_time_order(
            x, name, self.counts, self.clock.free, getattr(self.clock.origin, "tz", None)
        )
        if (isinstance(x, pd.DataFrame) and table.shape[1] > 1) or table.shape[1] != self.values.shape[1]:
            require_columns(table.columns, self.values.columns, name)
        same_clock = _is_labelled(x) and table.index.dtype.kind == self.values.index.dtype.kind
        if same_clock:
            table = table.set_axis(self.clock.adopted(table.index, name))
            given = self.clock.adopted(given, name)
        clock = self.clock if same_clock else clock_of(table.index, name, self.clock.free)
        values = table.set_axis(self.values.columns, axis=1).reindex(clock.filled(table.index, name))
        return replace(self, values=values, clock=clock, given=given, labelled=_is_labelled(x))

    def rows(self, start: int, stop: int | None) -> "SeriesData":
        """These rows of the grid, as if they had been given as a table."""
        values = self.values.iloc[start:stop]
        clock = replace(self.clock, origin=values.index[0])
        return replace(
            self,
            values=values,
            exog=self.exog.iloc[start:stop],
            clock=clock,
            given=values.index,
            labelled=True,
        )

    @property
    def is_numbered_from_zero(self) -> bool:
        return self.values.index.dtype.kind in "iu" and self.values.index[0] == 0

    def starts_as(self, other: "SeriesData") -> bool:
        return self.values.iloc[: len(other.values)].equals(other.values.iloc[: len(self.values)])

    def with_exog(self, exog: Any) -> "SeriesData":
        covariates = aligned_exog(exog, self.given, self.labelled, self.exog.columns)
        return replace(self, exog=covariates.reindex(self.values.index))

    def continued(
        self, past: "SeriesData", steps: Any, exog: Any, memory: int, count: int, whole: pd.DataFrame
    ) -> tuple["SeriesData", pd.Index]:
        """The end of the `past` followed by its future as NaN, and the times of that future.

        The end has at least `count` rows. They include `memory` complete ones in a row, from which the gaps
        after them can be drawn.
        """
        if len(past.values) < memory:
            raise ValueError(f"A forecast needs a history of {memory} rows; got {len(past.values)}.")
        recent = past.values.iloc[-max(count, memory + REDRAWN_ROWS) :]
        late = recent.to_numpy()[-memory - REDRAWN_ROWS :]
        gaps = np.append(0, np.isnan(late).any(1).cumsum())
        if (gaps[memory:] > gaps[:-memory]).all():
            start = past.values.ffill().loc[recent.index[-len(late) :][:memory]]
            # A series of which this run has no value starts from its mean in the `whole` data.
            recent = recent.fillna(start.fillna(self.values.mean()).fillna(whole.mean()))
        future = steps if isinstance(steps, pd.Index) else past.clock.after(recent.index[-1], steps)
        times = recent.index.append(future)
        if future is steps and not _follow(times, recent.index, past.clock):
            raise ValueError(
                f"steps must be the times that follow {recent.index[-1]}, in order and with no gap."
            )
        blank = np.full((len(future), recent.shape[1]), np.nan)
        values = pd.DataFrame(np.vstack([recent.to_numpy(), blank]), times, recent.columns)
        return replace(past, values=values, exog=self._future_exog(exog, future, times)), future

    def as_given(self, values: np.ndarray, x: Any) -> pd.Series | pd.DataFrame | np.ndarray:
        """`values` on the grid, in the form and the order of the `x` that these data were read from."""
        values = values[self.values.index.get_indexer(self.given)]
        if isinstance(x, pd.DataFrame):
            return pd.DataFrame(values, x.index, x.columns)
        return (
            pd.Series(values[:, 0], x.index, name=x.name) if _is_labelled(x) else values.reshape(np.shape(x))
        )

    def _future_exog(self, exog: Any, future: pd.Index, needed: pd.Index) -> pd.DataFrame:
        """The covariates at the `needed` times: the user's `exog` for the `future`, else the fitted ones."""
        if exog is None and not self.exog.shape[1]:
            return pd.DataFrame(np.zeros((len(needed), 0)), needed, self.exog.columns)
        if exog is None:
            raise ValueError(f"Pass exog with the next {len(future)} values of {listed(self.exog.columns)}.")
        labelled = self.labelled and future.dtype.kind == self.exog.index.dtype.kind
        given = aligned_exog(exog, future, labelled, self.exog.columns, whole=False)
        absent = future[given.reindex(future).isna().any(axis=1)]
        if len(absent):
            raise ValueError(f"exog has no value for {listed(absent)}.")
        return given.reindex(needed).fillna(self.exog.reindex(needed)).bfill()


def labelled(values: np.ndarray, index: pd.Index, series: pd.Index) -> pd.Series | pd.DataFrame:
    """`values` (time, series) as a table, or as a Series if there is one."""
    table = pd.DataFrame(values, index, series, copy=True)
    return table if table.shape[1] > 1 else table.iloc[:, 0]


def _follow(times: pd.Index, past: pd.Index, clock: Clock) -> bool:
    """Whether `times`, which start with those of the `past`, go on from them on the clock's grid."""
    if times.dtype.kind not in ("i", "u", "f", past.dtype.kind):
        return False
    later = times[len(past) - 1 :]
    return (
        later.is_monotonic_increasing and later.is_unique and len(clock.filled(later, "steps")) == len(later)
    )


def refuse_absent_zeros(values: np.ndarray, n_absent: int, name: str) -> None:
    """Refuse small counts that have no zero, yet `n_absent` cells with no row. Those may be the zeros."""
    if n_absent < LEAST_ONES or (values <= 0).any() or (values % 1 > 0).any():
        return
    if min(n_absent, (values == 1).sum()) >= max(LEAST_ONES, LEAST_SHARE * values.size):
        raise ValueError(
            f"{name} has small counts but no zero, and {n_absent:,} of its values have no row. If nothing "
            "was counted then, use ts.from_long(..., absent=0), or .asfreq(step, fill_value=0). If they are "
            "unknown, use absent=np.nan, or .asfreq(step)."
        )


def _refuse_restarts(table: pd.DataFrame, name: str) -> None:
    """Refuse a column that climbs evenly and starts over. It is the time of runs that were stacked."""
    steps = np.diff(table.to_numpy(), axis=0)
    if table.shape[1] < 2 or len(steps) < 2 * LEAST_RUN - 1:
        return
    restarts = (steps < 0).sum(0)
    rising = np.isclose(steps, steps[0], atol=0) & (steps > 0)
    is_time = (restarts > 0) & (LEAST_RUN * restarts <= len(steps)) & (rising | (steps < 0)).all(0)
    if is_time.any():
        raise ValueError(
            f"Column '{table.columns[is_time.argmax()]}' of {name} looks like a time that starts over. "
            f"{HOW_TO_PASS_RUNS} If it is a covariate, pass it as exog."
        )


def _is_labelled(x: Any) -> bool:
    return isinstance(x, pd.Series | pd.DataFrame)


def _in_time_order(
    x: Any, name: str, counts: bool, free: bool, zone: Any = None
) -> tuple[pd.DataFrame, pd.Index]:
    """The data `x` as a checked table in time order, and the time of each row in the order given.

    Days are even only on the wall clock of their `zone`, if that is known.
    """
    table = as_table(x, name, allow_missing=True, allow_1d=True)
    times = row_times(table.index, name)
    times = times.tz_convert(zone) if zone and getattr(times, "tz", None) else times
    table.index = times if free else on_grid(times)
    table.columns = table.columns.to_flat_index()
    if counts:
        values = table.to_numpy()
        remedy = "counts are whole numbers ≥ 0; for other data use Autoregression"
        refuse_cells(table, (values < 0) | (values > np.floor(values)), name, remedy)
    return table.sort_index(), table.index
