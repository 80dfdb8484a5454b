"""Forecasts and simulations, by one mechanism: paths that continue a history, a step at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.factors import through_factors
from torchsparse_ts.blocks.run_levels import RunLevels
from torchsparse_ts.core.design import lacks_any
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.linalg.checks import require_few_steps, require_memory, require_positive_integers
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.rows import Rows

N_PATHS = 2000  # puts about 50 paths beyond each end of a 95% interval
DOUBT = 0.1  # the chance that a jump in the last row is a new level


@dataclass(frozen=True, eq=False)
class Process:
    """A fit as a rule that takes the last `memory` rows to the next. Runs hold the `background`'s columns."""

    fit: DesignFit
    memory: int
    background: Background
    levels: RunLevels | None

    @property
    def estimate(self) -> DesignFit:
        """The fit that θ and its errors come from."""
        return self.fit.joint or self.fit

    @property
    def leaves_noise(self) -> bool:
        """Whether noise drives it, in which a background could lie."""
        return True

    @property
    def rows(self) -> slice:
        """The times of a run whose covariates the design's rows hold."""
        return slice(self.memory, None)

    @property
    def opening(self) -> int:
        """How many rows of each run serve only as history."""
        return self.memory

    def mean_at(self, features: Rows, run_index: Tensor) -> tuple[Tensor, Rows]:
        """The drift in the fitted runs `run_index` (n or 1,), and the features as the fit knows them."""
        if self.levels is None:
            return self.fit.mean_at(features), features
        features = self.levels.centred(features, run_index)
        return self.fit.mean_at(features, self.levels.response[..., run_index]), features

    def having_parts(self) -> list[np.ndarray]:
        """For each part of the background, a mask of the series whose means use it."""
        active = np.atleast_2d(self.estimate.by_target(self.estimate.active).numpy())
        return [active[:, span].max(1) for span in self.background.spans(self.fit.design.terms).values()]

    def feedback(self) -> np.ndarray:
        """A plain fit's coefficients (lag, target, source), with what passes through the factors."""
        theta = np.atleast_2d(self.fit.theta.numpy())
        direct = theta[:, : self.fit.design.terms.n_main].reshape(len(theta), self.memory, -1)
        if self.background.loadings is not None:
            direct = direct + through_factors(theta, self.background.loadings, self.memory)
        return direct.transpose(1, 0, 2)

    def one_step_means(self, run: Run) -> Tensor:
        """(series, time), from the first time that has a full history; NaN where that is missing."""
        raise NotImplementedError

    def log_densities(self, run: Run) -> Tensor:
        """Of the values that `one_step_means` predicts."""
        mean = self.one_step_means(run)
        variance = self.fit.family.variance(mean, self.one_step_variances(run, mean.nan_to_num(1.0)))
        return self.fit.family.log_density(run.values[self.memory :].T, mean, variance)

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def member_weights(self) -> dict[str, Tensor]:
        """The share (series,) of each predictor in its mean one step ahead."""
        return {"sparse": torch.ones(self.fit.batch.numel(), dtype=torch.float64)}

    @property
    def timeless(self) -> "Process":
        """For rows whose time is not known."""
        return self

    def continuing(self, past: Callable[[int], Run]) -> "Process":
        """With whatever it takes from a longer history than its lags. `past` gives so many last rows."""
        return self

    def for_paths(self, n_paths: int, generator: torch.Generator) -> "Process":
        """With whatever each path draws once and keeps."""
        return self

    def blurred(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """With any noise of measurement added."""
        return values

    def step(
        self, past: Tensor, run: Run, now: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Row `now` after each of `past` (paths, memory, series): its estimated mean, and a draw.

        With no generator there is no noise.
        """
        raise NotImplementedError

    def paths(self, run: Run, steps: int, n_paths: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draw the NaN of `run`. Return its last rows (n_paths, steps, series), and their mean."""
        paths = empty((n_paths, *run.values.shape), run.values).copy_(run.values)
        means = run.values.clone()
        paths[:, :-steps] = self.blurred(paths[:, :-steps], generator)
        drawing = self.for_paths(n_paths, generator)
        for now in range(self.memory, len(means)):
            past = slice(now - self.memory, now)
            unknown = means[now].isnan()
            expected, drawn = drawing.step(paths[:, past], run, now, generator)
            if is_plain(self.fit):  # The path without noise is then the exact mean.
                expected = self.step(means[None, past], run, now, None)[0]
            paths[:, now] = drawn.where(unknown, paths[:, now])
            means[now, unknown] = expected.mean(0)[unknown]
            if run.closed is not None:
                closed = ~run.closed[now].isnan()
                paths[:, now, closed] = paths[:, now - 1, closed]
                means[now, closed] = means[now - 1, closed]
        if not (finite := paths[:, -steps:].isfinite()).all():
            first = int((~finite).any(2).any(0).int().argmax()) + 1
            raise ValueError(
                f"Simulated paths explode at step {first}: the fit is not stationary. Ask for fewer steps."
            )
        return self.blurred(paths[:, -steps:], generator), means[-steps:]

    def needs_missing(self, features: Rows) -> Tensor:
        """(series, time): whether a feature that the target's mean depends on is NaN."""
        return torch.atleast_2d(lacks_any(features, self.fit.fitted.columns))


def with_doubt(paths: Tensor, jumps: Tensor, family: Family) -> Tensor:
    """Some paths take the `jumps` (series,) to be real and lasting, so that a band holds both readings."""
    some = int(DOUBT * len(paths))
    shifted = family.nearest((paths[:some] + jumps).flatten(0, 1).T).T.view_as(paths[:some])
    return torch.cat([shifted, paths[some:]])


def is_plain(fit: DesignFit) -> bool:
    """Whether the mean is linear in the series themselves."""
    return fit.design.drift.is_linear and fit.design.terms.group[0] == Group.LINK


def require_room(steps: int, n_paths: int, width: int) -> None:
    require_positive_integers(steps=steps, n_paths=n_paths)
    require_few_steps(steps)
    require_memory(4 * n_paths * steps * width, f"{n_paths:,} paths of {steps:,} steps", torch.device("cpu"))


def seeded(random_state: int | None) -> torch.Generator:
    """A CPU generator of its own, so that torch's global one is neither used nor changed."""
    return torch.Generator().manual_seed(int(np.random.default_rng(random_state).integers(2**63)))
