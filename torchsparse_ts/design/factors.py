"""Common factors of a panel. Each is a combination of the series, so a model of their lags is still a VAR."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.pca.baseline import RESOLUTION
from torchsparse_ts.pca.components import detected_loadings
from torchsparse_ts.pca.panel import DEFAULT_CLIP, clip_columns

LEAST_SERIES = 10  # for each factor; with fewer, it cannot be told from links among them
MAX_FACTORS = 8
KEPT_LAGS = 2  # a factor's longer lags must be selected like any other term


def factors_of(values: Tensor) -> Iterator[Tensor]:
    """The weights (series,) of each broad component of `values` (T, series), at unit variance, in order."""
    if values.shape[1] < LEAST_SERIES:
        return
    spread, mean = torch.std_mean(values, 0)
    unit = torch.where(spread > RESOLUTION * mean.abs(), 1 / spread, 0.0)
    if unit.count_nonzero() < LEAST_SERIES:
        return
    standardised = (values - mean) * unit
    clip_columns(standardised, DEFAULT_CLIP)
    for beta in islice(detected_loadings(standardised), min(MAX_FACTORS, values.shape[1] // LEAST_SERIES)):
        if beta.count_nonzero() < LEAST_SERIES:
            return
        weights = beta * unit
        yield weights / (values @ weights).std()


def factor_terms(loadings: Tensor | None, max_lag: int, positive: bool = False) -> Terms:
    """Lag 1 of each factor in `loadings` (series, factors), then lag 2, and so on.

    Where lags must be `positive`, so must those of a factor that is a sum of series. A negative one would let
    a series' own lags grow past 1.
    """
    sums = torch.zeros(0, dtype=torch.bool) if loadings is None else (loadings >= 0).all(0)
    names = [f"factor {factor + 1} lag {lag + 1}" for lag in range(max_lag) for factor in range(len(sums))]
    kept = torch.arange(len(names)) < KEPT_LAGS * len(sums)
    return replace(Terms.of(names, Group.BACKGROUND), kept=kept, positive=sums.repeat(max_lag) & positive)
