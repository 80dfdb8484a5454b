"""Solve problems whose matrices are stored, by either method."""

from torch import Tensor

from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.solvers.admm.driver import admm
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.pivots.batch import pivot
from torchsparse_ts.solvers.problems import Pair, Problems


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
    problems, (*batch, _, p) = Problems.of(matrix, b, lams, cost), lams.shape
    start = start and (start[0].expand(*batch, p).reshape(-1, p), start[1].expand(*batch, p).reshape(-1, p))
    if method == "admm":
        flat, unsolved = admm(problems, tol, start)
        _pivot_again(problems, flat, unsolved, warm=True)
    else:
        flat = pivot(problems, start)
    found = Iterate(*(part.view(*batch, *part.shape[1:]) for part in vars(flat).values()))
    for warm in (True, False, True) if careful else ():
        holds = found.certificate(b, lams, cost).holds(tol)
        _pivot_again(problems, flat, (~holds).flatten().nonzero().squeeze(1), warm)
    return found


def _pivot_again(problems: Problems, found: Iterate, index: Tensor, warm: bool) -> None:
    """Overwrite these of the B·L answers in `found`."""
    if not len(index):
        return
    olds = [part.view(-1, 1, *part.shape[2:]) for part in vars(found).values()]
    theta, dual = (part[index, 0].nan_to_num(0.0, 0.0, 0.0) for part in olds[:2])
    again = pivot(problems.singly(index), (theta, dual) if warm else None)
    again.n_iter.add_(olds[4][index])
    for old, new in zip(olds, vars(again).values(), strict=True):
        old.index_copy_(0, index, new)
