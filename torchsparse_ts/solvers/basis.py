"""A vertex of the programme: the support S of θ, as many tight rows T, their signs, and A[T, S]⁻¹."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import row_products
from torchsparse_ts.solvers.programme import Programme, Stack
from torchsparse_ts.solvers.tolerances import MAX_INVERSE, NEGLIGIBLE


@dataclass
class Basis:
    """Slots (B, k) hold indices and signs; an empty one holds 0 and has a zero row or column in `inverse`."""

    columns: Tensor
    rows: Tensor
    column_signs: Tensor
    row_signs: Tensor
    inverse: Tensor

    @classmethod
    def empty(cls, b: Tensor) -> "Basis":
        slots = b[:, :0]
        return cls(slots.long(), slots.long(), slots, slots, slots.new_zeros(len(slots), 0, 0))

    @classmethod
    def near(cls, stack: Stack, theta: Tensor, dual: Tensor) -> "Basis":
        """The vertex that (θ, u) suggests: the larger of their supports is cut to the size of the smaller.

        A singular basis becomes the empty one.
        """
        size = torch.minimum(theta.count_nonzero(-1), dual.count_nonzero(-1))
        width = int(size.max())
        used = torch.arange(width, device=size.device) < size.unsqueeze(-1)
        columns, rows = (vector.abs().topk(width).indices * used for vector in (theta, dual))
        block = stack.entries(rows.unsqueeze(2), columns.unsqueeze(1))
        block.diagonal(dim1=1, dim2=2).masked_fill_(~used, 1.0)
        inverse, info = torch.linalg.inv_ex(block)
        used &= ((info == 0) & (inverse.abs() < MAX_INVERSE).flatten(1).all(1)).unsqueeze(1)
        signs = theta.gather(1, columns).sign() * used, dual.gather(1, rows).sign() * used
        inverse = inverse.masked_fill(~used.unsqueeze(2), 0.0).contiguous()
        return cls(columns * used, rows * used, *signs, inverse)

    def vertex(self, programme: Programme) -> tuple[Tensor, Tensor]:
        """θ and u, each (B, P), from A[T, S] θ = b − λ·sign on T and A[T, S]ᵀ u = c·sign on S."""
        tight = programme.b.gather(1, self.rows) - self.row_signs * programme.lam.gather(1, self.rows)
        coefficients = row_products(tight, self.inverse.mT).hardshrink(NEGLIGIBLE)
        multipliers = row_products(programme.cost.gather(1, self.columns) * self.column_signs, self.inverse)
        blank = torch.zeros_like(programme.b)
        return blank.scatter(1, self.columns, coefficients), blank.scatter(1, self.rows, multipliers)
