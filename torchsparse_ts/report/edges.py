"""False discoveries among a network's edges."""

from numbers import Real

import numpy as np
import pandas as pd


def with_false_discoveries_controlled(
    edges: pd.DataFrame, n_candidates: int, fdr: float | None
) -> pd.DataFrame:
    """The edges that pass Benjamini–Hochberg among all candidates. Unselected ones count with p = 1."""
    passed = slice(None) if fdr is None else discoveries(edges["p_value"], n_candidates, fdr)
    return edges[passed].reset_index(drop=True)


def pair_tests(names: pd.Index, statistic: np.ndarray, p_value: np.ndarray, fdr: float) -> pd.DataFrame:
    """A row for each ordered pair of different series, from arrays (target, source)."""
    source, target = np.nonzero(~np.eye(len(names), dtype=bool))
    table = pd.DataFrame({"source": names[source], "target": names[target]})
    table = table.assign(statistic=statistic[target, source], p_value=p_value[target, source])
    return table.assign(significant=discoveries(table["p_value"], len(table), fdr))


def discoveries(p_values: pd.Series, n_candidates: int, fdr: float) -> np.ndarray:
    if not (isinstance(fdr, Real) and 0 < float(fdr) < 1):
        raise ValueError(f"fdr must be between 0 and 1, such as 0.05; got {fdr!r}.")
    values = p_values.fillna(1.0).to_numpy()
    ordered = np.sort(values)
    return values <= ordered[ordered <= fdr * np.arange(1, len(values) + 1) / n_candidates].max(initial=-1.0)
