"""Times of a cycle at which a series always has one value, as the sales of a shop that closes on Sundays do.

They are known in advance and say nothing of the dynamics. So they are no rows of the fit, and as lags they
carry the last open value.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.signal import correlate

from torchsparse_ts.design.run import Run, held

LEAST_CYCLES = 4
# The value must be this rare in the other slots, or it is merely common, as zero is among rare counts.
MOST_ELSEWHERE = 0.25
MOST_CLOSED = 0.8  # of all rows
FALSE_ALARM = 1e-4
LONGEST_PERIOD = 400  # that is looked for where no calendar suggests it


@dataclass(frozen=True)
class ClosedSlots:
    """The `series` has the `value` wherever the position, modulo `period`, is among `slots`."""

    series: int
    period: int
    slots: tuple[int, ...]
    value: float

    def covers(self, position: np.ndarray) -> np.ndarray:
        return np.isin(position.round().astype(int) % self.period, self.slots)


def closed_slots(values: np.ndarray, position: np.ndarray, calendar: Iterable[float]) -> list[ClosedSlots]:
    """For each column of `values` (T, series) that is always at its least at some times of a cycle."""
    least = np.fmin.reduce(values)
    repeats = (values == least).sum(0)
    found = []
    for series in np.flatnonzero((repeats >= LEAST_CYCLES) & (repeats <= MOST_CLOSED * len(values))).tolist():
        known = ~np.isnan(values[:, series])
        hits = values[known, series] == least[series]
        if hits.all():
            continue
        best = 0
        for period in sorted({*(round(each) for each in calendar if each % 1 == 0), recurrence(hits)} - {0}):
            slots = _always(hits, position[known].round().astype(int) % period, period)
            closed = ClosedSlots(series, period, slots, float(least[series]))
            if (count := closed.covers(position).sum()) > best:
                best, widest = count, closed
        found += [widest] if best else []
    return found


def recurrence(hits: np.ndarray) -> int:
    """The shortest period with which the marked rows mostly recur, or 0 if there is none."""
    longest = min(LONGEST_PERIOD, len(hits) // LEAST_CYCLES)
    if hits.sum() < LEAST_CYCLES or hits.all() or longest < 2:
        return 0
    centred = hits - hits.mean()
    lags = np.arange(longest + 1)
    correlation = correlate(centred, centred)[len(hits) - 1 :][lags] / ((len(hits) - lags) * centred.var())
    # One long stretch correlates with itself at every short lag, so a period must come after a trough.
    correlation = correlation * (np.minimum.accumulate(correlation) < 0)
    return int((correlation > 0.95 * correlation.max()).argmax()) if correlation.max() > 1 / 2 else 0


def with_closures(run: Run, closures: list[ClosedSlots]) -> Run:
    if not closures:
        return run
    closed = torch.full_like(run.values, torch.nan)
    for each in closures:
        closed[each.covers(run.position.numpy()), each.series] = each.value
    is_closed = ~closed.isnan()
    carried = held(run.values.masked_fill(is_closed, torch.nan))
    return replace(run, values=carried.where(is_closed, run.values), closed=closed)


def _always(hits: np.ndarray, slot: np.ndarray, period: int) -> tuple[int, ...]:
    rows, hit = np.bincount(slot, minlength=period), np.bincount(slot, hits, period)
    always = (hit == rows) & (rows >= LEAST_CYCLES)
    elsewhere = (hit[~always].sum() + 1) / (rows[~always].sum() + 1)
    if elsewhere > MOST_ELSEWHERE:
        return ()
    return tuple(np.flatnonzero(always & (period * elsewhere**rows < FALSE_ALARM)).tolist())
