"""Working sets: solve on a few rows and columns, check all of them, add the worst, repeat."""

import math

import torch
from torch import Tensor

from torchsparse_ts.linalg.matrix import Matrix, level_products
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
) -> tuple[Iterate, tuple[Tensor, Tensor]]:
    """Follow `lams` (..., L, p) from `start`. Also return Aθ and Aᵀu, which the certificate needs.

    A round solves every next λ that the rows left out already meet, and checks them in one pass.
    """
    (n_levels, p), floor = lams.shape[-2:], row_floor(b)
    limit, least_growth = min(p, MAX_WORKING_SET), max(MIN_GROWTH, math.isqrt(CHEAP_BLOCKS * p // b.numel()))
    pair = start or (torch.zeros_like(b), torch.zeros_like(b))
    products = matrix.products(*pair) if start else pair
    answers = [b.new_empty(lams.shape) for _ in range(4)]  # θ, u and their products
    n_iter = torch.zeros_like(lams[..., 0], dtype=torch.long)
    infeasible, chosen, level, stuck = n_iter.bool(), torch.zeros_like(b, dtype=torch.bool), 0, False
    while level < n_levels:
        excess = certify(b, lams[..., level, :], cost, floor, pair, products).excess
        chosen = chosen | (pair[0] != 0) | (pair[1] != 0)
        held, support = (int(part.count_nonzero(-1).max()) for part in (chosen, pair[0]))
        size = min(held + max(least_growth, held if stuck else support), limit)
        index = excess.masked_fill(chosen, torch.inf).topk(size, sorted=False).indices.sort().values
        chosen = chosen.scatter(-1, index, True)
        left_out = (b - products[0]).abs_().masked_fill_(chosen, 0.0).unsqueeze(-2)
        span = slice(level, level + 1 + leading((left_out <= lams[..., level + 1 :, :]).all(-1)))

        wide = index.unsqueeze(-2)
        vectors = take(b, index), take(lams[..., span, :], wide), take(cost, index)
        warm = (take(pair[0], index), take(pair[1], index)) if support else None
        found = solve_stored(matrix.block(index, index), *vectors, method, tol, warm, careful)
        pairs = place(found.theta, wide, p), place(found.dual, wide, p)
        images = level_products(matrix, *pairs)
        for answer, part in zip(answers, (*pairs, *images), strict=True):
            answer[..., span, :] = part
        n_iter[..., span] += found.n_iter
        infeasible[..., span] = found.infeasible & (size == p)

        # More rows and columns help only where one of them is violated, or may restore feasibility.
        per_level = b.unsqueeze(-2), lams[..., span, :], cost.unsqueeze(-2), floor.unsqueeze(-2)
        outside = certify(*per_level, pairs, images).excess.masked_fill_(chosen.unsqueeze(-2), 0.0).amax(-1)
        settled = leading(((outside <= tol) & ~found.infeasible) | (size == limit))
        level, stuck = level + settled, bool(found.infeasible.any())
        theta, dual, image, coimage = (answer[..., min(level, span.stop - 1), :] for answer in answers)
        pair, products = (theta, dual), (image, coimage)
        if settled:
            chosen = torch.zeros_like(chosen)
    return Iterate(answers[0], answers[1], n_iter, infeasible), (answers[2], answers[3])


def leading(holds: Tensor) -> int:
    """For how many levels in a row `holds` (..., L) is true of every problem."""
    return int(holds.movedim(-1, 0).unsqueeze(-1).flatten(1).all(1).cumprod(0).sum())
