"""A Hawkes process with stepped kernels: its intensity, the integral of that, and its paths."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.simulate.hawkes import Draws, continued

# A lag within this share of the longest beyond an edge is taken to lie on it, whatever its rounding.
ON_EDGE = 1e-9


@dataclass(frozen=True, eq=False)
class Intensity:
    """`baseline` (marks,) plus kernels of `heights` (block, target, source) on (edge k, edge k + 1]."""

    baseline: np.ndarray
    edges: np.ndarray
    heights: np.ndarray

    @property
    def masses(self) -> np.ndarray:
        return self.heights * np.diff(self.edges)[:, None, None]

    def draw(self, after: Events, horizon: float, n_paths: int, generator: torch.Generator) -> Draws:
        """New events, timed from the end of `after`."""
        recent = after.times >= after.end - self.edges[-1]
        parts = after.times[recent] - after.end, after.marks[recent], self.baseline, self.masses, self.edges
        times, marks, baseline, masses, edges = map(torch.from_numpy, parts)
        return continued(times, marks, baseline, masses, edges, horizon, n_paths, generator)

    def kernel(self, lags: np.ndarray) -> np.ndarray:
        padded = np.pad(self.heights, ((1, 1), (0, 0), (0, 0)))
        return padded[self.edges.searchsorted(lags - ON_EDGE * self.edges[-1] * (lags > self.edges[1]))]

    def at(self, times: np.ndarray, events: Events) -> np.ndarray:
        """(times, marks), given the events strictly before each time."""
        nudge = ON_EDGE * self.edges[-1] + 4 * np.spacing(np.abs(times))
        total = np.tile(self.baseline, (len(times), 1))
        for own, low, high, height in self._blocks(events):
            total += np.outer(
                own.searchsorted(times - low - nudge) - own.searchsorted(times - high - nudge), height
            )
        return total

    def integral(self, times: np.ndarray, events: Events) -> np.ndarray:
        """(times, marks), from any one origin."""
        total = np.outer(times, self.baseline)
        for own, low, high, height in self._blocks(events):
            entered, left = own.searchsorted(times - low), own.searchsorted(times - high)
            sums = np.append(0.0, own.cumsum())
            inside = (entered - left) * (times - low) - (sums[entered] - sums[left])
            total += np.outer(left * (high - low) + inside, height)
        return total

    def _blocks(self, events: Events) -> Iterator[tuple[np.ndarray, float, float, np.ndarray]]:
        for source, heights in enumerate(self.heights.transpose(2, 0, 1)):
            own = events.times[events.marks == source]
            for block in np.flatnonzero(heights.any(1)):
                yield own, self.edges[block], self.edges[block + 1], heights[block]
