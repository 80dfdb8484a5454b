"""False discoveries among a network's edges."""

from numbers import Real

import numpy as np
import pandas as pd
from scipy import special


def with_false_discoveries_controlled(
    edges: pd.DataFrame, series: pd.Index, per_target: int, fdr: float | None, p_values: pd.Series
) -> pd.DataFrame:
    """The edges that pass Benjamini–Hochberg among the candidates of all targets. The others have p = 1."""
    passed = slice(None) if fdr is None else discoveries(p_values, per_target * len(series), fdr)
    table = edges[passed].reset_index(drop=True)
    table.attrs["series"] = series.tolist()  # so that a plot can show those that have no edge
    return table


def pair_tests(
    names: pd.Index, statistic: np.ndarray, p_value: np.ndarray, fdr: float, allowed: np.ndarray | bool = True
) -> pd.DataFrame:
    """A row for each ordered pair of different series that is `allowed`, from arrays (target, source)."""
    source, target = np.nonzero((allowed & ~np.eye(len(names), dtype=bool)).T)
    table = pd.DataFrame({"source": names[source], "target": names[target]})
    table = table.assign(statistic=statistic[target, source], p_value=p_value[target, source])
    return table.assign(significant=discoveries(table["p_value"], len(table), fdr))


def graph_table(
    names: pd.Index,
    lagged: np.ndarray,
    now: np.ndarray,
    is_directed: np.ndarray,
    fdr: float,
    allowed: np.ndarray,
) -> pd.DataFrame:
    """A row for each `allowed` pair, from the z (target, source) of its `lagged` link and its link `now`."""
    pairs = allowed & ~np.eye(len(names), dtype=bool)
    source, target = np.nonzero(pairs.T)
    lagged = lagged[target, source]
    now = now[target, source]
    # Each kind has its own rate. An edge within a step is one test for its two ordered pairs.
    has_lagged = discoveries(pd.Series(2 * special.ndtr(-lagged)), len(source), fdr)
    has_now = discoveries(pd.Series(2 * special.ndtr(-now)), np.triu(pairs | pairs.T).sum(), fdr)
    statistic = np.maximum(lagged, now)
    is_now = np.where(has_now | has_lagged, has_now, now > lagged)
    columns = {
        "source": names[source],
        "target": names[target],
        "kind": np.select([has_lagged & has_now, is_now], ["both", "same time"], "lagged"),
        "statistic": statistic,
        "p_value": 2 * special.ndtr(-statistic),
        "significant": has_lagged | has_now,
        "directed": has_lagged | ~is_now | is_directed[target, source],
    }
    return pd.DataFrame(columns)


def require_fdr(fdr: float) -> None:
    if not (isinstance(fdr, Real) and 0 < float(fdr) < 1):
        raise ValueError(f"fdr must be between 0 and 1, such as 0.05; got {fdr!r}.")


def discoveries(p_values: pd.Series, n_candidates: int, fdr: float) -> np.ndarray:
    require_fdr(fdr)
    values = p_values.fillna(1.0).to_numpy()
    ordered = np.sort(values)
    return values <= ordered[ordered <= fdr * np.arange(1, len(values) + 1) / n_candidates].max(initial=-1.0)
