"""The parametric dual simplex method, batched: each step pivots every problem once.

The bounds of the basic variables are widened by t times their `WIDENING`, and t falls to 0. Values move along
their slopes until one reaches a bound. That variable leaves the basis, and its price moves until another
price reaches a bound, which names the variable that enters.
"""

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import zeros
from torchsparse_ts.solvers.arrays import Array, add_product, array, at_least, indices, nonzero, select, signs
from torchsparse_ts.solvers.lone_walk import LoneWalk
from torchsparse_ts.solvers.tableau import Tableau
from torchsparse_ts.solvers.tolerances import MIN_PIVOT, MIN_RATE, MIN_VIOLATION, TINY_SPEED
from torchsparse_ts.solvers.variables import (
    FAR,
    LOWER,
    SLOPE,
    UPPER,
    VALUE,
    closing_speed,
    excess,
    room,
    turned,
)

MAX_STEPS_PER_COLUMN = 50
# On a CPU, this many problems or fewer are quicker one after another.
FEW_PROBLEMS = 8
# Finished problems are dropped once they are this share of the batch.
IDLE_SHARE = 0.12


def few(batch: Array) -> bool:
    return not isinstance(batch, Tensor) and len(batch) <= FEW_PROBLEMS


class Walk:
    """Follow t to 0, and record θ and u at each of `times` (B, L) on the way.

    A walk of one problem, or with no times, leaves `tableau` and `variables` at t = 0. Others use them up.
    `variables` must be contiguous. `steps_at` counts the pivots up to each time, and `n_pivots` those of a
    walk with no times.
    """

    def __init__(self, tableau: Tableau, variables: Array, times: Tensor) -> None:
        self.tableau, self.step = tableau, 0
        self.recorded = zeros((2, *times.shape, variables.shape[-1]), times)
        self.steps_at = times.new_zeros(times.shape, dtype=torch.long)
        self.infeasible, self.n_pivots = self.steps_at.bool(), self.steps_at.new_zeros(len(times))
        self.variables, self.times = variables, array(times.clone(memory_format=torch.contiguous_format))
        self.problems = array(torch.arange(len(times), device=times.device))

    def run(self) -> None:
        max_steps = MAX_STEPS_PER_COLUMN * self.variables.shape[-1]
        while not few(self.problems) and self._advance(max_steps):
            pass
        if few(self.problems):
            for index, problem in enumerate(self.problems):
                self.n_pivots[problem] = LoneWalk(self, index).run(max_steps)
        self.variables[:, 1, :, 0] = self.recorded[..., 0] = 0.0

    def _advance(self, max_steps: int) -> bool:
        """Take one step. Return whether any problem had one to take."""
        if self.step >= max_steps:
            self._give_up(self.tableau.every)
        i, time = self._first_violated()
        self._record(time)
        moving = i > 0
        if not (n_moving := int(moving.sum())):
            return False
        if not self.times.shape[1]:
            array(self.n_pivots)[:] += moving
        elif n_moving <= (1 - IDLE_SHARE) * len(i):
            order = self.tableau.keep(moving)
            self.variables = select(self.variables, 2, order)
            self.times, self.problems, i = self.times[order], self.problems[order], i[order]
        self._pivot(i)
        return True

    def _first_violated(self) -> tuple[Array, Array]:
        """The row that reaches a bound first (0 if none does), and the t at which it does."""
        rows = self.variables[:, 0]
        beyond = excess(rows)
        speed = at_least(closing_speed(rows, signs(beyond)), TINY_SPEED)
        return self._largest_ratio(abs(beyond), speed, MIN_VIOLATION)

    def _largest_ratio(self, sizes: Array, divisors: Array, least_size: float) -> tuple[Array, Array]:
        ratios, every = sizes / divisors, self.tableau.every
        index = ratios.argmax(1)
        if index[sizes[every, index] <= least_size].any():
            ratios *= sizes > least_size
            index = ratios.argmax(1)
        return index, ratios[every, index]

    def _pivot(self, i: Array) -> None:
        """Let row i leave. `row` and `column` are lines of sign · M, and prices move by −Mᵀ."""
        tableau, sign, every = self.tableau, self.tableau.sign, self.tableau.every
        rows, columns = self.variables[:, 0], self.variables[:, 1]
        # Variables by their place in the batch, since one flat index is the quickest.
        flat, (count, size) = self.variables.reshape(len(rows), -1), rows.shape[1:]
        leaving = select(flat, 1, row_place := every * size + i)
        beyond = excess(leaving)
        side = signs(beyond)
        speed = closing_speed(leaving, side)
        # The leaving variable waits in the spare column. If it crosses its whole piece first, it re-enters.
        row, columns[:, :, 0] = tableau.row(i), turned(leaving, side)
        row[:, 0] = -sign
        drift = row * (-sign * side)[:, None]
        j, rate = self._largest_ratio(abs(drift), room(columns, drift), MIN_PIVOT)
        if (blocked := rate < MIN_RATE * abs(side)).any():
            self._give_up(nonzero(blocked), infeasible=True)
            return
        add_product(columns[VALUE], drift, 1 / at_least(rate, MIN_RATE)[:, None])

        pivot, column, column_place = row[every, j], tableau.column(j), (every + count) * size + j
        flat[:, row_place] = turned(select(flat, 1, column_place), -sign * side * signs(pivot))
        leaving[VALUE] = columns[VALUE, :, 0]
        flat[:, column_place] = leaving
        row[:, 0], column[every, i] = 0.0, sign  # so that the entering variable moves with the others
        add_product(rows[VALUE], column, (-beyond / pivot)[:, None])
        add_product(rows[SLOPE], column, (side * speed / pivot)[:, None])
        tableau.exchange(i, j, row, column, pivot)
        self.step += 1

    def _record(self, time: Array) -> None:
        """Record the vertex at each waiting time from `time` on, and mark those as done."""
        times, n_levels = self.times.reshape(-1), self.times.shape[1]
        due = nonzero((self.times >= time[:, None]).reshape(-1))
        if not len(due):
            return
        index = due // n_levels
        # LABEL, VALUE and SLOPE are the first fields; of the last, only the rows' plane is needed.
        planes = self.variables.reshape(-1, *self.variables.shape[2:])[: 2 * SLOPE + 1]
        row_label, column_label, value, price, slope = select(planes, 1, index)
        add_product(value, slope, times[due][:, None])
        # `due` counts in the shrunken batch, and `position` in the whole.
        position = due + (self.problems[index] - index) * n_levels
        first, (theta, dual) = position[:, None] * value.shape[1], array(self.recorded).reshape(2, -1)
        # The rows hold θ and the columns u; their other variables land on the spare index 0.
        theta[at_least(indices(row_label), 0) + first] = value
        dual[at_least(indices(-column_label), 0) + first] = price
        array(self.steps_at).reshape(-1)[position], times[due] = self.step, -1.0

    def _give_up(self, index: Array, infeasible: bool = False) -> None:
        """Lift all bounds of these problems, so that they stay where they are."""
        self.variables[LOWER, 0, index], self.variables[UPPER, 0, index] = -FAR, FAR
        array(self.infeasible)[self.problems[index]] |= (self.times[index] >= 0) & infeasible
