"""What is taken out of each column before components are sought, and how much they then explain."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.pca.panel import rms

# The risk holds fourth powers of the data, and its products sums of those: these limits keep them finite.
SMALLEST_SPREAD, LARGEST_SPREAD = 1e-60, 1e60
RESOLUTION = 1e-14  # a column that varies by less than this share of its size holds only rounding


class ColumnModel(NamedTuple):
    """Column j is mean[j] + trend[j] × time + scale[j] × a residual of the given variance. All are (p,)."""

    mean: Tensor
    trend: Tensor
    scale: Tensor
    variance: Tensor


def remove_baseline(data: Tensor, time: Tensor | None, standardize: bool) -> ColumnModel:
    """Overwrite data (n, p) with its residuals. A centred `time` (n,) asks for a linear trend.

    A column that holds nothing else becomes exactly zero, so that standardising cannot blow up its rounding.
    """
    size = rms(data)
    mean = data.mean(0)
    data -= mean
    trend = torch.zeros_like(mean)
    if time is not None:
        trend = time @ data / time.square().sum()
        data.addr_(time, trend, alpha=-1)
    spread = rms(data)
    varies = spread > RESOLUTION * size
    _check_spread(spread * varies, size, detrended=time is not None)
    scale = torch.where(varies & standardize, spread, 1)
    data *= varies / scale
    return ColumnModel(mean, trend, scale, (varies * spread / scale).square())


def adjusted_variances(scores: Tensor) -> Tensor:
    """The mean square (k,) of each column of scores (n, k) after regressing out those before it.

    Sparse components have correlated scores, whose plain variances would count some variation twice
    (Zou, Hastie and Tibshirani's adjustment).
    """
    return torch.linalg.qr(scores, mode="r").R.diagonal().square() / len(scores)


def _check_spread(spread: Tensor, size: Tensor, detrended: bool) -> None:
    if size.max() > LARGEST_SPREAD or 0 < spread.max() < SMALLEST_SPREAD:
        raise ValueError(
            f"X must vary on a scale between {SMALLEST_SPREAD} and {LARGEST_SPREAD}: rescale it."
        )
    if spread.max() == 0:
        shape = "a straight line in time" if detrended else "constant"
        raise ValueError(f"Every column of X is {shape}, so there is no variance to explain.")
