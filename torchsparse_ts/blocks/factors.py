"""Common factors of a panel. Each is a combination of the series, so a model of their lags is still a VAR.

`loadings` (series, factors) hold the combinations.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.block import Finding
from torchsparse_ts.core.terms import Group, Terms

KEPT_LAGS = 2  # a factor's longer lags must be selected like any other term


def factor_terms(loadings: Tensor | None, max_lag: int, positive: bool = False) -> Terms:
    """Lag 1 of each factor, then lag 2, and so on.

    Where lags must be `positive`, so must those of a factor that is a sum of series. A negative one would let
    a series' own lags grow past 1.
    """
    is_sum = torch.zeros(0, dtype=torch.bool) if loadings is None else (loadings >= 0).all(0)
    names = [f"factor {factor + 1} lag {lag + 1}" for lag in range(max_lag) for factor in range(len(is_sum))]
    kept = torch.arange(len(names)) < KEPT_LAGS * len(is_sum)
    terms = Terms.of(names, Group.BACKGROUND)
    return replace(
        terms, kept=kept, positive=is_sum.repeat(max_lag) & positive, derived=torch.ones_like(kept)
    )


def factor_columns(lags: Tensor, loadings: Tensor) -> Tensor:
    """From lag 1 of every series, then lag 2 and so on, to the same of the factors."""
    # One missing series of many leaves a factor as good as known.
    by_lag = lags.T.nan_to_num(0.0).unflatten(0, (-1, len(loadings)))
    return torch.bmm(loadings.T.expand(len(by_lag), -1, -1), by_lag).flatten(0, 1).T


def through_factors(theta: np.ndarray, loadings: Tensor, max_lag: int) -> np.ndarray:
    """(target, lag, source): what passes through the factors, whose terms come just before the intercept."""
    on_factors = theta[:, -1 - max_lag * loadings.shape[1] : -1]
    return on_factors.reshape(len(theta), max_lag, -1) @ loadings.numpy().T


def described_factor(share: float) -> Finding:
    return Finding("factor", share, f"{share:.0%} of the variance")
