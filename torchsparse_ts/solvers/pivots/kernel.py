"""The parametric dual simplex method for one problem at a time, on arrays.

The programme and its dual are two `Side`s of one form: coefficients x, and residuals offset − Ax that must
stay within ±width. For the programme x is θ and the width λ. For the dual x is −u, the residuals are the
prices Aᵀu, and the width is the cost. At a vertex each side has k coefficients in slots, and each of them
pins the other side's residual of the same index to a bound. `inverse` is that of the k × k block of A.

A walk widens one side's bounds by t times their `WIDENING`, and lets t fall to 0. Values are held at t = 0,
with their slopes in t. The first to reach a bound stops there, and its partner on the other side moves until
some value of that side reaches a bound too, whose partner is then set free.

It is one file because numba renews a cached function only when that function's own file changes.
"""

from math import copysign
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.lanes import LANES, load, plus_times, store, whole_blocks, zero
from torchsparse_ts.solvers.certificate import NEGLIGIBLE, UNBOUNDED
from torchsparse_ts.linalg.compiler import compiled

# These assume entries of A, b and the costs near 1, which `_load` brings about.
MIN_VIOLATION = 2e-13
MIN_SHORTFALL = 1e-7  # a smaller violation that no pivot mends does not prove a problem infeasible
MIN_PIVOT = 1e-9  # less would make the basis singular
# A move whose error exceeds the first is refined; beyond the second, the whole inverse is.
SLIGHT_DRIFT, GRAVE_DRIFT = 1e-11, 1e-7
ROUNDING = 1e-12  # of a move's length: a smaller entry of it is no pivot
MIN_SLACK = 1e-12  # keeps every step positive, so ties cannot cycle and go to the largest pivot
MIN_RATE = 1e-25  # a value that nears its bound more slowly has none
TINY_SPEED = 1e-20  # a violation that t does not close comes first
FAR = 1e40  # an open end; beyond every width

# Rows of a side's table. Its columns are the p residuals, then the slots; the last five rows have no slots.
VALUE, SLOPE, LOWER, UPPER, WIDENING, MOVE, SCRATCH, WIDTH, LEAST, SPREAD, OFFSET, SCALE = FIELDS = range(12)
SIZE, STEPS, MAX_STEPS = range(3)  # entries of `counts`


class Side(NamedTuple):
    """`sign` is that of the partner of a residual at its upper bound: −1 for the programme, 1 for the dual.

    Row j of `matrix` is how the residuals fall with coefficient j. For each slot, `held` is that j,
    `signs` the coefficient's sign, and `lines` the row, scaled.
    `p` is rounded up to whole blocks, with residuals that are always zero and have no bounds.
    """

    sign: float
    p: int
    matrix: ndarray
    table: ndarray
    lines: ndarray
    held: ndarray
    signs: ndarray


@compiled
def solve_problems(
    matrices: ndarray,
    transposes: ndarray,
    scales: ndarray,
    owner: ndarray,
    b: ndarray,
    least: ndarray,
    cost: ndarray,
    margins: ndarray,
    start: ndarray,
    theta: ndarray,
    u: ndarray,
    image: ndarray,
    coimage: ndarray,
    outcomes: ndarray,
    tables: ndarray,
    lines: ndarray,
    slots: ndarray,
    inverse: ndarray,
    counts: ndarray,
) -> None:
    """Solve each problem at λ = least + margin, for its falling margins. `batch.py` gives the shapes.

    The first problem begins at the vertex that `slots`, `inverse` and `counts` hold; the last leaves its own.
    """
    p = lines.shape[2]
    for problem in range(len(b)):
        own = owner[problem]
        primal = Side(-1.0, p, transposes[own], tables[0], lines[0], slots[0, 0], slots[0, 1])
        dual = Side(1.0, p, matrices[own], tables[1], lines[1], slots[1, 0], slots[1, 1])
        b_size, cost_size = _load(primal, dual, scales[own], b[problem], least[problem], cost[problem])
        counts[SIZE], counts[STEPS] = 0 if problem else counts[SIZE], 0
        for slot in range(counts[SIZE]):
            _fetch(primal, dual, slot)
            _fetch(dual, primal, slot)
        if len(start):
            _seat(primal, dual, inverse, counts, start[problem])
        if counts[SIZE]:
            _repair(primal, dual, inverse, counts, margins[problem, 0] / b_size)
        _place(primal, dual, inverse, counts[SIZE], 0.0)
        _fit_row(primal, dual, inverse, counts[SIZE], True)
        if not counts[SIZE]:
            _place(dual, primal, inverse, counts[SIZE], 0.0)
        next_pivot, steps = np.inf, 0
        for level in range(margins.shape[1]):
            time = min(margins[problem, level] / b_size, UNBOUNDED)
            if next_pivot > time:
                next_pivot = _walk(primal, dual, inverse, counts, time)
            _record(primal, dual, counts[SIZE], time, b_size, theta[problem, level], image[problem, level])
            _record(dual, primal, counts[SIZE], 0.0, -cost_size, u[problem, level], coimage[problem, level])
            outcomes[0, problem, level], steps = counts[STEPS] - steps, counts[STEPS]
            outcomes[1, problem, level] = next_pivot < -MIN_SHORTFALL


