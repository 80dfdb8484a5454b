"""The VAR(1) of the sparse PCA paper, whose covariance has a chosen leading eigenvector."""

import math

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import require_few_steps, require_memory
from torchsparse_ts.simulate.arguments import as_shape, device_of

WEIBULL_SHAPE = 0.5  # The paper's heavy-tailed innovations.
# An eigenvalue of A below this changes no covariance in float64, so its eigenvector is never drawn.
NEGLIGIBLE_EIGENVALUE = 1e-8


def spiked_var(
    leading: Tensor,
    nu: float,
    n: int,
    *,
    innovations: str = "gaussian",
    batch: int | tuple[int, ...] = (),
    generator: torch.Generator | None = None,
) -> Tensor:
    """Simulate Xₜ = A Xₜ₋₁ + εₜ with A = Σⱼ νʲ pⱼ pⱼᵀ (equation 2.1 and section 6.1).

    The covariance is Σⱼ pⱼ pⱼᵀ / (1 − ν²ʲ) from the first row on, so β⁰ = p₁ / √(1 − ν²). The other
    eigenvectors are random and orthonormal, and the paths of a batch share them.

    Parameters
    ----------
    leading : Tensor, shape (p,)
        The direction of p₁, of any length. The result is on its device.
    nu : float
        The largest eigenvalue of A, in [0, 1).
    n : int
        The number of rows.
    innovations : {"gaussian", "weibull"}
        Independent with unit variance. "weibull" is two-sided with shape 0.5.
    batch : int or tuple of int
        The shape of a batch of independent paths.
    generator : torch.Generator, optional

    Returns
    -------
    Tensor, shape (*batch, n, p), float64
    """
    batch = as_shape(batch)
    device = device_of(leading, generator)
    leading = torch.as_tensor(leading, dtype=torch.float64, device=device)
    _check(leading, nu, n, innovations)
    basis = _eigenvectors(leading, nu, generator)
    eigenvalues = nu ** torch.arange(1, basis.shape[1] + 1, dtype=basis.dtype, device=device)
    require_few_steps(n)
    require_memory(
        3 * n * len(leading) * torch.Size(batch).numel(), f"A simulation of {n:,} rows", leading.device
    )
    noise = _innovations(innovations, leading.new_empty(*batch, n, len(leading)), generator)
    # Along each eigenvector the process is a scalar AR(1), so A is never formed.
    shocks = noise @ basis
    paths = shocks.clone()
    paths[..., 0, :] /= (1 - eigenvalues**2).sqrt()
    for time in range(1, n):
        paths[..., time, :] += eigenvalues * paths[..., time - 1, :]
    return noise.add_((paths - shocks) @ basis.T)


def _check(leading: Tensor, nu: float, n: int, innovations: str) -> None:
    if leading.ndim != 1 or not 0 < leading.norm() < math.inf:
        raise ValueError("leading must be one finite vector that is not all zero.")
    if not 0 <= nu < 1:
        raise ValueError(f"nu must lie in [0, 1) for a stationary process, got {nu}.")
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}.")
    if innovations not in ("gaussian", "weibull"):
        raise ValueError(f"innovations must be 'gaussian' or 'weibull', got {innovations!r}.")


def _eigenvectors(leading: Tensor, nu: float, generator: torch.Generator | None) -> Tensor:
    needed = math.ceil(math.log(NEGLIGIBLE_EIGENVALUE) / math.log(nu)) if nu > 0 else 1
    others = leading.new_empty(len(leading), min(needed, len(leading)) - 1).normal_(generator=generator)
    return torch.linalg.qr(torch.cat([leading[:, None], others], dim=1)).Q


def _innovations(kind: str, out: Tensor, generator: torch.Generator | None) -> Tensor:
    if kind == "gaussian":
        return out.normal_(generator=generator)
    signs = torch.empty_like(out).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
    sizes = out.exponential_(generator=generator).pow_(1 / WEIBULL_SHAPE)
    return sizes.mul_(signs).div_(math.sqrt(math.gamma(1 + 2 / WEIBULL_SHAPE)))
