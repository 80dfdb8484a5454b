"""Batches of problems with a handful of unknowns."""

import torch
from torch import Tensor

from torchsparse_ts.linalg.lu import solved
from torchsparse_ts.linalg.matrix import padded

TIED = 1e-10  # the share of the best gain that a smaller support may lose


def whitening(gram: Tensor, squares: Tensor, spanned: float) -> tuple[Tensor, Tensor]:
    """The lower triangle that makes columns with this `gram` orthonormal, and a mask of those used.

    A column becomes zero if those before it leave less than the share `spanned` of its `squares`.
    """
    unit = squares.rsqrt().nan_to_num(0.0, 0.0)
    scaled = gram * unit.unsqueeze(-1) * unit.unsqueeze(-2)
    inverse = lower_inverse(torch.linalg.cholesky_ex(padded(scaled, unit > 0, spanned / 100)).L)
    # The pivots alone would pass a chain of columns, each of which cancels most of the one before.
    used = (unit > 0) & (inverse.square().sum(-1) < 1 / spanned)
    if not used.all():
        inverse = lower_inverse(torch.linalg.cholesky_ex(padded(scaled, used)).L)
    return inverse * (unit * used).unsqueeze(-2), used


def lower_inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def non_negative_solve(matrix: Tensor, b: Tensor) -> Tensor:
    """Minimise ½hᵀAh − bᵀh over h ≥ 0, by trying every support, smallest first."""
    codes = torch.arange(2 ** b.shape[-1], device=b.device)
    used = (codes.unsqueeze(1) >> torch.arange(b.shape[-1], device=b.device)) % 2 == 1
    used = used[used.sum(1).argsort(stable=True)]
    h = solved(padded(matrix.unsqueeze(-3), used), b.unsqueeze(-2) * used)
    gain = 2 * (h * b.unsqueeze(-2)).sum(-1) - (h * (h @ matrix)).sum(-1)
    gain = gain.masked_fill(~((h >= 0) & h.isfinite()).all(-1), -1.0)
    good = gain >= (1 - TIED) * gain.amax(-1, keepdim=True)
    return h.take_along_dim(good.to(torch.int8).argmax(-1)[..., None, None], -2).squeeze(-2)
