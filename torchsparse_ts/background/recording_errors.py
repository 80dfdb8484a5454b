"""Cells that were recorded wrongly, as against shocks that really happened.

After an error at time t, a series' own autoregression leaves residuals in the pattern (1, −φ₁, −φ₂, …). A
real shock is carried forward, and leaves (1, 0, 0, …). Real series break such patterns too, so a cell
is deleted only if it also dwarfs every move around it and at the same time of the neighbouring seasons.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.background.codes import coded_cells
from torchsparse_ts.core.run import held
from torchsparse_ts.linalg.devices import quantile

SUSPECT = 4.5  # standard deviations from the running median; a series without such a cell is not examined
# An error has this t, and this many times the t of any spike that stays. More than a few spikes recur.
LARGE, ISOLATED, MOST_ERRORS = 6.0, 1.8, 3
DECISIVE = 6.0  # twice the log-likelihood ratio that tells an error from a shock
GROSS = 3.5  # times the next spike, where they cannot be told apart
EXPLAINING = 3.5  # standard deviations of a covariate in the same row
MAX_ORDER, LEAST_ROWS, FITTED_ROWS = 4, 30, 20_000
COUNT_SPREAD = 0.5  # that of the root of a Poisson count
# An error lies this many times further from its neighbours than any move within so many rows.
DWARFS, NEARBY_ROWS = 3.0, 60


class WrongCells(NamedTuple):
    """Where the wild cells are, what each should have been, and whether it may be real, and so stays."""

    row: ndarray
    column: ndarray
    expected: ndarray
    is_real: ndarray


def wild_cells(
    values: ndarray,
    covariates: ndarray,
    age: ndarray,
    periods: Iterable[float],
    device: torch.device,
    apart: bool = False,
) -> WrongCells:
    """The codes and spikes in `values` (T, series), whose calendar has these `periods`.

    `age` (T,) counts the rows since a run began. A spike may be real if other series share it, or if its own
    makes moves of nearly its size. Yet it leaves no trace, and would hide the lags as an error does.
    Series that are `apart` say nothing of each other.
    """
    codes = coded_cells(values, covariates, apart)
    cells = []
    if codes.any():
        values = np.where(codes, np.nan, values)
        usual = np.nanmedian(values, 0)
        cells += [(row, column, usual[column], False) for row, column in zip(*np.nonzero(codes), strict=True)]
    if len(values) >= LEAST_ROWS:
        deviation = np.abs(covariates - np.nanmean(covariates, 0)) if covariates.size else covariates
        is_explained = (deviation > EXPLAINING * np.sqrt(np.nanmean(np.square(deviation), 0))).any(1)
        spikes = _spikes(torch.as_tensor(values, device=device), age)
        cells += [
            (
                row,
                column,
                expected,
                (is_shared and not apart) or not _dwarfs_all_moves(values[:, column], age, row, periods),
            )
            for row, column, expected, is_shared in spikes
            if not is_explained[row]
        ]
    row, column, expected, is_real = np.array(sorted(cells)).reshape(-1, 4).T
    return WrongCells(row.astype(int), column.astype(int), expected, is_real.astype(bool))


def _dwarfs_all_moves(series: ndarray, age: ndarray, row: int, periods: Iterable[float]) -> bool:
    """Whether the cell in `row` lies far beyond its neighbours, by the changes near it and a season away."""
    rows = np.flatnonzero(~np.isnan(series))
    run = np.cumsum(age == 0)[rows]
    changes = np.abs(np.diff(series[rows]))
    in_run = np.diff(run) == 0
    is_own = (rows[:-1] == row) | (rows[1:] == row)
    distance = np.abs(rows[1:] - row)
    is_near = np.any([np.abs(distance - period) <= NEARBY_ROWS for period in (0, *periods)], 0)
    own = changes[in_run & is_own]
    return bool(own.size and own.min() > DWARFS * changes[in_run & is_near & ~is_own].max(initial=0.0))


def _spikes(values: Tensor, age: ndarray) -> Iterator[tuple[int, int, float, bool]]:
    """The row, series and expected value of each spike, and whether other series share it.

    Series that are never negative are judged by their roots, since their noise tends to grow with them.
    """
    is_positive = ~(values < 0).any(0)
    steps = values.diff(dim=0).abs_()
    # One count, in whatever unit the series has.
    least_step = steps.where(steps > 0, torch.inf).amin(0).nan_to_num(0.0, 0.0)
    least_spread = COUNT_SPREAD * least_step.sqrt() * is_positive
    values = values.sqrt().where(is_positive, values)
    filled = held(values).T.contiguous()
    smooth = _running_median(filled)
    # Differences show the noise even where a series is so smooth that it is its own running median.
    reach = SUSPECT * (_spread(filled.diff()) / np.sqrt(2)).maximum(least_spread).unsqueeze(1)
    is_far = ((filled - smooth).abs_() > reach) & (reach > 0)
    suspects = is_far.any(1).nonzero()[:, 0]
    parts = filled, smooth.where(is_far, filled), ~values.isnan().T, least_spread, is_positive
    x, tamed, known, least, are_roots = (part[suspects].cpu().numpy() for part in parts)
    found = [_largest_spikes(x[own], tamed[own], known[own], age, least[own]) for own in range(len(x))]
    n_large = Counter(row for spikes in found for row, t, _, _ in spikes if t > LARGE)
    for number, series in enumerate(suspects.tolist()):
        for row, size in _isolated(found[number]):
            if known[number, row]:
                expected = x[number, row] - size
                yield row, series, max(expected, 0) ** 2 if are_roots[number] else expected, n_large[row] > 1


def _running_median(series: Tensor) -> Tensor:
    """Of five neighbours, along the rows of (series, T)."""
    a, b, c, d, e = pad(series, (2, 2), "reflect").unfold(1, series.shape[1], 1).unbind(1)
    # Of the first four, neither the least nor the greatest can be the median of five.
    one = a.minimum(b).maximum(c.minimum(d))
    other = a.maximum(b).minimum(c.maximum(d))
    return one.minimum(other).maximum(one.maximum(other).minimum(e))


Spike = tuple[int, float, float, float]  # its row, t, the evidence for an error over a shock, and its size


def _largest_spikes(
    x: ndarray, tamed: ndarray, known: ndarray, age: ndarray, least_spread: float
) -> list[Spike]:
    """One more than may be errors, each found after the effect of those before it is removed."""
    order = MAX_ORDER
    centre = tamed.mean()
    usable = known & np.roll(known, 1) & (age >= order)
    if usable.sum() < LEAST_ROWS - order:
        return []
    rows = np.flatnonzero(usable)[:: len(x) // FITTED_ROWS + 1]
    windows = sliding_window_view(tamed - centre, order + 1)[rows - order, ::-1]
    pattern = np.append(1.0, -np.linalg.lstsq(windows[:, 1:], windows[:, 0])[0])
    residual = np.convolve(x - centre, pattern)[: len(x)]
    # The first rows of a run have no history, and are judged by their neighbours.
    usable |= known & (age < order)
    opening = np.convolve(x - tamed, pattern)[: len(x)]
    residual = np.where(age < order, opening, residual - np.median(residual[rows])) * usable
    if not (spread := max(float(_spread(torch.from_numpy(residual[rows]))), least_spread)) > 0:
        return []
    length = np.sqrt(np.correlate(np.append(usable, np.zeros(order)), np.square(pattern)).clip(1e-12))
    spikes = []
    for _ in range(MOST_ERRORS + 1):
        as_error = np.correlate(np.append(residual, np.zeros(order)), pattern) / length * known
        row = int(np.abs(as_error).argmax())
        shock = int(np.abs(residual).argmax())
        if abs(residual[shock]) > abs(as_error[row]):
            row = shock
        following = slice(row, row + order + 1)
        evidence = (as_error[row] ** 2 - np.square(residual[following]).max()) / spread**2
        size = as_error[row] / length[row]
        spikes.append((row, max(abs(as_error[row]), abs(residual[row])) / spread, evidence, size))
        if evidence < 0:
            residual[row] = 0.0
        else:
            residual[following] -= size * pattern[: len(x) - row] * usable[following]
    return spikes


def _isolated(spikes: list[Spike]) -> list[tuple[int, float]]:
    """The errors among the spikes that stand clear of all smaller ones."""
    for count in range(len(spikes) - 1, 0, -1):
        usual = spikes[count][1]
        if spikes[count - 1][1] > max(LARGE, ISOLATED * usual):
            return [
                (row, size)
                for row, t, evidence, size in spikes[:count]
                if evidence > DECISIVE or (evidence > -DECISIVE and t > GROSS * usual)
            ]
    return []


def _spread(values: Tensor) -> Tensor:
    """A normal standard deviation from the 90% point of the sizes, which a few spikes do not move."""
    return quantile(values.abs(), 0.9) / 1.645
