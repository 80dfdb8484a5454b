"""The paper's penalised estimator as a function of tensors."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_broadcast
from torchsparse_ts.pca.covariance import Covariance, leading_sign
from torchsparse_ts.pca.descent import Problem, SparsePCASolution, descend
from torchsparse_ts.solvers.proximal import Ball

PENALTIES = ("l1", "l0")
# Far below sampling error, and well above the rounding of each type.
DEFAULT_TOL = {torch.float64: 1e-8, torch.float32: 1e-4}
# Tens of steps are usual; a tiny penalty on pure noise, which has no eigengap, takes about a thousand.
MAX_ITER = 10_000


@torch.no_grad()
def sparse_pca(
    X: Tensor,
    lam: float | Tensor,
    penalty: str = "l1",
    center: Tensor | None = None,
    radius: float | Tensor | None = None,
    *,
    covariance: bool = False,
    start: Tensor | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
) -> SparsePCASolution:
    """Minimise −½ βᵀΣ̂β + ¼‖β‖⁴ + λ pen(β) subject to ‖β − center‖ ≤ radius (equations 2.2 and 2.3).

    Σ̂ = XᵀX/n, with no centring or scaling. The problem is not convex in general: the result is a
    stationary point that is no worse than the start. Leading dimensions broadcast.

    Parameters
    ----------
    X : Tensor, shape (..., n, p), or (..., p, p) with `covariance=True`
    lam : float or Tensor, shape (...)
        In units of X³ for "l1" and of X⁴ for "l0".
    penalty : {"l1", "l0"}
    center : Tensor, shape (..., p), optional
    radius : float or Tensor, shape (...), optional
        Without it there is no ball.
    covariance : bool
        Whether X is Σ̂ itself, symmetric and positive semi-definite.
    start : Tensor, shape (..., p), optional
        By default `center`, or PCA's β where that is absent or zero. It is projected onto the ball.
    tol : float, optional
        On `stationarity`: 1e-8 in float64 and 1e-4 in float32.
    max_iter : int

    Returns
    -------
    SparsePCASolution
        `beta` (..., p), and per problem `objective`, `stationarity`, `converged` and `n_iter`.
    """
    _check(X, penalty, covariance)
    if radius is not None and center is None:
        raise ValueError("radius needs a center: the ball is ‖β − center‖ ≤ radius.")
    center = X.new_zeros(X.shape[-1]) if center is None else _as_vectors(center, "center", X)
    ball = Ball(center, _as_sizes(torch.inf if radius is None else radius, "radius", X))
    # The largest finite penalty acts like an infinite one, without the NaN of ∞ × 0.
    lam = _as_sizes(lam, "lam", X).clamp(max=torch.finfo(X.dtype).max)
    problem = Problem(Covariance(X, is_data=not covariance), lam, penalty, ball)
    start = center if start is None else _as_vectors(start, "start", X)
    vectors = {"X": X[..., 0, :], "lam": lam, "center": center, "radius": ball.radius, "start": start}
    batch = require_broadcast({name: vector.shape[:-1] for name, vector in vectors.items()})
    start = ball.project(_away_from_zero(start, problem.covariance)).expand(*batch, -1)
    return descend(problem, start, DEFAULT_TOL[X.dtype] if tol is None else tol, max_iter)


def _away_from_zero(start: Tensor, covariance: Covariance) -> Tensor:
    """Zero is stationary for every Σ̂, so descent could never leave it."""
    is_zero = (start == 0).all(-1, keepdim=True)
    if not is_zero.any():
        return start
    leading = covariance.leading()
    return torch.where(is_zero, leading_sign(leading) * leading, start)


def _check(X: Tensor, penalty: str, covariance: bool) -> None:
    """Refuse data of the wrong type or shape, and an unknown penalty."""
    if not isinstance(X, Tensor) or X.dtype not in DEFAULT_TOL:
        raise TypeError(f"X must be a float32 or float64 tensor, got {getattr(X, 'dtype', type(X))}.")
    if X.ndim < 2 or 0 in X.shape[-2:]:
        raise ValueError(f"X must have shape (..., n, p) with n, p ≥ 1, got {tuple(X.shape)}.")
    if covariance and X.shape[-1] != X.shape[-2]:
        raise ValueError(f"With covariance=True, X must be square, got {tuple(X.shape)}.")
    if penalty not in PENALTIES:
        raise ValueError(f"penalty must be 'l1' or 'l0', got {penalty!r}.")


def _as_vectors(value: Tensor, name: str, X: Tensor) -> Tensor:
    vectors = torch.as_tensor(value, dtype=X.dtype, device=X.device)
    if vectors.shape[-1:] != X.shape[-1:]:
        raise ValueError(f"{name} must have shape (..., {X.shape[-1]}), got {tuple(vectors.shape)}.")
    return vectors


def _as_sizes(value: float | Tensor, name: str, X: Tensor) -> Tensor:
    sizes = torch.as_tensor(value, dtype=X.dtype, device=X.device)
    if not (sizes >= 0).all():
        raise ValueError(f"{name} must be non-negative, got {sizes.min().item()}.")
    return sizes[..., None]
