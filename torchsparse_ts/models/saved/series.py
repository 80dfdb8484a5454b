"""The stored fits of series and panels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchsparse_ts.data.network import Exposure
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.increments import Increments
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.shared_fit import SharedFit
from torchsparse_ts.estimation.family import Gaussian
from torchsparse_ts.forecast.diffusion import DiffusionProcess
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.models import shared
from torchsparse_ts.models.lag_result import Prepared, lag_process
from torchsparse_ts.models.path_fit import path_design, path_process
from torchsparse_ts.models.saved.fits import recalling, restored_background, stored_background, stored_fit
from torchsparse_ts.models.series_fit import SeriesFit
from torchsparse_ts.models.series_result import SeriesResult, as_run


def stored_series(self: Any) -> dict[str, Any]:
    result = self._fitted()
    data, processes = result.data, [result.process, *[result.plain] * (result.plain is not result.process)]
    runs = [
        {
            "values": part.values.loc[part.given].set_axis(part.given),
            "exog": part.exog,
            "labelled": part.labelled,
        }
        for part in data.parts
    ]
    stored = {
        "runs": runs,
        "run labels": data.labels,
        "levels": data.levels,
        "calendar": result.calendar,
        "fits": [_stored_process(process) for process in processes],
    }
    if isinstance(result.process, DiffusionProcess):
        steps = result.described.run.steps.split(
            [len(part.values) for part in data.parts[:-1]] + [len(data.parts[-1].values) - 1]
        )
        own = [each[: len(part.values) - 1] for each, part in zip(steps, data.parts, strict=True)]
        return stored | {"steps": None if result.timed else own, "uneven": data.clock.free}
    wrong = (result.cleaned.values.isna() & data.values.notna()).to_numpy()
    stored["recording errors"] = *np.nonzero(wrong), self.outliers_["expected"].to_numpy()
    if isinstance(result, shared.SharedResult):
        exposure = result.exposure and [result.exposure.values, result.exposure.times]
        stored |= {
            "exposure": exposure,
            "links": result.estimate.links,
            "exposure facts": {k: v for k, v in result.facts.items() if k == "Exposure"},
        }
        for record, process in zip(stored["fits"], processes, strict=True):
            record["shared"] = dict(
                zip(
                    process.shared.sharing.terms(result.fitted_run(process)).name,
                    process.shared.theta.tolist(),
                    strict=True,
                )
            )
    return stored


def restored_lags(model: Any, stored: dict[str, Any], lags: Lags, counts: bool) -> dict[str, Any]:
    data = Prepared.without(_runs(stored, counts=counts), model.deterministic, *stored["recording errors"])
    options = model._options(None)
    if not model.shared:
        fits = _fits(
            stored,
            data.run,
            lambda run, found, own: lag_process(lags, options, counts, run, found, recalling(own)),
        )
        return data.results(fits, SeriesResult, {})
    sharing, exposure = (
        shared.sharing_of(model, data.cleaned, counts),
        stored["exposure"] and Exposure(*stored["exposure"]),
    )
    run, estimates = shared.exposed(data.run, data.cleaned, exposure), []

    def process(whole: Run, found: Background, own: dict[str, Any]) -> Process:
        links = stored["links"]
        theta = torch.cat(
            [
                own["coefficients"][tuple(links.T)],
                torch.tensor([*own["shared"].values()], dtype=torch.float64),
            ]
        )
        known = theta, own["variance parameters"], True
        estimates.append(
            SharedFit.of(replace(sharing, run_levels=found.run_levels), whole, links, known=known)
        )
        design = shared.links_design(estimates[-1], found, run, options)
        return shared.process_of(
            estimates[-1],
            found,
            run,
            recalling(own)(design, Gaussian(), replace(options, variance="constant")),
        )

    fits = _fits(stored, run, process)
    return data.results(
        fits, shared.SharedResult, stored["exposure facts"], estimate=estimates[0], exposure=exposure
    )


def restored_path(model: Any, stored: dict[str, Any], basis: Any) -> tuple[Runs, Run, SeriesFit, bool]:
    """The data, the run and the fits, and whether the steps came from the index."""
    data, steps, options = _runs(stored, free=stored["uneven"]), stored["steps"], model._options(None)
    run = as_run(data, model.deterministic, steps[0] if steps and data.labels is None else steps)

    def process(run: Run, found: Background, own: dict[str, Any]) -> Process:
        increments = replace(Increments.of(run, basis, model.scheme, found.loadings), noisy=own["noisy"])
        design, family, levels = path_design(increments, run, options, found, own["durations"])
        return path_process(
            recalling(own)(design, family, options), increments, run, found, levels, own["rates"].numpy()
        )

    return data, run, _fits(stored, run, process), steps is None


def _stored_process(process: Process) -> dict[str, Any]:
    stored = stored_fit(process.fit) | {"background": stored_background(process.background)}
    if not isinstance(process, DiffusionProcess):
        return stored
    return stored | {
        "noisy": process.increments.noisy,
        "durations": process.fit.design.duration,
        "rates": process.rates,
    }


def _runs(stored: dict[str, Any], **reading: bool) -> Runs:
    values, exog = ([run[name] for run in stored["runs"]] for name in ("values", "exog"))
    one, has_exog = stored["run labels"] is None, bool(exog[0].shape[1])
    data = Runs.of(
        values[0] if one else values, (exog[0] if one else exog) if has_exog else None, "x", **reading
    )
    parts = [
        replace(part, labelled=run["labelled"]) for part, run in zip(data.parts, stored["runs"], strict=True)
    ]
    return Runs(parts, stored["run labels"], stored["levels"])


def _fits(
    stored: dict[str, Any], run: Run, process: Callable[[Run, Background, dict[str, Any]], Process]
) -> SeriesFit:
    backgrounds = [restored_background(own["background"]) for own in stored["fits"]]
    processes = [
        process(found.added_to(run), found, own)
        for found, own in zip(backgrounds, stored["fits"], strict=True)
    ]
    return SeriesFit(processes[0], processes[-1], stored["calendar"])
