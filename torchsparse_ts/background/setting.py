"""What a search for a background looks in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.factors import factors_of
from torchsparse_ts.background.scans import Grid
from torchsparse_ts.blocks.cycle import Dates
from torchsparse_ts.core.run import Run
from torchsparse_ts.estimation.probe import Dependence, Probe
from torchsparse_ts.linalg.devices import CPU

OWN_LAGS = 12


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
    apart: bool = False  # whether each target gets the background that it would get alone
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

    def only(self, series: np.ndarray) -> "Setting":
        """The setting of these `series` alone."""
        run = self.run and self.run.filled()
        return replace(self, run=run and replace(run, values=run.values[:, series]))

    def dependence(self, probe: Probe) -> Dependence | None:
        """That of the targets' residuals, or None if each target is judged alone."""
        return None if self.apart or len(probe.residual) == 1 else probe.dependence

    def averaged(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted mean (1,) of the targets' `values`, or each target's own if they are apart."""
        return values if self.apart else np.average(values, weights=weights, keepdims=True)
