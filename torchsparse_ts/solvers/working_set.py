"""Working sets: solve on a few rows and columns, check all of them, add the worst, repeat."""

import math

import torch
from torch import Tensor

from torchsparse_ts.linalg.matrix import Dense, Matrix, level_products
from torchsparse_ts.linalg.nested import Remainder
from torchsparse_ts.linalg.rows import place, take
from torchsparse_ts.solvers.certificate import Iterate, certify, row_floor
from torchsparse_ts.solvers.stored import solve_stored

MIN_GROWTH = 12
# Blocks that hold this many numbers in all cost little beside a round's check, so few problems grow faster.
CHEAP_BLOCKS = 2**14
# A problem whose solution needs more is not sparse, and ends unfinished: its block would take 512 MB.
MAX_WORKING_SET = 8192


def solve_on_working_sets(
    matrix: Matrix,
    b: Tensor,
    lams: Tensor,
    cost: Tensor,
    method: str,
    tol: float,
    start: tuple[Tensor, Tensor] | None,
    careful: bool,
    chosen: Tensor | None = None,
) -> Iterate:
    """Follow `lams` (..., L, p) from `start`.

    A round solves every next λ that the rows left out already meet, and checks them in one pass.
    The first set holds the `chosen` indices.
    """
    n_levels, p = lams.shape[-2:]
    floor = row_floor(b, lams[..., -1, :])
    limit = min(p, MAX_WORKING_SET)
    least_growth = max(MIN_GROWTH, math.isqrt(CHEAP_BLOCKS * p // b.numel()))
    pair = start or (torch.zeros_like(b), torch.zeros_like(b))
    products = matrix.products(*pair) if start else pair
    n_iter = torch.zeros_like(lams[..., 0], dtype=torch.long)
    theta, dual, image, coimage = (b.new_empty(lams.shape) for _ in range(4))
    answers = Iterate(theta, dual, image, coimage, n_iter, n_iter.bool())
    chosen = torch.zeros_like(b, dtype=torch.bool) if chosen is None else chosen
    level = 0
    stuck = False
    while level < n_levels:
        excess = certify(b, lams[..., level, :], cost, floor, pair, products).excess
        chosen = chosen | (pair[0] != 0) | (pair[1] != 0)
        held, support = torch.stack([chosen, pair[0] != 0]).sum(-1).view(2, -1).amax(1).tolist()
        size = min(held + max(least_growth, held if stuck else support), limit)
        index = excess.masked_fill(chosen, torch.inf).topk(size, sorted=False).indices.sort().values
        chosen = chosen.scatter(-1, index, True)
        left_out = (b - products[0]).abs_().masked_fill_(chosen, 0.0).unsqueeze(-2)
        span = slice(level, level + 1 + leading((left_out <= lams[..., level + 1 :, :]).all(-1)))

        wide = index.unsqueeze(-2)
        vectors = take(b, index), take(lams[..., span, :], wide), take(cost, index)
        warm = (take(pair[0], index), take(pair[1], index)) if support else None
        found = solve_stored(Dense(matrix.block(index, index)), *vectors, method, tol, warm, careful)
        pairs = place(found.theta, wide, p), place(found.dual, wide, p)
        whole = Iterate(*pairs, *level_products(matrix, *pairs), found.n_iter, found.infeasible & (size == p))
        answers.overwrite(span, whole)

        # More rows and columns help only where one of them is violated, or may restore feasibility.
        excess = whole.certificate(b, lams[..., span, :], cost).excess
        outside = excess.masked_fill_(chosen.unsqueeze(-2), 0.0).amax(-1)
        finished = ((outside <= tol) & ~found.infeasible) | (size == limit)
        settled = leading(finished)
        level += settled
        stuck = level < span.stop and bool(found.infeasible.any())
        last = min(level, span.stop - 1)
        pair = (theta[..., last, :], dual[..., last, :])
        products = (image[..., last, :], coimage[..., last, :])
        if settled:
            chosen = torch.zeros_like(chosen)
        elif n_levels == 1 and not stuck and (rest := Remainder.of(~finished)):
            matrix, b, cost, pair, chosen = rest.take((matrix, b, cost, pair, chosen))
            end = solve_on_working_sets(matrix, b, lams[rest.index], cost, method, tol, pair, careful, chosen)
            end.n_iter.add_(n_iter[rest.index])
            for whole_part, part in zip(vars(answers).values(), vars(end).values(), strict=True):
                whole_part[rest.index] = part
            break
    return answers


def leading(holds: Tensor) -> int:
    """For how many levels in a row `holds` (..., L) is true of every problem."""
    if not holds.shape[-1]:
        return 0
    return [*holds.reshape(-1, holds.shape[-1]).all(0).tolist(), False].index(False)
