"""The gain of every step and of every sinusoid at once, by running sums and by Fourier transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.estimation.probe import Directions, Probe
from torchsparse_ts.linalg.kernels import rfft
from torchsparse_ts.linalg.rows import working_numbers

MAX_CELLS_PER_ROW = 8
# A level must last this many rows, and this share of the record. Anything shorter is a burst.
LEAST_ROWS, LEAST_SHARE = 10, 0.02
LEAST_CYCLES = 4  # fewer may be a slow wander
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
        """Twice the cells, so that a peak between two frequencies shows four fifths of its height."""
        return 2 * next_fast_len(self.size, real=True)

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
    left = weight - sum(_over_terms(span, "steps", spanned) for span in probe.spans)
    lasts = rows.minimum(rows[:, -1:] - rows) >= (LEAST_SHARE * rows[:, -1:]).clamp_min(LEAST_ROWS)
    gains = running(probe.weighted_residual).square_() / left
    return gains.where(lasts & (left > RESOLVED * weight), 0.0).float()


def wave_gains(probe: Probe, grid: Grid) -> Tensor:
    """The same (d, frequencies) from a sinusoid of j / `n_fourier` cycles a cell, with any phase.

    With z = e^(−iωt), its cosine and sine have the information (h ± Re p, ∓ Im p) / 2, where h and p are the
    sums of |z|² and z² that the fit's terms leave. Terms that the search added are not counted in those: they
    matter only at their own frequencies, where they have left no residual.
    """
    size = grid.n_fourier
    terms = probe.spans[0]

    def transform(values: Tensor) -> Tensor:
        return rfft(grid.summed(values).float(), size)

    def spanned(duals: Tensor) -> Tensor:
        waves = transform(duals)
        return torch.stack([(waves * waves.conj()).sum(1), waves.square_().sum(1)], 1)

    def inverse_information() -> Tensor:
        """The weights (3, d, frequencies) of the score's squared parts and their product in the gain."""
        half = torch.fft.fft(grid.summed(probe.weight).float(), size // 2)
        in_fit = _over_terms(terms, "waves", spanned)
        h = 1 - in_fit[:, 0].real
        p = torch.cat([half, half[:, :1]], 1) - in_fit[:, 1]
        determinant = h.square() - (p * p.conj()).real
        weights = 2 * torch.stack([h - p.real, h + p.real, -2 * p.imag]) / determinant
        weights = weights.where(determinant > RESOLVED * h, 0.0)
        weights[0, :, -1] = 1 / h[:, -1]  # An alternation has no sine.
        weights[..., : LEAST_CYCLES * size // grid.size] = 0.0
        return weights.where(h > RESOLVED, 0.0)

    of_cosine, of_sine, of_both = terms.remembered("information", inverse_information)
    score = transform(probe.weighted_residual)
    return score.real * (of_cosine * score.real + of_both * score.imag) + of_sine * score.imag.square()


def _over_terms(span: Directions, name: str, scan: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of a `scan` of the duals of a `span`, a few at a time, since a record may be long."""
    at_once = max(1, working_numbers(span.duals.device) // span.duals.shape[2])
    return span.scanned(name, lambda duals: reduce(torch.add, map(scan, duals.split(at_once, 1))))
