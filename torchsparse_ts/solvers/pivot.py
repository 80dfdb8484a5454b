"""Solve a programme by pivots: repair the start, if there is one, then walk down the path of λ."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.solvers.arrays import Array, array, clamped, tensor
from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.programme import Programme
from torchsparse_ts.solvers.tableau import DELAYED, Tableau
from torchsparse_ts.solvers.tolerances import MIN_PIVOT, NEGLIGIBLE
from torchsparse_ts.solvers.variables import (
    LOWER,
    PIECE,
    SLOPE,
    UPPER,
    VALUE,
    WIDENING,
    WIDTH,
    excess,
    look_up,
    set_bounds,
    variables_at,
)
from torchsparse_ts.solvers.walk import Walk, few

# A batch whose tableaux may hold more numbers is solved in parts.
MAX_TABLEAUX = {"cpu": 2**24, "cuda": 2**27}


class Point(NamedTuple):
    """Any θ and u, (B, P), with b − Aθ and Aᵀu. Vertices near it are computed most accurately."""

    theta: Tensor
    residual: Tensor
    price: Tensor
    dual: Tensor


def pivot(programme: Programme, start: tuple[Tensor, Tensor] | None = None) -> Iterate:
    """Solve each problem at each λ, from the vertex nearest to `start` = (θ, u). Results have B·L rows."""
    b = programme.b
    count, size = b.shape
    part = max(1, MAX_TABLEAUX.get(b.device.type, 2**24) // (size * (size + 2 * DELAYED)))
    # A walk in NumPy leaves a tableau of its own, so problems that need several walks part before the first.
    n_parts = count if start and few(array(b)) else -(-count // part)
    if n_parts > 1:
        parts = [
            pivot(programme.take(index), start and (start[0][index], start[1][index]))
            for index in torch.arange(count, device=b.device).tensor_split(n_parts)
        ]
        return Iterate(*map(torch.cat, zip(*(vars(found).values() for found in parts), strict=True)))

    basis = Basis.near(programme.stack, *start) if start else Basis.empty(b)
    origin = None
    if start:
        theta, dual = start
        origin = Point(theta, b - programme.stack.times(theta), programme.stack.cross(dual), dual)
    return resume(Tableau(programme.stack, basis), variables_at(basis, b), programme, origin)


def resume(tableau: Tableau, variables: Array, programme: Programme, origin: Point | None) -> Iterate:
    """`pivot` from a vertex, which is θ = 0 if there is no `origin`. A batch of one is left at its last λ."""
    repairs = _repair(tableau, variables, programme, origin) if origin else 0
    variables[WIDTH] = look_up(variables, programme.cost, programme.lam)
    variables[WIDENING] = look_up(variables, torch.zeros_like(programme.b), programme.spread)
    variables[WIDENING, 0, :, 0] = 1.0  # so that the spare row reaches its bound at t = 0, not at 0 / 0
    set_bounds(variables)
    if origin:
        variables[SLOPE, 0] = tableau.times(variables[PIECE, 1] * variables[WIDENING, 1])
        variables[VALUE, 0] -= array(programme.margins)[:, :1] * variables[SLOPE, 0]

    walk = Walk(tableau, variables, programme.margins)
    walk.run()
    theta, dual = walk.recorded.flatten(1, 2)
    so_far = walk.steps_at.cummax(1).values + repairs
    n_iter = so_far.diff(prepend=torch.zeros_like(so_far[:, :1])).flatten()
    return Iterate(torch.hardshrink(theta, NEGLIGIBLE, out=theta), dual, n_iter, walk.infeasible.flatten())


def _repair(tableau: Tableau, variables: Array, programme: Programme, origin: Point) -> Tensor | int:
    """Bring the prices within bounds at the first λ, and before a path the values too. Count the pivots."""
    margins = programme.margins
    n_pivots: Tensor | int = 0
    first = programme.lam.addcmul(programme.spread, margins[:, :1])
    variables[WIDTH] = look_up(variables, programme.cost, first)
    set_bounds(variables)
    _set_values(tableau, variables, origin.theta, origin.residual, side=0)
    tableau.transpose()
    _set_values(tableau, variables, origin.price, origin.dual, side=1)
    beyond, rows = excess(variables), variables[:, 0]
    if mispriced := abs(beyond[1]).max() > MIN_PIVOT:
        # The dual's walk needs feasible values. Mirroring them in their bounds amounts to another b.
        rows[VALUE] = clamped(rows[VALUE] - 2 * beyond[0], rows[LOWER], rows[UPPER])
        flipped = array(tensor(variables).flip(1))
        n_pivots += _settle(tableau, flipped, margins)
        variables[:, [1, 0]] = flipped
    tableau.transpose()
    if mispriced:
        _set_values(tableau, variables, origin.theta, origin.residual, side=0)
    if margins.shape[1] > 1 and abs(excess(rows)).max() > MIN_PIVOT:
        n_pivots += _settle(tableau, variables, margins)
    return n_pivots


def _settle(tableau: Tableau, variables: Array, margins: Tensor) -> Tensor:
    """Pivot until the rows are within their bounds, and count the pivots, (B, 1)."""
    variables[SLOPE], variables[WIDENING] = 0.0, 1.0
    walk = Walk(tableau, variables, times=margins[:, :0])
    walk.run()
    return walk.n_pivots.unsqueeze(1)


def _set_values(tableau: Tableau, variables: Array, of_theta: Tensor, of_residual: Tensor, side: int) -> None:
    """Compute one side's free coordinates from the other's fixed ones, as a step from the given point."""
    origin, other = look_up(variables, of_theta, of_residual), variables[:, 1 - side]
    variables[VALUE, side] = origin[side] + tableau.times(other[PIECE] * other[WIDTH] - origin[1 - side])
