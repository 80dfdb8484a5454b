"""One run of a series or a panel, or several independent ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.foreign import as_timed
from torchsparse_ts.data.levels import Levels, levels_of, with_indicators
from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.data.tables import listed, refuse_unsplit
from torchsparse_ts.data.times import LOOKS_LIKE_A_DATE, as_times

Labelled: TypeAlias = pd.Series | pd.DataFrame


@dataclass(frozen=True, eq=False)
class Runs:
    """The `parts` of the data, one for each run. Their `labels` are None if the data came as one run.

    `levels` are those of the categorical covariates.
    """

    parts: list[SeriesData]
    labels: pd.Index | None
    levels: Levels

    @classmethod
    def of(cls, x: Any, exog: Any, name: str, **reading: bool) -> "Runs":
        """The user's data `x` and `exog`, checked and timed. The longest run sets the step and the names."""
        if isinstance(x, Runs):
            return x
        refuse_long(x, name)
        given, labels = split(x, name)
        covariates = each_run(exog, labels, "exog")
        tables = [part for part in covariates if isinstance(part, Labelled)]
        levels = levels_of(pd.concat(tables), "exog") if tables else {}
        covariates = [with_indicators(part, levels, "exog") for part in covariates]
        longest = 0 if labels is None else int(np.argmax([len(part) for part in given]))
        model = SeriesData.of(given[longest], covariates[longest], _named(name, labels, longest), **reading)
        parts = [
            model
            if run == longest
            else model.like(part, _named(name, labels, run)).with_exog(covariates[run])
            for run, part in enumerate(given)
        ]
        return cls(parts, labels, levels)

    def like(self, x: Any, name: str) -> "Runs":
        """Other data with these series, and so far no covariates."""
        if isinstance(x, Runs):
            return x
        refuse_long(x, name)
        given, labels = split(x, name)
        parts = [self.model.like(part, _named(name, labels, run)) for run, part in enumerate(given)]
        return replace(self, parts=parts, labels=labels)

    def only(self, runs: slice) -> "Runs":
        return replace(
            self, parts=self.parts[runs], labels=self.labels if self.labels is None else self.labels[runs]
        )

    def columns(self, span: slice) -> "Runs":
        """These runs with only the series in the `span`."""
        return replace(self, parts=[replace(part, values=part.values.iloc[:, span]) for part in self.parts])

    def index_of(self, times: list[pd.Index]) -> pd.Index:
        """The `times` of each run, under the runs' labels."""
        if self.labels is None:
            return times[0]
        labels = self.labels.repeat([len(own) for own in times])
        levels = [labels.get_level_values(level) for level in range(labels.nlevels)]
        return pd.MultiIndex.from_arrays([*levels, times[0].append(times[1:])])

    def covariates(self, exog: Any) -> list[Any]:
        parts = each_run(exog, self.labels, "exog")
        return [part if part is None else with_indicators(part, self.levels, "exog") for part in parts]

    def with_exog(self, exog: Any) -> "Runs":
        pairs = zip(self.parts, self.covariates(exog), strict=True)
        return replace(self, parts=[part.with_exog(own) for part, own in pairs])

    def run_indices_of(self, other: "Runs", by_run: bool) -> list[int] | None:
        """Which of these runs each of the `other`'s is, or None if the time of one is not known.

        Row numbers from 0 tell the time only if the rows start as those of a run here do. Unless the runs
        matter `by_run`, any will serve for rows with real labels.
        """
        starts: dict[bytes, list[int]] = {}
        for number, part in enumerate(self.parts):
            starts.setdefault(part.values.to_numpy()[0].tobytes(), []).append(number)
        run_indices = []
        for number, part in enumerate(other.parts):
            alike = starts.get(part.values.to_numpy()[0].tobytes(), [])
            run_index = next((run for run in alike if part.starts_as(self.parts[run])), None)
            if run_index is None and part.clock is self.clock and not part.is_numbered_from_zero:
                run_index = self._run_named(other.labels, number) if by_run else 0
            run_indices.append(run_index)
        return None if None in run_indices else run_indices  # type: ignore[return-value]

    def _run_named(self, labels: pd.Index | None, number: int) -> int | None:
        if labels is None or self.labels is None or isinstance(labels, pd.RangeIndex):
            return None  # The places of runs in a list do not name them.
        return self.labels.get_loc(labels[number]) if labels[number] in self.labels else None

    def without(self, cells: np.ndarray) -> "Runs":
        """These runs with NaN in the `cells`, a mask shaped like `values`."""
        pairs = zip(self.parts, np.split(cells, self.starts[1:]), strict=True)
        return replace(self, parts=[replace(part, values=part.values.mask(own)) for part, own in pairs])

    @cached_property
    def model(self) -> SeriesData:
        return max(self.parts, key=lambda part: len(part.given))

    @property
    def clock(self) -> Clock:
        return self.model.clock

    @cached_property
    def values(self) -> pd.DataFrame:
        return self.joined([part.values for part in self.parts])

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(part.values) for part in self.parts[:-1])])

    def joined(self, tables: list[Any]) -> Any:
        """A table for each run as one, under the runs' labels."""
        return (
            tables[0] if self.labels is None else pd.concat(tables, keys=self.labels, names=self.labels.names)
        )

    def as_given(self, values: np.ndarray, x: Any) -> Any:
        """An array shaped like `values`, in the form and the order of the `x` that was read."""
        x = as_timed(x)
        by_run = zip(self.parts, np.split(values, self.starts[1:]), split(x, "X")[0], strict=True)
        parts = [run.as_given(*own) for run, *own in by_run]
        if self.labels is None:
            return parts[0]
        if isinstance(x, Labelled):
            rows = np.argsort(_run_codes(x)[0], stable=True)
            return pd.concat(parts).iloc[rows.argsort()].set_axis(x.index)
        if isinstance(x, Mapping):
            return dict(zip(x, parts, strict=True))
        return parts if isinstance(x, list | tuple) else np.stack(parts)


