"""What a user knows of each series of a panel: its neighbours, its exposure, and covariates of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import instants, on_wall
from torchsparse_ts.data.foreign import as_pandas, as_timed
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import as_table, column_names, listed, refuse_cells
from torchsparse_ts.data.times import row_times


def allowed_links(links: Any, series: pd.Index) -> np.ndarray:
    """The mask (target, source) of the setting `links`, a table. Own lags are always allowed."""
    return np.eye(len(series), dtype=bool) | (neighbour_weights(links, series, "links") > 0)


def neighbour_weights(neighbours: Any, series: pd.Index, name: str = "neighbours") -> np.ndarray:
    """The weights (target, source), with rows that sum to 1 or 0, and no series its own neighbour."""
    neighbours = as_pandas(neighbours)
    if isinstance(neighbours, Mapping):
        pairs = [(str(target), str(source)) for target, sources in neighbours.items() for source in sources]
        names = series.astype(str)
        if unknown := sorted({label for pair in pairs for label in pair} - set(names)):
            raise ValueError(f"{name} names {listed(unknown)}, which the data do not have.")
        neighbours = pd.DataFrame(0.0, names, names)
        for pair in pairs:
            neighbours.loc[pair] = 1.0
    table = as_table(neighbours.toarray() if hasattr(neighbours, "toarray") else neighbours, name)
    refuse_cells(table, table.to_numpy() < 0, name, "weights must not be negative")
    labelled = isinstance(neighbours, pd.DataFrame)
    if isinstance(table.index, pd.RangeIndex) and len(table) == table.shape[1]:
        table.index = table.columns  # Rows with no names are in the order of the columns.
    rows, columns = (_places(labels, series, labelled, name) for labels in table.axes)
    weights = table.to_numpy()[np.ix_(rows, columns)] * (1 - np.eye(len(series)))
    return np.divide(weights, weights.sum(1, keepdims=True), out=np.zeros_like(weights), where=weights > 0)


@dataclass(frozen=True, eq=False)
class Exposure:
    """The exposure of each series. A row of `values` (times, series) holds from its time on.

    With no `times`, the one row always holds.
    """

    values: np.ndarray
    times: pd.Index | None = None

    @classmethod
    def of(cls, exposure: Any, data: Runs, rows: pd.Index) -> "Exposure":
        """The user's `exposure`, checked. An array with a row for each time belongs to the times `rows`."""
        exposure = as_timed(exposure)
        series = data.values.columns
        labelled = isinstance(exposure, Mapping | pd.Series | pd.DataFrame)
        given = pd.Series(exposure) if isinstance(exposure, Mapping) else exposure
        table = as_table(given, "exposure", allow_missing=True, allow_1d=True)
        if table.shape[1] == 1:
            refuse_cells(table, ~(table.to_numpy() > 0), "exposure", "it must be positive")
            return cls(table.to_numpy().T[:, _places(table.index, series, labelled, "exposure")])
        if not labelled and len(table) != len(rows):
            raise ValueError(
                f"exposure has {len(table):,} rows, and {len(rows):,} are needed: one for each time."
            )
        times = _moments(row_times(table.index, "exposure") if labelled else rows)
        rows = _moments(rows)
        table = table.set_axis(times).sort_index()
        if table.index.dtype.kind != rows.dtype.kind or table.index[0] > rows.min():
            raise ValueError(
                f"exposure must be indexed like the data, from {rows.min()} on; got {table.index[0]}."
            )
        table = table.iloc[:, _places(table.columns, series, labelled, "exposure")]
        # Where nothing was counted the exposure plays no part, and a neighbouring time's stands in.
        holding = (
            table.index.searchsorted(_moments(data.values.index.get_level_values(-1)), "right") - 1
        ).clip(0)
        counted = np.zeros(table.shape, dtype=bool)
        np.logical_or.at(counted, holding, data.values.notna().to_numpy())
        is_positive = table.to_numpy() > 0
        refuse_cells(
            table, counted & ~is_positive, "exposure", "it must be positive wherever there is a count"
        )
        return cls(table.where(is_positive).ffill().bfill().to_numpy(), table.index)

    def at(self, times: pd.Index) -> np.ndarray:
        rows = (
            np.zeros(len(times), dtype=int)
            if self.times is None
            else self.times.searchsorted(_moments(times), "right") - 1
        )
        return self.values[rows.clip(0)]


def flat_covariates(exog: Any, series: pd.Index) -> Any:
    """A dict of covariates, or columns (covariate, series), with a column "covariate[series]" for each."""
    exog = {name: as_timed(part) for name, part in exog.items()} if isinstance(exog, Mapping) else exog
    if isinstance(exog, Mapping) and all(
        isinstance(part, pd.Series | pd.DataFrame) for part in exog.values()
    ):
        parts = dict(exog)
    elif isinstance(exog, pd.DataFrame) and exog.columns.nlevels == 2:
        parts = {name: exog[name].squeeze(axis=1) for name in exog.columns.unique(0)}
    else:
        return exog
    columns = [
        part.rename(str(name))
        if isinstance(part, pd.Series)
        else part.iloc[:, _places(part.columns, series, True, f"The covariate {name!r}")].set_axis(
            [f"{name}[{each}]" for each in column_names(pd.DataFrame(columns=series))], axis=1
        )
        for name, part in parts.items()
    ]
    return pd.concat(columns, axis=1)


def _moments(times: pd.Index) -> pd.Index:
    """The `times` as wall-clock instants, so that periods and dates of any zone can be compared."""
    return on_wall(instants(times))


def _places(labels: pd.Index, series: pd.Index, labelled: bool, name: str) -> np.ndarray:
    """The position of each of the `series` among the `labels`.

    They are matched as text, since files have only that, or by place if one side has no labels.
    """
    numbered = any(each.equals(pd.RangeIndex(len(each))) for each in (labels, series))
    labels = labels.astype(str)
    wanted = series.astype(str)
    if labelled and (not numbered or wanted.isin(labels).all()):
        if labels.has_duplicates:
            raise ValueError(f"{name} names {listed(labels[labels.duplicated()])} more than once.")
        if len(absent := wanted.difference(labels)):
            raise ValueError(f"{name} has nothing for the series {listed(absent)}; it has {listed(labels)}.")
        return labels.get_indexer(wanted)
    if len(labels) != len(series):
        raise ValueError(f"{name} is for {len(labels):,} series, but the data have {len(series):,}.")
    return np.arange(len(series))
