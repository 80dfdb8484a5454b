"""The default forecast: the combined lags and the smoother, weighed by their errors at each horizon."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.blocks.season import Periodic, Season
from torchsparse_ts.core.run import Run
from torchsparse_ts.forecast.combined import LEAST_SHARE, Combined
from torchsparse_ts.forecast.origins import Origins
from torchsparse_ts.forecast.paths import Process
from torchsparse_ts.forecast.smoothing import FixedCycles, Smoother, period_of
from torchsparse_ts.forecast.stacking import second_weight

RECENT_ROWS = 1000  # on which the smoother is fitted and judged
MAX_ORIGINS = 250
FAR_WEIGHT = 2 / 3  # the smoother's, before any evidence, where errors have built up far


class TrackRecord(NamedTuple):
    """How the autoregression and the smoother did on the fitted rows, for each horizon and series.

    `weight` is the smoother's best share. `error` (2, horizons, series) holds the root mean squared error of
    each, in units of the autoregression's one step ahead.
    """

    weight: Tensor
    error: Tensor


@dataclass(frozen=True, eq=False)
class Blended(Process):
    """A weighted average of two forecasts: the autoregression `lags`, and exponential smoothing.

    The weights come from their errors on the `recent` fitted rows, where `used`.
    """

    lags: Combined
    smoother: Smoother
    recent: Run
    used: Tensor
    records: dict[int, TrackRecord] = field(default_factory=dict)

    @classmethod
    def of(cls, lags: Combined, run: Run, calendar: dict[float, str], named: list[Season]) -> "Blended":
        """`named` are the seasons that the user asked for."""
        recent = run.last(RECENT_ROWS + lags.memory)
        period = period_of(recent, calendar, lags.memory)
        cycles = [*named, *lags.background.of_kind(Periodic)]
        others = [cycle for cycle in cycles if period % cycle.period]
        smoother = Smoother.of(recent, period, FixedCycles.of(others, run))
        used = lags.fit.design.frequency.expand(len(run.series), -1)[:, -RECENT_ROWS:].T > 0
        return cls(lags.fit, lags.memory, lags.background, lags.levels, lags, smoother, recent, used)

    @staticmethod
    def suits(lags: Combined) -> bool:
        """The smoother knows no covariates, and would dilute their effect. Nor does it give probabilities."""
        is_bounded = torch.as_tensor(lags.fit.family.upper).isfinite().any()
        return not lags.sparse.uses_covariates and not is_bounded

    @property
    def timeless(self) -> Process:
        is_seasonal = len(self.smoother.season) > 1 or bool(self.smoother.fixed.parts)
        return self.lags if is_seasonal else self

    @property
    def member_weights(self) -> dict[str, Tensor]:
        smoothing = self.record(1).weight[0]
        others = {name: (1 - smoothing) * share for name, share in self.lags.member_weights.items()}
        return others | {"smoothing": smoothing}

    def record(self, steps: int) -> TrackRecord:
        if steps not in self.records:
            self.records[steps] = _record(self.lags, self.smoother, self.recent, self.used, steps)
        return self.records[steps]

    @property
    def history_rows(self) -> int:
        return self.memory + RECENT_ROWS

    def one_step_means(self, run: Run) -> Tensor:
        mean = self.lags.one_step_means(run).T
        origins = torch.arange(self.memory - 1, len(run.values) - 1)
        smoothed = self.smoother.states(run).ahead(origins, run.position[self.memory :])
        return mean.lerp(
            self._in_range(smoothed, mean), self.record(1).weight * ~run.values[origins].isnan()
        ).T

    def one_step_variances(self, run: Run, mean: Tensor) -> Tensor:
        return self.lags.one_step_variances(run, mean)

    def paths(self, origins: Origins, n_paths: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A share of the paths moves over to the smoother, so the band widens where the two disagree."""
        run = origins.run
        steps = origins.steps
        paths, mean = self.lags.paths(origins, n_paths, generator)
        weight, error = self.record(steps)
        positions = run.position[origins.future].flatten()
        smoothed = self.smoother.states(run).ahead(origins.last.repeat_interleave(steps), positions)
        smoothed = self._in_range(smoothed.view_as(mean), mean)

        # An explosive root is a passing spurt far more often than a law.
        radius = self.lags.growth if run.closed is None else 1.0  # Closures break it off.
        growth = radius ** torch.arange(steps).double().unsqueeze(1)
        weight = 1 - (1 - weight) / growth
        # After a gap the smoother is stale, while the lags follow the other series.
        weight = weight * ~run.values[origins.last].isnan().unsqueeze(1)
        # Their past errors may show that the paths spread too little.
        spread = paths.std(0, correction=0)
        excess = (error.unsqueeze(1) * spread[:, :1] / spread).nan_to_num(1.0, 1.0)
        stretch = ((1 - weight) * excess[0].clamp_min(1) ** 2 + weight * excess[1] ** 2).sqrt()
        depth = mean - paths.amin(0)
        kept = self._limited(stretch.clamp_min(1), depth, mean, mean)
        moved = self._limited(stretch.maximum(1 / growth), depth, mean, smoothed)
        rank = (torch.randperm(n_paths, generator=generator) + 0.5) / n_paths
        moves = torch.empty_like(paths, dtype=torch.bool).copy_(rank.view(-1, 1, 1, 1) < weight)
        paths.sub_(mean).mul_(moved.where(moves, kept)).add_(smoothed.where(moves, mean))
        return self._like_draws(paths, generator), mean.lerp(smoothed, weight)

    def _in_range(self, smoothed: Tensor, mean: Tensor) -> Tensor:
        is_positive = torch.as_tensor(self.fit.family.lower).flatten() == 0
        return smoothed.where(~is_positive, smoothed.maximum(LEAST_SHARE * mean))

    def _limited(self, stretch: Tensor, depth: Tensor, mean: Tensor, centre: Tensor) -> Tensor:
        """Paths lie up to `depth` below their `mean`. Stretched past zero, a count's would raise the mean."""
        reach = (centre / depth).nan_to_num(1.0, 1.0).abs()
        limited = stretch.minimum(reach.where(centre < mean, reach.clamp_min(1)))
        return limited.where(torch.as_tensor(self.fit.family.lower).flatten() == 0, stretch)

    def _like_draws(self, paths: Tensor, generator: torch.Generator) -> Tensor:
        """As values that the series can take. Rounding at random keeps the mean of small counts."""
        family = self.fit.family
        is_whole = torch.as_tensor(family.is_whole).flatten()
        if is_whole.any():
            paths += (
                torch.empty_like(paths, dtype=torch.float32).uniform_(-0.5, 0.5, generator=generator)
                * is_whole
            )
        return family.nearest(paths.unsqueeze(-1)).squeeze(-1)


