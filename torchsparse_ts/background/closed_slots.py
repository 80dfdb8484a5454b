"""Find the times of a cycle at which a series is always at its least."""

from collections.abc import Iterable

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft

from torchsparse_ts.blocks.closed_slots import ClosedSlots

LEAST_CYCLES = 4
# The value must be this rare in the other slots, or it is merely common, as zero is among rare counts.
MOST_ELSEWHERE = 0.25
MOST_CLOSED = 0.8  # of all rows
FALSE_ALARM = 1e-4
LONGEST_PERIOD = 400  # that is looked for where no calendar suggests it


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
                best = count
                widest = closed
        found += [widest] if best else []
    return found


def recurrence(hits: np.ndarray) -> int:
    """The shortest period with which the marked rows mostly recur, or 0 if there is none."""
    longest = min(LONGEST_PERIOD, len(hits) // LEAST_CYCLES)
    if hits.sum() < LEAST_CYCLES or hits.all() or longest < 2:
        return 0
    centred = hits - hits.mean()
    lags = np.arange(longest + 1)
    length = next_fast_len(len(hits) + longest, real=True)
    products = irfft(np.abs(rfft(centred, length)) ** 2, length)[lags]
    correlation = products / (products[0] * (1 - lags / len(hits)))
    # One long stretch correlates with itself at every short lag, so a period must come after a trough.
    correlation = correlation * (np.minimum.accumulate(correlation) < 0)
    return int((correlation > 0.95 * correlation.max()).argmax()) if correlation.max() > 1 / 2 else 0


def _always(hits: np.ndarray, slot: np.ndarray, period: int) -> tuple[int, ...]:
    rows = np.bincount(slot, minlength=period)
    hit = np.bincount(slot, hits, period)
    always = (hit == rows) & (rows >= LEAST_CYCLES)
    elsewhere = (hit[~always].sum() + 1) / (rows[~always].sum() + 1)
    if elsewhere > MOST_ELSEWHERE:
        return ()
    return tuple(np.flatnonzero(always & (period * elsewhere**rows < FALSE_ALARM)).tolist())
