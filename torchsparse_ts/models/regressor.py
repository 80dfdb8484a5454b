"""Sparse regression in two steps (section 2)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils.validation import column_or_1d
from torch import Tensor

from torchsparse_ts.data.foreign import as_pandas, as_timed
from torchsparse_ts.data.levels import levels_of, with_indicators
from torchsparse_ts.data.tables import (
    as_features,
    as_table,
    as_tensor,
    refuse_extreme_units,
    refuse_unsplit,
    require_same_order,
)
from torchsparse_ts.estimation.sandwich import COV_TYPES
from torchsparse_ts.fitting.regression import Sample, allowing_for_dependence, column_terms, fit_rows
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.results.regression import RegressionResult
from torchsparse_ts.storage.fits import Stored
from torchsparse_ts.storage.regression import restored_regression, stored_regression


@dataclass(eq=False, repr=False)
class TwoStepRegressor(RegressorMixin, TwoStepModel[RegressionResult]):
    """Select columns with the Dantzig selector, then refit them with weights 1/σ².

    Parameters
    ----------
    drift : None, "exponential", "logistic", callable or torch.nn.Module
        The conditional mean; None is linear. Yours is `drift(features[n, d], theta[p]) -> [n]`, with only
        the intercept that you write. It may return a law, a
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
    keep : names or positions, optional
        Terms that are never penalised or dropped.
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
    cov_type : {"auto", "hc3", "hac"}
        "hc3" takes the rows as independent. "hac" allows for serially dependent errors, in selection as well.
        "auto" chooses from the residuals, and fits differences if they may be a random walk.
    solver : {"auto", "admm", "pivot"}
        "auto" is ADMM for a large batch on a GPU, and else pivots, which run on the CPU.
    folds : int
        The number of consecutive blocks in cross-validation.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large work, else the CPU.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (p,)
        The second step, its sandwich error given the support, and the support.
    params_ : Tensor or dict of tensors
        For a drift of your own, θ in the form of `theta_init`.
    module_ : torch.nn.Module
        If the drift is a module, a copy of it with the fitted parameters.
    states_ : ndarray (n,) or (n, s)
        With `state_init`, the state that each row returned.
    inputs_ : ndarray (features,)
        Which features the fitted mean depends on.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and the bound that each of its scores meets.
    n_features_in_, feature_names_in_ : int, ndarray
        As in scikit-learn.
    intercept_ : float
        The constant term. Zero for a drift of your own.
    exog_coef_ : ndarray
        Empty, since this model has no separate covariates.
    variance_model_, h_ : str, ndarray
        The variance model that was used, and its parameters.
    terms_ : list of str
        The names that `keep`, `conf_int` and `linear_combination` take.
    n_obs_ : int
        The number of rows used.
    converged_ : bool
        Whether both steps succeeded.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 301))
    >>> model = ts.TwoStepRegressor().fit(X[:, :300], 2 * X[:, 7] + X[:, 300])
    >>> model.summary().table.index.tolist()
    ['x7', 'intercept']
    """

    drift: Any = None
    theta_init: Any = None
    _: KW_ONLY
    bounds: Any = None
    select: str = "auto"
    state_init: Any = None
    loss: Any = None
    h_init: Any = None
    self_weight: Any = False
    cov_type: str = "auto"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to features `X` (n, d) and a response `y` (n,).

        Parameters
        ----------
        X, y : array, DataFrame or tensor
        sample_weight : array (n,), optional
            Weights as in weighted least squares: only their ratios matter. Rows of weight 0 are left out.
        groups : array (n,), optional
            A label for each row, such as its firm. The errors of a group may be correlated in any way.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        X = as_timed(X)
        y = as_pandas(y)
        refuse_unsplit(X, "X")
        for name, column in {"y": y, "sample_weight": sample_weight, "groups": groups}.items():
            require_same_order(X=X, **{name: column})
        if self.cov_type not in ("auto", *COV_TYPES):
            raise ValueError(f"cov_type must be one of {('auto', *COV_TYPES)}; got {self.cov_type!r}.")
        if groups is not None and self.cov_type == "hac":
            raise ValueError("groups allow for any dependence within a group, so leave cov_type='hac' out.")
        levels = levels_of(X, "X")
        table = as_table(with_indicators(X, levels, "X"), "X")
        response = column_or_1d(
            as_table(y, "y", allow_1d=True).to_numpy(), warn=len(getattr(y, "shape", ())) == 2
        )
        if len(response) != len(table):
            raise ValueError(f"X has {len(table)} rows, but y has {len(response)}.")
        refuse_extreme_units(table, "X")
        refuse_extreme_units(pd.DataFrame({"y": response}), "y")

        terms = column_terms(table, levels)
        sample = _sample(table.to_numpy(), response, sample_weight, groups)
        if self.cov_type == "auto":
            fit, rows = allowing_for_dependence(terms, sample, self._options(X, cov_type="hc3"))
        else:
            fit, rows = fit_rows(terms, sample, self._options(X)), None
        columns = table.columns if isinstance(X, pd.DataFrame) or levels else None
        result = RegressionResult(fit, columns, levels, rows, is_weighted=sample_weight is not None)
        return self._adopt_with_warnings(result)

    def predict(self, X: Any) -> np.ndarray:
        """The fitted mean of each row of `X`. A state starts again from `state_init`."""
        result = self._fitted()
        table = as_features(self, with_indicators(as_timed(X), result.levels, "X"))
        return result.fit.design.mean(Rows((as_tensor(table),)), result.fit.theta).numpy()

    def _stored(self) -> Stored:
        return stored_regression(self._fitted())

    def _restore(self, stored: Stored) -> Self:
        return self._adopt(restored_regression(stored, self._options(cov_type=stored["fit"]["error type"])))


def _sample(X: np.ndarray, y: np.ndarray, sample_weight: Any, groups: Any) -> Sample:
    """The rows that have a positive weight, with their groups numbered."""
    used: Any = slice(None)
    weights = clusters = None
    if sample_weight is not None:
        weights = _column(as_table(sample_weight, "sample_weight", allow_1d=True), "sample_weight", len(y))
        if (weights < 0).any() or not weights.any():
            raise ValueError("sample_weight must have no negative weight, and not every weight may be zero.")
        used = weights > 0
        weights = weights[used]
    if groups is not None:
        clusters, labels = pd.factorize(_column(as_pandas(groups), "groups", len(y))[used])
        if (clusters < 0).any() or len(labels) < 2:
            raise ValueError("groups must have a label in every row, and at least two different labels.")
    return Sample(X[used], y[used], weights, clusters)


def _column(values: Any, name: str, n: int) -> np.ndarray:
    column = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if column.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} needs one value for each of the {n} rows; got shape {column.shape}.")
    return column.ravel()
