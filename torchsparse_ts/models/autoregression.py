"""Sparse autoregression with any drift (section 3.1)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from torchsparse_ts.models.lag_model import LagModel


@dataclass(eq=False, repr=False)
class Autoregression(LagModel):
    """Find the few lags, of one series or of a panel, that drive the next value.

    Parameters
    ----------
    max_lag : int
        The longest candidate lag. Be generous: only the lags that matter are kept.
    drift : None, "exponential", "logistic", callable or torch.nn.Module
        The conditional mean; None is linear. Yours is `drift(features[n, d], theta[p]) -> [n]`, with only
        the intercept that you write. Its features are the lags, from lag 1 up, then the covariates. If it
        returns [n, series], all series share θ. It may return a law, a
        `torch.distributions.Distribution`, in place of the mean.
    theta_init : array (p,) or dict of arrays, optional
        The start of your drift's θ: by default, one zero for each feature.
    bounds : dict, optional
        From names or positions of your drift's parameters to (lower, upper), where None is no bound.
    select : {"auto", "parameters", "inputs"}
        "inputs" keeps or drops all the parameters of a feature together. "auto" does so for a neural network.
    state_init : number, array or dict of them, optional
        The state before the first row. Your drift is then `drift(features, theta, state) -> (mean or law,
        state)`, where each row is given the state that the row before returned.
    loss : callable, optional
        `loss(response, prediction)` for each row, such as `Quantile(0.9)`, in place of least squares.
    basis : callable, optional
        φ, from lags (n, max_lag × series) to terms (n, q); for example `Polynomial(3)`.
    blocks : list of Block, optional
        More candidate terms, which you work out from the past and the time. See `Block`.
    log : bool
        Fit the logarithm of each series, as suits one that grows in proportion. Predictions and forecasts are
        in the data's units; coefficients and residuals are those of the logarithms.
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
        mean, the mean of all, and the covariates. `coef_` then holds the sparse links on top, and the
        variance is constant for each series.
    neighbours : DataFrame, array (target, source) or dict of lists, optional
        Weights, such as 1 for adjacent districts, matched by label. It needs `shared`.
    deterministic : "auto", "search", None or list
        By default, the seasons, trend, shifts and levels of runs that pass a test. Or just these unpenalised
        terms: "trend", a seasonal period in steps, a pair (period, harmonics), or a list of them. A drift of
        your own gets what is found only with "search"; by default the summary just names it.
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
        The second step, its sandwich error given the support, and the support. Entry i is lag i + 1. With a
        basis or your own drift, (p,) or (target, p).
    params_ : Tensor or dict of tensors
        For a drift of your own, θ in the form of `theta_init`. Any targets are a first dimension.
    module_ : torch.nn.Module, or a dict of them by target
        If the drift is a module, a copy of it with the fitted parameters.
    states_ : Series or DataFrame
        With `state_init`, the state that each row returned.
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
        Below 1 if a linear fit is stationary; NaN for other fits.
    background_ : DataFrame
        What was found: its `kind`, any `period`, `harmonics` or `time`, its `size`, and in which `series`.
    intercept_ : float or ndarray (target,)
        The constant term. Zero for a drift of your own.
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
    >>> model = ts.Autoregression(max_lag=12).fit(ts.datasets.load_sunspots())
    >>> model.summary().table.index.tolist()
    ['lag 1', 'lag 2', 'lag 9', 'intercept']
    >>> model.forecast(2).index.tolist()
    [2009, 2010]
    """

    drift: Any = None
    theta_init: Any = None
    _: KW_ONLY
    bounds: Any = None
    select: str = "auto"
    state_init: Any = None
    loss: Any = None
    basis: Any = None
    log: bool = False

    def fit(self, x: Any, exog: Any = None) -> Self:
        """Fit a series (T,) or a panel (T, series). The row of `exog` at time t enters the mean of xₜ.

        Several runs are a list of tables, a 3-D array (run, time, series), or a table indexed by (run, time).
        """
        return self._fit(x, exog, None)
