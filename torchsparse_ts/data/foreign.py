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
    """Only then do dates make a `DatetimeIndex`, and numbers allow all arithmetic."""
    if isinstance(index.dtype, pd.ArrowDtype):
        return pd.Index(index.array.__arrow_array__().to_pandas(date_as_object=False), name=index.name)
    if index.dtype.kind in "iuf" and isinstance(index.dtype, pd.api.extensions.ExtensionDtype):
        return pd.Index(index.to_numpy(), name=index.name)
    return index


def _from_xarray(array: Any) -> Any:
    """Dimensions are (run, time, series), as for any array, unless dates show which is the time."""
    if hasattr(array, "data_vars"):
        array = array.to_dataarray("series").transpose(..., "series")
    order = list(array.dims)
    dated = [name for name in order if array[name].dtype.kind == "M"]
    if len(dated) == 1 and array.ndim > 1:
        order.remove(dated[0])
        order.insert(-1, dated[0])
    array = array.transpose(*order)
    return array.to_pandas() if array.ndim < 3 else array.stack(row=order[:-1]).transpose().to_pandas()
