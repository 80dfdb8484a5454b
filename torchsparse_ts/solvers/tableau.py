"""The matrix M of a simplex tableau, which says how the basic variables move with the others."""

from copy import copy

import torch

from torchsparse_ts.linalg.kernels import empty
from torchsparse_ts.solvers.arrays import Array, add_product, array, nonzero, tensor
from torchsparse_ts.solvers.basis import Basis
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
        self.base, self.owner, self.owned = array(stack.matrices), array(stack.owner), False
        self.every = array(torch.arange(len(self.owner), device=stack.owner.device))
        self.sign, self.n_terms = -1.0, basis.rows.shape[1]
        shape = (2, len(self.owner), self.n_terms + DELAYED, self.base.shape[-1])
        self.left, self.right = array(empty(shape, stack.matrices))
        if k := self.n_terms:
            owner, rows, columns = self.owner[:, None], array(basis.rows), array(basis.columns)
            slots = self.every[:, None], array(torch.arange(k, device=stack.owner.device))
            self.left[:, :k], tight = self.base[owner, :, columns], self.base[owner, rows]
            self.left[*slots, rows] -= 1
            tight[*slots, columns] += 1
            torch.bmm(-basis.inverse, tensor(tight), out=tensor(self.right[:, :k]))

    def transpose(self) -> None:
        """Become −Mᵀ, the tableau of the dual programme."""
        self.base, self.left, self.right, self.sign = self.base.mT, self.right, self.left, -self.sign

    def row(self, index: Array) -> Array:
        """Row `index` (B,) of sign · M."""
        return self._with_terms(self.base[self.owner, index], self.left, self.right, index)

    def column(self, index: Array) -> Array:
        return self._with_terms(self.base[self.owner, :, index], self.right, self.left, index)

    def times(self, vectors: Array) -> Array:
        """Mv for vectors (B, P)."""
        if len(vectors) == 1:
            image = vectors @ self.base[self.owner[0]].T
        else:
            image = array(Stack(tensor(self.base), tensor(self.owner)).times(tensor(vectors)))
        if k := self.n_terms:
            image += (vectors[:, None] @ self.right[:, :k].mT @ self.left[:, :k])[:, 0]
        return self.sign * image

    def exchange(self, i: Array, j: Array, row: Array, column: Array, pivot: Array) -> None:
        """Swap the variables of row i and column j. This overwrites their lines of sign · M.

        Row, column, pivot and all other entries change by one term: M − (Mⱼ + eᵢ)(Mᵢ − eⱼ)ᵀ / Mᵢⱼ.
        """
        column[self.every, i], row[self.every, j] = pivot + self.sign, pivot - self.sign
        factor = -1 / pivot[:, None]
        if row.shape[1] <= DELAYED:  # A matrix this small is updated sooner than its terms are read.
            self.fold()
            add_product(self.base, column[:, :, None], (row * factor)[:, None])
            return
        self.left[:, self.n_terms] = column
        torch.mul(tensor(row), tensor(factor), out=tensor(self.right[:, self.n_terms]))
        self.n_terms += 1
        if self.n_terms == self.left.shape[1]:
            self.fold()

    def fold(self) -> None:
        """Give each problem a base of its own, and add the terms to it."""
        if not self.owned:
            self.base, self.owner, self.owned = self.base[self.owner], self.every, True
        elif len(self.base) > len(self.owner):
            moved = nonzero(self.owner != self.every)
            self.base[moved] = self.base[self.owner[moved]]
            self.base, self.owner = self.base[: len(self.owner)], self.every
        if k := self.n_terms:
            tensor(self.base).baddbmm_(tensor(self.left[:, :k].mT), tensor(self.right[:, :k]))
            self.left, self.right, self.n_terms = self.left[:, :DELAYED], self.right[:, :DELAYED], 0

    def keep(self, live: Array) -> Array:
        """Drop the problems that are not `live` (B,), and return the order of the rest.

        Problems from the end fill the gaps, so that the others need not be copied.
        """
        count, every = int(live.sum()), self.every
        gaps, movers, order = nonzero(~live[:count]), nonzero(live[count:]) + count, every[:count] + 0
        order[gaps] = movers
        for terms in (self.left[:, : self.n_terms], self.right[:, : self.n_terms]):
            terms[gaps] = terms[movers]
        self.left, self.right, self.every = self.left[:count], self.right[:count], every[:count]
        self.owner = self.owner[order]
        return order

    def alone(self, index: int) -> "Tableau":
        """One problem's tableau, which shares this one's storage."""
        if len(self.owner) == 1:
            return self
        other, span = copy(self), slice(index, index + 1)
        other.left, other.right, other.owner = self.left[span], self.right[span], self.owner[span]
        other.every, other.owned = self.every[:1], False
        return other

    def _with_terms(self, line: Array, across: Array, along: Array, index: Array) -> Array:
        if k := self.n_terms:
            line += (across[self.every, :k, index][:, None] @ along[:, :k])[:, 0]
        return line
