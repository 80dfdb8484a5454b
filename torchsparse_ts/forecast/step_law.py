"""A fitted diffusion whose drift gives the law of each step, run forward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.blocks.increments import step_starts, with_lengths
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.law_fit import LawFit
from torchsparse_ts.forecast.diffusion import DiffusionProcess


@dataclass(frozen=True, eq=False)
class StepLawProcess(DiffusionProcess):
    """Each step adds one draw from the user's law, whatever its length."""

    fit: LawFit

    @property
    def leaves_noise(self) -> bool:
        return False

    def one_step_means(self, run: Run) -> Tensor:
        change = self.fit.law.moment("mean", self._prediction(step_starts(run.filled()), run.steps))
        means = run.values[:-1].T + change.view(len(run.series), -1)
        return means.masked_fill(self._is_unknown(run), torch.nan)

    def log_densities(self, run: Run) -> Tensor:
        prediction = self._prediction(step_starts(run.filled()), run.steps)
        densities = self.fit.log_densities(run.values.diff(dim=0).T, prediction)
        return densities.masked_fill(self._is_unknown(run), torch.nan)

    def step(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        assert generator
        prediction = self._prediction(Past.at(run, now - 1, past[:, 0]), run.steps[now - 1])
        mean, drawn = self.fit.law.mean_and_draw(prediction, generator)
        return past[:, 0] + mean.view(-1, len(past)).T, past[:, 0] + drawn.view(-1, len(past)).T

    def _prediction(self, start: Past, steps: Tensor) -> Tensor:
        features = with_lengths(self.blocks.features(start), steps)
        return self.fit.design.drift.prediction(features, self.fit.theta)

    def _is_unknown(self, run: Run) -> Tensor:
        is_missing = run.values[:-1].isnan().any(1) | run.covariates[:-1].isnan().any(1)
        return is_missing | self.increments.is_gap(run.steps)
