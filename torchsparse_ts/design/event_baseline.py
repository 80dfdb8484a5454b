"""What a point process's baseline varies with. Its columns are constant in short cells of time."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.design.background.parts import Background, Season
from torchsparse_ts.design.background.probe import Probe
from torchsparse_ts.design.background.search import settled
from torchsparse_ts.design.background.setting import Setting
from torchsparse_ts.design.deterministic import harmonics_of
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.opening_hours import OpeningHours
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.sandwich import variances
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.rows import Rows

# The search counts events in about this many cells of all marks together, or in more to resolve the hours.
SEARCHED_CELLS, MOST_CELLS, LEAST_CELLS, CELLS_PER_EVENT = 2**16, 2**21, 128, 2
CELLS_PER_WAVE = 8
HOURS = 24
LEAST_OPEN = 0.1  # of a cell that the search counts


@dataclass(frozen=True, eq=False)
class Varying:
    """Cells of one `width` start at `origin`. The background counts `step`s from there, on the wall clock.

    Covariates hold each row of `exog` from its time in `exog_times` on. `given` holds "trend", and pairs of a
    period in units of time and its harmonics.
    """

    origin: float
    step: float
    width: float
    hours: OpeningHours
    given: list
    exog_names: list[str]
    exog_levels: dict
    exog_times: ndarray
    exog: ndarray
    background: Background
    # Below this share of the mean rate a varying baseline bends, so as never to reach zero.
    knee: float = 0.05
    # The least baseline, in events over the whole window. At zero, one unprovoked event would score −∞.
    least_events: float = 0.5

    @classmethod
    def of(cls, events: list[Events], n_marks: int, unit: float, daily: bool, **fields: object) -> "Varying":
        """With no background yet. Times that are rounded to a `unit` lie in the middle of a cell."""
        time, count = sum(part.end - part.start for part in events), sum(len(part.times) for part in events)
        wanted = max(SEARCHED_CELLS / n_marks, min(daily * HOURS * time, MOST_CELLS / n_marks))
        step = time / max(LEAST_CELLS, min(wanted, CELLS_PER_EVENT * count))
        step = unit * max(1, round(step / unit)) if unit else step
        origin = min(part.start for part in events)
        return cls(origin, step, step, background=Background({}), **fields).refined(unit)  # type: ignore[arg-type]

    def refined(self, unit: float) -> "Varying":
        """With cells short enough for every harmonic."""
        waves = [
            part.period * self.step / part.harmonics
            for part in self.background.parts
            if isinstance(part, Season)
        ]
        waves += [item[0] / item[1] for item in self.given if item != "trend"]
        width = self.step / math.ceil(
            CELLS_PER_WAVE * self.step / min(waves, default=CELLS_PER_WAVE * self.step)
        )
        whole_units = unit * max(1, math.floor(width / unit + 1e-9)) if unit else width
        return replace(self, width=self.step if width == self.step else whole_units)

    @property
    def terms(self) -> Terms:
        given = Terms.of(list(self._given(np.zeros(1))), Group.DETERMINISTIC)
        return Terms.of(self.exog_names, Group.EXOG) + given + self.background.terms()

    def breaks(self, low: float, high: float) -> ndarray:
        """The ends of the cells from `low` to `high`."""
        first, last = (math.floor((end - self.origin) / self.width) for end in (low, high))
        count = (last - first) * bool(self.given or self.background.parts)
        require_memory(4 * count * len(self.terms), f"A baseline in {count:,} cells", CPU)
        inner = np.append(self.origin + self.width * (first + 1 + np.arange(count)), self.exog_times)
        return np.unique(np.append(inner.clip(low, high), self.hours.changes(low, high)))

    def columns(self, times: ndarray) -> ndarray:
        """(times, terms + 1), which end with ones."""
        middles = self.origin + self.width * (np.floor((times - self.origin) / self.width) + 0.5)
        exog = self.exog[(self.exog_times.searchsorted(times, "right") - 1).clip(0)].T
        found = self.background.columns(self.positions(middles))
        return np.column_stack(
            [*exog, *self._given(self.hours.wall(middles)).values(), *found, np.ones(len(times))]
        )

    def positions(self, times: ndarray) -> ndarray:
        return (self.hours.wall(times) - self.origin) / self.step - 0.5

    def searched(
        self, events: list[Events], n_marks: int, max_lag: float, calendar: list[float], unit: float
    ) -> "Varying":
        """With the background that the counts in cells show beside recent sums, their own and of all marks.

        Recent events follow a slow rate almost as well as a trend or a shift does, so those may also win in
        their place.
        """
        longest = min(max_lag, max(part.end - part.start for part in events))
        reach = 2 ** np.arange(1 + max(0, math.ceil(math.log2(longest / self.step))))
        rows = [self._counted(part, n_marks, np.append(0, reach)) for part in events]
        if self.background.run_levels:
            rows = [_without_level(*part) for part in rows if len(part[0])]
        middles, share, counts, recent = (np.concatenate(part, -1) for part in zip(*rows, strict=True))
        if len(middles) < LEAST_CELLS / 2:
            return self
        total = np.broadcast_to(recent.sum(0), recent.shape)[:, : len(reach) * (n_marks > 1)]
        fixed = self.columns(middles).T
        past = np.concatenate([np.broadcast_to(fixed, (n_marks, *fixed.shape)), recent, total], 1)
        position = self.positions(middles)
        data = torch.from_numpy(past), torch.from_numpy(counts / share), torch.from_numpy(share)
        regression = partial(_regressed, *data, position, len(fixed))
        setting = Setting(
            position,
            {period / self.step: "" for period in calendar if period >= 2 * self.step},
            replacing=True,
        )
        found, _ = settled(
            regression(Background({})),
            regression,
            setting,
            lambda fit, links: Probe.regressing(fit[0], fit[1] & (fit[2] | links)),
            _statistics,
        )
        return replace(self, background=replace(found, run_levels=self.background.run_levels)).refined(unit)

    def _given(self, times: ndarray) -> dict[str, ndarray]:
        columns = {"trend": times} if "trend" in self.given else {}
        for period, harmonics in (item for item in self.given if item != "trend"):
            columns |= harmonics_of(period, harmonics, times, sampled=False)
        return columns

    def _counted(self, events: Events, n_marks: int, edges: ndarray) -> tuple[ndarray, ...]:
        """Cells' middles, open shares, counts (marks, cells), and earlier sums (marks, blocks, cells)."""
        first = math.ceil((events.start - self.origin) / self.step - 1e-9)
        size = max(0, math.floor((events.end - self.origin) / self.step + 1e-9) - first)
        cell = np.floor((events.times - self.origin) / self.step).astype(int) - first + edges[-1]
        seen = (cell >= 0) & (cell < size + edges[-1])
        counts = np.bincount(
            cell[seen] * n_marks + events.marks[seen], minlength=(size + edges[-1]) * n_marks
        )
        counts = counts.reshape(-1, n_marks).T.astype(float)
        before = (counts.cumsum(1) - counts)[:, np.arange(size) + edges[-1] - edges[:, None]]
        ends = self.origin + self.step * (first + np.arange(size + 1))
        share = np.diff(self.hours.clock(ends[0], ends[-1])(ends)) / self.step
        parts = ends[:-1] + self.step / 2, share, counts[:, edges[-1] :], -np.diff(before, axis=1)
        return tuple(part.compress(share > LEAST_OPEN, -1) for part in parts)


