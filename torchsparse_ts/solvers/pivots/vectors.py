"""Compiled arithmetic on the short rows of a pivot."""

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import compiled


@compiled
def combine(rows: ndarray, weights: ndarray, out: ndarray) -> None:
    """out = −weights @ rows. Four rows share each pass over `out`."""
    for i in range(len(out)):
        out[i] = 0.0
    odd = len(weights) % 4
    for s in range(odd):
        add_to(out, -weights[s], rows[s])
    for s in range(odd, len(weights), 4):
        a, b, c, d = weights[s], weights[s + 1], weights[s + 2], weights[s + 3]
        for i in range(len(out)):
            out[i] -= a * rows[s, i] + b * rows[s + 1, i] + c * rows[s + 2, i] + d * rows[s + 3, i]


@compiled
def add_to(out: ndarray, weight: float, row: ndarray) -> None:
    """out += weight × row."""
    for i in range(len(out)):
        out[i] += weight * row[i]


@compiled
def length(vector: ndarray) -> float:
    """The ℓ1 norm."""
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