@compiled
def _load(
    primal: Side, dual: Side, scales: ndarray, b: ndarray, least: ndarray, cost: ndarray
) -> tuple[float, float]:
    """Scale a problem so that the largest |b| and the least cost are 1, and return what they were."""
    left, right, b_size, cost_size = scales[0], scales[1], 0.0, np.inf
    for i in range(len(b)):
        b_size, cost_size = max(b_size, abs(b[i]) * left[i]), min(cost_size, cost[i] * right[i])
    b_size = b_size or 1.0
    rows, columns = primal.table, dual.table
    for i in range(len(b), primal.p):
        rows[LEAST, i] = columns[LEAST, i] = UNBOUNDED
    for i in range(len(b)):
        rows[SCALE, i], rows[SPREAD, i], rows[OFFSET, i] = left[i], left[i], b[i] * left[i] / b_size
        columns[SCALE, i], columns[SPREAD, i], columns[OFFSET, i] = right[i], 0.0, 0.0
        rows[LEAST, i] = min(least[i] * left[i] / b_size, UNBOUNDED)
        columns[LEAST, i] = min(cost[i] * right[i] / cost_size, UNBOUNDED)
    return b_size, cost_size


@compiled
def _record(side: Side, other: Side, k: int, time: float, unit: float, out: ndarray, image: ndarray) -> None:
    """The coefficients at this time, and for the certificate their product with the matrix, made afresh."""
    p, table, found = side.p, side.table, side.table[MOVE]
    for slot in range(k):
        j, value = side.held[slot], table[VALUE, p + slot] + time * table[SLOPE, p + slot]
        found[p + slot] = 0.0 if abs(value) <= NEGLIGIBLE else value * unit
        out[j] = found[p + slot] * other.table[SCALE, j]
    _combine(side.lines, found[p : p + k], found[:p])
    for i in range(len(image)):
        image[i] = -found[i] / table[SCALE, i]


@compiled
def _walk(side: Side, other: Side, inverse: ndarray, counts: ndarray, until: float) -> float:
    """Pivot until no value of `side` is out of bounds at t = `until`.

    Return the time of the next pivot; or, negated, a violation that no pivot mends.
    """
    table = side.table
    while counts[STEPS] < counts[MAX_STEPS] and counts[SIZE] < len(inverse):
        size = side.p + counts[SIZE]
        value, slope, lower, upper, times = (
            table[VALUE],
            table[SLOPE],
            table[LOWER],
            table[UPPER],
            table[SCRATCH],
        )
        for i in range(size):
            above, below = value[i] - upper[i], lower[i] - value[i]
            beyond, speed = max(above, below), table[WIDENING, i] + (-slope[i] if above > below else slope[i])
            times[i] = (beyond if beyond > MIN_VIOLATION else 0.0) / max(speed, TINY_SPEED)
        i = _largest(times[:size])
        if not times[i] > until:
            return times[i]
        beyond = value[i] - min(max(value[i], lower[i]), upper[i])
        if not _pivot(side, other, inverse, counts, i, beyond):
            # The move that found no pivot is a Farkas vector, over whose rows the violation may be spread.
            return -abs(beyond) / _length(other.table[MOVE, side.p : size + (i < side.p)])
    return 0.0