def _record(lags: Combined, smoother: Smoother, run: Run, used: Tensor, steps: int) -> TrackRecord:
    """Rolling-origin errors of both forecasts within `run`, up to `steps` ahead, on the `used` rows."""
    memory = lags.memory
    filled = run.filled()
    states = smoother.states(run)
    every = -(-len(used) // MAX_ORIGINS)
    every += every > 1 and len(smoother.season) % every == 0  # so that origins fall in every slot
    windows = lags.lags.windows(filled)[::every]
    origins = torch.arange(memory - 1, len(run.values) - 1, every)
    unit = lags.sparse.error_unit.T[-len(used) :: every]
    products = []
    counts = []
    for step in range(min(steps, max(1, len(used) // 2))):
        rows = slice(memory + step, None, every)
        actual = run.values[rows]
        windows = windows[: len(actual)]
        expected = torch.atleast_2d(lags.expected(windows, filled, rows)[0]).T
        forecasts = torch.stack([expected, states.ahead(origins[: len(actual)], run.position[rows])], -1)
        errors = actual.unsqueeze(-1) - forecasts
        errors /= unit[: len(actual)].unsqueeze(-1)
        errors[..., 0] *= lags.optimism
        errors[..., 1] *= 1 + smoother.n_parameters / len(used)
        counted = (
            used[step::every] & (run.age[rows] >= memory + step).unsqueeze(1) & errors.isfinite().all(-1)
        )
        counted &= used[::every][: len(actual)]  # The lags at the origin were all there.
        errors = errors.where(counted.unsqueeze(-1), 0.0)
        products.append(torch.einsum("nsa,nsb->sab", errors, errors))
        counts.append(counted.sum(0))
        if run.closed is not None:  # As in paths, a closed row holds the one before.
            expected = expected.where(run.closed[rows].isnan(), windows[:, -expected.shape[1] :])
        windows = torch.cat([windows[:, expected.shape[1] :], expected], 1)
    horizon = torch.arange(steps).clamp_max(len(counts) - 1)
    moments = torch.stack(products)[horizon]
    count = torch.stack(counts)[horizon]
    squares = moments.diagonal(dim1=-2, dim2=-1) / count.unsqueeze(-1)
    growth = (squares / squares[0, :, :1]).nan_to_num(0.0, 0.0).cummax(0).values
    # As far as errors build up over the steps, those from neighbouring origins are the same
    # evidence. They also flatter the autoregression, which was fitted to the few long swings that the record
    # holds.
    build_up = growth[..., 0].clamp_min(1)
    evidence = (every * count[0] / build_up.square()).clamp_min(1)
    prior = FAR_WEIGHT - (FAR_WEIGHT - 1 / 2) / build_up
    error = growth.sqrt().movedim(-1, 0)
    return TrackRecord(second_weight(moments.cumsum(0), evidence, prior), error)
