"""Blocks that depend on time alone, which the search for a background offers to a fit."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.findings import Finding, TimeScale


@dataclass(frozen=True)
class TimeBlock(Block):
    """A function of time. A subclass is a frozen dataclass that writes `at` and `described`.

    Its `kind` and its fields are its stored form. No path changes its columns, so a `Background` works them
    out once, and adds them to the covariates.
    """

    kind: ClassVar[str]
    is_periodic: ClassVar[bool] = False

    def at(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """The named columns at each `position` in time. Those beyond the fitted ones give the forecast."""
        raise NotImplementedError

    def columns(self, past: Any) -> dict[str, np.ndarray]:
        return self.at(past if isinstance(past, np.ndarray) else past.time.cpu().numpy())

    def described(self, size: float, scale: TimeScale) -> Finding:
        """The block's row of `background_` and its line in the summary."""
        raise NotImplementedError

    def size(self, columns: np.ndarray, coef: np.ndarray) -> float:
        """The size of the block's effect, given its fitted `columns` (n, m) and their coefficients."""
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

    def absorbing(self, other: "TimeBlock") -> "TimeBlock | None":
        """The one block that stands for this and the `other`, or None if both are needed."""
        return self if other == self else None

    def stored(self) -> dict[str, Any]:
        return asdict(self)
