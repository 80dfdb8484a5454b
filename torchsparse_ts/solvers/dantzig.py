"""The Dantzig selector: min ‖θ‖₁ subject to |b − Aθ| ≤ λ."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import (
    broadcast,
    common_float,
    converted,
    require_broadcast,
    require_memory,
    unexpanded,
)
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.matrix import Dense, Matrix, moments
from torchsparse_ts.linalg.nested import changed, moved
from torchsparse_ts.linalg.rows import apply, take
from torchsparse_ts.solvers.admm.driver import FEW_PROBLEMS
from torchsparse_ts.solvers.attempts import is_small, solve_and_certify
from torchsparse_ts.solvers.certificate import (
    DEFAULT_TOLERANCE,
    UNBOUNDED,
    Solution,
    Status,
)
from torchsparse_ts.solvers.derivative import with_derivative
from torchsparse_ts.solvers.problems import Pair

METHODS = ("auto", "admm", "pivot")
COPIES_OF_RESULT = 12  # θ, u, λ and the products behind their certificate, in both units


def dantzig(
    A: Tensor, b: Tensor, lam: Tensor | float, method: str = "auto", tol: float | None = None
) -> Solution:
    """Minimise ‖θ‖₁ subject to |b − Aθ| ≤ lam, for a batch of problems.

    Parameters
    ----------
    A : Tensor (..., p, p)
        Need not be symmetric. Leading dimensions broadcast, and a shared matrix is stored once.
    b : Tensor (..., p)
    lam : float or Tensor broadcastable to `b`
        An infinite entry removes its constraint.
    method : {"auto", "admm", "pivot"}
        "auto" is linearized ADMM for a batch on a GPU, and else pivots, which run on the CPU.
    tol : float, optional
        Bound on the certificate, by default 1e-6. Data in float32 are solved in float64.

    Returns
    -------
    Solution
        With a status for each problem. One that fails does not affect the others. Autograd can
        differentiate `theta` and `dual` in A, b and lam.
    """
    A, b, lam = common_float(True, A=A, b=b, lam=lam)
    if A.ndim < 2 or b.ndim < 1 or not A.shape[-2] == A.shape[-1] == b.shape[-1] > 0:
        raise ValueError(
            f"A must be (..., p, p) and b (..., p), p ≥ 1; got {tuple(A.shape)}, {tuple(b.shape)}."
        )
    shape = require_broadcast({"the rows of A": A.shape[:-1], "b": b.shape, "lam": lam.shape})
    matrices = unexpanded(A.detach(), own_dims=2)
    _require_room(shape.numel(), matrices)
    finite = matrices.amax((-2, -1)).isfinite() & matrices.amin((-2, -1)).isfinite()
    given = torch.where(finite.unsqueeze(-1), b.detach().double(), torch.nan).expand(shape)
    solution = solve(Dense(matrices.double()), given, lam.detach().double(), method, tol)
    if _needs_gradient(A, b, lam):
        solution = with_derivative(solution, Dense(A.double()).block, b.double(), lam.double())
    return _rounded(solution, b.dtype)


def dantzig_path(X: Tensor, y: Tensor, lams: Any, method: str = "auto", tol: float | None = None) -> Solution:
    """`dantzig` with A = XᵀX/n and b = Xᵀy/n at each of several λ. Nothing is centred or scaled.

    Parameters
    ----------
    X : Tensor (..., n, p)
        When p is large, A is never formed.
    y : Tensor (..., n)
    lams : Tensor (..., L)
        In any order.
    method, tol
        As in `dantzig`.

    Returns
    -------
    Solution
        `theta` is (..., L, p), in the order of `lams`. Autograd can differentiate it in X, y and lams.
    """
    X, y, lams = common_float(True, X=X, y=y, lams=lams)
    if X.ndim < 2 or y.ndim < 1 or X.shape[-2] != y.shape[-1] or 0 in X.shape[-2:]:
        raise ValueError(
            f"X must be (..., n, p) and y (..., n), n, p ≥ 1; got {tuple(X.shape)}, {tuple(y.shape)}."
        )
    lams = torch.atleast_1d(lams).double()
    falling, order = lams.detach().sort(descending=True)
    batch = require_broadcast({"X": X.shape[:-2], "y": y.shape[:-1], "lams": lams.shape[:-1]})
    data = unexpanded(X.detach(), own_dims=2)
    _require_room(batch.numel() * lams.shape[-1] * X.shape[-1], data)
    matrix, b = moments(converted(data, X.device, torch.float64), y.detach().double(), batch.numel())
    path = solve_path(matrix, b.expand(*batch, -1), falling.unsqueeze(-1), method, tol)
    if (order.diff() != 1).any():
        back = order.argsort().expand(*batch, -1)
        path = changed(
            path,
            lambda part, _: part.take_along_dim(
                back if part.ndim == back.ndim else back[..., None], len(batch)
            ),
        )
    if _needs_gradient(X, y, lams):
        path = _with_derivative_in_data(path, X.double().unsqueeze(-3), y.double().unsqueeze(-2), lams)
    return _rounded(path, X.dtype)


def _needs_gradient(*data: Tensor) -> bool:
    return torch.is_grad_enabled() and any(part.requires_grad for part in data)


def _with_derivative_in_data(path: Solution, X: Tensor, y: Tensor, lams: Tensor) -> Solution:
    """The `path`, tied for autograd to X (..., 1, n, p), y (..., 1, n) and `lams`, with no p × p matrix."""
    n = y.shape[-1]

    def block(rows: Tensor, columns: Tensor) -> Tensor:
        return take(X, rows.unsqueeze(-2)).mT @ take(X, columns.unsqueeze(-2)) / n

    return with_derivative(path, block, apply(X.mT, y) / n, lams.unsqueeze(-1))


def solve(
    matrix: Matrix,
    b: Tensor,
    lam: Tensor,
    method: str = "auto",
    tol: float | None = None,
    *,
    allowed: Tensor | None = None,
    start: Pair | None = None,
) -> Solution:
    """The solution that `solve_path` gives at a single λ, which broadcasts to `b`."""
    lams = torch.atleast_1d(lam).unsqueeze(-2)
    path = solve_path(matrix, b, lams, method, tol, allowed=allowed, start=start)
    return Solution(*(part.squeeze(path.status.ndim - 1) for part in vars(path).values()))


def solve_path(
    matrix: Matrix,
    b: Tensor,
    lams: Tensor,
    method: str = "auto",
    tol: float | None = None,
    *,
    allowed: Tensor | None = None,
    start: Pair | None = None,
) -> Solution:
    """Solve at each row of `lams` (..., L, p or 1), and certify the answers on the full problem.

    Each row of `lams` must be the one before less a constant. `b` must carry the matrix's leading dimensions.
    Only `allowed` (..., p) coefficients may be non-zero. `start` is θ and u of a nearby problem.
    """
    if method not in METHODS:
        raise ValueError(f"The solver method must be one of {METHODS}; got {method!r}.")
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive; got {tol!r}.")
    tol = tol or DEFAULT_TOLERANCE
    b = b.expand(*broadcast(b.shape[:-1], lams.shape[:-2]), -1)
    if method == "auto":
        method = "pivot" if b.is_cpu or b.shape[:-1].numel() <= FEW_PROBLEMS else "admm"
    if method == "pivot" and not b.is_cpu and is_small(matrix):
        matrix, host_b, lams, allowed, start = moved((matrix, b, lams, allowed, start), CPU)
        return moved(solve_path(matrix, host_b, lams, method, tol, allowed=allowed, start=start), b.device)
    cost = torch.ones_like(b) if allowed is None else torch.ones_like(b).masked_fill(~allowed, UNBOUNDED)
    # Overflow and 0 / 0 in NumPy views are for the certificate to report.
    with torch.no_grad(), np.errstate(all="ignore"):
        return _solve_path(matrix, b, lams, cost, method, tol, start)


def _solve_path(
    matrix: Matrix, b: Tensor, lams: Tensor, cost: Tensor, method: str, tol: float, start: Pair | None
) -> Solution:
    """The certified path and its statuses. Problems with no solution, or that are not finite, get NaN."""
    bad_b = ~b.isfinite().all(-1, keepdim=True)
    non_finite = bad_b | lams.isnan().any(-1)
    negative = (lams < 0).any(-1)
    if not non_finite.numel():
        nothing = b.new_zeros(*non_finite.shape, b.shape[-1])
        return Solution(
            nothing, nothing, non_finite.long(), nothing[..., 0], nothing[..., 0], non_finite.long()
        )
    # A bad problem is replaced by one that zero solves, and a bad λ by the one before, to cost nothing.
    b = b.masked_fill(bad_b, 0.0)
    lams = torch.where((non_finite | negative).unsqueeze(-1), UNBOUNDED, lams.clamp_max(UNBOUNDED))
    lams = lams.cummin(-2).values if lams.shape[-2] > 1 else lams
    lams = lams.expand(*non_finite.shape, b.shape[-1])
    pair = None if start is None else (start[0].nan_to_num(0.0), start[1].nan_to_num(0.0))

    found, certificate = solve_and_certify(matrix, b, lams, cost, method, tol, pair)
    status = torch.full_like(found.n_iter, Status.UNFINISHED)
    status.masked_fill_(found.infeasible, Status.INFEASIBLE)
    status.masked_fill_(certificate.holds(tol), Status.CONVERGED)
    status.masked_fill_(negative, Status.INFEASIBLE).masked_fill_(non_finite, Status.NON_FINITE)
    hopeless = status > Status.UNFINISHED
    if not b.is_cpu or hopeless.any():
        found.theta.masked_fill_(hopeless.unsqueeze(-1), torch.nan)
        found.dual.masked_fill_(hopeless.unsqueeze(-1), torch.nan)
    violation, gap = (
        part.masked_fill(hopeless, torch.inf) for part in (certificate.violation, certificate.gap)
    )
    return Solution(found.theta, found.dual, status, violation, gap, found.n_iter)


def _rounded(solution: Solution, dtype: torch.dtype) -> Solution:
    return changed(solution, lambda part, _: part.to(dtype) if part.is_floating_point() else part)


def _require_room(coefficients: int, data: Tensor) -> None:
    copied = data.untyped_storage().nbytes() // 4 * (data.dtype == torch.float32)
    numbers = COPIES_OF_RESULT * coefficients + copied
    require_memory(numbers, f"Solving for {coefficients:,} coefficients", data.device)
