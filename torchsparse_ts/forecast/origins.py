"""Where a batch of forecasts starts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.run import Run


@dataclass(frozen=True, eq=False)
class Origins:
    """A batch of forecasts. Each run holds a history up to its row `last`, and then `steps` rows of NaN.

    A history that came without its covariates `guesses_covariates`, and its residuals then mean nothing.
    `given` (runs, steps, series) holds any future cells that are known or assumed, and NaN in the others.
    """

    run: Run
    steps: int
    last: Tensor
    guesses_covariates: bool
    given: Tensor | None

    @classmethod
    def of(cls, run: Run, steps: int, guesses_covariates: bool, given: Tensor | None) -> "Origins":
        """The origins of a `run` whose runs each end in `steps` rows to forecast."""
        is_end = run.age.roll(-1) == 0
        origins = cls(run, steps, is_end.nonzero()[:, 0] - steps, guesses_covariates, given)
        if given is None or run.closed is None:
            return origins
        # A closed cell is no news.
        closed = run.closed[origins.future]
        if ((given - closed).abs() > 0).any():
            raise ValueError(
                "given has another value than the usual one at a time when that series is always closed."
            )
        return replace(origins, given=given.where(closed.isnan(), torch.nan))

    @property
    def future(self) -> Tensor:
        """The rows (runs, steps) to forecast."""
        return self.last.unsqueeze(1) + torch.arange(1, self.steps + 1)

    def rows_to_draw(self, memory: int) -> Tensor:
        """The rows (runs, n) from each history's latest `memory` complete ones to the end of its future.

        Shorter stretches begin with copies of their first row, so that all futures line up.
        """
        rows = torch.arange(len(self.run.values))
        has_gap = self.run.values.isnan().any(1)
        since_gap = rows - rows.where(has_gap, -1).cummax(0).values
        ends_window = since_gap.minimum(self.run.age + 1) >= memory
        first = (rows * ends_window).cummax(0).values[self.last] - memory + 1
        offsets = torch.arange(int((first - self.last).min()), self.steps + 1)
        return (self.last.unsqueeze(1) + offsets).maximum(first.unsqueeze(1))

    def with_closures(self, forecasts: Tensor) -> Tensor:
        """`forecasts` (..., runs, steps, series), with the cells that are known in advance."""
        if self.run.closed is None:
            return forecasts
        closed = self.run.closed[self.future]
        return forecasts.where(closed.isnan(), closed)

    def latest(self, values: Tensor, count: int) -> Tensor:
        """The last `count` `values` up to each origin, (runs, count, ...), with NaN before its history."""
        back = torch.arange(count - 1, -1, -1)
        found = values[(self.last.unsqueeze(1) - back).clamp_min(0)]
        found[back > self.run.age[self.last].unsqueeze(1)] = torch.nan
        return found
