"""Integer-valued autoregression of large order (section 3.2)."""

from dataclasses import dataclass
from typing import Any, Self

from torchsparse_ts.models.lag_model import LagModel


@dataclass(eq=False, repr=False)
class INAR(LagModel):
    """Find the few lags, of one count series or of a panel, that raise the next count.

    Lag coefficients are never negative, and predicted means are always positive.

    Parameters
    ----------
    max_lag : int
        The longest candidate lag. Be generous: only the lags that matter are kept.
    blocks : list of Block, optional
        More candidate terms, which you work out from the past and the time. See `Block`.
    holidays : str, list of dates or dict of such lists, optional
        A country or region of the `holidays` package, such as "US" or "DE-BY", or your own dates, by name.
        The effects of each holiday and of the days around it are taken out before the fit, and put back into
        predictions and forecasts. `background_` lists them, as ratios for a series that is never negative.
    links : bool, DataFrame, array (target, source) or dict of lists
        The links that are allowed, matched by label. A series' own lags always are. False fits each series
        as it would be fitted alone, in batches, and `coef_` is then (max_lag, series). Unless all links are
        allowed, no factor is looked for.
    shared : bool
        Fit one set of coefficients for all series of a panel: on their own lags, their neighbours'
        mean, the total, and the covariates. `coef_` then holds the sparse links on top, and the variance is
        that of one negative binomial law.
    neighbours : DataFrame, array (target, source) or dict of lists, optional
        Weights, such as 1 for adjacent districts, matched by label. It needs `shared`.
    deterministic : "auto", None or list
        By default, the seasons, trend, shifts and levels of runs that pass a test. Or just these unpenalised
        terms: "trend", a seasonal period in steps, a pair (period, harmonics), or a list of them.
    factors : "auto", int or None
        Common causes of the series. By default, broad ones are fitted if they pass a test, and the tests of
        links allow for any that the residuals show. A number fits, and allows for, that many.
    outliers : "auto" or None
        By default, cells that were recorded wrongly are treated as missing. Real shocks stay.
    keep : names, positions or "own", optional
        Terms that are never penalised or dropped. "own" keeps each target's terms in its own past.
    lam : "auto", "cv", float or list of floats
        A number bounds the score of standardised columns. "cv" and a list choose by cross-validation.
    threshold : "auto" or float
        A number selects the first-step coefficients above it; "auto" prunes by t-statistics.
    variance : str, callable or KernelVariance
        The model of σ²: "auto", "constant", "mean", "quadratic", "linear", "sparse", "kernel", or
        `variance(features, h)`.
    h_init : array or dict of arrays, optional
        The start of a variance function's h.
    self_weight : bool or callable
        Weight down rows with extreme features, or give `self_weight(features) -> [n]`.
    cov_type : {"hc3", "hac"}
        "hac" allows for serially dependent errors, in selection as well.
    solver : {"auto", "admm", "pivot"}
        "auto" is ADMM for a large batch on a GPU, and else pivots, which run on the CPU.
    folds : int
        The number of consecutive blocks in cross-validation.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large work, else the CPU.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (max_lag,) or (max_lag, target, source)
        The second step, its sandwich error given the support, and the support. Entry i is lag i + 1.
    inputs_ : ndarray (features,) or (target, features)
        Which features the fitted mean depends on.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and the bound that each of its scores meets.
    shared_coef_ : Series
        With `shared`, the shared coefficients by name.
    forecast_weights_ : Series or DataFrame
        The share of each member in the combined predictor. It is worked out on first use.
    outliers_ : DataFrame
        The recording errors: any run, `time`, `series`, `value`, and the value that was `expected`.
    spectral_radius_ : float
        Below 1 if the fit is stationary.
    background_ : DataFrame
        What was found: its `kind`, any `period`, `harmonics` or `time`, its `size`, and in which `series`.
    intercept_ : float or ndarray (target,)
        The constant term.
    block_coef_ : ndarray (terms,) or (target, terms)
        For the columns of your `blocks`.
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
    >>> deaths = ts.datasets.load_cholera()
    >>> model = ts.INAR(max_lag=7).fit(deaths["diarrhoea"])
    >>> model.edges()["lag"].tolist()
    [1, 2, 3]
    >>> model.forecast(3).columns.tolist()
    ['mean', 'lower', 'upper']
    """

    _counts = True

    def fit(self, counts: Any, exog: Any = None, *, exposure: Any = None) -> Self:
        """Fit counts (T,) or (T, series). The row of `exog` at time t enters the mean of the count at t.

        Several runs are a list of tables, a 3-D array (run, time, series), or a table indexed by (run, time).
        With `shared`, the background is in proportion to `exposure`, which is a number for each series or a
        table of them by time; and `exog` may be a dict in which a covariate is a table like the counts.
        """
        return self._fit(counts, exog, exposure)
