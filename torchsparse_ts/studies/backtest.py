"""Rolling-origin forecasts, beside three baselines that a model should beat."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import clone
from torch import Tensor

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.models.series import SeriesModel
from torchsparse_ts.report.forecast import ranked_probability_score, require_level, with_intervals
from torchsparse_ts.report.summary import Summary
from torchsparse_ts.results.progress import in_turn
from torchsparse_ts.results.series import Request, SeriesResult

N_PATHS = 1000
ROWS_PER_OWN_LAG = 5  # with fewer, least squares would be too weak a baseline
BASELINES = ("last value", "last season", "own lags")


@dataclass(frozen=True, repr=False, eq=False)
class Backtest(Summary):
    """`table` has the errors by steps ahead. `forecasts` has a row for each run, origin, time and series."""

    forecasts: pd.DataFrame | None = None


def backtest(
    model: SeriesModel,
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

    The baselines are each series' last value; its value a season before; and least squares on its own lags,
    as many as the model has. The season is the shortest that the dates or the changes show, or else 1.

    Parameters
    ----------
    model : Autoregression, INAR, Diffusion or OrnsteinUhlenbeck
    data, exog
        As for `fit`. Future covariates are taken as known. Several runs are fitted together, and each is
        forecast from its own later rows.
    steps : int
        How far ahead.
    train : float or int
        The share, or the number, of rows of each run in the first fit.
    refit_every : int, optional
        Refit on all earlier rows after this many origins. By default, never.
    window : int, optional
        Fit on only this many of the latest rows.
    level, n_paths
        As for `forecast`.
    **fit_params
        Such as a diffusion's `dt`, or an `exposure` for each series or by labelled time.
    """
    if not isinstance(model, SeriesModel):
        raise TypeError(f"backtest needs a model of a series or a panel; got {type(model).__name__}.")
    if np.ndim(fit_params.get("dt", 0)):
        raise ValueError("backtest takes one dt for all rows. For uneven steps, put the times in the index.")
    if np.ndim(level):
        raise ValueError(f"backtest takes one level; got {level!r}.")
    require_level(level)
    require_positive_integers(steps=steps)
    require_positive_integers(**{} if refit_every is None else {"refit_every": refit_every})
    require_positive_integers(**{} if window is None else {"window": window})
    runs = model._read(data, exog, fit_params.get("dt"))
    firsts = np.array([_first_origin(train, len(part.values), steps) for part in runs.parts])
    lengths = np.array([len(part.values) for part in runs.parts])
    tables: list[list[pd.DataFrame]] = [[] for _ in runs.parts]
    n_origins = (lengths - firsts).max()
    for passed in in_turn(range(n_origins), "backtest"):
        origins = np.minimum(firsts + passed, lengths)
        if passed % (refit_every or lengths.max()) == 0:
            starts = (origins - (window or origins)).clip(0)
            forecasters = list(_forecasters(model, runs, starts, origins, fit_params))
        for run in np.flatnonzero(origins < lengths):
            if not runs.parts[run].exog.iloc[origins[run] : origins[run] + steps].isna().any(axis=None):
                origin = int(origins[run] - starts[run])
                tables[run].append(
                    pd.concat(each[run].forecasts(origin, steps, level, n_paths) for each in forecasters)
                )
    if not all(tables):
        raise ValueError("exog has missing values after every origin, so nothing can be forecast.")
    forecasts = runs.joined([pd.concat(own) for own in tables]).dropna(subset=["actual", "mean", *BASELINES])
    facts: dict[str, object] = {
        "Model": type(model).__name__,
        "Rows in the first fit": f"{np.minimum(firsts, window or firsts).sum():,}",
        "Origins": f"{sum(map(len, tables)):,}",
    }
    notes = (
        "A row for each number of steps ahead. The first five columns are root mean squared errors over all "
        "series: model is the default forecast, and sparse the fitted model alone. The rest are the model's. "
        "scaled counts each series in its own root mean squared change in the fitted rows. Coverage and "
        f"width are those of {100 * level:g}% intervals. Lower CRPS and log score are better.",
    )
    return Backtest("Backtest", facts, _errors(forecasts), notes, forecasts)


