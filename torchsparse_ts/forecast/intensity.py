"""A Hawkes process with stepped kernels: its intensity, and the integral of that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.estimation.events.likelihood import bent

# A lag within this share of the longest beyond an edge is taken to lie on it, whatever its rounding.
ON_EDGE = 1e-9
# What a signed rate loses by its cut at zero is measured this often for each event, or at least so often.
SAMPLES_PER_EVENT, LEAST_SAMPLES = 10, 20_000


@dataclass(frozen=True, eq=False)
class Baseline:
    """The `varying` columns times `coef` (marks, r), bent at the `knee` (marks,), and at `least` so much.

    While closed, it is the rate of `strays` (marks,).
    """

    varying: BaselineTerms
    coef: ndarray
    knee: ndarray
    least: float
    strays: ndarray

    def at(self, times: ndarray) -> ndarray:
        rates = bent(self.varying.columns(times) @ self.coef.T, self.knee)[0].clip(self.least)
        return np.where(self.varying.hours.is_open(times)[:, None], rates, self.strays)

    def cumulative(self, low: float, high: float) -> tuple[ndarray, ndarray]:
        """The ends of its cells, and its integral (ends, marks) from `low` to each."""
        breaks = self.varying.breaks(low, high)
        areas = self.at((breaks[:-1] + breaks[1:]) / 2) * np.diff(breaks)[:, None]
        return breaks, np.pad(areas.cumsum(0), ((1, 0), (0, 0)))


@dataclass(frozen=True, eq=False)
class Intensity:
    """The `baseline` plus kernels of `heights` (block, target, source) on (edge k, edge k + 1].

    An event of size m counts exp(`size_effect` × (m − `usual_size`)) times.
    """

    baseline: Baseline
    edges: ndarray
    heights: ndarray
    size_effect: float = 0.0
    usual_size: float = 0.0

    @property
    def masses(self) -> ndarray:
        return self.heights * np.diff(self.edges)[:, None, None]

    def weights(self, sizes: ndarray) -> ndarray:
        return np.exp(self.size_effect * (sizes - self.usual_size))

    def kernel(self, lags: ndarray) -> ndarray:
        padded = np.pad(self.heights, ((1, 1), (0, 0), (0, 0)))
        return padded[self.edges.searchsorted(lags - ON_EDGE * self.edges[-1] * (lags > self.edges[1]))]

    def at(self, times: ndarray, events: Events) -> ndarray:
        """The rates (times, marks), given the events strictly before each time."""
        return self._uncut(times, events).clip(self.baseline.least)

    def integral(self, times: ndarray, events: Events) -> ndarray:
        """The compensator (times, marks): the integral of the rates, from any one origin."""
        if not len(times):
            return np.zeros((0, self.heights.shape[1]))
        low = times.min()
        high = times.max()
        ends = [self.baseline.cumulative(low, high)]
        if (self.heights < 0).any():
            grid = np.linspace(low, high, max(LEAST_SAMPLES, SAMPLES_PER_EVENT * len(events.times)))
            lost = (-self._uncut((grid[:-1] + grid[1:]) / 2, events)).clip(0) * (grid[1] - grid[0])
            ends.append((grid, np.pad(lost.cumsum(0), ((1, 0), (0, 0)))))
        total = np.sum([[np.interp(times, at, area) for area in areas.T] for at, areas in ends], 0).T
        clock = self.baseline.varying.hours.clock(low, high)
        now = clock(times)
        for own, weights, first, last, height in self._blocks(events):
            entered = own.searchsorted(times - first)
            left = own.searchsorted(times - last)
            counts, starts, stops = (
                np.append(0.0, (weights * part).cumsum())
                for part in (1, clock(own + first), clock(own + last))
            )
            total += np.outer((counts[entered] - counts[left]) * now + stops[left] - starts[entered], height)
        return total

    def _uncut(self, times: ndarray, events: Events) -> ndarray:
        """The rates (times, marks) before they are cut off, which negative kernels may take below zero."""
        total = self.baseline.at(times)
        nudge = ON_EDGE * self.edges[-1] + 4 * np.spacing(np.abs(times))
        is_open = self.baseline.varying.hours.is_open(times)
        for own, weights, first, last, height in self._blocks(events):
            counts = np.append(0.0, weights.cumsum())
            inside = (
                counts[own.searchsorted(times - first - nudge)]
                - counts[own.searchsorted(times - last - nudge)]
            )
            total += np.outer(inside * is_open, height)
        return total

    def _blocks(self, events: Events) -> Iterator[tuple[ndarray, ndarray, float, float, ndarray]]:
        for source, heights in enumerate(self.heights.transpose(2, 0, 1)):
            own = events.times[events.marks == source]
            weights = self.weights(events.sizes[events.marks == source])
            for block in np.flatnonzero(heights.any(1)):
                yield own, weights, self.edges[block], self.edges[block + 1], heights[block]
