"""The background of a point process, from its counts in cells of time."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.background.search import settled
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.linalg.rows import Rows

# Events are counted in about this many cells of all marks together, or in more to resolve the hours.
SEARCHED_CELLS = 2**16
LEAST_CELLS, MOST_CELLS = 128, 2**21
CELLS_PER_EVENT = 2
HOURS = 24
CELLS_IN_DAY = [count for count in range(1, 1441) if 1440 % count == 0]
LEAST_OPEN = 0.1  # of a cell that is counted


class Counted(NamedTuple):
    """Cells' middles, open shares, counts (marks, cells), and earlier sums (marks, blocks, cells)."""

    middles: ndarray
    share: ndarray
    counts: ndarray
    recent: ndarray

    def without_level(self) -> "Counted":
        rate = self.counts.sum(-1, keepdims=True) / self.share.sum()
        recent = self.recent - self.recent.mean(-1, keepdims=True)
        return self._replace(counts=self.counts - rate * self.share, recent=recent)


@dataclass(frozen=True, eq=False)
class CellRegression:
    """The rates in cells on `terms`. Each mark has those that it keeps. `is_lag` marks the recent sums."""

    model: Linearised
    terms: Terms
    is_lag: Tensor

    def probe(self, with_lags: bool) -> Probe:
        return Probe.regressing(
            self.model, self.terms.kept.expand(len(self.model.response), -1) & (~self.is_lag | with_lags)
        )


def cell_length(events: list[Events], n_marks: int, unit: float, in_days: bool) -> float:
    """The length of the cells in which events are counted. Times rounded to a `unit` lie mid-cell."""
    time = sum(part.end - part.start for part in events)
    n_events = sum(len(part.times) for part in events)
    wanted = max(SEARCHED_CELLS / n_marks, min(in_days * HOURS * time, MOST_CELLS / n_marks))
    length = time / max(LEAST_CELLS, min(wanted, CELLS_PER_EVENT * n_events))
    if in_days and 1 / max(CELLS_IN_DAY) < length < 1:
        # Unless cells divide the day, its fine harmonics show at other periods.
        length = 1 / min(CELLS_IN_DAY, key=lambda count: abs(math.log(count * length)))
    return unit * max(1, round(length / unit)) if unit else length


def event_background(
    baseline: BaselineTerms, events: list[Events], n_marks: int, max_lag: float, calendar: dict[float, str]
) -> Background:
    """The background that the counts in cells show beside recent sums, their own and of all marks.

    Recent events follow a slow rate almost as well as a trend or a shift does, so those may also win in
    their place.
    """
    longest = min(max_lag, max(part.end - part.start for part in events))
    reach = 2 ** np.arange(1 + max(0, math.ceil(math.log2(longest / baseline.step))))
    parts = [_counted(baseline, part, n_marks, np.append(0, reach)) for part in events]
    if baseline.background.run_levels:
        parts = [part.without_level() for part in parts if len(part.middles)]
    middles, share, counts, recent = (np.concatenate(part, -1) for part in zip(*parts, strict=True))
    if len(middles) < LEAST_CELLS / 2:
        return baseline.background
    total = np.broadcast_to(recent.sum(0), recent.shape)[:, : len(reach) * (n_marks > 1)]
    fixed = baseline.columns(middles).T
    past = torch.from_numpy(
        np.concatenate([np.broadcast_to(fixed, (n_marks, *fixed.shape)), recent, total], 1)
    )
    position = baseline.positions(middles)
    rates = torch.from_numpy(counts / share)
    weights = torch.from_numpy(share)

    def regression(found: Background) -> CellRegression:
        """The regression of the rates in cells on the recent sums and the background `found`."""
        terms = Terms.of([""] * past.shape[1], Group.DETERMINISTIC) + found.terms()
        columns = torch.from_numpy(np.reshape(found.columns(position), (-1, len(position))))
        slopes = torch.cat([past, columns.expand(n_marks, -1, -1)], 1).mT
        place = torch.arange(len(terms))
        is_lag = (place >= len(fixed)) & (place < past.shape[1])
        return CellRegression(
            Linearised(Rows((slopes,)), rates, torch.ones_like(weights), weights), terms, is_lag
        )

    periods = {
        period / baseline.step: name for period, name in calendar.items() if period >= 2 * baseline.step
    }
    setting = Setting(position, periods, replacing=True)
    found, _ = settled(
        regression(Background()), lambda more, _: regression(more), setting, CellRegression.probe
    )
    return replace(baseline.background, parts=baseline.background.parts | found.parts)


def _counted(baseline: BaselineTerms, events: Events, n_marks: int, edges: ndarray) -> Counted:
    """One realisation's counts in its open cells, and their sums over earlier cells between the `edges`."""
    step = baseline.step
    memory = edges[-1]
    first = math.ceil((events.start - baseline.origin) / step - 1e-9)
    size = max(0, math.floor((events.end - baseline.origin) / step + 1e-9) - first)
    cell = np.floor((events.times - baseline.origin) / step).astype(int) - first + memory
    seen = (cell >= 0) & (cell < size + memory)
    counts = np.bincount(cell[seen] * n_marks + events.marks[seen], minlength=(size + memory) * n_marks)
    counts = counts.reshape(-1, n_marks).T.astype(float)
    before = (counts.cumsum(1) - counts)[:, np.arange(size) + memory - edges[:, None]]
    ends = baseline.origin + step * (first + np.arange(size + 1))
    share = np.diff(baseline.hours.clock(ends[0], ends[-1])(ends)) / step
    parts = ends[:-1] + step / 2, share, counts[:, memory:], -np.diff(before, axis=1)
    return Counted(*(part.compress(share > LEAST_OPEN, -1) for part in parts))
