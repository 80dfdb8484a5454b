"""Codes for a missing value, such as −9999, as against values that are far out and real."""

import re

import numpy as np
import torch
from numpy import ndarray

from torchsparse_ts.background.closed_slots import recurrences

# A code lies this many ranges of the other values away from them, given enough of those.
DISTANCE, LEAST_VALUES = 5.0, 10
FIRST_ROWS = 32
FILL_SIZE = 1e20  # Formats such as netCDF fill gaps with numbers beyond this.


def coded_cells(values: ndarray, covariates: ndarray | None = None, apart: bool = False) -> ndarray:
    """The cells of `values` (T, series) that hold a column's least or greatest value, far from the rest."""
    cells = np.zeros(values.shape, dtype=bool)
    low = np.fmin.reduce(values)
    high = np.fmax.reduce(values)
    near = (high - low) / (1 + DISTANCE)
    for end, other_end in ((high, low), (low, high)):
        # A few rows rule out nearly every column.
        columns = np.flatnonzero(high > low)
        for rows in (slice(FIRST_ROWS), slice(None)):
            part = values[rows, columns]
            is_far = np.abs(part - other_end[columns]) > near[columns]
            columns = columns[(is_far == (part == end[columns])).all(0)]
        for column in columns:
            at_end = values[:, column] == end[column]
            others = values[~at_end, column]
            n_distinct = len(np.unique(others[~np.isnan(others)]))
            is_minority = n_distinct >= LEAST_VALUES and 2 * len(others) > len(values)
            if is_minority and (is_conventional(end[column]) or not _is_real(at_end, covariates)):
                cells[:, column] |= at_end
    # A code that one column shows is a code in those that it ends too, though it lies nearer to their values.
    for code in np.unique(values[cells]):
        if code != 0 and not apart:
            cells |= (values == code) & ((low == code) | (high == code))
    return cells


def coded_like(values: ndarray, fitted: ndarray, codes: ndarray) -> ndarray:
    """The cells of new `values`, outside the `fitted` ones, with one of the `codes` or a conventional one."""
    low = np.fmin.reduce(fitted)
    high = np.fmax.reduce(fitted)
    beyond = np.fmax(low - values, values - high)
    suspects = [
        value for value in np.unique(values[beyond > DISTANCE * (high - low)]) if is_conventional(value)
    ]
    return np.isin(values, [*codes, *suspects]) & (beyond > 0)


def is_conventional(value: float) -> bool:
    """Whether people write it for a missing value: 99, −999, 9999.9, 9998, or a huge number."""
    return abs(value) >= FILL_SIZE or bool(re.fullmatch(r"-?9+[89](\.9+)?", f"{value:.10g}"))


def _is_real(rows: ndarray, covariates: ndarray | None) -> bool:
    """A value is data if it recurs with a cycle, sets in and lasts to the end, or goes with a covariate."""
    lasts = rows[rows.argmax() :].all() and rows.sum() > 1
    if lasts or recurrences(torch.from_numpy(rows[None]).double()):
        return True
    if covariates is None:
        return False
    inside = covariates[rows]
    outside = covariates[~rows]
    apart = (np.fmin.reduce(inside) > np.fmax.reduce(outside)) | (
        np.fmax.reduce(inside) < np.fmin.reduce(outside)
    )
    return bool(apart.any())
