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

# The pilot solves on this many columns, and is trusted up to a support of this many.
PILOT, PILOT_SUPPORT = 64, 16
# Before a new λ, the set must hold the most urgent columns: at least this many, or this many per coefficient.
LEAST_CANDIDATES, CANDIDATES_PER_COEFFICIENT = 96, 1.5
# Columns added with the violated ones before a λ is tried again.
NEAR_MISSES = 24
# Checks on the way read a pool of this many columns per row of X, if X is this many times as wide as that.
POOL_PER_ROW, POOL_PAYS = 3, 4


def suits(matrix: Gram, b: Tensor, lams: Tensor) -> bool:
    """Whether this is one problem with a stored X, equal weights and several λ, the last of which binds."""
    one_path = isinstance(array(b), np.ndarray) and b.numel() == b.shape[-1] and lams.shape[-2] > 1
    plain = matrix.rows.is_stored and matrix.weight.stride(-1) == 0
    return one_path and plain and bool(0 < lams[..., -1, 0] < b.abs().max())


def wide_path(matrix: Gram, b: Tensor, lams: Tensor, tol: float) -> tuple[Iterate, tuple[Tensor, Tensor]]:
    """As `solve_on_working_sets`, but a λ is left unsolved if its answer lies outside the pool."""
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
        levels = levels.clip(min=float(best.values.min()))
        answers, n_iter = _follow(copy, b[pool], levels, outlook[pool], tol)
        pairs = zeros((2, len(levels), p), b).index_copy_(2, pool, answers[:2]).view(2, *shape)
        products = level_products(matrix, pairs[0], pairs[1])
    n_iter = n_iter.view(shape[:-1])
    return Iterate(pairs[0], pairs[1], n_iter, torch.zeros_like(n_iter).bool()), (products[0], products[1])


def _pilot(X: Tensor, b: Tensor, levels: np.ndarray) -> Tensor:
    """The size of each residual at the last λ if only a few leading columns entered; infinite for those."""
    columns = GrowingSet(X, b, PILOT)
    columns.add(b.abs().topk(min(PILOT, len(b))).indices.numpy())
    path = columns.solve(levels)[0][0].nan_to_num(0.0)
    theta = path[max(0, leading(path.count_nonzero(1) <= PILOT_SUPPORT) - 1)]
    index, signs = torch.from_numpy(columns.index)[theta != 0], theta[theta != 0].sign().to(b.dtype)
    chosen = take(X, index)
    coefficients = torch.linalg.solve_ex(chosen.T @ chosen, b[index] - levels[-1] * signs).result
    return (b - chosen @ coefficients @ X).abs_().nan_to_num_(0.0).index_fill_(0, index, torch.inf)


def _follow(X: Tensor, b: Tensor, levels: np.ndarray, outlook: Tensor, tol: float) -> tuple[Tensor, Tensor]:
    """θ, u, Aθ and Aᵀu, (4, L, p), and the numbers of pivots. Each round solves `levels[level:stop]`."""
    columns = GrowingSet(X, b, min(len(b), MAX_WORKING_SET))
    answers, n_iter = zeros((4, len(levels), len(b)), b), b.new_zeros(len(levels), dtype=torch.long)
    residual, price, support = outlook.numpy().copy(), np.zeros(len(b)), PILOT_SUPPORT
    level = stop = 0
    while level < len(levels):
        # If only a round's last λ failed, it is repaired on the way to the next.
        failed, advance = level < stop, level >= stop - 1 and stop < len(levels)
        urgency = np.maximum(residual / levels[level if stop else -1], price)
        _add_urgent(columns, urgency, support, failed, advance)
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
        settled = int((~(outside.max(1) > 1 + tol) | (columns.room == 0)).cumprod().sum())
        latest = min(settled, len(outside) - 1)
        residual, price, support = residuals[latest], prices[latest], int(pairs[0, latest].count_nonzero())
        level += settled
    return answers, n_iter


def _add_urgent(columns: GrowingSet, urgency: np.ndarray, support: int, failed: bool, advance: bool) -> None:
    """Add the candidates for the next λ, or else the violated columns, whose `urgency` is above 1."""
    size = min(support + max(LEAST_CANDIDATES, int(CANDIDATES_PER_COEFFICIENT * support)), len(urgency))
    bar = np.partition(urgency, -size)[-size] if advance else 1.0
    urgency[columns.index] = -1.0
    if count := min(int((urgency >= bar).sum()) + NEAR_MISSES * failed, size, columns.room):
        columns.add(np.sort(np.argpartition(-urgency, count - 1)[:count]))
