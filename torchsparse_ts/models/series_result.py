"""A fitted series or panel: its data, and the way from labelled rows to tensors and back."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.levels import blocks_of
from torchsparse_ts.data.runs import Runs, each_run
from torchsparse_ts.data.series import SeriesData, labelled
from torchsparse_ts.data.tables import MAX_LISTED_NAMES, as_tensor, column_names
from torchsparse_ts.design.deterministic import deterministic_terms
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.forecast.paths import Process, require_room, seeded
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.models.result import Result, rows_used
from torchsparse_ts.simulate.arguments import time_steps

# From paths (n_paths, steps, series) and their labelled mean to a table.
Tabulate = Callable[[Tensor, Any], Any]


def as_run(data: Runs, deterministic: Any, dt: Any = 1.0, clock: Clock | None = None) -> Run:
    """The data with their trends and seasons, which count from the origin of `clock` or of their own.

    If `dt` is None, the steps come from the index.
    """
    if deterministic not in (None, "trend") and data.model.zone_lost:
        raise ValueError(
            "The times change their offset from UTC, and seasons need the local clock. Name its zone: "
            "pd.to_datetime(index, utc=True).tz_convert(zone)."
        )
    parts = zip(data.parts, each_run(dt, data.labels, "dt") if np.iterable(dt) else repeat(dt), strict=False)
    run = Run.joined([_one_run(part, deterministic, steps, clock or data.clock) for part, steps in parts])
    return replace(run, covariate_terms=run.covariate_terms.in_blocks(blocks_of(data.levels)))


def _one_run(data: SeriesData, deterministic: Any, dt: Any, clock: Clock) -> Run:
    index = data.values.index
    known = {} if deterministic is None else deterministic_terms(deterministic, clock.positions(index))
    terms = Terms.of(list(data.exog.columns), Group.EXOG) + Terms.of(list(known), Group.DETERMINISTIC)
    covariates = as_tensor(np.column_stack([data.exog, *known.values()]))
    if dt is None:
        steps = as_tensor(np.diff(Clock(index[0]).elapsed(index, "The index")))
    elif isinstance(dt, str) or not (isinstance(dt, Tensor) or np.asarray(dt).dtype.kind in "iuf"):
        raise ValueError(
            f"dt must be a number, or one for each step; got {dt!r}. Without it, dates count in days."
        )
    else:
        steps = time_steps(dt, len(index), CPU)
    age = torch.arange(len(index))
    return Run(as_tensor(data.values), covariates, steps, age, column_names(data.values), terms)


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesResult(Result):
    """New rows are `usual_step` apart, unless they and the fitted ones were `timed` by one clock."""

    data: Runs
    # The data less their recording errors, from which forecasts start.
    cleaned: Runs | None = None
    deterministic: Any
    process: Process
    usual_step: float = 1.0
    timed: bool = False

    @classmethod
    def of(
        cls, data: Runs, deterministic: Any, process: Process, facts: dict[str, object], **others: Any
    ) -> "SeriesResult":
        fit, series = process.fit, data.values.columns
        rows = _row_facts(others.get("cleaned") or data, process)
        if isinstance(data.clock.step, pd.offsets.BaseOffset):
            rows["Time step"] = str(data.clock)
        targets = series if len(series) > 1 else None
        return cls(
            fit,
            targets,
            rows | facts,
            data=data,
            deterministic=deepcopy(deterministic),
            process=process,
            **others,
        )

    def predicted(self, X: Any, exog: Any, dt: Any = None) -> Any:
        data, memory = self._like_fit(X, "X").with_exog(exog), self.process.memory
        means, run = np.full(data.values.shape, np.nan), self._as_run(data, dt)
        if len(means) > memory:
            means[memory:] = self.process.one_step_means(run).numpy().T
        means[run.age.numpy() < memory] = np.nan
        return data.as_given(np.split(means, data.starts[1:]), X)

    def drawn(
        self, steps: Any, n_paths: int, exog: Any, history: Any, random_state: int | None, tabulate: Tabulate
    ) -> Any:
        """A table of what follows each run of `history`, or of the fitted data."""
        series, generator, tables = self.data.values.columns, seeded(random_state), []
        require_room(len(steps) if isinstance(steps, pd.Index) else steps, n_paths, len(series))
        runs = (self.cleaned or self.data) if history is None else self._like_fit(history, "history")
        for past, covariates in zip(runs.parts, runs.covariates(exog), strict=True):
            fitted = past if history is None else self.data.model
            data, future = fitted.continued(past, steps, covariates, self.process.memory)
            run = self._as_run(replace(runs, parts=[data], labels=None))
            paths, mean = self.process.paths(run, len(future), n_paths, generator)
            tables.append(tabulate(paths, labelled(mean.numpy(), future, series)))
        return runs.joined(tables)

    def by_time(self, values: Tensor) -> pd.DataFrame:
        """A value for each fitted row of each target, as a table."""
        fitted = self.data.values
        return pd.DataFrame(
            np.atleast_2d(values.numpy()).T, fitted.index[self.process.memory :], fitted.columns
        )

    @property
    def has_history(self) -> np.ndarray:
        """Which rows of `by_time` do not begin a run."""
        memory = self.process.memory
        return np.concatenate([np.arange(len(part.values)) for part in self.data.parts])[memory:] >= memory

    def _as_run(self, data: Runs, dt: Any = None) -> Run:
        if dt is None and not (self.timed and data.clock is self.data.clock):
            dt = self.usual_step
        return as_run(data, self.deterministic, dt, self.data.clock)

    def _like_fit(self, x: Any, name: str) -> Runs:
        data, fitted = self.data.like(x, name), self.data.values
        needs_time = self.deterministic is not None and data.clock is not self.data.clock
        if needs_time and not fitted.iloc[: len(data.values)].equals(data.values.iloc[: len(fitted)]):
            raise ValueError(
                f"The trend and seasons need each row's time. Index {name} like the fitted data; "
                "an array will do only after a fit to an array, and if it starts with the same rows."
            )
        return data


def _row_facts(data: Runs, process: Process) -> dict[str, object]:
    """How many rows each target used, and why the others were left out."""
    used, missing = np.atleast_1d(process.fit.n_rows.numpy()), data.values.isna().sum()
    opening = sum(min(len(part.values), process.memory) for part in data.parts)
    facts: dict[str, object] = {} if data.labels is None else {"Runs": f"{len(data.parts):,}"}
    facts |= rows_used(process.fit)
    if np.ptp(used):
        fewest = used.argsort(stable=True)[:MAX_LISTED_NAMES]
        each = ", ".join(f"'{missing.index[series]}' {used[series]:,}" for series in fewest)
        facts["Rows used"] = (
            f"{facts['Rows used']}: {each}{'; the rest in n_obs_' * (len(used) > len(fewest))}"
        )
    facts["Rows with no history"] = f"{opening:,}"
    if lost := len(data.values) - opening - int(used.min()):
        where = f", most in '{missing.idxmax()}'" if missing.max() > missing.min() else ""
        facts["Rows lost to gaps"] = f"{'up to ' * bool(np.ptp(used))}{lost:,}{where}"
    return facts
