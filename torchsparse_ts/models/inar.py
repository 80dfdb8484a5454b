"""Integer-valued autoregression of large order (section 3.2)."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.linalg.draws import MAX_COUNT, negative_binomial
from torchsparse_ts.models.inputs import refuse_cells
from torchsparse_ts.models.lag_model import LagModel

# A negative binomial law of this size is Poisson for every purpose.
POISSON_SIZE = 1e9


class INAR(LagModel):
    """Find the few lags, of one count series or of a panel, that raise the next count.

    Lag coefficients are never negative. Nor is the intercept, unless there are covariates, which may
    have either sign; predicted means are then cut off at zero.

    Parameters
    ----------
    max_lag : int
    deterministic, keep, lam, threshold, variance, h_init, self_weight, cov_type, solver, folds, device
        As in `Autoregression`, whose attributes this shares.
    """

    _lowest_mean = 0.0
    _input_name = "counts"

    def __init__(
        self,
        max_lag: int,
        *,
        deterministic: Any = None,
        lam: Any = "auto",
        threshold: Any = "auto",
        variance: Any = "auto",
        h_init: Any = None,
        keep: Any = None,
        self_weight: Any = False,
        cov_type: str = "hc3",
        solver: str = "auto",
        folds: int = 5,
        device: Any = None,
    ) -> None:
        self._store(locals())

    @with_autograd
    def fit(self, counts: Any, exog: Any = None) -> Self:
        """Fit counts (T,) or (T, series). The row of `exog` at time t enters the mean of the count at t."""
        self._fit_series(self._read(counts, exog), counts)
        return self

    def _require_valid(self, table: pd.DataFrame, name: str) -> None:
        values = table.to_numpy()
        remedy = "counts are whole numbers ≥ 0; for other data use Autoregression"
        refuse_cells(table, (values < 0) | (values % 1 > 0), name, remedy)

    def _constraints(self, n_lags: int, n_covariates: int, device: torch.device) -> dict[str, Any]:
        is_lag = torch.arange(n_lags + n_covariates, device=device) < n_lags
        return {"positive": is_lag, "positive_intercept": not n_covariates}

    def _draw_next(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        counts = negative_binomial(mean.nan_to_num(MAX_COUNT), _size(mean, variance), generator)
        return counts.masked_fill(counts >= MAX_COUNT / 2, torch.inf)

    def _probabilities(self, mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, counts = mean.clip(0), self._observed().to_numpy()
        size = _size(torch.from_numpy(mean), torch.from_numpy(variance)).numpy()
        law = stats.nbinom(size, size / (size + mean))
        return law.cdf(counts - 1) + rng.random(counts.shape) * law.pmf(counts)


def _size(mean: Tensor, variance: Tensor) -> Tensor:
    """The negative binomial size that gives this variance; Poisson where it is no more than the mean."""
    size = mean.square() / (variance - mean)
    return torch.where(size > 0, size, POISSON_SIZE).clamp_max(POISSON_SIZE)
