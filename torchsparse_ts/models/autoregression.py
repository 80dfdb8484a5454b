"""Sparse autoregression with any drift (section 3.1)."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.models.lag_model import LagModel


class Autoregression(LagModel):
    """Find the few lags, of one series or of a panel, that drive the next value.

    Parameters
    ----------
    max_lag : int
    drift, theta_init
        As in `two_step`. A drift's features are the lags, from lag 1 up, then the covariates.
    basis : callable, optional
        φ, from lags (n, max_lag × series) to terms (n, q); for example `Polynomial(3)`.
    deterministic : optional
        Unpenalised terms: "trend", a seasonal period in steps, a pair (period, harmonics), or a list.
    keep : names, positions or "own", optional
        Terms that are never penalised or dropped. "own" keeps each target's own lags.
    lam, threshold, variance, h_init, self_weight, cov_type, solver, folds, device
        As in `TwoStepRegressor`.

    Attributes
    ----------
    coef_, stderr_, support_, dantzig_coef_, lam_ : ndarray
        (max_lag,) for a series, where entry i is lag i + 1, and (max_lag, target, source) for a panel.
        With a basis or your own drift, (p,) and (target, p).
    exog_coef_ : ndarray (covariates,) or (target, covariates)
        For `exog`, then for the deterministic terms.
    spectral_radius_ : float
        Below 1 if a linear fit is stationary; NaN for other fits.
    intercept_, h_, terms_, n_obs_, converged_
    """

    def __init__(
        self,
        max_lag: int,
        drift: Any = None,
        theta_init: Any = None,
        *,
        basis: Any = None,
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
    def fit(self, x: Any, exog: Any = None) -> Self:
        """Fit a series (T,) or a panel (T, series). The row of `exog` at time t enters the mean of xₜ."""
        self._fit_series(self._read(x, exog), x)
        shocks = self._standardised(*self._moments())
        shocks = shocks[~np.isnan(shocks).any(1)]
        self._shocks = torch.from_numpy(shocks - shocks.mean(0))
        self._binary = self.drift == "logistic" and bool(
            self._data.values.fillna(0).isin([0, 1]).all(axis=None)
        )
        return self

    def _draw_next(self, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Tensor:
        if self._binary:
            return torch.bernoulli(mean, generator=generator)
        # Whole rows of past shocks keep their tails and their correlation across series.
        rows = torch.randint(len(self._shocks), mean.shape[1:], generator=generator, device=mean.device)
        return mean + variance.sqrt() * self._shocks[rows].T
