"""A compiled LᵀWR of tall matrices that are stored by columns. It reads R in place, which BLAS does not."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.linalg.compiler import compiled, entry_point, ready
from torchsparse_ts.linalg.lanes import (
    HAS_WIDE_REGISTERS,
    LANES,
    aligned,
    load,
    plus_times,
    store,
    summed,
    whole_blocks,
    zero,
)
from torchsparse_ts.linalg.threads import PART_WORK, on_threads

TILE = 4  # The registers hold the sums for so many columns of each side.
# A stripe of L, of at most so many numbers and rows, stays in cache while R passes.
STRIPE_ELEMENTS, LONGEST_STRIPE = 2**16, 1024
LEAST_ROWS, MOST_COLUMNS = 256, 512  # of L. BLAS is as fast for fewer rows, or for more columns.
SIGNATURE = (
    "(f8[:, :, :], i8[:, :], f8[:, :], f8[:, :, :], i8[:, :], i8[:, ::1], b1, f8[:, ::1], f8[:, :, ::1])"
)


def can_dot(left: Tensor, right: Tensor, n_columns: int) -> bool:
    """Whether `dots` serves for so many columns of `left`."""
    is_plain = all(side.is_cpu and side.dtype == torch.float64 for side in (left, right))
    is_by_column = left.stride(-2) == right.stride(-2) == 1 and left.numel() * right.numel() > 0
    is_tall = left.shape[-2] >= LEAST_ROWS and 0 < n_columns <= MOST_COLUMNS
    return HAS_WIDE_REGISTERS and is_plain and is_by_column and is_tall


def dots(left: Tensor, weight: Tensor, right: Tensor | None, columns: Tensor | None = None) -> Tensor:
    """LᵀWR (..., m, k), for the `columns` (..., m) of `left`, by default all. It has no gradient.

    The matrices are (..., n, any), and `weight` is (..., n or 1). With no `right`, R is L.
    """
    n = left.shape[-2]
    lefts, of_left = _listed(left.mT, 2)
    rights, of_right = (lefts, of_left) if right is None else _listed(right.mT, 2)
    weights, of_weight = _listed(weight.expand(*weight.shape[:-1], n).contiguous(), 1)
    left_index, of_index = _listed(torch.arange(left.shape[-1]) if columns is None else columns, 1)
    right_index = left_index if right is None else np.tile(np.arange(right.shape[-1]), (len(left_index), 1))
    batch = np.broadcast(of_index, of_left, of_weight, of_right).shape[:-1]
    m = left_index.shape[1]
    k = right_index.shape[1]

    # With fewer problems than threads, each is cut into spans of rows. A task names its data and its span.
    n_spans = max(
        1, min(torch.get_num_threads() // math.prod(batch), n // LEAST_ROWS, n * m * k // PART_WORK)
    )
    edges = np.arange(n_spans + 1) * n // n_spans
    tasks = np.empty((*batch, n_spans, 6), np.int64)
    for field, values in enumerate((of_index, of_left, of_weight, of_right, edges[:-1], edges[1:])):
        tasks[..., field] = values
    tasks = tasks.reshape(-1, 6)
    out = np.zeros((len(tasks), m + -m % TILE, k + -k % TILE))
    length = min(STRIPE_ELEMENTS // m, LONGEST_STRIPE, n // n_spans) // LANES * LANES

    def work(some: slice) -> None:
        stripe = aligned(out.shape[1], length + LANES)  # The spare block spreads its rows over the cache.
        ready(_each_task, SIGNATURE)(
            lefts, left_index, weights, rights, right_index, tasks[some], right is None, stripe, out[some]
        )

    on_threads(work, len(tasks), n * m * k // n_spans)
    total = out if n_spans == 1 else out.reshape(-1, n_spans, *out.shape[1:]).sum(1)
    return torch.from_numpy(np.ascontiguousarray(total[:, :m, :k])).view(*batch, m, k)


def _listed(values: Tensor, own_dims: int) -> tuple[ndarray, ndarray]:
    """With one leading dimension; and each problem's place along that, (..., 1)."""
    array = values.detach().numpy()
    listed = array.reshape(-1, *array.shape[-own_dims:])
    return listed, np.arange(len(listed)).reshape(*array.shape[:-own_dims], 1)


@entry_point
def _each_task(
    lefts: ndarray,
    left_index: ndarray,
    weights: ndarray,
    rights: ndarray,
    right_index: ndarray,
    tasks: ndarray,
    is_symmetric: bool,
    stripe: ndarray,
    out: ndarray,
) -> None:
    m = left_index.shape[1]
    k = right_index.shape[1]
    for number in range(len(tasks)):
        of_index, of_left, of_weight, of_right, first, last = tasks[number]
        sums = out[number]
        for start in range(first, last, stripe.shape[1] - LANES):
            stop = min(start + stripe.shape[1] - LANES, last)
            # A stripe that is short of whole blocks reaches back, and gives those rows no weight.
            length = whole_blocks(stop - start)
            begin = stop - length
            for i in range(m):
                column = lefts[of_left, left_index[of_index, i]]
                for t in range(0, length, LANES):
                    weight = load(weights[of_weight], begin + t)
                    store(stripe[i], t, plus_times(zero(), weight, load(column, begin + t)))
                for t in range(start - begin):
                    stripe[i, t] = 0.0
            columns = rights[of_right, :, begin:]
            for j in range(0, k, TILE):
                for i in range(0, j + 1 if is_symmetric else m, TILE):
                    _add_tile(stripe[i:], columns, right_index[of_index, j:], length, sums[i:, j:])
        for i in range(m if is_symmetric else 0):
            for j in range(i):
                sums[i, j] = sums[j, i]


@compiled
def _add_tile(stripe: ndarray, columns: ndarray, index: ndarray, length: int, sums: ndarray) -> None:
    """The first four rows of the `stripe` times the `columns` at the first four of `index`, or its last."""
    last = len(index) - 1
    first = columns[index[0]]
    second = columns[index[min(1, last)]]
    third = columns[index[min(2, last)]]
    fourth = columns[index[min(3, last)]]
    a = b = c = d = (zero(), zero(), zero(), zero())
    for t in range(0, length, LANES):
        blocks = load(first, t), load(second, t), load(third, t), load(fourth, t)
        a = _plus_each(a, load(stripe[0], t), blocks)
        b = _plus_each(b, load(stripe[1], t), blocks)
        c = _plus_each(c, load(stripe[2], t), blocks)
        d = _plus_each(d, load(stripe[3], t), blocks)
    for i, totals in enumerate((a, b, c, d)):
        for j in range(TILE):
            sums[i, j] += summed(totals[j])


@compiled
def _plus_each(totals: tuple, weight: Any, blocks: tuple) -> tuple:
    return (
        plus_times(totals[0], weight, blocks[0]),
        plus_times(totals[1], weight, blocks[1]),
        plus_times(totals[2], weight, blocks[2]),
        plus_times(totals[3], weight, blocks[3]),
    )
