"""Royston's test of multivariate normality, which pools the Shapiro–Wilk tests of the coordinates."""

import numpy as np
from scipy import stats


def royston(sample: np.ndarray) -> float:
    """The p-value for rows of `sample` (n, k), with k ≥ 2. The constants are Royston's, for 12 ≤ n ≤ 2000."""
    n, k = sample.shape
    if n < 12:
        return np.nan
    squares = stats.norm.ppf(stats.shapiro(sample, axis=0).pvalue / 2) ** 2
    correlation = np.corrcoef(sample.T)[np.triu_indices(k, 1)]
    scale = 0.21364 + 0.015124 * np.log(n) ** 2 - 0.0018034 * np.log(n) ** 3
    dependence = np.mean(correlation**5 * (1 - 0.715 * (1 - correlation) ** 0.715 / scale))
    freedom = k / (1 + (k - 1) * dependence)
    return float(stats.chi2.sf(freedom * squares.mean(), freedom))
