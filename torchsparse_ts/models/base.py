"""What every two-step estimator shares: the call to the engine, its one assignment, intervals and tests."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from torchsparse_ts.data.tables import listed
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.family import Family
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.devices import CPU, choose_device
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.models import archive
from torchsparse_ts.models.result import Result
from torchsparse_ts.models.warning import NonStationaryWarning, warn
from torchsparse_ts.report.summary import Summary

SILENT_SECONDS = 3.0
# `fitted`, or what stands in for it when a saved model is opened.
Engine = Callable[[Design, Family, Options], Fit]
Estimator = TypeVar("Estimator", bound=BaseEstimator)


def fitted(design: Design, family: Family, options: Options) -> Fit:
    """The engine's fit, with a progress bar if it takes long.

    Designs are built, and fits are kept, on the CPU, so that a pickle opens on a machine with no GPU.
    """
    work = design.batch.numel() * design.features.n_rows * len(design.terms)
    device = choose_device(options.device, None, work)
    bar = "Fitting: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=1.0 + 1e-9, delay=SILENT_SECONDS, leave=False, bar_format=bar) as shown:
        fit = fit_design(*moved((design, family), device), options, shown.update)
    if device == CPU:
        return fit
    design = replace(design, frequency=fit.design.frequency)  # Gaps cost each target rows of its own.
    return replace(fit, design=design, family=family, workplace=device).to(CPU)


def adopt(estimator: Estimator, results: dict[str, Any]) -> Estimator:
    """Replace all results in one assignment, so that a fit that fails leaves the last one whole."""
    estimator.__dict__ = (
        {name: value for name, value in vars(estimator).items() if name[-1] != "_"}
        | results
        | {"_fitted_settings": archive.settings_of(estimator)}
    )
    return estimator


@dataclass(eq=False, repr=False, kw_only=True)
class TwoStepModel(BaseEstimator):
    """It holds its parameters and, once fitted, one frozen `Result`."""

    keep: Any = None
    lam: Any = "auto"
    threshold: Any = "auto"
    variance: Any = "auto"
    solver: str = "auto"
    folds: int = 5
    device: Any = None

    save = archive.save

    def _options(self, data: Any, **others: Any) -> Options:
        own = self.get_params(deep=False)
        if self.device is None and isinstance(data, torch.Tensor):
            own["device"] = data.device
        return Options(**{f.name: own[f.name] for f in fields(Options) if f.name in own} | others)

    def _adopt(self, result: Result, **attributes: Any) -> Self:
        fit = result.fit
        if fit.collapsed.any():
            warn(
                "Selection collapsed to a point where the drift's gradient vanishes, and which fits worse "
                "than all terms do, so the fit is not to be trusted. Hidden units stand in for each other, "
                "and cannot be selected one by one: freeze them with requires_grad_(False), or use a basis.",
                ConvergenceWarning,
            )
        elif not fit.converged.all():
            step = "second step found no root" if fit.feasible.all() else "first step failed"
            where = "" if result.targets is None else f" for {listed(result.targets[~fit.converged.numpy()])}"
            warn(
                f"The {step}{where}, so the fit is not to be trusted. {fit.advice}",
                ConvergenceWarning,
            )
        if result.instability:
            warn(result.instability, NonStationaryWarning)
        return adopt(self, result.attributes() | attributes | {"_result": result})

    def _fitted(self) -> Any:
        check_is_fitted(self)
        return self._result

    def conf_int(self, alpha: float = 0.05, terms: Any = None, method: str = "double") -> pd.DataFrame:
        """Intervals at level 1 − alpha, with columns `lower` and `upper`.

        Parameters
        ----------
        alpha : float
        terms : names or positions from `terms_`, optional
            By default every term, in the order of `coef_.ravel()`, then covariates, then the intercept.
        method : {"double", "paper"}
            Double selection holds even where selection misses, and costs one refit for each term.
            The paper's interval assumes exact selection, and is zero for an unselected term.
        """
        return self._fitted().asked_for(terms, alpha, method)[["lower", "upper"]]

    def p_values(self, terms: Any = None, method: str = "double") -> pd.Series:
        """Two-sided p-values for a true value of zero, with the rows of `conf_int`."""
        return self._fitted().asked_for(terms, 0.05, method)["p_value"]

    def linear_combination(self, weights: Any, alpha: float = 0.05, method: str = "double") -> pd.DataFrame:
        """The estimate, error, interval and p-value of uᵀθ (Theorem 2.9).

        `weights` is u: a dict from term names to numbers, or an array that lines up with `terms_` and may
        stop after `coef_`. A list of them gives a row each. A panel gets these rows for every target.
        """
        return self._fitted().combinations(weights, alpha, method)

    def wald_test(self, weights: Any, value: Any = 0.0, method: str = "double") -> pd.Series | pd.DataFrame:
        """The χ² test that all rows of `weights` (see `linear_combination`) times θ equal `value`."""
        rows, estimate, covariance, targets = self._fitted().contrasts(weights, method)
        if np.linalg.matrix_rank(rows / np.abs(rows).max(1, keepdims=True).clip(1e-300)) < len(rows):
            raise ValueError(
                "The rows of weights are linearly dependent; leave out those that repeat others."
            )
        gap = estimate - estimate.new_tensor(value)
        solved, singular = torch.linalg.solve_ex(covariance, gap.unsqueeze(-1))
        statistic = (gap * solved[..., 0]).sum(-1).masked_fill(singular != 0, torch.nan).reshape(-1).numpy()
        columns = {"statistic": statistic, "df": len(rows), "p_value": stats.chi2.sf(statistic, len(rows))}
        table = pd.DataFrame(columns, targets)
        return table.iloc[0].rename(None) if targets is None else table

    def summary(self, alpha: float = 0.05, method: str = "double") -> Summary:
        """The selected terms by name, with intervals and p-values. Its `table` is a DataFrame."""
        result = self._fitted()
        terms = result.terms
        candidates = (~terms.kept | terms.tentative).expand_as(result.fit.active).numpy()[..., terms.shown]
        selected = (
            f"{(result.listed[:, terms.shown] & candidates).sum():,} of {candidates.sum():,} candidate terms"
        )
        return result.summary(type(self).__name__, result.selected(alpha, method), selected, alpha, method)
