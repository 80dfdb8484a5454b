"""Fit a regression, and decide whether its rows are a time series."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.core.family import family_of
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.data.levels import Levels, categories_of
from torchsparse_ts.data.tables import as_tensor, column_names
from torchsparse_ts.estimation import serial_errors
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.linalg.rows import Rows

MAX_ROUNDS = 5


def column_terms(table: pd.DataFrame, levels: Levels) -> Terms:
    return Terms.of(column_names(table)).in_categories(categories_of(levels))


def fit_rows(
    terms: Terms, X: np.ndarray, y: np.ndarray, options: Options, engine: Engine = fitted
) -> DesignFit:
    design = design_of(Rows((as_tensor(X),)), as_tensor(y), terms, options)
    return engine(design, family_of(design.response, design.drift), options)


def allowing_for_dependence(
    terms: Terms, X: np.ndarray, y: np.ndarray, options: Options
) -> tuple[DesignFit, str | None]:
    """The fit, and what the summary says of its rows.

    Stationary errors need only HAC. Differences would be inconsistent where an error moves later features, so
    they are kept for errors that may wander, against which no standard error holds.
    """
    fit = fit_rows(terms, X, y, options)
    if not serial_errors.are_autocorrelated(fit.residuals(standardised=True).nan_to_num(0.0).numpy()):
        return fit, None
    used = fit.fitted.columns.numpy()
    persistent = serial_errors.are_persistent(X[:, used] if used.any() else X, y)
    if serial_errors.is_sorted(y) and not persistent:
        return fit, "sorted by the response, and taken as independent"
    options = replace(options, cov_type="hac")
    fit = fit_rows(terms, X, y, options)
    may_difference = fit.design.drift.is_linear and options.is_automatic and persistent
    if not (
        may_difference
        and serial_errors.may_wander(fit.residuals().numpy(), int(fit.support.sum()), X.shape[1])
    ):
        return fit, "serially dependent"
    for _ in range(MAX_ROUNDS):
        support = fit.support
        rho = serial_errors.error_persistence(X[:, support.numpy()], y)
        fit = fit_rows(
            terms, serial_errors.quasi_differences(X, rho), serial_errors.quasi_differences(y, rho), options
        )
        if torch.equal(fit.support, support):
            break
    # Differences say little of the level, so predictions take theirs from the data's mean.
    intercept = fit.coef.new_tensor([np.mean(y - X @ fit.coef.numpy())])
    fit = replace(fit, theta=torch.cat([fit.coef, intercept]))
    return fit, f"errors may wander, so {rho:.3f} times the row before was subtracted"