def _forecasters(
    model: SeriesModel, runs: Runs, starts: np.ndarray, origins: np.ndarray, fit_params: dict[str, Any]
) -> Iterator[list["_Forecaster"]]:
    """Fit the rows of each run from its start to its origin. Each batch of series gives a list, by run."""
    # The runs keep the levels of their covariates, since some may first come after these rows.
    spans = zip(runs.parts, starts, origins, strict=True)
    past = replace(runs, parts=[part.rows(start, origin) for part, start, origin in spans])
    labels = [None] if runs.labels is None else runs.labels
    stop = 0
    for result in clone(model).fit(past, **fit_params)._batches():
        series = slice(stop, stop := stop + len(result.series))
        own = _own_lags([part.values.to_numpy() for part in result.data.given.parts], result.process.memory)
        parts = result.data.without_codes(runs.columns(series)).parts
        yield [
            _Forecaster(result, label, part.rows(start, None), origin - start, own)
            for label, part, start, origin in zip(labels, parts, starts, origins, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class _Forecaster:
    """A `result` and the baseline of `own` lags, for one `run` whose first `n_fitted` rows they have seen."""

    result: SeriesResult
    label: Any
    run: SeriesData
    n_fitted: int
    own: np.ndarray

    @cached_property
    def scale(self) -> np.ndarray:
        change = self.run.values.iloc[: self.n_fitted].diff().pow(2).mean() ** 0.5
        return change.where(change > 0).to_numpy()

    @cached_property
    def log_scores(self) -> np.ndarray:
        """The log score of every row, one step ahead."""
        densities = self.result.predicted(
            self._labelled(self.run.values), self._request(None), densities=True
        )
        return -(densities if self.label is None else densities[self.label]).to_numpy()

    @cached_property
    def bridged(self) -> np.ndarray:
        return self.run.values.ffill().to_numpy()

    def _labelled(self, table: pd.DataFrame) -> Any:
        """The `table` under its run's label, so that it gets that run's level."""
        return table if self.label is None else {self.label: table}

    def _request(self, end: int | None) -> Request:
        return Request(
            self.run.exog.iloc[:end] if self.run.exog.shape[1] else None, combine=self.result.combines()
        )

    @with_autograd
    def forecasts(self, origin: int, steps: int, level: float, n_paths: int) -> pd.DataFrame:
        """The forecasts from row `origin`, with their scores, the actual values and the baselines."""
        result = self.result
        request = self._request(origin + steps)
        history = self.run.values.iloc[:origin]
        actual = self.run.values.iloc[origin : origin + steps]
        truth = actual.to_numpy()

        def scored(paths: Tensor, mean: Any) -> pd.DataFrame:
            """The forecast's table, with the CRPS and the log score of each cell."""
            # Beyond the first step, the law is the family's with the paths' mean and variance.
            centre = as_tensor(mean).view(truth.shape).T
            family = result.process.fit.family
            scores = -family.log_density(
                as_tensor(truth).T, centre, family.variance(centre, paths[:, 0].var(0, correction=0).T)
            ).T.numpy()
            scores[0] = self.log_scores[origin]
            crps = ranked_probability_score(paths, truth)
            return with_intervals(paths, mean, level).assign(crps=crps, **{"log score": scores.ravel()})

        table = result.drawn(actual.index, n_paths, request, self._labelled(history), origin, scored)
        sparse = table["mean"]
        if request.combine and result.combined(result.process) is not result.process:
            few = 1 if is_plain(result.process.fit) and not result.data.run.is_log else n_paths
            alone = replace(request, combine=False)
            sparse = result.drawn(
                actual.index, few, alone, self._labelled(history), origin, lambda _, mean: mean
            )
        labels = [history.index[-1:], actual.index, actual.columns]
        baselines = (
            np.tile(self.bridged[origin - 1], len(actual)),
            np.resize(self.bridged[origin - min(result.period, origin) : origin], truth.size),
            _continued(self.own, self.bridged[:origin], len(actual)),
        )
        return table.set_axis(pd.MultiIndex.from_product(labels, names=["origin", "time", "series"])).assign(
            actual=truth.ravel(),
            steps=np.arange(1, len(actual) + 1).repeat(actual.shape[1]),
            sparse=np.ravel(sparse),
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


def _own_lags(runs: list[np.ndarray], max_lag: int) -> np.ndarray:
    """For each series, least-squares coefficients from the oldest lag to lag 1, then the intercept."""
    lengths = [len(run) for run in runs]
    order = max(1, min(max_lag, sum(lengths) // ROWS_PER_OWN_LAG, min(lengths) - 1))
    fits = []
    for series in range(runs[0].shape[1]):
        windows = np.concatenate([sliding_window_view(run[:, series], order + 1) for run in runs])
        windows = windows[~np.isnan(windows).any(1)]
        centre = windows.mean(0)
        slopes = np.linalg.lstsq(windows[:, :-1] - centre[:-1], windows[:, -1] - centre[-1])[0]
        fits.append([*slopes, centre[-1] - slopes @ centre[:-1]])
    return np.array(fits).T


def _continued(fits: np.ndarray, history: np.ndarray, steps: int) -> np.ndarray:
    """The forecasts of `_own_lags` for so many `steps` after the `history`, step by step."""
    order = len(fits) - 1
    path = np.pad(history[-order:], ((0, steps), (0, 0)))
    for step in range(steps):
        path[order + step] = (fits[:-1] * path[step : order + step]).sum(0) + fits[-1]
    return path[order:].ravel()


def _errors(forecasts: pd.DataFrame) -> pd.DataFrame:
    """The table of a backtest: the errors and scores of the `forecasts`, by steps ahead."""
    actual = forecasts["actual"]
    by_steps = forecasts["steps"]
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
