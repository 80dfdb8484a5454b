"""A vertex of the programme and of its dual, and the linear algebra that moves it.

The two are `Side`s of one form: coefficients x, and residuals offset − Ax that must stay within ±width. For
the programme x is θ and the width λ. For the dual x is −u, the residuals are the prices Aᵀu, and the width is
the cost. Each side has k coefficients in slots, and each of them pins the other side's residual of the same
index to a bound: the two are partners. `inverse` is that of the k × k block of A.
"""

from math import copysign
from typing import NamedTuple

from numpy import ndarray

from torchsparse_ts.linalg.compiler import compiled
from torchsparse_ts.solvers.certificate import UNBOUNDED
from torchsparse_ts.solvers.pivots.vectors import add_to, combine

# An explicit inverse drifts. A move with more error than the first is refined; the second renews the inverse.
SLIGHT_DRIFT, GRAVE_DRIFT = 1e-11, 1e-7
FAR = 1e40  # an open end; beyond every width

# Rows of a side's table. Its columns are the p residuals, then the slots; the last five rows have no slots.
VALUE, SLOPE, LOWER, UPPER, WIDENING, MOVE, SCRATCH, WIDTH, LEAST, SPREAD, OFFSET, SCALE = FIELDS = range(12)


class Side(NamedTuple):
    """The programme or its dual, at a vertex.

    `sign` is that of the partner of a residual at its upper bound: −1 for the programme, 1 for the dual.
    Row j of `matrix` is how the residuals fall with coefficient j. For each slot, `held` is that j,
    `signs` the coefficient's sign, and `lines` the row, scaled.
    """

    sign: float
    p: int
    matrix: ndarray
    table: ndarray
    lines: ndarray
    held: ndarray
    signs: ndarray


@compiled
def free_partner(side: Side, other: Side, inverse: ndarray, k: int, variable: int, sign: float) -> int:
    """Free the partner of the other side's `variable`, and set how all of `side` moves with it.

    A residual's partner is a new coefficient of this `sign`, in slot k. Return the number of slots.
    """
    p = side.p
    table = side.table
    if variable >= p:
        i = other.held[variable - p]
        bound = side.sign * other.signs[variable - p]
        table[LOWER, i], table[UPPER, i] = -table[WIDTH, i], table[WIDTH, i]
        table[VALUE, i], table[SLOPE, i] = bound * table[WIDTH, i], bound * table[WIDENING, i]
    else:
        side.held[k] = variable
        side.signs[k] = sign
        fetch(side, other, k)
        _open(side, k)
        for slot in range(k + 1):
            inverse[_at(side, k, slot)] = 0.0
    if _set_move(side, other, inverse, k, variable - p) > GRAVE_DRIFT:
        _invert(side, other, inverse, k)
        _set_move(side, other, inverse, k, variable - p)
    return k + (variable < p)


@compiled
def _set_move(side: Side, other: Side, inverse: ndarray, k: int, freed: int) -> float:
    """How `side` moves as the residual that slot `freed` pins falls by 1, or else coefficient k rises by 1.

    The other pinned residuals must stand still. Return how far they moved before any refinement.
    """
    p = side.p
    move = side.table[MOVE]
    gaps = side.table[SCRATCH]
    for slot in range(k):
        move[p + slot] = inverse[_at(side, slot, freed)] if freed >= 0 else 0.0
        gaps[slot] = 0.0 if freed >= 0 else side.lines[k, other.held[slot]]
    drift = 0.0
    for refining in range(2):
        if refining or freed < 0:
            _back_solve(side, inverse, gaps, gaps[p : p + k])
            add_to(move[p : p + k], 1.0, gaps[p:])
        move[p + k] = 1.0
        combine(side.lines, move[p : p + k + (freed < 0)], move[:p])
        for slot in range(k):
            gaps[slot] = -move[other.held[slot]] - (slot == freed)
            drift = max(drift, abs(gaps[slot]))
        if drift <= SLIGHT_DRIFT:
            break
    return drift


@compiled
def _invert(side: Side, other: Side, inverse: ndarray, k: int) -> None:
    """Compute the inverse afresh, in place, by Gauss–Jordan elimination with row exchanges."""
    exchanged = side.table[SCRATCH]
    for slot in range(k):
        for across in range(k):
            inverse[_at(side, across, slot)] = side.lines[slot, other.held[across]]
    for step in range(k):
        best = step
        row = inverse[step]
        for i in range(step, k):
            best = i if abs(inverse[i, step]) > abs(inverse[best, step]) else best
        exchanged[step] = best
        pivot = inverse[best, step]
        inverse[best, step] = 1.0
        for j in range(k):
            inverse[best, j], row[j] = row[j], inverse[best, j] / pivot
        for i in range(k):
            if i != step:
                factor = inverse[i, step]
                inverse[i, step] = 0.0
                add_to(inverse[i, :k], -factor, row)
    for step in range(k - 1, -1, -1):
        j = int(exchanged[step])
        for i in range(k):
            inverse[i, step], inverse[i, j] = inverse[i, j], inverse[i, step]


