"""A fitted panel seen as a network: its edges, and whether its feedback dies out."""

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigs

MAX_DENSE_EIGENVALUES = 1500  # a larger block takes many seconds


def spectral_radius(coef: np.ndarray) -> float:
    """The largest eigenvalue, in size, of the companion matrix of `coef` (lag, target, source)."""
    if not np.isfinite(coef).all():
        return np.nan
    width, depth = coef.shape[1], np.flatnonzero(coef.any((1, 2))).max(initial=0) + 1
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


def with_false_discoveries_controlled(
    edges: pd.DataFrame, n_candidates: int, fdr: float | None
) -> pd.DataFrame:
    """The edges that pass Benjamini–Hochberg among all candidates. Unselected ones count with p = 1."""
    if fdr is None:
        return edges.reset_index(drop=True)
    if not 0 < fdr < 1:
        raise ValueError(f"fdr must be between 0 and 1, such as 0.05; got {fdr!r}.")
    p_values = np.pad(edges["p_value"].fillna(1.0), (0, n_candidates - len(edges)), constant_values=1.0)
    return edges[stats.false_discovery_control(p_values)[: len(edges)] <= fdr].reset_index(drop=True)
