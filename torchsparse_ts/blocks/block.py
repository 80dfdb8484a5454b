"""What a kind of term in the background must know of itself."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

MOST_DAYS_IN_HOURS = 4


@dataclass(frozen=True)
class TimeScale:
    """How positions read to the user: each has a `label`, and they lie `step` of the `unit` apart.

    `calendar` names periods, in that unit.
    """

    label: Callable[[float], Any]
    calendar: dict[float, str]
    unit: str = "steps"
    step: float = 1.0

    @property
    def one_unit(self) -> str:
        return self.unit.replace("s ", " ").removesuffix("s")

    def length(self, positions: float) -> float:
        return positions if self.step == 1 else float(f"{positions * self.step:.12g}")

    def period_in_words(self, period: float) -> str:
        return self.calendar.get(period, f"{period:.6g}")

    def length_in_words(self, length: float) -> str:
        if self.unit == "days" and length < MOST_DAYS_IN_HOURS:
            return f"{24 * length:.3g} hours"
        return f"1 {self.one_unit}" if length == 1 else f"{length:.3g} {self.unit}"


def time_in_words(time: Any) -> str:
    if isinstance(time, float):
        return f"{time:.6g}"
    return re.sub(r" 00:00:00$|(?<=:\d\d)\.\d+", "", str(time))


@dataclass(frozen=True)
class Finding:
    """A row of `background_`, and its `line` in the summary. The `size` is `measured_in` one series."""

    kind: str
    size: float
    line: str
    period: float | None = None
    harmonics: int | None = None
    time: Any = None
    measured_in: Any = None


@dataclass(frozen=True)
class Block:
    """A function of time. A subclass is a frozen dataclass that writes `columns` and `described`.

    Its `kind` and its fields are its stored form.
    """

    kind: ClassVar[str]
    is_periodic: ClassVar[bool] = False

    def columns(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """By name. Positions beyond the fitted ones give the block's forecast."""
        raise NotImplementedError

    def described(self, size: float, scale: TimeScale) -> Finding:
        raise NotImplementedError

    def size(self, columns: np.ndarray, coef: np.ndarray) -> float:
        """How much it matters, given its fitted `columns` (n, m) and their coefficients."""
        return float(coef[0])

    @property
    def subject(self) -> float:
        """Blocks of one kind with the same subject are one line in the summary. Lines are sorted by it."""
        return 0.0

    @property
    def leap(self) -> float | None:
        """The position, if any, at which the series jumps by far more than its noise."""
        return None

    @property
    def shortest_wave(self) -> float:
        return np.inf

    def absorbing(self, other: "Block") -> "Block | None":
        """The one block that stands for both, if this can take the `other` over."""
        return self if other == self else None

    def stored(self) -> dict[str, Any]:
        return asdict(self)
