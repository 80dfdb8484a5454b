"""A series or a panel on an even time grid, and the features that its lags and covariates make."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models.basis import expanded
from torchsparse_ts.models.covariates import aligned_exog
from torchsparse_ts.models.inputs import as_tensor, require_columns
from torchsparse_ts.models.timeline import Timeline, in_time_order


@dataclass(frozen=True, eq=False)
class SeriesData:
    """`values` and `exog` share one index, with NaN in gaps. `given` is the time of each input row."""

    values: pd.DataFrame
    exog: pd.DataFrame
    timeline: Timeline
    given: pd.Index
    labelled: bool

    @classmethod
    def of(
        cls, x: Any, exog: Any, name: str, like: "SeriesData | None" = None, free: bool = False
    ) -> "SeriesData":
        """Read data for a fit, or data that must be `like` those of a fit. `free` allows uneven times."""
        values, timeline, given = on_grid(x, name, like, free)
        labelled = isinstance(x, pd.Series | pd.DataFrame)
        covariates = aligned_exog(exog, given, labelled, like and like.exog.columns)
        return cls(values, covariates.reindex(values.index), timeline, given, labelled)


def on_grid(
    x: Any, name: str, like: SeriesData | None, free: bool = False
) -> tuple[pd.DataFrame, Timeline, pd.Index]:
    table, order = in_time_order(x, name)
    if like is not None:
        labelled = isinstance(x, pd.DataFrame) and table.shape[1] > 1
        if labelled or table.shape[1] != like.values.shape[1]:
            require_columns(table.columns, like.values.columns, name)
        table.columns = like.values.columns
    same_kind = like is not None and table.index.dtype.kind == like.values.index.dtype.kind
    on_fitted_grid = like is not None and same_kind and isinstance(x, pd.Series | pd.DataFrame)
    timeline = (
        like.timeline
        if like and on_fitted_grid
        else Timeline.of(table.index, name, like.timeline.free if like else free)
    )
    return table.reindex(timeline.filled(table.index, name)), timeline, table.index[order.argsort()]


def filled(table: pd.DataFrame, device: torch.device) -> Tensor:
    """The table with its gaps bridged. Rows that touch a gap get no weight, but must hold usual numbers."""
    return as_tensor(table.ffill().bfill().fillna(0.0) if table.isna().any(axis=None) else table, device)


def lag_rows(values: Tensor, max_lag: int) -> Rows:
    """A row for each time from `max_lag` on: lag 1 of every series in `values`, then lag 2, and so on."""
    n, width = values.shape
    windows = values.flatten()[:-width].unfold(0, max_lag * width, width)
    return window_rows(windows[: n - max_lag], width)


def window_rows(windows: Tensor, width: int) -> Rows:
    """Lags from windows (n, max_lag × series) that run forward in time."""
    return Rows((windows,)) if windows.shape[1] == width else Rows((windows,), partial(_newest_first, width))


def features_of(lags: Rows, basis: Any, covariates: Tensor) -> Rows:
    terms = expanded(lags, basis)
    return terms.map(_beside, covariates) if covariates.shape[-1] else terms


def complete_windows(values: pd.DataFrame, max_lag: int) -> np.ndarray:
    """For each time from `max_lag` to one past the end, whether the `max_lag` rows before it have no gap."""
    gaps = np.concatenate([[0], values.isna().any(axis=1).to_numpy().cumsum()])
    return gaps[max_lag:] == gaps[:-max_lag]


def _newest_first(width: int, windows: Tensor) -> Tensor:
    order = torch.arange(windows.shape[1], device=windows.device).view(-1, width).flip(0).flatten()
    return windows.T.index_select(0, order).T


def _beside(terms: Tensor, covariates: Tensor) -> Tensor:
    return torch.cat([terms, covariates.expand(len(terms), -1)], -1)
