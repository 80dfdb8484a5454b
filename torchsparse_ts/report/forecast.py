"""The forecast table."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor


def require_level(level: Any) -> None:
    if not (
        np.size(level) and all(isinstance(each, Real) and 0 < float(each) < 1 for each in np.ravel(level))
    ):
        raise ValueError(f"level must be between 0 and 1, such as 0.95, or a list of such; got {level!r}.")


def with_intervals(paths: Tensor, mean: pd.DataFrame | pd.Series, level: Any) -> pd.DataFrame:
    """The forecast table, from paths (n_paths, ..., series) and their labelled mean."""
    ordered = _ordered(paths)
    columns = {"mean": np.ravel(mean)}
    for each in np.ravel(level):
        # Order statistics, not interpolation, so that counts get whole numbers. Ties then leave less than its
        # share below the lower bound, and the upper tail takes the rest.
        outside = int(len(paths) * (1 - each))
        suffix = f"_{100 * each:g}" * np.ndim(level)
        lower = ordered[:, outside // 2]
        below = (ordered[:, : outside // 2] < lower[:, None]).sum(1)
        upper = ordered[np.arange(len(ordered)), below - outside - 1]
        columns |= {f"lower{suffix}": lower, f"upper{suffix}": upper}
    return pd.DataFrame(columns, _index(mean))


def as_columns(paths: Tensor, mean: pd.DataFrame | pd.Series) -> pd.DataFrame:
    return pd.DataFrame(paths.flatten(1).T.numpy(), _index(mean)).rename_axis(columns="path")


def ranked_probability_score(paths: Tensor, actual: np.ndarray) -> np.ndarray:
    """The CRPS of each forecast: E|X − y| − E|X − X′| / 2, without the bias of pairing a path with itself."""
    ordered = _ordered(paths)
    count = len(paths)
    spread = ordered @ (2 * np.arange(count) - count + 1) / (count * max(count - 1, 1))
    return np.abs(ordered - actual.reshape(-1, 1)).mean(1) - spread


def _ordered(paths: Tensor) -> np.ndarray:
    """(forecasts, n_paths). NumPy sorts many times faster than torch."""
    ordered = paths.movedim(0, -1).clone(memory_format=torch.contiguous_format).view(-1, len(paths)).numpy()
    ordered.sort()
    return ordered


def _index(mean: pd.DataFrame | pd.Series) -> pd.Index:
    if isinstance(mean, pd.DataFrame):
        rows = mean.index.repeat(mean.shape[1])
        series = mean.columns[np.tile(np.arange(mean.shape[1]), len(mean))].rename("series")
        return pd.MultiIndex.from_arrays([*map(rows.get_level_values, range(rows.nlevels)), series])
    return mean.index
