"""A fit with the user's labels, and the tables that are functions of it."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.fit import Fit
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.report.summary import LEVELS, Summary

Facts = dict[str, object]
# For each method of `conf_int`: the heading of the estimates, and the note that explains it.
ESTIMATES = {
    "double": (
        "adjusted",
        "The sparse fit has the selected terms alone, and makes the predictions. The adjusted estimate also "
        "controls for the terms that were not selected, so its interval holds even if selection missed one.",
    ),
    "paper": (
        "sparse fit",
        "Errors, intervals and p-values assume that exactly the right terms were selected.",
    ),
}
# The models of the variance, by their names in the setting `variance`.
VARIANCES = {
    "mean": "proportional to the mean",
    "quadratic": "quadratic in the mean",
    "power": "a power of the mean",
    "linear": "linear in the selected terms",
    "sparse": "may change with the predictors (log-linear)",
    "quadratic or sparse": "changes with the mean or with the predictors, by series",
    "kernel": "a smooth function of the selected terms",
    "function": "your function",
}
INFINITE_NOTE = (
    "An infinite estimate belongs to a term whose rows all lie at one end of the response's range. Its "
    "sparse fit is large enough to predict that, and its interval has one bound."
)
# The summary names a selected term whose standard error the other columns multiply by this much.
CONFOUNDED = 3.0
MOST_NAMED = 2


class Contrasts(NamedTuple):
    """Combinations (q, terms) of θ, with their estimates and covariance for each of any `targets`."""

    rows: np.ndarray
    estimate: Tensor
    covariance: Tensor
    targets: pd.Index | None


class Result:
    """A fit with the user's labels. With `by_target`, `coef_` has a dimension even for one target."""

    by_target: ClassVar[bool] = False

    @property
    def fit(self) -> Fit:
        raise NotImplementedError

    @property
    def targets(self) -> pd.Index | None:
        """The names of the responses, if there are several and each has its own θ."""
        return None

    @property
    def instability(self) -> str:
        """A sentence if the fit is not stationary."""
        return ""

    def facts(self) -> Facts:
        """The first lines of the summary."""
        return {}

    def notes(self) -> list[str]:
        return []

    @property
    def terms(self) -> Terms:
        return self.fit.terms

    @property
    def listed(self) -> np.ndarray:
        """The support (targets, terms), less the background."""
        return np.atleast_2d(self.fit.active.numpy()) & (self.terms.group != Group.BACKGROUND)

    def arranged(self, values: Any) -> np.ndarray:
        """The `values` (..., terms) in the shape of `coef_`."""
        return self.terms.arranged(np.array(np.asarray(values), ndmin=2 if self.by_target else 1))

    def labelled_states(self, states: Tensor, names: list[str]) -> Any:
        """The `states` (n, s) of a drift, whose entries have these `names`, as `states_` shows them."""
        return states.squeeze(-1).numpy()

    def attributes(self) -> dict[str, Any]:
        """What every two-step estimator shows of its fit."""
        fit = self.fit
        names = ("coef", "stderr", "support", "dantzig_coef", "lam")
        return {f"{name}_": self.arranged(getattr(fit, name)) for name in names} | {
            "exog_coef_": fit.theta.numpy()[
                ..., np.isin(self.terms.group, (Group.EXOG, Group.DETERMINISTIC))
            ],
            "intercept_": fit.intercept.numpy().copy()[()],
            "h_": fit.h.numpy().copy(),
            "variance_model_": fit.variance_name,
            "n_obs_": fit.n_rows.numpy()[()],
            "converged_": bool(fit.converged.all()),
            "terms_": list(self.terms.name[self.terms.shown]),
        }

    def summary(self, title: str, table: pd.DataFrame, selected: str, alpha: float, method: str) -> Summary:
        """The `table` of selected terms, under facts about the fit and above notes on how to read it."""
        fit = self.fit
        facts = self.facts() | {
            "Selected": selected,
            "Noise variance": VARIANCES.get(fit.variance_name, fit.variance_name),
        }
        if tempered := int((fit.power < 1).sum()):
            where = "" if self.targets is None else f" for {tempered:,} of {len(self.targets):,} series"
            facts["Weights"] = f"flattened{where}, since weights of 1/variance overstated growth"
        if fit.workplace:
            facts["Device"] = str(fit.workplace)
        facts |= {"Standard errors": fit.errors, "Converged": "yes" if fit.converged.all() else "NO"}

        heading, meaning = ESTIMATES[method]
        notes = [self.instability, meaning if len(table) else "", *self.notes()]
        if fit.has_intercept and not fit.active[..., -1].all():
            notes.append("An intercept that is not shown is held at its bound, zero.")
        is_level = table.index.get_level_values(-1).isin(LEVELS)
        apart = table.index[((table["coef"] < table["lower"]) | (table["coef"] > table["upper"])) & ~is_level]
        if len(apart):
            terms = f"{len(apart):,} terms" if len(apart) > 1 else apart.get_level_values(-1)[0]
            notes.append(f"The two differ for {terms}, because some unselected terms matter jointly.")
        if np.isinf(table["estimate"]).any():
            notes.append(INFINITE_NOTE)
        if isinstance(fit, DesignFit):
            notes.append(self._confounded(fit, method))

        headings = {"coef": "sparse fit", "estimate": heading, "support": "ends at lag"}
        headings |= {"lower": f"{50 * alpha:g}%", "upper": f"{100 - 50 * alpha:g}%"}
        priority = table["p_value"].to_numpy() + is_level
        return Summary(title, facts, table, tuple(filter(None, notes)), headings=headings, priority=priority)

    def _confounded(self, fit: DesignFit, method: str) -> str:
        """A note on the selected terms that other columns could replace."""
        cells = np.flatnonzero(self.listed)
        stderr = self._table(cells, 0.05, method)["stderr"].to_numpy()
        cells = cells[stderr > CONFOUNDED * fit.theta_stderr.numpy().flat[cells]]
        terms = pd.unique(cells % len(self.terms))
        terms = terms[self.terms.group[terms] != Group.INTERCEPT]
        names = self.terms.name
        pairs = [
            f"{names[term]} from {' and '.join(names[others[:2]])}"
            for term in terms[:MOST_NAMED]
            if (others := fit.stand_ins(int(term)))
        ]
        more = f" ({len(terms) - len(pairs):,} more terms are alike)" if len(terms) > len(pairs) else ""
        note = f"The data can hardly tell {'; '.join(pairs)}{more}, which widens the intervals."
        return note if pairs else ""

    def selected(self, alpha: float, method: str) -> pd.DataFrame:
        """The terms of the support: the sparse model's `coef`, and all of a refit by `method`."""
        cells = np.flatnonzero(self.listed)
        table = self._table(cells, alpha, method)
        table.insert(0, "coef", self.fit.theta.numpy().flat[cells])
        return table

    def asked_for(self, terms: Any, alpha: float, method: str) -> pd.DataFrame:
        """A row for each of `terms` and each target; by default in the order of `coef_`, then the rest."""
        cells = np.arange(self.fit.theta.numel()).reshape(self.fit.theta.shape)
        if terms is not None:
            return self._table(cells[..., self.terms.positions(terms, "terms")].ravel(), alpha, method)
        return self._table(
            np.append(self.arranged(cells), cells[..., self.terms.shown[self.terms.n_main :]].T),
            alpha,
            method,
        )

    def combinations(self, weights: Any, alpha: float, method: str) -> pd.DataFrame:
        """The table of the linear combinations of θ that `weights` gives, for each target."""
        _, estimate, covariance, targets = self.contrasts(weights, method)
        found = Estimates(estimate, covariance.diagonal(dim1=-2, dim2=-1).sqrt(), freedom=self.fit.freedom)
        index = pd.RangeIndex(estimate.shape[-1], name="combination")
        if targets is not None:
            index = pd.MultiIndex.from_product([targets.rename("target"), index])
        return pd.DataFrame(
            {name: values.ravel() for name, values in columns_of(found, alpha).items()}, index
        )

    def contrasts(self, weights: Any, method: str) -> Contrasts:
        rows = weight_rows(weights, self.terms, self.fit.has_intercept)
        return Contrasts(rows, *self.fit.contrasts(rows, method), self.targets)

    def _table(self, cells: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """The table of estimates for the `cells`, which are flat positions in the array (targets, terms)."""
        target, term = np.divmod(cells, len(self.terms))
        slot = pd.Series(target).groupby(target).cumcount().to_numpy()
        index = np.full((self.fit.batch.numel(), slot.max(initial=-1) + 1), term[0] if len(term) else 0)
        index[target, slot] = term
        found = self.fit.estimates(index[0] if self.targets is None else index, method)
        labels = pd.Index(self.terms.name[term].tolist(), name="term")
        if self.targets is not None:
            labels = pd.MultiIndex.from_arrays([self.targets[target].rename("target"), labels])
        return pd.DataFrame(
            {name: values[target, slot] for name, values in columns_of(found, alpha).items()}, labels
        )


def weight_rows(weights: Any, terms: Terms, has_intercept: bool) -> np.ndarray:
    """The user's `weights`, given by name or in order, as a matrix (combinations, terms)."""
    given = weights.tolist() if isinstance(weights, Tensor | np.ndarray) else weights
    single = isinstance(given, Mapping | pd.Series) or np.isscalar(given[0])
    rows = np.zeros((1 if single else len(given), len(terms)))
    n_main = terms.n_main
    shown = terms.shown
    for row, entries in zip(rows, [given] if single else given, strict=True):
        if isinstance(entries, Mapping | pd.Series):
            for term, weight in entries.items():
                row[terms.positions(term, "weights")] = weight
        elif len(entries) in (n_main, len(shown) - has_intercept, len(shown)):
            row[shown[: len(entries)]] = entries
        else:
            raise ValueError(f"weights has {len(entries)} entries, but there are {n_main} coefficients.")
    return rows


def rows_used(fit: Fit) -> Facts:
    fewest, most = (int(count) for count in fit.n_rows.aminmax())
    return {"Rows used": f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"}


def columns_of(found: Estimates, alpha: float) -> dict[str, np.ndarray]:
    """The columns of a table of the estimates that were `found`, each (targets, terms)."""
    lower, upper = found.conf_int(alpha)
    columns = {
        "estimate": found.estimate,
        "stderr": found.stderr,
        "lower": lower,
        "upper": upper,
        "p_value": found.p_value,
    }
    return {name: np.atleast_2d(values.cpu().numpy()) for name, values in columns.items()}
