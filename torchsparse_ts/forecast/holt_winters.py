"""The recursion of additive Holt–Winters smoothing, compiled, for many series and rates at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.linalg.compiler import entry_point, ready

SIGNATURE = (
    "(f8[:, ::1], i8[::1], i8[::1], f8[:, :, ::1], f8[::1], f8[:, ::1],"
    " f8[::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1], f8[:, ::1])"
)


class Filtered(NamedTuple):
    """The sum of squared errors (rates, series); and under the last rates, each row's level and season."""

    squares: Tensor
    levels: Tensor
    seasons: Tensor


def filtered(
    values: Tensor, age: Tensor, slot: Tensor, rates: Tensor, slope: Tensor, season: Tensor
) -> Filtered:
    """Smooth `values` (T, series) with each pair of `rates` (2, rates, series), the level's and the season's.

    A run starts where `age` is 0, from the `season` (period, series). `slot` is each row's place in that.
    """
    given = [np.ascontiguousarray(part) for part in (values, age, slot, rates, slope, season)]
    shape = rates.shape[1:]
    state = np.zeros(len(slope)), np.zeros(shape), np.empty((len(season), *shape))
    by_row = np.empty((2, *values.shape))
    squares = np.zeros(shape)
    ready(_filter, SIGNATURE)(*given, *state, by_row, squares)
    return Filtered(*map(torch.from_numpy, (squares, *by_row)))


@entry_point
def _filter(
    values: ndarray,
    age: ndarray,
    slot: ndarray,
    rates: ndarray,
    slope: ndarray,
    first_season: ndarray,
    n_seen: ndarray,
    level: ndarray,
    season: ndarray,
    by_row: ndarray,
    squares: ndarray,
) -> None:
    for row in range(len(values)):
        is_first = row == 0 or age[row] == 0
        for series in range(len(slope)):
            if is_first:
                n_seen[series] = 0
                for place in range(len(season)):
                    for pair in range(len(level)):
                        season[place, pair, series] = first_season[place, series]
            n_seen[series] += not math.isnan(values[row, series])
        present = season[slot[row]]
        for pair in range(len(level)):
            for series in range(len(slope)):
                level[pair, series] += slope[series]
                error = values[row, series] - level[pair, series] - present[pair, series]
                if not math.isnan(error):
                    # Until the rate takes over, the level is the mean of the run so far.
                    level[pair, series] += max(rates[0, pair, series], 1 / n_seen[series]) * error
                    if n_seen[series] > 1:
                        present[pair, series] += rates[1, pair, series] * error
                        squares[pair, series] += error * error
                by_row[0, row, series] = level[pair, series]
                by_row[1, row, series] = present[pair, series]
