"""A smooth season: the first harmonics of one period."""

from dataclasses import dataclass, replace
from itertools import accumulate, repeat
from typing import ClassVar

import numpy as np

from torchsparse_ts.blocks.findings import Finding, TimeScale
from torchsparse_ts.blocks.time_block import TimeBlock


@dataclass(frozen=True)
class Periodic(TimeBlock):
    """A block that repeats with a `period`. All blocks of one period are shown to the user as one season."""

    is_periodic: ClassVar[bool] = True
    period: float

    @property
    def subject(self) -> float:
        return self.period

    def size(self, columns: np.ndarray, coef: np.ndarray) -> float:
        return float(np.ptp(columns @ coef))

    def described(self, size: float, scale: TimeScale) -> Finding:
        period = scale.length(self.period)
        name = f" (a {scale.calendar[period]})" if period in scale.calendar else ""
        length = scale.one_unit if period == 1 else f"{period:.5g} {scale.unit}{name}"
        line = f"every {length}, {size:.3g} from trough to peak"
        return Finding("season", size, line, period=period)


@dataclass(frozen=True)
class Season(Periodic):
    """A smooth season: the cosines and sines of the first `harmonics` of the `period`."""

    kind: ClassVar[str] = "season"
    harmonics: int

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return harmonics_of(self.period, self.harmonics, position)

    def described(self, size: float, scale: TimeScale) -> Finding:
        return replace(super().described(size, scale), harmonics=self.harmonics)

    @property
    def shortest_wave(self) -> float:
        return self.period / self.harmonics

    def absorbing(self, other: TimeBlock) -> "Season | None":
        """One season for this and the `other`, if they share a period or this has all of its harmonics."""
        if not isinstance(other, Season):
            return None
        if other.period == self.period:
            return replace(self, harmonics=max(self.harmonics, other.harmonics))
        ratio = self.period / other.period
        is_multiple = abs(ratio - round(ratio)) < 1e-9
        return self if is_multiple and round(ratio) * other.harmonics <= self.harmonics else None


def harmonics_of(
    period: float, harmonics: int, positions: np.ndarray, sampled: bool = True
) -> dict[str, np.ndarray]:
    """The cosine and sine of each harmonic, by name. If `sampled` once a step, a wave of two has no sine."""
    fundamental = np.exp(2j * np.pi * (positions % period) / period)
    columns = {}
    for harmonic, wave in enumerate(accumulate(repeat(fundamental, harmonics), np.multiply), 1):
        columns[f"cos({harmonic}/{period:g})"] = wave.real
        if 2 * harmonic < period or not sampled:
            columns[f"sin({harmonic}/{period:g})"] = wave.imag
    return columns
