"""The background of a fit, and its terms."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.design.background.cycle import Cycle
from torchsparse_ts.design.deterministic import harmonics_of
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.terms import Group, Terms


@dataclass(frozen=True)
class Season:
    kind: ClassVar[str] = "season"
    period: float
    harmonics: int

    def columns(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return harmonics_of(self.period, self.harmonics, position)


@dataclass(frozen=True)
class Trend:
    """It is zero at the `last` fitted position. Beyond the record it flattens out.

    In all it goes on for the share `reach` of the record's length.
    """

    kind: ClassVar[str] = "trend"
    first: float
    last: float
    reach: float = 0.2

    def columns(self, position: np.ndarray) -> dict[str, np.ndarray]:
        inside = position.clip(self.first, self.last)
        reach = self.reach * (self.last - self.first)
        beyond = position - inside
        return {"trend": inside - self.last - np.sign(beyond) * reach * np.expm1(-np.abs(beyond) / reach)}


@dataclass(frozen=True)
class Shift:
    """It is −1 before `position`, so that the intercept is the last level. A `jump` dwarfs the noise."""

    kind: ClassVar[str] = "shift"
    position: float
    jump: bool = field(default=False, compare=False)

    def columns(self, position: np.ndarray) -> dict[str, np.ndarray]:
        return {f"shift at step {self.position:.12g}": -1.0 * (position < self.position)}


Part = Season | Cycle | Trend | Shift
PARTS: dict[str, type[Part]] = {part.kind: part for part in (Season, Cycle, Trend, Shift)}


@dataclass(frozen=True, eq=False)
class Background:
    """Functions of time, each with a mask of the targets that keep it; factors; and a level for each run.

    A factor is the series times a column of `loadings` (series, factors).
    """

    parts: dict[Part, np.ndarray]
    loadings: Tensor | None = None
    run_levels: bool = False

    def __bool__(self) -> bool:
        return self.needs_time or self.loadings is not None

    @property
    def needs_time(self) -> bool:
        return bool(self.parts) or self.run_levels

    @property
    def n_factors(self) -> int:
        return 0 if self.loadings is None else self.loadings.shape[1]

    def with_factor(self, weights: Tensor) -> "Background":
        earlier = () if self.loadings is None else self.loadings.T
        return replace(self, loadings=torch.stack([*earlier, weights], 1))

    def with_part(self, part: Part, targets: np.ndarray) -> "Background":
        """A season takes over any other all of whose harmonics it has, and grows to match its twin."""
        parts = dict(self.parts)
        for other in self.parts:
            if isinstance(part, Season) and isinstance(other, Season) and other.period == part.period:
                part = replace(part, harmonics=max(part.harmonics, other.harmonics))
            if other == part or _holds(part, other):
                targets = targets | parts.pop(other)
        return replace(self, parts=parts | {part: targets})

    def columns(self, position: np.ndarray) -> list[np.ndarray]:
        return [column for part in self.parts for column in part.columns(position).values()]

    def terms(self) -> Terms:
        named = [
            (name, targets) for part, targets in self.parts.items() for name in part.columns(np.zeros(1))
        ]
        terms = Terms.of([name for name, _ in named], Group.BACKGROUND)
        if not named:
            return terms
        masks = torch.from_numpy(np.stack([targets for _, targets in named], 1))
        return replace(terms, kept=masks[0] if (masks == masks[0]).all() else masks)

    def added_to(self, run: Run) -> Run:
        """With the functions of time as its last covariates."""
        if not self.parts:
            return run
        columns = torch.from_numpy(
            np.column_stack([run.covariates.numpy(), *self.columns(run.position.numpy())])
        )
        jumps = tuple(
            (part.position, torch.from_numpy(targets))
            for part, targets in self.parts.items()
            if isinstance(part, Shift) and part.jump
        )
        return replace(
            run, covariates=columns, covariate_terms=run.covariate_terms + self.terms(), jumps=jumps
        )

    def spans(self, terms: Terms) -> dict[Part, slice]:
        """Where each part's terms are."""
        sizes = [len(part.columns(np.zeros(1))) for part in self.parts]
        ends = int((terms.group < Group.BACKGROUND).sum()) + np.cumsum(sizes, dtype=int)
        return {part: slice(end - size, end) for part, size, end in zip(self.parts, sizes, ends, strict=True)}


def _holds(part: Part, other: Part) -> bool:
    if not (isinstance(part, Season) and isinstance(other, Season)):
        return False
    ratio = part.period / other.period
    return abs(ratio - round(ratio)) < 1e-9 and round(ratio) * other.harmonics <= part.harmonics
