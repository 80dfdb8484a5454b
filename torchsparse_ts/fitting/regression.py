"""Fit a regression, and decide whether its rows are a time series."""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows of a regression, with any positive `weights` and any `clusters`, which count from 0."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None

    def quasi_differences(self, rho: float) -> "Sample":
        """Each row less `rho` times the one before. Both rows' variances add up in its weight."""
        X, y = (serial_errors.quasi_differences(rows, rho) for rows in (self.X, self.y))
        weights = None if self.weights is None else 1 / (1 / self.weights[1:] + rho**2 / self.weights[:-1])
        return Sample(X, y, weights)


def fit_rows(terms: Terms, sample: Sample, options: Options, engine: Engine = fitted) -> DesignFit:
    """The fit of the `sample`. With weights or clusters, no variance is fitted unless the user names one."""
    design = design_of(Rows((as_tensor(sample.X),)), as_tensor(sample.y), terms, options)
    if sample.weights is not None:
        weights = as_tensor(sample.weights / sample.weights.mean())
        design = replace(design, precision=design.precision * weights)
    if sample.clusters is not None:
        design = replace(design, clusters=torch.tensor(sample.clusters))
    if options.variance == "auto" and not (sample.weights is None and sample.clusters is None):
        is_poisson = options.drift == "exponential" and options.loss is None
        options = replace(options, variance="mean" if is_poisson else "constant")
    return engine(design, family_of(design.response, design.drift), options)


def allowing_for_dependence(terms: Terms, sample: Sample, options: Options) -> tuple[DesignFit, str | None]:
    """The fit, and what the summary says of its rows.

    Stationary errors need only HAC. Differences would be inconsistent where an error moves later features, so
    they are kept for errors that may wander, against which no standard error holds.
    """
    X, y = sample.X, sample.y
    fit = fit_rows(terms, sample, options)
    if sample.clusters is not None:
        return fit, None
    if not serial_errors.are_autocorrelated(fit.residuals(standardised=True).nan_to_num(0.0).numpy()):
        return fit, None
    used = fit.fitted.columns.numpy()
    persistent = serial_errors.are_persistent(X[:, used] if used.any() else X, y)
    if serial_errors.is_sorted(y) and not persistent:
        return fit, "sorted by the response, and taken as independent"
    options = replace(options, cov_type="hac")
    fit = fit_rows(terms, sample, options)
    may_difference = fit.design.drift.is_linear and options.is_automatic and persistent
    if not (
        may_difference
        and serial_errors.may_wander(fit.residuals().numpy(), int(fit.support.sum()), X.shape[1])
    ):
        return fit, "serially dependent"
    for _ in range(MAX_ROUNDS):
        support = fit.support
        rho = serial_errors.error_persistence(X[:, support.numpy()], y)
        fit = fit_rows(terms, sample.quasi_differences(rho), options)
        if torch.equal(fit.support, support):
            break
    # Differences say little of the level, so predictions take theirs from the data's mean.
    intercept = fit.coef.new_tensor([np.average(y - X @ fit.coef.numpy(), weights=sample.weights)])
    fit = replace(fit, theta=torch.cat([fit.coef, intercept]))
    return fit, f"errors may wander, so {rho:.3f} times the row before was subtracted"
