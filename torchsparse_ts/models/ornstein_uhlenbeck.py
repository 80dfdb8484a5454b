"""The Ornstein–Uhlenbeck process with a sparse drift matrix (section 4.2)."""

from typing import Any, Self

import numpy as np

from torchsparse_ts.models.diffusion import Diffusion


class OrnsteinUhlenbeck(Diffusion):
    """Find the few entries of A in dY = A (Y − μ) dt + dW, where W has a full covariance.

    Parameters
    ----------
    keep : names, positions, "own" or None
        By default each series keeps its own entry, its rate of mean reversion.
    scheme, deterministic, lam, threshold, variance, h_init, self_weight, solver, folds, device
        As in `Diffusion`.

    Attributes
    ----------
    coef_, stderr_, support_, dantzig_coef_, lam_ : ndarray (target, source)
        Per unit of time, which is a day if the steps come from dates.
    mean_ : ndarray (series,)
        μ, with any covariates at zero. NaN if the fit is not stationary.
    half_lives_ : ndarray (series,)
        The time in which each series' own entry halves a deviation; infinite if it does not.
    eigenvalues_ : ndarray (series,)
        Of A, slowest first. The fit is stationary if all have negative real parts.
    noise_covariance_, intercept_, exog_coef_, terms_, n_obs_, converged_
    """

    _input_name = "Y"

    def __init__(
        self,
        *,
        keep: Any = "own",
        scheme: str = "trapezoid",
        deterministic: Any = None,
        lam: Any = "auto",
        threshold: Any = "auto",
        variance: Any = "constant",
        h_init: Any = None,
        self_weight: Any = False,
        solver: str = "auto",
        folds: int = 5,
        device: Any = None,
    ) -> None:
        self._store(locals())

    def fit(self, Y: Any, dt: Any = None, exog: Any = None) -> Self:  # type: ignore[override]
        """Fit a panel (T, series) or a series. `dt` is the time between rows: by default, the index's."""
        super().fit(Y, exog, dt)
        moving = np.diagonal(self.noise_covariance_) > 0
        matrix = np.nan_to_num(self.coef_[np.ix_(moving, moving)])
        self.eigenvalues_ = -np.sort(-np.linalg.eigvals(matrix))
        self.half_lives_ = _half_lives(np.diagonal(self.coef_))
        self.mean_ = self._data.values.mean().to_numpy(copy=True)
        level = np.atleast_1d(self.intercept_)[moving]
        self.mean_[moving] = np.nan if self._instability() else np.linalg.solve(matrix, -level)
        self._warn_if_unstable()
        return self

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return np.atleast_2d(values)

    def _facts(self) -> dict[str, object]:
        unit = " days" if self._dt is None and self._data.values.index.dtype.kind in "MmO" else ""
        slowest = _half_lives(self.eigenvalues_.real).max(initial=0.0)
        return super()._facts() | {"Slowest half-life": f"{slowest:.4g}{unit}"}

    def _instability(self) -> list[str]:
        growth = self.eigenvalues_.real.max(initial=-np.inf)
        note = (
            f"The fit is not stationary: its drift matrix has an eigenvalue with real part {growth:.3g}. "
            "It has no mean level, and intervals may not hold; try deterministic='trend', or differences."
        )
        return [note] if growth >= 0 else []


def _half_lives(rates: np.ndarray) -> np.ndarray:
    return np.divide(np.log(2), -rates, out=np.full_like(rates, np.inf), where=rates < 0)
