"""Solve problems whose matrices are small enough to store, by either method."""

import torch
from torch import Tensor

from torchsparse_ts.solvers.admm import admm
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.pivot import pivot
from torchsparse_ts.solvers.programme import Programme
from torchsparse_ts.solvers.scaling import Scaled
from torchsparse_ts.solvers.tolerances import MIN_SHORTFALL


def solve_stored(
    matrix: Tensor,
    b: Tensor,
    lam: Tensor,
    cost: Tensor,
    method: str,
    tol: float,
    start: tuple[Tensor, Tensor] | None,
    careful: bool,
) -> Iterate:
    """Solve at each of the L rows of `lam` (..., L, p), from `start` = (θ, u) if there is one.

    Only if `careful` are the answers checked here and finished by fresh pivots. ADMM always needs that.
    """
    scaled = Scaled(matrix, b, lam, cost)
    programme, n_levels = scaled.programme, lam.shape[-2]
    start = scaled.inward(*start) if start else None

    unrolled = programme.unrolled() if careful and n_levels > 1 else programme
    if method == "admm":
        starts = start and (start[0].repeat_interleave(n_levels, 0), start[1].repeat_interleave(n_levels, 0))
        found = admm(unrolled, tol, starts)
    else:
        found = pivot(programme.to(torch.float64), start and (start[0].double(), start[1].double()))
    found = Iterate(found.theta.to(b.dtype), found.dual.to(b.dtype), found.n_iter, found.infeasible)
    if careful:
        for warm in (True, False):
            _finish(unrolled, found, tol, warm)
    return scaled.outward(found)


def _finish(programme: Programme, found: Iterate, tol: float, warm: bool) -> None:
    """Pivot, with a fresh inverse, whatever is not yet a certified vertex. Pivots always use float64."""
    vertex = found.theta.count_nonzero(-1) == found.dual.count_nonzero(-1)
    solved = programme.solved_by(found.theta, found.dual, tol)
    index = (~(solved & vertex) if warm else ~solved).nonzero().squeeze(1)
    if not len(index):
        return
    rest = programme.take(index).to(torch.float64)
    theta, dual = (part[index].double().nan_to_num(0.0, 0.0, 0.0) for part in (found.theta, found.dual))
    again = pivot(rest, (theta, dual) if warm else None)
    found.theta[index], found.dual[index] = again.theta.to(found.theta.dtype), again.dual.to(found.dual.dtype)
    found.n_iter[index] += again.n_iter
    shortfall = ((rest.b - rest.stack.times(again.theta)).abs() - rest.lam).amax(1)
    found.infeasible[index] = again.infeasible & (shortfall > MIN_SHORTFALL)
