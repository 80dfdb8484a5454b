"""A fitted series or panel: its data, and the way from labelled rows to tensors and back."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count, repeat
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
from torchsparse_ts.design.deterministic import deterministic_terms, named_terms
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.forecast.combined import Combined
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.forecast.paths import Process, require_room, seeded
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.models.background import Described, background_facts
from torchsparse_ts.models.result import Result, rows_used
from torchsparse_ts.models.series_fit import SeriesFit, is_auto
from torchsparse_ts.simulate.arguments import time_steps

# From paths (n_paths, steps, series) and their labelled mean to a table.
Tabulate = Callable[[Tensor, Any], Any]
LIKE_STEPS = 1.25  # Runs whose usual steps are within this factor share one.
NO_EXPOSURE = "An exposure needs INAR(shared=True). For other models, pass it as a covariate."


def as_run(
    data: Runs, deterministic: Any, dt: Any = 1.0, clock: Clock | None = None, homes: list[int] | None = None
) -> Run:
    """The data with their given trends and seasons, which count from the origin of `clock` or of their own.

    If `dt` is None, the steps come from the index. `homes` numbers the runs as the fit does.
    """
    deterministic = None if is_auto(deterministic) else deterministic
    if any(item != "trend" for item in named_terms(deterministic)) and data.model.zone_lost:
        raise ValueError(
            "The times change their offset from UTC, and seasons need the local clock. Name its zone: "
            "pd.to_datetime(index, utc=True).tz_convert(zone)."
        )
    steps = each_run(dt, data.labels, "dt") if np.iterable(dt) else repeat(dt)
    parts = zip(data.parts, steps, homes or count(), strict=False)
    run = Run.joined([_one_run(*part, deterministic, clock or data.clock) for part in parts])
    return replace(run, covariate_terms=run.covariate_terms.in_blocks(blocks_of(data.levels)))


def _one_run(data: SeriesData, dt: Any, home: int, deterministic: Any, clock: Clock) -> Run:
    index = data.values.index
    position = clock.positions(index)
    known = deterministic_terms(deterministic, position)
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
    return Run(
        as_tensor(data.values),
        covariates,
        steps,
        age,
        as_tensor(position),
        torch.full_like(age, home),
        column_names(data.values),
        terms,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesResult(Result):
    """New rows are a run's usual step apart, unless they and the fitted ones were `timed` by one clock."""

    data: Runs
    # The data less their recording errors, from which forecasts start.
    cleaned: Runs | None = None
    deterministic: Any
    process: Process
    # The fit with no background, for rows whose time or run is not known.
    plain: Process
    described: Described
    found: pd.DataFrame
    calendar: dict[float, str]
    # Whether requests go to the combined predictors, which are built on first use.
    combining: bool = False
    combinations_built: dict[bool, Process] = field(default_factory=dict)
    usual_steps: list[float]
    timed: bool = False

    @classmethod
    def of(
        cls,
        data: Runs,
        run: Run,
        deterministic: Any,
        fits: SeriesFit,
        facts: dict[str, object],
        **others: Any,
    ) -> "SeriesResult":
        process, series, cleaned = fits.process, data.values.columns, others.get("cleaned") or data
        described = Described(process, run, cleaned.values)
        rows, found = _row_facts(cleaned, process), described.found()
        if isinstance(data.clock.step, pd.offsets.BaseOffset):
            rows["Time step"] = str(data.clock)
        targets = series if len(series) > 1 and process.fit.joint is None else None
        return cls(
            process.fit.joint or process.fit,
            targets,
            rows | background_facts(found, fits.calendar, len(series)) | facts,
            data=data,
            deterministic=deepcopy(deterministic),
            process=process,
            plain=fits.plain,
            described=described,
            found=found,
            calendar=fits.calendar,
            usual_steps=run.usual_steps,
            **others,
        )

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {"background_": self.found.copy()}

    def given(self, exog: Any, exposure: Any, combine: bool) -> tuple["SeriesResult", Any]:
        """The result and the covariates for a request that comes with these."""
        if exposure is not None:
            raise ValueError(NO_EXPOSURE)
        return replace(self, combining=bool(combine)), exog

    def fitted_run(self, process: Process) -> Run:
        return process.background.added_to(self.described.run)

    def combined(self, process: Process) -> Process:
        """Diffusions have no combination, and nor has a shared fit, which pools its series already."""
        if type(process) is not LagProcess or not process.fit.theta.isfinite().all():
            return process
        if (key := process is self.process) not in self.combinations_built:
            with torch.no_grad():
                self.combinations_built[key] = Combined.of(process, self.fitted_run(process))
        return self.combinations_built[key]

    def predicted(self, X: Any, exog: Any, dt: Any = None, densities: bool = False) -> Any:
        """One-step means, or log `densities`, in the form of `X`."""
        data, memory = self._like_fit(X, "X").with_exog(exog), self.process.memory
        table, (process, run) = np.full(data.values.shape, np.nan), self._placed(data, self._homes(data), dt)
        if len(table) > memory:
            table[memory:] = (process.log_densities if densities else process.one_step_means)(run).numpy().T
        table[run.age.numpy() < memory] = np.nan
        return data.as_given(np.split(table, data.starts[1:]), X)

    def drawn(
        self, steps: Any, n_paths: int, exog: Any, history: Any, random_state: int | None, tabulate: Tabulate
    ) -> Any:
        """A table of what follows each run of `history`, or of the fitted data."""
        series, generator, tables = self.data.values.columns, seeded(random_state), []
        require_room(len(steps) if isinstance(steps, pd.Index) else steps, n_paths, len(series))
        runs = (self.cleaned or self.data) if history is None else self._like_fit(history, "history")
        homes = list(range(len(runs.parts))) if history is None else self._homes(runs)
        for number, (past, covariates) in enumerate(zip(runs.parts, runs.covariates(exog), strict=True)):
            fitted = past if history is None else self.data.model
            data, future = fitted.continued(past, steps, covariates, self.process.memory, self.data.values)
            process, run = self._placed(
                replace(runs, parts=[data], labels=None), homes and [homes[number]], None, future
            )
            paths, mean = process.paths(run, len(future), n_paths, generator)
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

    def _placed(
        self, data: Runs, homes: list[int] | None, dt: Any = None, rows: pd.Index | None = None
    ) -> tuple[Process, Run]:
        """The process that suits the data, and the data as it takes them. Only `rows` may be asked for."""
        if dt is None and not (self.timed and data.clock is self.data.clock):
            dt = self._usual_step(data, homes)
        lost = homes is None and self.process.background.needs_time
        process, clock = self.plain if lost else self.process, self.data.clock
        same_kind = data.model.values.index.dtype.kind == self.data.model.values.index.dtype.kind
        run = as_run(data, self.deterministic, dt, clock if same_kind else None, homes)
        return self.combined(process) if self.combining else process, process.background.added_to(run)

    @property
    def _steps_differ(self) -> bool:
        return not self.timed and max(self.usual_steps) > LIKE_STEPS * min(self.usual_steps)

    def _usual_step(self, data: Runs, homes: list[int] | None) -> float | list[float]:
        if not self._steps_differ:
            return float(np.median(self.usual_steps))
        if homes is None:
            raise ValueError(
                "The fitted runs have different steps, and these rows belong to none of them. Pass dt if "
                "the method takes it, or fit runs that have their times in the index."
            )
        steps = [self.usual_steps[home] for home in homes]
        return steps[0] if data.labels is None else steps

    def _homes(self, data: Runs) -> list[int] | None:
        """The fitted run of each run, or None if a time or a run is needed that is not known."""
        background, by_step = self.process.background, self._steps_differ
        if not (background.needs_time or by_step):
            return [0] * len(data.parts)
        return self.data.homes_of(data, by_run=background.run_levels or by_step)

    def _like_fit(self, x: Any, name: str) -> Runs:
        data = self.data.like(x, name)
        needs_time = (
            self.deterministic is not None
            and not is_auto(self.deterministic)
            and data.clock is not self.data.clock
        )
        if needs_time and self.data.homes_of(data, by_run=False) is None:
            raise ValueError(
                f"The trend and seasons need each row's time. Index {name} like the fitted data; "
                "an array will do only after a fit to an array, and if it starts with the same rows."
            )
        return data


def _row_facts(data: Runs, process: Process) -> dict[str, object]:
    """How many rows each target used, and why the others were left out."""
    used, missing = np.atleast_1d(process.fit.n_rows.numpy()), data.values.isna().sum()
    opening = sum(min(len(part.values), process.opening) for part in data.parts)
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
