"""The forecast table."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor


def require_level(level: Any) -> None:
    if not (
        np.size(level) and all(isinstance(each, Real) and 0 < float(each) < 1 for each in np.ravel(level))
    ):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, or a list of such; got {level!r}.")


def with_intervals(paths: Tensor, mean: pd.DataFrame | pd.Series, level: Any) -> pd.DataFrame:
    """The forecast table, from paths (n_paths, steps, series) and their labelled mean."""
    ordered = paths.flatten(1).sort(0).values
    columns = {"mean": np.ravel(mean)}
    for each in np.ravel(level):
        # Order statistics, not interpolation, so that counts get whole numbers. Ties then leave less than its
        # share below the lower bound, and the upper tail takes the rest.
        outside = int(len(paths) * (1 - each))
        suffix = f"_{100 * each:g}" * np.ndim(level)
        lower = ordered[outside // 2]
        above = outside - (ordered < lower).sum(0, keepdim=True)
        upper = ordered.gather(0, len(paths) - 1 - above)[0]
        columns |= {f"lower{suffix}": lower.numpy(), f"upper{suffix}": upper.numpy()}
    return pd.DataFrame(columns, _index(mean))


def as_columns(paths: Tensor, mean: pd.DataFrame | pd.Series) -> pd.DataFrame:
    return pd.DataFrame(paths.flatten(1).T.numpy(), _index(mean)).rename_axis(columns="path")


def ranked_probability_score(paths: Tensor, actual: np.ndarray) -> np.ndarray:
    """The CRPS of each forecast: E|X − y| − E|X − X′| / 2, without the bias of pairing a path with itself."""
    ordered = paths.flatten(1).sort(0).values.numpy()
    count = len(paths)
    spread = (2 * np.arange(count) - count + 1) @ ordered / (count * max(count - 1, 1))
    return np.abs(ordered - actual.ravel()).mean(0) - spread


def _index(mean: pd.DataFrame | pd.Series) -> pd.Index:
    if isinstance(mean, pd.DataFrame):
        return pd.MultiIndex.from_product([mean.index, mean.columns.rename("series")])
    return mean.index
