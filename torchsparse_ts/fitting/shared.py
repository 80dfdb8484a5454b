"""Fit with `shared=True`: coefficients that all series share, and sparse links of single pairs on top."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchsparse_ts.data.network import Exposure, neighbour_weights
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import as_tensor
from torchsparse_ts.design.background.parts import Background, Season
from torchsparse_ts.design.background.search import seasonal_start, settled
from torchsparse_ts.design.background.setting import Setting
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.shared import Sharing, mean_term
from torchsparse_ts.design.shared_fit import SharedFit
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import Counts, Family, Gaussian, family_of
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.fitting.engine import fitted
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


def shared_result(
    sharing: Sharing, given: Runs, exposure: Any, search: Search, options: Options
) -> SharedResult:
    data = search.cleaned(given)
    sizes = _exposure(exposure, data.clean) if sharing.counts else None
    run = exposed(data.run, given, sizes)
    plain = SharedFit.of(sharing, run)
    background, estimate = Background({}), plain
    if search.in_time and options.lam_rule == "auto":
        setting = setting_of(data, sharing.max_lag, slice(sharing.max_lag, None))
        background, estimate = _with_background(plain, run, replace(setting, run_levels=len(given.parts) > 1))
    estimate, links = _with_links(estimate, background, run, options)
    if (wider := _compared(estimate, background.added_to(run))) is not estimate:
        estimate, links = _with_links(wider, background, run, options)
    sharing = replace(estimate.shared.sharing, run_levels=False)
    family = Counts() if sharing.counts else family_of(links.design.response, links.design.drift)
    process = without_background = process_of(estimate, background, run, links, family)
    if background:
        # Rows of unknown time are rare, so the fit for them does not look for links of its own.
        plain = SharedFit.of(sharing, run, estimate.links, plain)
        without_background = process_of(plain, Background({}), run, process.fit, family)
    return SharedResult(
        data, process, without_background, calendar_of(data), estimate, sizes, exposure is not None
    )


def links_design(fit: SharedFit, background: Background, run: Run, options: Options) -> Design:
    """Every lag of every series, on top of the shared mean and with its weights."""
    sharing = fit.shared.sharing
    bare = replace(run, covariates=run.covariates[:, :0], covariate_terms=Terms.of([]))
    design = Lags(sharing.max_lag).design(bare, options, positive=sharing.counts)
    # A series whose level alone departs from the shared mean needs no link for that.
    is_link = torch.from_numpy(design.terms.group == Group.LINK)
    terms = replace(design.terms, positive=design.terms.positive & is_link)
    terms.group[-1] = Group.BACKGROUND if sharing.counts else Group.INTERCEPT
    return replace(
        design,
        terms=terms,
        gaps=None,
        frequency=fit.model.frequency.view_as(fit.mean),
        precision=1 / fit.variance,
        offset=_shared_part(fit, background.added_to(run)),
    )


def process_of(fit: SharedFit, background: Background, run: Run, links: Fit, family: Family) -> SharedProcess:
    """The fit of the `links` takes their values from the joint one, and its variance."""
    sharing = fit.shared.sharing
    pairs = tuple(fit.links.T)
    theta = torch.zeros_like(links.theta)
    theta[pairs] = fit.theta[: len(fit.links)]
    theta[:, -1] = fit.level
    stderr = torch.zeros_like(links.theta)
    stderr[pairs] = fit.stderr(links.cov_type)[: len(fit.links)]
    stderr[:, -1] = links.theta_stderr[:, -1]
    design = replace(
        links.design, offset=_shared_part(fit, background.added_to(run)), precision=1 / fit.variance
    )
    links = replace(
        links,
        design=design,
        family=family,
        variance_model=PowerLaw() if sharing.counts else links.variance_model,
        theta=theta,
        theta_stderr=stderr,
        active=(theta != 0) | design.terms.kept,
        variance=fit.variance,
        h=fit.h,
        power=torch.zeros_like(links.power),  # The design holds the weights.
        steps_converged=links.steps_converged & torch.tensor([True, fit.converged]),
    )
    lags = Lags(sharing.max_lag)
    return SharedProcess(links, sharing.max_lag, background, None, lags, sharing.counts, fit.shared)


def _exposure(exposure: Any, data: Runs) -> Exposure:
    if exposure is not None:
        return Exposure.of(exposure, data, data.model.given)
    mean_counts = (data.values.sum() + 0.5) / data.values.count().clip(lower=1)
    return Exposure(mean_counts.to_numpy()[None])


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

    levelled = Background({}), plain
    if setting.run_levels:
        levelled = search(levelled, replace(setting, in_time=False))
    setting = replace(setting, run_levels=False)
    found, fit = search(levelled, setting)
    if not sharing.counts or any(isinstance(part, Season) for part in found.parts):
        return found, fit
    # A season multiplies the background, of which a fit with no season may see only the quiet times.
    outline = plain.outline(run.values[setting.memory :])
    start = seasonal_start(levelled[0], outline, refit, setting, lambda each: each.probe(Group.BACKGROUND))
    return search(start, setting) if start else (found, fit)


def _compared(fit: SharedFit, run: Run) -> SharedFit:
    """With the covariates' means over the series, if a change that all share would otherwise land on them."""
    sharing = fit.shared.sharing.comparing(run)
    if not sharing.compared:
        return fit
    wider = SharedFit.of(sharing, run, fit.links, fit)
    t = (wider.theta / wider.stderr())[len(fit.links) :].numpy()[
        np.isin(wider.terms.name, [*map(mean_term, sharing.compared)])
    ]
    return wider if (np.abs(t) > COMMON_CHANGE).any() else fit


def _with_links(fit: SharedFit, background: Background, run: Run, options: Options) -> tuple[SharedFit, Fit]:
    """The shared fit with the selected links beside it, and the fit that selected them."""
    for _ in range(LINK_ROUNDS):
        design = links_design(fit, background, run, options)
        links = fitted(design, Gaussian(), replace(options, variance="constant"))
        pairs = links.active[:, :-1].nonzero()
        if torch.equal(pairs, fit.links):
            break
        fit = SharedFit.of(fit.shared.sharing, background.added_to(run), pairs, fit)
    return fit, links


def _shared_part(fit: SharedFit, run: Run) -> torch.Tensor:
    max_lag = fit.shared.sharing.max_lag
    run = run.filled()
    return fit.shared.at(Lags(max_lag).windows(run), run, slice(max_lag, None))
