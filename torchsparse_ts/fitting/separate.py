"""Fit with `links=False`: each series as it would be fitted alone, but many of them in one batch."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from torchsparse_ts.background.season_offers import MAX_HARMONICS
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.fitting.lags import LagFitter
from torchsparse_ts.fitting.search import Search
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS
from torchsparse_ts.results.progress import in_turn
from torchsparse_ts.results.separate import SeparateResult

MOST_SERIES = 1000  # in a batch. Their paths take 16 MB for each step of a forecast.


def separate_result(fitter: LagFitter, given: Runs, search: Search) -> SeparateResult:
    """The fits of all series of the `given` data, each with the background that `search` finds in it."""
    n_series = given.values.shape[1]
    ends = np.linspace(0, n_series, 1 + -(-n_series // _batch_size(fitter, given)), dtype=int)
    search = replace(search, apart=True)
    spans = in_turn([slice(*span) for span in pairwise(ends)], "Fitting")
    return SeparateResult(given, [fitter.result(given.columns(span), search) for span in spans])


def _batch_size(fitter: LagFitter, given: Runs) -> int:
    """The number of series whose lags and seasons fill a chunk of memory.

    Levels of runs, and the functions that a user gives, work on one series at a time.
    """
    functions = fitter.options.drift, fitter.options.loss, fitter.basis
    if len(given.parts) > 1 or fitter.blocks or any(each is not None for each in functions):
        return 1
    n_columns = fitter.max_lag * (1 + given.model.exog.shape[1]) + 2 * MAX_HARMONICS
    return np.clip(CHUNK_ELEMENTS // (len(given.values) * n_columns), 1, MOST_SERIES)
