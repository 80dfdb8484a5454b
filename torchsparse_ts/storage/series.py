"""The stored fits of series and panels. All that a fit decided is stored, so loading decides nothing."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import singledispatch
from typing import Any, TypeVar

import torch

from torchsparse_ts.background.recording_errors import WrongCells
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.closed_slots import ClosedSlots
from torchsparse_ts.blocks.holidays import Holidays
from torchsparse_ts.blocks.increments import Increments
from torchsparse_ts.blocks.shared_lags import Sharing, mean_term
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.run import Run
from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.network import Exposure
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.data.trading import TradingClock
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.shared_fit import Known
from torchsparse_ts.fitting.lags import LagFitter
from torchsparse_ts.fitting.paths import PathFitter, path_process
from torchsparse_ts.fitting.shared import Pooled
from torchsparse_ts.forecast.diffusion import DiffusionProcess
from torchsparse_ts.forecast.lags import LagProcess, SharedProcess
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.results.cleaned import CleanedData, Layout
from torchsparse_ts.results.lags import LagResult
from torchsparse_ts.results.paths import PathResult
from torchsparse_ts.results.scale import Scale
from torchsparse_ts.results.separate import SeparateResult
from torchsparse_ts.results.series import SeriesResult
from torchsparse_ts.results.shared import SharedResult, exposed
from torchsparse_ts.storage.fits import Stored, floored, recalling, stored_fit

AnyProcess = TypeVar("AnyProcess", bound=Process)


@singledispatch
def stored_lags(result: Any) -> Stored:
    return stored_series(result)


def stored_series(result: SeriesResult) -> Stored:
    """What every series model stores: its data, how they were cleaned, and its fits."""
    return _stored_runs(result.data.given) | _stored_fits(result)


def _stored_fits(result: SeriesResult) -> Stored:
    """How the data of the `result` were cleaned, and its fits."""
    return {
        "cleans": result.data.cleans,
        "recording errors": tuple(result.data.wrong),
        "named terms": result.data.layout.named,
        "covariate lags": result.data.layout.covariate_lags,
        "closed slots": [asdict(each) for each in result.data.layout.closures],
        "scale": result.data.layout.scale and asdict(result.data.layout.scale),
        "fillers": result.data.run.fillers,
        "calendar": result.calendar,
        "fits": [
            stored_fit(process.fit) | {"background": process.background.stored()}
            for process in _distinct(result.process, result.plain)
        ],
    }


def restored_lags(stored: Stored, fitter_of: Callable[[Runs], LagFitter], counts: bool) -> LagResult:
    given = _restored_runs(stored, counts)
    return _restored_batch(stored, given, fitter_of(given))


@stored_lags.register
def _stored_separate(result: SeparateResult) -> Stored:
    batches = [
        _stored_fits(batch) | {"columns": [span.start, span.stop]} for batch, span in result.spans("Saving")
    ]
    return _stored_runs(result.given) | {"batches": batches}


def restored_separate(stored: Stored, fitter_of: Callable[[Runs], LagFitter], counts: bool) -> SeparateResult:
    given = _restored_runs(stored, counts)
    batches = [
        _restored_batch(own, given.columns(slice(*own["columns"])), fitter_of(given))
        for own in stored["batches"]
    ]
    return SeparateResult(given, batches)


def _restored_batch(stored: Stored, given: Runs, fitter: LagFitter) -> LagResult:
    data = _restored_data(stored, given)

    def process(run: Run, background: Background, own: Stored) -> LagProcess:
        return fitter.process(run, background, recalling(own))

    return LagResult(data, *_processes(stored, data.run, process), stored["calendar"])


@stored_lags.register
def _stored_shared(result: SharedResult) -> Stored:
    stored = stored_series(result)
    for own, process in zip(stored["fits"], _distinct(result.process, result.plain), strict=True):
        shared = process.blocks
        own["shared"] = dict(
            zip(shared.sharing.terms(result.fitted_run(process)).name, shared.theta.tolist(), strict=True)
        )
        own["run levels"] = shared.levels if shared.sharing.counts else None
    return stored | {
        "exposure": result.exposure and [result.exposure.values, result.exposure.times],
        "exposure given": result.was_given,
        "scaling": result.process.blocks.sharing.scaling,
        "links": result.estimate.design.links,
    }


def restored_shared(stored: Stored, sharing_of: Callable[[Runs], Sharing], options: Options) -> SharedResult:
    """The fit with `shared=True` that was `stored`. Nothing is selected or estimated again."""
    exposure = stored["exposure"] and Exposure(*stored["exposure"])
    data = _restored_data(stored, _restored_runs(stored, counts=exposure is not None))
    sharing = sharing_of(data.given)
    links = stored["links"]
    run = exposed(data.run, data.given, exposure)
    compared = [name for name in sharing.layout(run) if mean_term(name) in stored["fits"][0]["shared"]]
    sharing = replace(sharing, compared=tuple(compared), scaling=stored.get("scaling", ()))
    estimates = []

    def process(_: Run, background: Background, own: Stored) -> SharedProcess:
        on_links = own["coefficients"][tuple(links.T)]
        theta = torch.cat([on_links, on_links.new_tensor([*own["shared"].values()])])
        known = Known(theta, own["variance parameters"], own["run levels"])
        pooled = Pooled.of(sharing, background, run, options.cov_type, links, known=known)
        estimates.append(pooled.fit)
        selection = recalling(own)(
            pooled.links_design(options), Gaussian(), replace(options, variance="constant")
        )
        return pooled.process(selection, selection.family)

    processes = _processes(stored, run, process)
    return SharedResult(
        data, *processes, stored["calendar"], estimates[0], exposure, stored["exposure given"]
    )


def stored_path(result: PathResult) -> Stored:
    """What a diffusion stores: the same as any series model, and how its steps were counted."""
    stored = stored_series(result)
    for own, process in zip(stored["fits"], _distinct(result.process, result.plain), strict=True):
        own |= {
            "noisy": process.increments.noisy,
            "continuity": process.increments.continuity,
            "durations": process.fit.design.duration,
            "rates": process.rates,
            "weak form": process.weak and stored_fit(process.weak.fit) | {"window": process.weak.length},
        }
    given = result.data.given
    run = result.data.run
    increments = result.process.increments
    steps = [
        run.steps[start : start + len(part.values) - 1]
        for start, part in zip(given.starts, given.parts, strict=True)
    ]
    return stored | {
        "steps": None if result.timed else steps,
        "usual step": increments.usual_step,
        "coarsest step": increments.coarsest_step,
        "continuity": increments.continuity[: given.model.exog.shape[1]],
    }


def restored_path(stored: Stored, fitter: PathFitter, kind: type[PathResult]) -> PathResult:
    """The result of a diffusion, from what `stored_path` gave."""
    steps = stored["steps"]
    given = _restored_runs(stored, counts=False)
    data = _restored_data(stored, given, dt=steps[0] if steps and given.labels is None else steps)

    def process(run: Run, background: Background, own: Stored) -> DiffusionProcess:
        """The diffusion with this `background`, from its `own` stored fit."""
        # A fit with no continuity of its own took all functions of time as continuous.
        continuity = run.covariates.new_ones(run.covariates.shape[1])
        continuity[: len(stored["continuity"])] = stored["continuity"]
        increments = Increments(
            trapezoid=fitter.scheme == "trapezoid",
            usual_step=stored["usual step"],
            coarsest_step=stored["coarsest step"],
            continuity=own.get("continuity", continuity),
            noisy=own["noisy"],
        )
        fit, blocks = fitter.fit(increments, run, background, own["durations"], recalling(own))
        restored = path_process(fit, increments, run, background, blocks, own["rates"].numpy())
        if weak := own.get("weak form"):
            return replace(restored, weak=fitter.weak_fit(fit.design, weak["window"], recalling(weak)))
        return restored

    return kind(data, *_processes(stored, data.run, process), stored["calendar"], timed=steps is None)


def _distinct(process: AnyProcess, plain: AnyProcess) -> list[AnyProcess]:
    return [process] if plain is process else [process, plain]


def _stored_runs(given: Runs) -> Stored:
    """Each run's tables and clock, and what the runs share."""
    tables = "values", "exog", "given", "labelled"
    return {
        "runs": [
            {name: getattr(part, name) for name in tables} | {"clock": vars(part.clock)}
            for part in given.parts
        ],
        "run labels": given.labels,
        "levels": given.levels,
        "zone lost": bool(given.model.zone_lost),
    }


