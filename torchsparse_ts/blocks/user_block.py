"""Terms that the user wrote, as a block or as a basis. They are checked, and their sources are found."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.linalg.following import Following

PROBED_ROWS = 16  # in which each series is changed, to see which terms depend on it


@dataclass(frozen=True, eq=False)
class UserBlock(Block):
    """The block that the user has `written`, with its columns as one matrix on the device of the past."""

    written: Any
    opaque = True  # The user's tensors stay where they are.
    group = Group.BLOCK

    @property
    def name(self) -> str:
        return type(self.written).__name__

    def output(self, past: Past) -> Any:
        """What the user's code returns."""
        return Following(lambda _: self.written.columns(past))(past.windows)

    def columns(self, past: Past) -> Tensor:
        """What the user's code returns, checked, as a matrix (n, terms)."""
        made = self.output(past)
        n = len(past.windows)
        if isinstance(made, Mapping) and made:
            if wrong := [name for name, column in made.items() if np.shape(column) != (n,)]:
                raise ValueError(
                    f"The term {wrong[0]!r} of {self.name} must be a tensor with one value a row."
                )
            return torch.stack([torch.as_tensor(column).to(past.windows) for column in made.values()], -1)
        if not isinstance(made, Tensor) or made.shape[:-1] != (n,) or made.dtype != torch.float64:
            raise ValueError(
                f"{self.name} must give a float64 tensor (n, terms), or a dict of named columns."
            )
        return made

    def terms(self, past: Past) -> Terms:
        """The terms, which must be finite in every row. Each has as sources the series that move it."""
        sample = _sample(past)
        before = self.columns(sample)
        if not torch.allclose(before[-1:], self.columns(sample[-1:]), rtol=1e-9, atol=0.0, equal_nan=True):
            raise ValueError(f"{self.name} mixes rows: a row's terms must depend on that row alone.")
        names = self.names(sample) or [f"{self.name}[{number}]" for number in range(before.shape[1])]
        undefined = past.rows(self.columns).total(lambda _, chunk: (~chunk.isfinite()).sum(-2))
        if undefined.any():
            raise ValueError(
                f"{self.name} gives NaN or infinity for the term {names[int(undefined.argmax())]}."
            )

        least, greatest = sample.windows[-2:]
        mirrored = least + greatest - sample.windows
        source = torch.arange(len(least)) % len(past.series)
        is_moved = [
            _differ(
                before, self.columns(replace(sample, windows=mirrored.where(source == one, sample.windows)))
            )
            for one in range(len(past.series))
        ]
        return Terms.of(names, self.group, map(np.flatnonzero, torch.stack(is_moved, 1).numpy()))

    def names(self, past: Past) -> list[str] | None:
        made = self.output(past)
        return [str(name) for name in made] if isinstance(made, Mapping) else None

    def reads_time(self, past: Past) -> bool:
        """Whether any column depends on `past.time`."""
        sample = _sample(past)
        earlier = replace(sample, position=sample.position.roll(1, 0))
        return bool(_differ(self.columns(sample), self.columns(earlier)).any())


def user_blocks(blocks: Any) -> tuple[UserBlock, ...]:
    """The setting `blocks`, checked."""
    if blocks is not None and not (
        isinstance(blocks, list | tuple) and all(isinstance(b, Block) for b in blocks)
    ):
        raise TypeError(
            f"blocks must be a list of instances of ts.Block, such as [MyBlock()]; got {blocks!r}."
        )
    return tuple(UserBlock(block) for block in blocks or ())


def _sample(past: Past) -> Past:
    """Rows from all over the record, then rows of each lag's least and greatest value."""
    rows = torch.linspace(0, len(past.windows) - 1, PROBED_ROWS).long()
    sample = past[rows]
    sample.windows[-2:] = torch.stack(past.windows.aminmax(dim=0))
    return sample


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """Which columns differ in any row."""
    return ~first.isclose(second, 1e-12, 0.0, equal_nan=True).all(0)
