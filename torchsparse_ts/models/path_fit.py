"""How the diffusions are fitted, with what their steps and their measurements call for."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design import coarse_steps
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.increments import Increments
from torchsparse_ts.design.measurement_noise import is_noisy
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.run_levels import RunLevels
from torchsparse_ts.estimation.design import Design
from torchsparse_ts.estimation.family import Gaussian
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.estimates import TREND_LEAN, WALK_LEAN
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.forecast.diffusion import DiffusionProcess, reversion_rates
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.models.base import fitted
from torchsparse_ts.models.series_fit import SeriesFit
from torchsparse_ts.models.series_result import as_run
from torchsparse_ts.models.warning import warn


def read_path(x: Any, exog: Any, dt: Any = None, name: str = "x") -> Runs:
    return Runs.of(x, exog, name, free=dt is None or np.iterable(dt))


def path_results(model: Any, x: Any, exog: Any, dt: Any, basis: Any) -> tuple[Runs, Run, SeriesFit, bool]:
    """The data, the run and the fits, and whether the steps came from the index."""
    data, options = model._read(x, exog, dt), model._options(x)
    run = as_run(data, model.deterministic, dt)
    fits = SeriesFit.of(partial(fitted_path, basis, model.scheme, options), data, run, model, options)
    return data, run, fits, dt is None


def fitted_path(
    basis: Any, scheme: str, options: Options, run: Run, background: Background
) -> DiffusionProcess:
    """Fit with the steps as they are and, if the rates show those to be coarse, again with corrected ones."""
    increments = Increments.of(run, basis, scheme, background.loadings)
    designed = partial(path_design, run=run, background=background)
    design, family, levels = designed(increments, options=options, duration=run.steps)
    fit = fitted(design, family, options)
    if increments.trapezoid and options.lam_rule == "auto" and _is_noisy(fit.by_output(), run):
        increments, options = replace(increments, noisy=True), replace(options, cov_type="hac")
        design, _, levels = designed(increments, options=options, duration=run.steps)
        fit = fitted(design, family, options)
    rates = reversion_rates(fit.by_output(), increments, run)
    if increments.trapezoid and rates.max() * increments.coarsest_step > coarse_steps.COARSE:
        used = np.atleast_2d(fit.by_output().design.frequency.numpy())
        rates, durations, widening, too_fast = coarse_steps.corrected(rates, run.steps.numpy(), used)
        if too_fast.any():
            warn(
                "Consecutive rows of a series are all but independent, so its rate is only known to be "
                "at least about the fitted one. Observe it more often, or fit an Autoregression.",
                UserWarning,
            )
        design, _, levels = designed(increments, options=options, duration=run.steps.new_tensor(durations))
        widening = widening if design.batch else widening.mean(0)
        fit = fitted(design, family, options).widened(torch.from_numpy(widening))
    return path_process(fit, increments, run, background, levels, rates)


def path_design(
    increments: Increments, run: Run, options: Options, background: Background, duration: torch.Tensor
) -> tuple[Design, Gaussian, RunLevels | None]:
    design, levels = RunLevels.absorbed(
        increments.design(run, options, duration), run, 1, background.run_levels
    )
    return design, Gaussian(design.drift.lower, design.drift.upper), levels


def path_process(
    fit: Fit,
    increments: Increments,
    run: Run,
    background: Background,
    levels: RunLevels | None,
    rates: np.ndarray,
) -> DiffusionProcess:
    if is_plain(fit):
        design = fit.design
        lean = TREND_LEAN if "trend" in run.covariate_terms.name else WALK_LEAN
        fit = replace(fit, lean=lean, record=float((design.frequency * design.duration).sum(-1).mean()))
    return DiffusionProcess.of(fit.by_output(), increments, background, levels, rates)


def noise_facts(process: DiffusionProcess) -> dict[str, object]:
    share = f"up to {float(process.blur.max()):.0%} of a step's variance; older states are the instruments"
    return {"Measurement noise": share} if process.increments.noisy else {}


def _is_noisy(fit: Fit, run: Run) -> bool:
    return is_noisy(torch.atleast_2d(fit.residuals() * fit.design.duration), run.filled().values.T)
