"""Nights, weekends, holidays and outages, in which the baseline and the kernels are both cut off."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchsparse_ts.blocks.closed_slots import described_closure
from torchsparse_ts.blocks.findings import Finding, TimeScale
from torchsparse_ts.blocks.outage import described_silence
from torchsparse_ts.estimation.events.record import clock_within
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU


class Closure(NamedTuple):
    """A span that is closed from `start` for `length`, and again in every `period`, on the wall clock."""

    period: float
    start: float
    length: float


@dataclass(frozen=True, eq=False)
class OpeningHours:
    """When events can happen: outside the recurring `closures`, and outside the `holidays`.

    `wall` turns times into those of the wall clock, which shifts with summer time. `holidays` (count, 2) are
    the ends of single closures, in order, and not on the wall clock.
    """

    wall: Callable[[ndarray], ndarray]
    closures: tuple[Closure, ...] = ()
    holidays: ndarray = field(default_factory=lambda: np.zeros((0, 2)))

    def is_open(self, times: ndarray) -> ndarray:
        in_service = self.holidays.ravel().searchsorted(times) % 2 == 0
        return in_service & self.is_usually_open(self.wall(times)) if self.closures else in_service

    def is_usually_open(self, shown: ndarray) -> ndarray:
        found = np.ones(len(shown), dtype=bool)
        for period, start, length in self.closures:
            found &= (shown - start) % period >= length
        return found

    def from_wall_clock(self, shown: ndarray) -> ndarray:
        """The times at which the wall clock reads `shown`: the inverse of `wall`."""
        near = 2 * shown - self.wall(shown)
        return shown + near - self.wall(near)

    def changes(self, low: float, high: float) -> ndarray:
        """`low`, `high`, and the times between at which a closure starts or ends, in order."""
        found = [np.array([low, high]), self.holidays.ravel()]
        for period, start, length in self.closures:
            first, last = (found[0] - start) // period
            require_memory(int(8 * (last - first)), f"Opening hours over {last - first:,.0f} periods", CPU)
            shown = (start + period * np.arange(first - 1, last + 2)[:, None] + [0, length]).ravel()
            found.append(self.from_wall_clock(shown))
        return np.unique(np.concatenate(found).clip(low, high))

    def open_spans(self, low: float, high: float) -> ndarray:
        """The ends (count, 2) of the spans from `low` to `high` that are open."""
        ends = self.changes(low, high)
        return np.column_stack([ends[:-1], ends[1:]])[self.is_open((ends[:-1] + ends[1:]) / 2)]

    def open_time(self, low: float, high: float) -> float:
        return float(np.diff(self.open_spans(low, high)).sum())

    def described(self, origin: float, unit: float, scale: TimeScale) -> list[Finding]:
        """A finding for each closure and holiday. Times rounded to a `unit` count as rounded down."""
        findings = []
        for period, start, length in self.closures:
            first = self.from_wall_clock(np.array([origin + (start - origin) % period]))[0]
            findings.append(described_closure(period, length, scale.label(first + unit / 2), scale))
        usual = replace(self, holidays=self.holidays[:0])
        for low, high in self.holidays:
            lost = usual.open_spans(low, high)
            lengths = np.diff(lost)[:, 0]
            time = scale.label(lost[(lengths > lengths.max() / 2).argmax(), 0] + unit / 2)
            findings.append(
                described_silence("holiday" if self.closures else "outage", lengths.sum(), time, scale)
            )
        return findings

    def clock(self, low: float, high: float) -> Callable[[ndarray], ndarray]:
        """The function that gives the open time since `low`. It is constant before that and after `high`."""
        return clock_within(np.vstack([[low, low], self.open_spans(low, high)]))
