"""Recurring spans in which nothing at all happens, such as nights and weekends. They cut off kernels too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchsparse_ts.design.background.evidence import price
from torchsparse_ts.design.event_bins import COARSE_BINS, Events
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU

LEAST_SHARE = 1 / 50  # of its period, so that half an hour a day counts
LEAST_CYCLES, MOST_CYCLES_PER_EVENT = 3, 10
SAMPLED_TIMES = 1000


class Closure(NamedTuple):
    """From `start` for `length`, and again in every `period`, on the wall clock."""

    period: float
    start: float
    length: float


@dataclass(frozen=True, eq=False)
class OpeningHours:
    wall: Callable[[ndarray], ndarray]
    closures: tuple[Closure, ...] = ()

    def is_open(self, times: ndarray) -> ndarray:
        return self._open_on_wall(self.wall(times) if self.closures else times)

    def unwound(self, shown: ndarray) -> ndarray:
        """The times at which the wall clock shows these."""
        near = 2 * shown - self.wall(shown)
        return shown + near - self.wall(near)

    def changes(self, low: float, high: float) -> ndarray:
        """`low`, `high`, and the times between at which a closure starts or ends, in order."""
        found = [np.array([low, high])]
        for period, start, length in self.closures:
            first, last = (found[0] - start) // period
            require_memory(int(8 * (last - first)), f"Opening hours over {last - first:,.0f} periods", CPU)
            shown = (start + period * np.arange(first - 1, last + 2)[:, None] + [0, length]).ravel()
            found.append(self.unwound(shown))
        return np.unique(np.concatenate(found).clip(low, high))

    def clock(self, low: float, high: float) -> Callable[[ndarray], ndarray]:
        """The open time from `low` on. It stands still before that, and after `high`."""
        ends = self.changes(low, high)
        passed = np.append(0.0, (np.diff(ends) * self.is_open((ends[:-1] + ends[1:]) / 2)).cumsum())
        return lambda times: np.interp(times, ends, passed)

    def searched(
        self, events: list[Events], periods: Iterable[float], max_lag: float, unit: float
    ) -> "OpeningHours":
        """With the closures in each of `periods`, shortest first. Times may be rounded to a `unit`."""
        shown = [part._replace(times=np.sort(self.wall(part.times[part.counted]))) for part in events]
        times, hours = np.concatenate([part.times for part in shown]), self
        # In a shorter period, rounding that is too fine to give a `unit` would look like a closure.
        shortest = max(
            max_lag / COARSE_BINS / LEAST_SHARE, np.ptp(times) / len(times) / MOST_CYCLES_PER_EVENT
        )
        for period in sorted(
            each for each in periods if shortest < each < np.ptp(times) / (LEAST_CYCLES - 1)
        ):
            phases = np.sort(times % period)
            gaps = np.diff(phases, append=phases[0] + period)
            wide = gaps - unit > LEAST_SHARE * period
            # The true ends lie about one spacing beyond the outermost events.
            margin = unit / 2 or gaps[~wide].sum() / len(gaps)
            for phase, gap in zip(phases[wide], gaps[wide], strict=True):
                closure = Closure(period, float(phase + margin), float(gap - 2 * margin))
                samples = closure.start + np.linspace(0, closure.length, SAMPLED_TIMES)
                new = closure.length * hours._open_on_wall(samples).mean()
                if new > LEAST_SHARE * period and _is_abrupt(closure, new, shown):
                    hours = replace(hours, closures=(*hours.closures, closure))
        return hours

    def _open_on_wall(self, shown: ndarray) -> ndarray:
        found = np.ones(len(shown), dtype=bool)
        for period, start, length in self.closures:
            found &= (shown - start) % period >= length
        return found


def _is_abrupt(closure: Closure, new: float, events: list[Events]) -> bool:
    """Whether the `new` time that it closes is too long to be empty in every cycle that was observed.

    The waits from its ends to the nearest events give the rate of bursts, however large each burst is.
    """
    period, start, length = closure
    reach, parts = min(length, period - length), []
    for part in events:
        first, last = (np.array([part.start, part.end]) - start - length / 2) // period
        starts = start + period * np.arange(first + 1, last + 1)
        times = np.concatenate([[-np.inf], part.times, [np.inf]])
        after = times.searchsorted(starts + length / 2)
        parts.append([starts - times[after - 1], times[after] - starts - length])
    waits = np.concatenate(parts, 1)
    cycles, seen = waits.shape[1], (waits < reach).sum(1)
    if seen.min() < LEAST_CYCLES:
        return False
    # One event on each side only sets the closure's end.
    evidence = (seen - 1) * np.log1p(cycles * new / waits.clip(1e-9 * period, reach).sum(1))
    return evidence.mean() > price(cycles / LEAST_SHARE)
