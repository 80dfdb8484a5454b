"""A straight trend, which flattens out beyond the record."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from torchsparse_ts.blocks.findings import Finding, TimeScale
from torchsparse_ts.blocks.time_block import TimeBlock


@dataclass(frozen=True)
class Trend(TimeBlock):
    """A line that is zero at the `last` fitted position. It goes on for the share `reach` of their span."""

    kind: ClassVar[str] = "trend"
    first: float
    last: float
    reach: float = 0.2

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        inside = position.clip(self.first, self.last)
        beyond = position - inside
        reach = self.reach * (self.last - self.first)
        damped = -np.sign(beyond) * reach * np.expm1(-np.abs(beyond) / reach)
        return {"trend": inside - self.last + damped}

    def described(self, size: float, scale: TimeScale) -> Finding:
        slope = size / scale.step
        return Finding(self.kind, slope, f"{slope:+.3g} a {scale.one_unit}, damped in forecasts")
