"""The one interface through which solvers see a batch of p × p matrices, stored or implicit."""

import math
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.equilibration import equilibrate
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.rows import (
    CHUNK_ELEMENTS,
    NARROW,
    Rows,
    apply,
    is_sparse_product,
    sparse_product,
    take,
)
from torchsparse_ts.linalg.threads import cached

# Up to this size a matrix costs no more than one working set, so each problem may have its own.
TINY = 48
# A Gram matrix is stored when each problem that shares it pays for at most this many of its columns ...
COLUMNS_PER_PROBLEM = 512
# ... and the stored matrices hold at most this many numbers (512 MB).
MAX_STORED = 2**26
OWN_COLUMNS = 128  # Beyond these, a product for each problem's weights costs more than the passes.
ROWS_PER_COLUMN = 8  # With so many, the passes over the rows that a solve makes cost more than the matrix.
LEAST_LEFT = 1e-2  # of a column's squares, once those in gaps are subtracted; less would have lost digits


class Matrix(Protocol):
    """A batch of p × p matrices A, of which a solver needs only products and blocks."""

    def products(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        """Aθ and Aᵀu, each (..., p), asked for together so that one pass over the data gives both."""

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The chosen rows (..., m) and columns (..., k) of each problem's matrix: (..., m, k)."""


class Symmetric(Matrix, Protocol):
    def whole_rows(self, rows: Tensor) -> Tensor:
        """The chosen rows (..., m) of each problem's matrix: (..., m, p)."""


@dataclass(frozen=True)
class Dense:
    """A batch of stored matrices (..., p, p)."""

    values: Matrices

    @cached
    def scales(self) -> Tensor:
        """Factors (..., 2, p) for the rows and the columns, which bring the entries near 1."""
        return equilibrate(self.values)

    def products(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        if is_sparse_product(self.values, theta, self.values.shape[-1]) and self._is_symmetric:
            return sparse_product(theta, self.values.T), sparse_product(dual, self.values.T)
        used = nonzero_columns(theta, dual) if self.values.shape[-1] > COLUMNS_PER_PROBLEM else slice(None)
        image = apply(self.values[..., used], theta[..., used])
        return image, apply(self.values[..., used, :].mT, dual[..., used])

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        index = rows.unsqueeze(-1) * self.values.shape[-1] + columns.unsqueeze(-2)
        return take(self.values.flatten(-2), index.flatten(-2)).unflatten(-1, index.shape[-2:])

    def whole_rows(self, rows: Tensor) -> Tensor:
        return Rows((self.values.mT,)).columns(rows).read().mT

    @cached
    def _is_symmetric(self) -> bool:
        return torch.equal(self.values, self.values.mT)


@dataclass(frozen=True)
class Gram:
    """XᵀWX, never formed. `weight` (..., n) is the diagonal of W and includes the factor 1/n."""

    rows: Rows
    weight: Tensor

    def products(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        """Aθ and Aᵀu, from one pass over the rows."""
        both = torch.stack([theta] if theta is dual else torch.broadcast_tensors(theta, dual))
        used = nonzero_columns(both)
        both = both[..., used]

        def term(span: slice, chunk: Tensor) -> Tensor:
            part = chunk if isinstance(used, slice) else take(chunk, used)
            return apply(chunk.mT, Rows((part,)).times(both) * self.weight[..., span])

        image = self.rows.total(term, copies=False)
        return image[0], image[-1]

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        if rows is columns:
            return weighted_gram(self.rows, self.weight, columns)
        return weighted_product(self.rows.columns(rows), self.weight, self._chosen(columns))

    def whole_rows(self, rows: Tensor) -> Tensor:
        return weighted_product(self.rows, self.weight, self._chosen(rows)).mT

    def _chosen(self, columns: Tensor) -> Rows:
        chosen = self.rows.columns(columns)
        is_small = self.rows.is_stored and columns.numel() * self.rows.n_rows <= CHUNK_ELEMENTS
        return Rows((chosen.read(),)) if is_small else chosen


@dataclass(frozen=True)
class Reduced:
    """D (A − LR) D: a Schur complement, rescaled. `left` is (..., p, k), `right` (..., k, p)."""

    base: Matrix
    left: Matrices
    right: Matrices
    scale: Tensor

    def products(self, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
        theta, dual = (theta * self.scale,) * 2 if theta is dual else (theta * self.scale, dual * self.scale)
        image, coimage = self.base.products(theta, dual)
        return (
            (image - apply(self.left, apply(self.right, theta))) * self.scale,
            (coimage - apply(self.right.mT, apply(self.left.mT, dual))) * self.scale,
        )

    def block(self, rows: Tensor, columns: Tensor) -> Tensor:
        correction = take(self.left.mT, rows.unsqueeze(-2)).mT @ take(self.right, columns.unsqueeze(-2))
        scale = take(self.scale, rows).unsqueeze(-1) * take(self.scale, columns).unsqueeze(-2)
        return (self.base.block(rows, columns) - correction) * scale

    def whole_rows(self, rows: Tensor) -> Tensor:
        """For a `Symmetric` base."""
        correction = take(self.left.mT, rows.unsqueeze(-2)).mT @ self.right
        found = cast(Symmetric, self.base).whole_rows(rows) - correction
        return found.mul_(take(self.scale, rows).unsqueeze(-1)).mul_(self.scale.unsqueeze(-2))


def nonzero_columns(*vectors: Tensor) -> Tensor | slice:
    """The entries that are not zero in some vector (..., p), if they are few enough to be worth picking."""
    if not vectors[0].is_cpu:
        return slice(None)  # A GPU multiplies by the zeros sooner than it reports them.
    p = vectors[0].shape[-1]
    used = torch.stack([vector.reshape(-1, p).any(0) for vector in vectors]).any(0).nonzero().squeeze(-1)
    return used if 4 * len(used) < p else slice(None)


def level_products(matrix: Matrix, theta: Tensor, dual: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix.products` for pairs (..., L, p)."""
    image, coimage = matrix.products(theta.movedim(-2, 0), dual.movedim(-2, 0))
    return image.movedim(0, -2), coimage.movedim(0, -2)


def weighted_gram(rows: Rows, weight: Tensor, columns: Tensor | None = None) -> Tensor:
    """XᵀWX, of some `columns` (..., k) or of all. Equal weights made by `expand` cost nothing."""
    p = rows.n_columns
    even = weight.stride(-1) == 0
    if columns is None and not even and _differ_only_in_gaps(rows, weight):
        return _less_gaps(rows, torch.atleast_2d(weight)).view(*weight.shape[:-1], p, p)
    chosen = rows if columns is None else rows.columns(columns)
    if not even:
        chosen = chosen.map(torch.mul, weight.sqrt().unsqueeze(-1))
    total = chosen.total(lambda _, chunk: product(chunk.mT, chunk), copies=False)
    return total * weight[..., :1, None] if even else total


def _differ_only_in_gaps(rows: Rows, weight: Tensor) -> bool:
    """Whether problems share a large matrix, and each weighs all its rows alike, bar a minority left out."""
    if rows.batch or weight.ndim > 2 or not (rows.is_stored and weight.is_cpu and rows.n_columns > NARROW):
        return False
    is_even = (weight == weight.amax(-1, keepdim=True)) | (weight == 0)
    return bool(is_even.all()) and 2 * int(weight.count_nonzero()) > weight.numel()


def _less_gaps(rows: Rows, weight: Tensor) -> Tensor:
    """Each problem's XᵀWX, as the shared XᵀX less the products of the rows that it leaves out."""
    columns = rows.read().T
    whole = rows.products

    def gram_of(chosen: Tensor) -> Tensor:
        part = columns.index_select(1, chosen.nonzero()[:, 0])
        return product(part, part.T)

    grams = whole.repeat(len(weight), 1, 1)
    is_gap = weight == 0
    for problem in is_gap.any(1).nonzero()[:, 0].tolist():
        grams[problem] -= gram_of(is_gap[problem])
        if (grams[problem].diagonal() < LEAST_LEFT * whole.diagonal()).any():
            grams[problem] = gram_of(~is_gap[problem])
    return grams.mul_(weight.amax(1).view(-1, 1, 1))


def weighted_product(left: Rows, weight: Tensor, right: Rows) -> Tensor:
    """LᵀWR, of shape (..., m, k)."""
    weighted = right.map(torch.mul, weight.unsqueeze(-1))

    # Both are read together, so the one that needs smaller chunks sets their size.
    step = weighted.chunk_length if left.is_stored else min(left.chunk_length, weighted.chunk_length)
    spans = (slice(start, start + step) for start in range(0, left.n_rows, step))
    terms = (crossed(left.read(span), weighted.read(span)) for span in spans)
    return sum(terms, next(terms))


def crossed(left: Tensor, right: Tensor) -> Tensor:
    """LᵀR, with no copy of an L that problems share."""
    if left.ndim == 2:
        return product(right.mT.reshape(-1, len(left)), left).view(*right.mT.shape[:-1], -1).mT
    return torch.einsum("...nk,...nm->...km", right, left).mT


def gram(rows: Rows, weight: Tensor, n_problems: int) -> Symmetric:
    """XᵀWX for `n_problems` problems: stored where that pays, else implicit."""
    return (
        Dense(weighted_gram(rows, weight))
        if is_worth_storing(rows, weight, n_problems)
        else Gram(rows, weight)
    )


def is_worth_storing(rows: Rows, weight: Tensor, n_problems: int) -> bool:
    """Whether forming XᵀWX costs `n_problems` problems less than passing over the rows at each product."""
    p = rows.n_columns
    n_matrices = math.prod(broadcast(rows.batch, weight.shape[:-1]))
    # Weights of their own would cost each problem a full product that the data alone could share.
    affordable = min(COLUMNS_PER_PROBLEM, rows.n_rows // 2) * n_problems
    shared = n_matrices == math.prod(rows.batch) and p * n_matrices <= affordable
    is_tall = p <= COLUMNS_PER_PROBLEM and rows.n_rows >= ROWS_PER_COLUMN * p
    if is_tall and p > OWN_COLUMNS and n_matrices > math.prod(rows.batch):
        is_tall = _differ_only_in_gaps(rows, weight)
    return p <= TINY or ((shared or is_tall) and n_matrices * p * p <= MAX_STORED)


def moments(X: Tensor, y: Tensor, n_problems: int) -> tuple[Matrix, Tensor]:
    """XᵀX/n, as `gram` gives it, and Xᵀy/n."""
    n = X.shape[-2]
    rows = Rows((X,))
    return gram(rows, y.new_full((1,), 1 / n).expand(n), n_problems), rows.cross(y) / n


def reduced(base: Matrix, left: Tensor, right: Tensor, scale: Tensor) -> Symmetric:
    """The Schur complement of `Reduced`, stored unless that would copy a matrix that problems share."""
    if isinstance(base, Dense) and (scale.shape[-1] <= TINY or scale.numel() <= base.values[..., 0].numel()):
        return Dense((base.values - left @ right) * scale.unsqueeze(-1) * scale.unsqueeze(-2))
    return Reduced(base, left, right, scale)


def padded(matrix: Tensor, used: Tensor, ridge: float = 0.0) -> Tensor:
    """`matrix` on the used slots, and the identity on the others."""
    matrix = torch.where(used.unsqueeze(-1) & used.unsqueeze(-2), matrix, 0.0)
    matrix.diagonal(dim1=-2, dim2=-1).add_((~used).to(matrix.dtype) + ridge)
    return matrix
