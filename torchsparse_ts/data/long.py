"""Long tables, which have a row for each series and time, as the wide ones that models take."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.foreign import as_pandas
from torchsparse_ts.data.series import refuse_absent_zeros
from torchsparse_ts.data.tables import as_table, listed, refuse_unsplit
from torchsparse_ts.data.times import as_times, given_times
from torchsparse_ts.data.trading import clock_of


def from_long(
    table: Any, time: Any, series: Any, values: Any, run: Any = None, absent: float | None = None
) -> pd.DataFrame:
    """A long table as one that `fit` takes, with a row for each time and a column for each series.

    Parameters
    ----------
    table : DataFrame of pandas or Polars, or Arrow table
        The names below are those of its columns, or of the levels of its index.
    time : name
    series : name, list of names, or None
        What tells the series apart. With None, each of the `values` is one series.
    values : name or list of names
        The numbers. A list gives the columns (value, series), of which `wide["sales"]` picks one value.
    run : name or list of names, optional
        What tells independent runs apart. The rows are then indexed by (run, time).
    absent : float, optional
        What a missing row stands for: NaN if its value is unknown, or 0 if nothing was counted. A number also
        fills the times that no series has. By default it is NaN, unless the rows of zeros seem left out.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> rows = pd.DataFrame({"year": [2020, 2021, 2021], "store": ["a", "a", "b"], "sales": [3, 4, 5]})
    >>> ts.from_long(rows, time="year", series="store", values="sales", absent=0).to_numpy().tolist()
    [[3.0, 0.0], [4.0, 5.0]]
    """
    if not (absent is None or isinstance(absent, Real)):
        raise ValueError(f"absent must be a number, such as 0, or NaN; got {absent!r}.")
    runs, keys, numbers = (_names(each) for each in (run, series, values))
    cells = _keyed(as_pandas(table), runs, time, keys, numbers)
    fill = np.nan if absent is None else absent
    wide = cells.unstack(keys, fill_value=fill) if keys else cells
    wide = wide.sort_index()
    if keys and not isinstance(values, list):
        wide = wide[values]
    if absent is None:
        refuse_absent_zeros(cells.to_numpy(), _completed(wide, runs, fill).size - cells.size, "The table")
        return wide
    return _completed(wide, runs, fill)


def _names(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _keyed(table: Any, runs: list[Any], time: Any, keys: list[Any], numbers: list[Any]) -> pd.DataFrame:
    """The columns `numbers` of the `table`, indexed by run, time and series, each of which comes once."""
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise TypeError(f"from_long takes a table of pandas, Polars or Arrow; got {type(table).__name__}.")
    table = pd.DataFrame(table)
    refuse_unsplit(table, "the table")
    table = table.reset_index([name for name in table.index.names if name not in [None, *table]])
    labels = [*runs, time, *keys]
    if unknown := [name for name in [*labels, *numbers] if name not in table]:
        raise ValueError(f"The table has no column {listed(unknown)}; it has {listed(table.columns)}.")
    if not numbers or len({*labels, *numbers}) < len(labels) + len(numbers):
        raise ValueError("time, series, values and run must name different columns, and values at least one.")
    table = table.dropna(how="all").copy()  # Spreadsheets leave empty rows.
    for name in labels:
        if table[name].hasnans:
            raise ValueError(f"Row {table[name].isna().idxmax()} has no '{name}'; fill it in or drop it.")
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = table[name].str.strip()  # A stray space would start a new series.
    # Many rows share a time, so each is read once.
    codes, times = pd.factorize(
        table[time].astype(object) if table[time].dtype == "category" else table[time]
    )
    read = as_times(times, f"Column '{time}'")
    table[time] = (given_times(times, f"Column '{time}'") if read is None else read)[codes]
    cells = as_table(table.set_index(labels)[numbers], "The table", allow_missing=True)
    if cells.index.has_duplicates:
        row = table[labels].iloc[[cells.index.duplicated().argmax()]].astype(str).iloc[0]
        example = ", ".join(f"{name} {label}" for name, label in row.items())
        raise ValueError(
            f"The table has more than one row for {example}. "
            "Add or average such rows with groupby, or name what tells them apart in series or run."
        )
    return cells


def _completed(wide: pd.DataFrame, runs: list[Any], fill: float) -> pd.DataFrame:
    """The `wide` table with a row of `fill` for each time that a run skips. Uneven times skip none."""
    if runs:
        return wide.groupby(runs, observed=True).apply(lambda own: _completed(own.droplevel(runs), [], fill))
    try:
        clock = clock_of(wide.index, "The table", free=False)
    except ValueError:
        return wide
    return wide.reindex(clock.filled(wide.index, "The table"), fill_value=fill)
