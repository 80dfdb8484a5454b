"""Linearized ADMM with reflected Halpern anchoring, restarts and an adaptive penalty, in plain torch.

With the slack eliminated, penalty σ = ηω and step τ = η/ω, where η < 1/‖A‖₂, one iteration is

    θ⁺ = soft(θ + τ Aᵀu, τc),        u⁺ = soft(u + σ (b − A(2θ⁺ − θ)), σλ).

Anchoring then moves z = (θ, u) to ((k + 1)(2z⁺ − z) + z₀) / (k + 2), k iterations after a restart at z₀.
This is the reference for the kernels of `fused.py`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.solvers.proximal import soft_threshold

RESTART_EVERY = 25
# Restart when the fixed-point residual has fallen far; or has fallen somewhat and now rises; or the
# run since the last restart is a large share of all iterations.
FALLEN_FAR, FALLEN_SOMEWHAT, LONG_RUN = 0.2, 0.8, 0.36
MAX_RESIDENT = 128  # a GPU's registers hold a matrix of this side


@dataclass(frozen=True)
class State:
    """W problems for each of G `matrices` (G, P, P). Iterations update the other two tensors in place.

    `vectors` (9, G, W, P) holds the pairs z, z₀ and z⁺, then b, λ and the cost. `numbers` (5, G, W, 1) holds
    η, ω, k, and the residuals at the last restart and at the last chance of one.
    """

    matrices: Tensor
    vectors: Tensor
    numbers: Tensor


def advance(state: State, begun: int, count: int) -> None:
    """Run `count` iterations after the first `begun`, with no synchronisation. Both count whole rounds."""
    point = state.vectors[:2]
    anchor = state.vectors[2:4]
    image = state.vectors[4:6]
    b, lam, cost = state.vectors[6:]
    step, balance, age, at_restart, last = state.numbers
    for iteration in range(begun + 1, begun + count + 1):
        tau = step / balance
        sigma = step * balance
        image[0] = soft_threshold(point[0].addcmul(tau, point[1] @ state.matrices), tau * cost)
        residuals = b - point[0].lerp(image[0], 2.0) @ state.matrices.mT
        image[1] = soft_threshold(point[1].addcmul(sigma, residuals), sigma * lam)
        moved = image - point
        point.add_(moved, alpha=2).lerp_(anchor, 1 / (age.add_(1) + 1))
        if iteration % RESTART_EVERY:
            continue
        squares = moved.square().sum(-1, keepdim=True)
        residual = (squares[0] * balance + squares[1] / balance).sqrt()
        stalled = (residual <= FALLEN_SOMEWHAT * at_restart) & (residual > last)
        restart = (residual <= FALLEN_FAR * at_restart) | stalled | (age >= LONG_RUN * iteration)
        # Move ω half way, in logarithms, to the ratio that would balance the two distances travelled.
        travelled = (image - anchor).norm(dim=-1, keepdim=True)
        balanced = (balance * travelled[1] / travelled[0]).sqrt()
        balance.copy_(torch.where(restart & (travelled > 0).all(0), balanced, balance))
        for held, fresh in ((point, image), (anchor, image), (age, 0.0), (at_restart, residual)):
            held.copy_(torch.where(restart, fresh, held))
        last.copy_(residual)
