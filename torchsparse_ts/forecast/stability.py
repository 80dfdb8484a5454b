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
    sizes = np.bincount(part)
    order = part.argsort(stable=True)
    place = order.argsort() - (sizes.cumsum() - sizes)[part]
    entries = companion.tocoo()
    inside = part[entries.row] == part[entries.col]
    row, column, value = entries.row[inside], entries.col[inside], entries.data[inside]
    radius = 0.0
    for size in np.unique(sizes[part[row]]):
        own = sizes[part[row]] == size
        _, number = np.unique(part[row[own]], return_inverse=True)
        stacked = sparse.coo_array(
            (value[own], (size * number + place[row[own]], place[column[own]])),
            (size * (number.max() + 1), size),
        )
        radius = max(radius, _largest_eigenvalue(stacked.tocsr()))
    return float(radius)


def _largest_eigenvalue(stacked: sparse.csr_array) -> float:
    """The largest modulus of an eigenvalue of the square matrices that are `stacked` on top of each other."""
    size = stacked.shape[1]
    if size <= MAX_DENSE_EIGENVALUES:
        return np.abs(np.linalg.eigvals(stacked.toarray().reshape(-1, size, size))).max()
    blocks = (stacked[start : start + size] for start in range(0, stacked.shape[0], size))
    return max(abs(eigs(block, k=1, ncv=100, tol=1e-6, v0=np.ones(size))[0][0]) for block in blocks)
