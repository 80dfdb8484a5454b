"""A fitted diffusion, run forward by Heun's method."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.increments import Increments, step_starts
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.measurement_noise import noise_share
from torchsparse_ts.forecast.members import TINY
from torchsparse_ts.forecast.paths import Process, is_plain
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.draws import matrix_root
from torchsparse_ts.linalg.power import unit

SUBSTEPS = 4  # in a median step or a time constant, whichever is shorter
SAMPLED_ROWS = 2000


class WeakFit(NamedTuple):
    """The fit of the weak form, in windows of so many steps."""

    fit: DesignFit
    length: int


@dataclass(frozen=True, eq=False)
class DiffusionProcess(Process):
    """A fitted diffusion, whose series revert to their means at `rates`.

    `mixing` gives independent noise the residuals' correlation. The share `error_share` of a series' residual
    variance is noise of measurement, with the standard deviation `error`. If no noise drives the path, θ is
    that of the `weak` form.
    """

    increments: Increments
    rates: Tensor
    error_share: Tensor
    error: Tensor
    mixing: Tensor
    noise_covariance: Tensor
    weak: WeakFit | None = None

    @classmethod
    def of(
        cls,
        fit: DesignFit,
        increments: Increments,
        background: Background,
        blocks: Blocks,
        rates: np.ndarray,
    ) -> "DiffusionProcess":
        """The process of a `fit`, with the covariance of its noise measured from the residuals."""
        residuals = torch.atleast_2d(fit.residuals() * fit.design.duration.sqrt())
        known = (~residuals.isnan()).double()
        shocks = (residuals / fit.variance.sqrt()).nan_to_num(0.0)
        noise = residuals.nan_to_num(0.0)
        shared = (known @ known.T).clamp_min(1)
        # Each pair of series is compared on the steps that both have.
        correlation = unit(shocks) @ unit(shocks).T * shared.diag().outer(shared.diag()).sqrt() / shared
        error_share = noise_share(residuals) * increments.noisy
        covariance = noise @ noise.T / shared
        left = (1 - error_share).sqrt()
        error = (covariance.diag() * error_share * increments.usual_step / 2).sqrt()
        spread = error_share, error, unit(matrix_root(correlation)), covariance * left.outer(left)
        return cls(fit, 1, background, blocks, increments, torch.from_numpy(rates), *spread)

    @property
    def estimate(self) -> DesignFit:
        return super().estimate if self.weak is None else self.weak.fit

    @property
    def leaves_noise(self) -> bool:
        return self.weak is None

    @property
    def rows(self) -> slice:
        return slice(None, -1)

    @property
    def opening(self) -> int:
        return 1 + (self.increments.noisy and self.weak is None)

    def one_step_means(self, run: Run) -> Tensor:
        gap = self.increments.is_gap(run.steps)
        whole = run.filled()
        steps = run.steps.masked_fill(gap, 0.0)
        means = self._advance(step_starts(whole), whole.covariates[1:], steps, None)
        missing = self.needs_missing(step_starts(run))
        return means.T.masked_fill(missing | run.values[:-1].isnan().T | gap, torch.nan)

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        drift, features = self.mean_at(step_starts(run.filled()))
        # As for one linear series, reversion forgets some of the noise within the step.
        decay = (2 * self.rates.unsqueeze(1) * run.steps).clamp_min(TINY)
        return self.fit.variance_at(features, drift) * run.steps * -(-decay).expm1() / decay

    def blurred(self, values: Tensor, generator: torch.Generator) -> Tensor:
        if not self.increments.noisy:
            return values
        return values + self.error * _normal_like(values, generator)

    def step(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        start = Past.at(run, now - 1, past[:, 0])
        drawn = self._advance(start, run.covariates[now], run.steps[now - 1], generator)
        return drawn, drawn

    def _advance(
        self, start: Past, covariates: Tensor, steps: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """The states (n, series) `steps` (n or 1,) after the `start`, given the `covariates` by then."""
        states = start.windows
        pace = max(1 / self.increments.usual_step, float(self.rates.max()))
        count = max(1, math.ceil(SUBSTEPS * float(steps.max()) * pace - 1e-6))
        width = states.shape[1]
        step = steps.unsqueeze(1) / count
        fit = self.fit
        for part in range(count):
            before, after = (
                self.increments.along(start.covariates, covariates, at / count) for at in (part, part + 1)
            )
            drift, features = self.mean_at(replace(start, windows=states, covariates=before))
            moved = states + step * drift.reshape(width, -1).T
            if generator is not None:
                spread = (
                    step * (1 - self.error_share) * fit.variance_at(features, drift).reshape(width, -1).T
                ).sqrt()
                moved += spread * (_normal_like(states, generator) @ self.mixing.T)
            at_end = self.mean_at(replace(start, windows=moved, covariates=after))[0]
            states = moved + step * (at_end - drift).reshape(width, -1).T / 2
        return states


def reversion_rates(fit: DesignFit, blocks: Blocks, run: Run) -> np.ndarray:
    """Each series' rate of mean reversion, −∂S/∂x in its own state, averaged over a sample of the rows."""
    if is_plain(fit):
        return -torch.atleast_2d(fit.theta).diagonal().nan_to_num(0.0).numpy()
    run, rows = run.filled(), slice(None, None, max(1, len(run.values) // SAMPLED_ROWS))
    past = Past.at(run, rows, run.values[rows])
    nudges = 1e-4 * run.values.std(0)
    before = fit.mean_at(blocks.features(past))
    changes = []
    for series, nudge in enumerate(nudges.diag()):
        after = fit.mean_at(blocks.features(replace(past, windows=past.windows + nudge)))
        changes.append(torch.atleast_2d(before - after)[series].mean())
    return (torch.stack(changes) / nudges).nan_to_num(0.0, 0.0, 0.0).numpy()


def _normal_like(values: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(values, device=CPU).normal_(generator=generator).to(values.device)
