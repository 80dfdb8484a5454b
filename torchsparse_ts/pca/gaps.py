"""Missing cells in a panel."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.rows import apply
from torchsparse_ts.pca.baseline import DEPENDENT


def fill_gaps(data: Tensor, terms: Tensor) -> None:
    """Overwrite the NaN of data (n, p) with what their own column predicts.

    That is its regression on the `terms` (n, m), plus an AR(1)'s guess from the rows on either side. Other
    columns play no part, so filling cannot make a component.
    """
    columns = data.isnan().any(0).nonzero()[:, 0]
    values = data[:, columns]
    mean = values.nanmean(0).nan_to_num(0.0)
    terms = terms[:, terms.any(0)]
    terms = terms / terms.norm(dim=0)
    grams = (~values.isnan()).double().T @ (terms.unsqueeze(1) * terms.unsqueeze(2)).flatten(1)
    inverses = torch.linalg.pinv(grams.unflatten(1, (terms.shape[1], -1)), rtol=DEPENDENT, hermitian=True)
    baseline = mean + terms @ apply(inverses, (values - mean).nan_to_num(0.0).T @ terms).T
    rest = values - baseline
    rho = ((rest[1:] * rest[:-1]).nanmean(0) / rest.square().nanmean(0)).nan_to_num(0.0).clamp(-1, 1)
    padded = torch.nn.functional.pad(rest, (0, 0, 1, 1), value=torch.nan)
    sides = torch.stack([padded[:-2], padded[2:]])
    guess = rho * sides.nansum(0) / (1 + rho.square() * ~sides.isnan().any(0))
    data[:, columns] = values.where(~values.isnan(), baseline + guess)
