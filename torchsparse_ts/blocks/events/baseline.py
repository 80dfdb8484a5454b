"""What a point process's baseline varies with. Its columns are constant in short cells of time."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.deterministic import Named
from torchsparse_ts.blocks.events.opening_hours import OpeningHours
from torchsparse_ts.blocks.season import harmonics_of
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU

CELLS_PER_WAVE = 8


@dataclass(frozen=True, eq=False)
class BaselineTerms:
    """The covariates, named terms, background and opening hours of a baseline.

    Its cells of one `width` start at `origin`. The background counts `step`s from there, on the wall clock.
    Covariates hold each row of `exog` from its time in `exog_times` on. `given` holds "trend", and pairs of a
    period in units of time and its harmonics.
    """

    origin: float
    step: float
    width: float
    hours: OpeningHours
    given: list[Named]
    exog_names: list[str]
    exog_levels: dict[str, Any]
    exog_times: ndarray
    exog: ndarray
    background: Background
    # Below this share of the mean rate a varying baseline bends, so as never to reach zero.
    knee: float = 0.05
    # The least baseline, in events over the whole window. At zero, one unprovoked event would score −∞.
    least_events: float = 0.5

    def refined(self, unit: float) -> "BaselineTerms":
        """The same terms, with cells that are short enough for every harmonic."""
        waves = [part.shortest_wave * self.step for part in self.background.parts]
        waves += [item[0] / item[1] for item in self.given if item != "trend"]
        cells_per_step = math.ceil(CELLS_PER_WAVE * self.step / min(waves, default=math.inf))
        if cells_per_step <= 1:
            return replace(self, width=self.step)
        width = self.step / cells_per_step
        return replace(self, width=unit * max(1, math.floor(width / unit + 1e-9)) if unit else width)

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
        """The value (times, terms + 1) of each term at the `times`, and then a column of ones."""
        middles = self.origin + self.width * (np.floor((times - self.origin) / self.width) + 0.5)
        exog = self.exog[(self.exog_times.searchsorted(times, "right") - 1).clip(0)].T
        found = self.background.columns(self.positions(middles))
        return np.column_stack(
            [*exog, *self._given(self.hours.wall(middles)).values(), *found, np.ones(len(times))]
        )

    def positions(self, times: ndarray) -> ndarray:
        return (self.hours.wall(times) - self.origin) / self.step - 0.5

    def _given(self, times: ndarray) -> dict[str, ndarray]:
        columns = {"trend": times} if "trend" in self.given else {}
        for period, harmonics in (item for item in self.given if item != "trend"):
            columns |= harmonics_of(period, harmonics, times, sampled=False)
        return columns
