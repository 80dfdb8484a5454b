"""Cells that were recorded wrongly, as against shocks that really happened.

After an error at time t, a series' own autoregression leaves residuals in the pattern (1, −φ₁, −φ₂, …). A
real shock is carried forward, and leaves (1, 0, 0, …).
"""

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import median_filter

from torchsparse_ts.background.codes import coded_cells
from torchsparse_ts.core.family import WHOLE
from torchsparse_ts.core.run import held

SUSPECT = 4.5  # standard deviations from the running median; a series without such a cell is not examined
# An error has this t, and this many times the t of any spike that stays. More than a few spikes recur.
LARGE, ISOLATED, MOST_ERRORS = 6.0, 1.8, 3
DECISIVE = 6.0  # twice the log-likelihood ratio that tells an error from a shock
GROSS = 3.5  # times the next spike, where they cannot be told apart
EXPLAINING = 3.5  # standard deviations of a covariate in the same row
MAX_ORDER, LEAST_ROWS, FITTED_ROWS = 4, 30, 20_000
COUNT_SPREAD = 0.5  # that of the root of a Poisson count


def wild_cells(values: ndarray, covariates: ndarray, age: ndarray) -> tuple[ndarray, ndarray]:
    """What each wild cell of `values` (T, series) should have been, else NaN; and which are real.

    A spike that other series share is real. Yet if it leaves no trace, it would hide their lags as an error
    does. `age` (T,) counts the rows since a run began.
    """
    codes = coded_cells(values, covariates)
    values = np.where(codes, np.nan, values)
    expected = np.where(codes, np.nanmedian(values, 0) if codes.any() else 0, np.nan)
    is_shared = np.zeros(len(values), dtype=bool)
    if len(values) >= LEAST_ROWS:
        counts = ~(np.abs(values - values.round().clip(0)) > WHOLE).any(0)
        values[:, counts] = np.sqrt(values[:, counts].round())
        found, is_shared = _spikes(values, age, COUNT_SPREAD * counts)
        found[:, counts] = np.square(found[:, counts].clip(0))
        deviation = np.abs(covariates - np.nanmean(covariates, 0)) if covariates.size else covariates
        found[(deviation > EXPLAINING * np.sqrt(np.nanmean(np.square(deviation), 0))).any(1)] = np.nan
        expected = np.where(codes, expected, found)
    return expected, is_shared[:, None] & ~codes


def _spikes(values: ndarray, age: ndarray, least_spread: ndarray) -> tuple[ndarray, ndarray]:
    known = ~np.isnan(values)
    expected = np.full(values.shape, np.nan)
    filled = np.ascontiguousarray(held(torch.from_numpy(values)).numpy().T)
    smooth = median_filter(np.pad(filled, ((0, 0), (2, 2)), "reflect").ravel(), 5).reshape(len(filled), -1)[
        :, 2:-2
    ]
    # Differences show the noise even where a series is so smooth that it is its own running median.
    reach = SUSPECT * np.maximum(_spread(np.diff(filled), 1) / np.sqrt(2), least_spread)
    spikes = {}
    for series in np.flatnonzero((reach > 0) & (np.abs(filled - smooth).max(1) > reach)):
        tamed = np.where(
            np.abs(filled[series] - smooth[series]) > reach[series], smooth[series], filled[series]
        )
        spikes[series] = _largest_spikes(filled[series], tamed, known[:, series], age, least_spread[series])
    for series, found in spikes.items():
        for row, size in _isolated(found):
            expected[row, series] = values[row, series] - size
    large = np.array([row for found in spikes.values() for row, t, _, _ in found if t > LARGE], dtype=int)
    return expected, np.bincount(large, minlength=len(values)) > 1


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
    if not (spread := max(float(_spread(residual[rows], 0)), least_spread)) > 0:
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


def _spread(values: ndarray, axis: int) -> ndarray:
    """A normal standard deviation from the 90% point of the sizes, which a few spikes do not move."""
    return np.quantile(np.abs(values), 0.9, axis) / 1.645
