"""The sparsest directions in the span of several components.

Components that follow a broad one are uncorrelated with it, and so dense, even where each hidden factor moves
only a few columns. Their span still holds those factors' loadings, as the directions of least ℓ1 norm
(Freyaldenhoven's ℓ1 rotation).
"""

import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.linalg.power import unit
from torchsparse_ts.pca.intervals import Loadings, cosines, freedom
from torchsparse_ts.pca.panel import rms

STEPS = 50  # of the factoring, and of each search for a direction
MAX_STARTS = 200
SMOOTHING = 0.01  # of the ℓ1 norm at zero, as a share of the root mean square loading
FALSE_LOADINGS = 0.2  # the number of zero loadings that a direction is expected to keep


def rotated(data: Tensor, betas: Tensor) -> list[tuple[Tensor, Loadings]]:
    """The sparse β (p,) and the estimated loadings of each sparsest direction, largest variance first.

    `data` (n, p) are centred, and `betas` (k, p) are the components whose span is searched.
    """
    scale = rms(data)
    standard = data / scale
    basis, weights = _common_span(standard, betas / scale)
    found = []
    for turn in _sparsest(basis):
        is_selected, loadings = _loadings(standard, scale, basis, weights, turn)
        direction = unit(loadings.estimate * is_selected)
        found.append((direction * (data @ direction).square().mean().sqrt(), loadings))
    return sorted(found, key=lambda each: -float(each[0].norm()))


def _common_span(data: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis (k, p) of the loadings, by principal axis factoring on the columns of `start`.

    Plain PCA would lean towards noisy columns, and so leave no exact zeros. The second result (k, p) weighs
    the columns into scores whose covariances with the columns' common parts are that basis.
    """
    used = start.any(0)
    columns = data[:, used]
    image = start[:, used]
    unique = torch.zeros_like(image[0])
    for _ in range(STEPS):
        basis = torch.linalg.qr(image.T).Q.T
        image = basis @ columns.T @ columns / len(data) - basis * unique
        common = image @ basis.T
        unique = (1 - (common @ basis * basis).sum(0)).clamp(0, 1)
    whole = torch.zeros_like(start)
    whole[:, used] = basis
    return whole, torch.linalg.pinv(common) @ whole


def _sparsest(basis: Tensor) -> Tensor:
    """Distinct unit vectors r (k, k), each a local minimum of ‖r @ basis‖₁ where there are enough of those.

    Reweighted least squares descends from the basis's own directions, and from those of single columns.
    """
    basis = basis[:, basis.any(0)]
    k, p = basis.shape
    axes = torch.eye(k, dtype=basis.dtype, device=basis.device)
    turns = torch.cat([axes, unit(basis.T[:: p // MAX_STARTS + 1])])
    products = (basis[:, None] * basis).flatten(0, 1).T
    for _ in range(STEPS):
        weights = 1 / (turns @ basis).abs().clamp_min(SMOOTHING / p**0.5)
        factor = torch.linalg.cholesky_ex((weights @ products).view(-1, k, k)).L
        turns = unit(torch.cholesky_solve(turns.unsqueeze(-1), factor).squeeze(-1))

    # Sparsest first, each at least half as far from the span of those before as the furthest is.
    turns = left = torch.cat([turns, axes])
    norms = (turns @ basis).abs().sum(1)
    chosen = []
    for _ in range(k):
        distance = left.norm(dim=1)
        best = norms.masked_fill(distance < distance.max() / 2, torch.inf).argmin()
        chosen.append(turns[best])
        new = unit(left[best])
        left = left - torch.outer(left @ new, new)
    return torch.stack(chosen)


def _loadings(
    data: Tensor, scale: Tensor, basis: Tensor, weights: Tensor, turn: Tensor
) -> tuple[Tensor, Loadings]:
    """The mask of one direction's clear loadings, and all their estimates in the units of `scale`.

    Its zeros pin the direction down within the span, so the errors include those of the rotation.
    """
    n, p = data.shape
    scores = data @ (turn @ weights)
    # Row 0 holds the estimates. The others are the cosine coefficients of their errors.
    rows = torch.cat([scores[None] / n, cosines(scores)]) @ data
    rows[0] = (turn @ basis).where(basis.any(0), rows[0])
    rows[1:] -= rows[1:] @ basis.T @ basis
    others = torch.linalg.svd(turn[None]).Vh[1:] @ basis
    cutoff = -float(special.stdtrit(freedom(n), FALSE_LOADINGS / 2 / p))

    def is_clear(rows: Tensor) -> Tensor:
        sizes = rows[0].abs()
        return (sizes > cutoff * rms(rows[1:])) | (sizes == sizes.max())

    is_zero = ~is_clear(rows)
    rows -= rows[:, is_zero] @ torch.linalg.pinv(others[:, is_zero]) @ others
    is_selected = is_clear(rows)
    rows = rows * scale / (rows[0] * scale)[is_selected].norm()
    errors = rows[1:] - torch.outer(rows[1:] @ (rows[0] * is_selected), rows[0])
    return is_selected, Loadings(rows[0], rms(errors))
