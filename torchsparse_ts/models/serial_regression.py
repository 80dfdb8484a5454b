"""The regression of `cov_type="auto"`, which decides whether its rows are a time series."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from torchsparse_ts.design import dependence
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options

MAX_ROUNDS = 5
FitRows = Callable[[np.ndarray, np.ndarray, Options], Fit]


def allowing_for_dependence(
    fit_rows: FitRows, X: np.ndarray, y: np.ndarray, options: Options
) -> tuple[Fit, dict[str, object]]:
    """The fit, and what the summary says of its rows.

    Stationary errors need only HAC. Differences would be inconsistent where an error moves later features, so
    they are kept for errors that may wander, against which no standard error holds.
    """
    fit = fit_rows(X, y, options)
    if not dependence.are_autocorrelated(fit.residuals(standardised=True).numpy()):
        return fit, {}
    used = fit.fitted.columns.numpy()
    persistent = dependence.are_persistent(X[:, used] if used.any() else X, y)
    if dependence.is_sorted(y) and not persistent:
        return fit, {"Rows": "sorted by the response, and taken as independent"}
    options = replace(options, cov_type="hac")
    fit = fit_rows(X, y, options)
    plain = fit.design.drift.is_linear and options.is_automatic
    wanders = partial(dependence.may_wander, fit.residuals().numpy(), int(fit.support.sum()), X.shape[1])
    if not (plain and persistent and wanders()):
        return fit, {"Rows": "serially dependent"}
    for _ in range(MAX_ROUNDS):
        support = fit.support
        rho = dependence.error_persistence(X[:, support.numpy()], y)
        fit = fit_rows(dependence.quasi_differences(X, rho), dependence.quasi_differences(y, rho), options)
        if torch.equal(fit.support, support):
            break
    # Differences say little of the level, so predictions take theirs from the data's mean.
    theta = torch.cat([fit.coef, fit.coef.new_tensor([np.mean(y - X @ fit.coef.numpy())])])
    return replace(fit, theta=theta), {
        "Rows": f"errors may wander, so {rho:.3f} times the row before was subtracted"
    }
