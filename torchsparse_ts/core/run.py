"""A series or a panel as tensors, and what every design does with its runs, gaps and covariates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.terms import Terms

RowIndex = slice | Tensor
MIN_ROWS = 5
ROWS_AFTER_JUMP = 3  # whose lags are at the old level, which would swamp all that other rows say of the lags


@dataclass(frozen=True, eq=False)
class Run:
    """A series or a panel with NaN in its gaps: `values` (T, series), `covariates` (T, q), `steps` (T − 1,).

    Several runs lie end to end, and `age` (T,) counts the rows since each began. `position` (T,) counts steps
    on the fitted clock, and `run_index` (T,) is the number of the fitted run that a row belongs to.
    """

    values: Tensor
    covariates: Tensor
    steps: Tensor
    age: Tensor
    position: Tensor
    run_index: Tensor
    series: list[str]
    covariate_terms: Terms
    exposure: Tensor | None = None
    jumps: tuple[tuple[float, Tensor], ...] = ()  # a position where the level leaps, and a mask of series
    closed: Tensor | None = None  # (T, series): the value of a cell that is known in advance, else NaN
    is_log: bool = False  # whether the values are logarithms, whose zero is no bound
    # What fills the gaps of the values and of the covariates, row by row, if that is settled.
    fillers: tuple[Tensor, Tensor] | None = None

    @classmethod
    def joined(cls, runs: list["Run"]) -> "Run":
        """The `runs` end to end. The steps between them, which no row uses, are of the usual length."""
        if len(runs) == 1:
            return runs[0]
        usual = torch.cat([run.steps for run in runs]).median()[None]
        steps = torch.cat([part for run in runs for part in (run.steps, usual)])[:-1]
        names = "values", "covariates", "age", "position", "run_index"
        by_row: dict[str, Any] = {name: torch.cat([getattr(run, name) for run in runs]) for name in names}
        return replace(runs[0], steps=steps, **by_row)

    @property
    def has_gaps(self) -> bool:
        return bool(self.values.isnan().any() or self.covariates.isnan().any())

    @property
    def observed(self) -> Tensor:
        """The `values`, with NaN also in the cells that are closed."""
        return self.values if self.closed is None else self.values.where(self.closed.isnan(), torch.nan)

    @property
    def usual_steps(self) -> list[float]:
        """The median step of each run; for one with few steps, that of all."""
        pooled = np.median(self.steps.numpy())
        starts = (self.age == 0).nonzero()[1:, 0]
        own = [steps[:-1].numpy() for steps in pad(self.steps, (0, 1)).tensor_split(starts)]
        return [float(np.median(steps) if len(steps) >= MIN_ROWS else pooled) for steps in own]

    def between(self, start: int, stop: int | None) -> "Run":
        """The rows from `start` to `stop`, as in a slice. Ages still count from the start of each run."""
        start, stop, _ = slice(start, stop).indices(len(self.values))
        if stop - start == len(self.values):
            return self
        names = "values", "covariates", "age", "position", "run_index", "exposure", "closed"
        by_row = {name: rows[start:stop] for name in names if (rows := getattr(self, name)) is not None}
        return replace(self, steps=self.steps[start : stop - 1], fillers=None, **by_row)

    def guesses(self) -> tuple[Tensor, Tensor]:
        """The `fillers` that the run's own past suggests."""
        return _filled(self.values)[self.values.isnan()], _filled(self.covariates)[self.covariates.isnan()]

    def filled(self) -> "Run":
        """This run with its gaps filled, by the `fillers` or else from its own past."""
        if not self.has_gaps:
            return self
        in_values, in_covariates = self.fillers or self.guesses()
        values = self.values.masked_scatter(self.values.isnan(), in_values)
        covariates = self.covariates.masked_scatter(self.covariates.isnan(), in_covariates)
        return replace(self, values=values, covariates=covariates)

    def usable(self, memory: int) -> Tensor:
        """A mask (series, rows after the first `memory`) of the known values that have that history."""
        inside = self.age[memory:] >= memory
        if (count := int(inside.sum())) < MIN_ROWS:
            raise ValueError(
                f"Too few rows: {count} of {len(self.values)} have {memory} before them in their run, and "
                f"{MIN_ROWS} are needed."
            )
        usable = inside & ~self.values[memory:].isnan().T
        if self.closed is not None:
            usable &= self.closed[memory:].isnan().T
        for position, leaping in self.jumps:
            since = self.position[memory:] - position
            usable &= ~(leaping.unsqueeze(1) & (since >= 0) & (since < min(memory, ROWS_AFTER_JUMP)))
        fewest, series = usable.sum(1).min(0)
        if fewest < MIN_ROWS:
            raise ValueError(
                f"Gaps leave too few rows: {int(fewest)} of {self.series[series]!r}. Fill or drop it."
            )
        return usable


def frequency_of(usable: Tensor) -> Tensor:
    """The rows' weights, held once if all targets share them."""
    return (usable[0] if (usable == usable[0]).all() else usable).double()


def held(values: Tensor) -> Tensor:
    """The `values` with each gap holding the value before it, so that counts still look like counts."""
    known = ~values.isnan()
    if known.all():
        return values
    latest = (torch.arange(len(values), device=values.device).unsqueeze(1) * known).cummax(0).values
    return values.gather(0, latest.maximum(known.char().argmax(0))).nan_to_num(0.0)


def autocorrelation(values: Tensor) -> Tensor:
    """The lag-1 autocorrelation of each column of `values` (T, q), ignoring gaps. NaN for a constant one."""
    centred = values - values.nanmean(0)
    return 1 - centred.diff(dim=0).square().nanmean(0) / (2 * centred.square().nanmean(0))


def _filled(values: Tensor) -> Tensor:
    """The `values` with each gap decaying from the last known value to the mean, at their autocorrelation.

    Interpolation would read the next value, which is the very response that this lag is to predict.
    """
    known = ~values.isnan()
    if known.all():
        return values
    mean = values.nanmean(0).nan_to_num(0.0)
    centred = values - mean
    rows = torch.arange(len(values), device=values.device).unsqueeze(1)
    decay = autocorrelation(values)
    latest = (rows * known).cummax(0).values
    guess = centred.gather(0, latest).nan_to_num(0.0) * decay.nan_to_num(0.0).clamp(0, 1) ** (rows - latest)
    return values.where(known, mean + guess)
