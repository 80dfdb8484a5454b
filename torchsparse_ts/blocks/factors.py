"""Common factors of a panel. Each is a combination of the series, so a model of their lags is still a VAR.

`loadings` (series, factors) hold the combinations.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.findings import Finding
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.terms import Group, Terms

KEPT_LAGS = 2  # a factor's longer lags must be selected like any other term


@dataclass(frozen=True, eq=False)
class Factors(Block):
    """Lag 1 of each factor, then lag 2, and so on.

    Where lags must be `positive`, so must those of a factor that is a sum of series. A negative one would let
    a series' own lags grow past 1.
    """

    loadings: Tensor
    positive: bool = False

    def columns(self, past: Past) -> Tensor:
        # One missing series of many leaves a factor as good as known.
        by_lag = past.lags.T.nan_to_num(0.0).unflatten(0, (-1, len(self.loadings)))
        return (self.loadings.T.to(by_lag.device) @ by_lag).flatten(0, 1).T

    def terms(self, past: Past) -> Terms:
        """The factors' lags, of which the first few are kept."""
        count = self.loadings.shape[1]
        names = [
            f"factor {factor + 1} lag {lag + 1}" for lag in range(past.max_lag) for factor in range(count)
        ]
        kept = torch.arange(len(names)) < KEPT_LAGS * count
        positive = (self.loadings >= 0).all(0).repeat(past.max_lag) & self.positive
        terms = Terms.of(names, Group.BACKGROUND)
        return replace(terms, kept=kept, positive=positive, derived=torch.ones_like(kept))


def through_factors(theta: np.ndarray, loadings: Tensor, max_lag: int) -> np.ndarray:
    """(target, lag, source): what passes through the factors, whose terms come just before the intercept."""
    on_factors = theta[:, -1 - max_lag * loadings.shape[1] : -1]
    return on_factors.reshape(len(theta), max_lag, -1) @ loadings.numpy().T


def described_factor(share: float) -> Finding:
    return Finding("factor", share, f"{share:.0%} of the variance")
