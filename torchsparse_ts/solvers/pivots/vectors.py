"""Compiled arithmetic on the short rows of a pivot."""

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import compiled
from torchsparse_ts.linalg.lanes import LANES, load, plus_times, store, zero


@compiled
def combine(rows: ndarray, weights: ndarray, out: ndarray) -> None:
    """out = −weights @ rows, to the end of its last block. Four rows share each pass over `out`."""
    for i in range(0, len(out), LANES):
        store(out, i, zero())
    odd = len(weights) % 4
    for s in range(odd):
        add_to(out, -weights[s], rows[s])
    for s in range(odd, len(weights), 4):
        four = -weights[s], -weights[s + 1], -weights[s + 2], -weights[s + 3]
        for i in range(0, len(out), LANES):
            total = load(out, i)
            for row in range(4):
                total = plus_times(total, four[row], load(rows[s + row], i))
            store(out, i, total)


@compiled
def add_to(out: ndarray, weight: float, row: ndarray) -> None:
    """out += weight × row, to the end of its last block."""
    for i in range(0, len(out), LANES):
        store(out, i, plus_times(load(out, i), weight, load(row, i)))


@compiled
def length(vector: ndarray) -> float:
    total = 0.0
    for i in range(len(vector)):
        total += abs(vector[i])
    return total


@compiled
def largest(sizes: ndarray) -> int:
    """The first largest of numbers that are not negative. As integers they compare in vectors."""
    bits = sizes.view(np.int64)
    top = 0
    for i in range(len(bits)):
        top = max(top, bits[i])
    for i in range(len(bits)):
        if bits[i] == top:
            return i
    return 0
