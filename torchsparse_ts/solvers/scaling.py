"""From problems as given, with any leading dimensions and units, to a `Programme` and back."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.solvers.certificate import UNBOUNDED, Iterate
from torchsparse_ts.solvers.programme import Programme, Stack

# A Gram matrix scaled to a unit diagonal has no entry above 1; far more shows that it is not one.
GRAM_LIKE = 10.0


class Scaled:
    """A (..., p, p), b (..., p), lam (..., L, p) and cost (..., p), flattened, with entries near 1."""

    def __init__(self, matrix: Tensor, b: Tensor, lam: Tensor, cost: Tensor) -> None:
        self.batch = broadcast(matrix.shape[:-2], b.shape[:-1], lam.shape[:-2], cost.shape[:-1])
        matrices, left, right = _equilibrate(matrix)
        left, right = left[..., 1:], right[..., 1:]
        b, cost = b * left, cost * right
        b_size = _positive(b.abs().amax(-1, keepdim=True))
        cost_size = cost.amin(-1, keepdim=True)
        self.theta_unit, self.dual_unit = right * b_size, left * cost_size

        owner = torch.arange(matrix[..., 0, 0].numel(), device=b.device).view(matrix.shape[:-2])
        stack = Stack(matrices.view(-1, *matrices.shape[-2:]), owner.expand(self.batch).flatten())
        b = self._flat(b / b_size)
        least, unit = lam.amin(-2), left.amax(-1, keepdim=True)
        margins = (lam[..., 0] - least[..., :1]) * (unit / b_size)
        self.programme = Programme(
            stack,
            b,
            self._flat((least * (left / b_size)).clamp_max_(UNBOUNDED)),
            self._flat((cost / cost_size).clamp_max_(UNBOUNDED), fill=1.0),
            self._flat(left / unit),
            margins.clamp_max_(UNBOUNDED).expand(*self.batch, -1).reshape(len(b), -1),
        )

    def inward(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        return self._flat(theta / self.theta_unit), self._flat(dual / self.dual_unit)

    def outward(self, found: Iterate) -> Iterate:
        """From (B·L, P) in the programme's units to (..., L, p) in the caller's."""
        shape = (*self.batch, self.programme.margins.shape[1])
        return Iterate(
            found.theta.view(*shape, -1)[..., 1:] * self.theta_unit.unsqueeze(-2),
            found.dual.view(*shape, -1)[..., 1:] * self.dual_unit.unsqueeze(-2),
            found.n_iter.view(shape),
            found.infeasible.view(shape),
        )

    def _flat(self, values: Tensor, fill: float = 0.0) -> Tensor:
        return pad(values.expand(*self.batch, -1).reshape(-1, values.shape[-1]), (1, 0), value=fill)


def _positive(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, 1.0)


def _exact(scale: Tensor) -> Tensor:
    """In float32 a power of two, since the pivots would take rounding for a difference between equal rows."""
    return scale.log2().round().exp2() if scale.dtype == torch.float32 else scale


def _padded(matrix: Tensor) -> Tensor:
    """A finite copy, with the spare row and column in front."""
    return pad(matrix, (1, 0, 1, 0)).contiguous().nan_to_num_(0.0, 0.0, 0.0)


def _equilibrate(given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """diag(left) A diag(right), padded: a unit diagonal if A is like a Gram matrix, else unit sizes."""
    matrix = _padded(given)
    diagonal = matrix.diagonal(dim1=-2, dim2=-1).abs()
    filler = _positive(diagonal.amax(-1, keepdim=True))
    scale = _exact(torch.where(diagonal == 0, filler, diagonal).rsqrt())
    entries = matrix.mul_(scale.unsqueeze(-1)).mul_(scale.unsqueeze(-2)).flatten(-2)
    largest = torch.maximum(entries.amax(-1), -entries.amin(-1)).unsqueeze(-1)
    gram_like = (largest <= GRAM_LIKE) & ((largest * GRAM_LIKE >= 1) | (largest == 0))
    if gram_like.all():
        return matrix, scale, scale
    matrix = _padded(given)  # afresh, since a tiny diagonal may have made the first scaling overflow
    left = torch.where(gram_like, scale, _exact(1 / _positive(matrix.abs().amax(-1))))
    matrix.mul_(left.unsqueeze(-1))
    right = torch.where(gram_like, scale, _exact(1 / _positive(matrix.abs().amax(-2))))
    return matrix.mul_(right.unsqueeze(-2)), left, right
