"""Forecasts and simulations, by one mechanism: paths that continue a history, a step at a time."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.factors import through_factors
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.design import lacks_any
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.estimation.batches import room_on
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.forecast.conditioning import conditioned
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.linalg.checks import require_few_steps, require_memory, require_positive_integers
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS, Rows

N_PATHS = 2000  # puts about 50 paths beyond each end of a 95% interval
GPU_CELLS = 2**14  # paths × series. A step of fewer would not repay its launches.
DOUBT = 0.1  # the chance that a jump in the last row is a new level


@dataclass(frozen=True, eq=False)
class Process:
    """A fit as a rule that takes the last `memory` rows to the next, through the columns of its `blocks`.

    The runs that it is given hold the columns of its `background` among their covariates.
    """

    fit: DesignFit
    memory: int
    background: Background
    blocks: Blocks

    @property
    def estimate(self) -> DesignFit:
        """The fit that θ and its errors come from."""
        return self.fit.joint or self.fit

    @property
    def n_apart(self) -> int:
        """The number of series, if no series' forecast may depend on another's values; else 1."""
        return 1

    @property
    def leaves_noise(self) -> bool:
        """Whether noise drives the process. If none does, there is no background to look for in it."""
        return True

    @property
    def rows(self) -> slice:
        """The times of a run whose covariates the design's rows hold."""
        return slice(self.memory, None)

    @property
    def opening(self) -> int:
        """How many rows of each run serve only as history."""
        return self.memory

    def mean_at(self, past: Past) -> tuple[Tensor, Rows]:
        """The fitted drift (..., n) after the `past`, and the features, which its variance needs."""
        is_small = len(past.windows) * len(self.fit.terms) <= CHUNK_ELEMENTS
        features = Rows((self.blocks.columns(past),)) if is_small else self.blocks.features(past)
        return self.fit.mean_at(features, self.blocks.offset(past)), features

    @property
    def background_in_use(self) -> Background:
        """The background, with a mask for each part of the series whose means use it."""
        active = np.atleast_2d(self.estimate.by_target(self.estimate.active).numpy())
        spans = self.background.spans(self.fit.design.terms)
        return replace(self.background, parts={part: active[:, span].max(1) for part, span in spans.items()})

    def feedback(self) -> np.ndarray:
        """A plain fit's coefficients (lag, target, source), with what passes through the factors."""
        theta = np.atleast_2d(self.fit.theta.numpy())
        direct = theta[:, : self.fit.design.terms.n_main].reshape(len(theta), self.memory, -1)
        if self.background.loadings is not None:
            direct = direct + through_factors(theta, self.background.loadings, self.memory)
        return direct.transpose(1, 0, 2)

    def one_step_means(self, run: Run) -> Tensor:
        """Each row's mean given the rows before, (series, time), from row `memory` on; NaN after a gap."""
        raise NotImplementedError

    def log_densities(self, run: Run) -> Tensor:
        """The log density of each value that `one_step_means` predicts."""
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
    def history_rows(self) -> int:
        """How many rows before an origin a forecast looks at."""
        return self.memory

    def blurred(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """The `values` with any noise of measurement added."""
        return values

    def step(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The rows `now` (n or 1,) after each of `past` (n, memory, series): their means, and draws.

        With no generator there is no noise.
        """
        raise NotImplementedError

    def paths(self, origins: Origins, n_paths: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Each run's futures (n_paths, runs, steps, series), and their mean. Late gaps are drawn too.

        Random numbers come from the host, so that a seed gives the same paths on any device.
        """
        rows = origins.rows_to_draw(self.memory).T
        cells = rows.shape[1] * n_paths * len(origins.run.series)
        device = self.fit.work_device
        pays = cells >= GPU_CELLS and cells * len(rows) <= room_on(device)
        process, run, rows = moved((self, origins.run, rows), device if pays else CPU)
        paths, means = process._continued(run, rows, origins.steps, n_paths, generator)
        paths, means = paths.cpu(), means.cpu()
        for number, given in enumerate(() if origins.given is None else origins.given):
            found = conditioned(
                paths[:, number].flatten(1), means[number].flatten(), given.flatten(), self.n_apart
            )
            own_paths, own_mean = (part.unflatten(-1, (*given.shape, 1)) for part in found)
            paths[:, number] = self.fit.family.nearest(own_paths)[..., 0].where(given.isnan(), given)
            means[number] = self.fit.family.within_range(own_mean)[..., 0].where(given.isnan(), given)
        return paths, means

    def _continued(
        self, run: Run, rows: Tensor, steps: int, n_paths: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The paths and their mean through the `rows` (n, runs), which are a history and then the `steps`."""
        memory = self.memory
        known = run.values[rows].unsqueeze(2)
        means = known.clone()
        # In memory time comes first and the paths last, so that each step works along whole blocks.
        paths = empty((len(rows), len(run.series), rows.shape[1], n_paths), known).movedim(1, -1)
        history = slice(None, -steps)
        paths[history] = self.blurred(known[history].expand_as(paths[history]), generator)
        for now in range(memory, len(rows)):
            expected, drawn = self._next(paths[now - memory : now], run, rows[now], generator)
            if is_plain(self.fit):  # The path without noise is then the exact mean.
                expected, _ = self._next(means[now - memory : now], run, rows[now], None)
            is_unknown = known[now].isnan()
            torch.where(is_unknown, drawn, paths[now], out=paths[now])
            means[now] = expected.mean(1, keepdim=True).where(is_unknown, known[now])
            if run.closed is not None:  # A closed cell holds the one before.
                is_open = run.closed[rows[now]].isnan().unsqueeze(1)
                paths[now] = paths[now].where(is_open, paths[now - 1])
                means[now] = means[now].where(is_open, means[now - 1])
        paths = paths[-steps:]
        if not (is_finite := paths.sum((1, 2, 3)).isfinite()).all():
            first = int(is_finite.char().argmin()) + 1
            raise ValueError(
                f"Simulated paths explode at step {first}: the fit is not stationary. Ask for fewer steps."
            )
        return self.blurred(paths, generator).transpose(0, 2), means[-steps:, :, 0].transpose(0, 1)

    def _next(
        self, past: Tensor, run: Run, now: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """The means and draws of `step` for a `past` (memory, runs, paths, series) and the rows `now`."""
        now = now if len(now) == 1 else now.repeat_interleave(past.shape[2])
        expected, drawn = self.step(past.flatten(1, 2).transpose(0, 1), run, now, generator)
        return expected.unflatten(0, past.shape[1:3]), drawn.unflatten(0, past.shape[1:3])

    def needs_missing(self, past: Past) -> Tensor:
        """Whether a feature that a target's mean depends on is NaN after the `past`, (series, n)."""
        return torch.atleast_2d(lacks_any(self.blocks.features(past), self.fit.fitted.columns))


def add_doubt(paths: Tensor, jumps: Tensor, family: Family, given: Tensor | None) -> None:
    """Move some of the `paths` by the last row's `jumps` (runs, series), in case those are new levels."""
    some = paths[: int(DOUBT * len(paths))]
    moves = jumps.unsqueeze(1) * (1 if given is None else given.isnan().all(1, keepdim=True))
    some.copy_(family.nearest((some + moves).unsqueeze(-1)).squeeze(-1).where(moves != 0, some))


def is_plain(fit: DesignFit) -> bool:
    """Whether the mean is linear in the series themselves."""
    groups = fit.terms.group
    return fit.design.drift.is_linear and groups[0] == Group.LINK and Group.BLOCK not in groups


def require_room(steps: int, n_paths: int, width: int) -> None:
    require_positive_integers(steps=steps, n_paths=n_paths)
    require_few_steps(steps)
    require_memory(4 * n_paths * steps * width, f"{n_paths:,} paths of {steps:,} steps", CPU)


def seeded(random_state: int | None) -> torch.Generator:
    """A CPU generator of its own, so that torch's global one is neither used nor changed."""
    return torch.Generator().manual_seed(int(np.random.default_rng(random_state).integers(2**63)))