def refuse_long(x: Any, name: str) -> None:
    """Refuse a table in which a time repeats, once for each label in a column, and name the call to make."""
    table = as_timed(x)
    if not isinstance(table, pd.DataFrame) or table.index.nlevels > 1 or table.columns.has_duplicates:
        return
    labelling = [label for label, kind in table.dtypes.items() if kind.kind not in "biuf"]
    if table.index.has_duplicates and table.index.name not in [None, *table]:
        labelling.insert(0, table.index.name)
        table = table.reset_index()
    for time in labelling:
        first = table[time].iloc[:1]
        is_time = time == as_timed(x).index.name or first.astype(str).str.contains(r"\d{4}|\d:\d").any()
        if not is_time or table[time].is_unique:
            continue
        others = table.drop(columns=time)
        for series in others.nunique().sort_values(kind="stable").index:
            values = others.drop(columns=series).select_dtypes("number").columns.tolist()
            if values and not table.duplicated([time, series]).any():
                values = values if len(values) > 1 else values[0]
                raise ValueError(
                    f"{name} looks like a long table, with a row for each '{series}' and '{time}'. Make it "
                    f"wide with ts.from_long({name}, time={time!r}, series={series!r}, values={values!r}). "
                    f"For independent runs of one process, pass series=None, run={series!r}."
                )


def split(x: Any, name: str) -> tuple[list[Any], pd.Index | None]:
    """The runs and their labels. Data that are one run have no labels."""
    x = as_timed(x)
    refuse_unsplit(x, name)
    if isinstance(x, Labelled) and x.index.nlevels > 1:
        return _by_index(x, name)
    if isinstance(x, Mapping) and len(x):
        tables = [as_timed(part) for part in x.values()]
        if all(np.ndim(table) == 2 for table in tables):
            return tables, pd.Index(list(x), name="run")
    if isinstance(x, np.ndarray | torch.Tensor) and x.ndim == 3 and len(x):
        return list(x), pd.RangeIndex(len(x), name="run")
    if isinstance(x, list | tuple) and len(x) and _lists_runs(x, name):
        return [as_timed(part) for part in x], pd.RangeIndex(len(x), name="run")
    return [x], None


def _lists_runs(items: list[Any] | tuple[Any, ...], name: str) -> bool:
    """Whether the items are runs, and not the rows of one."""
    first = as_timed(items[0])
    if not np.ndim(first):
        return False
    if isinstance(first, Labelled) or np.ndim(first) == 2 or len({np.shape(item) for item in items}) > 1:
        return True
    if isinstance(first, list | tuple):
        return False
    raise ValueError(
        f"{name} is a list of {len(items):,} vectors of length {len(first):,}, which may be rows or runs. "
        f"For one panel with a row for each, pass np.array({name}). For a run of one series from each, pass "
        f"np.array({name})[:, :, None]. For a series from each, pass np.column_stack({name})."
    )


def _by_index(table: Labelled, name: str) -> tuple[list[Any], pd.Index]:
    """The runs of a `table` that is indexed by (run, time), and their labels."""
    last = table.index.get_level_values(-1).unique().dropna()
    last = last.astype(object) if isinstance(last, pd.CategoricalIndex) else last
    if as_times(last, name) is None and not any(LOOKS_LIKE_A_DATE.search(str(label)) for label in last):
        raise ValueError(
            f"An index with several levels must be (run, time), and the last level of {name} has "
            f"{listed(last)}. If these are series, give each a column, with ts.from_long or .unstack(). If "
            "they are runs, use .swaplevel(). If they are times, number them."
        )
    codes, labels = _run_codes(table)
    run_levels = list(range(table.index.nlevels - 1))
    parts = [part.droplevel(run_levels) for _, part in table.groupby(codes)]
    if max(map(len, parts), default=0) <= 1 or table.index.levels[0].dtype.kind == "M":
        raise ValueError(
            "An index with several levels must be (run, time). For a time and a series, use ts.from_long "
            "or .unstack(); for a time and a run, .swaplevel(); for parts of one date, combine them."
        )
    return parts, labels


def each_run(values: Any, labels: pd.Index | None, name: str) -> list[Any]:
    """An argument that goes with the data: matched by label, by position, or the same for every run."""
    values = as_timed(values)
    if labels is None or values is None or np.isscalar(values):
        return [values] * (1 if labels is None else len(labels))
    if isinstance(values, Labelled) and values.index.nlevels == 1:
        return [values] * len(labels)
    if isinstance(values, Labelled | Mapping):
        parts, own = split(values, name)
    else:
        parts = [as_timed(part) for part in values]
        own = None
    if own is not None and (labels.isin(own)).all():
        return [parts[position] for position in own.get_indexer(labels)]
    if own is not None or len(parts) != len(labels):
        raise ValueError(f"{name} needs a part for each of the {len(labels)} runs, in the data's form.")
    return parts


def _run_codes(table: Labelled) -> tuple[np.ndarray, pd.Index]:
    """The number of each row's run, in order of appearance, and the runs' labels."""
    runs = table.index.droplevel(-1)
    codes, labels = runs.factorize()
    if (codes < 0).any():
        raise ValueError(f"Row {codes.argmin()} has no run label; fill it in or drop the row.")
    return codes, labels.set_names([name or "run" for name in runs.names])


def _named(name: str, labels: pd.Index | None, run: int) -> str:
    return name if labels is None else f"{name} (run {labels[run]})"
