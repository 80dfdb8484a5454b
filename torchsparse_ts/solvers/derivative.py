"""The derivative of a Dantzig solution in A, b and λ, for autograd.

Let S be the support of θ, and T that of the dual u: the rows whose constraint binds. At a vertex,

    A[T, S] θ[S] = b[T] − λ[T] sign(u[T]),        A[T, S]ᵀ u[T] = sign(θ[S]).

A small change of the data leaves both sets as they are, so the derivative is that of these linear systems.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchsparse_ts.linalg.equilibration import equilibrate
from torchsparse_ts.linalg.rows import apply, place, take
from torchsparse_ts.solvers.certificate import Solution


def with_derivative(
    solution: Solution, block: Callable[[Tensor, Tensor], Tensor], b: Tensor, lam: Tensor
) -> Solution:
    """The same `solution`, whose θ and u are tied to the data for autograd.

    `block(rows, columns)` gives those entries of A. `b` and `lam` broadcast to θ.
    """
    if not solution.theta.numel():
        return solution
    pair = torch.stack(solution.pair).nan_to_num(0.0)
    columns, rows = index = pair.abs().topk(max(1, int(pair.count_nonzero(-1).max()))).indices
    column_signs, row_signs = take(pair, index).sign()
    binds = row_signs != 0
    system = block(rows, columns).where(binds.unsqueeze(-1) & (column_signs != 0).unsqueeze(-2), 0.0)
    # Padding, and a degenerate vertex, make the system singular. Scaling keeps its rank free of units.
    left, right = equilibrate(system.detach()).unbind(-2)
    scale = left.unsqueeze(-1) * right.unsqueeze(-2)
    inverse = torch.linalg.pinv(system * scale) * scale.mT
    bounds = take(b.expand_as(solution.theta), rows) - take(lam.expand_as(solution.theta), rows) * row_signs
    theta = place(apply(inverse, bounds.where(binds, 0.0)), columns, pair.shape[-1])
    dual = place(apply(inverse.mT, column_signs), rows, pair.shape[-1])
    # The values stay the certified ones.
    return replace(
        solution, theta=solution.theta + (theta - theta.detach()), dual=solution.dual + (dual - dual.detach())
    )
