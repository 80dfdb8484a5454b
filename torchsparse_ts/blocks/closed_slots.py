"""Times of a cycle at which a series always has one value, as the sales of a shop that closes on Sundays do.

They are known in advance and say nothing of the dynamics. So they are no rows of the fit, and as lags they
carry the last open value.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchsparse_ts.blocks.findings import Finding, TimeScale, time_in_words
from torchsparse_ts.core.run import Run, held


@dataclass(frozen=True)
class ClosedSlots:
    """The times at which a `series` has one `value`: those whose position modulo `period` is in `slots`."""

    series: int
    period: int
    slots: tuple[int, ...]
    value: float

    def covers(self, position: np.ndarray) -> np.ndarray:
        return np.isin(position.round().astype(int) % self.period, self.slots)

    def described(self, position: np.ndarray, scale: TimeScale) -> Finding:
        """The closure's line in the summary, for data with a row at each `position`."""
        first = scale.label(position[self.covers(position).argmax()])
        return described_closure(self.period, len(self.slots), first, scale)


def described_closure(period: float, length: float, first: Any, scale: TimeScale) -> Finding:
    line = f"for {scale.length_in_words(length)} in every {scale.period_in_words(period)}"
    return Finding("closure", length, f"{line}, first at {time_in_words(first)}", period=period, time=first)


def with_closures(run: Run, closures: list[ClosedSlots]) -> Run:
    """The `run` with its closed cells marked. As lags, they hold the last open value."""
    if not closures:
        return run
    closed = torch.full_like(run.values, torch.nan)
    for each in closures:
        closed[each.covers(run.position.numpy()), each.series] = each.value
    is_closed = ~closed.isnan()
    carried = held(run.values.masked_fill(is_closed, torch.nan))
    return replace(run, values=carried.where(is_closed, run.values), closed=closed)
