"""A fitted autoregression, run forward."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.run_levels import RunLevels
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.means.drift import Exponential
from torchsparse_ts.forecast.paths import Process, is_plain
from torchsparse_ts.forecast.stability import spectral_radius


@dataclass(frozen=True, eq=False)
class LagProcess(Process):
    """Noise comes from the family's law, or from whole rows of past `shocks` (time, series) if there are any.

    Those keep the residuals' tails and their correlation across series. Drawn lags act on the mean as if
    they were no more than `ceiling` (series,).
    """

    lags: Lags
    shocks: Tensor | None
    ceiling: Tensor | None

    @classmethod
    def of(
        cls, fit: Fit, lags: Lags, background: Background, levels: RunLevels | None, resample: bool
    ) -> "LagProcess":
        shocks = ceiling = None
        if resample:
            shocks = torch.atleast_2d(fit.residuals(standardised=True)).T
            shocks = shocks[~shocks.isnan().all(1)]
            # A series that lacks a row of shocks repeats its own, so that no other loses that row.
            own = shocks.isnan().char().argsort(dim=0, stable=True)
            turn = torch.arange(len(shocks)).unsqueeze(1) % (~shocks.isnan()).sum(0).clamp_min(1)
            shocks = shocks.where(~shocks.isnan(), shocks.gather(0, own.gather(0, turn)))
            shocks = shocks - shocks.mean(0)
        if isinstance(fit.design.drift, Exponential) and lags.basis is None:
            # The exponential of a series' own value feeds on itself once a path passes what was seen.
            ceiling = torch.atleast_2d(fit.design.response).amax(1)
        return cls(fit, lags.max_lag, background, levels, lags, shocks, ceiling)

    @cached_property
    def spectral_radius(self) -> float:
        return spectral_radius(self.feedback()) if is_plain(self.fit) else np.nan

    def one_step_means(self, run: Run) -> Tensor:
        means = self.mean_at(self.lags.features(run.filled()), run.home[self.rows])[0]
        return torch.atleast_2d(means).masked_fill(self.needs_missing(self.lags.features(run)), torch.nan)

    def step(
        self, past: Tensor, run: Run, now: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        if self.ceiling is not None:
            past = past.minimum(self.ceiling.fmax(run.values[now - self.memory : now]))
        features = self.lags.after(past.flatten(1), run.covariates[now, None]).stored_if_small()
        mean, features = self.mean_at(features, run.home[now, None])
        drawn = mean
        if generator is not None:
            family, variance = self.fit.family, self.fit.variance_at(features, mean)
            if self.shocks is None:
                drawn = family.sample(mean, variance, generator)
            else:
                rows = torch.randint(len(self.shocks), (len(past),), generator=generator, device=mean.device)
                drawn = family.nearest(mean + variance.sqrt() * self.shocks[rows].T)
        return torch.atleast_2d(mean).T, torch.atleast_2d(drawn).T
