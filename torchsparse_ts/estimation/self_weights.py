"""Weights that depend on the features alone, and bound the pull of extreme rows (Remark 3.15)."""

from typing import Any

import torch
from torch import Tensor

from torchsparse_ts.core.drift import over_batch
from torchsparse_ts.linalg.following import Following
from torchsparse_ts.linalg.rows import Rows

UNWEIGHTED_SHARE = 0.9  # of rows keep their full weight


def self_weights(choice: Any, features: Rows) -> Tensor:
    """1 for False; the user's `choice(features)`; or for True min(1, (c / size)²).

    A row's size is its largest feature, in mean absolute deviations, and c is a quantile of the sizes.
    """
    if callable(choice):
        no_parameters = features.first.new_zeros(1)
        weights = features.rowwise(
            lambda _, chunk: over_batch(lambda y, _: Following(choice)(y), chunk, no_parameters)
        )
        if (
            weights.shape != (*features.batch, features.n_rows)
            or not (weights.isfinite() & (weights > 0)).all()
        ):
            raise ValueError("self_weight must return one positive, finite weight for each row.")
        return weights.to(features.first.dtype)
    if choice not in (True, False):
        raise ValueError(f"self_weight must be True, False or a function of the features; got {choice!r}.")
    if not choice:
        return features.first.new_ones(1)
    centre = features.total(lambda _, chunk: chunk.sum(-2, keepdim=True)) / features.n_rows
    spread = features.total(lambda _, chunk: (chunk - centre).abs().sum(-2, keepdim=True))
    size = features.rowwise(lambda _, chunk: ((chunk - centre).abs() / spread).nan_to_num(0.0).amax(-1))
    limit = size.sort().values[..., max(1, int(UNWEIGHTED_SHARE * features.n_rows)) - 1, None]
    return torch.where(size > limit, limit / size, 1.0).square()
