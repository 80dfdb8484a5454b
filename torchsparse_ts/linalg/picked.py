"""Compiled products with a few columns of a large matrix, read in place where torch would copy them."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.compiler import compiled, entry_point, ready
from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.linalg.lanes import LANES, aligned, load, plus_times, store, zero
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.linalg.threads import on_threads

# The registers hold the sums for so many combinations and rows.
TILE_DEPTH, TILE_ROWS = 4, 2 * LANES
STRIPE = 5 * TILE_ROWS  # rows that are gathered at a time; an odd multiple spreads them over the cache
LEAST_NUMBERS = 2**15  # With fewer to pick, a copy costs less than the call.
SIGNATURE = (
    "(f8[:, :, :], i8[:], i8[:, ::1], i8[::1], f8[:, :, ::1], i8, i8[::1],"
    " f8[:, ::1], f8[:, :, ::1], f8[:, ::1], i8[::1])"
)


def can_pick(rows: Rows, index: Tensor) -> bool:
    """Whether `picked_products` serves for the columns `index` of this matrix."""
    matrix = rows.sources[0]
    is_by_column = rows.is_stored and matrix.stride(-2) == 1 and matrix.dtype == torch.float64
    is_large = rows.n_rows >= STRIPE and rows.n_rows * index.numel() >= LEAST_NUMBERS
    return is_by_column and is_large and matrix.is_cpu


def picked_products(X: Tensor, index: Tensor, maps: Tensor) -> Tensor:
    """`maps` Zᵀ (..., m, n), where Z is the columns `index` (..., k) of X (..., n, p). It has no gradient."""
    return _products(X, index, maps, index.new_zeros(1), maps.shape[-2], is_lower=False)[0]


def whitened(X: Tensor, index: Tensor, lower: Tensor, start: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For a `lower` triangle: `count` rows from `start` (..., 1) on, and the sum of all rows' squares."""
    return _products(X, index, lower, start, count, is_lower=True)


def squared_lengths(lower: Tensor, columns: Tensor) -> Tensor:
    """The sums of squares (..., n) down `lower` @ `columns`, for a lower triangle and columns (..., k, n)."""
    every = torch.arange(columns.shape[-2], device=columns.device).expand(columns.shape[:-1])
    if can_pick(Rows((columns.mT,)), every):
        return whitened(columns.mT, every, lower, every.new_zeros(1), 0)[1]
    return (lower @ columns).square_().sum(-2)


def _products(
    X: Tensor, index: Tensor, maps: Tensor, start: Tensor, count: int, is_lower: bool
) -> tuple[Tensor, Tensor]:
    n, p = X.shape[-2:]
    depth, k = maps.shape[-2:]
    batch = broadcast(X.shape[:-2], index.shape[:-1], maps.shape[:-2])
    maps = pad(maps.detach(), (0, 0, 0, -depth % TILE_DEPTH))
    maps = maps.expand(*batch, -1, k).reshape(batch.numel(), -1, k).contiguous()
    # A problem stops at its last column that matters, so it does not pay for the widest.
    widths = (maps.any(1) * torch.arange(1, k + 1)).amax(1).numpy()
    owner = torch.arange(X.shape[:-2].numel()).view(X.shape[:-2]).expand(batch).flatten().numpy()
    picked = index.expand(*batch, k).reshape(-1, k).contiguous().numpy()
    starts = start.expand(*batch, 1).flatten().contiguous().numpy()
    columns = X.detach().mT.reshape(-1, p, n).numpy()
    squares = empty((len(maps), n), maps)
    lines = empty((len(maps), count, n), maps)
    n_lower = maps.shape[1] * is_lower

    def work(span: slice) -> None:
        own = owner[span], picked[span], widths[span], maps[span].numpy(), n_lower, starts[span]
        ready(_each_problem, SIGNATURE)(
            columns, *own, squares[span].numpy(), lines[span].numpy(), aligned(k, STRIPE), np.arange(k)
        )

    on_threads(work, len(maps), n * maps[0].numel())
    return lines.view(*batch, count, n), squares.view(*batch, n)


@entry_point
def _each_problem(
    columns: ndarray,
    owner: ndarray,
    index: ndarray,
    widths: ndarray,
    maps: ndarray,
    n_lower: int,
    starts: ndarray,
    squares: ndarray,
    lines: ndarray,
    stripe: ndarray,
    in_order: ndarray,
) -> None:
    n = columns.shape[2]
    # Problems take turns on each stripe, so that those which share a matrix find it in cache.
    for start in range(0, n, STRIPE):
        i = min(start, n - STRIPE)  # The last stripe overlaps the one before.
        for problem in range(len(lines)):
            for j in range(widths[problem]):
                column = columns[owner[problem], index[problem, j]]
                for block in range(0, STRIPE, LANES):
                    store(stripe[j], block, load(column, i + block))
            slots = in_order[: widths[problem]]
            found = squares[problem, i:], lines[problem, :, i:]
            combine_columns(stripe, slots, maps[problem], 0, n_lower, starts[problem], *found)


@compiled
def combine_columns(
    columns: ndarray,
    index: ndarray,
    maps: ndarray,
    skipped: int,
    n_lower: int,
    start: int,
    squares: ndarray,
    lines: ndarray,
) -> None:
    """Apply the rows of `maps`, but the `skipped` first, to `columns`[`index`], which hold whole tiles.

    The first `n_lower` rows form a lower triangle, and the squares of their results sum to `squares`. The
    results of the rows from `start` on fill the `lines`.
    """
    stop = start + len(lines)
    for i in range(0, columns.shape[1], TILE_ROWS):
        near = far = zero()
        for row in range(skipped, max(n_lower, stop), TILE_DEPTH):
            width = len(index)
            if row < n_lower:
                width = min(row + TILE_DEPTH, width) if row < width else 0
            a = b = c = d = e = f = g = h = zero()
            for j in range(width):
                column = columns[np.uint64(index[j])]
                x = load(column, i)
                y = load(column, i + LANES)
                a = plus_times(a, maps[row, j], x)
                b = plus_times(b, maps[row, j], y)
                c = plus_times(c, maps[row + 1, j], x)
                d = plus_times(d, maps[row + 1, j], y)
                e = plus_times(e, maps[row + 2, j], x)
                f = plus_times(f, maps[row + 2, j], y)
                g = plus_times(g, maps[row + 3, j], x)
                h = plus_times(h, maps[row + 3, j], y)
            for offset, (x, y) in enumerate(((a, b), (c, d), (e, f), (g, h))):
                if row < n_lower:
                    near = plus_times(near, x, x)
                    far = plus_times(far, y, y)
                if start <= row + offset < stop:
                    store(lines[row + offset - start], i, x)
                    store(lines[row + offset - start], i + LANES, y)
        store(squares, i, near)
        store(squares, i + LANES, far)
