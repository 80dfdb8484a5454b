"""Checks of a fitted time-series model against its own data."""

import numpy as np
import pandas as pd
from scipy import fft, stats
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.report.diagnostics import Diagnostics

DEFAULT_LAGS = 20


class Diagnosable:
    """For a two-step model whose rows are consecutive times."""

    _fit: Fit

    def _observed(self) -> pd.DataFrame:
        """The fitted rows, (time, series)."""
        raise NotImplementedError

    def _probabilities(self, mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Where each observation falls in its predicted law: the probability integral transform."""
        return stats.norm.cdf(self._standardised(mean, variance))

    def residuals(self, standardised: bool = False) -> pd.Series | pd.DataFrame:
        """The response minus its fitted mean, optionally over its fitted standard deviation. NaN in gaps."""
        mean, variance = self._moments()
        observed = self._observed()
        values = self._standardised(mean, variance if standardised else np.ones_like(variance))
        table = pd.DataFrame(values, observed.index, observed.columns)
        return table if table.shape[1] > 1 else table.iloc[:, 0]

    def diagnostics(self, lags: int = DEFAULT_LAGS, random_state: int | None = 0) -> Diagnostics:
        """Autocorrelations of the standardised residuals, and the probability integral transform.

        For counts the transform is randomised, by `random_state`, so that it is uniform under the model.
        """
        mean, variance = self._moments()
        columns = self._observed().columns
        uniform = self._probabilities(mean, variance, np.random.default_rng(random_state))
        return diagnose(
            pd.DataFrame(self._standardised(mean, variance), columns=columns),
            pd.DataFrame(uniform, columns=columns),
            lags,
        )

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Fitted means and variances (time, series), with NaN in rows that were left out."""
        check_is_fitted(self)
        fit = self._fit
        mean = fit.fitted.mean.masked_fill(fit.problem.frequency == 0, np.nan)
        return np.atleast_2d(mean.numpy()).T, np.atleast_2d((fit.variance / fit.problem.duration).numpy()).T

    def _standardised(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        return (np.atleast_2d(self._fit.problem.response.numpy()).T - mean) / np.sqrt(variance)


def diagnose(residuals: pd.DataFrame, uniform: pd.DataFrame, lags: int) -> Diagnostics:
    """Test each column of `residuals` for autocorrelation and of `uniform` for its law, skipping NaN."""
    require_positive_integers(lags=lags)
    lags = min(lags, max(1, len(residuals) // 2))
    products, pairs = (
        _lagged_products(part, lags)
        for part in ((residuals - residuals.mean()).fillna(0.0), residuals.notna())
    )
    n, pairs = pairs[0].round(), pairs[1:].round().clip(1)
    correlation = products[1:] / np.where(products[0] > 0, products[0], np.inf)
    ljung_box = n * (n + 2) * (correlation**2 / pairs).sum(0)
    uniformity = [
        stats.kstest(values.dropna(), "uniform").pvalue if values.count() else np.nan
        for _, values in uniform.items()
    ]
    tests = {"n": n.astype(int), "ljung_box_p": stats.chi2.sf(ljung_box, lags), "uniform_p": uniformity}
    autocorrelation = pd.DataFrame(correlation, pd.RangeIndex(1, lags + 1, name="lag"), residuals.columns)
    return Diagnostics(pd.DataFrame(tests, residuals.columns), autocorrelation, uniform)


def _lagged_products(table: pd.DataFrame, lags: int) -> np.ndarray:
    size = fft.next_fast_len(len(table) + lags)
    return fft.irfft(np.abs(fft.rfft(table.to_numpy(float), size, axis=0)) ** 2, size, axis=0)[: lags + 1]
