"""The iterations of `iteration.py` as Triton kernels. Each program works on one problem."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from torchsparse_ts.solvers.admm import iteration
from torchsparse_ts.solvers.admm.iteration import MAX_RESIDENT, State

ROUND, LONG_RUN = constexpr(iteration.RESTART_EVERY), constexpr(iteration.LONG_RUN)
FALLEN_FAR, FALLEN_SOMEWHAT = constexpr(iteration.FALLEN_FAR), constexpr(iteration.FALLEN_SOMEWHAT)
THETA, DUAL, THETA_ANCHOR, DUAL_ANCHOR, NEW_THETA, NEW_DUAL, B, LAM, COST = map(constexpr, range(9))
STEP, BALANCE, AGE, AT_RESTART, LAST = map(constexpr, range(5))
OPTIONS = {"enable_fp_fusion": True}  # Triton warns if this is left to its default
# Triton would otherwise compile anew for sizes that are 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["size", "width", "begun", "count"])


def advance(state: State, begun: int, count: int) -> None:
    """One launch in all if a matrix fits in registers; else two products and two kernels an iteration."""
    _, n_matrices, width, size = state.vectors.shape
    matrices = state.matrices
    grid = (n_matrices * width,)
    block = triton.next_power_of_2(size)
    held = state.vectors, state.numbers, size
    with torch.cuda.device_of(matrices):
        if size <= MAX_RESIDENT:
            resident[grid](
                matrices, *held, width, begun, count, block, num_warps=max(1, block // 8), **OPTIONS
            )
            return
        product, reflected = torch.empty_like(state.vectors[:2])
        for done in range(begun + 1, begun + count + 1):
            torch.bmm(state.vectors[1], matrices, out=product)
            primal_half[grid](product, reflected, *held, block, **OPTIONS)
            torch.bmm(reflected, matrices.mT, out=product)
            dual_half[grid](product, *held, done, block, **OPTIONS)


@kernel
def resident(
    matrices: tensor,
    vectors: tensor,
    numbers: tensor,
    size: int,
    width: int,
    begun: int,
    count: int,
    block: constexpr,
) -> None:
    """Run `count` iterations after the first `begun`, with the matrix held in registers."""
    index = tl.arange(0, block)
    places, field, used = _places(vectors, size, block)
    own = matrices + (tl.program_id(0) // width).to(tl.int64) * size * size
    matrix = tl.load(own + index[:, None] * size + index[None, :], used[:, None] & used[None, :], 0.0)
    b = tl.load(places + B * field, used, 0.0)
    lam = tl.load(places + LAM * field, used, 0.0)
    cost = tl.load(places + COST * field, used, 0.0)
    for done in range(begun + ROUND, begun + count + 1, ROUND):
        theta = tl.load(places + THETA * field, used, 0.0)
        dual = tl.load(places + DUAL * field, used, 0.0)
        theta_anchor = tl.load(places + THETA_ANCHOR * field, used, 0.0)
        dual_anchor = tl.load(places + DUAL_ANCHOR * field, used, 0.0)
        step, balance, age = _steps(numbers)
        tau = step / balance
        sigma = step * balance
        new_theta = theta
        new_dual = dual
        for inner in range(ROUND):
            if inner > 0:
                age += 1
                theta = _anchored(theta, new_theta, theta_anchor, age)
                dual = _anchored(dual, new_dual, dual_anchor, age)
            new_theta = _soft(theta + tau * tl.sum(matrix * dual[:, None], 0), tau * cost)
            residuals = b - tl.sum(matrix * (2 * new_theta - theta)[None, :], 1)
            new_dual = _soft(dual + sigma * residuals, sigma * lam)
        _conclude(places, field, used, numbers, theta, dual, new_theta, new_dual, age + 1, done)


@triton.jit(do_not_specialize=["size"])
def primal_half(
    prices: tensor, reflected: tensor, vectors: tensor, numbers: tensor, size: int, block: constexpr
) -> None:
    """Update θ from the `prices` Aᵀu, and store 2θ⁺ − θ in `reflected`."""
    places, field, used = _places(vectors, size, block)
    step, balance, _ = _steps(numbers)
    theta = tl.load(places + THETA * field, used)
    tau = step / balance
    moved = theta + tau * tl.load(_places(prices, size, block)[0], used)
    new_theta = _soft(moved, tau * tl.load(places + COST * field, used))
    tl.store(places + NEW_THETA * field, new_theta, used)
    tl.store(_places(reflected, size, block)[0], 2 * new_theta - theta, used)


@kernel
def dual_half(
    fitted: tensor, vectors: tensor, numbers: tensor, size: int, count: int, block: constexpr
) -> None:
    """Update u from `fitted`, which is A(2θ⁺ − θ), and conclude iteration `count`."""
    places, field, used = _places(vectors, size, block)
    step, balance, age = _steps(numbers)
    theta = tl.load(places + THETA * field, used, 0.0)
    dual = tl.load(places + DUAL * field, used, 0.0)
    residuals = tl.load(places + B * field, used, 0.0) - tl.load(_places(fitted, size, block)[0], used, 0.0)
    sigma = step * balance
    new_theta = tl.load(places + NEW_THETA * field, used, 0.0)
    new_dual = _soft(dual + sigma * residuals, sigma * tl.load(places + LAM * field, used, 0.0))
    _conclude(places, field, used, numbers, theta, dual, new_theta, new_dual, age + 1, count)


@triton.jit
def _conclude(
    places: tensor,
    field: tensor,
    used: tensor,
    numbers: tensor,
    theta: tensor,
    dual: tensor,
    new_theta: tensor,
    new_dual: tensor,
    age: tensor,
    done: tensor,
) -> None:
    """Anchor iteration `done`, restart if it ends a round and the rule says so, and store the state."""
    theta_anchor = tl.load(places + THETA_ANCHOR * field, used, 0.0)
    dual_anchor = tl.load(places + DUAL_ANCHOR * field, used, 0.0)
    balance = tl.load(_number(numbers, BALANCE))
    last = tl.load(_number(numbers, LAST))
    at_restart = tl.load(_number(numbers, AT_RESTART))
    ends = tl.cast(done, tl.int32) % ROUND == 0
    residual = tl.sqrt(_squares(new_theta - theta) * balance + _squares(new_dual - dual) / balance)
    stalled = (residual <= FALLEN_SOMEWHAT * at_restart) & (residual > last)
    restart = ends & ((residual <= FALLEN_FAR * at_restart) | stalled | (age / LONG_RUN >= done))
    primal_way = _squares(new_theta - theta_anchor)
    dual_way = _squares(new_dual - dual_anchor)
    balanced = tl.sqrt(balance * tl.sqrt(dual_way / primal_way))
    # All of a program's threads read the numbers, and one writes them.
    tl.debug_barrier()
    tl.store(
        _number(numbers, BALANCE), tl.where(restart & (primal_way > 0) & (dual_way > 0), balanced, balance)
    )
    tl.store(_number(numbers, AGE), tl.where(restart, 0.0, age))
    tl.store(_number(numbers, AT_RESTART), tl.where(restart, residual, at_restart))
    tl.store(_number(numbers, LAST), tl.where(ends, residual, last))
    for side in tl.static_range(2):
        old = dual if side else theta
        new = new_dual if side else new_theta
        anchor = dual_anchor if side else theta_anchor
        anchored = _anchored(old, new, anchor, age)
        tl.store(places + (THETA + side) * field, tl.where(restart, new, anchored), used)
        tl.store(places + (THETA_ANCHOR + side) * field, tl.where(restart, new, anchor), used)
        tl.store(places + (NEW_THETA + side) * field, new, used)
    tl.debug_barrier()


@triton.jit
def _places(vectors: tensor, size: tensor, block: constexpr) -> tuple[tensor, tensor, tensor]:
    """This problem's entries in the first field, the distance between fields, and which entries exist."""
    index = tl.arange(0, block)
    first = vectors + tl.program_id(0).to(tl.int64) * size
    return first + index, tl.num_programs(0).to(tl.int64) * size, index < size


@triton.jit
def _number(numbers: tensor, field: constexpr) -> tensor:
    return numbers + field * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _steps(numbers: tensor) -> tuple[tensor, tensor, tensor]:
    return tl.load(_number(numbers, STEP)), tl.load(_number(numbers, BALANCE)), tl.load(_number(numbers, AGE))


@triton.jit
def _soft(values: tensor, cut: tensor) -> tensor:
    return values - tl.minimum(tl.maximum(values, -cut), cut)


@triton.jit
def _anchored(old: tensor, new: tensor, anchor: tensor, age: tensor) -> tensor:
    reflected = 2 * new - old
    return reflected + (anchor - reflected) / (age + 1)


@triton.jit
def _squares(values: tensor) -> tensor:
    return tl.sum(values * values)
