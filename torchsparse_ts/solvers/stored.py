"""Solve problems whose matrices are stored, by either method."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.devices import free_numbers
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.linalg.nested import changed
from torchsparse_ts.solvers.admm.driver import admm
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.pivots.batch import pivot
from torchsparse_ts.solvers.problems import Pair, Problems

# For each problem and λ, ADMM holds about this many vectors, and blocks for its vertex.
ADMM_VECTORS, ADMM_BLOCKS, USUAL_SUPPORT = 60, 5, 64


def solve_stored(
    matrix: Dense,
    b: Tensor,
    lams: Tensor,
    cost: Tensor,
    method: str,
    tol: float,
    start: Pair | None,
    careful: bool,
) -> Iterate:
    """Solve at each of the L rows of `lams` (..., L, p), from `start` = (θ, u) if there is one.

    If `careful`, answers that are not certified are pivoted again with a fresh inverse: from where they
    stand, then from zero, and from where that ends, which removes the rounding of its long walk.
    """
    problems = Problems.of(matrix, b, lams, cost)
    (*batch, _, p) = lams.shape
    start = start and (start[0].expand(*batch, p).reshape(-1, p), start[1].expand(*batch, p).reshape(-1, p))
    flat = _iterated(problems, tol, start) if method == "admm" else pivot(problems, start)
    found = changed(flat, lambda part, _: part.view(*batch, *part.shape[1:]))
    for warm in (True, False, True) if careful else ():
        holds = found.certificate(b, lams, cost).holds(tol)
        _pivot_again(problems, flat, (~holds).flatten().nonzero().squeeze(1), warm)
    return found


def _iterated(problems: Problems, tol: float, start: Pair | None) -> Iterate:
    """The answers of ADMM, and of pivots for what it leaves. A batch too large for the GPU is halved."""
    b = problems.b
    p = problems.b.shape[-1]
    need = problems.lams.numel() * (ADMM_VECTORS + ADMM_BLOCKS * min(p, USUAL_SUPPORT))
    if len(b) == 1 or need <= free_numbers(b.device):
        try:
            found, unsolved = admm(problems, tol, start)
            _pivot_again(problems, found, unsolved, warm=True)
            return found
        except torch.OutOfMemoryError:
            if len(b) == 1:
                raise
    index, halves = zip(*problems.halves(), strict=True)
    parts = (
        _iterated(half, tol, start and (start[0][at], start[1][at]))
        for at, half in zip(index, halves, strict=True)
    )
    back = torch.cat(index).argsort()
    return Iterate(
        *(torch.cat(each)[back] for each in zip(*(vars(part).values() for part in parts), strict=True))
    )


def _pivot_again(problems: Problems, found: Iterate, index: Tensor, warm: bool) -> None:
    """Overwrite the answers at `index`, among the B·L in `found`, by pivoting from them if `warm`."""
    if not len(index):
        return
    olds = [part.view(-1, 1, *part.shape[2:]) for part in vars(found).values()]
    theta, dual = (part[index, 0].nan_to_num(0.0, 0.0, 0.0) for part in olds[:2])
    again = pivot(problems.singly(index), (theta, dual) if warm else None)
    again.n_iter.add_(olds[4][index])
    for old, new in zip(olds, vars(again).values(), strict=True):
        old.index_copy_(0, index, new)
