"""One path on a wide X, on a CPU.

Deep in a path the support holds hundreds of columns, so that the rounds of `working_set.py`, which start
afresh, cost as much as the pivots. Here one tableau follows the path, and X is read as seldom as possible.
"""

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.solvers.arrays import array
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.growing_set import GrowingSet
from torchsparse_ts.solvers.kernels import empty, product, zeros
from torchsparse_ts.solvers.matrix import Gram, level_products, spanning
from torchsparse_ts.solvers.rows import take
from torchsparse_ts.solvers.working_set import MAX_WORKING_SET, leading

# The pilot solves on this many columns, and is trusted while its support is this share of them.
PILOT, PILOT_SUPPORT = 64, 16
# Before a new λ, the set gains the most urgent columns: at least this many, or this many per coefficient.
LEAST_CANDIDATES, CANDIDATES_PER_COEFFICIENT = 96, 1.5
# Columns added with the violated ones before a λ is tried again.
NEAR_MISSES = 24
# Checks on the way read a copy of this many columns per row, if X has this many times more.
POOL_PER_ROW, POOL_PAYS = 3, 4


def suits(matrix: Gram, b: Tensor, lams: Tensor) -> bool:
    """Whether this is one problem with a stored X, equal weights and several λ, the last of which binds."""
    if not (
        isinstance(array(b), np.ndarray)
        and b.numel() == b.shape[-1]
        and lams.shape[-2] > 1
        and matrix.weight.stride(-1) == 0
    ):
        return False
    return matrix.rows.is_stored and bool(0 < lams[..., -1, 0] < b.abs().max())


def wide_path(matrix: Gram, b: Tensor, lams: Tensor, tol: float) -> tuple[Iterate, tuple[Tensor, Tensor]]:
    """As `solve_on_working_sets`, but a λ may be left unsolved if its answer lies outside the pool."""
    shape, (n, p) = lams.shape, matrix.rows.sources[0].shape[-2:]
    X, b = matrix.rows.sources[0].view(n, p), b.flatten()
    levels = lams[..., 0].flatten().clamp_max(b.abs().max()).double().numpy()
    outlook = _pilot(X, b, levels)
    if POOL_PAYS * POOL_PER_ROW * n > p:
        answers, n_iter = _follow(X, b, levels, outlook, tol)
        pairs, products = answers.view(2, 2, *shape)
    else:
        best = outlook.topk(POOL_PER_ROW * n, sorted=False)
        pool = best.indices.sort().values
        copy = torch.gather(X, 1, pool.expand(n, -1), out=empty((n, len(pool)), X))
        # Below this λ, columns outside the pool are sure to matter.
        answers, n_iter = _follow(
            copy, b[pool], levels.clip(min=float(best.values.min())), outlook[pool], tol
        )
        pairs = zeros((2, len(levels), p), b).index_copy_(2, pool, answers[:2]).view(2, *shape)
        products = level_products(matrix, pairs[0], pairs[1])
    n_iter = n_iter.view(shape[:-1])
    return Iterate(pairs[0], pairs[1], n_iter, torch.zeros_like(n_iter).bool()), (products[0], products[1])


def _pilot(X: Tensor, b: Tensor, levels: np.ndarray) -> Tensor:
    """The size of each residual at the last λ if only a few leading columns entered; infinite for those."""
    columns = GrowingSet(X, b, PILOT)
    columns.add(b.abs().topk(min(PILOT, len(b))).indices.numpy())
    path = columns.solve(levels)[0][0]
    theta = path[max(0, leading(path.count_nonzero(1) <= PILOT_SUPPORT) - 1)]
    index, signs = torch.from_numpy(columns.index)[theta != 0], theta[theta != 0].sign().to(b.dtype)
    chosen = take(X, index)
    fitted = chosen @ (torch.linalg.pinv(chosen.T @ chosen, hermitian=True) @ (b[index] - levels[-1] * signs))
    return (b - fitted @ X).abs_().index_fill_(0, index, torch.inf)


def _follow(X: Tensor, b: Tensor, levels: np.ndarray, outlook: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """θ, u, Aθ and Aᵀu, (4, L, p), and the numbers of pivots."""
    limit = min(len(b), MAX_WORKING_SET)
    columns, answers = GrowingSet(X, b, limit), zeros((4, len(levels), len(b)), b)
    n_iter = b.new_zeros(len(levels), dtype=torch.long)
    residual, price, level, stop, support = outlook.numpy().copy(), np.zeros(len(b)), 0, 0, PILOT_SUPPORT
    while level < len(levels):
        # A λ that has just failed is repaired on the way to the next.
        advance = stop <= level + 1 and stop < len(levels)
        urgency = np.maximum(residual / levels[level if stop else -1], price)
        size = min(support + max(LEAST_CANDIDATES, int(CANDIDATES_PER_COEFFICIENT * support)), len(b))
        bar = np.partition(urgency, -size)[-size] if advance else 1.0
        urgency[columns.index] = -1.0
        count = min(
            int((urgency >= bar).sum()) + NEAR_MISSES * (level < stop), size, limit - len(columns.index)
        )
        if count:
            columns.add(np.sort(np.argpartition(-urgency, count - 1)[:count]))
        if advance:
            residual[columns.index] = 0.0
            stop = max(stop + 1, int((levels >= residual.max()).sum()))

        pairs, pivots = columns.solve(levels[level:stop])
        vectors, mixtures = spanning(pairs.flatten(0, 1))
        images = product(mixtures.to(X.dtype), columns.times(vectors)).view(2, stop - level, -1)
        answers.numpy()[:2, level:stop, columns.index], answers[2:, level:stop] = pairs.numpy(), images
        n_iter[level:stop] += pivots

        residuals, prices = np.abs(b.numpy() - images[0].numpy()), np.abs(images[1].numpy())
        outside = np.maximum(residuals / levels[level:stop, None], prices)
        outside[:, columns.index] = 0.0
        settled = int(((outside.max(1) <= 1 + tol) | (len(columns.index) == limit)).cumprod().sum())
        latest = min(settled, len(outside) - 1)
        residual, price, support = residuals[latest], prices[latest], int(pairs[0, latest].count_nonzero())
        level += settled
    return answers, n_iter
