"""Fit a diffusion, with the corrections that its steps and its measurements call for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.increments import Increments
from torchsparse_ts.blocks.run_levels import RunLevels
from torchsparse_ts.core.estimates import TREND_BIAS, WALK_BIAS
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation import coarse_steps
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.measurement_noise import is_noisy
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.forecast.diffusion import DiffusionProcess, reversion_rates
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.results.warning import warn


@dataclass(frozen=True, eq=False)
class PathFitter:
    basis: Any
    scheme: str
    options: Options

    def process(self, run: Run, background: Background) -> DiffusionProcess:
        """Fit with the steps as they are; and if they prove coarse, again with corrected ones."""
        increments = Increments.of(run, self.basis, self.scheme, background.loadings)
        fit, levels = self.fit(increments, run, background, run.steps)
        if increments.trapezoid and self.options.lam_rule == "auto" and _is_noisy(fit.by_output(), run):
            increments = replace(increments, noisy=True)
            fit, levels = self.fit(increments, run, background, run.steps)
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
            fit, levels = self.fit(increments, run, background, run.steps.new_tensor(durations))
            fit = fit.widened(torch.from_numpy(widening if fit.batch else widening.mean(0)))
        return path_process(fit, increments, run, background, levels, rates)

    def fit(
        self,
        increments: Increments,
        run: Run,
        background: Background,
        duration: Tensor,
        engine: Engine = fitted,
    ) -> tuple[DesignFit, RunLevels | None]:
        # Noise of measurement enters two steps in a row.
        options = replace(self.options, cov_type="hac") if increments.noisy else self.options
        design = increments.design(run, options, duration)
        design, levels = RunLevels.absorbed(design, run, 1, background.run_levels)
        return engine(design, Gaussian(design.drift.lower, design.drift.upper), options), levels


def path_process(
    fit: DesignFit,
    increments: Increments,
    run: Run,
    background: Background,
    levels: RunLevels | None,
    rates: np.ndarray,
) -> DiffusionProcess:
    if is_plain(fit):
        # The intervals of the rates of reversion need the record's length. See `Estimates`.
        t_bias = TREND_BIAS if "trend" in run.covariate_terms.name else WALK_BIAS
        length = (fit.design.frequency * fit.design.duration).sum(-1).mean()
        fit = replace(fit, t_bias=t_bias, record=float(length))
    return DiffusionProcess.of(fit.by_output(), increments, background, levels, rates)


def _is_noisy(fit: DesignFit, run: Run) -> bool:
    return is_noisy(torch.atleast_2d(fit.residuals() * fit.design.duration), run.filled().values.T)