@compiled
def stop(side: Side, inverse: ndarray, variable: int, k: int, k_other: int) -> int:
    """Pin a residual, or give a coefficient's slot to the last one. Return the number of slots."""
    p = side.p
    table = side.table
    if variable < p:
        table[LOWER, variable], table[UPPER, variable] = -FAR, FAR
        return k
    slot = variable - p
    last = k - 1
    side.held[slot] = side.held[last]
    side.signs[slot] = side.signs[last]
    for field in range(MOVE):
        table[field, variable] = table[field, p + last]
    for i in range(p):
        side.lines[slot, i] = side.lines[last, i]
    for across in range(k_other):
        inverse[_at(side, slot, across)] = inverse[_at(side, last, across)]
    return last


@compiled
def update_inverse(side: Side, other: Side, inverse: ndarray, k: int, k_other: int, pivot: float) -> None:
    """Update the inverse after a pivot. One rank-one term serves whether the block grows or shrinks."""
    down = side.table[MOVE, side.p : side.p + k]
    across = other.table[MOVE, side.p : side.p + k_other]
    if side.sign > 0:
        down, across = across, down
    for slot in range(len(down)):
        add_to(inverse[slot, : len(across)], -down[slot] / pivot, across)


@compiled
def place(side: Side, other: Side, inverse: ndarray, k: int, time: float) -> None:
    """Compute the bounds and values of the vertex afresh, with the widths of this `time`."""
    table = side.table
    for i in range(side.p):
        width = min(table[LEAST, i] + time * table[SPREAD, i], UNBOUNDED)
        table[WIDTH, i], table[LOWER, i], table[UPPER, i] = width, -width, width
        table[WIDENING, i] = table[SPREAD, i]
    for slot in range(k):
        _open(side, slot)
        table[LOWER, other.held[slot]], table[UPPER, other.held[slot]] = -FAR, FAR
    fit_row(side, other, inverse, k, False)


@compiled
def fit_row(side: Side, other: Side, inverse: ndarray, k: int, slopes: bool) -> None:
    """The values, or slopes, that put each pinned residual on its bound. A second round mends rounding."""
    p = side.p
    table = side.table
    found = table[SLOPE if slopes else VALUE]
    move = table[MOVE]
    widths = table[SPREAD if slopes else WIDTH]
    for i in range(p + k):
        found[i] = table[OFFSET, i] if i < p and not slopes else 0.0
    for _ in range(2 if k else 0):
        for slot in range(k):
            i = other.held[slot]
            table[SCRATCH, slot] = side.sign * other.signs[slot] * widths[i] - found[i]
        _back_solve(side, inverse, table[SCRATCH], move[p : p + k])
        combine(side.lines, move[p : p + k], move[:p])
        add_to(found[: p + k], 1.0, move)


@compiled
def _open(side: Side, slot: int) -> None:
    """A coefficient at zero, free to move in the direction of its sign."""
    table = side.table
    i = side.p + slot
    end = copysign(FAR, side.signs[slot])
    table[VALUE, i] = table[SLOPE, i] = table[WIDENING, i] = 0.0
    table[LOWER, i], table[UPPER, i] = min(end, 0.0), max(end, 0.0)


@compiled
def fetch(side: Side, other: Side, slot: int) -> None:
    """Copy the matrix's row for the coefficient in `slot` into the side's `lines`, scaled."""
    j = side.held[slot]
    line = side.matrix[j]
    scale = other.table[SCALE, j]
    for i in range(len(line)):
        side.lines[slot, i] = line[i] * side.table[SCALE, i] * scale


@compiled
def _at(side: Side, own: int, across: int) -> tuple[int, int]:
    """Where `inverse` holds the entry for a slot of this side and one of the other."""
    return (own, across) if side.sign < 0 else (across, own)


@compiled
def _back_solve(side: Side, inverse: ndarray, change: ndarray, out: ndarray) -> None:
    """The move of the coefficients that makes this `change` in the pinned residuals."""
    if side.sign > 0:
        combine(inverse, change[: len(out)], out)
        return
    for slot in range(len(out)):
        total = 0.0
        row = inverse[slot]
        for across in range(len(out)):
            total -= row[across] * change[across]
        out[slot] = total
