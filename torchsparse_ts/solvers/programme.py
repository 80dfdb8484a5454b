"""A flat batch of small, stored, well-scaled programmes: the form that ADMM and the pivots work on."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchsparse_ts.solvers.certificate import certify, row_floor


class Stack:
    """Matrices (G, P, P) and, for each of B problems, which of them it owns."""

    def __init__(self, matrices: Tensor, owner: Tensor) -> None:
        self.matrices, self.owner = matrices, owner
        self.single = matrices[0] if len(matrices) == 1 else None
        # Found now, because it synchronises and products must not.
        self.seating = self._seating() if self.single is None else (0, None)

    def _seating(self) -> tuple[int, Tensor | None]:
        """Seats per matrix and each problem's seat, so that problems of one matrix share one product."""
        counts = torch.bincount(self.owner, minlength=len(self.matrices))
        width = int(counts.max())
        order = self.owner.argsort(stable=True).argsort()
        seat = self.owner * width + order - (counts.cumsum(0) - counts)[self.owner]
        in_place = torch.equal(seat, torch.arange(len(counts) * width, device=seat.device))
        return width, None if in_place else seat

    @cached_property
    def transposed(self) -> "Stack":
        other = copy(self)
        other.matrices, other.single = self.matrices.mT, None if self.single is None else self.single.T
        return other

    def take(self, index: Tensor) -> "Stack":
        if self.single is not None:
            return Stack(self.matrices, self.owner[index])
        used, owner = self.owner[index].unique(return_inverse=True)
        return Stack(self.matrices if len(used) == len(self.matrices) else self.matrices[used], owner)

    def to(self, dtype: torch.dtype) -> "Stack":
        return self if dtype == self.matrices.dtype else Stack(self.matrices.to(dtype), self.owner)

    def times(self, vectors: Tensor) -> Tensor:
        """Av for vectors (B, P)."""
        return self._product(vectors, self.transposed)

    def cross(self, vectors: Tensor) -> Tensor:
        """Aᵀv for vectors (B, P)."""
        return self._product(vectors, self)

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """A[rows, columns], for index tensors (B, ...) that broadcast."""
        # One gather from the flat storage is several times faster than indexing in three dimensions.
        by_matrix, by_row, by_column = self.matrices.stride()
        index = torch.add(rows * by_row, columns, alpha=by_column)
        if self.single is None:
            index.add_(self.owner.view(-1, *[1] * (rows.ndim - 1)), alpha=by_matrix)
        return (
            self.matrices.as_strided((self.matrices.numel(),), (1,)).gather(0, index.flatten()).view_as(index)
        )

    def _product(self, vectors: Tensor, right: "Stack") -> Tensor:
        if right.single is not None:
            return torch.mm(vectors, right.single)
        (width, seat), (n_matrices, size, _) = self.seating, self.matrices.shape
        if seat is not None:
            vectors = vectors.new_zeros(n_matrices * width, size).index_copy_(0, seat, vectors)
        image = torch.bmm(vectors.reshape(n_matrices, width, size), right.matrices).view(-1, size)
        return image if seat is None else image.index_select(0, seat)


@dataclass(frozen=True)
class Programme:
    """min Σ cⱼ|θⱼ| subject to |b − Aθ| ≤ lam + margin · spread, for B problems with L margins each.

    Row and column 0 of every matrix are zero. An empty slot of a basis points there, and a finished
    problem pivots there, so that neither needs a mask. `margins` is (B, L), other vectors (B, P).
    """

    stack: Stack
    b: Tensor
    lam: Tensor
    cost: Tensor
    spread: Tensor
    margins: Tensor

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        return self.b, self.lam, self.cost, self.spread, self.margins

    def take(self, index: Tensor) -> "Programme":
        return Programme(self.stack.take(index), *(vector[index] for vector in self.vectors))

    def to(self, dtype: torch.dtype) -> "Programme":
        return Programme(self.stack.to(dtype), *(vector.to(dtype) for vector in self.vectors))

    def unrolled(self) -> "Programme":
        """The B·L pairs of a problem and a margin, each as a problem of its own with the margin 0."""
        margins = self.margins.reshape(-1, 1)
        each = self.take(torch.arange(len(margins), device=margins.device) // self.margins.shape[1])
        return replace(each, lam=each.lam.addcmul(each.spread, margins), margins=torch.zeros_like(margins))

    @cached_property
    def floor(self) -> Tensor:
        return row_floor(self.b)

    def solved_by(self, theta: Tensor, dual: Tensor, tol: float) -> Tensor:
        """Whether the certificate holds at the margin 0."""
        products = self.stack.times(theta), self.stack.cross(dual)
        return certify(self.b, self.lam, self.cost, self.floor, (theta, dual), products).holds(tol)
