"""Whether a fitted network's feedback dies out."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigs

MAX_DENSE_EIGENVALUES = 300  # for a larger block, Arnoldi's method is faster


def spectral_radius(coef: np.ndarray) -> float:
    """The largest eigenvalue, in size, of the companion matrix of `coef` (lag, target, source)."""
    if not np.isfinite(coef).all():
        return np.nan
    width = coef.shape[1]
    depth = np.flatnonzero(coef.any((1, 2))).max(initial=0) + 1
    top = sparse.csr_array(np.hstack(list(coef[:depth])))
    companion = sparse.vstack([top, sparse.eye_array(width * (depth - 1), width * depth)], format="csr")
    # The eigenvalues of a sparse network are those of its strongly connected parts, which are small.
    _, part = connected_components(companion, connection="strong")
    radius = np.abs(companion.diagonal()[np.bincount(part)[part] == 1]).max(initial=0.0)
    for label in np.flatnonzero(np.bincount(part) > 1):
        block = companion[part == label][:, part == label]
        if block.shape[0] <= MAX_DENSE_EIGENVALUES:
            values = np.linalg.eigvals(block.toarray())
        else:
            values = eigs(
                block, k=1, ncv=100, tol=1e-6, v0=np.ones(block.shape[0]), return_eigenvectors=False
            )
        radius = max(radius, np.abs(values).max())
    return float(radius)
