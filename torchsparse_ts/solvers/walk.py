"""The parametric dual simplex method, batched: each step pivots every problem once.

The bounds of the basic variables are widened by t times their `WIDENING`, and t falls to 0. Values move along
their slopes until one reaches a bound. That variable leaves the basis, and its price moves until another
price reaches a bound, which names the variable that enters.
"""

import torch
from torch import Tensor

from torchsparse_ts.solvers.basis import MIN_PIVOT, MIN_RATE, MIN_SLACK, MIN_VIOLATION, TINY_SPEED
from torchsparse_ts.solvers.kernels import argmax, nonzero, zeros
from torchsparse_ts.solvers.lone_walk import LoneWalk
from torchsparse_ts.solvers.tableau import Tableau
from torchsparse_ts.solvers.variables import (
    FAR,
    FIELDS,
    LOWER,
    SLOPE,
    UPPER,
    VALUE,
    WIDENING,
    excess,
    set_bounds,
)

MAX_STEPS_PER_COLUMN = 50
# On a CPU, this many problems or fewer are quicker one after another.
FEW_PROBLEMS = 8
# Finished problems are dropped once they are this share of the batch.
IDLE_SHARE = 0.15


def few(batch: Tensor) -> bool:
    return batch.is_cpu and len(batch) <= FEW_PROBLEMS


class Walk:
    """Follow t to 0, and record θ and u at each of `times` (B, L) on the way.

    With no times, the walk leaves `tableau` and `variables` at t = 0; otherwise it uses them up.
    """

    def __init__(self, tableau: Tableau, variables: Tensor, times: Tensor) -> None:
        self.tableau, self.variables, self.times, self.step = tableau, variables, times.clone(), 0
        self.first = torch.arange(len(times), device=times.device) * times.shape[1]
        self.recorded = zeros((2, times.numel(), variables.shape[-1]), variables)
        self.steps_at = torch.zeros_like(times, dtype=torch.long).flatten()
        self.infeasible, self.n_pivots = self.steps_at.bool(), torch.zeros_like(self.first)

    def run(self) -> None:
        max_steps = MAX_STEPS_PER_COLUMN * self.variables.shape[-1]
        while not few(self.first):
            if self.step >= max_steps:
                self._give_up(torch.ones_like(self.first, dtype=torch.bool))
            leaving, time = self._first_violated()
            self._record(time)
            n_moving = int(leaving.count_nonzero())
            if not n_moving:
                return
            if not self.times.numel():
                self.n_pivots += leaving[:, 0].sign()
            elif n_moving <= (1 - IDLE_SHARE) * len(leaving):
                order = self.tableau.keep(leaving[:, 0] > 0)
                self.variables = self.variables.flatten(0, 1).index_select(1, order).unflatten(0, (-1, 2))
                self.times, self.first, leaving = self.times[order], self.first[order], leaving[order]
            self._pivot(leaving)
        for index in range(len(self.first)):
            self.n_pivots[index] = LoneWalk(self, index).run(max_steps)

    def _first_violated(self) -> tuple[Tensor, Tensor]:
        """The row that reaches a bound first (0 if none does), and the t at which it does."""
        rows = self.variables[:, 0]
        beyond = excess(rows).hardshrink(MIN_VIOLATION)
        speed = torch.addcmul(rows[WIDENING], beyond.sign(), rows[SLOPE], value=-1).clamp_min_(TINY_SPEED)
        times = beyond.div_(speed).abs_()
        leaving = argmax(times)
        return leaving, times.gather(1, leaving)

    def _record(self, time: Tensor) -> None:
        problem, level = nonzero(self.times >= time)
        if not len(problem):
            return
        planes = self.variables.flatten(0, 1)[: 2 * SLOPE + 1].index_select(1, problem)
        (labels, values, slope), position = planes.split(2), self.first[problem] + level
        values[0].addcmul_(slope[0], self.times[problem, level].unsqueeze(1))
        # The rows hold θ and the columns u; their other variables land on the spare index 0.
        labels[1].neg_()
        places = labels.clamp_min_(0).long().add_(position.unsqueeze(1), alpha=labels.shape[2])
        self.recorded.flatten(1).scatter_(1, places.flatten(1), values.flatten(1))
        self.steps_at.index_fill_(0, position, self.step)
        self.times[problem, level] = -1.0

    def _pivot(self, i: Tensor) -> None:
        tableau, sign, (rows, columns) = self.tableau, self.tableau.sign, self.variables.unbind(1)
        leaving = rows.gather(2, i.expand(len(FIELDS), -1, -1))
        _, value_i, slope_i, piece_i, width_i, widening_i, _, _ = leaving.unbind()
        beyond = excess(leaving)
        side, row, price = beyond.sign(), tableau.row(i), columns[VALUE]

        drift = row * (side * -sign)
        rates = drift.hardshrink(MIN_PIVOT)
        room = (rates * FAR**2).clamp_(columns[LOWER], columns[UPPER]).sub_(price)
        j = argmax(rates.div_(room.abs_().clamp_min_(MIN_SLACK)).abs_())
        # A variable that leaves for piece 0 may cross it first, and so re-enter in its own row.
        column_rate, own_rate = rates.gather(1, j), piece_i.abs().div_((2 * width_i).clamp_min_(MIN_SLACK))
        rate, crosses = torch.maximum(column_rate, own_rate), own_rate >= column_rate
        if (blocked := rate < MIN_RATE * side.abs()).any():
            self._give_up(blocked[:, 0], infeasible=True)
            return
        advance = rate.clamp_min_(MIN_RATE).reciprocal_()
        price.addcmul_(drift, advance)

        pivot = row.gather(1, j.masked_fill_(crosses, 0)).masked_fill_(crosses, -sign)
        column, closing = tableau.column(j), slope_i.addcmul(side, widening_i, value=-1)
        move, turn = beyond.div_(pivot), closing.div_(pivot)
        rows[VALUE].addcmul_(column, move, value=-1)
        rows[SLOPE].addcmul_(column, turn, value=-1)
        tableau.exchange(i, j, row, column, pivot)

        torch.mul(piece_i, width_i, out=value_i).addcmul_(side, advance)
        piece_i += side
        entering = torch.where(crosses, leaving, columns.gather(2, j.expand_as(leaving)))
        _, value_j, slope_j, piece_j, width_j, widening_j, _, _ = entering.unbind()
        heading = pivot.sign_().mul_(side).mul_(-sign)
        torch.mul(piece_j, width_j, out=value_j).sub_(move, alpha=sign)
        torch.mul(turn, -sign, out=slope_j).addcmul_(heading, widening_j, value=-1)
        piece_j += heading
        swapped = torch.stack([entering, leaving.masked_fill_(crosses, 0.0)], 1)
        set_bounds(swapped)
        self.variables.scatter_(3, torch.stack([i, j]).expand_as(swapped), swapped)
        self.step += 1

    def _give_up(self, problems: Tensor, infeasible: bool = False) -> None:
        """Lift all bounds of these problems, so that they stay where they are."""
        self.variables[LOWER, 0, problems], self.variables[UPPER, 0, problems] = -FAR, FAR
        problem, level = nonzero((self.times >= 0) & problems.unsqueeze(1))
        self.infeasible[self.first[problem] + level] = infeasible
