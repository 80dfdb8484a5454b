"""A series' covariates: the user's `exog`, lined up in time, and trends and seasons."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.models.inputs import as_table, column_names, require_columns
from torchsparse_ts.models.timeline import time_index

# A period up to a year of months gets every harmonic, which equals a level for each season. A longer one is
# taken to be smooth.
FULL_SEASON, SMOOTH_HARMONICS = 12, 3


def aligned_exog(exog: Any, times: pd.Index, labelled: bool, fitted: pd.Index | None = None) -> pd.DataFrame:
    """`exog` indexed by time: by label if both it and the series are `labelled`, else row for row."""
    if exog is None:
        if fitted is not None and len(fitted):
            raise ValueError(f"The fit used covariates, so pass exog with the columns {list(fitted)}.")
        return pd.DataFrame(index=times)
    if fitted is not None and not len(fitted):
        raise ValueError("exog was given, but the fit used no covariates.")
    if np.isscalar(exog):
        raise ValueError(f"exog needs a row for each time; got {exog!r}. Pass a diffusion's step as dt=.")
    table = as_table(exog, "exog", allow_missing=True, allow_1d=True)
    table.columns = column_names(table, "exog")
    if fitted is not None:
        if isinstance(exog, pd.DataFrame) or table.shape[1] != len(fitted):
            require_columns(table.columns, fitted, "exog")
        table.columns = fitted
    if labelled and isinstance(exog, pd.Series | pd.DataFrame):
        index = time_index(table.index, "exog")
        if index.isin(times).any():
            return table.set_axis(index)
        # Plain row numbers, on either side, say nothing of time.
        if not any(labels.equals(pd.RangeIndex(len(labels))) for labels in (index, times)):
            raise ValueError(
                f"exog has none of the times from {times.min()} on; it has {index.min()} to {index.max()}."
            )
    if len(table) != len(times):
        raise ValueError(f"exog has {len(table)} rows, and {len(times)} are needed: one for each time.")
    return table.set_axis(times)


def deterministic_terms(wanted: Any, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Columns for "trend", for a period in steps, and for a pair (period, number of harmonics)."""
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str | tuple)
    terms = {}
    for item in [] if wanted is None else wanted if several else [wanted]:
        if isinstance(item, str) and item == "trend":
            terms["trend"] = positions
            continue
        period, harmonics = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if not (isinstance(period, Real) and 2 <= float(period) < np.inf):
            raise ValueError(
                f"deterministic is a list of 'trend', periods ≥ 2 and (period, harmonics); got {item!r}."
            )
        period = float(period)
        if harmonics is None:
            harmonics = int(period / 2) if period <= FULL_SEASON else SMOOTH_HARMONICS
        if not (isinstance(harmonics, Integral) and 1 <= int(harmonics) <= period / 2):
            raise ValueError(
                f"A period of {period:g} has 1 to {int(period / 2)} harmonics; got {harmonics!r}."
            )
        for harmonic in range(1, int(harmonics) + 1):
            angle = 2 * np.pi * harmonic * positions / period
            terms[f"cos({harmonic}/{period:g})"] = np.cos(angle)
            if 2 * harmonic < period:
                terms[f"sin({harmonic}/{period:g})"] = np.sin(angle)
    return terms
