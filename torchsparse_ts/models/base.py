"""What every two-step estimator shares: its options, its one result, and its intervals and tests."""

from dataclasses import dataclass, fields
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.tables import listed
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.means.parameters import Layout, as_given, with_parameters
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.devices import choose_device
from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.models.estimator import Estimator
from torchsparse_ts.report.summary import Summary
from torchsparse_ts.results.result import Result
from torchsparse_ts.results.warning import NonStationaryWarning, warn

AnyResult = TypeVar("AnyResult", bound=Result)
# These results are None unless they apply, in every model that has the setting beside them.
AS_WRITTEN = {"params_": "drift", "module_": "drift", "states_": "state_init"}


@dataclass(eq=False, repr=False, kw_only=True)
class TwoStepModel(Estimator, Generic[AnyResult]):
    """An estimator with its parameters and, once it is fitted, one frozen `Result`."""

    keep: Any = None
    lam: Any = "auto"
    threshold: Any = "auto"
    variance: Any = "auto"
    solver: str = "auto"
    folds: int = 5
    device: Any = None

    def _options(self, data: Any = None, **overrides: Any) -> Options:
        """The engine's options among the parameters. With no device named, a tensor of `data` names it."""
        own = self.get_params(deep=False) | overrides
        if self.device is None and isinstance(data, torch.Tensor):
            own["device"] = choose_device(None, data, 0)
        return Options(**{field.name: own[field.name] for field in fields(Options) if field.name in own})

    def _adopt(self, result: AnyResult) -> Self:
        return self._replace_results(result.attributes() | self._as_written(result) | {"_result": result})

    def _as_written(self, result: AnyResult) -> dict[str, Any]:
        """For a drift of the user's own: its fitted parameters, module and states, in their given forms."""
        settings = self.get_params(deep=False)
        drift = settings.get("drift")
        found: dict[str, Any] = {name: None for name, setting in AS_WRITTEN.items() if setting in settings}
        if not callable(drift):
            return found
        fit = result.fit
        assert isinstance(fit, DesignFit)
        theta = fit.theta[..., torch.from_numpy(fit.terms.group != Group.BACKGROUND)]
        found["params_"] = as_given(theta, drift, settings["theta_init"])
        if isinstance(drift, torch.nn.Module):
            modules = [with_parameters(drift, each) for each in torch.atleast_2d(theta)]
            found["module_"] = (
                modules[0] if result.targets is None else dict(zip(result.targets, modules, strict=True))
            )
        if (states := fit.states) is not None:
            layout, _ = Layout.of(settings["state_init"], theta)
            found["states_"] = result.labelled_states(states, layout.names("state"))
        return found

    def _adopt_with_warnings(self, result: AnyResult) -> Self:
        """Become the `result`, and warn if its fit failed or is not stationary."""
        fit = result.fit
        if not fit.converged.all():
            step = "second step found no root" if fit.feasible.all() else "first step failed"
            where = "" if result.targets is None else f" for {listed(result.targets[~fit.converged.numpy()])}"
            warn(f"The {step}{where}, so the fit is not to be trusted. {fit.advice}", ConvergenceWarning)
        if result.instability:
            warn(result.instability, NonStationaryWarning)
        return self._adopt(result)

    def _fitted(self) -> AnyResult:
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
            "double" holds even where selection misses a term. It is one regression on all columns where
            rows are plenty, and double selection where they are not.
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
        if np.linalg.matrix_rank(normalize(rows, norm="max")) < len(rows):
            raise ValueError(
                "The rows of weights are linearly dependent; leave out those that repeat others."
            )
        gap = estimate - estimate.new_tensor(value)
        statistic = (
            (gap * solved(covariance, gap)).sum(-1).nan_to_num(torch.nan, torch.nan).reshape(-1).numpy()
        )
        freedom = self._fitted().fit.freedom
        law = stats.f(len(rows), freedom, scale=len(rows)) if freedom else stats.chi2(len(rows))
        columns = {"statistic": statistic, "df": len(rows), "p_value": law.sf(statistic)}
        table = pd.DataFrame(columns, targets)
        return table.iloc[0].rename(None) if targets is None else table

    def summary(self, alpha: float = 0.05, method: str = "double") -> Summary:
        """The selected terms by name, with intervals and p-values. Its `table` is a DataFrame."""
        result = self._fitted()
        terms = result.terms
        is_candidate = (~terms.kept | terms.tentative).expand_as(result.fit.active).numpy()[..., terms.shown]
        in_fit = result.listed[:, terms.shown]
        selected = f"{(in_fit & is_candidate).sum():,} of {is_candidate.sum():,} candidate terms"
        if kept := (in_fit & ~is_candidate & (terms.group[terms.shown] != Group.INTERCEPT)).sum():
            selected += f", beside {kept:,} always kept"
        return result.summary(type(self).__name__, result.selected(alpha, method), selected, alpha, method)
