"""`shared=True`: coefficients that all series share, and sparse links of single pairs on top."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.network import Exposure, flat_covariates, neighbour_weights
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.design.background.offers import Setting
from torchsparse_ts.design.background.parts import Background, Season
from torchsparse_ts.design.background.search import seasonal_start, settled
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.shared import Sharing
from torchsparse_ts.design.shared_fit import SharedFit
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import Counts, Gaussian, family_of
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.estimates import Estimates
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.forecast.lags import SharedProcess
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.models.base import fitted
from torchsparse_ts.models.result import Contrasts, columns_of, weight_rows
from torchsparse_ts.models.series_fit import SeriesFit, is_auto, setting_of
from torchsparse_ts.models.series_result import SeriesResult
from torchsparse_ts.report.summary import Summary

LINK_ROUNDS = 2  # Links bias the shared coefficients until they are fitted beside them.
ALL = "(all)"
FIXED = {"variance": "auto", "self_weight": False}


def shared_fits(
    model: Any, data: Runs, run: Run, exposure: Any, options: Options, counts: bool
) -> tuple[SeriesFit, dict[str, Any]]:
    """The fits, and what else a `SharedResult` holds."""
    if data.values.shape[1] < 2:
        raise ValueError("shared=True needs a panel of at least two series.")
    if options.drift is not None or getattr(model, "basis", None) is not None:
        raise ValueError(
            "shared=True is linear in the lags. To share another mean, write a drift that returns all series."
        )
    own = model.get_params(deep=False)
    if given := [
        name for name, default in FIXED.items() if not (np.isscalar(own[name]) and own[name] == default)
    ]:
        raise ValueError(f"shared=True has a variance and weights of its own; leave {given[0]} as it is.")
    is_auto(model.factors, "factors")
    sharing, sizes = sharing_of(model, data, counts), None
    if counts:
        usual = Exposure(((data.values.sum() + 0.5) / data.values.count().clip(lower=1)).to_numpy()[None])
        sizes = usual if exposure is None else Exposure.of(exposure, data, data.model.given)
    run = exposed(run, data, sizes)
    fit = plain = SharedFit.of(sharing, run)
    found, calendar = Background({}), dict[float, str]()
    if is_auto(model.deterministic) and options.lam_rule == "auto":
        setting, calendar = setting_of(data, run, sharing.max_lag, slice(sharing.max_lag, None))
        found, fit = _with_background(plain, run, replace(setting, run_levels=len(data.parts) > 1))
    process, fit = _linked(fit, found, run, options)
    # Rows of unknown time are rare, so the fit for them does not look for links of its own.
    without = (
        process_of(SharedFit.of(sharing, run, fit.links, plain), Background({}), run, process.fit)
        if found
        else process
    )
    facts = {"Exposure": "each series' mean count" if exposure is None else "as given"} if counts else {}
    return SeriesFit(process, without, calendar), {"estimate": fit, "exposure": sizes, "facts": facts}


def _with_background(plain: SharedFit, run: Run, setting: Setting) -> tuple[Background, SharedFit]:
    sharing = plain.shared.sharing

    def refit(found: Background) -> SharedFit:
        return SharedFit.of(replace(sharing, run_levels=found.run_levels), found.added_to(run))

    def search(start: tuple[Background, SharedFit], setting: Setting) -> tuple[Background, SharedFit]:
        probe = SharedFit.probe if setting.in_time else SharedFit.probe_by_series
        return settled(
            plain,
            refit,
            setting,
            lambda each, _: probe(each),
            lambda each: (each.terms, each.theta / each.stderr()),
            start,
        )

    base = Background({}), plain
    base = search(base, replace(setting, in_time=False)) if setting.run_levels else base
    found, fit = search(base, setting := replace(setting, run_levels=False))
    if sharing.counts and not any(isinstance(part, Season) for part in found.parts):
        # A season multiplies the background, of which a fit with no season may see only the quiet times.
        outline = plain.outline(run.values[setting.memory :])
        if start := seasonal_start(
            base[0], outline, refit, setting, lambda each: each.probe(Group.BACKGROUND)
        ):
            return search(start, setting)
    return found, fit


def sharing_of(model: Any, data: Runs, counts: bool) -> Sharing:
    weights = None if model.neighbours is None else neighbour_weights(model.neighbours, data.values.columns)
    return Sharing(model.max_lag, weights if weights is None else as_tensor(weights), counts)


def exposed(run: Run, data: Runs, exposure: Exposure | None) -> Run:
    times = data.values.index.get_level_values(-1)
    return run if exposure is None else replace(run, exposure=as_tensor(exposure.at(times)))


def links_design(fit: SharedFit, found: Background, run: Run, options: Options) -> Design:
    """Every lag of every series, on top of the shared mean and with its weights."""
    sharing, bare = (
        fit.shared.sharing,
        replace(run, covariates=run.covariates[:, :0], covariate_terms=Terms.of([])),
    )
    design = Lags(sharing.max_lag).design(bare, options, positive=sharing.counts)
    # A series whose level alone departs from the shared mean needs no link for that.
    terms = replace(
        design.terms, positive=design.terms.positive & torch.from_numpy(design.terms.group == Group.LINK)
    )
    terms.group[-1] = Group.BACKGROUND if sharing.counts else Group.INTERCEPT
    frequency, offset = fit.model.frequency.view_as(fit.mean), _shared_part(fit, found.added_to(run))
    return replace(
        design, terms=terms, gaps=None, frequency=frequency, precision=1 / fit.variance, offset=offset
    )


def _linked(fit: SharedFit, found: Background, run: Run, options: Options) -> tuple[SharedProcess, SharedFit]:
    for _ in range(LINK_ROUNDS):
        links = fitted(
            links_design(fit, found, run, options), Gaussian(), replace(options, variance="constant")
        )
        if torch.equal(pairs := links.active[:, :-1].nonzero(), fit.links):
            break
        fit = SharedFit.of(fit.shared.sharing, found.added_to(run), pairs, fit)
    return process_of(fit, found, run, links), fit


def _shared_part(fit: SharedFit, run: Run) -> torch.Tensor:
    max_lag, run = fit.shared.sharing.max_lag, run.filled()
    return fit.shared.at(Lags(max_lag).windows(run), run, slice(max_lag, None))


def process_of(fit: SharedFit, found: Background, run: Run, links: Fit) -> SharedProcess:
    """The fit of the `links` takes their values from the joint one, and its variance."""
    sharing, (theta, stderr) = fit.shared.sharing, torch.zeros(2, *links.theta.shape).double()
    pairs, count = tuple(fit.links.T), len(fit.links)
    theta[pairs], theta[:, -1] = fit.theta[:count], fit.level
    stderr[pairs], stderr[:, -1] = fit.stderr(links.cov_type)[:count], links.theta_stderr[:, -1]
    design = replace(links.design, offset=_shared_part(fit, found.added_to(run)), precision=1 / fit.variance)
    links = replace(
        links,
        design=design,
        family=Counts() if sharing.counts else family_of(design.response, design.drift),
        variance_model=PowerLaw() if sharing.counts else links.variance_model,
        theta=theta,
        theta_stderr=stderr,
        active=(theta != 0) | design.terms.kept,
        variance=fit.variance,
        h=fit.h,
        power=torch.zeros_like(links.power),  # The design holds the weights.
        steps_converged=links.steps_converged & torch.tensor([True, fit.converged, True]),
    )
    return SharedProcess(
        links, sharing.max_lag, found, None, Lags(sharing.max_lag), sharing.counts, fit.shared
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedResult(SeriesResult):
    estimate: SharedFit
    exposure: Exposure | None
    # An exposure that came with a request, and not yet with its rows' times.
    asked: Any = None

    def attributes(self) -> dict[str, Any]:
        table, group = self.shared_table(0.05), self.estimate.terms.group[self.estimate.terms.shown]
        return super().attributes() | {
            "shared_coef_": table["coef"].droplevel(0).rename(None),
            "exog_coef_": table["coef"].to_numpy()[np.isin(group, (Group.EXOG, Group.DETERMINISTIC))],
        }

    def shared_table(self, alpha: float) -> pd.DataFrame:
        fit, shown = self.estimate, self.estimate.terms.shown
        at = len(fit.links) + shown
        columns = columns_of(
            Estimates(fit.regression.theta[at], fit.stderr(self.process.fit.cov_type)[at]), alpha
        )
        index = pd.MultiIndex.from_product([[ALL], fit.terms.name[shown]], names=["target", "term"])
        return pd.DataFrame(
            {"coef": fit.theta[at].numpy()} | {name: row[0] for name, row in columns.items()}, index
        )

    def summary(self, title: str, table: pd.DataFrame, selected: str, alpha: float, method: str) -> Summary:
        summary = super().summary(
            title, pd.concat([self.shared_table(alpha), table]), selected, alpha, method
        )
        note = (
            f"Rows of {ALL} are shared by all series, with errors clustered by time. The others come on top."
        )
        facts = {name: value for name, value in summary.facts.items() if name != "Weights"}
        return Summary(title, facts, summary.table, (note, *summary.notes))

    def asked_for(self, terms: Any, alpha: float, method: str) -> pd.DataFrame:
        shared = self.shared_table(alpha).drop(columns="coef")
        if terms is None:
            return pd.concat([super().asked_for(None, alpha, method), shared])
        names, known = [terms] if np.isscalar(terms) else list(terms), shared.index.get_level_values(-1)
        others = [name for name in names if name not in known]
        rest = [super().asked_for(others, alpha, method)] if others else []
        return pd.concat([shared.iloc[[known.get_loc(name) for name in names if name in known]], *rest])

    def contrasts(self, weights: Any, method: str) -> Contrasts:
        """Of the shared coefficients, if `weights` names any."""
        terms, given = self.estimate.terms, [weights] if isinstance(weights, Mapping | pd.Series) else weights
        named = [dict(row) for row in given if isinstance(row, Mapping | pd.Series)]
        if not any(name in terms.name for row in named for name in row):
            return super().contrasts(weights, method)
        rows = weight_rows(weights, terms, self.exposure is not None)
        return Contrasts(
            rows, *self.estimate.contrasts(torch.from_numpy(rows), self.process.fit.cov_type), None
        )

    def given(self, exog: Any, exposure: Any, combine: bool) -> tuple[SeriesResult, Any]:
        if self.exposure is None:
            super().given(exog, exposure, combine)
        return replace(self, asked=exposure), flat_covariates(exog, self.data.values.columns)

    def _placed(
        self, data: Runs, homes: list[int] | None, dt: Any = None, rows: pd.Index | None = None
    ) -> tuple[Process, Run]:
        process, run = super()._placed(data, homes, dt)
        if self.exposure is None:
            return process, run
        if self.asked is None and homes is None and self.exposure.times is not None:
            raise ValueError(
                "The exposure varies, and these rows have no time. Label them, or pass exposure=."
            )
        sizes = (
            self.exposure
            if self.asked is None
            else Exposure.of(self.asked, data, data.model.given if rows is None else rows)
        )
        return process, exposed(run, data, sizes)

    def _homes(self, data: Runs) -> list[int] | None:
        varies = self.exposure is not None and self.exposure.times is not None
        return (
            self.data.homes_of(data, self.process.background.run_levels) if varies else super()._homes(data)
        )
