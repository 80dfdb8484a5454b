"""One target's refits, compiled: thousands of small regressions on columns of one matrix.

It gives what `double_selection.py` gives through torch, for least squares with HC3 errors on a CPU.
"""

from math import sqrt

import numpy as np
from numpy import ndarray

from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.estimation.sandwich import FULL_LEVERAGE
from torchsparse_ts.linalg.compiler import compiled, entry_point, ready
from torchsparse_ts.linalg.lanes import LANES, aligned, load, plus_times, store, whole_blocks, zero
from torchsparse_ts.linalg.picked import TILE_DEPTH, combine_columns

SIGNATURE = (
    "(f8[:, ::1], f8[:, ::1], f8[::1], f8[::1], i8[::1], i8[:, ::1], i8[:, ::1], i8, f8, f8, i8[::1],"
    " f8[:, ::1], f8[:, ::1], f8[:, ::1], f8[:, :, :, ::1], f8[::1])"
)


def refit_groups(
    columns: ndarray,
    residual: ndarray,
    precision: ndarray,
    frequency: ndarray,
    origin: ndarray,
    held: ndarray,
    groups: ndarray,
    neighbours: ndarray,
    room: int,
    rounding: float,
) -> tuple[ndarray, ndarray, ndarray]:
    """Regress `residual` (n,) on the `held` of `columns` (p, n), on each of `groups` (m, g) and on its
    `neighbours` (p, most), up to `room` columns. −1 is no column.

    Return the groups' coefficients (m, g), their sandwich and classical covariances (m, 2, g, g), and the
    degrees of freedom (m,). The last column's coefficient is measured from `origin` (p,).
    """
    p, n = columns.shape
    m, g = groups.shape
    needed = np.unique(np.concatenate([held, groups.ravel(), neighbours[groups[groups >= 0]].ravel(), [-1]]))[
        1:
    ]
    position = np.full(p + 1, -1)
    position[needed] = np.arange(len(needed))
    root = np.sqrt(frequency * precision)
    data = aligned(len(needed) + 1, 2 * whole_blocks(-(-n // 2)))
    np.multiply(columns[needed], root, out=data[:-1, :n])
    data[-1, :n] = residual * root
    thin = np.divide(1, frequency, out=np.zeros(n), where=frequency > 0)
    # A NaN marks the one column that is uncentred.
    shifts = np.where(needed == p - 1, np.nan, origin[needed]) if origin.any() else np.zeros(len(needed))
    most = whole_blocks(min(len(needed), len(held) + g * (1 + neighbours.shape[1])) + g + 8)
    results = np.empty((m, g)), np.empty((m, 2, g, g)), np.empty(m)
    ready(refit_each, SIGNATURE)(
        *(data, data @ data.T, thin, shifts),
        *(np.ascontiguousarray(position[part]) for part in (held, groups, neighbours[needed])),
        *(room, frequency.sum(), rounding),
        *(np.empty(most, np.int64), aligned(most, most), aligned(whole_blocks(g + 3), data.shape[1])),
        *results,
    )
    return results


@entry_point
def refit_each(
    data: ndarray,
    gram: ndarray,
    thin: ndarray,
    shifts: ndarray,
    held: ndarray,
    groups: ndarray,
    neighbours: ndarray,
    room: int,
    n: float,
    rounding: float,
    index: ndarray,
    maps: ndarray,
    lines: ndarray,
    estimate: ndarray,
    covariances: ndarray,
    freedom: ndarray,
) -> None:
    """`maps` holds the inverse of the Cholesky factor of the columns `index`, and below it further rows."""
    base = 0
    for column in held:
        base = _join(gram, index, maps, base, column)
    # These rows of `maps` are the same in every refit, and so is their part of the leverage.
    common = base - base % TILE_DEPTH
    combine_columns(data, index[:common], maps, 0 * common, common, common, lines[-1], lines[:0])
    for refit, group in enumerate(groups):
        k = base
        for column in group:
            k = _join(gram, index, maps, k, column)
        for rank in range(neighbours.shape[1]):
            for column in group:
                if column >= 0 and k < room:
                    k = _join(gram, index, maps, k, neighbours[column, rank])
        index[k] = len(data) - 1
        g = len(group)
        first = -(-k // TILE_DEPTH) * TILE_DEPTH
        _set_rows(gram, shifts, index[:k], group, maps, first, estimate[refit])
        combine_columns(data, index[: k + 1], maps, common, first, first, lines[0], lines[1 : g + 2])
        freedom[refit] = max(n - k, 1.0)
        _covariances(lines, thin, n, freedom[refit], rounding, covariances[refit])


@compiled
def _join(gram: ndarray, index: ndarray, maps: ndarray, k: int, column: int) -> int:
    """Add a column unless the k before it explain it, and return their new number."""
    if column < 0:
        return k
    cross = maps[k + 1]
    row = maps[k]
    left = gram[column, column]
    for j in range(k):
        if index[j] == column:
            return k
        cross[j] = gram[column, index[j]]
    left -= _solve(maps, k, cross, row)
    if not left > DEPENDENT * gram[column, column]:
        return k
    index[k] = column
    row[k] = -1.0
    for j in range(k + 1):
        row[j] /= -sqrt(left)
    return k + 1


@compiled
def _solve(maps: ndarray, k: int, vector: ndarray, out: ndarray) -> float:
    """out = G⁻¹v for the Gram matrix G of the first k columns, with zeros after. Return vᵀG⁻¹v."""
    for j in range(0, len(out), LANES):
        store(out, j, zero())
    total = 0.0
    for i in range(k):
        dot = 0.0
        for j in range(i + 1):
            dot += maps[i, j] * vector[j]
        for j in range(0, i + 1, LANES):
            store(out, j, plus_times(load(out, j), dot, load(maps[i], j)))
        total += dot * dot
    return total


@compiled
def _set_rows(
    gram: ndarray,
    shifts: ndarray,
    index: ndarray,
    group: ndarray,
    maps: ndarray,
    first: int,
    estimate: ndarray,
) -> None:
    """From row `first` on: the negated residual, then each term's pull. The rows before it are zeroed."""
    k = len(index)
    vector = maps[-1]
    coef = maps[first]
    for i in range(k, first):
        _solve(maps, 0 * k, vector, maps[i])
    for j in range(k):
        vector[j] = gram[-1, index[j]]
    _solve(maps, k, vector, coef)
    for term, column in enumerate(group):
        total = 0.0
        present = False
        for j in range(k):
            uncentred = column >= 0 and np.isnan(shifts[column])
            vector[j] = 1.0 if index[j] == column else -shifts[index[j]] if uncentred else 0.0
            total = total + vector[j] * coef[j]
            present = present or index[j] == column
        _solve(maps, k, vector, maps[first + 1 + term])
        estimate[term] = total if present else np.nan
    coef[k] = -1.0


@compiled
def _covariances(
    lines: ndarray, thin: ndarray, n: float, freedom: float, rounding: float, out: ndarray
) -> None:
    """As in `sandwich.py`. `thin` is 1 over the number of observations that each row stands for."""
    weights = lines[0]
    residual = lines[1]
    squares = 0.0
    for i in range(len(thin)):
        squares += residual[i] * residual[i]
    typical = max(squares / n, rounding)
    for i in range(len(thin)):
        rest = 1 - (weights[i] + lines[-1, i]) * thin[i]
        usual = residual[i] * residual[i] * thin[i] / (rest * rest)
        weights[i] = usual if rest > 1 - FULL_LEVERAGE else typical
    for a in range(out.shape[1]):
        for b in range(a + 1):
            robust = plain = 0.0
            for i in range(len(thin)):
                product = lines[2 + a, i] * lines[2 + b, i]
                robust = robust + product * weights[i]
                plain = plain + product
            out[0, a, b] = out[0, b, a] = robust
            out[1, a, b] = out[1, b, a] = plain * typical * n / freedom
