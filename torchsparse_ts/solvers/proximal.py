"""Proximal maps of the ℓ1 and ℓ0 penalties, restricted to a Euclidean ball.

Each map minimises ½‖x − y‖² + τ pen(x) subject to ‖x − c‖ ≤ η. Thresholding and then projecting is
a different map, and loses the zeros. With a multiplier μ for the ball and t = 1 / (1 + μ), the
Lagrangian is minimised by thresholding c + t (y − c) at the weight t τ. That point moves away from c
as t grows, so bisection finds the largest feasible t.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# The ℓ0 map searches t on a geometric grid, fine enough to add one coordinate at a time and reaching
# down to the rounding of float64.
L0_GRID_POINTS = 2**20
L0_SMALLEST_T = 1e-16


class Ball(NamedTuple):
    """The set ‖x − center‖₂ ≤ radius, with center (..., p) and radius (..., 1), which may be infinite."""

    center: Tensor
    radius: Tensor

    def excludes(self, x: Tensor) -> Tensor:
        return _norm(x - self.center) > self.radius

    def project(self, x: Tensor) -> Tensor:
        offset = x - self.center
        return torch.where(self.excludes(x), self.center + offset * (self.radius / _norm(offset)), x)


def prox_l1(y: Tensor, tau: Tensor, ball: Ball) -> Tensor:
    """The exact ℓ1 map of y (..., p) with weight tau (..., 1)."""
    free = soft_threshold(y, tau)
    outside = ball.excludes(free)
    if not outside.any():
        return free
    return torch.where(outside, _l1_on_sphere(y, tau, ball), free)


def prox_l0(y: Tensor, tau: Tensor, ball: Ball, current: Tensor) -> Tensor:
    """An ℓ0 map of y (..., p) with weight tau (..., 1) that is no worse than the feasible point `current`.

    It is exact when the ball does not bind. Otherwise the problem is a knapsack, and this takes the
    best of three supports: those on either side of the critical multiplier, and that of `current`.
    """
    free = _hard(y, tau)
    outside = ball.excludes(free)
    if not outside.any():
        return free
    best = current
    for point in (current, *_l0_around_sphere(y, tau, ball)):
        candidate, feasible = _project_on_support(y, point != 0, ball)
        # A difference of squares as a product stays accurate when the two points are close.
        change = (candidate - best) * ((candidate + best) / 2 - y)
        change += tau * (candidate.sign().abs() - best.sign().abs())
        same_support = ((candidate != 0) == (best != 0)).all(-1, keepdim=True)
        best = torch.where(feasible & (same_support | (change.sum(-1, keepdim=True) < 0)), candidate, best)
    return torch.where(outside, best, free)


def soft_threshold(y: Tensor, tau: Tensor) -> Tensor:
    return y - y.clamp(-tau, tau)


def _hard(y: Tensor, tau: Tensor) -> Tensor:
    return y * (y * y > 2 * tau)


def _l1_on_sphere(y: Tensor, tau: Tensor, ball: Ball) -> Tensor:
    """The minimiser is c + clamp(−c, t low, t high), so its squared distance is piecewise linear in t²."""
    to_zero = -ball.center
    low = y - ball.center - tau
    high = y - ball.center + tau
    knots = _knots(torch.cat([to_zero / low, to_zero / high], dim=-1))

    def distance(index: Tensor) -> Tensor:
        t = knots.gather(-1, index)
        return _norm(to_zero.clamp(t * low, t * high))

    index = _last_index(lambda index: distance(index) <= ball.radius, knots.shape[-1] - 1, like=low[..., :1])
    near = distance(index) ** 2
    far = distance(index + 1) ** 2
    share = ((ball.radius**2 - near) / (far - near)).nan_to_num(0).clamp(0, 1)
    t = torch.lerp(knots.gather(-1, index) ** 2, knots.gather(-1, index + 1) ** 2, share).sqrt()
    return ball.center + to_zero.clamp(t * low, t * high)


def _knots(candidates: Tensor) -> Tensor:
    """0, the candidates between 0 and 1 in order, and 1. A sparse centre leaves very few."""
    between = (candidates > 0) & (candidates < 1)
    knots = torch.where(between, candidates, 1).topk(int(between.sum(-1).max()), largest=False).values
    return pad(pad(knots, (1, 0), value=0), (0, 1), value=1)


def _l0_around_sphere(y: Tensor, tau: Tensor, ball: Ball) -> tuple[Tensor, Tensor]:
    """The Lagrangian's minimisers just inside and just outside the ball."""

    def minimiser(index: Tensor) -> Tensor:
        t = L0_SMALLEST_T ** (1 - index.to(y.dtype) / L0_GRID_POINTS)
        return _hard(torch.lerp(ball.center, y, t), t * tau)

    index = _last_index(lambda index: ~ball.excludes(minimiser(index)), L0_GRID_POINTS, like=y[..., :1])
    return minimiser(index), minimiser(index + 1)


def _last_index(holds: Callable[[Tensor], Tensor], count: int, like: Tensor) -> Tensor:
    """By bisection, the last index below `count` at which a condition holds that is true at 0."""
    index = torch.zeros_like(like, dtype=torch.long)
    for bit in reversed(range((count - 1).bit_length())):
        trial = (index + 2**bit).clamp(max=count - 1)
        index = torch.where(holds(trial), trial, index)
    return index


def _project_on_support(y: Tensor, support: Tensor, ball: Ball) -> tuple[Tensor, Tensor]:
    """The nearest point to y in the ball that is zero off `support`, and whether there is one."""
    room = ball.radius**2 - _norm(ball.center * ~support) ** 2
    return Ball(ball.center * support, room.clamp(min=0).sqrt()).project(y * support), room >= 0


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)
