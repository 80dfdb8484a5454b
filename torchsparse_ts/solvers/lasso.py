"""A rough Lasso. Its solution satisfies the Dantzig constraint, so it starts the nonlinear first step."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.matrix import Matrix
from torchsparse_ts.linalg.power import irregular, power_iteration
from torchsparse_ts.solvers.proximal import soft_threshold

POWER_ITERATIONS = 20
STEP_SHARE = 0.9  # of 1/‖A‖₂; power iterations approach the norm from below
CHECK_EVERY = 10
MAX_ITERATIONS = 2000


def lasso(matrix: Matrix, b: Tensor, lam: Tensor, theta: Tensor, tol: float) -> Tensor:
    """Minimise ½θᵀAθ − bᵀθ + Σ λⱼ|θⱼ| from `theta`, by accelerated proximal steps with restarts.

    A problem stops once its proximal gradient is at most `tol` times its largest λ.
    """
    vector = power_iteration(lambda v: matrix.products(v, v)[0], irregular(b), POWER_ITERATIONS)
    step = STEP_SHARE / vector.norm(dim=-1, keepdim=True).clamp_min(1.0)
    ahead = theta
    age = torch.zeros_like(step)
    cut = step * lam
    moving = torch.ones_like(step, dtype=torch.bool)
    for iteration in range(MAX_ITERATIONS):
        new = ahead + step * (b - matrix.products(ahead, ahead)[0])
        new = torch.where(moving, soft_threshold(new, cut), theta)
        if iteration % CHECK_EVERY == 0:
            moving = moving & ((new - ahead).abs().amax(-1, keepdim=True) > tol * cut.amax(-1, keepdim=True))
            if not moving.any():
                return new
        uphill = ((ahead - new) * (new - theta)).sum(-1, keepdim=True) > 0
        age = (age + 1).masked_fill(uphill, 0)
        theta, ahead = new, new + age / (age + 3) * (new - theta)
    return theta
