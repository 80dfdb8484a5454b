"""A span in which one mark of an event log was not recorded."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from torchsparse_ts.blocks.findings import Finding, TimeScale, time_in_words
from torchsparse_ts.blocks.time_block import TimeBlock


@dataclass(frozen=True)
class Outage(TimeBlock):
    """A column of −1 from position `first` to `last`, whose coefficient takes the baseline away."""

    kind: ClassVar[str] = "outage"
    first: float
    last: float

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return {
            f"outage from step {self.first:.12g}": -1.0 * ((position > self.first) & (position < self.last))
        }

    def described(self, size: float, scale: TimeScale) -> Finding:
        length = (self.last - self.first) * scale.step
        return described_silence(self.kind, length, scale.label(self.first), scale)

    @property
    def subject(self) -> float:
        return self.first


def described_silence(kind: str, length: float, start: Any, scale: TimeScale) -> Finding:
    """The summary's line for a time with no events, whose `length` counts only open hours."""
    line = f"for {scale.length_in_words(length)}, from {time_in_words(start)} on"
    return Finding(kind, length, line, time=start)
