"""What a solver returns, and the primal–dual certificate that alone may call a problem solved."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.linalg.devices import nanmedian

DEFAULT_TOLERANCE = 1e-6
# Denominators are floored at this share of the data's size, so that rounding cannot fail λ = 0 or θ = 0.
FLOOR = 1e-5
# Stands for an infinite λ or cost: it cannot bind, and unlike infinity its product with zero is zero.
UNBOUNDED = 1e30
NEGLIGIBLE = 1e-14  # in a scaled problem, a smaller coefficient is a degenerate vertex's zero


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
    def pair(self) -> tuple[Tensor, Tensor]:
        return self.theta, self.dual

    @property
    def converged(self) -> Tensor:
        return self.status == Status.CONVERGED


@dataclass(frozen=True)
class Iterate:
    """A solver's answers before they are certified: θ, u, Aθ and Aᵀu (..., L, p), and two more (..., L)."""

    theta: Tensor
    dual: Tensor
    image: Tensor
    coimage: Tensor
    n_iter: Tensor
    infeasible: Tensor

    def certificate(self, b: Tensor, lams: Tensor, cost: Tensor) -> "Certificate":
        b, cost, floor = (part.unsqueeze(-2) for part in (b, cost, row_floor(b, lams[..., -1, :])))
        return certify(b, lams, cost, floor, (self.theta, self.dual), (self.image, self.coimage))

    def overwrite(self, levels: slice, new: "Iterate") -> None:
        for name in ("theta", "dual", "image", "coimage"):
            getattr(self, name)[..., levels, :] = getattr(new, name)
        self.n_iter[..., levels] += new.n_iter
        self.infeasible[..., levels] = new.infeasible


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


def row_floor(b: Tensor, lam: Tensor) -> Tensor:
    """The least size against which each row's violation is measured.

    The median stands in for the largest entry, so that one column in huge units loosens no other row.
    """
    size = b.abs()
    if b.is_cpu and FLOOR * size.max() < lam.min():
        return size.zero_()  # No floor can matter, and medians are slow.
    typical = nanmedian(size.masked_fill(size == 0, torch.nan), -1).nan_to_num(1.0)
    return FLOOR * torch.maximum(size, typical)


def certify(
    b: Tensor,
    lam: Tensor,
    cost: Tensor,
    floor: Tensor,
    pair: tuple[Tensor, Tensor],
    products: tuple[Tensor, Tensor],
) -> Certificate:
    """The certificate of `pair` = (θ, u), given `products` = (Aθ, Aᵀu) and `floor` = `row_floor`."""
    theta, dual = pair
    image, coimage = products
    # One buffer serves every sum: on a long path, fresh memory costs more than the arithmetic.
    terms = theta.abs()
    objective = terms.mul_(cost).sum(-1)
    earned = torch.mul(dual, b, out=terms).sum(-1)
    bound = earned - torch.mul(dual, lam, out=terms).abs_().sum(-1)
    size = torch.maximum(objective, FLOOR * earned.abs()).clamp_min(torch.finfo(b.dtype).tiny)
    torch.maximum(lam, floor, out=terms)
    row_excess = (b - image).abs_().sub_(lam).div_(terms)
    column_excess = torch.abs(coimage, out=terms).div_(cost).sub_(1)
    return Certificate(row_excess, column_excess, (objective - bound).abs() / size)
