"""How large the noise is now, against its size over the whole record."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.filters import exponential_means

RATES = (0.01, 0.03)  # of forgetting. Faster changes are over before most horizons are.
RECENT_ROWS = 500  # after which the slowest rate has forgotten all but 1%
LEAST_SIZE = 0.1


def sizes(shocks: Tensor, usual: Tensor, rates: Tensor) -> Tensor:
    """(..., T + 1, series): the running mean of |`shocks`| before each row, over the `usual`.

    A gap counts as usual.
    """
    excess = pad((shocks.abs() / usual - 1).nan_to_num(0.0, 0.0).mT, (0, 1))
    found = torch.ones_like(excess)
    for rate in RATES:
        if (which := rates == rate).any():
            found[..., which, :] += exponential_means(excess[..., which, :], rate)
    return found.clamp_min(LEAST_SIZE).mT


def rates_of(shocks: Tensor, usual: Tensor) -> Tensor:
    """Each series' best rate by Laplace's likelihood and BIC; 0 if its noise is steady."""
    grid = torch.tensor([0.0, *RATES], dtype=torch.float64)
    losses = []
    for rate in grid:
        size = sizes(shocks, usual, rate.expand_as(usual))[:-1]
        loss = (size.log() + shocks.abs() / (usual * size)).nansum(0)
        losses.append(loss + (rate > 0) * math.log(len(shocks)))
    return grid[torch.stack(losses).argmin(0)]
