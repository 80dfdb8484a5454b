"""Working sets: solve on a few rows and columns, check all of them, add the worst, repeat."""

import math

import torch
from torch import Tensor

from torchsparse_ts.solvers.certificate import Iterate, certify, row_floor
from torchsparse_ts.solvers.kernels import empty
from torchsparse_ts.solvers.matrix import Gram, Matrix, level_products
from torchsparse_ts.solvers.rows import place, take
from torchsparse_ts.solvers.stored import solve_stored

MIN_GROWTH = 12
# Blocks that hold this many numbers in all cost little beside a round's check, so few problems grow faster.
CHEAP_BLOCKS = 2**14
# A problem whose solution needs more is not sparse, and ends unfinished: its block would take 512 MB.
MAX_WORKING_SET = 8192
# Candidates per coefficient of the support, in a round that goes on to a new λ.
PATH_GROWTH = 2.0
# Prices move further than residuals from one λ to the next, so they count as this much nearer their bound.
PRICE_LEAD = 0.15
# A first set that is this many times its support has probably missed nothing.
ROOMY = 8
POOL_PER_ROW = 3
POOL_SHARE = 4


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
    answers = empty((4, *lams.shape), b)  # θ, u and their products
    n_iter = torch.zeros_like(lams[..., 0], dtype=torch.long)
    infeasible, chosen, level, stuck = n_iter.bool(), torch.zeros_like(b, dtype=torch.bool), 0, False
    pool = POOL_PER_ROW * matrix.rows.n_rows if isinstance(matrix, Gram) and b.numel() == p else p
    pooled, reached = POOL_SHARE * pool > p, 0
    while level < n_levels:
        ahead = min(level + 1 + (reached == level + 1), n_levels)
        residual = b - products[0]
        if ahead > reached:
            chosen = torch.zeros_like(chosen)
        chosen = chosen | (pair[0] != 0) | (pair[1] != 0)
        held, support = (int(part.count_nonzero(-1).max()) for part in (chosen, pair[0]))
        growth = held if stuck else int(PATH_GROWTH * support) if ahead > reached and level else support
        size = min(held + max(least_growth, growth), limit)
        in_pool = not pooled and 2 <= level <= n_levels - 2
        if in_pool:
            last, before = lams[..., level - 1, :], lams[..., level - 2, :]
            slope = (answers[2, ..., level - 1, :] - answers[2, ..., level - 2, :]) / (last - before)
            residual = b - answers[2, ..., level - 1, :] - slope * (lams[..., -1, :] - last)
            size, ahead, pooled = pool, n_levels, True
        urgency = torch.maximum(
            residual.abs_() / torch.maximum(lams[..., ahead - 1, :], floor),
            products[1].abs() / cost + PRICE_LEAD,
        ).nan_to_num_(0.0)
        index = urgency.masked_fill_(chosen, torch.inf).topk(size, sorted=False).indices.sort().values
        chosen = chosen.scatter(-1, index, True)
        left_out = residual.masked_fill_(chosen, 0.0).unsqueeze(-2)
        reached = ahead + _leading((left_out <= lams[..., ahead:, :]).all(-1))
        span = slice(level, reached if level or support else n_levels)

        wide = index.unsqueeze(-2)
        vectors = take(b, index), take(lams[..., span, :], wide), take(cost, index)
        warm = (take(pair[0], index), take(pair[1], index)) if support else None
        if in_pool:
            found = solve_on_working_sets(matrix.restricted(index), *vectors, method, tol, warm, careful)[0]
        else:
            found = solve_stored(matrix.block(index, index), *vectors, method, tol, warm, careful)
        if span.stop > reached:
            reached = max(reached, _leading(ROOMY * found.theta.count_nonzero(-1) <= size))
            span = slice(0, reached)
            found = Iterate(
                found.theta[..., span, :],
                found.dual[..., span, :],
                found.n_iter[..., span],
                found.infeasible[..., span],
            )
        pairs = place(found.theta, wide, p), place(found.dual, wide, p)
        images = level_products(matrix, *pairs)
        for answer, part in zip(answers, (*pairs, *images), strict=True):
            answer[..., span, :] = part
        n_iter[..., span] += found.n_iter
        infeasible[..., span] = found.infeasible & (size == p)

        # More rows and columns help only where one of them is violated, or may restore feasibility.
        per_level = b.unsqueeze(-2), lams[..., span, :], cost.unsqueeze(-2), floor.unsqueeze(-2)
        outside = certify(*per_level, pairs, images).excess.masked_fill_(chosen.unsqueeze(-2), 0.0).amax(-1)
        settled = _leading(((outside <= tol) & ~found.infeasible) | (size == limit))
        level, stuck = level + settled, bool(found.infeasible.any())
        theta, dual, image, coimage = answers[..., min(level, span.stop - 1), :]
        pair, products = (theta, dual), (image, coimage)
        if settled:
            chosen = torch.zeros_like(chosen)
    return Iterate(answers[0], answers[1], n_iter, infeasible), (answers[2], answers[3])


def _leading(holds: Tensor) -> int:
    """For how many levels in a row `holds` (..., L) is true of every problem."""
    return int(holds.movedim(-1, 0).unsqueeze(-1).flatten(1).all(1).cumprod(0).sum())
