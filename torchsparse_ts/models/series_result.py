"""A fitted series or panel: its data, and the way from labelled rows to tensors and back."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.series import SeriesData, labelled
from torchsparse_ts.data.tables import as_tensor, column_names
from torchsparse_ts.design.deterministic import deterministic_terms
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.forecast.paths import Process, require_room, seeded
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.models.result import Result, rows_used
from torchsparse_ts.simulate.arguments import time_steps


def as_run(data: SeriesData, deterministic: Any, dt: Any = 1.0, clock: Clock | None = None) -> Run:
    """The data with their trends and seasons, which count from the origin of `clock` or of their own.

    If `dt` is None, the steps come from the index.
    """
    index = data.values.index
    known = (
        {}
        if deterministic is None
        else deterministic_terms(deterministic, (clock or data.clock).positions(index))
    )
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
    return Run(as_tensor(data.values), covariates, steps, column_names(data.values), terms)


@dataclass(frozen=True, eq=False, kw_only=True)
class SeriesResult(Result):
    """New rows are `usual_step` apart, unless they and the fitted ones were `timed` by one clock."""

    data: SeriesData
    deterministic: Any
    process: Process
    usual_step: float = 1.0
    timed: bool = False

    @classmethod
    def of(
        cls, data: SeriesData, deterministic: Any, process: Process, facts: dict[str, object], **others: Any
    ) -> "SeriesResult":
        fit, series, missing = process.fit, data.values.columns, data.values.isna().sum()
        rows = rows_used(fit)
        if lost := len(data.values) - process.memory - int(fit.n_rows.min()):
            where = f", most in '{missing.idxmax()}'" if missing.max() > missing.min() else ""
            rows["Rows lost to gaps"] = f"{lost:,}{where}"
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

    def predicted(self, X: Any, exog: Any, dt: Any = None) -> pd.Series | pd.DataFrame | np.ndarray:
        data = self._like_fit(X, "X").with_exog(exog)
        means = np.full(data.values.shape, np.nan)
        if len(means) > self.process.memory:
            means[self.process.memory :] = self.process.one_step_means(self._as_run(data, dt)).numpy().T
        return data.as_given(means, X)

    def drawn(
        self, steps: Any, n_paths: int, exog: Any, history: Any, random_state: int | None
    ) -> tuple[Tensor, pd.Series | pd.DataFrame]:
        """Paths (n_paths, steps, series) after `history` or the fitted data, and their labelled mean."""
        series = self.data.values.columns
        require_room(len(steps) if isinstance(steps, pd.Index) else steps, n_paths, len(series))
        past = self.data if history is None else self._like_fit(history, "history")
        data, future = self.data.continued(past, steps, exog, self.process.memory)
        paths, mean = self.process.paths(self._as_run(data), len(future), n_paths, seeded(random_state))
        return paths, labelled(mean.numpy(), future, series)

    def by_time(self, values: Tensor) -> pd.DataFrame:
        """A value for each fitted row of each target, as a table."""
        fitted = self.data.values
        return pd.DataFrame(
            np.atleast_2d(values.numpy()).T, fitted.index[self.process.memory :], fitted.columns
        )

    def _as_run(self, data: SeriesData, dt: Any = None) -> Run:
        if dt is None and not (self.timed and data.clock is self.data.clock):
            dt = self.usual_step
        return as_run(data, self.deterministic, dt, self.data.clock)

    def _like_fit(self, x: Any, name: str) -> SeriesData:
        data, fitted = self.data.like(x, name), self.data.values
        needs_time = self.deterministic is not None and data.clock is not self.data.clock
        if needs_time and not fitted.iloc[: len(data.values)].equals(data.values.iloc[: len(fitted)]):
            raise ValueError(
                f"The trend and seasons need each row's time. Index {name} like the fitted data; "
                "an array will do only after a fit to an array, and if it starts with the same rows."
            )
        return data
