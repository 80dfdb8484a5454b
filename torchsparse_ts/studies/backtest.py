"""Rolling-origin forecasts, beside two baselines that a model should beat."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import clone
from tqdm.auto import tqdm

from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.models.base import SILENT_SECONDS, TwoStepModel
from torchsparse_ts.report.forecast import require_level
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
    level, n_paths
        As for `forecast`.
    **fit_params
        Such as a diffusion's `dt`.
    """
    if not hasattr(model, "_read"):
        raise TypeError(f"backtest needs a model of a series or a panel; got {type(model).__name__}.")
    if any(np.ndim(value) for value in fit_params.values()):
        raise ValueError("backtest takes one dt for all rows. For uneven steps, put the times in the index.")
    require_level(level)
    require_positive_integers(steps=steps, refit_every=1 if refit_every is None else refit_every)
    runs = model._read(data, exog, **fit_params)
    if len(runs.parts) > 1:
        raise ValueError(f"backtest takes one run; got {len(runs.parts)}.")
    whole = runs.model
    values, first = whole.values, _first_origin(train, len(whole.values), steps)
    covariates = whole.exog if whole.exog.shape[1] else None
    bridged, tables = values.ffill().to_numpy(), []
    for origin in tqdm(range(first, len(values)), desc="backtest", delay=SILENT_SECONDS, leave=False):
        history, actual = values.iloc[:origin], values.iloc[origin : origin + steps]
        if (origin - first) % (refit_every or len(values)) == 0:
            fitted = clone(model).fit(
                history, exog=None if covariates is None else covariates.iloc[:origin], **fit_params
            )
            own = _own_lags(history.to_numpy(), getattr(model, "max_lag", 1))
        known = None if covariates is None else covariates.iloc[: origin + steps]
        if known is not None and known.loc[actual.index].isna().any(axis=None):
            continue
        table = fitted.forecast(
            actual.index, level, exog=known, history=history, n_paths=n_paths, random_state=origin
        )
        index = pd.MultiIndex.from_product(
            [history.index[-1:], actual.index, values.columns], names=["origin", "time", "series"]
        )
        baselines = np.tile(bridged[origin - 1], len(actual)), _continued(own, bridged[:origin], len(actual))
        tables.append(
            table.set_axis(index).assign(
                actual=actual.to_numpy().ravel(),
                steps=np.arange(1, len(actual) + 1).repeat(values.shape[1]),
                **dict(zip(BASELINES, baselines, strict=True)),
            )
        )
    if not tables:
        raise ValueError("exog has missing values after every origin, so nothing can be forecast.")
    forecasts = pd.concat(tables).dropna()
    facts: dict[str, object] = {
        "Model": type(model).__name__,
        "Rows in the first fit": f"{first:,}",
        "Origins": f"{len(tables):,}",
    }
    notes = (
        "A row for each number of steps ahead. Errors are root mean squares, over all series. Coverage and "
        f"width are those of the model's {100 * level:g}% intervals.",
    )
    return Backtest("Backtest", facts, _errors(forecasts), notes, forecasts)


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
    means = forecasts[["mean", *BASELINES]].rename(columns={"mean": "model"})
    table = means.sub(actual, axis=0).pow(2).groupby(by_steps).mean().pow(0.5)
    return table.assign(
        coverage=actual.between(forecasts["lower"], forecasts["upper"]).groupby(by_steps).mean(),
        width=(forecasts["upper"] - forecasts["lower"]).groupby(by_steps).mean(),
        n=by_steps.value_counts(),
    )
