"""Missing cells in a panel."""

import torch
from torch import Tensor


def fill_gaps(data: Tensor, time: Tensor | None) -> None:
    """Overwrite the NaN of data (n, p) with what their own column predicts.

    That is its mean, or its line in `time` (n,), plus an AR(1)'s guess from the rows on either side. Other
    columns play no part, so filling cannot make a component.
    """
    columns = data.isnan().any(0).nonzero()[:, 0]
    values = data[:, columns]
    baseline = values.nanmean(0).nan_to_num(0.0).expand_as(values)
    if time is not None:
        seen = time.unsqueeze(1).where(~values.isnan(), torch.nan)
        middle = seen.nanmean(0)
        slope = ((seen - middle) * (values - baseline)).nansum(0) / (seen - middle).square().nansum(0)
        baseline = baseline + (slope * (time.unsqueeze(1) - middle)).nan_to_num(0.0)
    rest = values - baseline
    rho = ((rest[1:] * rest[:-1]).nanmean(0) / rest.square().nanmean(0)).nan_to_num(0.0).clamp(-1, 1)
    padded = torch.nn.functional.pad(rest, (0, 0, 1, 1), value=torch.nan)
    sides = torch.stack([padded[:-2], padded[2:]])
    guess = rho * sides.nansum(0) / (1 + rho.square() * ~sides.isnan().any(0))
    data[:, columns] = values.where(~values.isnan(), baseline + guess)
