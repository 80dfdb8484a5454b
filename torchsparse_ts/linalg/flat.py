"""A compiled product of a few rows with a large matrix, which it streams once where BLAS would copy it."""

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import entry_point, ready
from torchsparse_ts.linalg.lanes import LANES, aligned, load, plus_times, store, whole_blocks
from torchsparse_ts.linalg.threads import on_threads

DEPTH = 8  # rows of the large matrix that are held in registers at a time
PANEL_ELEMENTS = 2**15  # of the result, which stay in cache while the matrix streams past
SIGNATURE = "(f8[:, ::1], f8[:, ::1], i8, i8, f8[:, ::1])"


def flat_product(left: ndarray, right: ndarray) -> ndarray:
    """(m, n) @ (n, p), for a contiguous `right`."""
    n, p = right.shape
    out = aligned(len(left), right.shape[1])
    weights = np.zeros((len(left), n + -n % DEPTH))
    width = whole_blocks(PANEL_ELEMENTS // len(left))
    weights[:, :n] = left
    whole = p - p % LANES
    starts = range(0, whole, width)

    def work(span: slice) -> None:
        for start in starts[span]:
            ready(add_panel, SIGNATURE)(weights, right, start, min(start + width, whole), out)

    on_threads(work, len(starts), left.size * width)
    out[:, whole:] = left @ right[:, whole:]
    return out


@entry_point
def add_panel(weights: ndarray, right: ndarray, start: int, stop: int, out: ndarray) -> None:
    """Past its end the last row of `right` is repeated, with weights of zero."""
    last = len(right) - 1
    for i in range(0, len(right), DEPTH):
        for j in range(start, stop, LANES):
            a = load(right[i], j)
            b = load(right[min(i + 1, last)], j)
            c = load(right[min(i + 2, last)], j)
            d = load(right[min(i + 3, last)], j)
            e = load(right[min(i + 4, last)], j)
            f = load(right[min(i + 5, last)], j)
            g = load(right[min(i + 6, last)], j)
            h = load(right[min(i + 7, last)], j)
            for row in range(len(out)):
                total = load(out[row], j)
                own = weights[row, i:]
                for depth, block in enumerate((a, b, c, d, e, f, g, h)):
                    total = plus_times(total, own[depth], block)
                store(out[row], j, total)
