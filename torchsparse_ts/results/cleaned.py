"""The data of a series model: as given, without their recording errors, and as tensors."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, repeat
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.background.codes import coded_like, is_conventional
from torchsparse_ts.background.recording_errors import WrongCells
from torchsparse_ts.blocks.closed_slots import ClosedSlots, with_closures
from torchsparse_ts.blocks.covariates import covariate_columns
from torchsparse_ts.blocks.deterministic import Named, deterministic_terms
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.levels import categories_of
from torchsparse_ts.data.runs import Runs, each_run
from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.data.tables import as_tensor, column_names, refuse_cells
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.results.scale import Scale
from torchsparse_ts.simulate.arguments import time_steps

NO_LOGARITHM = (
    "log=True needs positive values. Write NaN if this one is unknown; fit counts with INAR; or add a "
    "constant to the series"
)
NO_WRONG_CELLS = WrongCells(
    np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0), np.zeros(0, dtype=bool)
)


@dataclass(frozen=True, eq=False)
class Layout:
    """How rows become a `Run`: `named` trends and seasons, covariates' lags, `closures` and a `scale`."""

    named: list[Named]
    covariate_lags: int = 0
    closures: list[ClosedSlots] = field(default_factory=list)
    scale: Scale | None = None


@dataclass(frozen=True, eq=False)
class CleanedData:
    """The data as `given`, the same data `clean` of their `wrong` cells, and the `run` that is fitted."""

    given: Runs
    clean: Runs
    wrong: WrongCells
    layout: Layout
    run: Run
    cleans: bool = False  # whether other data are to lose their codes too

    @classmethod
    def of(
        cls,
        given: Runs,
        layout: Layout,
        dt: Any = 1.0,
        wrong: WrongCells = NO_WRONG_CELLS,
        cleans: bool = False,
    ) -> "CleanedData":
        """The `given` data without their `wrong` cells, as a run with this `layout`."""
        clean = _without(given, wrong.row, wrong.column)
        return cls(given, clean, wrong, layout, as_run(clean, layout, dt), cleans)

    @cached_property
    def history(self) -> Runs:
        """What forecasts go on from: the data without their errors, but with the spikes that may be real."""
        is_error = ~self.wrong.is_real
        return _without(self.given, self.wrong.row[is_error], self.wrong.column[is_error])

    def without_codes(self, other: Runs) -> Runs:
        """Other data, with gaps where they hold a code."""
        if not self.cleans:
            return other
        values = self.given.values.to_numpy()[self.wrong.row, self.wrong.column]
        distinct, repeats = np.unique(values, return_counts=True)
        coded = coded_like(other.values.to_numpy(), self.clean.values.to_numpy(), distinct[repeats > 1])
        return other.without(coded) if coded.any() else other

    def last_jumps(self) -> np.ndarray:
        """How far each last value jumped, (runs, series), if that was taken for an error.

        No later row can tell such an error from the start of a new level.
        """
        row, column, expected, _ = (part[~self.wrong.is_real] for part in self.wrong)
        values = self.given.values.to_numpy()[row, column]
        changes = values - expected
        if self.run.is_log:
            changes = np.log(values / expected, out=0 * changes, where=(values > 0) & (expected > 0))
        last_rows = np.append(self.given.starts[1:], len(self.given.values)) - 1
        jumps = np.zeros((len(last_rows), self.given.values.shape[1]))
        for cell in np.flatnonzero(np.isin(row, last_rows)):
            if not is_conventional(values[cell]) and (values == values[cell]).sum() == 1:
                jumps[last_rows.searchsorted(row[cell]), column[cell]] = changes[cell]
        return jumps

    def filled_with(self, fillers: tuple[Tensor, Tensor]) -> "CleanedData":
        return replace(self, run=replace(self.run, fillers=fillers))

    @property
    def errors(self) -> pd.DataFrame:
        """The table of `outliers_`."""
        table = self.given.values
        row, column, expected, _ = (part[~self.wrong.is_real] for part in self.wrong)
        times = table.index[row].set_names([*table.index.names[:-1], "time"]).to_frame(index=False)
        return times.assign(
            series=table.columns[column], value=table.to_numpy()[row, column], expected=expected
        )


def _without(data: Runs, rows: np.ndarray, columns: np.ndarray) -> Runs:
    mask = np.zeros(data.values.shape, dtype=bool)
    mask[rows, columns] = True
    return data.without(mask) if mask.any() else data


def as_run(
    data: Runs,
    layout: Layout,
    dt: Any = 1.0,
    clock: Clock | None = None,
    run_indices: list[int] | None = None,
) -> Run:
    """The data as tensors. Trends, seasons and closures count from the origin of `clock` or of their own.

    If `dt` is None, the steps come from the index. `run_indices` numbers the runs as the fit does.
    """
    if any(item != "trend" for item in layout.named) and data.model.zone_lost:
        raise ValueError(
            "The times change their offset from UTC, and seasons need the local clock. Name its zone: "
            "pd.to_datetime(index, utc=True).tz_convert(zone)."
        )
    steps = each_run(dt, data.labels, "dt") if np.iterable(dt) else repeat(dt)
    parts = zip(data.parts, steps, run_indices or count(), strict=False)
    run = Run.joined(
        [_one_run(part, own, run_index, layout, clock or data.clock) for part, own, run_index in parts]
    )
    run = replace(run, covariate_terms=run.covariate_terms.in_categories(categories_of(data.levels)))
    if layout.scale is None:
        return with_closures(run, layout.closures)
    values = as_tensor(layout.scale.to(run.values.numpy(), data.values.index))
    run = with_closures(replace(run, values=values, is_log=layout.scale.log), layout.closures)
    refuse_cells(data.values, run.observed.isinf().numpy(), "The table", NO_LOGARITHM)
    return run


def _one_run(data: SeriesData, dt: Any, run_index: int, layout: Layout, clock: Clock) -> Run:
    """One run's data as tensors, with the covariates that the `layout` asks for."""
    index = data.values.index
    position = clock.positions(index)
    known = deterministic_terms(layout.named, position)
    given, given_terms = covariate_columns(
        data.exog.to_numpy(), list(data.exog.columns), layout.covariate_lags
    )
    return Run(
        values=as_tensor(data.values),
        covariates=as_tensor(np.column_stack([given, *known.values()])),
        steps=_steps(dt, index),
        age=torch.arange(len(index)),
        position=as_tensor(position),
        run_index=torch.full((len(index),), run_index),
        series=column_names(data.values),
        covariate_terms=given_terms + Terms.of(list(known), Group.DETERMINISTIC),
    )


def _steps(dt: Any, index: pd.Index) -> Tensor:
    if dt is None:
        return as_tensor(np.diff(Clock(index[0]).elapsed(index, "The index")))
    if isinstance(dt, str) or not (isinstance(dt, Tensor) or np.asarray(dt).dtype.kind in "iuf"):
        raise ValueError(
            f"dt must be a number, or one for each step; got {dt!r}. Without it, dates count in days."
        )
    return time_steps(dt, len(index), CPU)
