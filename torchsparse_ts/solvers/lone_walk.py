"""The steps of `walk.py` for one problem on a CPU, where an array operation costs more than its arithmetic.

With plain numbers in place of a batch's vectors, a pivot takes an eighth of the time.
"""

from math import copysign
from typing import Any

import numpy as np

from torchsparse_ts.solvers.tolerances import (
    MIN_PIVOT,
    MIN_RATE,
    MIN_SLACK,
    MIN_VIOLATION,
    TINY_SPEED,
)
from torchsparse_ts.solvers.variables import FAR, LABEL, closing_speed, turned


class LoneWalk:
    """Problem `index` of `walk`, whose tensors it updates in place."""

    def __init__(self, walk: Any, index: int) -> None:
        self.tableau, self.step = walk.tableau.alone(index), walk.step
        self.rows, self.columns = walk.variables[:, :, index].swapaxes(0, 1)
        _, self.value, self.slope, _, _, self.widening, self.lower, self.upper = self.rows
        _, self.price, _, _, _, _, self.least_price, self.most_price = self.columns
        self.times = walk.times[index]
        self.theta, self.dual, self.steps_at, self.infeasible = (
            part.numpy()[walk.problems[index]] for part in (*walk.recorded, walk.steps_at, walk.infeasible)
        )
        self._view_tableau()

    def run(self, max_steps: int) -> int:
        """Walk to t = 0, and return the number of the last step."""
        waiting = sorted((time, level) for level, time in enumerate(self.times.tolist()) if time >= 0)
        while self.step < max_steps:
            beyond = self.value - np.minimum(np.maximum(self.value, self.lower), self.upper)
            speed = np.copysign(self.widening, beyond) - self.slope
            i, time = _largest_ratio(beyond, speed, MIN_VIOLATION, TINY_SPEED)
            while waiting and waiting[-1][0] >= time:
                self._record(*waiting.pop())
            if not i:
                break
            if not self._pivot(i, beyond.item(i)):
                self.infeasible[[level for _, level in waiting]] = True
                break
        for time, level in waiting:
            self._record(time, level)
        return self.step

    def _view_tableau(self) -> None:
        tableau = self.tableau
        self.base, self.left, self.right = tableau.base[tableau.owner[0]], tableau.left[0], tableau.right[0]

    def _record(self, time: float, level: int) -> None:
        self.theta[level][np.maximum(self.rows[LABEL], 0).astype(int)] = self.value + time * self.slope
        self.dual[level][np.maximum(-self.columns[LABEL], 0).astype(int)] = self.price
        self.steps_at[level] = self.step

    def _pivot(self, i: int, beyond: float) -> bool:
        """See `Walk._pivot` and `room`. Return False if the violation cannot be mended."""
        tableau, side, rows, columns = self.tableau, copysign(1.0, beyond), self.rows, self.columns
        sign, k, leaving = tableau.sign, tableau.n_terms, rows[:, i].tolist()
        left, right, speed = self.left[:k], self.right[:k], closing_speed(leaving, side)
        row, columns[:, 0] = left[:, i].dot(right), turned(leaving, side)
        row += self.base[i]
        row[0] = -sign
        room = np.minimum(np.maximum(row * (-side * sign * FAR**2), self.least_price), self.most_price)
        room -= self.price
        j, rate = _largest_ratio(row, room, MIN_PIVOT, MIN_SLACK)
        if not rate >= MIN_RATE:
            return False
        self.price -= row * (side * sign / rate)

        pivot, column = row.item(j), np.add(right[:, j].dot(left), self.base[:, j], self.left[k])
        rows[:, i] = turned(columns[:, j].tolist(), copysign(1.0, -sign * side * pivot))
        columns[:, j] = columns[:, 0]
        row[0], column[i] = 0.0, sign
        self.value -= column * (beyond / pivot)
        self.slope += column * (side * speed / pivot)
        column[i], row[j] = pivot + sign, pivot - sign
        np.multiply(row, -1 / pivot, self.right[k])
        tableau.n_terms, self.step = k + 1, self.step + 1
        if k + 1 == len(self.left):
            tableau.fold()
            self._view_tableau()
        return True


def _largest_ratio(
    sizes: np.ndarray, divisors: np.ndarray, least_size: float, least_divisor: float
) -> tuple[int, float]:
    """The largest |size| / max(|divisor|, least), among sizes that count. The floors seldom matter."""
    ratios = np.abs(sizes / divisors)
    index = int(ratios.argmax())
    if not (abs(sizes.item(index)) > least_size and abs(divisors.item(index)) >= least_divisor):
        sizes = np.abs(sizes)
        ratios = np.where(sizes > least_size, sizes / np.maximum(np.abs(divisors), least_divisor), 0.0)
        index = int(ratios.argmax())
    return index, ratios.item(index)
