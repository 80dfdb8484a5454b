"""What the models of a series or a panel share: rows in time, covariates, predictions and edges."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models import lagged_data, network
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.models.covariates import aligned_exog, deterministic_terms
from torchsparse_ts.models.diagnostics import Diagnosable
from torchsparse_ts.models.forecasting import Forecaster
from torchsparse_ts.models.inputs import as_tensor, listed
from torchsparse_ts.models.lagged_data import SeriesData
from torchsparse_ts.models.timeline import Timeline

CPU = torch.device("cpu")
MIN_ROWS = 5


class SeriesModel(Forecaster, Diagnosable, TwoStepModel):
    """Its features are terms in the last `_memory` rows, then `exog`, then the deterministic terms."""

    deterministic: Any
    basis: Any = None
    drift: Any = None
    _data: SeriesData
    _input_name = "x"

    @property
    def _memory(self) -> int:
        return 1

    def _read(self, x: Any, exog: Any) -> SeriesData:
        data = SeriesData.of(x, exog, self._input_name)
        self._require_valid(data.values, self._input_name)
        return data

    def _one_step_means(self, data: SeriesData) -> Tensor:
        """(series, time), from the first time that has a full history."""
        raise NotImplementedError

    def _require_valid(self, table: pd.DataFrame, name: str) -> None:
        """Refuse values that the model cannot have produced."""

    @with_autograd
    def predict(self, X: Any, exog: Any = None) -> pd.Series | pd.DataFrame | np.ndarray:
        """One-step-ahead means, row for row with `X`; NaN where the history that they need is missing."""
        return self._predicted(X, exog, self._one_step_means)

    def _predicted(self, X: Any, exog: Any, one_step_means: Callable[[SeriesData], Tensor]) -> Any:
        check_is_fitted(self)
        data = SeriesData.of(X, exog, "X", like=self._data)
        self._require_like_fit(data.values, data.timeline, "X")
        means = pd.DataFrame(np.nan, data.values.index, data.values.columns)
        if len(means) > self._memory:
            means.iloc[self._memory :] = one_step_means(data).numpy().T
        values = means.loc[data.given].to_numpy(copy=True)
        if isinstance(X, pd.DataFrame):
            return pd.DataFrame(values, X.index, X.columns)
        return (
            pd.Series(values[:, 0], X.index, name=X.name)
            if isinstance(X, pd.Series)
            else values.reshape(np.shape(X))
        )

    def edges(self, alpha: float = 0.05, fdr: float | None = None, method: str = "double") -> pd.DataFrame:
        """The selected lags as rows of source, target, lag, estimate, interval and p-value.

        With `fdr`, only those that pass Benjamini–Hochberg at that rate among all candidate edges.
        `alpha` and `method` are as in `conf_int`.
        """
        check_is_fitted(self)
        if self.basis is not None or callable(self.drift):
            raise ValueError("With a basis or a drift of your own a term is not one edge; see summary().")
        series = self._data.values.columns
        target, term = np.nonzero(np.atleast_2d(self._fit.active.numpy()))
        lag, source = np.divmod(term, len(series))
        ends = pd.DataFrame({"source": series[source], "target": series[target], "lag": lag + 1})
        edges = ends.join(self._selected(alpha, method).reset_index(drop=True))[term < self._n_main]
        return network.with_false_discoveries_controlled(edges, self.coef_.size, fdr)

    @property
    def _is_plain(self) -> bool:
        return self.basis is None and self.drift in (None, "linear")

    def _roles(
        self, n_terms: int, n_covariates: int, usable: np.ndarray, device: torch.device
    ) -> dict[str, Any]:
        """What `_fit_terms` must know of the targets, the features and the `usable` rows (time, series)."""
        series, column = self._data.values.columns, torch.arange(n_terms + n_covariates, device=device)
        target = torch.arange(len(series), device=device).unsqueeze(1)
        return {
            "targets": series if len(series) > 1 else None,
            "n_covariates": n_covariates,
            "always_kept": column >= n_terms + self._data.exog.shape[1],
            "own": (column % len(series) == target) & (column < n_terms) if self._is_plain else None,
            "frequency": as_tensor(usable[:, 0] if (usable == usable[:, :1]).all() else usable.T, device),
        }

    def _facts(self) -> dict[str, object]:
        lost = len(self._data.values) - self._memory - np.min(self.n_obs_)
        facts, missing = super()._facts(), self._data.values.isna().sum()
        if lost:
            where = f", most in '{missing.idxmax()}'" if missing.max() > missing.min() else ""
            facts["Rows lost to gaps"] = f"{lost:,}{where}"
        if isinstance(self._data.timeline.step, pd.offsets.BaseOffset):
            facts["Time step"] = str(self._data.timeline)
        return facts

    def _usable_rows(self, data: SeriesData) -> np.ndarray:
        """For each time that has a full history, and each target, whether nothing it needs is missing."""
        if len(data.values) < self._memory + MIN_ROWS:
            raise ValueError(
                f"Too few rows: {len(data.values)}; at least {self._memory + MIN_ROWS} are needed."
            )
        known = lagged_data.complete_windows(data.values, self._memory)[:-1]
        known = known & data.exog.notna().all(axis=1).to_numpy()[self._memory :]
        usable = known[:, None] & data.values.notna().to_numpy()[self._memory :]
        if usable.sum(0).min() < MIN_ROWS:
            missing = pd.concat([data.values.isna().sum(), data.exog.isna().sum()]).sort_values(
                ascending=False
            )
            raise ValueError(
                f"Gaps leave too few rows: {usable.sum(0).min()}. Most values are missing from "
                f"{listed(missing.index[missing > 0])}; fill or drop those columns, or use fewer lags."
            )
        return usable

    def _covariates(self, exog: pd.DataFrame) -> pd.DataFrame:
        if self.deterministic is None:
            return exog
        terms = deterministic_terms(self.deterministic, self._data.timeline.positions(exog.index))
        return pd.concat([exog, pd.DataFrame(terms, exog.index)], axis=1)

    def _require_like_fit(self, values: pd.DataFrame, timeline: Timeline, name: str) -> None:
        self._require_valid(values, name)
        if self.deterministic is None or timeline is self._data.timeline:
            return
        fitted = self._data.values
        if not fitted.iloc[: len(values)].equals(values.iloc[: len(fitted)]):
            raise ValueError(
                f"The trend and seasons need each row's time. Index {name} like the fitted data; "
                "an array will do only after a fit to an array, and if it starts with the same rows."
            )

    def _labelled(self, values: np.ndarray, index: pd.Index) -> pd.Series | pd.DataFrame:
        table = pd.DataFrame(values, index, self._data.values.columns, copy=True)
        return table if table.shape[1] > 1 else table.iloc[:, 0]

    def _observed(self) -> pd.DataFrame:
        return self._data.values.iloc[self._memory :]

    def _needs_missing(self, features: Rows) -> Tensor:
        """(series, time): whether a feature that the target's mean depends on is NaN."""
        missing = features.map(lambda chunk: chunk.isnan().double())
        return torch.atleast_2d(missing.times(self._fit.fitted.columns.double()) > 0)

    def _continued(self, history: Any, steps: Any) -> tuple[pd.DataFrame, pd.Index, Timeline]:
        """The rows from the last complete history on, with NaN where paths must draw; and the future."""
        past, timeline = self._data.values, self._data.timeline
        if history is not None:
            past, timeline, _ = lagged_data.on_grid(history, "history", self._data)
            self._require_like_fit(past, timeline, "history")
        complete = np.flatnonzero(lagged_data.complete_windows(past, self._memory))
        if not len(complete):
            raise ValueError(f"A forecast needs {self._memory} consecutive rows with no gap.")
        recent = past.iloc[complete[-1] :]
        future = steps if isinstance(steps, pd.Index) else timeline.after(past.index[-1], steps)
        times = recent.index.append(future)
        in_order = (
            (times.dtype.kind in "iuf" or times.dtype.kind == past.index.dtype.kind)
            and times.is_monotonic_increasing
            and times.is_unique
        )
        if future is steps and not (in_order and len(timeline.filled(times, "steps")) == len(times)):
            raise ValueError(
                f"steps must be the times that follow {past.index[-1]}, in order and with no gap."
            )
        return recent.reindex(times), future, timeline

    def _future_exog(self, exog: Any, future: pd.Index, needed: pd.Index) -> pd.DataFrame:
        fitted = self._data.exog
        if exog is None and fitted.shape[1]:
            raise ValueError(f"Pass exog with the next {len(future)} values of {listed(fitted.columns)}.")
        labelled = self._data.labelled and future.dtype.kind == fitted.index.dtype.kind
        given = aligned_exog(exog, future, labelled, fitted.columns)
        absent = future[given.reindex(future).isna().any(axis=1)]
        if len(absent):
            raise ValueError(f"exog has no value for {listed(absent)}.")
        return given.reindex(needed).fillna(fitted.reindex(needed)).bfill()
