"""Fit with `shared=True`: coefficients that all series share, and sparse links of single pairs on top."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchsparse_ts.background.search import seasonal_start, settled
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.lags import lag_design
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.blocks.shared_lags import SharedMean, Sharing, mean_term, shares
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.family import Counts, Family, Gaussian, family_of
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.network import Exposure, neighbour_weights
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.shared_fit import Known, SharedFit
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.fitting.engine import fitted, one_progress_bar
from torchsparse_ts.fitting.search import Search, calendar_of, setting_of
from torchsparse_ts.forecast.lags import SharedProcess
from torchsparse_ts.results.shared import SharedResult, exposed

COMMON_CHANGE = 3.5  # A t, as for a shift. A needless mean would take the place of the total's lags.
LINK_ROUNDS = 2  # Links bias the shared coefficients until they are fitted beside them.


def sharing_of(max_lag: int, neighbours: Any, data: Runs, counts: bool) -> Sharing:
    if data.values.shape[1] < 2:
        raise ValueError("shared=True needs a panel of at least two series.")
    if neighbours is None:
        return Sharing(max_lag, None, counts)
    return Sharing(max_lag, as_tensor(neighbour_weights(neighbours, data.values.columns)), counts)


@dataclass(frozen=True, eq=False)
class Pooled:
    """The `fit` of a shared mean with a `background`, to a `run` that lacks the background's columns."""

    sharing: Sharing
    background: Background
    run: Run
    fit: SharedFit

    @classmethod
    def of(
        cls,
        sharing: Sharing,
        background: Background,
        run: Run,
        cov_type: str,
        links: Tensor | None = None,
        near: SharedFit | None = None,
        known: Known | None = None,
    ) -> "Pooled":
        """The fit with these single `links`. See `SharedFit.of` for `near` and `known`."""
        sharing = replace(sharing, run_levels=background.run_levels)
        links = torch.zeros(0, 2, dtype=torch.long) if links is None else links
        design = sharing.design(background.added_to(run), links, cov_type)
        return cls(sharing, background, run, SharedFit.of(design, near, known))

    def refitted(self, sharing: Sharing, links: Tensor) -> "Pooled":
        return Pooled.of(sharing, self.background, self.run, self.fit.design.cov_type, links, self.fit)

    @cached_property
    def intercepts(self) -> Tensor:
        """Each series' level over all its runs. That of counts is in their background."""
        design = self.fit.design
        if self.sharing.counts:
            return design.response.new_zeros(len(design.response))
        levels = self.fit.solved.levels[:, design.run_index]
        return (levels * design.frequency).sum(1) / design.frequency.sum(1)

    @cached_property
    def mean(self) -> SharedMean:
        theta = self.fit.theta[len(self.fit.design.links) :]
        latest = shares(Past.of(self.run, self.sharing.max_lag))[:, -1]
        levels = self.fit.solved.levels - self.intercepts.unsqueeze(1)
        scaling = pd.Series(self.fit.theta.numpy(), self.fit.terms.name)[list(self.sharing.scaling)]
        log_ratios = as_tensor(scaling.reindex(self.run.covariate_terms.name, fill_value=0))
        return SharedMean((LinearLags(self.sharing.counts),), self.sharing, theta, latest, levels, log_ratios)

    def links_design(self, options: Options) -> Design:
        """Every lag of every series, on top of the shared mean and with its weights."""
        design = lag_design(self.mean, self.run, self.sharing.max_lag, options)
        # A series whose level alone departs from the shared mean needs no link for that.
        is_link = torch.from_numpy(design.terms.group == Group.LINK)
        terms = replace(design.terms, positive=design.terms.positive & is_link)
        terms.group[-1] = Group.BACKGROUND if self.sharing.counts else Group.INTERCEPT
        return replace(
            design,
            terms=terms,
            gaps=None,
            frequency=self.fit.design.frequency,
            precision=1 / self.fit.solved.variance,
            offset=self.mean.offset(
                Past.of(self.background.added_to(self.run).filled(), self.sharing.max_lag)
            ),
        )

    def process(self, selection: DesignFit, family: Family) -> SharedProcess:
        """The `selection` of the links, with the coefficients and variances of the pooled fit."""
        fit = self.fit
        links = tuple(fit.design.links.T)
        count = len(fit.design.links)
        theta = torch.zeros_like(selection.theta).index_put(links, fit.theta[:count])
        theta[:, -1] = self.intercepts
        stderr = torch.zeros_like(theta).index_put(links, fit.theta_stderr[:count])
        stderr[:, -1] = selection.theta_stderr[:, -1]
        refitted = replace(
            selection,
            design=replace(self.links_design(Options()), terms=selection.terms),
            family=family,
            theta=theta,
            theta_stderr=stderr,
            active=(theta != 0) | selection.terms.kept,
            variance_model=PowerLaw() if self.sharing.counts else selection.variance_model,
            variance=fit.solved.variance,
            h=fit.h,
            power=torch.zeros_like(selection.power),  # The design holds the weights.
            steps_converged=selection.steps_converged & fit.steps_converged,
        )
        return SharedProcess(
            fit=refitted,
            memory=self.sharing.max_lag,
            background=self.background,
            blocks=self.mean,
            has_law=self.sharing.counts,
            has_covariates=Group.EXOG in fit.terms.group,
        )


