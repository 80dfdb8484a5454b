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
    "(f8[:, :, :], i8[:], i8[:, ::1], i8[::1], f8[:, :, ::1], i8,"
    " f8[:, ::1], f8[:, :, ::1], f8[:, ::1], i8[::1])"
)


def can_pick(rows: Rows, index: Tensor) -> bool:
    """Whether `picked_products` serves for the columns `index` of this matrix."""
    matrix = rows.sources[0]
    is_by_column = rows.is_stored and matrix.stride(-2) == 1 and matrix.dtype == torch.float64
    is_large = rows.n_rows >= STRIPE and rows.n_rows * index.numel() >= LEAST_NUMBERS
    return is_by_column and is_large and matrix.is_cpu


def picked_products(
    X: Tensor, index: Tensor, maps: Tensor, lower: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`maps` Zᵀ (..., m, n), and the column sums of (`lower` Zᵀ)², (..., n). Neither has a gradient.

    Z is the columns `index` (..., k) of X (..., n, p), and `lower` (..., k, k) is a lower triangle.
    """
    n, p = X.shape[-2:]
    count, k = maps.shape[-2:]
    batch = broadcast(X.shape[:-2], index.shape[:-1], maps.shape[:-2])
    blocks = [maps] if lower is None else [lower, maps]
    blocks = [pad(part, (0, 0, 0, -part.shape[-2] % TILE_DEPTH)).expand(*batch, -1, k) for part in blocks]
    stacked = torch.cat(blocks, -2).detach().reshape(batch.numel(), -1, k).contiguous()
    # A problem stops at its last column that matters, so it does not pay for the widest.
    widths = (stacked.any(1) * torch.arange(1, k + 1)).amax(1).numpy()
    owner = torch.arange(X.shape[:-2].numel()).view(X.shape[:-2]).expand(batch).flatten().numpy()
    picked = index.expand(*batch, k).reshape(-1, k).contiguous().numpy()
    columns = X.detach().mT.reshape(-1, p, n).numpy()
    squares = empty((len(stacked), n), maps)
    lines = empty((len(stacked), count, n), maps)
    first = stacked.shape[1] - blocks[-1].shape[-2]

    def work(span: slice) -> None:
        own = owner[span], picked[span], widths[span], stacked[span].numpy()
        ready(_each_problem, SIGNATURE)(
            columns, *own, first, squares[span].numpy(), lines[span].numpy(), aligned(k, STRIPE), np.arange(k)
        )

    on_threads(work, len(stacked), n * stacked[0].numel())
    return lines.view(*batch, count, n), squares.view(*batch, n)


def squared_lengths(lower: Tensor, columns: Tensor) -> Tensor:
    """The sums of squares (..., n) down `lower` @ `columns`, for a lower triangle and columns (..., k, n)."""
    every = torch.arange(columns.shape[-2], device=columns.device).expand(columns.shape[:-1])
    if can_pick(Rows((columns.mT,)), every):
        return picked_products(columns.mT, every, lower[..., :1, :], lower)[1]
    return (lower @ columns).square_().sum(-2)


@entry_point
def _each_problem(
    columns: ndarray,
    owner: ndarray,
    index: ndarray,
    widths: ndarray,
    maps: ndarray,
    first: int,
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
            combine_columns(
                stripe, slots, maps[problem], 0, first, squares[problem, i:], lines[problem, :, i:]
            )


@compiled
def combine_columns(
    columns: ndarray,
    index: ndarray,
    maps: ndarray,
    skipped: int,
    first: int,
    squares: ndarray,
    lines: ndarray,
) -> None:
    """Apply the rows of `maps`, but the `skipped` first, to `columns`[`index`], which hold whole tiles.

    The rows before `first` form a lower triangle, and the squares of their results sum to `squares`.
    The results of later rows fill the `lines`.
    """
    count = len(lines)
    for i in range(0, columns.shape[1], TILE_ROWS):
        near = far = zero()
        for row in range(skipped, first + count, TILE_DEPTH):
            if len(index) <= row < first:
                continue
            a = b = c = d = e = f = g = h = zero()
            for j in range(min(row + TILE_DEPTH, len(index)) if row < first else len(index)):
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
                if row < first:
                    near = plus_times(near, x, x)
                    far = plus_times(far, y, y)
                elif row + offset < first + count:
                    store(lines[row + offset - first], i, x)
                    store(lines[row + offset - first], i + LANES, y)
        store(squares, i, near)
        store(squares, i + LANES, far)
