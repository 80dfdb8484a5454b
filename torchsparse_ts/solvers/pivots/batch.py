"""Run the compiled pivots on a batch."""

import threading
from collections import defaultdict

import numpy as np
import torch
from numpy import ndarray

from torchsparse_ts.linalg.compiler import ready
from torchsparse_ts.linalg.devices import CPU, together
from torchsparse_ts.linalg.threads import on_threads
from torchsparse_ts.solvers.certificate import Iterate
from torchsparse_ts.solvers.pivots import kernel
from torchsparse_ts.solvers.pivots.vertex import FIELDS
from torchsparse_ts.solvers.problems import Pair, Problems

MAX_STEPS_PER_COLUMN = 50
USUAL_WORK = 64  # multiplications of one solve, for each entry of its matrix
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
        """Solve B problems on G matrices at L values of λ, and fill in the results.

        The `arrays` are the matrices and their transposes (G, p, p), their scales (G, 2, p), and each
        problem's matrix (B,); b, the last λ and the cost (B, p); the margins (B, L); a start (B or 0, 2, p);
        and zeros for the results: θ, u, Aθ and Aᵀu (B, L, p), then the pivots and infeasibility (2, B, L).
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

    by_thread: dict[int, Workspace] = defaultdict(lambda: Workspace(p + 1, p))

    def abort() -> None:
        for workspace in list(by_thread.values()):
            workspace.counts[kernel.MAX_STEPS] = 0

    def solve(span: slice) -> None:
        parts = *(part[span] for part in (owner, *own, begin, *answers)), outcomes[:, span]
        by_thread[threading.get_ident()].emptied().solve(matrices, matrices.mT, scales, *parts)

    on_threads(solve, count, USUAL_WORK * p * p, abort)
    theta, dual, image, coimage, counted = together(b.device, *map(torch.from_numpy, (*answers, outcomes)))
    return Iterate(theta, dual, image, coimage, counted[0], counted[1] > 0)