def _without_level(middles: ndarray, share: ndarray, counts: ndarray, recent: ndarray) -> tuple[ndarray, ...]:
    rate = counts.sum(-1, keepdims=True) / share.sum()
    return middles, share, counts - rate * share, recent - recent.mean(-1, keepdims=True)


def _regressed(
    past: Tensor, rates: Tensor, share: Tensor, position: ndarray, n_fixed: int, found: Background
) -> tuple[Linearised, Tensor, Tensor, Terms]:
    """The regression, each target's mask of its terms, a mask of those that are no lags, and the terms."""
    terms = Terms.of([""] * past.shape[1], Group.DETERMINISTIC) + found.terms()
    columns = torch.from_numpy(np.reshape(found.columns(position), (-1, len(position))))
    slopes = torch.cat([past, columns.expand(len(past), -1, -1)], 1).mT
    place, model = torch.arange(len(terms)), Linearised(Rows((slopes,)), rates, torch.ones_like(share), share)
    return model, terms.kept.expand(len(past), -1), (place < n_fixed) | (place >= past.shape[1]), terms


def _statistics(fitted: tuple[Linearised, Tensor, Tensor, Terms]) -> tuple[Terms, Tensor]:
    """Without the lags, whose place the background may have taken."""
    model, used, unlagged, terms = fitted
    fit = model.regress(used & unlagged)
    return terms, fit.spread(fit.coef / variances(fit, "hc3").sqrt())
