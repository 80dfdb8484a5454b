"""The matrix M of a simplex tableau, which says how the basic variables move with the others."""

from copy import copy

import torch
from torch import Tensor

from torchsparse_ts.solvers.basis import Basis
from torchsparse_ts.solvers.kernels import empty, row_products
from torchsparse_ts.solvers.programme import Stack

# Rank-one terms that wait to be folded in: enough for an efficient product, few enough to stay in cache.
DELAYED = 32


class Tableau:
    """M = sign · (base + leftᵀ right) for B problems, each P × P.

    A pivot adds a row to `left` and to `right`, (B, terms, P), so that a short walk never copies a shared
    matrix, and a long one updates it by matrix products.
    """

    def __init__(self, stack: Stack, basis: Basis) -> None:
        """Start from M = −A, and exchange the rows T for the columns S in one block."""
        self.base, self.owner, self.owned = stack.matrices, stack.owner.unsqueeze(1), False
        self.sign, self.n_terms = -1.0, basis.rows.shape[1]
        shape = (2, len(self.owner), self.n_terms + DELAYED, self.base.shape[-1])
        self.left, self.right = empty(shape, self.base)
        if self.n_terms:
            ones = torch.ones_like(basis.row_signs).unsqueeze(2)
            columns = self._lines(self.base.mT, basis.columns).scatter_add_(2, basis.rows.unsqueeze(2), -ones)
            rows = self._lines(self.base, basis.rows).scatter_add_(2, basis.columns.unsqueeze(2), ones)
            self.left[:, : self.n_terms], self.right[:, : self.n_terms] = columns, -basis.inverse @ rows

    def transpose(self) -> None:
        """Become −Mᵀ, the tableau of the dual programme."""
        self.base, self.left, self.right, self.sign = self.base.mT, self.right, self.left, -self.sign

    def row(self, index: Tensor) -> Tensor:
        """Row `index` (B, 1) of sign · M."""
        return self._line(self.base, self.left, self.right, index)

    def column(self, index: Tensor) -> Tensor:
        return self._line(self.base.mT, self.right, self.left, index)

    def times(self, vectors: Tensor) -> Tensor:
        """Mv for vectors (B, P)."""
        left, right = self.left[:, : self.n_terms], self.right[:, : self.n_terms]
        delayed = row_products(row_products(vectors, right.mT), left)
        return delayed.add_(Stack(self.base, self.owner[:, 0]).times(vectors)).mul_(self.sign)

    def exchange(self, i: Tensor, j: Tensor, row: Tensor, column: Tensor, pivot: Tensor) -> None:
        """Swap the variables of row i and column j. This overwrites their lines of sign · M."""
        column.scatter_(1, i, pivot + self.sign)
        row.scatter_(1, j, pivot - self.sign).mul_(pivot.reciprocal().neg_())
        if row.shape[1] <= DELAYED:
            self.fold()
            self.base.addcmul_(column.unsqueeze(2), row.unsqueeze(1))
            return
        self.left[:, self.n_terms], self.right[:, self.n_terms] = column, row
        self.n_terms += 1
        if self.n_terms == self.left.shape[1]:
            self.fold()

    def fold(self) -> None:
        """Give each problem a base of its own, and add the terms to it."""
        if not self.owned:
            own = empty((len(self.owner), *self.base.shape[1:]), self.base)
            self.base, self.owned = torch.index_select(self.base, 0, self.owner[:, 0], out=own), True
            self.owner = torch.arange(len(own), device=own.device).unsqueeze(1)
        if self.n_terms:
            self.base.baddbmm_(self.left[:, : self.n_terms].mT, self.right[:, : self.n_terms])
            self.left, self.right, self.n_terms = self.left[:, :DELAYED], self.right[:, :DELAYED], 0

    def keep(self, live: Tensor) -> Tensor:
        """Drop the problems that are not `live` (B,), and return the order of the rest.

        Problems from the end fill the gaps, so that the others need not be copied.
        """
        count = int(live.count_nonzero())
        gaps, movers = (~live[:count]).nonzero()[:, 0], live[count:].nonzero()[:, 0] + count
        for terms in (self.left[:, : self.n_terms], self.right[:, : self.n_terms]):
            terms[gaps] = terms[movers]
        order = torch.arange(count, device=live.device).index_copy_(0, gaps, movers)
        self.left, self.right, self.owner, self.owned = (
            self.left[:count],
            self.right[:count],
            self.owner[order],
            False,
        )
        return order

    def alone(self, index: int) -> "Tableau":
        """One problem's tableau, which shares this one's storage."""
        if len(self.owner) == 1:
            return self
        other, span = copy(self), slice(index, index + 1)
        other.left, other.right, other.owner = self.left[span], self.right[span], self.owner[span]
        other.owned = False
        return other

    def _line(self, base: Tensor, across: Tensor, along: Tensor, index: Tensor) -> Tensor:
        line = self._lines(base, index).squeeze(1)
        if self.n_terms:
            weights = across.gather(2, index.unsqueeze(1).expand(-1, self.n_terms, 1)).squeeze(2)
            line += row_products(weights, along[:, : self.n_terms])
        return line

    def _lines(self, base: Tensor, index: Tensor) -> Tensor:
        """Rows `index` (B, k) of each problem's matrix, as (B, k, P)."""
        size = base.shape[-1]
        if base.stride(-1) == 1:
            lines, first = base.view(-1, size), torch.add(index, self.owner, alpha=size)
        else:
            lines = base.as_strided((base.numel() - (size - 1) * size, size), (1, size))
            first = torch.add(index, self.owner, alpha=size * size)
        return lines.index_select(0, first.flatten()).view(*index.shape, size)