@one_progress_bar()
def shared_result(
    sharing: Sharing, given: Runs, exposure: Any, search: Search, options: Options
) -> SharedResult:
    """The shared fit to the `given` data, with the background that `search` finds, and the links on top."""
    data = search.cleaned(given, options.device)
    sizes = _exposure(exposure, data.clean) if sharing.counts else None
    pooled = plain = Pooled.of(sharing, Background(), exposed(data.run, given, sizes), options.cov_type)
    if search.in_time and options.lam_rule == "auto":
        setting = setting_of(data, sharing.max_lag, slice(sharing.max_lag, None))
        pooled = _with_background(plain, replace(setting, run_levels=len(given.parts) > 1))
    pooled, selection = _with_links(_scaled(pooled), options)
    if (wider := _compared(pooled)) is not pooled:
        pooled, selection = _with_links(wider, options)
    family = Counts() if sharing.counts else family_of(selection.design.response, selection.design.drift)
    process = without_background = pooled.process(selection, family)
    if pooled.background:
        # Rows of unknown time are rare, so the fit for them does not look for links of its own.
        without_background = plain.refitted(pooled.sharing, pooled.fit.design.links).process(
            selection, family
        )
    return SharedResult(
        data, process, without_background, calendar_of(data), pooled.fit, sizes, exposure is not None
    )


def _exposure(exposure: Any, data: Runs) -> Exposure:
    if exposure is not None:
        return Exposure.of(exposure, data, data.model.given)
    mean_counts = (data.values.sum() + 0.5) / data.values.count().clip(lower=1)
    return Exposure(mean_counts.to_numpy()[None])


def _with_background(plain: Pooled, setting: Setting) -> Pooled:
    """The fit with any levels of runs, and then with the functions of time that all series share."""

    def refit(found: Background, *_: Pooled) -> Pooled:
        return Pooled.of(plain.sharing, found, plain.run, plain.fit.design.cov_type)

    def search(start: Pooled, setting: Setting) -> Pooled:
        probe = SharedFit.probe if setting.in_time else SharedFit.probe_by_series
        return settled(start, refit, setting, lambda each, _: probe(each.fit), start.background)[1]

    levelled = search(plain, replace(setting, in_time=False)) if setting.run_levels else plain
    setting = replace(setting, run_levels=False)
    found = search(levelled, setting)
    if not plain.sharing.counts or found.background.of_kind(Season):
        return found
    # A season multiplies the background, of which a fit with no season may see only the quiet times.
    outline = plain.fit.outline(plain.run.values[setting.memory :])
    start = seasonal_start(
        levelled.background, outline, refit, setting, lambda each: each.fit.probe(Group.BACKGROUND)
    )
    return found if start is None else search(start, setting)


def _scaled(pooled: Pooled) -> Pooled:
    """The fit in which the covariates that all series share multiply the whole mean, if that is likelier."""
    given = pooled.run.covariate_terms
    names = given.name[given.group == Group.EXOG]
    common = tuple(name for name in names if name in pooled.fit.terms.name)
    if not (pooled.sharing.counts and common):
        return pooled
    sharing = replace(pooled.sharing, scaling=common)
    scaled = Pooled.of(sharing, pooled.background, pooled.run, pooled.fit.design.cov_type)
    return max(pooled, scaled, key=lambda each: each.fit.log_likelihood)


def _compared(pooled: Pooled) -> Pooled:
    """With the covariates' means over the series, if a change that all share would otherwise land on them."""
    sharing = pooled.sharing.comparing(pooled.background.added_to(pooled.run))
    if not sharing.compared:
        return pooled
    wider = pooled.refitted(sharing, pooled.fit.design.links)
    is_mean = np.isin(wider.fit.terms.name, [mean_term(name) for name in sharing.compared])
    t = (wider.fit.theta / wider.fit.theta_stderr).numpy()[is_mean]
    return wider if (np.abs(t) > COMMON_CHANGE).any() else pooled


def _with_links(pooled: Pooled, options: Options) -> tuple[Pooled, DesignFit]:
    """The shared fit with the selected links beside it, and the fit that selected them."""
    for _ in range(LINK_ROUNDS):
        selection = fitted(pooled.links_design(options), Gaussian(), replace(options, variance="constant"))
        links = selection.active[:, :-1].nonzero()
        if torch.equal(links, pooled.fit.design.links):
            break
        pooled = pooled.refitted(pooled.sharing, links)
    return pooled, selection
