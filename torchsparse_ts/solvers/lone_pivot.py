"""The pivots of `pivot.py` for one problem on a CPU, where a tensor operation costs more than its arithmetic.

With branches in place of masks, and NumPy views in place of tensors, a pivot takes a sixth of the time.
"""

from collections.abc import Iterator

import numpy as np
import torch

from torchsparse_ts.solvers.basis import (
    MIN_PIVOT,
    MIN_SLACK,
    MIN_VIOLATION,
    NEGLIGIBLE,
    NOISE_MARGIN,
    REFACTOR_EVERY,
    Basis,
)
from torchsparse_ts.solvers.programme import Programme

SPARE_SLOTS = 32
# Choosing the steepest of this many violated rows halves the pivots of a dense solution.
STEEPEST_OF = 8
# On more numbers than this torch starts its threads, which would fight NumPy's at every pivot.
ONE_THREAD = 32_000


class LoneWalk:
    """Problem `index` of a batch, with its basis. It keeps the rows A[T, :] and the columns A[:, S]."""

    def __init__(self, programme: Programme, basis: Basis, index: int) -> None:
        stack = programme.stack
        self.matrix = stack.matrices.numpy()[stack.owner.numpy()[index]]
        self.b, self.cost, self.tilt = (
            part.numpy()[index] for part in (programme.b, programme.cost, programme.tilt)
        )
        self.columns, self.rows, self.column_signs, self.row_signs, self.inverse = (
            part.numpy()[index] for part in vars(basis).values()
        )
        self._reseat(refactor=False)

    def follow(
        self, lams: np.ndarray, max_pivots: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int] | None]:
        """θ, u and the number of pivots at each row of `lams`, ending with None if one is infeasible."""
        total, exchanged = 0, False
        for lam in lams:
            before = total
            while (leaving := self._most_violated(lam, steepest=exchanged)) is not None:
                if total >= max_pivots:
                    return
                free, total = len(self.free_rows), total + 1
                if not self._pivot(*leaving):
                    yield None
                    return
                exchanged = len(self.free_rows) >= free
                if not self.free_rows or total % REFACTOR_EVERY == 0:
                    self._reseat(refactor=total % REFACTOR_EVERY == 0)
            theta, dual = np.zeros((2, len(lam)))
            theta[self.columns] = self.coefficients * (np.abs(self.coefficients) > NEGLIGIBLE)
            dual[self.rows] = self._multipliers()
            yield theta, dual, total - before

    def _multipliers(self) -> np.ndarray:
        return (self.cost[self.columns] * self.column_signs - self.tilt[self.columns]).dot(self.inverse)

    def _reseat(self, refactor: bool) -> None:
        """Move the basis to the first slots, with spare ones after them, and compute what pivots update."""
        by_column, by_row = self.columns.nonzero()[0], self.rows.nonzero()[0]
        used = len(by_row)
        width = min(used + SPARE_SLOTS, len(self.b))
        inverse, (slots, signs) = (
            np.zeros((width, width)),
            (np.zeros((2, width), kind) for kind in (int, float)),
        )
        slots[:, :used] = self.columns[by_column], self.rows[by_row]
        signs[:, :used] = self.column_signs[by_column], self.row_signs[by_row]
        (self.columns, self.rows), (self.column_signs, self.row_signs) = slots, signs
        self.basic_columns, self.tight_rows = self.matrix.T[self.columns], self.matrix[self.rows]
        inverse[:used, :used] = self.inverse[by_column][:, by_row]
        if refactor:
            fresh, singular = torch.linalg.inv_ex(
                torch.from_numpy(self.tight_rows[:used, self.columns[:used]])
            )
            inverse[:used, :used] = inverse[:used, :used] if singular else fresh.numpy()
        self.inverse, (self.w, self.v) = inverse, np.zeros((2, width))
        # NumPy has no rank-one update in place.
        by_block = (
            torch.from_numpy(part).split(max(1, ONE_THREAD // width)) for part in (self.inverse, self.w)
        )
        self.blocks, self.v_tensor = list(zip(*by_block, strict=True)), torch.from_numpy(self.v)
        self.free_columns, self.free_rows = (list(range(used, width)) for _ in range(2))
        multipliers = self._multipliers()
        self.magnitudes, self.price = (
            multipliers * self.row_signs,
            multipliers.dot(self.tight_rows) + self.tilt,
        )

    def _most_violated(self, lam: np.ndarray, steepest: bool) -> tuple[int, int, float] | None:
        """A violated row and −1, or 0 and a slot of the wrong sign; then the sign of the violation."""
        self.coefficients = self.inverse.dot(self.b[self.rows] - self.row_signs * lam[self.rows])
        residual = self.b - self.coefficients.dot(self.basic_columns)
        excess, signed = np.abs(residual) - lam, self.coefficients * self.column_signs
        row, slot = excess.argmax(), signed.argmin()
        by_row, by_slot = excess[row], -signed[slot]
        worst = max(by_row, by_slot)
        if worst < MIN_PIVOT and worst <= max(MIN_VIOLATION, NOISE_MARGIN * excess[self.rows].max()):
            return None
        if steepest and worst >= MIN_PIVOT:
            # Measure each violation against the length of the dual step that would mend it.
            rows = excess.argpartition(-min(STEEPEST_OF, len(excess)))[-STEEPEST_OF:]
            slots = (signed < -MIN_PIVOT).nonzero()[0]
            steps = np.concatenate([self.basic_columns[:, rows].T.dot(self.inverse), self.inverse[slots]])
            lengths = np.vecdot(steps, steps)
            lengths[: len(rows)] += 1
            violations = np.concatenate([excess[rows], -signed[slots]])
            best = (violations * (violations >= MIN_PIVOT) / np.sqrt(lengths)).argmax()
            if best < len(rows):
                row, by_row = rows[best], np.inf
            else:
                slot, by_slot = slots[best - len(rows)], np.inf
        if by_row >= by_slot:
            return int(row), -1, 1.0 if residual[row] > 0 else -1.0
        return 0, int(slot), -self.column_signs[slot]

    def _pivot(self, row: int, slot: int, direction: float) -> bool:
        """See `_Walk._pivot`. Return whether anything blocked the dual step."""
        v, w = self.v, self.w
        if row:
            self.basic_columns[:, row].dot(self.inverse, out=v)
            free = self.free_rows.pop()
            self.rows[free], self.row_signs[free], v[free] = row, direction, -1.0
            self.tight_rows[free] = self.matrix[row]
        else:
            np.negative(self.inverse[slot], out=v)
        step = v * -direction
        price_step, growth = step.dot(self.tight_rows), step * self.row_signs
        price_step[self.columns] = 0.0
        if not row:
            price_step[self.columns[slot]] = direction
        speed, room = np.abs(price_step), self.cost - np.sign(price_step) * self.price
        column, column_rate = _first_to_block(speed, room)
        freed, row_rate = _first_to_block(-growth, self.magnitudes)
        rate = max(column_rate, row_rate)
        if not rate > 0:
            return False
        self.price += price_step / rate
        self.magnitudes += growth / rate

        if column_rate >= row_rate:
            c = self.tight_rows[:, column]
            self.inverse.dot(c, out=w)
            free, pivot = self.free_columns.pop(), v.dot(c)
            self.columns[free], self.column_signs[free], w[free] = column, np.sign(price_step[column]), -1.0
            self.basic_columns[free] = self.matrix[:, column]
        else:
            np.negative(self.inverse[:, freed], out=w)
            pivot = -v[freed]
        for block, part_of_w in self.blocks:
            block.addr_(part_of_w, self.v_tensor, alpha=-1 / pivot)
        if column_rate < row_rate:
            self.rows[freed] = self.row_signs[freed] = self.magnitudes[freed] = 0
            self.inverse[:, freed] = self.tight_rows[freed] = 0.0
            self.free_rows.append(freed)
        if not row:
            self.columns[slot] = self.column_signs[slot] = 0
            self.inverse[slot] = self.basic_columns[slot] = 0.0
            self.free_columns.append(slot)
        return True


def _first_to_block(speed: np.ndarray, room: np.ndarray) -> tuple[int, float]:
    rates = speed / np.maximum(room, MIN_SLACK)
    first = rates.argmax()
    if speed[first] <= MIN_PIVOT:
        rates[speed <= MIN_PIVOT] = 0.0
        first = rates.argmax()
    return int(first), rates[first]
