"""The factors that a panel offers: its broad sparse principal components."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from torchsparse_ts.pca.baseline import RESOLUTION
from torchsparse_ts.pca.components import detected_loadings
from torchsparse_ts.pca.panel import DEFAULT_CLIP, clip_columns

LEAST_SERIES = 10  # for each factor; with fewer, it cannot be told from links among them
MAX_FACTORS = 8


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
