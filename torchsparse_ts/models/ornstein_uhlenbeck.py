"""The Ornstein–Uhlenbeck process with a sparse drift matrix (section 4.2)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.run import Run
from torchsparse_ts.forecast.diffusion import DiffusionProcess
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.models import series
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.models.path_fit import noise_facts, path_results, read_path
from torchsparse_ts.models.saved.series import restored_path, stored_series
from torchsparse_ts.models.series_fit import SeriesFit
from torchsparse_ts.models.series_result import SeriesResult


@dataclass(eq=False, repr=False, kw_only=True)
class OrnsteinUhlenbeck(TwoStepModel):
    """Find the few entries of A in dY = A (Y − μ) dt + dW, where W has a full covariance.

    Parameters
    ----------
    keep : names, positions or "own", optional
        Terms that are never penalised or dropped. The default, "own", keeps each series' rate of mean
        reversion.
    scheme : {"trapezoid", "euler"}
        The second step's score. Euler's is the paper's, and is biased unless steps are very short.
    deterministic : "auto", None or list
        By default, the seasons, trend, shifts and levels of runs that pass a test. Or just these unpenalised
        terms: "trend", a seasonal period in steps, a pair (period, harmonics), or a list of them.
    factors : "auto" or None
        By default, the common factors of ten or more series that pass a test.
    lam : "auto", "cv", float or list of floats
        A number bounds the score of standardised columns. "cv" and a list choose by cross-validation.
    threshold : "auto" or float
        A number selects the first-step coefficients above it; "auto" prunes by t-statistics.
    variance : str, callable or KernelVariance
        The model of σ², per unit of time: "auto", "constant", "mean", "quadratic", "linear", "sparse",
        "kernel", or `variance(features, h)`.
    h_init : array or dict of arrays, optional
        The start of a variance function's h.
    self_weight : bool or callable
        Weight down rows with extreme features, or give `self_weight(features) -> [n]`.
    solver : {"auto", "admm", "pivot"}
        "auto" is ADMM for a large batch on a GPU, and else pivots, which run on the CPU.
    folds : int
        The number of consecutive blocks in cross-validation.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large work, else the CPU.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (target, source)
        The second step, its sandwich error given the support, and the support. They are per unit of time,
        which is a day if the steps come from dates.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and the bound that each of its scores meets.
    mean_ : ndarray (series,)
        μ at the last level that was found. Covariates, and terms that you named, count as zero: a "trend"
        is zero at the first row. NaN if the fit is not stationary, and for a series whose rate's interval
        includes zero, or that such a series drives.
    half_lives_ : ndarray (series,)
        The time in which each series' own entry halves a deviation; infinite if it does not.
    eigenvalues_ : ndarray (series,)
        Of A and any factors, slowest first. The fit is stationary if all have negative real parts.
    noise_covariance_ : ndarray (series, series)
        Of σ dW, per unit of time, averaged over the data.
    background_ : DataFrame
        What was found: its `kind`, any `period`, `harmonics` or `time`, its `size`, and in which `series`.
    intercept_ : float or ndarray (target,)
        The constant term.
    exog_coef_ : ndarray (covariates,) or (target, covariates)
        For `exog`, then for the deterministic terms that you named.
    variance_model_, h_ : str, ndarray
        The variance model that was used, and its parameters.
    terms_ : list of str
        The names that `keep`, `conf_int` and `linear_combination` take.
    n_obs_ : int or ndarray (target,)
        The number of rows used.
    converged_ : bool
        Whether both steps succeeded for every target.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> rates = ts.datasets.load_macro()[["tbilrate", "unemp", "infl"]]
    >>> model = ts.OrnsteinUhlenbeck().fit(rates, dt=0.25)
    >>> model.coef_.shape, bool(model.half_lives_[2] < 1)  # inflation reverts within a year
    ((3, 3), True)
    """

    keep: Any = "own"
    scheme: str = "trapezoid"
    deterministic: Any = "auto"
    factors: str | None = "auto"
    variance: Any = "constant"
    h_init: Any = None
    self_weight: Any = False

    @with_autograd
    def fit(self, Y: Any, dt: Any = None, exog: Any = None) -> Self:
        """Fit a panel (T, series) or a series. `dt` is the time between rows: by default, the index's.

        Several runs are a list of tables, a 3-D array (run, time, series), or a table indexed by (run, time).
        """
        return self._adopt(**_described(self.deterministic, *path_results(self, Y, exog, dt, None)))

    def _restore(self, stored: dict[str, Any]) -> Self:
        return self._adopt(**_described(self.deterministic, *restored_path(self, stored, None)))

    _stored = stored_series
    _read = staticmethod(partial(read_path, name="Y"))
    predict, forecast, simulate = series.predict_over_steps, series.forecast, series.simulate
    forecast_paths = series.forecast_paths
    residuals, diagnostics, decompose = series.residuals, series.diagnostics, series.decompose
    edges, granger, log_likelihood = series.edges, series.granger, series.log_likelihood_over_steps


def _described(deterministic: Any, data: Runs, run: Run, fits: SeriesFit, timed: bool) -> dict[str, Any]:
    process = cast(DiffusionProcess, fits.process)
    theta, noise = np.atleast_2d(process.fit.theta.numpy()), process.noise_covariance.numpy()
    moving = np.flatnonzero(np.diagonal(noise) > 0)
    matrix, mean = (
        np.nan_to_num(process.feedback()[0][np.ix_(moving, moving)]),
        data.values.mean().to_numpy(copy=True),
    )
    eigenvalues = -np.sort(-np.linalg.eigvals(matrix))
    growth = eigenvalues.real.max(initial=-np.inf)
    mean[moving] = np.nan if growth >= 0 else np.linalg.solve(matrix, -theta[moving, -1])
    # A series that may be a random walk has no mean, and nor has one that it drives.
    rates = np.arange(len(theta)).reshape(*process.fit.design.batch, 1)
    wanders = (process.fit.conf_int(terms=rates)[1].flatten() >= 0).numpy()[moving]
    for _ in range(len(moving) if wanders.any() else 0):
        wanders = wanders | ((matrix != 0) @ wanders)
    mean[moving[wanders]] = np.nan
    unit = " days" if timed and data.clock.in_days else ""
    note = (
        f"The fit is not stationary: its drift matrix has an eigenvalue with real part {growth:.3g}. "
        "It has no mean level, and intervals may not hold; try deterministic='trend', or differences."
    )
    result = SeriesResult.of(
        data,
        run,
        deterministic,
        fits,
        {"Slowest half-life": f"{_half_lives(np.array(growth)):.4g}{unit}"} | noise_facts(process),
        instability=note if growth >= 0 else "",
        by_target=True,
        timed=timed,
    )
    half_lives = _half_lives(np.diagonal(theta))
    return {
        "result": result,
        "noise_covariance_": noise,
        "eigenvalues_": eigenvalues,
        "half_lives_": half_lives,
        "mean_": mean,
    }


def _half_lives(rates: np.ndarray) -> np.ndarray:
    return np.divide(np.log(2), -rates, out=np.full_like(rates, np.inf), where=rates < 0)
