"""Sparse regression in two steps (section 2)."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils.validation import column_or_1d

from torchsparse_ts.data.levels import blocks_of, levels_of, with_indicators
from torchsparse_ts.data.tables import (
    as_features,
    as_table,
    as_tensor,
    column_names,
    features_seen,
    require_same_order,
)
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import family_of
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.sandwich import COV_TYPES
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models.base import Engine, TwoStepModel, fitted
from torchsparse_ts.models.result import Result, rows_used
from torchsparse_ts.models.saved.fits import recalling, stored_fit
from torchsparse_ts.models.serial_regression import allowing_for_dependence


def _fit_rows(columns: Terms, X: np.ndarray, y: np.ndarray, options: Options, engine: Engine = fitted) -> Fit:
    design = Design.of(Rows((as_tensor(X),)), as_tensor(y), columns, options)
    return engine(design, family_of(design.response, design.drift), options)


@dataclass(eq=False, repr=False)
class TwoStepRegressor(RegressorMixin, TwoStepModel):
    """Select columns with the Dantzig selector, then refit them with weights 1/σ².

    Parameters
    ----------
    drift : None, "exponential", "logistic", callable or torch.nn.Module
        The conditional mean; None is linear. Yours is `drift(features[n, d], theta[p]) -> [n]`, with only
        the intercept that you write.
    theta_init : array (p,) or dict of arrays, optional
        The start of your drift's θ: by default, one zero for each feature.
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
    h_init: Any = None
    self_weight: Any = False
    cov_type: str = "auto"

    @with_autograd
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (n, d) and a response `y` (n,)."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        require_same_order(X=X, y=y)
        if self.cov_type not in ("auto", *COV_TYPES):
            raise ValueError(f"cov_type must be one of {('auto', *COV_TYPES)}; got {self.cov_type!r}.")
        automatic = self.cov_type == "auto"
        levels = levels_of(X, "X")
        X = with_indicators(X, levels, "X")
        table, options = as_table(X, "X"), self._options(X, cov_type="hc3" if automatic else self.cov_type)
        response = as_table(y, "y", allow_1d=True).to_numpy()
        response = column_or_1d(response, warn=len(getattr(y, "shape", ())) == 2)
        if len(response) != len(table):
            raise ValueError(f"X has {len(table)} rows, but y has {len(response)}.")
        fit_rows, data = (
            partial(_fit_rows, Terms.of(column_names(table)).in_blocks(blocks_of(levels))),
            (table.to_numpy(), response, options),
        )
        fit, facts = allowing_for_dependence(fit_rows, *data) if automatic else (fit_rows(*data), {})
        return self._adopt(
            Result(fit, facts=rows_used(fit) | facts), _levels=levels, **features_seen(X, table)
        )

    def _stored(self) -> dict[str, Any]:
        """The rows as they were fitted, which may be differences."""
        result = self._fitted()
        design = result.fit.design
        return {
            "X": design.features.read().numpy(),
            "y": design.response.numpy(),
            "columns": self._fitted_columns,
            "levels": self._levels,
            "facts": result.facts,
            "fit": stored_fit(result.fit),
        }

    def _restore(self, stored: dict[str, Any]) -> Self:
        table, levels = pd.DataFrame(stored["X"], columns=stored["columns"]), stored["levels"]
        columns, options = (
            Terms.of(column_names(table)).in_blocks(blocks_of(levels)),
            self._options(None, cov_type="hc3"),
        )
        fit = _fit_rows(columns, stored["X"], stored["y"], options, recalling(stored["fit"]))
        seen = features_seen(None if stored["columns"] is None else table, table)
        return self._adopt(Result(fit, facts=stored["facts"]), _levels=levels, **seen)

    def predict(self, X: Any) -> np.ndarray:
        """The fitted mean of each row of `X`."""
        fit = self._fitted().fit
        features = Rows((as_tensor(as_features(self, with_indicators(X, self._levels, "X"))),))
        return fit.design.mean(features, fit.theta).numpy()
