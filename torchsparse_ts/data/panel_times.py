"""The times of a panel's rows, for a model that needs their order and a trend but no even grid."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.times import as_times, given_times, is_dated, once_each


@dataclass(frozen=True, eq=False)
class PanelTimes:
    """The time of each fitted row on `clock`, and whether it came from a label or from its position."""

    clock: Clock
    elapsed: np.ndarray
    labelled: bool

    @classmethod
    def of(cls, index: pd.Index, has_trend: bool) -> "PanelTimes":
        """The times of an `index`. Numbers count as times if a trend needs them, or if named and unique."""
        numbered = index.dtype.kind in "iuf" and not (
            has_trend or (index.name is not None and index.is_unique)
        )
        times = None if numbered else as_times(index, "X")
        positions = pd.RangeIndex(len(index))
        times = positions if times is None else once_each(times, "X")
        clock = Clock(times[0])
        return cls(clock, clock.elapsed(times, "X"), not times.equals(positions))

    @property
    def centred(self) -> np.ndarray:
        return self.elapsed - self.elapsed.mean()

    def centred_at(self, X: Any, time: Any) -> np.ndarray:
        """The time of each row of `X` since the fitted rows' mean: from `time`, its label or its position."""
        times = as_times(X.index, "X") if isinstance(X, pd.DataFrame) else None
        times = times if time is None else given_times(time, "time")
        if times is None and len(X) == len(self.elapsed):
            return self.centred
        if times is None and not self.labelled:
            times = pd.RangeIndex(len(X))
        dated = is_dated(pd.Index([self.clock.origin]))
        if times is None or len(times) != len(X) or is_dated(times) != dated:
            kind = "date" if dated else "time (a number, counted as in fit)"
            raise ValueError(f"detrend=True needs each row's {kind}: index X by it, or pass time=.")
        return self.clock.elapsed(times, "The times") - self.elapsed.mean()
