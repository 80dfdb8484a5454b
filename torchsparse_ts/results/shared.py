"""What a fit with `shared=True` reports: the shared coefficients, and the links of single pairs on top."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from torchsparse_ts.core.estimates import require_alpha
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.network import Exposure, flat_covariates
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.estimation.shared_fit import SharedFit
from torchsparse_ts.estimation.two_way import Effects, two_way_effects
from torchsparse_ts.forecast.lags import SharedProcess
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.report.summary import Summary
from torchsparse_ts.results.lags import LagResult
from torchsparse_ts.results.result import Contrasts, Facts, columns_of, weight_rows
from torchsparse_ts.results.series import NO_EXPOSURE, Request

ALL = "(all)"


def exposed(run: Run, data: Runs, exposure: Exposure | None) -> Run:
    if exposure is None:
        return run
    return replace(run, exposure=as_tensor(exposure.at(data.values.index.get_level_values(-1))))


@dataclass(frozen=True, eq=False)
class SharedResult(LagResult):
    """Only counts have an `exposure`. If none `was_given`, it is each series' mean count."""

    process: SharedProcess
    plain: SharedProcess
    estimate: SharedFit
    exposure: Exposure | None
    was_given: bool

    def facts(self) -> Facts:
        if self.exposure is None:
            return super().facts()
        return super().facts() | {"Exposure": "as given" if self.was_given else "each series' mean count"}

    def attributes(self) -> dict[str, Any]:
        coef = self.shared_table(0.05)["coef"].droplevel(0).rename(None)
        terms = self.estimate.terms
        is_covariate = np.isin(terms.group[terms.shown], (Group.EXOG, Group.DETERMINISTIC))
        return super().attributes() | {"shared_coef_": coef, "exog_coef_": coef.to_numpy()[is_covariate]}

    def shared_table(self, alpha: float) -> pd.DataFrame:
        fit = self.estimate
        at = fit.terms.shown
        found = fit.estimates(at)
        columns = {name: row[0] for name, row in columns_of(found, alpha).items()}
        index = pd.MultiIndex.from_product([[ALL], fit.terms.name[at]], names=["target", "term"])
        return pd.DataFrame({"coef": fit.theta[at].numpy()} | columns, index)

    def effects(self, alpha: float) -> pd.DataFrame:
        """The table of differences in differences, for the covariates that differ by series and in time."""
        require_alpha(alpha)
        design = self.estimate.design
        terms = design.terms
        given = np.flatnonzero(terms.group == Group.EXOG)
        found = Effects(*torch.zeros(3, 0))
        if len(given):
            covariates = design.columns[:, given - len(terms)].transpose(0, 1)
            found = two_way_effects(design.response, covariates, design.frequency, design.exposure)
        estimate, stderr, freedom = (part.numpy() for part in found)
        margin = stats.t.isf(alpha / 2, freedom) * stderr
        columns = {
            "estimate": estimate,
            "stderr": stderr,
            "lower": estimate - margin,
            "upper": estimate + margin,
            "p_value": 2 * stats.t.sf(np.abs(estimate) / stderr, freedom),
        }
        return pd.DataFrame(columns, pd.Index(terms.name[given], name="term"))[np.isfinite(estimate)]

    def summary(self, title: str, table: pd.DataFrame, selected: str, alpha: float, method: str) -> Summary:
        """The summary with the shared coefficients first, and with the covariates' `effects` as facts."""
        table = pd.concat([self.shared_table(alpha), table])
        summary = super().summary(title, table, selected, alpha, method)
        note = (
            f"Rows of {ALL} are shared by all series, with errors clustered by time. The others come on top."
        )
        facts = {name: value for name, value in summary.facts.items() if name != "Weights"}
        effects = self.effects(alpha)[["estimate", "lower", "upper"]]
        kind = "Effect" if self.exposure is None else "Rate ratio"
        for name, (estimate, lower, upper) in (
            effects if self.exposure is None else np.exp(effects)
        ).iterrows():
            facts[f"{kind} of {name}"] = (
                f"{estimate:.3g} [{lower:.3g}, {upper:.3g}], against the other series"
            )
        for name in self.process.blocks.sharing.scaling:
            estimate, lower, upper = np.exp(table.loc[(ALL, name), ["estimate", "lower", "upper"]])
            facts[f"Rate ratio of {name}"] = f"{estimate:.3g} [{lower:.3g}, {upper:.3g}], on the whole mean"
        return replace(summary, facts=facts, notes=(note, *summary.notes))

    def asked_for(self, terms: Any, alpha: float, method: str) -> pd.DataFrame:
        """A row for each of the `terms` that is shared, and a row for each target of each other one."""
        shared = self.shared_table(alpha).drop(columns="coef")
        if terms is None:
            return pd.concat([super().asked_for(None, alpha, method), shared])
        names = [terms] if np.isscalar(terms) else list(terms)
        known = shared.index.get_level_values(-1)
        tables = [shared.iloc[[known.get_loc(name) for name in names if name in known]]]
        if others := [name for name in names if name not in known]:
            tables.append(super().asked_for(others, alpha, method))
        return pd.concat(tables)

    def contrasts(self, weights: Any, method: str) -> Contrasts:
        """Combinations of the shared coefficients if `weights` names any, and else of the single links."""
        terms = self.estimate.terms
        given = [weights] if isinstance(weights, Mapping | pd.Series) else weights
        named = [dict(row) for row in given if isinstance(row, Mapping | pd.Series)]
        if not any(name in terms.name for row in named for name in row):
            return super().contrasts(weights, method)
        rows = weight_rows(weights, terms, has_intercept=self.exposure is not None)
        estimate, covariance = self.estimate.contrasts(rows)
        return Contrasts(rows, estimate, covariance, None)

    def fitted_run(self, process: Process) -> Run:
        return exposed(super().fitted_run(process), self.data.given, self.exposure)

    def _covariates(self, request: Request) -> Any:
        if request.exposure is not None and self.exposure is None:
            raise ValueError(NO_EXPOSURE)
        return flat_covariates(request.exog, self.series)

    def _run_for(
        self, process: Process, data: Runs, run_indices: list[int] | None, request: Request, asked: pd.Index
    ) -> Run:
        """The data as the `process` takes them, with the exposure that was fitted or that is requested."""
        run = super()._run_for(process, data, run_indices, request, asked)
        if request.exposure is not None:
            new = exposed(run, data, Exposure.of(request.exposure, data, asked))
            # Fitted rows before those that are asked about keep the exposure that they had.
            times = data.values.index.get_level_values(-1)
            is_past = times.isin(self.data.given.values.index.get_level_values(-1)) & ~times.isin(asked)
            if new.exposure is None or not is_past.any() or self.exposure is None:
                return new
            new.exposure[is_past] = as_tensor(self.exposure.at(times[is_past]))
            return new
        if run_indices is None and self._exposure_varies:
            raise ValueError(
                "The exposure varies, and these rows have no time. Label them, or pass exposure=."
            )
        return exposed(run, data, self.exposure)

    def _run_indices(self, data: Runs) -> list[int] | None:
        if self._exposure_varies:
            return self.data.given.run_indices_of(data, by_run=self.process.background.run_levels)
        return super()._run_indices(data)

    @property
    def _exposure_varies(self) -> bool:
        return self.exposure is not None and self.exposure.times is not None
