"""A fitted series or panel, and the way from labelled rows to its predictions and back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.given import known_cells
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.series import labelled
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.forecast.paths import Process, add_doubt, require_room, seeded
from torchsparse_ts.forecast.seasons import period_of
from torchsparse_ts.linalg.rows import CACHED_ELEMENTS
from torchsparse_ts.links.factors import HiddenFactors
from torchsparse_ts.links.granger import granger_tests
from torchsparse_ts.links.group_tests import p_values
from torchsparse_ts.links.panel import Panel
from torchsparse_ts.results.background import SeriesBackground, background_facts, background_table
from torchsparse_ts.results.cleaned import CleanedData, as_run
from torchsparse_ts.results.result import Facts, Result
from torchsparse_ts.results.scale import Scale
from torchsparse_ts.results.series_facts import factor_facts, outlier_facts, row_facts, twin_facts
from torchsparse_ts.results.warning import warn

# From paths (n_paths, runs, steps, series) and their labelled mean to a table.
Tabulate = Callable[[Tensor, Any], Any]
TWIN_CORRELATION = 0.995  # of the changes of two series, which rounding alone keeps from 1
STACKED_NOTE = (
    "The runs have dates in common, and were fitted as independent records of one series. If they are "
    "different series, give each a column with ts.from_long."
)
NO_EXPOSURE = "An exposure needs INAR(shared=True). For other models, pass it as a covariate."


@dataclass(frozen=True, eq=False)
class Request:
    """What comes with the rows that a user asks about, and whether the combined predictor is to answer."""

    exog: Any = None
    exposure: Any = None
    dt: Any = None
    combine: bool = False
    given: Any = None
    series: pd.Index | None = None  # that `given` is for, if a result holds only some of them


@dataclass(frozen=True, eq=False)
class SeriesResult(Result):
    """The `process` that was fitted to the `data`.

    The `plain` one has no background, and serves rows whose time or run is not known. `calendar` names the
    periods that the data's dates suggest. A drift of the user's own is fitted as it was written. If a
    background was found beside it, the result with that is `searched`, and serves the tests of links. Those
    allow for `n_factors` hidden factors, if the user set their number.
    """

    data: CleanedData
    process: Process
    plain: Process
    calendar: dict[float, str]
    searched: "SeriesResult | None" = field(default=None, kw_only=True)
    n_factors: int | None = field(default=None, kw_only=True)

    def as_written(self) -> Self:
        """This result without the background that was found, which it keeps as `searched`."""
        return self if self.process is self.plain else replace(self, process=self.plain, searched=self)

    @property
    def fit(self) -> DesignFit:
        return self.process.estimate

    @property
    def series(self) -> pd.Index:
        return self.data.given.values.columns

    @property
    def targets(self) -> pd.Index | None:
        has_own_parameters = len(self.series) > 1 and self.process.fit.joint is None
        return self.series if has_own_parameters else None

    @cached_property
    def background(self) -> SeriesBackground:
        return SeriesBackground(
            self.process.background_in_use,
            self.data.run,
            self.data.clean.values,
            self.data.layout,
            self.calendar,
        )

    @cached_property
    def period(self) -> int:
        """The steps in the shortest season, or 1."""
        return period_of(self.data.run, self.calendar, self.process.memory)

    def facts(self) -> Facts:
        """The summary's first lines: the rows that were used, and what was found in them."""
        facts = row_facts(self.data.clean, self.process)
        if isinstance(self.data.given.clock.step, pd.offsets.BaseOffset):
            facts["Time step"] = str(self.data.given.clock)
        if self.data.run.is_log:
            facts["Scale"] = "logarithms, to which all coefficients and sizes refer"
        facts |= background_facts(self.background.findings, len(self.series))
        if len(self.series) > 1 and any(self.terms.sources):
            facts |= factor_facts((self.searched or self).hidden_factors, self.series)
        return facts | twin_facts(self.twins, self.series) | outlier_facts(self.data)

    def notes(self) -> list[str]:
        """Advice on runs that may be series, and on a background that a user's drift lacks."""
        runs = self.data.given
        are_stacked = len(self.series) == 1 and len(runs.parts) > 1 and runs.clock.in_days
        notes = (
            [STACKED_NOTE] if are_stacked and runs.values.index.get_level_values(-1).has_duplicates else []
        )
        if self.searched is None or not (findings := self.searched.background.findings):
            return notes
        facts = background_facts(findings, len(self.series))
        found = "; ".join(f"{kind.lower()}, {line}" for kind, line in facts.items())
        advice = "To fit that too, pass deterministic='search'."
        return [*notes, f"The residuals hold more than your drift has ({found}). {advice}"]

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {
            "background_": background_table(self.background.findings),
            "outliers_": self.data.errors,
            "inputs_": self.inputs(),
        }

    @cached_property
    def twins(self) -> np.ndarray:
        """(series, series): the pairs of which one is the other in another unit."""
        values = self.data.run.filled().values.to(self.fit.work_device)
        unit = torch.nn.functional.normalize((values - values.mean(0)).diff(dim=0), dim=0, eps=1e-300)
        return ((unit.T @ unit).abs() > TWIN_CORRELATION).cpu().fill_diagonal_(False).numpy()

    @property
    def allowed_links(self) -> np.ndarray:
        """The mask (target, source) of the setting `links`."""
        return self.terms.allowed_links(len(self.series))

    @cached_property
    def hidden_factors(self) -> HiddenFactors:
        """The common causes of the series' surprises, which the tests of links allow for."""
        run = self.fitted_run(self.process)
        memory = self.process.memory
        surprises = run.values[memory:].T - self.process.one_step_means(run)
        surprises = surprises.nan_to_num(0.0, 0.0, 0.0) * run.usable(memory)
        return HiddenFactors.of(surprises, self.n_factors)

    @cached_property
    def pair_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """F and the p-value (target, source) of all of each source's terms."""
        if self.searched is not None:
            return self.searched.pair_tests
        tests = granger_tests(self.fit, self.data.run, self.process.memory, self.hidden_factors)
        tests[torch.from_numpy(self.twins)] = torch.nan
        return tests[..., 0].numpy(), p_values(tests)

    @cached_property
    def link_p_values(self) -> np.ndarray:
        """(target, terms): for each selected link between two series, that of `links`' test; else 0."""
        found = np.zeros(self.listed.shape)
        if self.targets is not None:
            wanted = self.fit.active & torch.from_numpy(self.terms.group < Group.EXOG) & ~self.terms.own
            panel = Panel.of(self.fit, self.data.run, self.process.memory, self.hidden_factors)
            tests = panel.term_tests(wanted)
            found[wanted.numpy()] = np.nan_to_num(p_values(tests), nan=1.0)
            found[:, : self.terms.n_main][self.twins[:, self.terms.source[: self.terms.n_main]]] = 1.0
        return found

    def fitted_run(self, process: Process) -> Run:
        return process.background.added_to(self.data.run)

    def combines(self, asked: bool | None = None) -> bool:
        """Whether forecasts are combined. By default, those of a user's own model are its own paths."""
        drift = self.fit.design.drift
        is_mean = drift.loss.is_quasi_likelihood and not isinstance(drift, Recursion)
        if asked and not is_mean:
            raise ValueError("combine=True averages means, and would lose your law, loss or state.")
        return drift.has_intercept and is_mean if asked is None else asked

    def combined(self, process: Process, in_time: bool = True) -> Process:
        """The predictor that stands for `process` in forecasts, of rows that are placed `in_time` or not."""
        return process

    def predicted(self, X: Any, request: Request, densities: bool = False) -> Any:
        """One-step means, or log `densities`, in the form of `X`."""
        data = self.data.given.like(X, "X")
        return data.as_given(self.one_step(data, request, densities), X)

    def one_step(self, data: Runs, request: Request, densities: bool) -> np.ndarray:
        """The means or log `densities` of `predicted`, shaped like the values of the `data`."""
        data = self._like_fit(data, "X").with_exog(self._covariates(request))
        run_indices = self._run_indices(data)
        process = self._process_for(run_indices)
        run = self._run_for(process, data, run_indices, request, data.model.given)
        process = self.combined(process, self._in_time(data)) if request.combine else process
        table = np.full(data.values.shape, np.nan)
        if len(table) > process.memory:
            answer = process.log_densities if densities else process.one_step_means
            table[process.memory :] = answer(run).numpy().T
            if scale := self.data.layout.scale:
                table = _in_units(table, scale, process, run, data.values.index, densities)
        if run.closed is not None:
            closed = run.closed.numpy()
            known = np.where(data.values == closed, 0.0, -np.inf) if densities else closed
            known[densities & data.values.isna().to_numpy()] = np.nan
            table = np.where(np.isnan(closed), table, known)
        table[run.age.numpy() < process.memory] = np.nan
        return table

    def drawn(
        self,
        steps: Any,
        n_paths: int,
        request: Request,
        history: Any,
        random_state: int | None,
        tabulate: Tabulate,
    ) -> Any:
        """A table of what follows each run of `history`, or of the fitted data."""
        count = len(steps) if isinstance(steps, pd.Index) else steps
        require_room(count, n_paths, len(self.series))
        runs = self.data.history if history is None else self._like_fit(history, "history")
        run_indices = list(range(len(runs.parts))) if history is None else self._run_indices(runs)
        process = self._process_for(run_indices)
        if request.combine:
            process = self.combined(process, history is None or self._in_time(runs))
        continued = [
            (past if history is None else self.data.given.model).continued(
                past, steps, exog, process.memory, process.history_rows, self.data.given.values
            )
            for past, exog in zip(runs.parts, runs.covariates(self._covariates(request)), strict=True)
        ]
        runs = replace(runs, parts=[rows for rows, _ in continued])
        futures = [future for _, future in continued]
        given = known_cells(request.given, runs, futures, request.series)
        jumps = as_tensor(self.data.last_jumps()) if history is None else torch.zeros(len(futures))
        generator = seeded(random_state)
        tables = []
        for span in self._batches(len(futures), n_paths * (process.memory + 1), request):
            batch = runs.only(span)
            run = self._run_for(process, batch, run_indices and run_indices[span], request, futures[span][0])
            origins = Origins.of(run, count, history is not None, None if given is None else given[span])
            index = batch.index_of(futures[span])
            paths, mean = self._paths(process, origins, index, n_paths, jumps[span], generator)
            means = origins.with_closures(mean).flatten(0, 1).numpy()
            tables.append(tabulate(origins.with_closures(paths), labelled(means, index, self.series)))
        return pd.concat(tables)

    def labelled_states(self, states: Tensor, names: list[str]) -> Any:
        """The `states` (..., n, s) by time, with a column for each of any targets and each of the `names`."""
        times = self.data.given.values.index[self.process.memory :]
        columns = names if self.targets is None else pd.MultiIndex.from_product([self.targets, names])
        table = pd.DataFrame(states.movedim(-2, 0).flatten(1).numpy(), times, columns)
        return table[self.has_history].squeeze(axis=1)

    def _paths(
        self,
        process: Process,
        origins: Origins,
        times: pd.Index,
        n_paths: int,
        jumps: Tensor,
        generator: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """The paths from the `origins` through the future `times`, and their mean, in the data's units."""
        scale, given = self.data.layout.scale, origins.given
        if scale and given is not None:
            scaled = as_tensor(scale.to(given.flatten(0, 1).numpy(), times))
            if scaled.isinf().any():
                raise ValueError("With log=True, the values in given must be positive.")
            origins = replace(origins, given=scaled.view_as(given))
        paths, mean = process.paths(origins, n_paths, generator)
        if jumps.any():
            add_doubt(paths, jumps, process.fit.family, given)
        if not scale:
            return paths, mean
        in_units = scale.forecasts(paths.flatten(1, 2), mean.flatten(0, 1), times, generator)
        paths, mean = (part.unflatten(-2, mean.shape[:2]) for part in in_units)
        return (
            (paths, mean)
            if given is None
            else (paths.where(given.isnan(), given), mean.where(given.isnan(), given))
        )

    def by_time(self, values: Tensor) -> pd.DataFrame:
        """A value for each fitted row of each target, as a table."""
        times = self.data.given.values.index[self.process.memory :]
        return pd.DataFrame(np.atleast_2d(values.numpy()).T, times, self.series)

    @property
    def has_history(self) -> np.ndarray:
        """Which rows of `by_time` do not begin a run."""
        memory = self.process.memory
        return self.data.run.age[memory:].numpy() >= memory

    def _batches(self, n_runs: int, rows_each: int, request: Request) -> list[slice]:
        """Spans of so few runs that a step stays in cache; of one run, if each has its own exposure."""
        at_once = max(1, CACHED_ELEMENTS // (rows_each * len(self.series))) if request.exposure is None else 1
        return [slice(start, start + at_once) for start in range(0, n_runs, at_once)]

    def inputs(self) -> np.ndarray:
        """A mask of the features that the mean depends on, less the background's, which come last."""
        used = self.process.fit.fitted.columns.numpy()
        is_background = self.terms.group[: len(self.terms) - self.fit.has_intercept] == Group.BACKGROUND
        return used[..., : used.shape[-1] - is_background.sum() // self.fit.design.drift.outputs]

    def _covariates(self, request: Request) -> Any:
        if request.exposure is not None:
            raise ValueError(NO_EXPOSURE)
        return request.exog

    def _steps(self, data: Runs, run_indices: list[int] | None, request: Request) -> Any:
        """The time between the rows, as `as_run` takes it."""
        return 1.0

    def _process_for(self, run_indices: list[int] | None) -> Process:
        """The fitted process; or, with a warning, the plain one for rows whose time or run is unknown."""
        if run_indices is not None or not self._needs_time:
            return self.process
        warn(
            "These rows have no known time or run, so they are predicted without the seasons, trends and "
            "levels in background_. Index them like the fitted data.",
            UserWarning,
        )
        return self.plain

    def _run_for(
        self, process: Process, data: Runs, run_indices: list[int] | None, request: Request, asked: pd.Index
    ) -> Run:
        """The data as the `process` takes them, for the `asked` times."""
        steps = self._steps(data, run_indices, request)
        fitted = self.data.given
        same_kind = data.model.values.index.dtype.kind == fitted.model.values.index.dtype.kind
        clock = fitted.clock if same_kind else None
        layout = self.data.layout if run_indices is not None else replace(self.data.layout, closures=[])
        return process.background.added_to(as_run(data, layout, steps, clock, run_indices))

    def _in_time(self, data: Runs) -> bool:
        return self.data.given.run_indices_of(data, by_run=False) is not None

    @property
    def has_named_times(self) -> bool:
        """Whether the user asked for terms that depend on time. No fit without them can stand in."""
        return bool(self.data.layout.named)

    @property
    def _needs_time(self) -> bool:
        return self.process.background.needs_time or bool(self.data.layout.closures)

    def _run_indices(self, data: Runs) -> list[int] | None:
        """The fitted run of each run, or None if a time or a run is needed that is not known."""
        if not self._needs_time:
            return [0] * len(data.parts)
        return self.data.given.run_indices_of(data, by_run=self.process.background.run_levels)

    def _like_fit(self, x: Any, name: str) -> Runs:
        """Other data `x` with the fitted series, without their codes. Their time may have to be known."""
        fitted = self.data.given
        data = fitted.like(x, name)
        if data.clock is not fitted.clock and not self._in_time(data) and self.has_named_times:
            raise ValueError(
                f"Your trend, seasons or blocks need each row's time. Index {name} like the fitted data; "
                "an array will do only after a fit to an array, and if it starts with the same rows."
            )
        return self.data.without_codes(data)


def _in_units(
    table: np.ndarray, scale: Scale, process: Process, run: Run, times: pd.Index, densities: bool
) -> np.ndarray:
    """A `table` (T, series) of one-step means or log `densities` on the `scale`, in the data's units."""
    if densities:
        table = table - scale.log_slopes(run.values.numpy(), times)
        return np.where(scale.is_whole, table.clip(max=0), table)  # A count's density is a probability.
    if scale.log:  # A log-normal law's mean lies above its median.
        means = torch.from_numpy(table[process.memory :].T)
        means += process.one_step_variances(run, means.nan_to_num(1.0)) / 2
    return scale.back(table, times)
