"""The events that a Hawkes process was fitted to, with their clock and labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.blocks.events.kernels import LagBlocks
from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.events import read_events


@dataclass(frozen=True, eq=False)
class EventLog:
    """The realisations, their clock and the marks' labels; the blocks, and the longest lag as given."""

    events: list[Events]
    clock: Clock
    marks: pd.Index
    blocks: LagBlocks
    max_lag: float
    sized: bool

    @cached_property
    def windows(self) -> list[Events]:
        return self.blocks.windows(self.events)

    @property
    def sizes(self) -> np.ndarray:
        return np.concatenate([part.sizes for part in self.events])

    @property
    def n_events(self) -> int:
        return sum(int(part.counted.sum()) for part in self.events)

    def like(
        self, times: Any, marks: Any, sizes: Any, start: Any = None, end: Any = None, windowed: bool = True
    ) -> list[Events]:
        """Other events with these marks, on this clock."""
        if (sizes is None) == self.sized:
            raise ValueError("The fit used sizes, so pass sizes." if self.sized else "The fit used no sizes.")
        realisations, _, _ = read_events(times, marks, sizes, start, end, (self.clock, self.marks), windowed)
        return [Events(*part) for part in realisations]