def _restored_runs(stored: Stored, counts: bool) -> Runs:
    """The data as they were given, from what `_stored_runs` gave."""
    parts = []
    for run in stored["runs"]:
        clock = TradingClock(**run["clock"]) if "hours" in run["clock"] else Clock(**run["clock"])
        parts.append(
            SeriesData(
                run["values"], run["exog"], clock, run["given"], run["labelled"], counts, stored["zone lost"]
            )
        )
    return Runs(parts, stored["run labels"], stored["levels"])


def _restored_data(stored: Stored, given: Runs, dt: object = 1.0) -> CleanedData:
    """The `given` data with their layout and their recording errors, as those were stored."""
    layout = Layout(
        stored["named terms"],
        stored["covariate lags"],
        [ClosedSlots(**each) for each in stored["closed slots"]],
        stored.get("scale") and _restored_scale(**stored["scale"]),
    )
    data = CleanedData.of(given, layout, dt, WrongCells(*stored["recording errors"]), stored["cleans"])
    return data.filled_with(stored["fillers"])


def _restored_scale(holidays: Stored | None, **others: Any) -> Scale:
    return Scale(holidays=Holidays(**holidays) if holidays else None, **others)


def _processes(
    stored: Stored, run: Run, restore: Callable[[Run, Background, Stored], AnyProcess]
) -> tuple[AnyProcess, AnyProcess]:
    """The one with the background, and the plain one."""
    processes = []
    for own in stored["fits"]:
        background = Background.restored(own["background"])
        process = restore(background.added_to(run), background, own)
        processes.append(replace(process, fit=floored(process.fit, own)))
    return processes[0], processes[-1]
