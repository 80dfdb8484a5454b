"""How the summary describes what was found beside the links."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchsparse_ts.core.calendar import HOURS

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
            return f"{HOURS * length:.3g} hours"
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
