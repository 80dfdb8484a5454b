"""Events as the rows of a regression: counts in bins, beside the counts in blocks of earlier bins.

The counts change only where an event enters or leaves a block, so all bins with the same counts make one
weighted row. The cost then follows the events, and bins can be narrow enough to leave no bias.
"""

import math
from typing import NamedTuple

import numpy as np

from torchsparse_ts.estimation.events.record import Record
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU

FINE_BINS = 2**24  # in max_lag, when the times have no resolution that matters
COARSE_BINS = 2**16  # a resolution finer than this many in max_lag does not matter
# A rough unit is sought among this many of the shortest repeated gaps, and judged on gaps of up to so many
# units. A tenth of those may miss a multiple, by more than a tenth: February is 8% short of a mean month.
TRIED_UNITS, SHORT_GAP, ROUGHNESS = 8, 12, 0.1
MAX_BLOCKS = 12
# The first block should hold about this share of the gaps between events, and at least this many.
FIRST_BLOCK_SHARE, FIRST_BLOCK_GAPS = 0.03, 30
# A time within this share of a bin from its edge lies on the edge, whatever its rounding.
ON_EDGE = 1e-4


class Events(NamedTuple):
    """One realisation: its sorted times, each event's mark as a position, sizes or zeros, and the window.

    Events before `start` are history. Those from `end` on are gone, unless the last event set `end`.
    """

    times: np.ndarray
    marks: np.ndarray
    sizes: np.ndarray
    start: float
    end: float

    @property
    def counted(self) -> np.ndarray:
        return self.times >= self.start


def resolution(realisations: list[Events], max_lag: float) -> float | None:
    """The unit to which the times are rounded, such as a day, if it is coarse enough to matter.

    Rounded times need bins of just that width: between them no event can fall, and narrower bins would
    read that as a kernel.
    """
    gaps = _gaps(realisations)
    rounding = 8 * np.finfo(float).eps * max(np.abs(events.times).max(initial=0.0) for events in realisations)
    exact = _common_divisor(gaps, rounding, max_lag / COARSE_BINS)
    # Many ties show that times are rounded, so that a few gaps will do to tell the unit.
    tied = sum(len(events.times) for events in realisations) > 2 * (len(gaps) + len(realisations))
    least = TRIED_UNITS if tied else FIRST_BLOCK_GAPS
    # Summer time, months of unequal length and a few unrounded times hide the unit from an exact search.
    values, counts = np.unique((gaps / max_lag * FINE_BINS).round(), return_counts=True)
    for repeated in (
        values[(counts > 1) & (values > FINE_BINS / COARSE_BINS)][:TRIED_UNITS] * max_lag / FINE_BINS
    ):
        if repeated > 1.5 * (exact or 0.0) and (unit := _rough_divisor(gaps, repeated, least)):
            return unit
    return exact


def _common_divisor(gaps: np.ndarray, rounding: float, least: float) -> float | None:
    """The greatest unit above `least` that divides all `gaps` but for `rounding`, by Euclid's algorithm."""
    unit = gaps.min() if len(gaps) > 1 else 0.0
    while unit > least:
        multiples = (gaps / unit).round()
        remainders = np.abs(gaps - multiples * unit)
        uneven = remainders > np.maximum(rounding * (1 + multiples), 1e-6 * unit)
        if not uneven.any():
            return float(gaps.sum() / multiples.sum())
        unit = remainders[uneven].min()
    return None


def _rough_divisor(gaps: np.ndarray, guess: float, least: int) -> float | None:
    """A unit near `guess` of which nearly all short gaps, at `least` so many, are nearly whole multiples."""
    unit = guess
    short = gaps[gaps < (SHORT_GAP + 0.5) * guess]
    for longest in (3.5, SHORT_GAP + 0.5):
        used = short[short < longest * guess]
        if not (multiples := (used / unit).round().sum()):
            return None
        unit = used.sum() / multiples
    multiples = (short / unit).round()
    whole = (multiples > 0) & (np.abs(short / unit - multiples) < ROUGHNESS)
    if len(short) < least or whole.mean() < 1 - ROUGHNESS:
        return None
    typical = np.median(short[whole] / multiples[whole])
    return float(typical if abs(typical / unit - 1) < ROUGHNESS**2 else unit)


