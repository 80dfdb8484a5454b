"""Events on one axis of whole bins, and the sums of earlier events in each block of lags."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.compiler import entry_point, ready
from torchsparse_ts.linalg.devices import CPU

SIGNATURE = "(i8[::1], i8[::1], f8[::1], i8[::1], i8[::1], i8[::1], i8[::1], f8[:, ::1], f4[:, :, ::1])"
ROUNDING = 1e-9  # what a running sum of weights with a mean of 1 may be left with


def clock_within(spans: ndarray) -> Callable[[ndarray], ndarray]:
    """The function that gives how much of the ordered `spans` (count, 2) lies before each time."""
    passed = np.append(0, np.diff(spans).cumsum()).repeat(2)[1:-1]
    return lambda times: np.interp(times, spans.ravel(), passed)


@dataclass(frozen=True, eq=False)
class Record:
    """All events, as sorted `bins` of one `width`. Those outside the `windows` (count, 2) are history.

    Block b holds the lags above `edges[b]`, up to `edges[b + 1]`, in bins. The last block lies beyond the
    model's longest lag, and only serves to check that. An event triggers in proportion to its weight.
    With `common` there is one more source than marks. It is empty here, for each target to fill.
    """

    bins: ndarray
    marks: ndarray
    weights: ndarray
    windows: ndarray
    edges: ndarray
    width: float
    n_marks: int
    common: bool = False

    @property
    def n_sources(self) -> int:
        return self.n_marks + self.common

    @property
    def n_blocks(self) -> int:
        return len(self.edges) - 2

    @cached_property
    def inside(self) -> ndarray:
        return self.windows.ravel().searchsorted(self.bins, "right") % 2 == 1

    @cached_property
    def exposure(self) -> ndarray:
        """The integral of `sums` over the windows, (blocks + 1, sources)."""
        clock = clock_within(self.windows)
        first = clock(self.bins + 1)
        reached = (clock(self.bins + 1 + edge) - first for edge in self.edges)
        return self.width * np.diff(
            [np.bincount(self.marks, each * self.weights, self.n_sources) for each in reached], axis=0
        )

    def sums(self, at: ndarray) -> ndarray:
        """The weighted counts (bins, blocks + 1, sources) of earlier events, in single precision."""
        shape = len(at), len(self.edges) - 1, self.n_sources
        require_memory(2 * math.prod(shape), f"{len(at):,} events with {shape[1] * shape[2]:,} terms", CPU)
        rows = np.empty(shape, np.float32)
        passed = np.zeros(len(self.edges), np.int64)
        running = np.zeros((len(self.edges) + 1, self.n_sources))
        ready(_fill, SIGNATURE)(
            self.bins,
            self.marks,
            self.weights,
            self.edges,
            at,
            at.argsort(stable=True),
            passed,
            running,
            rows,
        )
        return rows


@entry_point
def _fill(
    bins: ndarray,
    marks: ndarray,
    weights: ndarray,
    edges: ndarray,
    at: ndarray,
    order: ndarray,
    passed: ndarray,
    running: ndarray,
    rows: ndarray,
) -> None:
    """Fill the `rows` from running sums. Each event crosses each edge once, so the work is linear."""
    for row in order:
        for edge in range(len(edges)):
            event = passed[edge]
            while event < len(bins) and bins[event] < at[row] - edges[edge]:
                left = running[edge, marks[event]] - weights[event]
                running[edge, marks[event]] = left if left > ROUNDING else 0.0
                running[edge + 1, marks[event]] += weights[event]
                event += 1
            passed[edge] = event
        for block in range(rows.shape[1]):
            sums = running[block + 1]
            into = rows[row, block]
            for mark in range(len(into)):
                into[mark] = sums[mark]
