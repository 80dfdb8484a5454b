"""A compiled XᵀX for few columns, where BLAS spends half its time on packing."""

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import compiled, ready
from torchsparse_ts.linalg.lanes import LANES, aligned, load, plus_times, store, whole_blocks

STRIPE_ELEMENTS = 2**14  # this many numbers of X stay in cache while every tile reads them
SIGNATURE = "(f8[:, :, ::1], f8[:, ::1], f8[:, :, ::1])"


def tiled_gram(X: ndarray) -> ndarray:
    """XᵀX for a contiguous X (B, n, p) with p ≥ `LANES`."""
    count, _, p = X.shape
    out = np.empty((count, p, p))
    ready(add_stripes, SIGNATURE)(X, aligned(whole_blocks(p), whole_blocks(p)), out)
    return out


@compiled
def add_stripes(X: ndarray, sums: ndarray, out: ndarray) -> None:
    """The last tile starts at column p − `LANES`, so that nothing is read past the end of a row."""
    n, p = X.shape[1:]
    stripe, last, overlap = max(STRIPE_ELEMENTS // p, 1), len(sums) - LANES, len(sums) - p
    for problem in range(len(out)):
        for i in range(len(sums)):
            for j in range(len(sums)):
                sums[i, j] = 0.0
        for first in range(0, n, stripe):
            rows = X[problem, first : first + stripe]
            for j in range(0, p, LANES):
                for i in range(0, j + 1, LANES):
                    _add_tile(rows, min(i, p - LANES), min(j, p - LANES), sums[i:], j)
        for i in range(p):
            for j in range(i, p):
                total = sums[i + overlap * (i >= last), j + overlap * (j >= last)]
                out[problem, i, j] = out[problem, j, i] = total


@compiled
def _add_tile(rows: ndarray, down: int, across: int, sums: ndarray, column: int) -> None:
    """Products of the eight columns from `down` with those from `across`, summed in registers."""
    a, b, c, d = load(sums[0], column), load(sums[1], column), load(sums[2], column), load(sums[3], column)
    e, f, g, h = load(sums[4], column), load(sums[5], column), load(sums[6], column), load(sums[7], column)
    start = max(down, 0)  # tells the compiler that no index counts from the end
    for i in range(len(rows)):
        block = load(rows[i], across)
        a, b = plus_times(a, rows[i, start], block), plus_times(b, rows[i, start + 1], block)
        c, d = plus_times(c, rows[i, start + 2], block), plus_times(d, rows[i, start + 3], block)
        e, f = plus_times(e, rows[i, start + 4], block), plus_times(f, rows[i, start + 5], block)
        g, h = plus_times(g, rows[i, start + 6], block), plus_times(h, rows[i, start + 7], block)
    for row, total in enumerate((a, b, c, d, e, f, g, h)):
        store(sums[row], column, total)
