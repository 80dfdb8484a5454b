"""What is taken out of each column before components are sought, and how much they then explain."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.equilibration import positive
from torchsparse_ts.pca.panel import rms

# The risk holds fourth powers of the data, and its products sums of those: these limits keep them finite.
SMALLEST_SPREAD, LARGEST_SPREAD = 1e-60, 1e60
DEPENDENT = 1e-8  # of the largest singular value: harmonics on working days alone are dependent
RESOLUTION = 1e-14  # a column that varies by less than this share of its size holds only rounding


class ColumnModel(NamedTuple):
    """Column j is its terms times `coef[:, j]`, plus `scale[j]` times a residual of `variance[j]`."""

    coef: Tensor
    scale: Tensor
    variance: Tensor


def remove_baseline(data: Tensor, terms: Tensor, standardize: bool) -> ColumnModel:
    """Overwrite data (n, p) with its residuals on the `terms` (n, m), the first of which is a constant.

    A column that holds nothing else becomes exactly zero, so that standardising cannot blow up its rounding.
    """
    size = rms(data)
    mean = data.mean(0)
    data -= mean  # Alone and first, so that a high level costs no digits.
    coef = least_squares(terms) @ data
    data.addmm_(terms, coef, alpha=-1)
    coef[0] += mean
    spread = rms(data)
    varies = spread > RESOLUTION * size
    _check_spread(spread * varies, size, has_terms=bool(terms[:, 1:].any()))
    scale = torch.where(varies & standardize, spread, 1)
    data *= varies / scale
    return ColumnModel(coef, scale, (varies * spread / scale).square())


def least_squares(terms: Tensor) -> Tensor:
    """The map (m, n) from values to their coefficients on `terms` (n, m), which may be dependent or zero."""
    sizes = positive(rms(terms))
    return torch.linalg.pinv(terms / sizes, rtol=DEPENDENT) / sizes[:, None]


def adjusted_variances(scores: Tensor) -> Tensor:
    """The mean square (k,) of each column of scores (n, k) after regressing out those before it.

    Sparse components have correlated scores, whose plain variances would count some variation twice
    (Zou, Hastie and Tibshirani's adjustment).
    """
    return torch.linalg.qr(scores, mode="r").R.diagonal().square() / len(scores)


def _check_spread(spread: Tensor, size: Tensor, has_terms: bool) -> None:
    if size.max() > LARGEST_SPREAD or 0 < spread.max() < SMALLEST_SPREAD:
        raise ValueError(
            f"X must vary on a scale between {SMALLEST_SPREAD} and {LARGEST_SPREAD}: rescale it."
        )
    if spread.max() == 0:
        shape = "a straight line in time, or a season" if has_terms else "constant"
        raise ValueError(f"Every column of X is {shape}, so there is no variance to explain.")
