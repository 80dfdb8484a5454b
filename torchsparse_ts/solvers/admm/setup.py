"""From well-scaled problems to the state at which the iterations begin."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.power import irregular, power_iteration, unit
from torchsparse_ts.solvers.admm.iteration import State

# Powers of AᵀA take the place of many power iterations, each of which would be several launches.
SQUARINGS, POWER_ITERATIONS = 4, 2
STEP_SHARE = 0.95  # of 1/‖A‖₂; power iterations approach the norm from below
LINK_SHARE = 0.5  # of the second singular value, so that lifting does not raise the norm
LEAST_NORM = 0.1  # entries of A are near 1
FIRST_BALANCE = 10.0  # u is of the size of A⁻¹ times a sign, and θ of a share of b


def initial_state(matrices: Tensor, data: Tensor, pair: Tensor) -> State:
    """For `data` (3, G, W, p), which is b, λ and the cost, and the start `pair` (2, G, W, p).

    Correlated columns make A's leading singular triple σuvᵀ, which bounds the step, far larger than the rest,
    so it moves to an added last index. With a free unknown s and the equation g vᵀθ = g² s / σ, Aθ is
    (A − σuvᵀ) θ + g u s, whose entries are all near g.
    """
    size, left, right = _leading_triple(matrices)
    rest = matrices - size * left.mT * right
    norm = _leading_triple(rest)[0]
    link = LINK_SHARE * norm
    last_row = torch.cat([right, -link / size], -1) * link
    lifted = torch.cat([torch.cat([rest, link * left.mT], -1), last_row], -2)
    pair = torch.cat([pair, (pair * torch.stack([right, left])).sum(-1, keepdim=True) * (size / link)], -1)
    numbers = data.new_full((5, *data.shape[1:3], 1), torch.inf)
    numbers[0], numbers[1], numbers[2] = STEP_SHARE / norm, FIRST_BALANCE, 0.0
    return State(lifted, torch.cat([pair, pair, pair, pad(data, (0, 1))]), numbers)


def _leading_triple(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """σ (G, 1, 1), and u and v (G, 1, p). σ is floored, to keep steps finite."""
    power = torch.linalg.matrix_power(matrices.mT @ matrices / matrices.shape[-1], 2**SQUARINGS)
    right = unit(power_iteration(lambda v: v @ power, irregular(matrices[:, :1]), POWER_ITERATIONS))
    image = right @ matrices.mT
    return image.norm(dim=-1, keepdim=True).clamp_min(LEAST_NORM), unit(image), right
