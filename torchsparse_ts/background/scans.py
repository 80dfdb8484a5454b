"""The gain of every step and of every sinusoid at once, by running sums and by Fourier transforms."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS, working_numbers

MAX_CELLS_PER_ROW = 8
# A level must last this many rows, and this share of the record. Anything shorter is a burst.
LEAST_ROWS, LEAST_SHARE = 10, 0.02
LEAST_CYCLES = 4  # fewer may be a slow wander
OVERSAMPLING = 2  # a peak between two frequencies then shows four fifths of its height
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

    def work(probe: Probe) -> Tensor:
        weight, rows, score = (
            grid.summed(part).cumsum(-1)
            for part in (probe.weight, (probe.root > 0).double(), probe.weighted_residual)
        )
        left = weight - sum(part.cumsum(-1).square_().sum(1) for part in _duals(probe, grid))
        lasts = rows.minimum(rows[:, -1:] - rows) >= (LEAST_SHARE * rows[:, -1:]).clamp_min(LEAST_ROWS)
        return torch.where(lasts & (left > RESOLVED * weight), score.square() / left, 0.0).float()

    return probe.by_targets(work)


def wave_gains(probe: Probe, grid: Grid) -> Tensor:
    """The same (d, frequencies) from a sinusoid of j / `n_fourier` cycles a cell, with any phase.

    With z = e^(−iωt), its cosine and sine have the information (h ± Re p, ∓ Im p) / 2, where h and p are the
    sums of |z|² and z² that the basis leaves.
    """
    size = grid.n_fourier

    def transform(values: Tensor, length: int = size) -> Tensor:
        return torch.fft.rfft(values.float(), length)

    def work(probe: Probe) -> Tensor:
        weight = grid.summed(probe.weight)
        unit = weight.sum(1, keepdim=True).rsqrt()
        half = torch.fft.fft((weight * unit.square()).float(), size // 2)
        h = torch.ones(1, device=probe.device)
        p = torch.cat([half, half[:, :1]], 1)
        for part in _duals(probe, grid):
            waves = transform(part * unit.unsqueeze(1))
            h = h - (waves * waves.conj()).sum(1).real
            p = p - waves.square_().sum(1)
        score = transform(grid.summed(probe.weighted_residual) * unit)
        determinant = h.square() - (p * p.conj()).real
        gains = 2 * (h * (score * score.conj()).real - (p.conj() * score.square()).real) / determinant
        gains = gains.where(determinant > RESOLVED * h, 0.0)
        gains[:, -1] = score[:, -1].real.square() / h[:, -1]  # An alternation has no sine.
        gains[:, : LEAST_CYCLES * size // grid.size] = 0.0
        return gains.where(h > RESOLVED, 0.0)

    return probe.by_targets(work)


def _duals(probe: Probe, grid: Grid) -> Iterator[Tensor]:
    """A few vectors at a time, since a record may be long."""
    numbers = max(CHUNK_ELEMENTS, working_numbers(probe.device))
    for part in probe.duals.split(max(1, numbers // probe.root.numel()), 1):
        yield grid.summed(part)