@compiled
def _pivot(side: Side, other: Side, inverse: ndarray, counts: ndarray, i: int, beyond: float) -> bool:
    """Bring value i of `side` back to the bound that it is `beyond`, if some pivot can."""
    k, p, direction = counts[SIZE], side.p, copysign(1.0, beyond)
    heading = side.sign * direction
    k_other = _free_partner(other, side, inverse, k, i, heading)
    table = other.table
    value, move, lower, upper, rates = table[VALUE], table[MOVE], table[LOWER], table[UPPER], table[SCRATCH]
    least = max(MIN_PIVOT, ROUNDING * _length(move[p : p + k_other]))
    for j in range(p + k_other):
        above, below, size = upper[j] - value[j], value[j] - lower[j], abs(move[j])
        rates[j] = (size if size > least else 0.0) / max(above if move[j] * heading > 0 else below, MIN_SLACK)
    j = _largest(rates[: p + k_other])
    if not rates[j] >= MIN_RATE:
        return False
    _add(value[: p + k_other], heading / rates[j], move)

    k_side = _free_partner(side, other, inverse, k, j, other.sign * (heading if move[j] > 0 else -heading))
    table, pivot = side.table, side.table[MOVE, i]
    _add(table[VALUE, : p + k_side], -beyond / pivot, table[MOVE])
    _add(table[SLOPE, : p + k_side], (direction * table[WIDENING, i] - table[SLOPE, i]) / pivot, table[MOVE])
    _update_inverse(side, other, inverse, k_side, k_other, pivot)
    _stop(other, inverse, j, k_other, k_side)
    counts[SIZE] = _stop(side, inverse, i, k_side, k_other)
    counts[STEPS] += 1
    return True


@compiled
def _free_partner(side: Side, other: Side, inverse: ndarray, k: int, variable: int, sign: float) -> int:
    """Free the partner of the other side's `variable`, and set how all of `side` moves with it.

    A residual's partner is a new coefficient of this `sign`, in slot k. Return the number of slots.
    """
    p, table = side.p, side.table
    if variable >= p:
        i, bound = other.held[variable - p], side.sign * other.signs[variable - p]
        table[LOWER, i], table[UPPER, i] = -table[WIDTH, i], table[WIDTH, i]
        table[VALUE, i], table[SLOPE, i] = bound * table[WIDTH, i], bound * table[WIDENING, i]
    else:
        side.held[k], side.signs[k] = variable, sign
        _fetch(side, other, k)
        _open(side, k)
        for slot in range(k + 1):
            inverse[_at(side, k, slot)] = 0.0
    if _set_move(side, other, inverse, k, variable - p) > GRAVE_DRIFT:
        for across in range(k):
            _set_move(side, other, inverse, k, across)
            for slot in range(k):
                inverse[_at(side, slot, across)] = table[MOVE, p + slot]
        _set_move(side, other, inverse, k, variable - p)
    return k + (variable < p)


@compiled
def _set_move(side: Side, other: Side, inverse: ndarray, k: int, freed: int) -> float:
    """How `side` moves as the residual that slot `freed` pins falls by 1, or else coefficient k rises by 1.

    The other pinned residuals must stand still. Return how far they moved before any refinement.
    """
    p, move, gaps = side.p, side.table[MOVE], side.table[SCRATCH]
    for slot in range(k):
        move[p + slot] = inverse[_at(side, slot, freed)] if freed >= 0 else 0.0
        gaps[slot] = 0.0 if freed >= 0 else side.lines[k, other.held[slot]]
    drift = 0.0
    for refining in range(2):
        if refining or freed < 0:
            _back_solve(side, inverse, gaps, gaps[p : p + k])
            _add(move[p : p + k], 1.0, gaps[p:])
        move[p + k] = 1.0
        _combine(side.lines, move[p : p + k + (freed < 0)], move[:p])
        for slot in range(k):
            gaps[slot] = -move[other.held[slot]] - (slot == freed)
            drift = max(drift, abs(gaps[slot]))
        if drift <= SLIGHT_DRIFT:
            break
    return drift


