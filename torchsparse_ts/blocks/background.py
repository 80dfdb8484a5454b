"""The blocks that a fit found beside its links."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.cycle import Cycle
from torchsparse_ts.blocks.outage import Outage
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.blocks.shift import Shift
from torchsparse_ts.blocks.time_block import TimeBlock
from torchsparse_ts.blocks.trend import Trend
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group, Terms

KINDS: dict[str, type[TimeBlock]] = {block.kind: block for block in (Season, Cycle, Trend, Shift, Outage)}
AnyBlock = TypeVar("AnyBlock", bound=TimeBlock)


@dataclass(frozen=True, eq=False)
class Background:
    """Functions of time, each with a mask of the targets that keep it; factors; and a level for each run.

    A factor is the series times a column of `loadings` (series, factors).
    """

    parts: dict[TimeBlock, np.ndarray] = field(default_factory=dict)
    loadings: Tensor | None = None
    run_levels: bool = False

    @classmethod
    def joined(cls, each: list["Background"]) -> "Background":
        """The backgrounds of targets that were searched apart as one, in which no part absorbs another."""
        parts: dict[TimeBlock, np.ndarray] = {}
        for target, own in enumerate(each):
            for part in own.parts:
                parts.setdefault(part, np.zeros(len(each), dtype=bool))[target] = True
        return replace(each[0], parts=parts)

    def of_target(self, target: int) -> "Background":
        own = {part: targets[target, None] for part, targets in self.parts.items() if targets[target]}
        return replace(self, parts=own)

    def __bool__(self) -> bool:
        return self.needs_time or self.loadings is not None

    @property
    def needs_time(self) -> bool:
        return bool(self.parts) or self.run_levels

    @property
    def n_factors(self) -> int:
        return 0 if self.loadings is None else self.loadings.shape[1]

    def of_kind(self, kind: type[AnyBlock]) -> list[AnyBlock]:
        return [part for part in self.parts if isinstance(part, kind)]

    def with_factor(self, weights: Tensor) -> "Background":
        earlier = () if self.loadings is None else self.loadings.T
        return replace(self, loadings=torch.stack([*earlier, weights], 1))

    def with_part(self, part: TimeBlock, targets: np.ndarray) -> "Background":
        """This background with one more `part`, which also takes the targets of any part that it absorbs."""
        parts = dict(self.parts)
        for other in self.parts:
            if (both := part.absorbing(other)) is not None:
                part = both
                targets = targets | parts.pop(other)
        return replace(self, parts=parts | {part: targets})

    def columns(self, position: np.ndarray) -> list[np.ndarray]:
        return columns_at(self.parts, position)

    def terms(self) -> Terms:
        """The terms of the functions of time, each kept for the targets that have it."""
        names = [name for part in self.parts for name in _names(part)]
        terms = Terms.of(names, Group.BACKGROUND)
        if not names:
            return terms
        masks = [targets for part, targets in self.parts.items() for _ in _names(part)]
        kept = torch.from_numpy(np.stack(masks, 1))
        return replace(terms, kept=kept[0] if (kept == kept[0]).all() else kept)

    def spans(self, terms: Terms) -> dict[TimeBlock, slice]:
        """Where each part's columns lie among a fit's `terms`."""
        sizes = [len(_names(part)) for part in self.parts]
        ends = int((terms.group < Group.BACKGROUND).sum()) + np.cumsum(sizes, dtype=int)
        return {part: slice(end - size, end) for part, size, end in zip(self.parts, sizes, ends, strict=True)}

    def added_to(self, run: Run) -> Run:
        """The `run` with the functions of time as its last covariates."""
        if not self.parts:
            return run
        covariates = np.column_stack([run.covariates.numpy(), *self.columns(run.position.numpy())])
        jumps = tuple(
            (part.leap, torch.from_numpy(targets))
            for part, targets in self.parts.items()
            if part.leap is not None
        )
        terms = run.covariate_terms + self.terms()
        return replace(run, covariates=torch.from_numpy(covariates), covariate_terms=terms, jumps=jumps)

    def stored(self) -> dict[str, Any]:
        parts = [[part.kind, part.stored(), targets] for part, targets in self.parts.items()]
        return {"parts": parts, "factor weights": self.loadings, "run levels": self.run_levels}

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Background":
        parts = {KINDS[kind](**fields): targets for kind, fields, targets in stored["parts"]}
        return cls(parts, stored["factor weights"], stored["run levels"])


def columns_at(parts: Iterable[TimeBlock], position: np.ndarray) -> list[np.ndarray]:
    return [column for part in parts for column in part.at(position).values()]


def _names(part: TimeBlock) -> list[str]:
    return list(part.at(np.zeros(1)))
