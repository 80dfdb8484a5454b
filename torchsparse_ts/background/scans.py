"""The gain of every step and of every sinusoid at once, by running sums and by Fourier transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.linalg.kernels import rfft
from torchsparse_ts.linalg.rows import working_numbers

MAX_CELLS_PER_ROW = 8
# A level must last this many rows, and this share of the record. Anything shorter is a burst.
LEAST_ROWS, LEAST_SHARE = 10, 0.02
LEAST_CYCLES = 4  # fewer may be a slow wander
OVERSAMPLING, LEAST_SHOWN = 2, 0.8  # A peak between two frequencies then shows this share of its height.
# The scans only propose, so single precision will do, down to this share of a column.
RESOLVED = 1e-5


@dataclass(frozen=True, eq=False)
class Grid:
    """Rows fall in `size` cells of one `width`, from position `first` on. Runs may share cells."""

    first: float
    width: float
    size: int
    cell: Tensor | None

    @classmethod
    def of(cls, position: np.ndarray) -> "Grid":
        width = max(1.0, np.ptp(position) / (MAX_CELLS_PER_ROW * len(position)))
        cell = ((position - position.min()) / width).round().astype(int)
        in_order = np.array_equal(cell, np.arange(len(cell)))
        return cls(position.min(), width, cell.max() + 1, None if in_order else torch.from_numpy(cell))

    @property
    def span(self) -> float:
        return self.size * self.width

    @property
    def n_fourier(self) -> int:
        return 2 * next_fast_len(OVERSAMPLING * self.size // 2, real=True)

    def summed(self, values: Tensor) -> Tensor:
        if self.cell is None:
            return values
        return values.new_zeros(*values.shape[:-1], self.size).index_add_(
            -1, self.cell.to(values.device), values
        )


def step_gains(probe: Probe, grid: Grid) -> Tensor:
    """The fall in the sum of squares (d, cells) from a new level after each cell."""

    def running(values: Tensor) -> Tensor:
        return grid.summed(values).cumsum(-1)

    def spanned(duals: Tensor) -> Tensor:
        return running(duals).square_().sum(1)

    weight = running(probe.weight)
    rows = running((probe.root > 0).double())
    left = weight - _over_all_terms(probe, "steps", spanned)
    lasts = rows.minimum(rows[:, -1:] - rows) >= (LEAST_SHARE * rows[:, -1:]).clamp_min(LEAST_ROWS)
    gains = running(probe.weighted_residual).square_() / left
    return gains.where(lasts & (left > RESOLVED * weight), 0.0).float()


def wave_gains(probe: Probe, grid: Grid) -> Tensor:
    """The same (d, frequencies) from a sinusoid of j / `n_fourier` cycles a cell, with any phase.

    With z = e^(−iωt), its cosine and sine have the information (h ± Re p, ∓ Im p) / 2, where h and p are the
    sums of |z|² and z² that the fit's terms leave.
    """
    size = grid.n_fourier

    def transform(values: Tensor) -> Tensor:
        return rfft(grid.summed(values).float(), size)

    def spanned(duals: Tensor) -> Tensor:
        waves = transform(duals)
        sizes = torch.view_as_real(waves).square().sum(1).sum(-1)
        return torch.stack([sizes, waves.square_().sum(1)], 1)

    half = torch.fft.fft(grid.summed(probe.weight).float(), size // 2)
    in_fit = _over_all_terms(probe, "waves", spanned)
    h = 1 - in_fit[:, 0].real
    p = torch.cat([half, half[:, :1]], 1) - in_fit[:, 1]
    score = transform(probe.weighted_residual)
    determinant = h.square() - (p * p.conj()).real
    gains = 2 * (h * (score * score.conj()).real - (p.conj() * score.square()).real) / determinant
    gains = gains.where(determinant > RESOLVED * h, 0.0)
    gains[:, -1] = score[:, -1].real.square() / h[:, -1]  # An alternation has no sine.
    gains[:, : LEAST_CYCLES * size // grid.size] = 0.0
    return gains.where(h > RESOLVED, 0.0)


def _over_all_terms(probe: Probe, name: str, scan: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of a `scan` of duals, a few at a time, since a record may be long."""
    at_once = max(1, working_numbers(probe.device) // probe.root.shape[1])

    def in_parts(duals: Tensor) -> Tensor:
        return reduce(torch.add, map(scan, duals.split(at_once, 1)))

    return reduce(torch.add, (span.scanned(name, in_parts) for span in probe.spans))
