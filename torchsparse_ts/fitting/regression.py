"""Fit a regression, and decide whether its rows are a time series."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.levels import Levels, blocks_of
from torchsparse_ts.data.tables import as_tensor, column_names
from torchsparse_ts.design import dependence
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import family_of
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.linalg.rows import Rows

MAX_ROUNDS = 5


def column_terms(table: pd.DataFrame, levels: Levels) -> Terms:
    return Terms.of(column_names(table)).in_blocks(blocks_of(levels))


def fit_rows(terms: Terms, X: np.ndarray, y: np.ndarray, options: Options, engine: Engine = fitted) -> Fit:
    design = Design.of(Rows((as_tensor(X),)), as_tensor(y), terms, options)
    return engine(design, family_of(design.response, design.drift), options)


def allowing_for_dependence(
    terms: Terms, X: np.ndarray, y: np.ndarray, options: Options
) -> tuple[Fit, str | None]:
    """The fit, and what the summary says of its rows.

    Stationary errors need only HAC. Differences would be inconsistent where an error moves later features, so
    they are kept for errors that may wander, against which no standard error holds.
    """
    fit = fit_rows(terms, X, y, options)
    if not dependence.are_autocorrelated(fit.residuals(standardised=True).numpy()):
        return fit, None
    used = fit.fitted.columns.numpy()
    persistent = dependence.are_persistent(X[:, used] if used.any() else X, y)
    if dependence.is_sorted(y) and not persistent:
        return fit, "sorted by the response, and taken as independent"
    options = replace(options, cov_type="hac")
    fit = fit_rows(terms, X, y, options)
    may_difference = fit.design.drift.is_linear and options.is_automatic and persistent
    if not (
        may_difference and dependence.may_wander(fit.residuals().numpy(), int(fit.support.sum()), X.shape[1])
    ):
        return fit, "serially dependent"
    for _ in range(MAX_ROUNDS):
        support = fit.support
        rho = dependence.error_persistence(X[:, support.numpy()], y)
        fit = fit_rows(
            terms, dependence.quasi_differences(X, rho), dependence.quasi_differences(y, rho), options
        )
        if torch.equal(fit.support, support):
            break
    # Differences say little of the level, so predictions take theirs from the data's mean.
    intercept = fit.coef.new_tensor([np.mean(y - X @ fit.coef.numpy())])
    fit = replace(fit, theta=torch.cat([fit.coef, intercept]))
    return fit, f"errors may wander, so {rho:.3f} times the row before was subtracted"