@compiled
def _stop(side: Side, inverse: ndarray, variable: int, k: int, k_other: int) -> int:
    """Pin a residual, or give a coefficient's slot to the last one. Return the number of slots."""
    p, table = side.p, side.table
    if variable < p:
        table[LOWER, variable], table[UPPER, variable] = -FAR, FAR
        return k
    slot, last = variable - p, k - 1
    side.held[slot], side.signs[slot] = side.held[last], side.signs[last]
    for field in range(MOVE):
        table[field, variable] = table[field, p + last]
    for i in range(p):
        side.lines[slot, i] = side.lines[last, i]
    for across in range(k_other):
        inverse[_at(side, slot, across)] = inverse[_at(side, last, across)]
    return last


@compiled
def _update_inverse(side: Side, other: Side, inverse: ndarray, k: int, k_other: int, pivot: float) -> None:
    """One rank-one term serves whether the block grows, shrinks, or trades a row or a column."""
    down, across = side.table[MOVE, side.p : side.p + k], other.table[MOVE, side.p : side.p + k_other]
    if side.sign > 0:
        down, across = across, down
    for slot in range(len(down)):
        _add(inverse[slot, : len(across)], -down[slot] / pivot, across)


@compiled
def _seat(primal: Side, dual: Side, inverse: ndarray, counts: ndarray, start: ndarray) -> None:
    """Pair the support of θ with that of u in `start` (2, p), as far as their block is not singular."""
    p, free = primal.p, primal.table[WIDTH]
    for i in range(p):
        free[i] = i < start.shape[1] and start[1, i] != 0 and primal.table[LEAST, i] < UNBOUNDED**0.5
    for j in range(start.shape[1]):
        if start[0, j] == 0 or dual.table[LEAST, j] >= UNBOUNDED**0.5:
            continue
        k = _free_partner(primal, dual, inverse, counts[SIZE], j, copysign(1.0, start[0, j]))
        sizes = primal.table[SCRATCH, :p]
        for i in range(p):
            sizes[i] = abs(primal.table[MOVE, i]) * free[i]
        i = _largest(sizes)
        if sizes[i] > MIN_PIVOT:
            _free_partner(dual, primal, inverse, k - 1, i, -copysign(1.0, start[1, i]))
            _update_inverse(primal, dual, inverse, k, k, primal.table[MOVE, i])
            counts[SIZE], free[i] = k, 0.0


@compiled
def _repair(primal: Side, dual: Side, inverse: ndarray, counts: ndarray, time: float) -> None:
    """Bring the prices within bounds, and before a path the values at its first `time` too."""
    _place(primal, dual, inverse, counts[SIZE], time)
    _place(dual, primal, inverse, counts[SIZE], 0.0)
    # The dual's walk needs feasible values. Mirroring them in their bounds amounts to another b.
    value, lower, upper = primal.table[VALUE], primal.table[LOWER], primal.table[UPPER]
    for i in range(primal.p + counts[SIZE]):
        value[i] = min(max(2 * min(max(value[i], lower[i]), upper[i]) - value[i], lower[i]), upper[i])
    _settle(dual, primal, inverse, counts)
    if time > 0:
        _place(primal, dual, inverse, counts[SIZE], time)
        _settle(primal, dual, inverse, counts)


@compiled
def _settle(side: Side, other: Side, inverse: ndarray, counts: ndarray) -> None:
    """Walk with every bound widened alike, past violations that are only rounding."""
    for i in range(side.p + counts[SIZE]):
        side.table[SLOPE, i], side.table[WIDENING, i] = 0.0, 1.0
    _walk(side, other, inverse, counts, MIN_PIVOT)


