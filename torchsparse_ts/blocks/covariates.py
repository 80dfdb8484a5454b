"""The user's covariates, and their lags.

Where a covariate moves a series' level for a step, the series' own lag carries that move on. The covariate's
lag is what takes it out again.
"""

from dataclasses import replace

import numpy as np
import torch

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.terms import Group, Terms

MAX_NUMBERS = 2**24  # in the lags of all covariates, which are stored


class Covariates(Block):
    """The columns that are known in advance: the user's covariates, their lags, and functions of time."""

    def columns(self, past: Past) -> torch.Tensor:
        return past.covariates

    def terms(self, past: Past) -> Terms:
        return past.covariate_terms


def affordable_lags(max_lag: int, n_rows: int, n_covariates: int) -> int:
    return min(max_lag, MAX_NUMBERS // (n_rows * n_covariates)) if n_covariates else 0


def covariate_columns(exog: np.ndarray, names: list[str], max_lag: int) -> tuple[np.ndarray, Terms]:
    """The columns and terms of all covariates, then of lag 1 of each, and so on up to `max_lag`."""
    terms = Terms.of(names, Group.EXOG)
    if not max_lag:
        return exog, terms
    lags = range(1, max_lag + 1)
    columns = [exog[(np.arange(len(exog)) - lag).clip(0)] for lag in lags]
    lagged = Terms.of([f"{name} lag {lag}" for lag in lags for name in names], Group.EXOG_LAG)
    # A smooth covariate can hardly be told from its lags, and then it is the one that stays.
    return np.hstack([exog, *columns]), replace(terms, preferred=torch.ones_like(terms.preferred)) + lagged