def halving_edges(realisations: list[Events], max_lag: float) -> np.ndarray:
    """The edges 0, …, max_lag / 4, max_lag / 2, max_lag, halved while the first block has some events."""
    gaps = np.sort(_gaps(realisations))
    rank = max(FIRST_BLOCK_GAPS, int(FIRST_BLOCK_SHARE * len(gaps)))
    halvings = int(math.log2(max_lag / gaps[rank])) if rank < len(gaps) else 0
    return np.append(0.0, max_lag / 2.0 ** np.arange(np.clip(halvings, 2, MAX_BLOCKS - 1), -1, -1))


def collapse(
    realisations: list[Events], n_marks: int, width: float, edges: np.ndarray, rounded: bool, merge: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The counts (rows, 1 + blocks, marks) in a bin and its blocks of lags, and how many bins each row is.

    Rows are in time order, and the blocks lie between `edges`, in bins. `rounded` says that the times lie on
    the bins, or nearly. `merge` joins equal rows that lie apart.
    """
    bins, marks, windows = on_one_axis(realisations, width, int(edges[-1]), rounded)
    # An event's own bin is one more block, which holds the lag 0.
    edges = np.append(-1, edges)
    require_memory(3 * len(bins) * len(edges), f"{len(bins):,} events in {len(edges) - 2:,} blocks", CPU)
    changes = np.unique(np.append(bins + 1 + edges[:, None], windows))
    inside = np.flatnonzero(windows.ravel().searchsorted(changes, "right") % 2)
    frequency = np.diff(changes)[inside].astype(float)
    counts = Record(bins, marks, np.ones(len(bins)), windows, edges, width, n_marks).sums(changes[inside])
    if not merge:
        return counts, frequency
    # Equal rows are found by a 64-bit linear hash, which sorts much faster than they do.
    codes = np.random.default_rng(0).integers(2**64, size=counts.shape[1:], dtype=np.uint64)
    keys = np.einsum("nbm,bm->n", counts, codes, dtype=np.uint64, casting="unsafe")
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    order = first.argsort()
    return counts[first[order]], np.bincount(group, frequency)[order]


def _gaps(realisations: list[Events]) -> np.ndarray:
    gaps = np.concatenate([np.diff(events.times) for events in realisations])
    return gaps[gaps > 0]


def on_one_axis(
    realisations: list[Events], width: float, memory: int, rounded: bool
) -> tuple[np.ndarray, ...]:
    """Every event's bin and mark, and the ends (realisations, 2) of the windows, on one axis of bins.

    The realisations lie over `memory` bins apart, so that they do not interact.
    """
    bins = []
    windows = []
    offset = 0
    for events in realisations:
        origin = events.times[0] if len(events.times) else events.start
        if (events.end - min(origin, events.start)) / width > 2**52:
            raise ValueError(
                "max_lag or bin_width is too short beside the span of the times; check its unit."
            )
        own = np.floor((events.times - origin) / width + ON_EDGE).astype(np.int64)
        if rounded:
            own = (np.diff(events.times, prepend=origin) / width).round().cumsum().astype(np.int64)
        low, high = (math.ceil((bound - origin) / width - ON_EDGE) for bound in (events.start, events.end))
        low, high = min(low, own[events.counted].min(initial=low)), max(high, own.max(initial=low) + 1)
        offset -= min(low, 0)
        bins.append(own + offset)
        windows.append([low + offset, high + offset])
        offset += high + memory + 1
    return np.concatenate(bins), np.concatenate([events.marks for events in realisations]), np.array(windows)
