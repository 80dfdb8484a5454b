"""Fit a diffusion, with the corrections that its steps and its measurements call for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.increments import Increments
from torchsparse_ts.blocks.linear_lags import State
from torchsparse_ts.blocks.run_levels import within_runs
from torchsparse_ts.core.design import Design
from torchsparse_ts.core.estimates import TREND_BIAS, WALK_BIAS
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation import coarse_steps
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.law_fit import LawFit
from torchsparse_ts.estimation.measurement_noise import is_noisy
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.weak_form import differs_over_windows, is_undriven, weak_form, window_length
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.forecast.diffusion import DiffusionProcess, WeakFit, reversion_rates
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.forecast.step_law import StepLawProcess


@dataclass(frozen=True, eq=False)
class PathFitter:
    """How a diffusion is fitted: with this `basis` of the state, and by the trapezoid or Euler's `scheme`."""

    basis: Any
    scheme: str
    options: Options

    def process(self, run: Run, background: Background) -> DiffusionProcess:
        """The fitted diffusion. If its steps prove noisy, undriven or coarse, it is fitted again to suit."""
        increments = Increments.of(run, self.scheme)
        fit, blocks = self.fit(increments, run, background, run.steps)
        if isinstance(fit, LawFit):
            return path_process(fit, increments, run, background, blocks, np.zeros(len(run.series)))
        if increments.trapezoid and self.options.lam_rule == "auto":
            by_series = fit.by_output()
            residuals = torch.atleast_2d(by_series.residuals() * by_series.design.duration)
            increments = replace(increments, noisy=is_noisy(residuals, run.filled().values.T))
            if not background and (weak := self._undriven(fit, run)):
                fit = replace(fit, theta=weak.fit.theta, active=weak.fit.active)
                rates = reversion_rates(fit.by_output(), blocks, run)
                return replace(path_process(fit, increments, run, background, blocks, rates), weak=weak)
        if increments.noisy:
            fit, blocks = self.fit(increments, run, background, run.steps)
        rates = reversion_rates(fit.by_output(), blocks, run)
        if increments.trapezoid and rates.max() * increments.coarsest_step > coarse_steps.COARSE:
            used = np.atleast_2d(fit.by_output().design.frequency.numpy())
            rates, durations, widening = coarse_steps.corrected(rates, run.steps.numpy(), used)
            fit, blocks = self.fit(increments, run, background, run.steps.new_tensor(durations))
            fit = fit.widened(torch.from_numpy(widening if fit.batch else widening.mean(0)))
        return path_process(fit, increments, run, background, blocks, rates)

    def fit(
        self,
        increments: Increments,
        run: Run,
        background: Background,
        duration: Tensor,
        engine: Engine = fitted,
    ) -> tuple[DesignFit, Blocks]:
        """The fit in which each step counts for its `duration`, and the blocks that make its features."""
        # Noise of measurement enters two steps in a row.
        options = replace(self.options, cov_type="hac") if increments.noisy else self.options
        blocks = Blocks.of(run, State(), self.basis, background.loadings)
        design = increments.design(blocks, run, options, duration)
        if background.run_levels:
            blocks, design = within_runs(blocks, design, run, 1)
        return engine(design, Gaussian(design.drift.lower, design.drift.upper), options), blocks

    def weak_fit(self, design: Design, length: int, engine: Engine = fitted) -> WeakFit:
        # Windows are few, and terms that nearly cancel show their worth only together.
        options = replace(self.options, variance="constant", starts_full=True)
        return WeakFit(engine(weak_form(design, length), Gaussian(), options), length)

    def _undriven(self, fit: DesignFit, run: Run) -> WeakFit | None:
        """The weak form's fit, if it contradicts the `fit` to single steps and finds no driving noise."""
        length = window_length(run.filled().values, fit.design)
        if length is None or fit.design.drift.saturates or not differs_over_windows(fit, length, run):
            return None
        weak = self.weak_fit(fit.design, length)
        return weak if weak.fit.converged.all() and is_undriven(weak.fit, length, run) else None


def path_process(
    fit: DesignFit,
    increments: Increments,
    run: Run,
    background: Background,
    blocks: Blocks,
    rates: np.ndarray,
) -> DiffusionProcess:
    """The diffusion of a `fit`. A linear one is told what the intervals of its rates need."""
    if isinstance(fit, LawFit):
        process = StepLawProcess.of(fit.by_output(), increments, background, blocks, rates)
        return replace(process, noise_covariance=process.noise_covariance / increments.usual_step)
    if is_plain(fit):
        # The intervals of the rates of reversion need the record's length. See `Estimates`.
        t_bias = TREND_BIAS if "trend" in run.covariate_terms.name else WALK_BIAS
        length = (fit.design.frequency * fit.design.duration).sum(-1).mean()
        fit = replace(fit, t_bias=t_bias, record=float(length))
    return DiffusionProcess.of(fit.by_output(), increments, background, blocks, rates)
