"""What `Autoregression` and `INAR` share: a mean in the lags of one series or of a panel."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.models import lagged_data, network
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.models.basis import basis_names
from torchsparse_ts.models.covariates import aligned_exog, deterministic_terms
from torchsparse_ts.models.diagnostics import Diagnosable
from torchsparse_ts.models.forecasting import Forecaster
from torchsparse_ts.models.inputs import as_tensor, choose_device, column_names, listed
from torchsparse_ts.models.lagged_data import SeriesData
from torchsparse_ts.models.warning import NonStationaryWarning, warn
from torchsparse_ts.solvers.rows import Rows

CPU = torch.device("cpu")
MIN_ROWS = 5


class LagModel(Forecaster, Diagnosable, TwoStepModel):
    max_lag: int
    deterministic: Any
    basis: Any = None
    drift: Any = None
    spectral_radius_: float
    _data: SeriesData
    _lowest_mean = -np.inf

    def _draw_next(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        """Observations (series, paths) with these conditional means and variances."""
        raise NotImplementedError

    def _require_valid(self, table: pd.DataFrame, name: str) -> None:
        """Refuse values that the model cannot have produced."""

    def _constraints(self, n_lags: int, n_covariates: int, device: torch.device) -> dict[str, Any]:
        return {}

    def _fit_series(self, data: SeriesData, device_of: Any) -> None:
        if not isinstance(self.max_lag, Integral) or self.max_lag < 1:
            raise ValueError(f"max_lag must be a positive integer; got {self.max_lag!r}.")
        self._data, (length, width), max_lag = data, data.values.shape, self.max_lag
        usable = self._usable_rows(data)
        device = choose_device(self.device, device_of, length * width * max_lag)
        values, covariates = lagged_data.filled(data.values, device), self._covariates(data.exog)
        lags = lagged_data.lag_rows(values, max_lag)
        series = [""] if width == 1 else [f"{name} " for name in column_names(data.values)]
        names = basis_names(
            lags, self.basis, [f"{name}lag {lag + 1}" for lag in range(max_lag) for name in series]
        )

        n_lags, n_covariates = len(names), covariates.shape[1]
        column = torch.arange(n_lags + n_covariates, device=device)
        kept = column >= n_lags + data.exog.shape[1]
        if self._keeps_own:
            if not self._is_plain:
                raise ValueError(
                    "keep='own' needs the linear drift and no basis; name the terms to keep instead."
                )
            own = (column % width == torch.arange(width, device=device).unsqueeze(1)) & (column < n_lags)
            kept = kept | own.squeeze(0)
        self._fit_terms(
            lagged_data.features_of(lags, self.basis, lagged_data.filled(covariates, device)[max_lag:]),
            values[max_lag:].T.squeeze(0).contiguous(),
            [*names, *covariates.columns],
            targets=data.values.columns if width > 1 else None,
            n_covariates=n_covariates,
            always_kept=kept,
            frequency=as_tensor(usable[:, 0] if (usable == usable[:, :1]).all() else usable.T, device),
            **self._constraints(n_lags, n_covariates, device),
        )
        self.spectral_radius_ = (
            network.spectral_radius(self.coef_.reshape(-1, width, width)) if self._is_plain else np.nan
        )
        for note in self._instability():
            warn(note, NonStationaryWarning)

    @with_autograd
    def predict(self, X: Any, exog: Any = None) -> pd.Series | pd.DataFrame | np.ndarray:
        """One-step-ahead means, row for row with `X`; NaN where the history that they need is missing."""
        check_is_fitted(self)
        data = SeriesData.of(X, exog, "X", like=self._data)
        self._require_valid(data.values, "X")
        means = pd.DataFrame(np.nan, data.values.index, data.values.columns)
        if len(means) > self.max_lag:
            means.iloc[self.max_lag :] = self._one_step_means(data).numpy().T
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

    @property
    def _keeps_own(self) -> bool:
        return isinstance(self.keep, str) and self.keep == "own"

    def _named_keep(self) -> Any:
        return None if self._keeps_own else self.keep

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        if values.ndim == 1 or self.basis is not None or callable(self.drift):
            return values
        return values.reshape(len(values), self.max_lag, -1).transpose(1, 0, 2)

    def _facts(self) -> dict[str, object]:
        lost = len(self._data.values) - self.max_lag - np.min(self.n_obs_)
        facts: dict[str, object] = {"Rows lost to gaps": f"{lost:,}"} if lost else {}
        if isinstance(self._data.timeline.step, pd.DateOffset):
            facts["Time step"] = str(self._data.timeline)
        return facts | ({"Spectral radius": f"{self.spectral_radius_:.6g}"} if self._is_plain else {})

    def _notes(self) -> list[str]:
        held = self._fit.problem.has_intercept and not self._fit.active[..., -1].all()
        return [
            *self._instability(),
            *(["An intercept that is not shown is held at its bound, zero."] if held else []),
        ]

    def _instability(self) -> list[str]:
        note = (
            f"The fit is not stationary: its spectral radius is {self.spectral_radius_:.6g}. Intervals "
            "may not hold and forecasts may grow without bound; try deterministic='trend', or differences."
        )
        return [note] if self.spectral_radius_ >= 1 else []

    def _usable_rows(self, data: SeriesData) -> np.ndarray:
        """For each time after the first `max_lag`, and each target, whether nothing it needs is missing."""
        if len(data.values) < self.max_lag + MIN_ROWS:
            raise ValueError(f"Too few rows: {len(data.values)}; at least max_lag + {MIN_ROWS} are needed.")
        known = lagged_data.complete_windows(data.values, self.max_lag)[:-1]
        known = known & data.exog.notna().all(axis=1).to_numpy()[self.max_lag :]
        usable = known[:, None] & data.values.notna().to_numpy()[self.max_lag :]
        if usable.sum(0).min() < MIN_ROWS:
            missing = pd.concat([data.values.isna().sum(), data.exog.isna().sum()]).sort_values(
                ascending=False
            )
            raise ValueError(
                f"Gaps leave too few rows: {usable.sum(0).min()}. Most values are missing from "
                f"{listed(missing.index[missing > 0])}; fill or drop those columns, or lower max_lag."
            )
        return usable

    def _covariates(self, exog: pd.DataFrame) -> pd.DataFrame:
        if self.deterministic is None:
            return exog
        if exog.index.dtype.kind != self._data.values.index.dtype.kind:
            raise ValueError(
                "The trend and seasons were fitted on the data's time index, so pass data that have one."
            )
        terms = deterministic_terms(self.deterministic, self._data.timeline.positions(exog.index))
        return pd.concat([exog, pd.DataFrame(terms, exog.index)], axis=1)

    def _mean_at(self, features: Rows) -> Tensor:
        return self._fit.mean_at(features).clamp_min(self._lowest_mean)

    def _one_step_means(self, data: SeriesData) -> Tensor:
        """(series, time), with NaN where a feature that the target's mean depends on is missing."""

        def features(values: Tensor, covariates: Tensor) -> Rows:
            lags = lagged_data.lag_rows(values, self.max_lag)
            return lagged_data.features_of(lags, self.basis, covariates[self.max_lag :])

        tables = data.values, self._covariates(data.exog)
        means = self._mean_at(features(*(lagged_data.filled(table, CPU) for table in tables)))
        missing = features(*(as_tensor(table, CPU) for table in tables)).map(
            lambda chunk: chunk.isnan().double()
        )
        return torch.atleast_2d(
            means.masked_fill(missing.times(self._fit.fitted.columns.double()) > 0, torch.nan)
        )

    def _labelled(self, values: np.ndarray, index: pd.Index) -> pd.Series | pd.DataFrame:
        table = pd.DataFrame(values, index, self._data.values.columns, copy=True)
        return table if table.shape[1] > 1 else table.iloc[:, 0]

    def _observed(self) -> pd.DataFrame:
        return self._data.values.iloc[self.max_lag :]

    def _paths(
        self, steps: int, n_paths: int, exog: Any, history: Any, generator: torch.Generator
    ) -> tuple[Tensor, pd.DataFrame | pd.Series]:
        data, max_lag = self._data, self.max_lag
        past, timeline = (
            (data.values, data.timeline)
            if history is None
            else lagged_data.on_grid(history, "history", data)[:2]
        )
        self._require_valid(past, "history")
        complete = np.flatnonzero(lagged_data.complete_windows(past, max_lag))
        if not len(complete):
            raise ValueError(f"A forecast needs {max_lag} rows in a row with no gap.")
        # Paths start at the last complete window, and draw the values missing after it too.
        future = timeline.after(past.index[-1], steps)
        known = past.iloc[complete[-1] :].reindex(past.index[complete[-1] :].append(future))
        covariates = as_tensor(self._covariates(self._future_exog(exog, future, known.index[max_lag:])), CPU)

        # Path 0 has no noise, which makes it the exact mean of a linear model.
        paths = as_tensor(known, CPU).repeat(n_paths + 1, 1, 1)
        means, width = torch.empty_like(paths[0]), past.shape[1]
        for now, row in enumerate(covariates, max_lag):
            lags = lagged_data.window_rows(paths[:, now - max_lag : now].flatten(1), width)
            features = lagged_data.features_of(lags, self.basis, row[None]).stored_if_small()
            mean = self._mean_at(features)
            mean, variance = (
                part.reshape(width, -1) for part in (mean, self._fit.variance_at(features, mean))
            )
            drawn = torch.cat([mean[:, :1], self._draw_next(mean[:, 1:], variance[:, 1:], generator)], 1)
            paths[:, now] = torch.where(paths[:, now].isnan(), drawn.T, paths[:, now])
            means[now] = mean[:, 0] if self._is_plain else mean[:, 1:].mean(1)
        return paths[1:, -steps:], self._labelled(means[-steps:].numpy(), future)

    def _future_exog(self, exog: Any, future: pd.Index, needed: pd.Index) -> pd.DataFrame:
        fitted = self._data.exog
        if exog is None and fitted.shape[1]:
            raise ValueError(f"Pass exog with the next {len(future)} values of {listed(fitted.columns)}.")
        given = aligned_exog(exog, future, fitted.columns)
        absent = future[given.reindex(future).isna().any(axis=1)]
        if len(absent):
            raise ValueError(f"exog has no value for {listed(absent)}.")
        return given.reindex(needed).fillna(fitted.reindex(needed)).bfill()
