"""What `Autoregression` and `INAR` share: a mean in the lags of one series or of a panel."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.estimation.variances.models import Quadratic, QuadraticUnweighted, VarianceModel
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models import lagged_data, network
from torchsparse_ts.models.basis import basis_names
from torchsparse_ts.models.inputs import as_tensor, choose_device, column_names
from torchsparse_ts.models.lagged_data import SeriesData
from torchsparse_ts.models.series_model import CPU, SeriesModel


class LagModel(SeriesModel):
    max_lag: int
    spectral_radius_: float
    _lowest_mean = -np.inf

    def _draw_next(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        """Observations (series, paths) with these conditional means and variances."""
        raise NotImplementedError

    def _constraints(self, n_lags: int, n_covariates: int, device: torch.device) -> dict[str, Any]:
        return {}

    def _fit_series(self, data: SeriesData, device_of: Any) -> None:
        require_positive_integers(max_lag=self.max_lag)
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

        def radius_of_fit(variance: VarianceModel | None = None) -> float:
            self._fit_terms(
                lagged_data.features_of(lags, self.basis, lagged_data.filled(covariates, device)[max_lag:]),
                values[max_lag:].T.squeeze(0).contiguous(),
                [*names, *covariates.columns],
                variance=variance,
                **self._roles(n_lags, n_covariates, usable, device),
                **self._constraints(n_lags, n_covariates, device),
            )
            return network.spectral_radius(self.coef_.reshape(-1, width, width)) if self._is_plain else np.nan

        radius = radius_of_fit()
        # In outbreaks the weights favour the rows in which small counts grow, and the fit explodes.
        # A panel keeps them: without, it forecasts worse.
        if radius >= 1 and width == 1 and self.variance == "auto" and self.variance_model_ == Quadratic.name:
            weighted, unweighted = self._fit, radius_of_fit(QuadraticUnweighted())
            if unweighted < 1:
                radius = unweighted
            else:
                self._set_results(weighted)
        self.spectral_radius_ = radius
        self._warn_if_unstable()

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        if values.ndim == 1 or self.basis is not None or callable(self.drift):
            return values
        return values.reshape(len(values), self.max_lag, -1).transpose(1, 0, 2)

    @property
    def _memory(self) -> int:
        return self.max_lag

    def _facts(self) -> dict[str, object]:
        return super()._facts() | (
            {"Spectral radius": f"{self.spectral_radius_:.6g}"} if self._is_plain else {}
        )

    def _instability(self) -> list[str]:
        note = (
            f"The fit is not stationary: its spectral radius is {self.spectral_radius_:.6g}. Intervals "
            "may not hold and forecasts may grow without bound. Try deterministic='trend' or differences."
        )
        return [note] if self.spectral_radius_ >= 1 else []

    def _mean_at(self, features: Rows) -> Tensor:
        return self._fit.mean_at(features).clamp_min(self._lowest_mean)

    def _one_step_means(self, data: SeriesData) -> Tensor:
        """(series, time), with NaN where a feature that the target's mean depends on is missing."""

        def features(values: Tensor, covariates: Tensor) -> Rows:
            lags = lagged_data.lag_rows(values, self.max_lag)
            return lagged_data.features_of(lags, self.basis, covariates[self.max_lag :])

        tables = data.values, self._covariates(data.exog)
        means = self._mean_at(features(*(lagged_data.filled(table, CPU) for table in tables)))
        missing = self._needs_missing(features(*(as_tensor(table, CPU) for table in tables)))
        return torch.atleast_2d(means).masked_fill(missing, torch.nan)

    def _paths(
        self, steps: Any, n_paths: int, exog: Any, history: Any, generator: torch.Generator
    ) -> tuple[Tensor, pd.DataFrame | pd.Series]:
        (known, future, _), max_lag = self._continued(history, steps), self.max_lag
        covariates = as_tensor(self._covariates(self._future_exog(exog, future, known.index[max_lag:])), CPU)

        # Path 0 has no noise, which makes it the exact mean of a linear model.
        paths = as_tensor(known, CPU).repeat(n_paths + 1, 1, 1)
        means, width = torch.empty_like(paths[0]), known.shape[1]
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
        return paths[1:, -len(future) :], self._labelled(means[-len(future) :].numpy(), future)
