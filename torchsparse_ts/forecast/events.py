"""Paths of a fitted Hawkes process: a generation at a time, or by thinning if some kernel is negative."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.blocks.trend import Trend
from torchsparse_ts.forecast.intensity import Intensity
from torchsparse_ts.simulate.hawkes import (
    MAX_EVENTS,
    Draws,
    immigrants,
    require_bounded,
    stepped,
    with_descendants,
)

TREND_REACHES = (1.0, 0.5, 1.5, 0.01, 2.0)  # times the usual one


@dataclass(frozen=True, eq=False)
class Future:
    """The process for `horizon` beyond the events `after`. Sizes are drawn from those `seen`."""

    intensity: Intensity
    after: Events
    seen: list[Events]
    horizon: float
    generator: torch.Generator

    def with_trends_in_doubt(self, n_paths: int) -> Draws:
        """The `draws` of groups of paths, in which any trend goes on for shorter or longer than usual."""
        baseline = self.intensity.baseline
        background = baseline.varying.background
        if not background.of_kind(Trend):
            return self.draws(n_paths)
        groups = []
        for share, paths in zip(
            TREND_REACHES, torch.arange(n_paths).tensor_split(len(TREND_REACHES)), strict=True
        ):
            parts = {
                replace(part, reach=share * part.reach) if isinstance(part, Trend) else part: marks
                for part, marks in background.parts.items()
            }
            varying = replace(baseline.varying, background=replace(background, parts=parts))
            intensity = replace(self.intensity, baseline=replace(baseline, varying=varying))
            if len(paths):
                drawn = replace(self, intensity=intensity).draws(len(paths))
                groups.append(drawn._replace(paths=paths[drawn.paths]))
        return Draws(*map(torch.cat, zip(*groups, strict=True)))

    def draws(self, n_paths: int) -> Draws:
        """The events of `n_paths` paths, timed from the end of the data."""
        recent = self.after.times >= self.after.end - self.intensity.edges[-1]
        require_bounded(int(recent.sum()) * n_paths, MAX_EVENTS)
        # Just before zero, so that an event at the very end of the data is not counted again.
        parts = (
            (self.after.times[recent] - self.after.end).clip(max=-1e-300),
            self.after.marks[recent],
            self.after.sizes[recent],
        )
        times, marks, sizes = (torch.from_numpy(part).repeat(n_paths) for part in parts)
        past = Draws(times, marks, torch.arange(n_paths).repeat_interleave(int(recent.sum())), sizes)
        if (self.intensity.heights < 0).any():
            return self._thinned(past, n_paths)
        masses, edges = map(torch.from_numpy, (self.intensity.masses, self.intensity.edges))
        parents = Draws(*map(torch.cat, zip(past, self._immigrants(n_paths), strict=True)))
        delay = stepped(edges, len(masses))
        sizing = (self._sizes, self._weights)
        return with_descendants(
            parents, masses, delay, self.horizon, MAX_EVENTS, self.generator, sizing, self._is_open
        )

    @cached_property
    def _baseline(self) -> tuple[np.ndarray, np.ndarray]:
        breaks, areas = self.intensity.baseline.cumulative(self.after.end, self.after.end + self.horizon)
        return breaks - self.after.end, areas

    @cached_property
    def _by_mark(self) -> tuple[Tensor, Tensor]:
        """The sizes that were seen, mark after mark, and how many each mark has."""
        marks = np.concatenate([part.marks for part in self.seen])
        sizes = np.concatenate([part.sizes for part in self.seen])
        counts = np.bincount(marks, minlength=self.intensity.heights.shape[1])
        return torch.from_numpy(sizes[marks.argsort(stable=True)]), torch.from_numpy(counts)

    def _is_open(self, times: Tensor) -> Tensor:
        return torch.from_numpy(self.intensity.baseline.varying.hours.is_open(self.after.end + times.numpy()))

    def _sizes(self, marks: Tensor) -> Tensor:
        sizes, counts = self._by_mark
        first = counts.cumsum(0) - counts
        drawn = first[marks] + (self._uniform(len(marks)) * counts[marks]).long()
        return sizes[drawn.clamp_max(len(sizes) - 1)]

    def _weights(self, sizes: Tensor) -> Tensor:
        return torch.from_numpy(self.intensity.weights(sizes.numpy()))

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, dtype=torch.float64, generator=self.generator)

    def _immigrants(self, n_paths: int) -> Draws:
        breaks, areas = self._baseline
        drawn = immigrants(torch.from_numpy(areas[-1]), 1.0, n_paths, MAX_EVENTS, self.generator)
        for mark, area in enumerate(areas.T):
            own = drawn.marks == mark
            drawn.times[own] = torch.from_numpy(np.interp(drawn.times[own].numpy() * area[-1], area, breaks))
        return drawn._replace(sizes=self._sizes(drawn.marks))

    def _thinned(self, past: Draws, n_paths: int) -> Draws:
        """The draws by Ogata's thinning. A path's row holds its events within reach, oldest first."""
        edges = torch.from_numpy(self.intensity.edges)
        breaks, areas = self._baseline
        heights = torch.from_numpy(np.pad(self.intensity.heights, ((0, 1), (0, 0), (0, 0)))).mT
        most = heights.clamp_min(0).sum(-1).flip(0).cummax(0).values.flip(0)
        levels = torch.from_numpy(np.diff(areas, axis=0) / np.diff(breaks)[:, None])
        times, marks, weights = (
            part.view(n_paths, -1) for part in (past.times, past.marks, self._weights(past.sizes))
        )
        now = times.new_zeros(n_paths)
        paths = torch.arange(n_paths)
        found = [past.only(past.times > 0)]
        count = 0
        while len(paths):
            # Propose a time, at a rate that the true one cannot exceed until the next event.
            blocks = torch.bucketize(now[:, None] - times, edges[1:])
            bound = levels.sum(1).max() + (most[blocks, marks] * weights).sum(1)
            now = now - (-self._uniform(len(now))).log1p() / bound
            count += len(now)
            require_bounded(count, MAX_EVENTS)

            # It becomes an event of each mark by that one's share of the bound, and else none.
            blocks = torch.bucketize(now[:, None] - times, edges[1:])
            excitation = (heights[blocks, marks] * weights[..., None]).sum(1) * self._is_open(now)[:, None]
            rates = excitation + levels[torch.bucketize(now, torch.from_numpy(breaks[1:-1]))]
            mark = (rates.clamp_min(0).cumsum(1) < (bound * self._uniform(len(now)))[:, None]).sum(1)
            goes_on = now < self.horizon
            is_born = (mark < rates.shape[1]) & goes_on
            mark = mark % rates.shape[1]
            proposed = Draws(now, mark, paths, self._sizes(mark))
            found.append(proposed.only(is_born))

            # Forget the events that are out of reach, and the paths that have ended.
            times = torch.column_stack([times, now])
            marks = torch.column_stack([marks, mark])
            weights = torch.column_stack([weights, self._weights(proposed.sizes) * is_born])
            in_reach = (weights > 0) & (now[:, None] - times < edges[-1])
            n_spare = in_reach.shape[1] - int(in_reach.sum(1).max())
            order = in_reach.char().argsort(dim=1, stable=True)[:, n_spare:]
            times, marks, weights = (part.gather(1, order)[goes_on] for part in (times, marks, weights))
            paths = paths[goes_on]
            now = now[goes_on]
        return Draws(*map(torch.cat, zip(*found, strict=True)))
