"""What a search for a background looks in, and the form of a group of terms that it is offered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.factors import factors_of
from torchsparse_ts.background.scans import Grid
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.cycle import Dates
from torchsparse_ts.blocks.time_block import TimeBlock
from torchsparse_ts.core.run import Run
from torchsparse_ts.linalg.devices import CPU

OWN_LAGS = 12


@dataclass(frozen=True, eq=False)
class Offer:
    """`columns` (m, n) or (d, m, n), the −log p that they cost, and how to add them for a mask of targets.

    The `allowance` comes off each target's gain. Targets share the group by their `scope`: "some" that show
    it; "each" that passes alone, with columns of its own; "all" or none.
    """

    columns: Tensor
    threshold: float
    added: Callable[[Background, np.ndarray], Background]
    allowance: float = 0.0
    scope: str = "some"
    rival: Tensor | None = None  # a column that this one must beat, with a positive coefficient
    replaces_links: bool = False
    period: float | None = None  # of a season or a cycle
    has_slots: bool = False
    excused: Tensor | None = None  # columns that are fitted first, and whose gain is no evidence
    block: TimeBlock | None = None  # whose columns these are, in every round


@dataclass(frozen=True, eq=False)
class Setting:
    """The `position` of each fitted row, and what to look for. Levels and factors need the rows' `run`."""

    position: np.ndarray
    calendar: dict[float, str]
    run: Run | None = None
    memory: int = 0
    in_time: bool = True
    run_levels: bool = False
    factors: bool = False
    dates: Dates | None = None
    by_series: bool = False  # whether each series of the run is a target
    replacing: bool = False  # whether functions of time may also win in place of the lags
    device: torch.device = CPU

    @cached_property
    def grid(self) -> Grid:
        return Grid.of(self.position)

    @cached_property
    def values(self) -> Tensor:
        assert self.run is not None
        return self.run.filled().values.to(self.device)

    @cached_property
    def _factors(self) -> tuple[list[Tensor], Iterator[Tensor]]:
        return [], factors_of(self.values)

    def factor(self, number: int) -> Tensor | None:
        """Each is extracted only once those before it have passed."""
        known, more = self._factors
        known += islice(more, number + 1 - len(known))
        return known[number] if number < len(known) else None

    @cached_property
    def own_lags(self) -> Tensor | None:
        """(series, lags, n): the first few, selected or not."""
        if not self.by_series:
            return None
        centred = self.values - self.values.mean(0)
        lags = range(1, 1 + min(self.memory, OWN_LAGS))
        return torch.stack([centred[self.memory - lag : -lag].T for lag in lags], 1)

    def offer(self, part: TimeBlock, cost: float, allowance: float = 0.0) -> Offer:
        """The offer of a block of time to any of the targets. See `Offer` for its `cost` and `allowance`."""
        columns = torch.from_numpy(np.stack(list(part.at(self.position).values())))
        return Offer(
            columns,
            cost,
            lambda found, targets: found.with_part(part, targets),
            allowance,
            replaces_links=self.replacing and not part.is_periodic,
            period=part.subject if part.is_periodic else None,
            block=part,
        )
