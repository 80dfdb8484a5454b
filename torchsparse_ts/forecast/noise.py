"""The noise of a step. Whole rows of the past are drawn, which keeps the correlation across series."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.core.family import Family
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.rows import take

RANKED_ROWS = 1000  # at least; they measure a correlation to 0.03


@dataclass(frozen=True, eq=False)
class Noise:
    """The `rows` (time, series) that noise is drawn from: standardised residuals, which keep their tails.

    If the family's law is trusted, they are `ranks` instead, and a draw is that law's quantile.
    """

    family: Family
    rows: Tensor
    ranks: bool

    @classmethod
    def of(cls, family: Family, response: Tensor, mean: Tensor, variance: Tensor, has_law: bool) -> "Noise":
        """The noise of fitted rows (..., n), whose `mean` is NaN in those that were left out."""
        if not has_law:
            shocks = _complete(torch.atleast_2d((response - mean) / variance.sqrt()).T)
            return cls(family, shocks - shocks.mean(0), False)
        if response.ndim == 1:
            return cls(family, response.new_zeros(1, 1), True)
        rows = slice(None, None, max(1, response.shape[-1] // RANKED_ROWS))
        response, mean, variance = (
            part.expand_as(response)[..., rows] for part in (response, mean, variance)
        )
        jitter = torch.rand(response.shape, dtype=mean.dtype, generator=torch.Generator().manual_seed(0))
        uniform = family.uniform(response, mean, variance, jitter.to(mean.device)).masked_fill(
            mean.isnan(), torch.nan
        )
        return cls(family, _complete(uniform.T).argsort(dim=0, stable=True).argsort(0).double(), True)

    @cached_property
    def _by_series(self) -> Tensor:
        return self.rows.T.contiguous()

    def added(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        """A draw for each of `mean` (..., paths), whose paths come run by run."""
        if self.rows.numel() == 1:
            return self.family.sample(mean.cpu(), variance.cpu(), generator).to(mean.device)
        times = torch.randint(len(self.rows), mean.shape[-1:], generator=generator)
        drawn = take(self._by_series, times.to(mean.device))
        drawn = drawn.view_as(mean)
        if not self.ranks:
            return self.family.nearest(drawn.mul_(variance.sqrt()).add_(mean))
        jitter = torch.empty_like(mean, device=CPU).uniform_(generator=generator)
        uniform = (drawn + jitter.to(mean.device)) / len(self.rows)
        return self.family.quantile(uniform, mean, variance.expand_as(mean))


def _complete(rows: Tensor) -> Tensor:
    """The `rows` with no gap: a series that lacks a row repeats one of its own."""
    rows = rows[~rows.isnan().all(1)]
    own = rows.isnan().char().argsort(dim=0, stable=True)
    turn = torch.arange(len(rows), device=rows.device).unsqueeze(1) % (~rows.isnan()).sum(0).clamp_min(1)
    return rows.where(~rows.isnan(), rows.gather(0, own.gather(0, turn)))
