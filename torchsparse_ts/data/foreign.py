"""Tables of Polars, Arrow and xarray become plain pandas at the door, with their names and times."""

from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd


def as_pandas(data: Any) -> Any:
    """A table or a column of another library in pandas. Anything else is returned as it is."""
    if isinstance(data, pd.Series | pd.DataFrame):
        return data
    if type(data).__module__.startswith("xarray."):
        return _from_xarray(data)
    if type(data).__module__.startswith("pyarrow.") and type(data).__name__ == "RecordBatch":
        return data.to_pandas()  # narwhals reads only Arrow's tables.
    wrapped = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    return data if wrapped is data else wrapped.to_pandas()


def as_timed(data: Any) -> Any:
    """`as_pandas` for rows in time. A table that cannot have an index is timed by its one column of dates."""
    table = as_pandas(data)
    if table is data or not isinstance(table, pd.DataFrame) or not isinstance(table.index, pd.RangeIndex):
        return table
    dated = [name for name, cells in table.items() if pd.api.types.infer_dtype(cells).startswith("date")]
    if len(dated) != 1:
        return table
    return table.set_index(pd.DatetimeIndex(table.pop(dated[0])))


def numpy_backed(index: pd.Index) -> pd.Index:
    """The `index` on NumPy's types. Only then are dates a `DatetimeIndex`, and numbers fit for arithmetic."""
    if isinstance(index.dtype, pd.ArrowDtype):
        return pd.Index(index.array.__arrow_array__().to_pandas(date_as_object=False), name=index.name)
    if index.dtype.kind in "iuf" and isinstance(index.dtype, pd.api.extensions.ExtensionDtype):
        return pd.Index(index.to_numpy(), name=index.name)
    return index


def _from_xarray(array: Any) -> Any:
    """An xarray in pandas. Its dimensions are (run, time, series), unless dates show which is the time.

    Time is then followed by the series, or lies between runs and series. If it comes first of three, the
    other two may be a map as well as runs and series, so that is refused.
    """
    if hasattr(array, "data_vars"):
        array = array.to_dataarray("series").transpose(..., "series")
    order = list(array.dims)
    dated = [name for name in order if array[name].dtype.kind == "M"]
    if len(dated) == 1 and array.ndim > 1:
        if array.ndim > 2 and order[0] == dated[0]:
            time, *others = order
            raise ValueError(
                f"The array has {others} beside its time. For a series at each of their points, pass "
                f".stack(series={others}). If {others[0]!r} counts independent runs, put it first with "
                f".transpose({others[0]!r}, {time!r}, ...)."
            )
        order.remove(dated[0])
        order.insert(-1, dated[0])
    array = array.transpose(*order)
    return array.to_pandas() if array.ndim < 3 else array.stack(row=order[:-1]).transpose().to_pandas()