@compiled
def _place(side: Side, other: Side, inverse: ndarray, k: int, time: float) -> None:
    """Compute the bounds and values of the vertex afresh, with the widths of this `time`."""
    table = side.table
    for i in range(side.p):
        width = min(table[LEAST, i] + time * table[SPREAD, i], UNBOUNDED)
        table[WIDTH, i], table[LOWER, i], table[UPPER, i] = width, -width, width
        table[WIDENING, i] = table[SPREAD, i]
    for slot in range(k):
        _open(side, slot)
        table[LOWER, other.held[slot]], table[UPPER, other.held[slot]] = -FAR, FAR
    _fit_row(side, other, inverse, k, False)


@compiled
def _fit_row(side: Side, other: Side, inverse: ndarray, k: int, slopes: bool) -> None:
    """The values, or slopes, that put each pinned residual on its bound. A second round mends rounding."""
    p, table = side.p, side.table
    found, move, widths = table[SLOPE if slopes else VALUE], table[MOVE], table[SPREAD if slopes else WIDTH]
    for i in range(p + k):
        found[i] = table[OFFSET, i] if i < p and not slopes else 0.0
    for _ in range(2 if k else 0):
        for slot in range(k):
            i = other.held[slot]
            table[SCRATCH, slot] = side.sign * other.signs[slot] * widths[i] - found[i]
        _back_solve(side, inverse, table[SCRATCH], move[p : p + k])
        _combine(side.lines, move[p : p + k], move[:p])
        _add(found[: p + k], 1.0, move)


@compiled
def _open(side: Side, slot: int) -> None:
    """A coefficient at zero, free to move in the direction of its sign."""
    table, i, end = side.table, side.p + slot, copysign(FAR, side.signs[slot])
    table[VALUE, i] = table[SLOPE, i] = table[WIDENING, i] = 0.0
    table[LOWER, i], table[UPPER, i] = min(end, 0.0), max(end, 0.0)


@compiled
def _fetch(side: Side, other: Side, slot: int) -> None:
    j = side.held[slot]
    line, scale = side.matrix[j], other.table[SCALE, j]
    for i in range(len(line)):
        side.lines[slot, i] = line[i] * side.table[SCALE, i] * scale
    for i in range(len(line), side.p):
        side.lines[slot, i] = 0.0


@compiled
def _at(side: Side, own: int, across: int) -> tuple[int, int]:
    """Where `inverse` holds the entry for a slot of this side and one of the other."""
    return (own, across) if side.sign < 0 else (across, own)


@compiled
def _back_solve(side: Side, inverse: ndarray, change: ndarray, out: ndarray) -> None:
    """The move of the coefficients that makes this `change` in the pinned residuals."""
    if side.sign > 0:
        _combine(inverse, change[: len(out)], out)
        return
    for slot in range(len(out)):
        total, row = 0.0, inverse[slot]
        for across in range(len(out)):
            total -= row[across] * change[across]
        out[slot] = total


@compiled
def _combine(rows: ndarray, weights: ndarray, out: ndarray) -> None:
    """out = −weights @ rows, to the end of its last block. Four rows share each pass over `out`."""
    for i in range(0, len(out), LANES):
        store(out, i, zero())
    odd = len(weights) % 4
    for s in range(odd):
        _add(out, -weights[s], rows[s])
    for s in range(odd, len(weights), 4):
        four = -weights[s], -weights[s + 1], -weights[s + 2], -weights[s + 3]
        for i in range(0, len(out), LANES):
            total = load(out, i)
            for row in range(4):
                total = plus_times(total, four[row], load(rows[s + row], i))
            store(out, i, total)


@compiled
def _add(out: ndarray, weight: float, row: ndarray) -> None:
    """out += weight × row, to the end of its last block."""
    for i in range(0, len(out), LANES):
        store(out, i, plus_times(load(out, i), weight, load(row, i)))


@compiled
def _length(vector: ndarray) -> float:
    total = 0.0
    for i in range(len(vector)):
        total += abs(vector[i])
    return total


@compiled
def _largest(sizes: ndarray) -> int:
    """The first largest of numbers that are not negative. As integers they compare in vectors."""
    bits, top = sizes.view(np.int64), 0
    for i in range(len(bits)):
        top = max(top, bits[i])
    for i in range(len(bits)):
        if bits[i] == top:
            return i
    return 0
