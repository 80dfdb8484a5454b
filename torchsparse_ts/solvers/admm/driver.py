"""Run ADMM on a batch, and now and then check the vertices that its iterates suggest."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from torchsparse_ts.linalg.equilibration import positive
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import Dense, padded
from torchsparse_ts.solvers.admm import iteration
from torchsparse_ts.solvers.admm.iteration import MAX_RESIDENT, RESTART_EVERY, State
from torchsparse_ts.solvers.admm.setup import initial_state
from torchsparse_ts.solvers.certificate import NEGLIGIBLE, UNBOUNDED, Iterate, certify, row_floor
from torchsparse_ts.solvers.problems import Pair, Problems

# Later iterations serve a few nearly degenerate problems, which pivots finish sooner.
MAX_ITERATIONS = 1000
FEW_PROBLEMS = 64  # the host pivots this many in about the time of one more check
# The iterations double from check to check. Those that share one launch cost far less than a check.
FIRST_CHECK, FIRST_FUSED_CHECK = RESTART_EVERY, 8 * RESTART_EVERY


def admm(problems: Problems, tol: float, start: Pair | None) -> tuple[Iterate, Tensor]:
    """Answers (B, L, p), and which of those B·L are not certified, and are left for the pivots."""
    count, n_levels, p = problems.lams.shape
    device = problems.b.device
    # Each matrix owns equally many problems, so that one batched product serves them all.
    seats = problems.owner.argsort(stable=True).view(len(problems.matrices), -1, 1)
    seats = (seats * n_levels + torch.arange(n_levels, device=device)).flatten(1)
    parts = (
        problems.b,
        row_floor(problems.b, problems.lams),
        problems.cost,
        *(start or (torch.zeros_like(problems.b),) * 2),
    )
    own = torch.stack(parts)[:, seats // n_levels]
    given = torch.cat([own[:3], problems.lams.reshape(1, -1, p)[:, seats]])

    raw = problems.matrices.nan_to_num(0.0, 0.0, 0.0)
    left, right = problems.scales.movedim(1, 0)[:, :, None]
    b = given[0] * left
    lam = given[3] * left
    cost = given[2] * right
    b_size = positive(b.abs().amax(-1, keepdim=True))
    cost_size = cost.amin(-1, keepdim=True)
    units = torch.stack([right * b_size, left * cost_size])
    data = torch.stack([b / b_size, lam / b_size, cost / cost_size]).clamp_max_(UNBOUNDED)
    scaled = raw * left.mT * right
    state = initial_state(scaled, data, own[3:] / units)

    fused = fused_advance(device)
    answers = problems.b.new_zeros(4, count * n_levels, p)
    n_iter = torch.zeros_like(seats.flatten())
    waiting = seats >= 0
    done = 0
    stride = FIRST_FUSED_CHECK if fused and p < MAX_RESIDENT else FIRST_CHECK
    while True:
        (fused or iteration.advance)(state, done, stride)
        done += stride
        theta, dual = pair = _vertex(scaled, state) * units
        images = theta @ raw.mT, dual @ raw
        # Finished problems that stay on to fill their matrix's seats keep their answers.
        answers[:, seats] = torch.stack([*pair, *images]).where(waiting.unsqueeze(-1), answers[:, seats])
        n_iter[seats] = n_iter[seats].masked_fill_(waiting, done)
        waiting &= ~certify(given[0], given[3], given[2], given[1], (theta, dual), images).holds(tol)
        left_over = waiting.sum(1)
        total, n_matrices, width = torch.stack(
            [left_over.sum(), (left_over > 0).sum(), left_over.max()]
        ).tolist()
        if done >= MAX_ITERATIONS or total <= min(FEW_PROBLEMS, len(n_iter) // 4):
            break
        rows = left_over.topk(n_matrices).indices
        stride = min(done, MAX_ITERATIONS - done)
        places = waiting[rows].char().topk(width).indices
        given, units, vectors, numbers, (seats,), (waiting,) = (
            part[:, rows[:, None], places].contiguous()
            for part in (given, units, state.vectors, state.numbers, seats[None], waiting[None])
        )
        raw = raw[rows]
        scaled = scaled[rows]
        state = State(state.matrices[rows], vectors, numbers)
    theta, dual, image, coimage = answers.view(4, count, n_levels, p)
    n_iter = n_iter.view(count, n_levels)
    unsolved = seats.take(waiting.flatten().char().topk(total).indices)
    return Iterate(theta.clone(), dual.clone(), image, coimage, n_iter, n_iter < 0), unsolved


def _vertex(matrices: Tensor, state: State) -> Tensor:
    """The vertex (2, G, W, p) that z⁺ suggests: the larger of its two supports is cut to the smaller's size.

    On supports S and T it solves A[T, S] θ = b − λ·sign and A[T, S]ᵀ u = c·sign. Only it has exact zeros.
    """
    pair = state.vectors[4:6, ..., :-1]
    b, lam, cost = state.vectors[6:, ..., :-1]
    size = (pair != 0).sum(-1, keepdim=True).amin(0)
    width = int(size.max())
    used = torch.arange(width, device=b.device) < size
    index = pair.abs().topk(width).indices
    block = padded(Dense(matrices[:, None]).block(index[1], index[0]), used)
    inverse = inverse_of(block)
    signs = pair.sign()
    targets = torch.stack([cost * signs[0], b - lam * signs[1]]).gather(-1, index).mul_(used).unsqueeze(-2)
    found = torch.stack([targets[1] @ inverse.mT, targets[0] @ inverse]).squeeze(-2)
    return torch.zeros_like(pair).scatter_(-1, index, found.nan_to_num_(0.0, 0.0, 0.0).hardshrink(NEGLIGIBLE))


@cache
def fused_advance(device: torch.device) -> Callable[[State, int, int], None] | None:
    """The Triton kernels, where they can run. Triton builds its launcher from C and Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (device.type == "cuda" and compiler and has_headers and importlib.util.find_spec("triton")):
        return None
    from torchsparse_ts.solvers.admm import fused

    return fused.advance if torch.cuda.get_device_capability(device) >= (8, 0) else None
