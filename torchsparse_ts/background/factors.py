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
    standardised, unit = _standardised(values)
    if unit.count_nonzero() < LEAST_SERIES:
        return
    for beta in islice(detected_loadings(standardised), min(MAX_FACTORS, values.shape[1] // LEAST_SERIES)):
        if beta.count_nonzero() < LEAST_SERIES:
            return
        weights = beta * unit
        yield weights / (values @ weights).std()


def leading_factors(values: Tensor, count: int) -> Tensor:
    """The weights (series, count) of the first principal components of `values`, at unit variance."""
    standardised, unit = _standardised(values)
    # Beside its target and the factors, a source must have something left to test.
    if count > (most := min(int(unit.count_nonzero()), len(values)) - 2):
        raise ValueError(f"factors={count} is too many: these data can have at most {max(most, 0)}.")
    weights = torch.linalg.svd(standardised, full_matrices=False).Vh[:count] * unit
    weights = weights.where(weights.sum(1, keepdim=True) > 0, -weights).T
    return weights / (values @ weights).std(0)


def _standardised(values: Tensor) -> tuple[Tensor, Tensor]:
    """The `values` at unit variance, with their tails clipped; and each series' multiplier, 0 if constant."""
    spread, mean = torch.std_mean(values, 0)
    unit = torch.where(spread > RESOLUTION * mean.abs(), 1 / spread, 0.0)
    standardised = (values - mean) * unit
    clip_columns(standardised, DEFAULT_CLIP)
    return standardised, unit
