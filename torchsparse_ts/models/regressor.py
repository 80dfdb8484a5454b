"""Sparse regression in two steps (section 2)."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.models.inputs import (
    as_features,
    as_table,
    as_tensor,
    choose_device,
    column_names,
    require_same_order,
)


class TwoStepRegressor(RegressorMixin, TwoStepModel):
    """Select columns with the Dantzig selector, then refit them with weights 1/σ².

    Parameters
    ----------
    drift, theta_init, lam, threshold, variance, h_init, keep, self_weight, cov_type, solver, folds
        As in `two_step`. `keep` may name columns.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large data, else the CPU.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (p,)
        The second step, its sandwich error and the selected terms.
    dantzig_coef_, lam_ : ndarray (p,)
        The first step, and the bound on each score that it meets.
    intercept_ : float
    h_ : ndarray
        The parameters of the variance model named by `variance_model_`.
    terms_ : list of str
    converged_ : bool
    """

    def __init__(
        self,
        drift: Any = None,
        theta_init: Any = None,
        *,
        lam: Any = "auto",
        threshold: Any = "auto",
        variance: Any = "auto",
        h_init: Any = None,
        keep: Any = None,
        self_weight: Any = False,
        cov_type: str = "hc3",
        solver: str = "auto",
        folds: int = 5,
        device: Any = None,
    ) -> None:
        self._store(locals())

    @with_autograd
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (n, d) and a response `y` (n,)."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        require_same_order(X=X, y=y)
        table = as_features(self, X, reset=True)
        response = as_table(y, "y", allow_1d=True).to_numpy()
        response = column_or_1d(response, warn=len(getattr(y, "shape", ())) == 2)
        if len(response) != len(table):
            raise ValueError(f"X has {len(table)} rows, but y has {len(response)}.")
        device = choose_device(self.device, X, table.size)
        self._fit_terms(Rows((as_tensor(table, device),)), as_tensor(response, device), column_names(table))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted mean of each row of `X`."""
        check_is_fitted(self)
        features = as_tensor(as_features(self, X, reset=False), torch.device("cpu"))
        return self._fit.mean_at(Rows((features,))).numpy()
