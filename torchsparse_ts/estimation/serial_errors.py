"""What the order of a regression's rows says of their dependence, and the differences that remove it."""

import numpy as np
from numpy import ndarray
from scipy.optimize import minimize_scalar

SIGNIFICANT = 3.0  # independent errors pass this t in 0.3% of fits
PERSISTENT = 0.5  # an autocorrelation
# MacKinnon's 1% points of the Engle–Granger t, squared, are close to this line in the number of columns.
UNIT_ROOT_SQUARE, SQUARE_PER_COLUMN = 11.8, 3.2


def are_autocorrelated(residuals: ndarray) -> bool:
    products = residuals[1:] * residuals[:-1]
    return abs(products.sum()) > SIGNIFICANT * np.linalg.norm(products)


def are_persistent(X: ndarray, y: ndarray) -> bool:
    """Whether the typical column is, beyond what it owes to y. Sorting rows by y does not make it so."""
    rest = _residuals(X, y[:, None])
    rest = rest[:, rest.std(0) > 0]
    return bool(rest.size and np.median((rest[1:] * rest[:-1]).sum(0) / np.square(rest).sum(0)) > PERSISTENT)


def is_sorted(y: ndarray) -> bool:
    return bool((np.diff(y) >= 0).all() or (np.diff(y) <= 0).all())


def may_wander(residuals: ndarray, n_columns: int, n_candidates: int) -> bool:
    """Whether an augmented Dickey–Fuller test fails to find the residuals of a regression stationary.

    Columns that were picked from many candidates make a random walk look tamer, so they count for more.
    """
    lags = int(len(residuals) ** (1 / 3))
    changes = np.lib.stride_tricks.sliding_window_view(np.diff(residuals), lags + 1)
    change, level = _residuals(np.c_[changes[:, -1], residuals[lags:-1]], changes[:, :-1]).T
    explained = min(change @ level, 0.0) ** 2
    critical = UNIT_ROOT_SQUARE + (SQUARE_PER_COLUMN + np.log(n_candidates)) * n_columns
    return explained * (len(change) - lags + critical) <= critical * (change @ change) * (level @ level)


def error_persistence(X: ndarray, y: ndarray) -> float:
    """The ρ for which y on X leaves the least squares after `quasi_differences`, less Kendall's bias."""
    both = np.c_[y, X]
    n = len(y)

    def squares(rho: float) -> float:
        rows = both[1:] - rho * both[:-1]
        return float(np.square(_residuals(rows[:, 0], rows[:, 1:])).sum())

    rho = minimize_scalar(squares, bounds=(0, 1), options={"xatol": 0.1 / n}).x
    return min(rho + (1 + 3 * rho) / n, 1 - 1 / n)


def quasi_differences(rows: ndarray, rho: float) -> ndarray:
    """Scaled so that a constant stays itself, and the intercept keeps its meaning."""
    return (rows[1:] - rho * rows[:-1]) / (1 - rho)


def _residuals(values: ndarray, columns: ndarray) -> ndarray:
    values = values - values.mean(0)
    columns = columns - columns.mean(0)
    columns = columns / np.maximum(np.abs(columns).max(0, initial=0.0), np.finfo(float).tiny)
    return values - columns @ np.linalg.lstsq(columns, values)[0]
