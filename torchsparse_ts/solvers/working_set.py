"""Working sets: solve on a few rows and columns, check all of them, add the worst, repeat."""

import torch
from torch import Tensor

from torchsparse_ts.solvers.certificate import Iterate, certify, row_floor
from torchsparse_ts.solvers.matrix import Matrix
from torchsparse_ts.solvers.rows import place, take
from torchsparse_ts.solvers.stored import solve_stored

MIN_GROWTH = 24
# A problem whose solution needs more is not sparse, and ends unfinished: its block would take 512 MB.
MAX_WORKING_SET = 8192


def solve_on_working_sets(
    matrix: Matrix,
    b: Tensor,
    lams: Tensor,
    cost: Tensor,
    method: str,
    tol: float,
    start: tuple[Tensor, Tensor],
) -> tuple[Iterate, tuple[Tensor, Tensor]]:
    """Follow `lams` (..., L, p) from `start`. Also return Aθ and Aᵀu, which the certificate needs."""
    pair, floor, levels = start, row_floor(b), []
    products = matrix.products(*pair) if start[0].any() or start[1].any() else pair
    for lam in lams.unbind(-2):
        found, products = _solve_level(matrix, b, lam, cost, floor, method, tol, pair, products)
        pair = found.theta, found.dual
        levels.append((*vars(found).values(), *products))
    theta, dual, n_iter, infeasible, image, coimage = (
        torch.stack(parts, b.ndim - 1) for parts in zip(*levels, strict=True)
    )
    return Iterate(theta, dual, n_iter, infeasible), (image, coimage)


def _solve_level(
    matrix: Matrix,
    b: Tensor,
    lam: Tensor,
    cost: Tensor,
    floor: Tensor,
    method: str,
    tol: float,
    pair: tuple[Tensor, Tensor],
    products: tuple[Tensor, Tensor],
) -> tuple[Iterate, tuple[Tensor, Tensor]]:
    p = b.shape[-1]
    chosen = (pair[0] != 0) | (pair[1] != 0)
    n_iter = torch.zeros_like(b[..., 0], dtype=torch.long)
    infeasible, size = n_iter.bool(), 0
    while size < min(p, MAX_WORKING_SET):
        certificate = certify(b, lam, cost, floor, pair, products)
        excess = torch.maximum(certificate.row_excess, certificate.column_excess).nan_to_num(-1.0)
        unsolved = ~certificate.holds(tol)
        if size:
            # More rows and columns help only where one of them is violated, or may restore feasibility.
            unsolved &= infeasible | ((excess > tol) & ~chosen).any(-1)
        if not unsolved.any():
            break
        held = int(chosen.count_nonzero(-1).max())
        growth = held if infeasible.any() else int((pair[0] != 0).count_nonzero(-1).max())
        size = min(held + max(MIN_GROWTH, growth), p, MAX_WORKING_SET)
        index = excess.masked_fill(chosen, torch.inf).topk(size, sorted=False).indices.sort().values
        chosen = chosen.scatter(-1, index, True)
        vectors = take(b, index), take(lam, index).unsqueeze(-2), take(cost, index)
        start = take(pair[0], index), take(pair[1], index)
        found = solve_stored(matrix.block(index, index), *vectors, method, tol, start)
        pair = place(found.theta[..., 0, :], index, p), place(found.dual[..., 0, :], index, p)
        n_iter, infeasible = n_iter + found.n_iter[..., 0], found.infeasible[..., 0]
        products = matrix.products(*pair)
    return Iterate(*pair, n_iter, infeasible & (size == p)), products
