"""A fitted autoregression with a law or a state of the user's own, run forward."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchsparse_ts.blocks.lags import along_run
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.law_fit import LawFit
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.linalg.rows import Rows


@dataclass(eq=False)
class _Carried:
    """While paths are drawn: the state that the data give each row, and each path's own from the step before.

    Up to the row `start` (paths or 1,) the past is known, and the data's state holds.
    """

    known: Tensor
    start: Tensor
    latest: Tensor | None = None

    def before(self, now: Tensor, n_paths: int) -> Tensor:
        known = self.known[..., now, :].expand(*self.known.shape[:-2], n_paths, -1)
        return known if self.latest is None else known.where((now <= self.start).unsqueeze(1), self.latest)


@dataclass(frozen=True, eq=False)
class RecursiveProcess(LagProcess):
    """Each step passes the state on, and draws from the law. A mean gets its noise from the residuals."""

    carried: _Carried | None = field(default=None, kw_only=True)

    @property
    def drift(self) -> Recursion:
        assert isinstance(self.fit.design.drift, Recursion)
        return self.fit.design.drift

    @property
    def leaves_noise(self) -> bool:
        return False

    @property
    def history_rows(self) -> int:
        """A state may remember any row. Rows as many as were fitted have settled it as well as in the fit."""
        return self.memory + (self.fit.design.features.n_rows if len(self.drift.first) else 0)

    def one_step_means(self, run: Run) -> Tensor:
        drift, features = self._along(run)
        mean = drift.mean(features, self.fit.theta).view(len(run.series), -1)
        return mean.masked_fill(self.unknown(run), torch.nan)

    def log_densities(self, run: Run) -> Tensor:
        if not isinstance(self.fit, LawFit):
            return super().log_densities(run)
        drift, features = self._along(run)
        prediction = drift.prediction(features, self.fit.theta)
        densities = self.fit.log_densities(run.values[self.memory :].T, prediction)
        return densities.masked_fill(self.unknown(run), torch.nan)

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        return self.variance(self._along(run)[1], mean)

    def step(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The means and draws of `Process.step`. Each path's new state is kept for the next call."""
        assert self.carried
        assert generator
        features = self.blocks.columns(Past.at(run, now, past.flatten(1)))
        before = self.carried.before(now - self.memory, len(past))
        prediction, self.carried.latest = self.drift.step(features, self.fit.theta, before)
        prediction = prediction.flatten(-2)
        if isinstance(self.fit, LawFit):
            mean, drawn = self.fit.law.mean_and_draw(prediction, generator)
        else:
            mean = prediction + self.fit.mean_residual
            drawn = self.noise.added(mean, self.variance(Rows((features,)), mean), generator)
        return mean.view(-1, len(past)).T, drawn.view(-1, len(past)).T

    def _continued(
        self, run: Run, rows: Tensor, steps: int, n_paths: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        drift, features = self._along(run)
        known = drift.before(drift.filtered(features.read(), self.fit.theta)[1])
        carried = _Carried(known, rows[0] if rows.shape[1] == 1 else rows[0].repeat_interleave(n_paths))
        return LagProcess._continued(replace(self, carried=carried), run, rows, steps, n_paths, generator)

    def _along(self, run: Run) -> tuple[Recursion, Rows]:
        """The drift that follows the runs and gaps of the `run`, and its features."""
        features = self.blocks.features(Past.of(run.filled(), self.memory))
        return along_run(self.drift, run, self.memory), features
