"""A lasting change of level."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from torchsparse_ts.blocks.findings import Finding, TimeScale, time_in_words
from torchsparse_ts.blocks.time_block import TimeBlock


@dataclass(frozen=True)
class Shift(TimeBlock):
    """A step at `position`. Its column is −1 before then, so that the intercept is the last level.

    It is a `jump` if it dwarfs the noise.
    """

    kind: ClassVar[str] = "shift"
    position: float
    jump: bool = False

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return {f"shift at step {self.position:.12g}": -1.0 * (position < self.position)}

    def described(self, size: float, scale: TimeScale) -> Finding:
        time = scale.label(self.position)
        return Finding(self.kind, size, f"{size:+.3g} from {time_in_words(time)} on", time=time)

    @property
    def subject(self) -> float:
        return self.position

    @property
    def leap(self) -> float | None:
        return self.position if self.jump else None

    def absorbing(self, other: TimeBlock) -> "Shift | None":
        return self if isinstance(other, Shift) and other.position == self.position else None
