"""The parametric dual simplex method, compiled, for one problem after another.

A walk widens one side's bounds by t times their `WIDENING`, and lets t fall to 0. Values are held at t = 0,
with their slopes in t. The first to reach a bound stops there, and its partner on the other side moves until
some value of that side reaches a bound too, whose partner is then set free.
"""

from math import copysign

import numpy as np
from numpy import ndarray

from torchsparse_ts.linalg.compiler import compiled, entry_point, inlined
from torchsparse_ts.solvers.certificate import NEGLIGIBLE, UNBOUNDED
from torchsparse_ts.solvers.pivots.vectors import add_to, combine, largest, length
from torchsparse_ts.solvers.pivots.vertex import (
    LEAST,
    LOWER,
    MOVE,
    OFFSET,
    SCALE,
    SCRATCH,
    SLOPE,
    SPREAD,
    UPPER,
    VALUE,
    WIDENING,
    WIDTH,
    Side,
    fetch,
    fit_row,
    free_partner,
    place,
    stop,
    update_inverse,
)

# These assume entries of A, b and the costs near 1, which `_load` brings about.
MIN_VIOLATION = 2e-13
MIN_SHORTFALL = 1e-7  # a smaller violation that no pivot mends does not prove a problem infeasible
MIN_PIVOT = 1e-9  # less would make the basis singular
ROUNDING = 1e-12  # of a move's length: a smaller entry of it is no pivot
MIN_SLACK = 1e-12  # keeps every step positive, so ties cannot cycle and go to the largest pivot
MIN_RATE = 1e-25  # a value that nears its bound more slowly has none
TINY_SPEED = 1e-20  # a violation that t does not close comes first

SIZE, STEPS, MAX_STEPS = range(3)  # entries of `counts`


@entry_point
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
    p = b.shape[1]
    for problem in range(len(b)):
        own = owner[problem]
        primal = Side(-1.0, p, transposes[own], tables[0], lines[0], slots[0, 0], slots[0, 1])
        dual = Side(1.0, p, matrices[own], tables[1], lines[1], slots[1, 0], slots[1, 1])
        b_size, cost_size = _load(primal, dual, scales[own], b[problem], least[problem], cost[problem])
        counts[SIZE], counts[STEPS] = 0 if problem else counts[SIZE], 0
        for slot in range(counts[SIZE]):
            fetch(primal, dual, slot)
            fetch(dual, primal, slot)
        if len(start):
            _seat(primal, dual, inverse, counts, start[problem])
        if counts[SIZE]:
            _repair(primal, dual, inverse, counts, margins[problem, 0] / b_size)
        place(primal, dual, inverse, counts[SIZE], 0.0)
        fit_row(primal, dual, inverse, counts[SIZE], True)
        if not counts[SIZE]:
            place(dual, primal, inverse, counts[SIZE], 0.0)
        next_pivot = np.inf
        steps = 0
        for level in range(margins.shape[1]):
            time = min(margins[problem, level] / b_size, UNBOUNDED)
            if next_pivot > time:
                next_pivot = _walk(primal, dual, inverse, counts, time)
            _record(primal, dual, counts[SIZE], time, b_size, theta[problem, level], image[problem, level])
            _record(dual, primal, counts[SIZE], 0.0, -cost_size, u[problem, level], coimage[problem, level])
            outcomes[0, problem, level] = counts[STEPS] - steps
            steps = counts[STEPS]
            outcomes[1, problem, level] = next_pivot < -MIN_SHORTFALL


@compiled
def _load(
    primal: Side, dual: Side, scales: ndarray, b: ndarray, least: ndarray, cost: ndarray
) -> tuple[float, float]:
    """Scale a problem so that the largest |b| and the least cost are 1, and return what they were."""
    left = scales[0]
    right = scales[1]
    b_size = 0.0
    cost_size = np.inf
    for i in range(len(b)):
        b_size = max(b_size, abs(b[i]) * left[i])
        cost_size = min(cost_size, cost[i] * right[i])
    b_size = b_size or 1.0
    rows = primal.table
    columns = dual.table
    for i in range(len(b)):
        rows[SCALE, i], rows[SPREAD, i], rows[OFFSET, i] = left[i], left[i], b[i] * left[i] / b_size
        columns[SCALE, i], columns[SPREAD, i], columns[OFFSET, i] = right[i], 0.0, 0.0
        rows[LEAST, i] = min(least[i] * left[i] / b_size, UNBOUNDED)
        columns[LEAST, i] = min(cost[i] * right[i] / cost_size, UNBOUNDED)
    return b_size, cost_size


