"""The Ornstein–Uhlenbeck process with a sparse drift matrix (section 4.2)."""

from dataclasses import dataclass
from typing import Any, Self

from torchsparse_ts.models.path_model import PathModel
from torchsparse_ts.results.paths import OrnsteinUhlenbeckResult


@dataclass(eq=False, repr=False, kw_only=True)
class OrnsteinUhlenbeck(PathModel):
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
    factors : "auto", int or None
        Common causes of the series. By default, broad ones are fitted if they pass a test, and the tests of
        links allow for any that the residuals show. A number fits, and allows for, that many.
    outliers : "auto" or None
        By default, cells that were recorded wrongly are treated as missing. Real shocks stay.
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
    inputs_ : ndarray (features,) or (target, features)
        Which features the fitted mean depends on.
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
    outliers_ : DataFrame
        The recording errors: any run, `time`, `series`, `value`, and the value that was `expected`.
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

    _result_kind = OrnsteinUhlenbeckResult
    _input_name = "Y"

    keep: Any = "own"
    variance: Any = "constant"

    def fit(self, Y: Any, dt: Any = None, exog: Any = None) -> Self:
        """Fit a panel (T, series) or a series. `dt` is the time between rows: by default, the index's.

        Several runs are a list of tables, a 3-D array (run, time, series), or a table indexed by (run, time).
        """
        return self._fit(Y, exog, dt)
