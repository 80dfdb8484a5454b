"""How large the noise is now, against its size over the whole record."""

import math

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

RATES = (0.01, 0.03)  # of forgetting. Faster changes are over before most horizons are.
RECENT_ROWS = 500  # after which the slowest rate has forgotten all but 1%
LEAST_SIZE = 0.1


def sizes(shocks: Tensor, usual: Tensor, rates: Tensor) -> Tensor:
    """(T + 1, series): the running mean of |`shocks`| before each row, over the `usual`. Gaps are usual."""
    excess = (shocks.abs() / usual - 1).nan_to_num(0.0, 0.0).numpy()
    found = np.ones((len(excess) + 1, excess.shape[1]))
    for rate in RATES:
        which = rates.numpy() == rate
        found[1:, which] += lfilter([rate], [1, rate - 1], excess[:, which], axis=0)
    return torch.from_numpy(found).clamp_min(LEAST_SIZE)


def rates_of(shocks: Tensor, usual: Tensor) -> Tensor:
    """Each series' best rate by Laplace's likelihood and BIC; 0 if its noise is steady."""
    grid = torch.tensor([0.0, *RATES], dtype=torch.float64)
    losses = []
    for rate in grid:
        size = sizes(shocks, usual, rate.expand_as(usual))[:-1]
        loss = (size.log() + shocks.abs() / (usual * size)).nansum(0)
        losses.append(loss + (rate > 0) * math.log(len(shocks)))
    return grid[torch.stack(losses).argmin(0)]
