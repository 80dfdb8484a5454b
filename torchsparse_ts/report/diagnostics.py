"""Checks of a model's residuals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import stats

from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.linalg.filters import lagged_products
from torchsparse_ts.report.summary import Summary

DEFAULT_LAGS = 20
NOTES = (
    "A small ljung_box_p says that the residuals are autocorrelated: a lag or a season is missing. A small "
    "uniform_p (Kolmogorov–Smirnov) says that the data do not follow the predicted law.",
)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """`tests` has a row for each series; `autocorrelation` and `uniform` have a column for each."""

    tests: pd.DataFrame
    autocorrelation: pd.DataFrame
    uniform: pd.DataFrame

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

    def _summary(self) -> Summary:
        facts: dict[str, object] = {"Lags tested": len(self.autocorrelation)}
        return Summary(
            "Residual diagnostics", facts, self.tests, NOTES, priority=self.tests["ljung_box_p"].array
        )


def diagnose(residuals: pd.DataFrame, uniform: pd.DataFrame, lags: int) -> Diagnostics:
    """Test each column of `residuals` for autocorrelation and of `uniform` for its law, skipping NaN."""
    require_positive_integers(lags=lags)
    lags = min(lags, max(1, len(residuals) // 2))
    products, pairs = (
        lagged_products(torch.tensor(part.to_numpy(float).T), lags).numpy().T
        for part in ((residuals - residuals.mean()).fillna(0.0), residuals.notna())
    )
    n = pairs[0].round()
    pairs = pairs[1:].round().clip(1)
    correlation = products[1:] / np.where(products[0] > 0, products[0], np.inf)
    ljung_box = n * (n + 2) * (correlation**2 / pairs).sum(0)
    uniformity = [
        stats.kstest(values.dropna(), "uniform").pvalue if values.count() else np.nan
        for _, values in uniform.items()
    ]
    tests = {"n": n.astype(int), "ljung_box_p": stats.chi2.sf(ljung_box, lags), "uniform_p": uniformity}
    autocorrelation = pd.DataFrame(correlation, pd.RangeIndex(1, lags + 1, name="lag"), residuals.columns)
    return Diagnostics(pd.DataFrame(tests, residuals.columns), autocorrelation, uniform)
