"""The stored fit of a Hawkes process."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.events import wall_times
from torchsparse_ts.design.event_baseline import Varying
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.event_blocks import Blocks
from torchsparse_ts.design.opening_hours import Closure, OpeningHours
from torchsparse_ts.estimation.events.fit import EventFit, Kernels
from torchsparse_ts.estimation.events.selection import Selected
from torchsparse_ts.models.hawkes_fit import Observed
from torchsparse_ts.models.hawkes_result import hawkes_result
from torchsparse_ts.models.saved.fits import recalling, restored_background, stored_background, stored_fit

BASELINE = ("origin", "step", "width", "given", "exog_names", "exog_levels", "exog_times", "exog")


def stored_events(self: Any) -> dict[str, Any]:
    result = self._fitted()
    observed, fit, varying = result.observed, result.fit, result.intensity.baseline.varying
    blocks = observed.blocks
    stored = {
        "realisations": [part._asdict() for part in observed.events],
        "origin": observed.clock.origin,
        "marks": observed.marks,
        "longest lag": observed.max_lag,
        "has sizes": observed.sized,
        "bins": {
            "width": blocks.width,
            "edges": blocks.edges,
            "rounded": blocks.rounded,
            "literal": blocks.literal,
        },
        "baseline": {name: getattr(varying, name) for name in BASELINE},
        "background": stored_background(varying.background),
        "closures": [each._asdict() for each in varying.hours.closures],
        "holidays": varying.hours.holidays,
    }
    if not isinstance(fit, EventFit):
        return stored | {"regression": stored_fit(fit)}
    targets = [
        {
            "coefficients": each.latent,
            "support": each.used,
            "sources": each.sources,
            "first step": each.first,
            "first step's bound": each.bound,
            "converged": each.converged[:2],
        }
        for each in fit.targets
    ]
    return stored | {"targets": targets, "size effect": fit.size_effect}


def restore_events(self: Any, stored: dict[str, Any]) -> Any:
    events, clock, marks = (
        [Events(**part) for part in stored["realisations"]],
        Clock(stored["origin"]),
        stored["marks"],
    )
    blocks, options = (
        Blocks(list(map(str, marks)), **stored["bins"]),
        replace(self._options(None), device="cpu"),
    )
    observed = Observed(events, clock, marks, blocks, stored["longest lag"], stored["has sizes"])
    found = restored_background(stored["background"])
    closures = tuple(Closure(**each) for each in stored["closures"])
    hours = OpeningHours(partial(wall_times, clock), closures, stored["holidays"])
    varying = Varying(hours=hours, background=found, **stored["baseline"])
    if "regression" in stored:
        fit: Any = observed.regression(options, recalling(stored["regression"]))
    else:
        problem, effect = observed.problem(varying, self, options), stored["size effect"]
        problem, targets = problem.weighted(observed.sizes, np.nan_to_num(effect[0])), []
        for selector, own in zip(problem.selectors(), stored["targets"], strict=True):
            point = replace(
                selector.target.at(own["support"], own["coefficients"]), converged=own["converged"][1]
            )
            chosen = Selected(
                point, own["sources"], own["first step"], own["first step's bound"], own["converged"][0]
            )
            targets.append(Kernels.of(problem, selector, chosen))
        fit = EventFit(problem, targets, effect)
    return self._adopt(**hawkes_result(fit, observed.intensity(fit, varying), observed))
