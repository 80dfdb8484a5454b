"""Run the compiled pivots on a batch."""

import threading
from functools import cache

import numpy as np
import torch
from numpy import ndarray

from torchsparse_ts.linalg.compiler import ready
from torchsparse_ts.linalg.devices import CPU, together
from torchsparse_ts.linalg.threads import on_threads_after_trial
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.pivots import kernel
from torchsparse_ts.solvers.pivots.vertex import FIELDS
from torchsparse_ts.solvers.problems import Pair, Problems

MAX_STEPS_PER_COLUMN = 50
SIGNATURE = (
    "(f8[:, :, :], f8[:, :, :], f8[:, :, :], i8[:], f8[:, :], f8[:, :], f8[:, :], f8[:, :], f8[:, :, :],"
    " f8[:, :, ::1], f8[:, :, ::1], f8[:, :, ::1], f8[:, :, ::1], i8[:, :, :],"
    " f8[:, :, ::1], f8[:, :, ::1], i8[:, :, ::1], f8[:, ::1], i8[::1])"
)


class Workspace:
    """Room for a support of `capacity` among `p` columns. It keeps the vertex at which a solve ends."""

    def __init__(self, capacity: int, p: int) -> None:
        self.tables = np.zeros((2, len(FIELDS), p + capacity))
        self.lines = np.zeros(2 * capacity * p)
        self.inverse = np.zeros((capacity, capacity))
        self.slots = np.empty((2, 2, capacity), np.int64)
        self.counts = np.zeros(3, np.int64)

    def emptied(self) -> "Workspace":
        self.counts[kernel.SIZE] = 0
        return self

    def solve(self, *arrays: ndarray) -> None:
        """Takes, for G matrices and B problems at L levels:

        the matrices and their transposes (G, p, p); the scales of rows and columns (G, 2, p); each problem's
        matrix (B,); b, the last λ and the cost (B, p); margins (B, L); a start (B or 0, 2, p); and for the
        results, θ, u, Aθ and Aᵀu (B, L, p), zeroed, and the numbers of pivots and infeasibility (2, B, L).
        """
        p = arrays[0].shape[-1]
        capacity = len(self.inverse)
        self.counts[kernel.MAX_STEPS] = MAX_STEPS_PER_COLUMN * (p + 1)
        lines = self.lines[: 2 * capacity * p].reshape(2, capacity, p)
        ready(kernel.solve_problems, SIGNATURE)(
            *arrays, self.tables, lines, self.slots, self.inverse, self.counts
        )


def pivot(problems: Problems, start: Pair | None) -> Iterate:
    """Solve at each λ, from the vertex nearest to `start`. Results are on the problems' device."""
    b = problems.b
    lams = problems.lams
    count, n_levels, p = lams.shape
    least = lams[:, -1]
    starts = torch.stack(start, 1) if start else b.new_empty(0, 2, p)
    margins = lams[..., 0] - least[:, :1]
    given = problems.matrices, problems.scales, problems.owner, b, least, problems.cost, margins, starts
    matrices, scales, owner, *own, begin = (part.detach().numpy() for part in together(CPU, *given))
    answers = [np.zeros(lams.shape) for _ in range(4)]
    outcomes = np.empty((2, count, n_levels), np.int64)

    by_thread = cache(lambda _: Workspace(p + 1, p))

    def solve(span: slice) -> None:
        parts = *(part[span] for part in (owner, *own, begin, *answers)), outcomes[:, span]
        by_thread(threading.get_ident()).emptied().solve(matrices, matrices.mT, scales, *parts)

    on_threads_after_trial(solve, count)
    theta, dual, image, coimage, counted = together(b.device, *map(torch.from_numpy, (*answers, outcomes)))
    return Iterate(theta, dual, image, coimage, counted[0], counted[1] > 0)
