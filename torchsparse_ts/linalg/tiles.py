"""A compiled XᵀWX of a few columns of a matrix that is short, or is stored by rows.

It picks and weights them in cache, where torch would make two copies.
"""

from math import sqrt

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.compiler import compiled, entry_point, ready
from torchsparse_ts.linalg.lanes import (
    HAS_WIDE_REGISTERS,
    LANES,
    aligned,
    load,
    plus_times,
    store,
    whole_blocks,
    zero,
)
from torchsparse_ts.linalg.threads import on_threads

MAX_COLUMNS = 256  # BLAS is as fast for more
STRIPE_ELEMENTS, LEAST_STRIPE = 2**12, 64  # the numbers, or else rows, that are packed at a time
SIGNATURE = "(f8[:, :, :], i8[:], f8[:, :], i8[:, :], f8[:, ::1], f8[:, ::1], f8[:, :, ::1])"


def suits(like: Tensor, n_columns: int, n_problems: int) -> bool:
    """One product runs on one thread, which from three on loses to torch."""
    shared_out = torch.get_num_threads() <= max(2, n_problems)
    is_plain = like.is_cpu and like.dtype == torch.float64
    return HAS_WIDE_REGISTERS and is_plain and 0 < n_columns <= MAX_COLUMNS and shared_out


def tiled_gram(X: Tensor, weight: Tensor, columns: Tensor | None) -> Tensor:
    """For X (..., n, p), `weight` (..., n) and `columns` (..., k), by default all. It has no gradient."""
    n, p = X.shape[-2:]
    own = X.shape[:-2]
    index = torch.arange(p, device=X.device) if columns is None else columns
    batch = broadcast(own, weight.shape[:-1], index.shape[:-1])
    k = index.shape[-1]
    owner, weights, picked = (
        part.expand(*batch, -1).reshape(-1, part.shape[-1]).numpy()
        for part in (
            torch.arange(own.numel(), device=X.device).view(*own, 1),
            weight.detach().expand(*batch, n),
            index,
        )
    )
    out = np.empty((len(picked), k, k))
    matrices = X.detach().reshape(-1, n, p).numpy()
    width = whole_blocks(k)

    def work(span: slice) -> None:
        room = aligned(max(STRIPE_ELEMENTS // width, LEAST_STRIPE), width), aligned(width, width)
        ready(add_stripes, SIGNATURE)(matrices, owner[span, 0], weights[span], picked[span], *room, out[span])

    on_threads(work, len(out), n * k * width)
    return torch.from_numpy(out).view(*batch, k, k)


@entry_point
def add_stripes(
    X: ndarray, owner: ndarray, weight: ndarray, index: ndarray, packed: ndarray, sums: ndarray, out: ndarray
) -> None:
    n = X.shape[1]
    k = index.shape[1]
    for problem in range(len(out)):
        for i in range(0, sums.size, LANES):
            store(sums, i, zero())
        for first in range(0, n, len(packed)):
            rows = X[owner[problem], first : first + len(packed)]
            _pack(rows, weight[problem, first:], index[problem], packed)
            for j in range(0, k, LANES):
                for i in range(0, j + 1, LANES):
                    _add_tile(packed[: len(rows)], i, j, sums[i:])
        for i in range(k):
            for j in range(i, k):
                out[problem, i, j] = out[problem, j, i] = sums[i, j]


@compiled
def _pack(rows: ndarray, weight: ndarray, index: ndarray, packed: ndarray) -> None:
    """Copy the columns, and weight each row. Leading columns that are in order go in whole blocks."""
    run = 0
    while run < len(index) and index[run] == run and rows.strides[1] == rows.itemsize:
        run += 1
    for i in range(len(rows)):
        for j in range(0, run if run >= LANES else 0, LANES):
            store(packed[i], min(j, run - LANES), load(rows[i], min(j, run - LANES)))
        for j in range(run if run >= LANES else 0, len(index)):
            packed[i, j] = rows[i, index[j]]
    for i in range(len(rows)):
        if weight[i] != 1:
            for j in range(0, len(index), LANES):
                store(packed[i], j, plus_times(zero(), sqrt(weight[i]), load(packed[i], j)))


@compiled
def _add_tile(rows: ndarray, down: int, across: int, sums: ndarray) -> None:
    """Products of the eight columns from `down` with those from `across`, summed in registers."""
    a = load(sums[0], across)
    b = load(sums[1], across)
    c = load(sums[2], across)
    d = load(sums[3], across)
    e = load(sums[4], across)
    f = load(sums[5], across)
    g = load(sums[6], across)
    h = load(sums[7], across)
    for i in range(len(rows)):
        block = load(rows[i], across)
        left = rows[i, down:]
        a = plus_times(a, left[0], block)
        b = plus_times(b, left[1], block)
        c = plus_times(c, left[2], block)
        d = plus_times(d, left[3], block)
        e = plus_times(e, left[4], block)
        f = plus_times(f, left[5], block)
        g = plus_times(g, left[6], block)
        h = plus_times(h, left[7], block)
    for row, total in enumerate((a, b, c, d, e, f, g, h)):
        store(sums[row], across, total)
