"""Dantzig problems as the benchmarks pose them."""

import numpy as np
import torch
from torch import Tensor

N_LAMBDAS = 20


def standardised(X: Tensor, y: Tensor, depth: float) -> tuple[Tensor, Tensor, Tensor]:
    """Standardised columns, centred responses, and for each a grid of λ down to `depth` times λmax."""
    X = X - X.mean(-2, keepdim=True)
    X = (X / X.square().mean(-2, keepdim=True).sqrt()).contiguous()
    y = (y - y.mean(-1, keepdim=True)).contiguous()
    largest = (y.unsqueeze(-2) @ X).abs().amax(-1) / y.shape[-1]
    return X, y, largest * torch.as_tensor(np.geomspace(0.95, depth, N_LAMBDAS), device=X.device)
