"""Events as the rows of a regression: counts in bins, beside the counts in blocks of earlier bins.

The counts change only where an event enters or leaves a block, so all bins with the same counts make one
weighted row. The cost then follows the events, and bins can be narrow enough to leave no bias.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from torchsparse_ts.linalg.checks import require_memory

FINE_BINS = 2**24  # in max_lag, when the times have no resolution that matters
COARSE_BINS = 2**16  # a resolution finer than this many in max_lag does not matter
# A rough unit is sought among this many of the shortest repeated gaps, and judged on gaps of up to so many
# units. A tenth of those may miss a multiple, by more than a tenth: February is 8% short of a mean month.
TRIED_UNITS, SHORT_GAP, ROUGHNESS = 8, 12, 0.1
MAX_BLOCKS = 12
# The first block should hold about this share of the gaps between events, and at least this many.
FIRST_BLOCK_SHARE, FIRST_BLOCK_GAPS = 0.03, 30
NUMBERS_PER_CHANGE = 8  # held at once while the changes are sorted


class Events(NamedTuple):
    """One realisation: sorted times, each mark's position, sizes or zeros, and the window.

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


@dataclass(frozen=True, eq=False)
class Bins:
    """`counts` (1 + blocks, marks, rows): the bin's own, then each block's. `frequency` counts bins."""

    counts: np.ndarray
    frequency: np.ndarray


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
    """0, …, max_lag / 4, max_lag / 2, max_lag: as many halvings as leave the first block some events."""
    gaps = np.sort(_gaps(realisations))
    rank = max(FIRST_BLOCK_GAPS, int(FIRST_BLOCK_SHARE * len(gaps)))
    halvings = int(math.log2(max_lag / gaps[rank])) if rank < len(gaps) else 0
    return np.append(0.0, max_lag / 2.0 ** np.arange(np.clip(halvings, 2, MAX_BLOCKS - 1), -1, -1))


def collapse(
    realisations: list[Events], n_marks: int, width: float, edges: np.ndarray, rounded: bool, merge: bool
) -> Bins:
    """Rows in time order, for blocks between `edges` (in bins).

    `rounded` says that the times lie on the bins, or nearly. `merge` joins equal rows that lie apart.
    """
    bins, marks, windows = on_one_axis(realisations, width, int(edges[-1]), rounded)
    # An event is in its own bin at lag 0, and in block k at the lags above edge k, up to edge k + 1.
    entries = np.append(0, edges + 1)
    n_changes = len(bins) * len(entries)
    what = f"{len(bins):,} events in {len(edges) - 1:,} blocks"
    require_memory(NUMBERS_PER_CHANGE * n_changes, what, torch.device("cpu"))
    starts, keys = _runs(bins, marks, n_marks, entries, windows)
    inside = np.flatnonzero(windows.searchsorted(starts, "right") % 2)
    frequency = (starts[inside + 1] - starts[inside]).astype(float)
    starts = starts[inside]
    keys = keys[inside]
    if merge:
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        order = first.argsort()
        starts = starts[first[order]]
        frequency = np.bincount(group, frequency)[order]

    most = int((np.arange(len(bins)) + 1 - bins.searchsorted(bins - entries[-1])).max())
    kind = np.int16 if most <= np.iinfo(np.int16).max else np.int32
    require_memory(len(edges) * n_marks * len(starts) * kind().itemsize / 8, what, torch.device("cpu"))
    counts = np.empty((len(edges), n_marks, len(starts)), kind)
    for mark in range(n_marks):
        own = bins[marks == mark]
        entered = (own.searchsorted(starts - entry, "right") for entry in entries)
        for block, (this, following) in enumerate(pairwise(entered)):
            counts[block, mark] = this - following
    return Bins(counts, frequency)


def _gaps(realisations: list[Events]) -> np.ndarray:
    gaps = np.concatenate([np.diff(events.times) for events in realisations])
    return gaps[gaps > 0]


def on_one_axis(
    realisations: list[Events], width: float, memory: int, rounded: bool
) -> tuple[np.ndarray, ...]:
    """Every event's bin and mark, and the windows' ends, with the realisations too far apart to interact."""
    bins = []
    windows = []
    offset = 0
    for events in realisations:
        origin = events.times[0] if len(events.times) else events.start
        if (events.end - min(origin, events.start)) / width > 2**52:
            raise ValueError(
                "max_lag or bin_width is too short beside the span of the times; check its unit."
            )
        # The nudge keeps a time that lies on a bin's edge in the same bin whatever its rounding.
        own = np.floor((events.times - origin) / width + 1e-4).astype(np.int64)
        if rounded:
            own = (np.diff(events.times, prepend=origin) / width).round().cumsum().astype(np.int64)
        low, high = (math.ceil((bound - origin) / width - 1e-4) for bound in (events.start, events.end))
        low, high = min(low, own[events.counted].min(initial=low)), max(high, own.max(initial=low) + 1)
        offset -= min(low, 0)
        bins.append(own + offset)
        windows += [low + offset, high + offset]
        offset += high + memory + 1
    return np.concatenate(bins), np.concatenate([events.marks for events in realisations]), np.array(windows)


def _runs(
    bins: np.ndarray, marks: np.ndarray, n_marks: int, entries: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bins at which any count changes, and a 64-bit linear hash of the counts from each on."""
    codes = np.random.default_rng(0).integers(2**64, size=(len(entries) - 1, n_marks), dtype=np.uint64)
    zero = np.zeros((1, n_marks), np.uint64)
    changes = np.append(
        np.diff(codes, axis=0, prepend=zero, append=zero)[:, marks], 0 * windows.view(np.uint64)
    )
    places = np.append(bins + entries[:, None], windows)
    order = places.argsort(kind="stable")
    places = places[order]
    keys = changes[order].cumsum()
    last = np.append(places[1:] != places[:-1], True)
    return places[last], keys[last]
