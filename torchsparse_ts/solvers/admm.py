"""Linearized ADMM with reflected Halpern anchoring, restarts, an adaptive penalty and a vertex finish.

With the slack eliminated, penalty σ = ηω and step τ = η/ω, where η < 1/‖A‖₂, one iteration is

    θ⁺ = soft(θ + τ Aᵀu, τc),        u⁺ = soft(u + σ (b − A(2θ⁺ − θ)), σλ).

Anchoring then moves z = (θ, u) to ((k + 1)(2z⁺ − z) + z₀) / (k + 2), k iterations after a restart at z₀.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.linalg.power import irregular, power_iteration, unit
from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.programme import Programme, Stack

CHECK_EVERY = 25
# Later iterations serve a few nearly degenerate problems, which pivots finish sooner.
MAX_ITERATIONS = 1000
POWER_ITERATIONS = 30
STEP_SHARE = 0.97  # of 1/‖A‖₂; power iterations approach the norm from below
LINK_SHARE = 0.5  # of the second singular value, so that lifting does not raise the norm
LEAST_NORM = 0.1  # entries of A are near 1
FIRST_BALANCE = 10.0  # u is of the size of A⁻¹ times a sign, and θ of a share of b
# Restart when the fixed-point residual has fallen far; or has fallen somewhat and now rises; or the
# run since the last restart is a large share of all iterations.
FALLEN_FAR, FALLEN_SOMEWHAT, LONG_RUN = 0.2, 0.8, 0.36


@dataclass
class _State:
    """Pairs z = (θ, u) are (2, B, P); all else is (B, 1)."""

    point: Tensor
    anchor: Tensor
    step: Tensor
    balance: Tensor
    age: Tensor
    residual_at_restart: Tensor
    last_residual: Tensor

    def take(self, index: Tensor) -> "_State":
        return _State(*(part.index_select(-2, index) for part in vars(self).values()))


def admm(programme: Programme, tol: float, start: tuple[Tensor, Tensor] | None = None) -> Iterate:
    """Iterate at a single λ until each certificate holds or `MAX_ITERATIONS` is reached."""
    lifted, state = prepare(programme, start)
    answer = torch.zeros_like(state.point)
    active = torch.arange(len(programme.b), device=programme.b.device)
    n_iter = torch.zeros_like(active)

    for iteration in range(CHECK_EVERY, MAX_ITERATIONS + 1, CHECK_EVERY):
        state, image, residual = iterate(lifted, state, CHECK_EVERY)
        state = _restart(state, image, residual, iteration)
        image[..., 0] = 0.0
        vertex = torch.stack(Basis.near(programme.stack, image[0], image[1]).vertex(programme))
        # Only a vertex has exact zeros, so a certified iterate is left for the pivots to round.
        exact = programme.solved_by(vertex[0], vertex[1], tol)
        done = exact | programme.solved_by(image[0], image[1], tol)
        answer[:, active] = torch.where(exact.unsqueeze(1), vertex, image)
        n_iter[active] = iteration
        left = (~done).nonzero().squeeze(1)
        if not len(left):
            break
        state, programme, lifted, active = (
            state.take(left),
            programme.take(left),
            lifted.take(left),
            active[left],
        )
    return Iterate(answer[0], answer[1], n_iter, torch.zeros_like(n_iter, dtype=torch.bool))


def prepare(programme: Programme, start: tuple[Tensor, Tensor] | None = None) -> tuple[Programme, _State]:
    """What `iterate` begins with."""
    point = torch.stack(start) if start else programme.b.new_zeros(2, *programme.b.shape)
    lifted, point = _lifted(programme, point)
    one = torch.ones_like(programme.b[:, :1])
    step = STEP_SHARE / _leading_triple(lifted.stack.matrices)[0][programme.stack.owner, 0]
    return lifted, _State(point, point, step, FIRST_BALANCE * one, 0 * one, torch.inf * one, torch.inf * one)


def iterate(programme: Programme, state: _State, count: int) -> tuple[_State, Tensor, Tensor]:
    """Run `count` iterations without synchronising. Also return the last z⁺ and its distance from z."""
    stack, b = programme.stack, programme.b
    tau, sigma = state.step / state.balance, state.step * state.balance
    theta_cut, dual_cut = tau * programme.cost, sigma * programme.lam
    theta_floor, dual_floor = -theta_cut, -dual_cut
    (theta, dual), age = state.point, state.age
    for _ in range(count):
        previous = theta, dual
        new_theta = torch.addcmul(theta, tau, stack.cross(dual))
        new_theta -= new_theta.clamp(theta_floor, theta_cut)
        reflected = theta.lerp(new_theta, 2.0)
        new_dual = torch.addcmul(dual, sigma, b - stack.times(reflected))
        new_dual -= new_dual.clamp(dual_floor, dual_cut)
        age = age + 1
        pull = 1 / (age + 1)
        theta = reflected.lerp_(state.anchor[0], pull)
        dual = dual.lerp(new_dual, 2.0).lerp_(state.anchor[1], pull)
    image = torch.stack([new_theta, new_dual])
    moved = (image - torch.stack(previous)).square().sum(-1, keepdim=True)
    residual = (moved[0] * state.balance + moved[1] / state.balance).sqrt()
    return replace(state, point=torch.stack([theta, dual]), age=age), image, residual


def _restart(state: _State, image: Tensor, residual: Tensor, iteration: int) -> _State:
    fallen = residual / state.residual_at_restart
    stalled = (fallen <= FALLEN_SOMEWHAT) & (residual > state.last_residual)
    restart = (fallen <= FALLEN_FAR) | stalled | (state.age >= LONG_RUN * iteration)
    # Move ω half way, in logarithms, to the ratio that would balance the two distances travelled.
    travelled = (image - state.anchor).norm(dim=-1, keepdim=True)
    balanced = (state.balance * travelled[1] / travelled[0]).sqrt()
    return _State(
        point=torch.where(restart, image, state.point),
        anchor=torch.where(restart, image, state.anchor),
        step=state.step,
        balance=torch.where(restart & (travelled > 0).all(0), balanced, state.balance),
        age=state.age.masked_fill(restart, 0),
        residual_at_restart=torch.where(restart, residual, state.residual_at_restart),
        last_residual=residual,
    )


def _lifted(programme: Programme, point: Tensor) -> tuple[Programme, Tensor]:
    """The same programme and point, with A's leading singular triple σuvᵀ moved to the spare index 0.

    Correlated columns make σ, which bounds the step, far larger than the other singular values. With a free
    unknown s and the equation g vᵀθ = g² s / σ, Aθ is (A − σuvᵀ) θ + g u s, whose entries are all near g.
    """
    owner = programme.stack.owner
    size, left, right = _leading_triple(programme.stack.matrices)
    matrices = programme.stack.matrices - size * left.mT * right
    link = LINK_SHARE * _leading_triple(matrices)[0]
    matrices[:, :1], matrices[:, :, :1] = link * right, link * left.mT
    matrices[:, :1, :1] = -link.square() / size
    cost, point = programme.cost.clone(), point.clone()
    cost[:, 0] = 0.0
    point[..., 0] = torch.linalg.vecdot(point, (torch.stack([right, left]) * size / link)[:, owner, 0])
    return replace(programme, stack=Stack(matrices, owner), cost=cost), point


def _leading_triple(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """σ (G, 1, 1), and u and v (G, 1, P), by power iterations. σ is floored, to keep steps finite."""
    right = unit(
        power_iteration(lambda v: v @ matrices.mT @ matrices, irregular(matrices[:, :1]), POWER_ITERATIONS)
    )
    image = right @ matrices.mT
    return image.norm(dim=-1, keepdim=True).clamp_min(LEAST_NORM), unit(image), right
