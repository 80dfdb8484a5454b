"""Cells of the future that the user knows or assumes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.data.foreign import as_timed
from torchsparse_ts.data.runs import Runs, each_run
from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.data.tables import as_table, listed
from torchsparse_ts.data.times import given_times, once_each


def known_cells(given: Any, runs: Runs, futures: list[pd.Index], series: pd.Index | None) -> Tensor | None:
    """The `given` cells on each run's future times, (runs, steps, series), with NaN where there is none.

    The `runs` may hold only some of the `series` that `given` is for.
    """
    if given is None:
        return None
    parts = zip(each_run(given, runs.labels, "given"), runs.parts, futures, strict=True)
    series = runs.values.columns if series is None else series
    return torch.from_numpy(np.stack([_on_future(*part, series) for part in parts]))


def _on_future(given: Any, data: SeriesData, future: pd.Index, series: pd.Index) -> np.ndarray:
    """One run's `given` cells. Labelled rows are placed by their time, and others start at the first step."""
    given = pd.DataFrame(given) if isinstance(given, Mapping) else as_timed(given)
    is_labelled = isinstance(given, pd.Series | pd.DataFrame)
    table = as_table(given, "given", allow_missing=True, allow_1d=True)
    table.columns = table.columns.to_flat_index()
    if table.shape[1] == len(series) and (not is_labelled or len(series) == 1):
        table.columns = series
    if not is_labelled and table.shape[1] != len(series):
        raise ValueError(f"given needs a column for each of the {len(series)} series, or columns with names.")
    if len(unknown := table.columns.difference(series, sort=False)):
        raise ValueError(f"given has {listed(unknown)}, but the series are {listed(series)}.")

    if not is_labelled or table.index.equals(pd.RangeIndex(len(table))):
        if len(table) > len(future):
            raise ValueError(f"given has {len(table)} rows, but the forecast has {len(future)} steps.")
        times = future[: len(table)]
    else:
        times = data.clock.adopted(given_times(table.index, "given", data.clock.in_days), "given")
    if isinstance(future, pd.PeriodIndex) and isinstance(times, pd.DatetimeIndex):
        times = times.to_period(future.freq)
    table = table.set_axis(once_each(times, "given")).dropna(how="all")
    if len(outside := table.index.difference(future)):
        raise ValueError(
            f"given has values for {listed(outside)}, but the forecast runs from {future[0]} to "
            f"{future[-1]}. Ask for more steps, or pass earlier rows as history."
        )
    return table.reindex(index=future, columns=data.values.columns).to_numpy(float)
