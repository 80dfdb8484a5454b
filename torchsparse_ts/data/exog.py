"""The user's covariates, lined up in time with a series."""

from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import on_grid
from torchsparse_ts.data.tables import as_table, column_names, listed, require_columns
from torchsparse_ts.data.times import row_times


def aligned_exog(
    exog: Any, times: pd.Index, labelled: bool, fitted: pd.Index | None = None, whole: bool = True
) -> pd.DataFrame:
    """`exog` indexed by time: by label if both it and the series are `labelled`, else row for row.

    If it must be `whole`, only the first times may lack a label, as they do after a shift.
    """
    if exog is None:
        if fitted is not None and len(fitted):
            raise ValueError(f"The fit used covariates, so pass exog with the columns {list(fitted)}.")
        return pd.DataFrame(index=times)
    if fitted is not None and not len(fitted):
        raise ValueError("exog was given, but the fit used no covariates.")
    if np.isscalar(exog):
        raise ValueError(f"exog needs a row for each time; got {exog!r}. Pass a diffusion's step as dt=.")
    table = as_table(exog, "exog", allow_missing=True, allow_1d=True)
    table.columns = column_names(table, "exog")
    if fitted is not None:
        if isinstance(exog, pd.DataFrame) or table.shape[1] != len(fitted):
            require_columns(table.columns, fitted, "exog")
        table.columns = fitted
    if labelled and isinstance(exog, pd.Series | pd.DataFrame):
        index = row_times(table.index, "exog")
        if not times.isin(index).all():  # The series' own stamps may have been moved onto a grid.
            index = max(index, on_grid(index), key=lambda each: each.isin(times).sum())
        if index.isin(times).any():
            absent = times[~times.isin(index)]
            if whole and len(absent) and not (absent.max() < index.min() and index.isin(times).all()):
                raise ValueError(
                    f"exog has no row for {len(absent):,} of the series' {len(times):,} times, such as "
                    f"{listed(absent[:2])}. Correct its index; or, if those values are unknown, .reindex it."
                )
            return table.set_axis(index)
        # Plain row numbers, on either side, say nothing of time.
        if not any(labels.equals(pd.RangeIndex(len(labels))) for labels in (index, times)):
            raise ValueError(
                f"exog has none of the times from {times.min()} on; it has {index.min()} to {index.max()}."
            )
    if len(table) != len(times):
        raise ValueError(f"exog has {len(table)} rows, and {len(times)} are needed: one for each time.")
    return table.set_axis(times)
