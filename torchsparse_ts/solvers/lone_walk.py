"""The steps of `walk.py` for one problem on a CPU, where a tensor operation costs more than its arithmetic.

With numbers in place of gathers, and NumPy views in place of tensors, a pivot takes a tenth of the time.
"""

from math import copysign
from typing import TYPE_CHECKING

import numpy as np

from torchsparse_ts.solvers.basis import MIN_PIVOT, MIN_RATE, MIN_SLACK, MIN_VIOLATION, TINY_SPEED
from torchsparse_ts.solvers.variables import FAR, LABEL

if TYPE_CHECKING:
    from torchsparse_ts.solvers.walk import Walk


class LoneWalk:
    """Problem `index` of `walk`, whose tensors it updates in place."""

    def __init__(self, walk: "Walk", index: int) -> None:
        self.tableau, self.step = walk.tableau.alone(index), walk.step
        self.rows, self.columns = walk.variables.numpy()[:, :, index].swapaxes(0, 1)
        _, self.value, self.slope, _, _, self.widening, self.lower, self.upper = self.rows
        _, self.price, _, _, _, _, self.least_price, self.most_price = self.columns
        self.times, first = walk.times.numpy()[index], walk.first.numpy()[index]
        self.theta, self.dual, self.steps_at, self.infeasible = (
            part.numpy()[first:] for part in (*walk.recorded, walk.steps_at, walk.infeasible)
        )
        self._view_tableau()

    def run(self, max_steps: int) -> int:
        """Walk to t = 0, and return the number of the last step."""
        waiting = sorted((time, level) for level, time in enumerate(self.times.tolist()) if time >= 0)
        while self.step < max_steps:
            i, time, beyond = self._first_violated()
            while waiting and waiting[-1][0] >= time:
                self._record(*waiting.pop())
            if not i:
                break
            if not self._pivot(i, beyond):
                self.infeasible[[level for _, level in waiting]] = True
                break
        for time, level in waiting:
            self._record(time, level)
        return self.step

    def _view_tableau(self) -> None:
        tableau = self.tableau
        self.base = tableau.base.numpy()[tableau.owner.numpy()[0, 0]]
        self.left, self.right = tableau.left.numpy()[0], tableau.right.numpy()[0]

    def _record(self, time: float, level: int) -> None:
        self.theta[level][np.maximum(self.rows[LABEL], 0).astype(int)] = self.value + time * self.slope
        self.dual[level][np.maximum(-self.columns[LABEL], 0).astype(int)] = self.price
        self.steps_at[level] = self.step

    def _first_violated(self) -> tuple[int, float, float]:
        beyond = self.value - np.minimum(np.maximum(self.value, self.lower), self.upper)
        size, speed = np.abs(beyond), np.maximum(self.widening - np.sign(beyond) * self.slope, TINY_SPEED)
        i, time = _largest_ratio(size, speed, MIN_VIOLATION)
        return i, time, beyond.item(i)

    def _pivot(self, i: int, beyond: float) -> bool:
        """See `Walk._pivot`. Return whether any price reached a bound."""
        tableau, side = self.tableau, copysign(1.0, beyond)
        sign, m = tableau.sign, tableau.n_terms
        label_i, _, slope_i, piece_i, width_i, widening_i, _, _ = self.rows[:, i].tolist()
        left, right = self.left[:m], self.right[:m]
        row = left[:, i].dot(right)
        row += self.base[i]

        room = np.minimum(np.maximum(row * (-side * sign * FAR**2), self.least_price), self.most_price)
        room -= self.price
        j, column_rate = _largest_ratio(np.abs(row), np.maximum(np.abs(room), MIN_SLACK), MIN_PIVOT)
        own_rate = abs(piece_i) / max(2 * width_i, MIN_SLACK)
        rate, closing = max(column_rate, own_rate), slope_i - side * widening_i
        if not rate >= MIN_RATE:
            return False
        self.price -= row * (side * sign / rate)
        self.step += 1
        if own_rate >= column_rate:
            self.rows[:, i] = _fields(label_i, beyond, closing - side * widening_i, side, width_i, widening_i)
            return True

        pivot, column = row.item(j), np.add(right[:, j].dot(left), self.base[:, j], out=self.left[m])
        move, turn = beyond / pivot, closing / pivot
        self.value -= column * move
        self.slope -= column * turn
        column[i], row[j] = pivot + sign, pivot - sign
        np.multiply(row, -1 / pivot, out=self.right[m])
        tableau.n_terms += 1
        if tableau.n_terms == len(self.left):
            tableau.fold()
            self._view_tableau()

        label_j, _, _, piece_j, width_j, widening_j, _, _ = self.columns[:, j].tolist()
        heading = copysign(1.0, -sign * side * pivot)
        value_j, slope_j = piece_j * width_j - sign * move, -sign * turn - heading * widening_j
        self.rows[:, i] = _fields(label_j, value_j, slope_j, piece_j + heading, width_j, widening_j)
        self.columns[:, j] = _fields(
            label_i, piece_i * width_i + side / rate, 0.0, piece_i + side, width_i, widening_i
        )
        return True


def _largest_ratio(sizes: np.ndarray, divisors: np.ndarray, least_size: float) -> tuple[int, float]:
    ratios = sizes / divisors
    index = int(ratios.argmax())
    if not sizes.item(index) > least_size:
        ratios[~(sizes > least_size)] = 0.0
        index = int(ratios.argmax())
    return index, ratios.item(index)


def _fields(
    label: float, value: float, slope: float, piece: float, width: float, widening: float
) -> tuple[float, ...]:
    return (
        label,
        value,
        slope,
        piece,
        width,
        widening,
        min(piece * FAR - width, 0.0),
        max(piece * FAR + width, 0.0),
    )
