"""One path on a wide X, on a CPU.

Deep in a path the support holds hundreds of columns, so that the rounds of `working_set.py`, which start
afresh, cost as much as the pivots. Here one vertex follows the path, and X is read as seldom as possible.
"""

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import empty, zeros
from torchsparse_ts.linalg.matrix import Gram
from torchsparse_ts.linalg.rows import take
from torchsparse_ts.solvers.certificate import FLOOR, Iterate
from torchsparse_ts.solvers.growing_set import GrowingSet
from torchsparse_ts.solvers.working_set import MAX_WORKING_SET, leading

# The pilot solves on this many columns, and is trusted up to a support of this many.
PILOT, PILOT_SUPPORT = 64, 16
# Before a new λ, the set must hold the most urgent columns: at least this many, or this many per coefficient.
LEAST_CANDIDATES, CANDIDATES_PER_COEFFICIENT = 96, 1.5
# Columns added with the violated ones before a λ is tried again.
NEAR_MISSES = 24
# Checks on the way read a pool of this many columns per row of X, if X is this many times as wide as that.
POOL_PER_ROW, POOL_PAYS = 3, 4


def suits(matrix: Gram, b: Tensor, lams: Tensor, cost: Tensor) -> bool:
    """Whether this is one path on a stored X that is wide, whose last λ binds and is well above rounding.

    The route computes with XᵀX/n, unit costs and one λ for all rows, so the problem must have those.
    """
    one_path = b.is_cpu and b.numel() == b.shape[-1] and lams.shape[-2] > 1
    if not (one_path and matrix.rows.is_stored and matrix.rows.n_rows <= b.numel()):
        return False
    if (matrix.weight != 1 / matrix.rows.n_rows).any() or (cost != 1).any() or (lams != lams[..., :1]).any():
        return False
    return bool(FLOOR < lams[..., -1, 0] / b.abs().max() < 1)


def wide_path(matrix: Gram, b: Tensor, lams: Tensor, tol: float) -> Iterate:
    """The answers along one path, from θ = 0. Where it cannot go on, it leaves θ = 0 for another route."""
    shape = lams.shape
    n, p = matrix.rows.sources[0].shape[-2:]
    X = matrix.rows.sources[0].view(n, p)
    b = b.flatten()
    levels = lams[..., 0].flatten().clamp_max(b.abs().max()).numpy()
    path = _Path(X, b, levels, tol)
    outlook = _pilot(X, b, levels)
    if POOL_PAYS * POOL_PER_ROW * n <= p:
        best = outlook.topk(POOL_PER_ROW * n, sorted=False)
        pool = best.indices.sort().values
        copy = torch.gather(X, 1, pool.expand(n, -1), out=empty((n, len(pool)), X))
        # At a λ below the residuals outside it, the pool is sure to miss columns.
        path.follow(
            copy, pool.numpy(), outlook[pool].numpy(), int((levels >= float(best.values.min())).sum())
        )
    image, coimage = path.follow(X, np.arange(p), outlook.numpy(), len(levels)).view(2, *shape)
    index = torch.from_numpy(path.columns.index)
    n_iter = path.n_iter.view(shape[:-1])
    pairs = path.pairs[..., : len(index)].view(2, *shape[:-1], -1)
    theta, dual = (zeros(shape, b).index_copy_(-1, index, part) for part in pairs)
    return Iterate(theta, dual, image, coimage, n_iter, n_iter < 0)


def _pilot(X: Tensor, b: Tensor, levels: np.ndarray) -> Tensor:
    """The size of each residual at the last λ if only a few leading columns entered; infinite for those."""
    columns = GrowingSet(X, b, PILOT)
    columns.add(b.abs().topk(min(PILOT, len(b))).indices.numpy())
    path = columns.solve(levels)[0][0].nan_to_num(0.0)
    theta = path[max(0, leading(path.count_nonzero(1) <= PILOT_SUPPORT) - 1)]
    index = torch.from_numpy(columns.index)[theta != 0]
    signs = theta[theta != 0].sign()
    chosen = take(X, index)
    coefficients = torch.linalg.solve_ex(chosen.T @ chosen, b[index] - levels[-1] * signs).result
    return (b - chosen @ coefficients @ X).abs_().nan_to_num_(0.0).index_fill_(0, index, torch.inf)


