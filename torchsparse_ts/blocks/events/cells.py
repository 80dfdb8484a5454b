"""The spans of time in which a point process's baseline is constant, with its columns in each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import Events

MAX_LEVELS, MAX_NUMBERS = 500, 2**25  # Each level is a dense column.


class Spans(NamedTuple):
    """The `columns` and the observed `time` of each cell; and the cells of times in given realisations."""

    columns: ndarray
    time: ndarray
    cell_at: Callable[[ndarray, ndarray], ndarray]


def shared_cells(windows: list[Events], varying: BaselineTerms) -> Spans:
    """The cells of a baseline that all realisations share."""
    starts, ends = (np.sort([getattr(part, name) for part in windows]) for name in ("start", "end"))
    breaks = np.unique(np.concatenate([varying.breaks(part.start, part.end) for part in windows]))
    middles = (breaks[:-1] + breaks[1:]) / 2
    observed = starts.searchsorted(middles) - ends.searchsorted(middles)
    time = np.diff(breaks) * observed * varying.hours.is_open(middles)
    return Spans(varying.columns(middles), time, lambda times, _: breaks[1:-1].searchsorted(times))


def cells_of_each(windows: list[Events], varying: BaselineTerms) -> Spans:
    """The cells of a baseline with a level for each realisation.

    The columns begin with an indicator of each realisation but the first, centred over the time.
    """
    parts = [shared_cells([window], varying) for window in windows]
    sizes = [len(part.time) for part in parts]
    firsts = np.cumsum([0, *sizes])
    time = np.concatenate([part.time for part in parts])
    indicators = np.eye(len(parts))[:, 1:].repeat(sizes, 0)
    indicators -= time @ indicators / time.sum()

    def cell_at(times: ndarray, window: ndarray) -> ndarray:
        cells = firsts[window]
        for number, part in enumerate(parts):
            cells[window == number] += part.cell_at(times[window == number], window)
        return cells

    return Spans(np.hstack([indicators, np.vstack([part.columns for part in parts])]), time, cell_at)


def has_room_for_levels(windows: list[Events], varying: BaselineTerms) -> bool:
    if len(windows) > MAX_LEVELS:
        return False
    rows = sum(len(varying.breaks(part.start, part.end)) + len(part.times) for part in windows)
    return rows * len(windows) <= MAX_NUMBERS
