"""What a solver returns, and the primal–dual certificate that alone may call a problem solved."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

DEFAULT_TOLERANCE = {torch.float64: 1e-6, torch.float32: 5e-4}
# Denominators are floored at this share of the data's size, so that rounding cannot fail λ = 0 or θ = 0.
FLOOR = {torch.float64: 1e-5, torch.float32: 2e-2}
# Stands for an infinite λ or cost: it cannot bind, and unlike infinity its product with zero is zero.
UNBOUNDED = 1e30


class Status(IntEnum):
    """How a problem ended."""

    CONVERGED = 0
    UNFINISHED = 1
    INFEASIBLE = 2
    NON_FINITE = 3


@dataclass(frozen=True)
class Solution:
    """A batch of Dantzig solutions.

    Attributes
    ----------
    theta : Tensor (..., p)
        The minimiser; the last iterate if unfinished; NaN if infeasible or non-finite.
    dual : Tensor (..., p)
        The u that maximises bᵀu − Σ λⱼ|uⱼ| subject to ‖Aᵀu‖∞ ≤ 1.
    status : Tensor (...)
        A `Status` code.
    violation : Tensor (...)
        The largest relative violation of a primal or a dual constraint.
    gap : Tensor (...)
        The duality gap, relative to ‖θ‖₁.
    n_iter : Tensor (...)
        ADMM iterations plus pivots.
    """

    theta: Tensor
    dual: Tensor
    status: Tensor
    violation: Tensor
    gap: Tensor
    n_iter: Tensor

    @property
    def converged(self) -> Tensor:
        return self.status == Status.CONVERGED


@dataclass(frozen=True)
class Iterate:
    """A solver's answer before it is certified. `theta` and `dual` are (..., p), the others (...)."""

    theta: Tensor
    dual: Tensor
    n_iter: Tensor
    infeasible: Tensor


@dataclass(frozen=True)
class Certificate:
    """How far a pair (θ, u) is from solving min Σ cⱼ|θⱼ| subject to |b − Aθ| ≤ λ."""

    row_excess: Tensor
    column_excess: Tensor
    gap: Tensor

    @property
    def excess(self) -> Tensor:
        """How far each index is violated, as a row or as a column."""
        return torch.maximum(self.row_excess, self.column_excess).nan_to_num_(-1.0)

    @cached_property
    def violation(self) -> Tensor:
        return torch.maximum(self.row_excess.amax(-1), self.column_excess.amax(-1)).clamp_min(0)

    def holds(self, tol: float) -> Tensor:
        return torch.maximum(self.violation, self.gap) <= tol


def row_floor(b: Tensor) -> Tensor:
    """The least size against which each row's violation is measured.

    The median stands in for the largest entry, so that one column in huge units loosens no other row.
    """
    size = b.abs()
    typical = size.masked_fill(size == 0, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1.0)
    return FLOOR[b.dtype] * torch.maximum(size, typical)


def certify(
    b: Tensor,
    lam: Tensor,
    cost: Tensor,
    floor: Tensor,
    pair: tuple[Tensor, Tensor],
    products: tuple[Tensor, Tensor],
) -> Certificate:
    """The certificate of `pair` = (θ, u), given `products` = (Aθ, Aᵀu) and `floor` = `row_floor(b)`."""
    (theta, dual), (image, coimage) = pair, products
    # One buffer serves every sum: on a long path, fresh memory costs more than the arithmetic.
    terms = theta.abs()
    objective = terms.mul_(cost).sum(-1)
    earned = torch.mul(dual, b, out=terms).sum(-1)
    bound = earned - torch.abs(dual, out=terms).mul_(lam).sum(-1)
    size = torch.maximum(objective, FLOOR[b.dtype] * earned.abs()).clamp_min(torch.finfo(b.dtype).tiny)
    torch.maximum(lam, floor, out=terms)
    row_excess = (b - image).abs_().sub_(lam).div_(terms)
    column_excess = torch.abs(coimage, out=terms).div_(cost).sub_(1)
    return Certificate(row_excess, column_excess, (objective - bound).abs() / size)