class _Path:
    """The state of a path: `pairs` holds θ and u by position in the set, as solved at `levels[:stop]`."""

    def __init__(self, X: Tensor, b: Tensor, levels: np.ndarray, tol: float) -> None:
        self.b = b.numpy()
        self.levels = levels
        self.tol = tol
        self.stop = 0
        self.columns = GrowingSet(X, b, min(len(b), MAX_WORKING_SET))
        self.pairs = b.new_zeros(2, len(levels), self.columns.room)
        self.n_iter = b.new_zeros(len(levels), dtype=torch.long)

    def follow(self, screen: Tensor, index: np.ndarray, outlook: np.ndarray, count: int) -> Tensor:
        """Solve the first `count` λ on the columns `index` of X, held in `screen`. Return Aθ and Aᵀu there.

        The λ before `level` are checked on this screen, and those from there to `stop` are only solved. A
        round checks these, adds the columns nearest their bounds, and solves from the first λ that failed.
        """
        levels = self.levels
        b = self.b[index]
        level = 0
        images = empty((2, len(levels), len(index)), screen)
        # A column's urgency is the share of its bound that its residual, or its price, takes up.
        residual = outlook.copy()
        urgency = outlook / levels[-1]
        support = PILOT_SUPPORT
        while True:
            held = index.searchsorted(self.columns.index)
            if level < self.stop:
                pairs = self.pairs[:, level : self.stop, : len(held)]
                found = images[:, level : self.stop]
                self.columns.multiply(pairs, screen, out=found)
                residuals = np.abs(b - found[0].numpy())
                prices = np.abs(found[1].numpy())
                ratios = np.maximum(residuals / levels[level : self.stop, None], prices)
                violated = ~(ratios <= 1 + self.tol)
                if violated[:, held].any() or (violated.any() and not self.columns.room):
                    break  # Rounding has spoilt the inverse, or the set is full.
                failing = ratios[violated.any(1).cumsum() > 0]
                residual = residuals[-1]
                support = int(pairs[0, -1].count_nonzero())
                level = self.stop - len(failing)
                following = levels[min(level, count - 1)]
                urgency = failing.max(0) if len(failing) else np.maximum(residual / following, prices[-1])
            if level >= count:
                break

            # If only the last λ failed, it is repaired on the way to the next.
            advance = self.stop - 1 <= level and self.stop < count
            new = _most_urgent(urgency, held, support, level < self.stop, advance)[: self.columns.room]
            self.columns.add(np.sort(index[new]))
            if advance:
                residual[held] = residual[new] = 0.0
                self.stop = max(self.stop + 1, int((levels[:count] >= residual.max()).sum()))
            pairs, pivots = self.columns.solve(levels[level : self.stop])
            self.pairs[:, level : self.stop, : pairs.shape[-1]] = pairs
            self.n_iter[level : self.stop] += pivots
        images[:, self.stop :] = 0.0
        return images


def _most_urgent(
    urgency: np.ndarray, held: np.ndarray, support: int, failed: bool, advance: bool
) -> np.ndarray:
    """The candidates for the next λ if the path is to `advance`, else the violated columns; worst first."""
    size = min(support + max(LEAST_CANDIDATES, int(CANDIDATES_PER_COEFFICIENT * support)), len(urgency))
    bar = np.partition(urgency, -size)[-size] if advance else 1.0
    outside = urgency.copy()
    outside[held] = -1.0
    count = min(int((outside >= bar).sum()) + NEAR_MISSES * failed, size, len(urgency) - len(held))
    return torch.from_numpy(outside).topk(count).indices.numpy()
