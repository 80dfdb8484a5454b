"""What the diffusions report of their fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.forecast.diffusion import DiffusionProcess
from torchsparse_ts.results.result import Facts
from torchsparse_ts.results.series import Request, SeriesResult

LIKE_STEPS = 1.25  # Runs whose usual steps are within this factor share one.


@dataclass(frozen=True, eq=False)
class PathResult(SeriesResult):
    """The result of a diffusion. If it is `timed`, its steps came from the index.

    New rows are a run's usual step apart, unless they are on the same clock.
    """

    process: DiffusionProcess
    plain: DiffusionProcess
    timed: bool

    def facts(self) -> Facts:
        """The summary's first lines, with any use of the weak form or of instruments."""
        facts = super().facts()
        if self.process.weak is not None:
            facts["Weak form"] = (
                f"in windows of {self.process.weak.length} steps, since no noise drives the path"
            )
        elif self.process.increments.noisy:
            share = float(self.process.error_share.max())
            facts["Measurement noise"] = (
                f"up to {share:.0%} of a step's variance; older states are the instruments"
            )
        return facts

    def attributes(self) -> dict[str, Any]:
        steps = self.process.fit.joint or self.process.fit  # The rows of a weak form are windows.
        return super().attributes() | {
            "noise_covariance_": self.process.noise_covariance.numpy(),
            "n_obs_": steps.n_rows.numpy()[()],
        }

    @cached_property
    def _usual_steps(self) -> list[float]:
        return self.data.run.usual_steps

    @property
    def _steps_differ(self) -> bool:
        return not self.timed and max(self._usual_steps) > LIKE_STEPS * min(self._usual_steps)

    def _steps(self, data: Runs, run_indices: list[int] | None, request: Request) -> Any:
        """The time between the rows of `data`: as requested, from their index, or else as in the fit."""
        if request.dt is not None or (self.timed and data.clock is self.data.given.clock):
            return request.dt
        if not self._steps_differ:
            return float(np.median(self._usual_steps))
        if run_indices is None:
            raise ValueError(
                "The fitted runs have different steps, and these rows belong to none of them. Pass dt if "
                "the method takes it, or fit runs that have their times in the index."
            )
        steps = [self._usual_steps[run_index] for run_index in run_indices]
        return steps[0] if data.labels is None else steps

    def _run_indices(self, data: Runs) -> list[int] | None:
        return (
            self.data.given.run_indices_of(data, by_run=True)
            if self._steps_differ
            else super()._run_indices(data)
        )


@dataclass(frozen=True, eq=False)
class OrnsteinUhlenbeckResult(PathResult):
    """The result of a linear diffusion, which has eigenvalues, half-lives and a mean level."""

    by_target = True

    @cached_property
    def moving(self) -> np.ndarray:
        """The series that are not constant."""
        return np.flatnonzero(self.process.noise_covariance.diagonal().numpy() > 0)

    @cached_property
    def matrix(self) -> np.ndarray:
        """A, among the moving series, with what passes through any factors."""
        return np.nan_to_num(self.process.feedback()[0][np.ix_(self.moving, self.moving)])

    @cached_property
    def eigenvalues(self) -> np.ndarray:
        return -np.sort(-np.linalg.eigvals(self.matrix))

    @property
    def growth(self) -> float:
        return self.eigenvalues.real.max(initial=-np.inf)

    @property
    def instability(self) -> str:
        if self.growth < 0:
            return ""
        return (
            f"The fit is not stationary: its drift has an eigenvalue with real part {self.growth:.3g}. "
            "It has no mean level, and intervals may not hold; try deterministic='trend', or differences."
        )

    def facts(self) -> Facts:
        unit = " days" if self.timed and self.data.given.clock.in_days else ""
        return super().facts() | {"Slowest half-life": f"{_half_lives(np.array(self.growth)):.4g}{unit}"}

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {
            "eigenvalues_": self.eigenvalues,
            "half_lives_": _half_lives(np.atleast_2d(self.fit.theta.numpy()).diagonal()),
            "mean_": self._mean(),
        }

    def _mean(self) -> np.ndarray:
        """The level to which each series reverts, or NaN if it may have none."""
        mean = self.data.clean.values.mean().to_numpy(copy=True)
        if self.growth >= 0:
            mean[self.moving] = np.nan
            return mean
        intercept = np.atleast_1d(self.fit.intercept.numpy())
        mean[self.moving] = np.linalg.solve(self.matrix, -intercept[self.moving])
        # A series that may be a random walk has no mean, and nor has one that it drives.
        own_rates = np.arange(len(mean)).reshape(*self.fit.batch, 1)
        _, upper = self.fit.conf_int(terms=own_rates)
        wanders = (upper.flatten() >= 0).numpy()[self.moving]
        while (reached := wanders | ((self.matrix != 0) @ wanders)).sum() > wanders.sum():
            wanders = reached
        mean[self.moving[wanders]] = np.nan
        return mean


def _half_lives(rates: np.ndarray) -> np.ndarray:
    return np.divide(np.log(2), -rates, out=np.full_like(rates, np.inf), where=rates < 0)
