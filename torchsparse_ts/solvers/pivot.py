"""Solve a programme by pivots: repair the start, if there is one, then walk down the path of λ."""

import torch
from torch import Tensor

from torchsparse_ts.solvers.basis import MIN_PIVOT, NEGLIGIBLE, Basis
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.kernels import Array, array, clamped
from torchsparse_ts.solvers.programme import Programme
from torchsparse_ts.solvers.tableau import DELAYED, Tableau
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
    return resume(Tableau(programme.stack, basis), variables_at(basis, b), programme, warm=bool(start))


def resume(tableau: Tableau, variables: Array, programme: Programme, warm: bool) -> Iterate:
    """`pivot` from a vertex, which is θ = 0 unless `warm`. A batch of one is left at its last λ."""
    repairs = _repair(tableau, variables, programme) if warm else 0
    variables[WIDTH] = look_up(variables, programme.cost, programme.lam)
    variables[WIDENING] = look_up(variables, None, programme.spread)
    variables[WIDENING, 0, :, 0] = 1.0  # so that the spare row reaches its bound at t = 0, not at 0 / 0
    set_bounds(variables)
    if warm:
        variables[SLOPE, 0] = tableau.times(variables[PIECE, 1] * variables[WIDENING, 1])
        variables[VALUE, 0] -= array(programme.margins)[:, :1] * variables[SLOPE, 0]

    walk = Walk(tableau, variables, programme.margins)
    walk.run()
    theta, dual = walk.recorded.flatten(1, 2)
    so_far = walk.steps_at.cummax(1).values + repairs
    n_iter = so_far.diff(prepend=torch.zeros_like(so_far[:, :1])).flatten()
    return Iterate(torch.hardshrink(theta, NEGLIGIBLE, out=theta), dual, n_iter, walk.infeasible.flatten())


def _repair(tableau: Tableau, variables: Array, programme: Programme) -> Tensor | int:
    """Bring the prices within bounds at the first λ, and before a path the values too. Count the pivots."""
    margins = programme.margins
    n_pivots: Tensor | int = 0
    variables[WIDTH] = look_up(
        variables, programme.cost, programme.lam.addcmul(programme.spread, margins[:, :1])
    )
    set_bounds(variables)
    _set_values(tableau, variables, programme.b)
    tableau.transpose()
    variables[VALUE, 1] = tableau.times(variables[PIECE, 0] * variables[WIDTH, 0])
    beyond, rows = excess(variables), variables[:, 0]
    if mispriced := abs(beyond[1]).max() > MIN_PIVOT:
        # The dual's walk needs feasible values. Mirroring them in their bounds amounts to another b.
        rows[VALUE] = clamped(rows[VALUE] - 2 * beyond[0], rows[LOWER], rows[UPPER])
        flipped = variables[:, [1, 0]]
        n_pivots += _settle(tableau, flipped, margins)
        variables[:, [1, 0]] = flipped
    tableau.transpose()
    if mispriced:
        _set_values(tableau, variables, programme.b)
    if margins.shape[1] > 1 and abs(excess(rows)).max() > MIN_PIVOT:
        n_pivots += _settle(tableau, variables, margins)
    return n_pivots


def _settle(tableau: Tableau, variables: Array, margins: Tensor) -> Tensor:
    """Pivot until the rows are within their bounds, and count the pivots, (B, 1)."""
    variables[SLOPE], variables[WIDENING] = 0.0, 1.0
    walk = Walk(tableau, variables, times=margins[:, :0])
    walk.run()
    return walk.n_pivots.unsqueeze(1)


def _set_values(tableau: Tableau, variables: Array, b: Tensor) -> None:
    """Compute the basic values from the others, starting at θ = 0 and r = b."""
    origin = look_up(variables, None, b)
    variables[VALUE, 0] = origin[0] + tableau.times(variables[PIECE, 1] * variables[WIDTH, 1] - origin[1])
