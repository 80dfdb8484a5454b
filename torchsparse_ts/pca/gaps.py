"""Missing cells in a panel."""

import torch
from torch import Tensor


def fill_gaps(data: Tensor, time: Tensor | None) -> None:
    """Overwrite the NaN of data (n, p) with their column's mean, or with its line in `time` (n,)."""
    columns = data.isnan().any(0).nonzero()[:, 0]
    values = data[:, columns]
    baseline = values.nanmean(0).nan_to_num(0.0).expand_as(values)
    if time is not None:
        seen = time.unsqueeze(1).where(~values.isnan(), torch.nan)
        middle = seen.nanmean(0)
        slope = ((seen - middle) * (values - baseline)).nansum(0) / (seen - middle).square().nansum(0)
        baseline = baseline + (slope * (time.unsqueeze(1) - middle)).nan_to_num(0.0)
    data[:, columns] = values.where(~values.isnan(), baseline)
