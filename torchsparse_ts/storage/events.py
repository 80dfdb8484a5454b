"""The stored fit of a Hawkes process."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.blocks.events.kernels import LagBlocks
from torchsparse_ts.blocks.events.opening_hours import Closure, OpeningHours
from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.events import wall_times
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.events.fit import EventFit, TargetFit
from torchsparse_ts.estimation.events.selection import Selected
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.events import EventFitter
from torchsparse_ts.results.event_log import EventLog
from torchsparse_ts.results.events import BinnedResult, HawkesResult, LikelihoodResult
from torchsparse_ts.storage.fits import Stored, recalling, stored_fit

BASELINE = (
    "origin",
    "step",
    "width",
    "knee",
    "least_events",
    "given",
    "exog_names",
    "exog_levels",
    "exog_times",
    "exog",
)


def _stored_log(result: HawkesResult) -> Stored:
    """The events, the blocks of lags and the baseline's terms, which every fit stores."""
    log = result.log
    varying = result.varying
    return {
        "realisations": [part._asdict() for part in log.events],
        "origin": log.clock.origin,
        "marks": log.marks,
        "longest lag": log.max_lag,
        "has sizes": log.sized,
        "bins": {name: value for name, value in asdict(log.blocks).items() if name != "marks"},
        "baseline": {name: getattr(varying, name) for name in BASELINE},
        "background": varying.background.stored(),
        "closures": [each._asdict() for each in varying.hours.closures],
        "holidays": varying.hours.holidays,
    }


def stored_events(result: HawkesResult) -> Stored:
    """What a saved file holds of a fit, by the likelihood or by the regression on bins."""
    fit = result.fit
    if isinstance(fit, DesignFit):
        return _stored_log(result) | {"regression": stored_fit(fit)}
    assert isinstance(fit, EventFit)
    targets = [
        {
            "coefficients": each.latent,
            "support": each.used,
            "sources": each.sources,
            "first step": each.first,
            "first step's bound": each.bound,
            "converged": each.converged,
        }
        for each in fit.targets
    ]
    return _stored_log(result) | {
        "targets": targets,
        "size effect": fit.size_effect,
        "kept": fit.terms.kept.numpy(),
    }


def restored_events(stored: Stored, signed: bool, options: Options) -> HawkesResult:
    """The result that `stored_events` stored. Its rows are built again, and nothing is decided."""
    clock = Clock(stored["origin"])
    log = EventLog(
        events=[Events(**part) for part in stored["realisations"]],
        clock=clock,
        marks=stored["marks"],
        blocks=LagBlocks(list(map(str, stored["marks"])), **stored["bins"]),
        max_lag=stored["longest lag"],
        sized=stored["has sizes"],
    )
    closures = tuple(Closure(**each) for each in stored["closures"])
    hours = OpeningHours(partial(wall_times, clock), closures, stored["holidays"])
    varying = BaselineTerms(
        hours=hours, background=Background.restored(stored["background"]), **stored["baseline"]
    )
    fitter = EventFitter(log, signed, False, replace(options, device="cpu"))
    if "regression" in stored:
        return BinnedResult(log, varying, fitter.regression(recalling(stored["regression"])))

    # Common input is one more source after the marks.
    fitter = replace(fitter, common_input=len(stored["targets"][0]["sources"]) > len(log.marks))
    effect = stored["size effect"]
    problem = fitter.problem(varying).weighted(log.sizes, np.nan_to_num(effect[0]))
    # Files with no such entry kept the common source for every mark.
    is_common = np.isin(problem.terms.name, [f"common {block}" for block in range(problem.record.n_blocks)])
    kept = stored.get("kept", problem.terms.kept.numpy() | is_common)
    problem = replace(problem, terms=replace(problem.terms, kept=torch.from_numpy(kept)))
    targets = []
    for selector, own in zip(problem.selectors(), stored["targets"], strict=True):
        solved, converged = own["converged"]
        point = replace(selector.target.at(own["support"], own["coefficients"]), converged=converged)
        chosen = Selected(point, own["sources"], own["first step"], own["first step's bound"], solved)
        targets.append(TargetFit.of(problem, selector, chosen))
    return LikelihoodResult(log, varying, EventFit.joining(problem, targets, effect))
