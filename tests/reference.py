"""Independent answers, from SciPy's HiGHS and plain NumPy."""

import numpy as np
from scipy.optimize import linprog


def highs_dantzig(A, b, lam):
    """θ, or None if the programme is infeasible."""
    A, b = np.asarray(A, dtype=float), np.asarray(b, dtype=float)
    lam = np.broadcast_to(np.asarray(lam, dtype=float), b.shape)
    bound = np.isfinite(lam)
    split = np.hstack([A, -A])[bound]
    result = linprog(
        np.ones(2 * len(b)),
        A_ub=np.vstack([split, -split]),
        b_ub=np.concatenate([(b + lam)[bound], (lam - b)[bound]]),
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    return result.x[: len(b)] - result.x[len(b) :] if result.success else None


def standardised_dantzig(X, y, lam):
    """The first step on centred, standardised columns: its intercept and its slopes in the data's units."""
    Z = (X - X.mean(0)) / X.std(0)
    coef = highs_dantzig(Z.T @ Z / len(y), Z.T @ (y - y.mean()) / len(y), lam) / X.std(0)
    return y.mean() - X.mean(0) @ coef, coef
