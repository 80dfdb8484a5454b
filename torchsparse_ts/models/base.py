"""What every two-step estimator shares: the call to the engine, named results, intervals and tests."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm.auto import tqdm

from torchsparse_ts.estimation.design import Problem
from torchsparse_ts.estimation.engine import Options, fit_problem
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.double_selection import Estimates
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.means.drift import UserDrift
from torchsparse_ts.estimation.means.parameters import as_drift, positions
from torchsparse_ts.estimation.self_weights import self_weights
from torchsparse_ts.estimation.variances.models import VarianceModel
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models.inputs import listed
from torchsparse_ts.models.warning import NonStationaryWarning, warn
from torchsparse_ts.report.summary import Summary

SILENT_SECONDS = 3.0
INTERVAL_NOTES = {
    "double": "Intervals ({level:g}%) and p-values are by double selection: they hold even where selection "
    "missed a term, and need not be centred on the estimate.",
    "paper": "Intervals ({level:g}%) and p-values are the paper's: they assume that selection was exact.",
}
OUTSIDE_NOTE = (
    "An estimate outside its interval stands in for correlated terms that were left out, being too weak or "
    "of a sign that the model forbids. The interval is for its effect with those held fixed."
)


class TwoStepModel(BaseEstimator):
    """An adapter builds features and calls `_fit_terms`. It may fit one response or a panel of targets.

    Of the engine's options it offers those that are its own parameters. Its terms are the features that
    make up `coef_`, then the covariates, then the intercept.
    """

    keep: Any
    device: Any

    def _store(self, arguments: dict[str, Any]) -> None:
        """Keep the constructor's arguments untouched, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _fit_terms(
        self,
        features: Rows,
        response: Tensor,
        names: list[str],
        *,
        targets: pd.Index | None = None,
        n_covariates: int = 0,
        always_kept: Tensor | None = None,
        own: Tensor | None = None,
        revise: Callable[[Regression], Tensor] | None = None,
        variance: VarianceModel | None = None,
        **problem: Any,
    ) -> None:
        """Fit, and set the results. Keywords that are not named here go to `Problem.of`.

        `always_kept` marks features, and `own` (targets, features) those that keep="own" stands for.
        `variance` stands in for the parameter of that name.
        """
        parameters = self.get_params(deep=False) | ({"variance": variance} if variance else {})
        options = Options(
            **{f.name: parameters[f.name] for f in fields(Options) if f.name in parameters}, revise=revise
        )
        theta_init = parameters.get("theta_init")
        drift, theta, own_names = as_drift(parameters.get("drift"), theta_init, features.first)
        if isinstance(drift, UserDrift):
            n_covariates = 0
            if own_names or theta_init is not None:
                # These parameters need not pair off with the features.
                names, always_kept = own_names or [f"theta[{j}]" for j in range(theta.shape[-1])], None
        keep = torch.zeros(len(names), dtype=torch.bool, device=theta.device)
        if own is not None and isinstance(self.keep, str) and self.keep == "own":
            keep = own.squeeze(0)
        else:
            keep[positions(self.keep, names, len(names), "keep")] = True
        keep = keep if always_kept is None else keep | always_kept
        if parameters.get("self_weight", False):
            problem["precision"] = self_weights(parameters["self_weight"], features) * problem.get(
                "precision", 1
            )

        bar = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(
            total=1.0 + 1e-9, desc=type(self).__name__, delay=SILENT_SECONDS, leave=False, bar_format=bar
        ) as shown:
            fit = fit_problem(
                Problem.of(drift, features, response, theta_init=theta, keep=keep, **problem),
                options,
                shown.update,
            )
        self._device = str(response.device)
        self._targets, self._n_main = targets, len(names) - n_covariates
        self.terms_ = [*names, "intercept"] if fit.problem.has_intercept else names
        # Kept on the CPU, so that a pickled model opens on a machine with no GPU.
        self._set_results(fit.to("cpu"))

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        """From (terms,) or (targets, terms) to the shape of `coef_`."""
        return values

    def _facts(self) -> dict[str, object]:
        rows = np.unique(self.n_obs_)
        return {"Rows used": f"{rows[0]:,}" if len(rows) == 1 else f"{rows[0]:,} to {rows[-1]:,}"}

    def _instability(self) -> list[str]:
        """A sentence that says so, if the fit is not stationary."""
        return []

    def _notes(self) -> list[str]:
        return []

    def _warn_if_unstable(self) -> None:
        for note in self._instability():
            warn(note, NonStationaryWarning)

    def _set_results(self, fit: Fit) -> None:
        self._fit, main = fit, self._n_main
        self.coef_, self.stderr_, self.support_, self.dantzig_coef_, self.lam_ = (
            self._shaped(values[..., :main].numpy().copy())
            for values in (fit.coef, fit.stderr, fit.support, fit.dantzig_coef, fit.lam)
        )
        self.exog_coef_ = fit.coef[..., main:].numpy().copy()
        self.intercept_ = fit.intercept.numpy().copy()[()]
        self.h_, self.variance_model_ = fit.h.numpy().copy(), fit.variance_model.name
        self.n_obs_ = fit.problem.frequency.sum(-1).expand(fit.problem.batch).round().long().numpy()[()]
        self.converged_ = bool(fit.converged.all())
        if not self.converged_:
            step = "second step found no root" if fit.feasible.all() else "first step failed"
            where = "" if self._targets is None else f" for {listed(self._targets[~fit.converged.numpy()])}"
            warn(
                f"The {step}{where}, so the fit is not to be trusted. With a nonlinear drift, try another "
                "theta_init, or keep the terms that it cannot do without; with a numeric lam, a larger one.",
                ConvergenceWarning,
            )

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
        return self._table(self._asked_for(terms), alpha, method)[["lower", "upper"]]

    def p_values(self, terms: Any = None, method: str = "double") -> pd.Series:
        """Two-sided p-values for a true value of zero, with the rows of `conf_int`."""
        return self._table(self._asked_for(terms), 0.05, method)["p_value"]

    def linear_combination(self, weights: Any, alpha: float = 0.05, method: str = "double") -> pd.DataFrame:
        """The estimate, error, interval and p-value of uᵀθ (Theorem 2.9).

        `weights` is u: a dict from term names to numbers, or an array that lines up with `terms_` and may
        stop after `coef_`. A list of them gives a row each. A panel gets these rows for every target.
        """
        estimate, covariance = self._on_device().contrasts(self._weight_rows(weights), method)
        found = Estimates(estimate, covariance.diagonal(dim1=-2, dim2=-1).sqrt())
        rows = pd.RangeIndex(estimate.shape[-1], name="combination")
        index = (
            rows
            if self._targets is None
            else pd.MultiIndex.from_product([self._targets.rename("target"), rows])
        )
        return pd.DataFrame({name: values.ravel() for name, values in _columns(found, alpha).items()}, index)

    def wald_test(self, weights: Any, value: Any = 0.0, method: str = "double") -> pd.Series | pd.DataFrame:
        """The χ² test that all rows of `weights` (see `linear_combination`) times θ equal `value`."""
        rows = self._weight_rows(weights)
        if np.linalg.matrix_rank(rows / np.abs(rows).max(1, keepdims=True).clip(1e-300)) < len(rows):
            raise ValueError(
                "The rows of weights are linearly dependent; leave out those that repeat others."
            )
        estimate, covariance = (part.cpu() for part in self._on_device().contrasts(rows, method))
        gap = estimate - estimate.new_tensor(value)
        solved, singular = torch.linalg.solve_ex(covariance, gap.unsqueeze(-1))
        statistic = (gap * solved[..., 0]).sum(-1).masked_fill(singular != 0, torch.nan).reshape(-1).numpy()
        result = {"statistic": statistic, "df": len(rows), "p_value": stats.chi2.sf(statistic, len(rows))}
        table = pd.DataFrame(result, self._targets)
        return table.iloc[0].rename(None) if self._targets is None else table

    def summary(self, alpha: float = 0.05, method: str = "double") -> Summary:
        """The selected terms by name, with intervals and p-values. Its `table` is a DataFrame."""
        check_is_fitted(self)
        fit = self._fit
        facts = {
            **self._facts(),
            "Selected": self._selection(),
            "Variance": self.variance_model_,
            "Errors": f"sandwich ({fit.cov_type.upper()})",
            "Converged": "yes" if self.converged_ else "NO",
        }
        table = self._reported(alpha, method)
        notes = [INTERVAL_NOTES[method].format(level=100 * (1 - alpha)), *self._instability(), *self._notes()]
        if fit.problem.has_intercept and not fit.active[..., -1].all():
            notes.append("An intercept that is not shown is held at its bound, zero.")
        if ((table["estimate"] < table["lower"]) | (table["estimate"] > table["upper"])).any():
            notes.append(OUTSIDE_NOTE)
        return Summary(type(self).__name__, facts, table, tuple(notes))

    def _selection(self) -> str:
        candidates = ~self._fit.problem.keep.expand_as(self._fit.active)
        return f"{int((self._fit.active & candidates).sum()):,} of {int(candidates.sum()):,} candidate terms"

    def _reported(self, alpha: float, method: str) -> pd.DataFrame:
        return self._selected(alpha, method)

    def _selected(self, alpha: float, method: str) -> pd.DataFrame:
        """The second step's estimates on the support, with intervals by `method`."""
        cells = np.flatnonzero(self._fit.active.numpy())
        table = self._table(cells, alpha, method)
        return table.assign(
            estimate=self._fit.theta.numpy().flat[cells], stderr=self._fit.theta_stderr.numpy().flat[cells]
        )

    def _asked_for(self, terms: Any) -> np.ndarray:
        """Flat positions in the array (targets, terms)."""
        check_is_fitted(self)
        cells = np.arange(self._fit.theta.numel()).reshape(self._fit.theta.shape)
        if terms is not None:
            return cells[..., positions(terms, self.terms_, len(self.terms_), "terms")].ravel()
        main = self._shaped(cells[..., : self._n_main])
        return np.concatenate([main.ravel(), cells[..., self._n_main :].T.ravel()])

    def _table(self, cells: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        target, term = np.divmod(cells, len(self.terms_))
        slot = pd.Series(target).groupby(target).cumcount().to_numpy()
        index = np.full(
            (self._fit.problem.batch.numel(), slot.max(initial=-1) + 1), term[0] if len(term) else 0
        )
        index[target, slot] = term
        found = self._on_device().estimates(index[0] if self._targets is None else index, method)
        labels = pd.Index(self.terms_, name="term")[term]
        if self._targets is not None:
            labels = pd.MultiIndex.from_arrays([self._targets[target].rename("target"), labels])
        return pd.DataFrame(
            {name: values[target, slot] for name, values in _columns(found, alpha).items()}, labels
        )

    def _weight_rows(self, weights: Any) -> np.ndarray:
        check_is_fitted(self)
        given = weights.tolist() if isinstance(weights, Tensor | np.ndarray) else weights
        single = isinstance(given, Mapping | pd.Series) or np.isscalar(given[0])
        rows = np.zeros((1 if single else len(given), len(self.terms_)))
        for row, entries in zip(rows, [given] if single else given, strict=True):
            if isinstance(entries, Mapping | pd.Series):
                for term, weight in entries.items():
                    row[positions(term, self.terms_, len(row), "weights")] = weight
            elif len(entries) in (self._n_main, self._fit.coef.shape[-1], len(row)):
                row[: len(entries)] = entries
            else:
                raise ValueError(
                    f"weights has {len(entries)} entries, but there are {self._n_main} coefficients."
                )
        return rows

    def _on_device(self) -> Fit:
        check_is_fitted(self)
        return (
            self._fit.to(self._device) if self._device != "cpu" and torch.cuda.is_available() else self._fit
        )


def _columns(found: Estimates, alpha: float) -> dict[str, np.ndarray]:
    lower, upper = found.conf_int(alpha)
    columns = {**vars(found), "lower": lower, "upper": upper, "p_value": found.p_value}
    return {name: np.atleast_2d(values.cpu().numpy()) for name, values in columns.items()}
