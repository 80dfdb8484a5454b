"""Rolling-origin forecasts, beside two baselines that a model should beat."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import clone
from torch import Tensor
from tqdm.auto import tqdm

from torchsparse_ts.data.network import flat_covariates
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.models.base import SILENT_SECONDS, TwoStepModel
from torchsparse_ts.report.forecast import ranked_probability_score, require_level, with_intervals
from torchsparse_ts.report.summary import Summary

N_PATHS = 1000
ROWS_PER_OWN_LAG = 5  # with fewer, least squares would be too weak a baseline
BASELINES = ("last value", "own lags")


@dataclass(frozen=True, repr=False, eq=False)
class Backtest(Summary):
    """`table` has the errors by steps ahead. `forecasts` has a row for each origin, time and series."""

    forecasts: pd.DataFrame | None = None


def backtest(
    model: TwoStepModel,
    data: Any,
    exog: Any = None,
    *,
    steps: int = 1,
    train: float = 0.8,
    refit_every: int | None = None,
    window: int | None = None,
    level: float = 0.95,
    n_paths: int = N_PATHS,
    **fit_params: Any,
) -> Backtest:
    """Fit a copy of `model` on the first rows, then forecast from each later row as it arrives.

    The baselines are each series' last value, and least squares on its own lags, as many as the model has.

    Parameters
    ----------
    model : Autoregression, INAR, Diffusion or OrnsteinUhlenbeck
    data, exog
        As for `fit`. Future covariates are taken as known.
    steps : int
        How far ahead.
    train : float or int
        The share, or the number, of rows in the first fit.
    refit_every : int, optional
        Refit on all earlier rows after this many origins. By default, never.
    window : int, optional
        Fit on only this many of the latest rows.
    level, n_paths
        As for `forecast`.
    **fit_params
        Such as a diffusion's `dt`, or an `exposure` for each series or by labelled time.
    """
    if not hasattr(model, "_read"):
        raise TypeError(f"backtest needs a model of a series or a panel; got {type(model).__name__}.")
    if np.ndim(fit_params.get("dt", 0)):
        raise ValueError("backtest takes one dt for all rows. For uneven steps, put the times in the index.")
    if np.ndim(level):
        raise ValueError(f"backtest takes one level; got {level!r}.")
    require_level(level)
    require_positive_integers(
        steps=steps,
        **{
            name: value
            for name, value in {"refit_every": refit_every, "window": window}.items()
            if value is not None
        },
    )
    if getattr(model, "shared", False):
        exog = flat_covariates(exog, model._read(data, None).values.columns)
    read = partial(model._read, **{name: value for name, value in fit_params.items() if name == "dt"})
    runs = read(data, exog)
    if len(runs.parts) > 1:
        raise ValueError(f"backtest takes one run; got {len(runs.parts)}.")
    values, first = runs.model.values, _first_origin(train, len(runs.model.values), steps)
    covariates, tables = runs.model.exog if runs.model.exog.shape[1] else None, []
    for origin in tqdm(range(first, len(values)), desc="backtest", delay=SILENT_SECONDS, leave=False):
        if (origin - first) % (refit_every or len(values)) == 0:
            start = max(0, origin - (window or origin))
            known = None if covariates is None else covariates.iloc[start:]
            # With the levels of all rows, since some may first come after these.
            rows = read(values.iloc[start:origin], None if known is None else known.iloc[: origin - start])
            fitted = clone(model).fit(replace(rows, levels=runs.levels), **fit_params)
            fit = _Fitted.of(fitted, values.iloc[start:], known, origin - start)
        if covariates is None or not covariates.iloc[origin : origin + steps].isna().any(axis=None):
            tables.append(fit.forecasts(origin - start, steps, level, n_paths))
    if not tables:
        raise ValueError("exog has missing values after every origin, so nothing can be forecast.")
    forecasts = pd.concat(tables).dropna(subset=["actual", "mean", *BASELINES])
    facts: dict[str, object] = {
        "Model": type(model).__name__,
        "Rows in the first fit": f"{min(first, window or first):,}",
        "Origins": f"{len(tables):,}",
    }
    notes = (
        "A row for each number of steps ahead. The first four columns are root mean squared errors over all "
        "series: model is the default forecast, and sparse the fitted model alone. The rest are the model's. "
        "scaled counts each series in its own root mean squared change in the fitted rows. Coverage and "
        f"width are those of {100 * level:g}% intervals. Lower CRPS and log score are better.",
    )
    return Backtest("Backtest", facts, _errors(forecasts), notes, forecasts)


@dataclass(frozen=True, eq=False)
class _Fitted:
    """A `model` and the `own` lags, fitted to the first rows of `values`; and its one-step log scores."""

    model: Any
    values: pd.DataFrame
    covariates: pd.DataFrame | None
    own: np.ndarray
    scale: np.ndarray
    log_scores: np.ndarray

    @classmethod
    def of(cls, model: Any, values: pd.DataFrame, covariates: Any, count: int) -> "_Fitted":
        history = values.iloc[:count]
        result = model._fitted().given(covariates, None, combine=True)[0]
        own, scale = (
            _own_lags(history.to_numpy(), getattr(model, "max_lag", 1)),
            history.diff().pow(2).mean() ** 0.5,
        )
        densities = with_autograd(result.predicted)(values, covariates, densities=True)
        return cls(model, values, covariates, own, scale.where(scale > 0).to_numpy(), -densities.to_numpy())

    @cached_property
    def bridged(self) -> np.ndarray:
        return self.values.ffill().to_numpy()

    @with_autograd
    def forecasts(self, origin: int, steps: int, level: float, n_paths: int) -> pd.DataFrame:
        history, actual = self.values.iloc[:origin], self.values.iloc[origin : origin + steps]
        known = None if self.covariates is None else self.covariates.iloc[: origin + steps]
        result, truth = self.model._fitted().given(known, None, combine=True)[0], actual.to_numpy()

        def scored(paths: Tensor, mean: Any) -> pd.DataFrame:
            # Beyond the first step, the law is the family's with the paths' mean and variance.
            centre, family = as_tensor(mean).view(truth.shape).T, result.process.fit.family
            scores = -family.log_density(
                as_tensor(truth).T, centre, family.variance(centre, paths.var(0, correction=0).T)
            ).T.numpy()
            scores[0] = self.log_scores[origin]
            crps = ranked_probability_score(paths, truth)
            return with_intervals(paths, mean, level).assign(crps=crps, **{"log score": scores.ravel()})

        table = result.drawn(actual.index, n_paths, known, history, origin, scored)
        sparse, process = table["mean"], result.process
        if result.combined(process) is not process:
            few = 1 if is_plain(process.fit) else n_paths
            sparse = self.model.forecast(
                actual.index, combine=False, exog=known, history=history, n_paths=few, random_state=origin
            )["mean"]
        labels = [history.index[-1:], actual.index, actual.columns]
        baselines = (
            np.tile(self.bridged[origin - 1], len(actual)),
            _continued(self.own, self.bridged[:origin], len(actual)),
        )
        return table.set_axis(pd.MultiIndex.from_product(labels, names=["origin", "time", "series"])).assign(
            actual=truth.ravel(),
            steps=np.arange(1, len(actual) + 1).repeat(actual.shape[1]),
            sparse=sparse.to_numpy(),
            scale=np.tile(self.scale, len(actual)),
            **dict(zip(BASELINES, baselines, strict=True)),
        )


def _first_origin(train: Any, n: int, steps: int) -> int:
    share = isinstance(train, Real) and 0 < float(train) < 1
    first = int(train * n) if share else train
    if not isinstance(first, Integral) or not 1 < int(first) <= n - steps:
        raise ValueError(
            f"train must be a share or a number of rows that leaves {steps} of {n} over; got {train!r}."
        )
    return int(first)


def _own_lags(values: np.ndarray, max_lag: int) -> np.ndarray:
    """For each series, least-squares coefficients from the oldest lag to lag 1, then the intercept."""
    order, fits = max(1, min(max_lag, len(values) // ROWS_PER_OWN_LAG)), []
    for series in values.T:
        windows = sliding_window_view(series, order + 1)
        windows = windows[~np.isnan(windows).any(1)]
        centre = windows.mean(0)
        slopes = np.linalg.lstsq(windows[:, :-1] - centre[:-1], windows[:, -1] - centre[-1])[0]
        fits.append([*slopes, centre[-1] - slopes @ centre[:-1]])
    return np.array(fits).T


def _continued(fits: np.ndarray, history: np.ndarray, steps: int) -> np.ndarray:
    order = len(fits) - 1
    path = np.pad(history[-order:], ((0, steps), (0, 0)))
    for step in range(steps):
        path[order + step] = (fits[:-1] * path[step : order + step]).sum(0) + fits[-1]
    return path[order:].ravel()


def _errors(forecasts: pd.DataFrame) -> pd.DataFrame:
    actual, by_steps = forecasts["actual"], forecasts["steps"]
    means = forecasts[["mean", *BASELINES, "sparse"]].rename(columns={"mean": "model"})
    table = means.sub(actual, axis=0).pow(2).groupby(by_steps).mean().pow(0.5)
    scores = forecasts[["crps", "log score"]].groupby(by_steps).mean().rename(columns={"crps": "CRPS"})
    return table.assign(
        scaled=((forecasts["mean"] - actual) / forecasts["scale"]).pow(2).groupby(by_steps).mean().pow(0.5),
        **scores,
        coverage=actual.between(forecasts["lower"], forecasts["upper"]).groupby(by_steps).mean(),
        width=(forecasts["upper"] - forecasts["lower"]).groupby(by_steps).mean(),
        n=by_steps.value_counts(),
    )