@compiled
def _record(side: Side, other: Side, k: int, time: float, unit: float, out: ndarray, image: ndarray) -> None:
    """The coefficients at this time, and for the certificate their product with the matrix, made afresh."""
    p = side.p
    table = side.table
    found = side.table[MOVE]
    for slot in range(k):
        j = side.held[slot]
        value = table[VALUE, p + slot] + time * table[SLOPE, p + slot]
        found[p + slot] = 0.0 if abs(value) <= NEGLIGIBLE else value * unit
        out[j] = found[p + slot] * other.table[SCALE, j]
    combine(side.lines, found[p : p + k], found[:p])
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
        value = table[VALUE]
        slope = table[SLOPE]
        lower = table[LOWER]
        upper = table[UPPER]
        times = table[SCRATCH]
        for i in range(size):
            above = value[i] - upper[i]
            below = lower[i] - value[i]
            beyond = max(above, below)
            speed = table[WIDENING, i] + (-slope[i] if above > below else slope[i])
            times[i] = (beyond if beyond > MIN_VIOLATION else 0.0) / max(speed, TINY_SPEED)
        i = largest(times[:size])
        if not times[i] > until:
            return times[i]
        beyond = value[i] - min(max(value[i], lower[i]), upper[i])
        if not _pivot(side, other, inverse, counts, i, beyond):
            # The move that found no pivot is a Farkas vector, over whose rows the violation may be spread.
            return -abs(beyond) / length(other.table[MOVE, side.p : size + (i < side.p)])
    return 0.0


@inlined
def _pivot(side: Side, other: Side, inverse: ndarray, counts: ndarray, i: int, beyond: float) -> bool:
    """Bring value i of `side` back to the bound that it is `beyond`, if some pivot can."""
    k = counts[SIZE]
    p = side.p
    direction = copysign(1.0, beyond)
    heading = side.sign * direction
    k_other = free_partner(other, side, inverse, k, i, heading)
    table = other.table
    value = table[VALUE]
    move = table[MOVE]
    lower = table[LOWER]
    upper = table[UPPER]
    rates = table[SCRATCH]
    least = max(MIN_PIVOT, ROUNDING * length(move[p : p + k_other]))
    for j in range(p + k_other):
        above = upper[j] - value[j]
        below = value[j] - lower[j]
        size = abs(move[j])
        rates[j] = (size if size > least else 0.0) / max(above if move[j] * heading > 0 else below, MIN_SLACK)
    j = largest(rates[: p + k_other])
    if not rates[j] >= MIN_RATE:
        return False
    add_to(value[: p + k_other], heading / rates[j], move)

    k_side = free_partner(side, other, inverse, k, j, other.sign * (heading if move[j] > 0 else -heading))
    table = side.table
    pivot = side.table[MOVE, i]
    add_to(table[VALUE, : p + k_side], -beyond / pivot, table[MOVE])
    add_to(
        table[SLOPE, : p + k_side], (direction * table[WIDENING, i] - table[SLOPE, i]) / pivot, table[MOVE]
    )
    update_inverse(side, other, inverse, k_side, k_other, pivot)
    stop(other, inverse, j, k_other, k_side)
    counts[SIZE] = stop(side, inverse, i, k_side, k_other)
    counts[STEPS] += 1
    return True


@inlined
def _seat(primal: Side, dual: Side, inverse: ndarray, counts: ndarray, start: ndarray) -> None:
    """Pair the support of θ with that of u in `start` (2, p), as far as their block is not singular."""
    p = primal.p
    free = primal.table[WIDTH]
    for i in range(p):
        free[i] = start[1, i] != 0 and primal.table[LEAST, i] < UNBOUNDED**0.5
    for j in range(start.shape[1]):
        if start[0, j] == 0 or dual.table[LEAST, j] >= UNBOUNDED**0.5:
            continue
        k = free_partner(primal, dual, inverse, counts[SIZE], j, copysign(1.0, start[0, j]))
        sizes = primal.table[SCRATCH, :p]
        for i in range(p):
            sizes[i] = abs(primal.table[MOVE, i]) * free[i]
        i = largest(sizes)
        if sizes[i] > MIN_PIVOT:
            free_partner(dual, primal, inverse, k - 1, i, -copysign(1.0, start[1, i]))
            update_inverse(primal, dual, inverse, k, k, primal.table[MOVE, i])
            counts[SIZE] = k
            free[i] = 0.0


@inlined
def _repair(primal: Side, dual: Side, inverse: ndarray, counts: ndarray, time: float) -> None:
    """Bring the prices within bounds, and before a path the values at its first `time` too."""
    place(primal, dual, inverse, counts[SIZE], time)
    place(dual, primal, inverse, counts[SIZE], 0.0)
    # The dual's walk needs feasible values. Mirroring them in their bounds amounts to another b.
    value = primal.table[VALUE]
    lower = primal.table[LOWER]
    upper = primal.table[UPPER]
    for i in range(primal.p + counts[SIZE]):
        value[i] = min(max(2 * min(max(value[i], lower[i]), upper[i]) - value[i], lower[i]), upper[i])
    _settle(dual, primal, inverse, counts)
    if time > 0:
        place(primal, dual, inverse, counts[SIZE], time)
        _settle(primal, dual, inverse, counts)


@inlined
def _settle(side: Side, other: Side, inverse: ndarray, counts: ndarray) -> None:
    """Walk with every bound widened alike, past violations that are only rounding."""
    for i in range(side.p + counts[SIZE]):
        side.table[SLOPE, i], side.table[WIDENING, i] = 0.0, 1.0
    _walk(side, other, inverse, counts, MIN_PIVOT)
