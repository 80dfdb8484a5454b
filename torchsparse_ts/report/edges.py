"""False discoveries among a network's edges."""

import numpy as np
import pandas as pd
from scipy import stats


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
