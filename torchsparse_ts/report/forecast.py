"""The forecast table."""

import numpy as np
import pandas as pd
from torch import Tensor


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")


def with_intervals(paths: Tensor, mean: pd.DataFrame | pd.Series, level: float) -> pd.DataFrame:
    """The forecast table, from paths (n_paths, steps, series) and their labelled mean."""
    # Order statistics, not interpolation, so that counts get whole numbers. Ties then leave less than its
    # share below the lower bound, and the upper tail takes the rest.
    ordered, outside = paths.flatten(1).sort(0).values, int(len(paths) * (1 - level))
    lower = ordered[outside // 2]
    above = outside - (ordered < lower).sum(0, keepdim=True)
    upper = ordered.gather(0, len(paths) - 1 - above)[0]
    index = mean.index
    if isinstance(mean, pd.DataFrame):
        index = pd.MultiIndex.from_product([index, mean.columns.rename("series")])
    return pd.DataFrame({"mean": np.ravel(mean), "lower": lower.numpy(), "upper": upper.numpy()}, index)
