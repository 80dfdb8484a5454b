"""The dual simplex method, batched: each step pivots every problem once, at the λ that it has reached."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.solvers.basis import (
    MIN_PIVOT,
    MIN_SLACK,
    MIN_VIOLATION,
    NEGLIGIBLE,
    NOISE_MARGIN,
    REFACTOR_EVERY,
    Basis,
)
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.kernels import argmax
from torchsparse_ts.solvers.lone_pivot import LoneWalk
from torchsparse_ts.solvers.programme import Programme

MAX_STEPS_PER_COLUMN = 50
SPARE_SLOTS = 6
# On a CPU, this many problems or fewer are quicker one after another.
FEW_PROBLEMS = 6
# A step pivots, or records, only if this share of the batch gains by it; the others wait.
BUSY_SHARE = 0.25
# A batch whose inverses hold more numbers is split: on a CPU to stay in cache, on a GPU to bound memory.
MAX_INVERSES = {"cpu": 2**20, "cuda": 2**27}


def pivot_path(programme: Programme, basis: Basis | None = None) -> Iterate:
    """Solve each problem at its λ in turn, from a dual feasible basis. Results have B·L rows."""
    n_problems, n_levels, size = programme.lam.shape
    theta = programme.b.new_zeros(n_problems * n_levels, size)
    n_iter = torch.zeros_like(theta[:, 0], dtype=torch.long)
    found = Iterate(theta, torch.zeros_like(theta), n_iter, n_iter.bool())
    first = torch.arange(0, len(theta), n_levels, device=theta.device).unsqueeze(1)
    lams = programme.lam.flatten(0, 1)
    basis = basis or Basis.empty(programme)
    # Each walk carries the one λ that each of its problems is at.
    current = replace(programme, lam=programme.lam[:, :1].clone())
    walks = [_Walk(current, basis, first, first + n_levels, torch.zeros_like(first))]
    while walks:
        walk = walks.pop()
        if lams.is_cpu and len(walk.position) <= FEW_PROBLEMS:
            walk.run_each_alone(lams, found, MAX_STEPS_PER_COLUMN * size)
        else:
            walks += walk.run(lams, found, MAX_STEPS_PER_COLUMN * size)
    return found


def pivot_from(programme: Programme, theta: Tensor, dual: Tensor) -> Iterate:
    """`pivot_path`, starting near any pair (θ, u).

    Raising the costs that u violates makes its basis dual feasible. Once that problem is solved the
    basis is primal feasible, and the same method on the dual programme restores the true costs.
    """
    basis = Basis.near(programme.stack, theta, dual)
    multipliers = basis.multipliers(programme.cost, programme.tilt)
    basis.row_signs = multipliers.new_ones(()).copysign(multipliers) * (basis.rows > 0)
    dual = torch.zeros_like(dual).scatter_(1, basis.rows, multipliers)
    price = programme.stack.cross(dual).abs().scatter_(1, basis.columns, 0.0)
    raised = price > programme.cost * (1 + MIN_PIVOT)
    found = pivot_path(
        replace(programme, cost=torch.where(raised, 2 * price - programme.cost, programme.cost)), basis
    )

    index = (raised.any(1).repeat_interleave(programme.lam.shape[1]) & ~found.infeasible).nonzero().squeeze(1)
    if len(index):
        rest = programme.unrolled(index)
        basis = Basis.near(rest.stack, found.theta[index], found.dual[index])
        second = pivot_path(rest.dual(), basis.of_dual())
        found.theta[index], found.dual[index] = second.dual, -second.theta
        found.n_iter[index] += second.n_iter
    return found


@dataclass
class _Walk:
    """Problems that pivot together. `position` (B, 1) is the row of the results that each is working on."""

    programme: Programme
    basis: Basis
    position: Tensor
    end: Tensor
    n_pivots: Tensor
    steps: int = 0

    def run_each_alone(self, lams: Tensor, found: Iterate, max_steps: int) -> None:
        theta, dual, n_iter, infeasible = (part.numpy() for part in vars(found).values())
        places = torch.cat([self.position, self.end, self.n_pivots], 1).tolist()
        for index, (first, end, so_far) in enumerate(places):
            levels = LoneWalk(self.programme, self.basis, index).follow(lams.numpy()[first:end], max_steps)
            for position, level in enumerate(levels, first):
                if level is None:
                    infeasible[position] = True
                else:
                    theta[position], dual[position], n_iter[position] = level
            n_iter[first] += so_far

    def run(self, lams: Tensor, found: Iterate, max_steps: int) -> list["_Walk"]:
        """Pivot until the batch should change shape, and return what is left of it."""
        n_problems, width = self.basis.columns.shape
        if n_problems > 1 and self.basis.inverse.numel() > MAX_INVERSES.get(lams.device.type, 2**20):
            by_size = self.basis.columns.count_nonzero(-1).argsort()
            return [self._take(half) for half in by_size.chunk(2)]
        free = width - int(self.basis.columns.count_nonzero(-1).max())
        if free < SPARE_SLOTS // 2:
            # A basis has at most one slot for each row, and needs one spare.
            extra = min(SPARE_SLOTS + width // 8, self.programme.b.shape[1] - width)
            self.basis, free = self.basis.widened(extra) if extra else self.basis, free + extra
        self._price()

        n_left = int((self.position < self.end).sum())
        while True:
            if not free:
                free = self.basis.columns.shape[1] - int(self.basis.columns.count_nonzero(-1).max())
                if not free:
                    return [self]
            theta, leaving, direction = self._most_violated()
            n_moving, last_step = int(leaving.count_nonzero()), self.steps >= max_steps
            busy = n_moving > BUSY_SHARE * n_left
            if n_left - n_moving > (0 if last_step else BUSY_SHARE * n_left):
                n_left -= self._record(leaving == 0, theta, lams, found)
            elif last_step:
                return []
            if busy and not last_step:
                free, self.steps = free - 1, self.steps + 1
                self.n_pivots += leaving.sign()
                entering = self._pivot(leaving, direction)
                if int(entering.count_nonzero()) < n_moving:
                    blocked = (leaving > 0) & (entering == 0) & (self.position < self.end)
                    found.infeasible[self.position[blocked]] = True
                    self.position = torch.where(blocked, self.end, self.position)
                    break
                if self.steps % REFACTOR_EVERY == 0:
                    self.basis = self.basis.refactored(self.programme.stack)
                    break
            if 4 * n_left <= 3 * n_problems:
                break
        left = (self.position < self.end).squeeze(1).nonzero().squeeze(1)
        return [self._take(left)] if len(left) else []

    def _take(self, index: Tensor) -> "_Walk":
        places = self.position[index], self.end[index], self.n_pivots[index]
        return _Walk(self.programme.take(index), self.basis.take(index), *places, steps=self.steps)

    def _price(self) -> None:
        """Compute what the ratio test keeps up to date: |u| on T, and tilt + Aᵀu."""
        programme, basis = self.programme, self.basis
        self.lam, self.blank = programme.lam[:, 0], torch.zeros_like(programme.b)
        self.lam[:, 0] = -MIN_VIOLATION
        multipliers = basis.multipliers(programme.cost, programme.tilt)
        self.magnitudes = multipliers * basis.row_signs
        self.price = programme.stack.cross(self.blank.scatter(1, basis.rows, multipliers)) + programme.tilt
        self.slot_numbers = self.blank.shape[1] + torch.arange(basis.rows.shape[1], device=basis.rows.device)

    def _most_violated(self) -> tuple[Tensor, Tensor, Tensor]:
        """θ, the index into [rows, slots of S] of the worst violation (0 if none), and its sign."""
        basis, b = self.basis, self.programme.b
        coefficients = basis.coefficients(b, self.lam)
        theta = self.blank.scatter(1, basis.columns, coefficients)
        residual = b - self.programme.stack.times(theta)
        excess = residual.abs().sub_(self.lam)
        excess[:, 0] = excess.gather(1, basis.rows).amax(1).mul_(NOISE_MARGIN)
        wrong_way = (coefficients * basis.column_signs).neg_()
        leaving = argmax(torch.cat([excess, wrong_way], 1))
        return theta, leaving, torch.cat([residual, coefficients], 1).gather(1, leaving).sign_()

    def _record(self, optimal: Tensor, theta: Tensor, lams: Tensor, found: Iterate) -> int:
        """Store the optimal problems and move them to their next λ. Return how many have none."""
        basis = self.basis
        index = (optimal & (self.position < self.end)).nonzero()[:, 0]
        position = self.position.index_select(0, index).squeeze(1)
        rows, multipliers = (
            part.index_select(0, index) for part in (basis.rows, self.magnitudes * basis.row_signs)
        )
        found.theta.index_copy_(0, position, theta.index_select(0, index).hardshrink(NEGLIGIBLE))
        found.dual.index_copy_(0, position, self.blank[: len(index)].scatter(1, rows, multipliers))
        found.n_iter.index_copy_(0, position, self.n_pivots.index_select(0, index).squeeze(1))
        self.n_pivots.index_fill_(0, index, 0)
        following = position + 1
        self.position.index_copy_(0, index, following.unsqueeze(1))
        last = following == self.end.index_select(0, index).squeeze(1)
        self.lam.index_copy_(0, index, lams.index_select(0, torch.where(last, position, following)))
        self.lam[:, 0] = -MIN_VIOLATION
        return int(last.count_nonzero())

    def _pivot(self, leaving: Tensor, direction: Tensor) -> Tensor:
        """Mend one violation per problem, and return what blocked the dual step (0 if nothing did).

        Either row i becomes tight or slot s leaves S; then either column j enters or slot t leaves T.
        With H = A[T, S]⁻¹, a = A[i, S] or −eₛ, and c = A[T, j] or −eₜ, put v = Hᵀa and w = Hc, each with
        −1 in the free slot that a new row or column takes. The dual moves along v, and in all four
        cases the new inverse is H − wvᵀ / vᵀc.
        """
        basis, stack, size = self.basis, self.programme.stack, self.blank.shape[1]
        row, left_slot = leaving * (leaving < size), (self.slot_numbers == leaving).double()
        v = basis.solve_transposed(stack.entries(row, basis.columns).sub_(left_slot))
        _occupy(basis.rows, basis.row_signs, v, row, direction)

        step = v * direction.neg()
        price_step = stack.cross(self.blank.scatter(1, basis.rows, step))
        price_step.scatter_(1, basis.columns, left_slot * direction)
        heading, shrinking = price_step.sign(), (step * basis.row_signs).neg_()
        room = torch.cat(
            [torch.addcmul(self.programme.cost, heading, self.price, value=-1), self.magnitudes], 1
        )
        speed = torch.threshold_(torch.cat([price_step.abs(), shrinking], 1), MIN_PIVOT, 0.0)
        entering = argmax(speed.div_(room.clamp_min_(MIN_SLACK)))
        rate = speed.gather(1, entering).clamp_min_(torch.finfo(speed.dtype).tiny)
        self.price.addcdiv_(price_step, rate)
        self.magnitudes.addcdiv_(shrinking, rate, value=-1)

        column, freed_slot = entering * (entering < size), self.slot_numbers == entering
        c = stack.entries(basis.rows, column).sub_(freed_slot.double())
        w = basis.solve(c)
        _occupy(basis.columns, basis.column_signs, w, column, heading.gather(1, column))
        v.div_((v * c).sum(1, keepdim=True)).nan_to_num_(0.0, 0.0, 0.0)
        basis.inverse.addcmul_(w.unsqueeze(2), v.unsqueeze(1), value=-1)

        gone = left_slot.bool()
        basis.columns.masked_fill_(gone, 0)
        basis.column_signs.masked_fill_(gone, 0.0)
        basis.rows.masked_fill_(freed_slot, 0)
        basis.row_signs.masked_fill_(freed_slot, 0.0)
        self.magnitudes.masked_fill_(freed_slot, 0.0)
        return entering


def _occupy(slots: Tensor, signs: Tensor, vector: Tensor, index: Tensor, sign: Tensor) -> None:
    """Put `index` in the first free slot, with −1 in `vector` there. Index 0 changes nothing."""
    free, real = argmax(-slots), index.sign().double()
    slots.scatter_(1, free, index)
    signs.scatter_(1, free, sign * real)
    vector.scatter_(1, free, real.neg_())
