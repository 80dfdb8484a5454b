"""Diffusions with any drift, observed at discrete times (section 4.1)."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.paths import PathFitter
from torchsparse_ts.models.path_model import PathModel


@dataclass(eq=False, repr=False)
class Diffusion(PathModel):
    """Find the few terms of the drift S in dX = S(φ(X), Z; θ) dt + σ(φ(X), Z) dW.

    Parameters
    ----------
    drift : None, "exponential", "logistic", callable or torch.nn.Module
        The conditional mean; None is linear. Yours is `drift(features[n, d], theta[p]) -> [n]`, with only
        the intercept that you write. Its features are φ(X), then the covariates. If it returns [n, series],
        all series share θ. Or write `drift(features, theta, dt)`, and return the law of the change over a
        step of length dt as a `torch.distributions.Distribution`.
    theta_init : array (p,) or dict of arrays, optional
        The start of your drift's θ: by default, one zero for each feature.
    bounds : dict, optional
        From names or positions of your drift's parameters to (lower, upper), where None is no bound.
    select : {"auto", "parameters", "inputs"}
        "inputs" keeps or drops all the parameters of a feature together. "auto" does so for a neural network.
    basis : callable, optional
        φ, from states (n, series) to terms (n, q); for example `Polynomial(3)`.
    scheme : {"trapezoid", "euler"}
        The second step's score. Euler's is the paper's, and is biased unless steps are very short.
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
    coef_, stderr_, support_ : ndarray (p,) or (target, p)
        The second step, its sandwich error given the support, and the support. They are per unit of time,
        which is a day if the steps come from dates.
    params_ : Tensor or dict of tensors
        For a drift of your own, θ in the form of `theta_init`. Any targets are a first dimension.
    module_ : torch.nn.Module, or a dict of them by target
        If the drift is a module, a copy of it with the fitted parameters.
    inputs_ : ndarray (features,) or (target, features)
        Which features the fitted mean depends on.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and the bound that each of its scores meets.
    noise_covariance_ : ndarray (series, series)
        Of σ dW, per unit of time, averaged over the data.
    outliers_ : DataFrame
        The recording errors: any run, `time`, `series`, `value`, and the value that was `expected`.
    background_ : DataFrame
        What was found: its `kind`, any `period`, `harmonics` or `time`, its `size`, and in which `series`.
    intercept_ : float or ndarray (target,)
        The constant term. Zero for a drift of your own.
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
    >>> import torch
    >>> seed = torch.Generator().manual_seed(0)
    >>> x = ts.simulate.euler_maruyama(lambda x, t: x - x**3, 1.0, 5000, 0.1, substeps=3, generator=seed)
    >>> ts.Diffusion(basis=ts.Polynomial(3)).fit(x, dt=0.1).support_.tolist()
    [True, False, True]
    """

    drift: Any = None
    theta_init: Any = None
    _: KW_ONLY
    bounds: Any = None
    select: str = "auto"
    basis: Any = None

    def fit(self, x: Any, exog: Any = None, dt: Any = None) -> Self:
        """Fit a path (T,) or (T, series). `dt` is the time between rows: by default, that of the index.

        Several runs are a list of tables, a 3-D array (run, time, series), or a table indexed by (run, time).
        """
        return self._fit(x, exog, dt)

    def _fitter(self, options: Options) -> PathFitter:
        return PathFitter(self.basis, self.scheme, replace(options, for_diffusion=True))
