"""A tall matrix that is read in chunks of rows, so that a lag matrix is never built whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from torchsparse_ts.linalg.checks import broadcast
from torchsparse_ts.linalg.devices import CPU, free_numbers
from torchsparse_ts.linalg.kernels import empty, product
from torchsparse_ts.linalg.nested import Sources
from torchsparse_ts.linalg.threads import cached

# Numbers in one chunk: large enough for efficient products, small beside any data that need chunks.
CHUNK_ELEMENTS = 2**22
# A narrow matrix is read in smaller chunks, which stay in a CPU's cache. A GPU needs few, large ones.
CACHED_ELEMENTS, LEAST_ROWS, GPU_FACTOR = 2**18, 1024, 16
WORKING_SHARE = 0.01  # of a GPU's free memory, since a step may make dozens of temporaries
# A sparse product pays from so many multiplications on, if under this share of the coefficients are not zero.
SPARSE_WORK, SPARSE_SHARE = 2**24, 0.05
STORED_ELEMENTS = 2**24
NARROW = 16  # columns, which cost no more memory than a fit's weights and residuals do


def working_numbers(device: torch.device) -> int:
    """How many numbers a step of work should take at once: what a CPU's cache holds, or what fills a GPU."""
    if device == CPU:
        return CACHED_ELEMENTS
    return min(GPU_FACTOR**2 * CACHED_ELEMENTS, int(WORKING_SHARE * free_numbers(device)))


def _as_given(matrix: Tensor) -> Tensor:
    return matrix


def _compose(
    outer: Callable[..., Tensor], inner: Callable[..., Tensor], split: int, *parts: Tensor
) -> Tensor:
    return outer(inner(*parts[:split]), *parts[split:])


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` problem by problem; leading dimensions broadcast without a copy."""
    if values.shape[:-1] == index.shape[:-1]:
        return values.gather(-1, index)
    batch = broadcast(values.shape[:-1], index.shape[:-1])
    return values.expand(*batch, -1).gather(-1, index.expand(*batch, -1))


def _columns(chunk: Tensor, index: Tensor) -> Tensor:
    """`take` for an index (..., 1, k). Whole columns are copied much faster than single entries."""
    by_column = chunk.mT
    n_columns = chunk.shape[:-2].numel() * chunk.shape[-1]
    if by_column.stride(-1) != 1:
        if index.numel() < n_columns:
            return take(chunk, index)
        by_column = by_column.contiguous()
    first = torch.arange(0, n_columns, chunk.shape[-1], device=index.device).view(*chunk.shape[:-2], 1)
    index = first + index.squeeze(-2)
    return by_column.reshape(n_columns, -1).index_select(0, index.flatten()).view(*index.shape, -1).mT


def place(values: Tensor, index: Tensor, size: int) -> Tensor:
    """The inverse of `take`: a vector of length `size` that is zero away from `index`."""
    values, index = torch.broadcast_tensors(values, index)
    return values.new_zeros(*values.shape[:-1], size).scatter_(-1, index, values)


def apply(matrix: Tensor, vector: Tensor) -> Tensor:
    """Matrix (..., m, p) times vector (..., p). Unlike `@`, einsum does not copy a shared matrix."""
    if matrix.ndim == 2:
        return vector @ matrix.T
    return torch.einsum("...p,...mp->...m", vector, matrix)


def is_sparse_product(matrix: Tensor, vectors: Tensor, n_rows: int) -> bool:
    """Whether `sparse_product` serves, and pays, for `n_rows` rows like those of the `matrix`."""
    if vectors.numel() * n_rows < SPARSE_WORK or vectors.ndim == 1 or matrix.ndim > 2 or not vectors.is_cpu:
        return False
    if vectors.requires_grad or matrix.requires_grad:
        return False
    return int(vectors.count_nonzero()) < SPARSE_SHARE * vectors.numel()


def sparse_product(vectors: Tensor, matrix: Tensor) -> Tensor:
    """`apply`, skipping the zeros of the `vectors`. A matrix that is stored by columns is not copied."""
    flat = vectors.reshape(-1, vectors.shape[-1]).numpy()
    rows, columns = np.divmod(np.flatnonzero(flat != 0), flat.shape[1])
    sparse = csr_array((flat[rows, columns], (rows, columns)), flat.shape)
    return torch.from_numpy(sparse @ matrix.numpy().T).view(*vectors.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class Rows:
    """The matrix `build(*sources)`, of shape (..., n, p), where `build` treats each row alone.

    A source has shape (..., n, q), or (..., 1, q) if it is the same for every row.
    """

    sources: Sources
    build: Callable[..., Tensor] = _as_given

    @property
    def n_rows(self) -> int:
        return self.sources[0].shape[-2]

    @cached
    def first(self) -> Tensor:
        """One row, which shows the batch shape, the width, the dtype and the device."""
        return self.read(slice(0, 1))

    @property
    def batch(self) -> torch.Size:
        return self.first.shape[:-2]

    @property
    def n_columns(self) -> int:
        return self.first.shape[-1]

    @property
    def is_stored(self) -> bool:
        return self.build is _as_given and (
            self.sources[0].is_contiguous() or self.sources[0].mT.is_contiguous()
        )

    @cached
    def products(self) -> Tensor:
        """XᵀX, of a stored matrix. Fits of other responses, or with other gaps, start from it."""
        return product(self.sources[0].mT, self.sources[0])

    def read(self, span: slice = slice(None)) -> Tensor:
        return self.build(*(part if part.shape[-2] == 1 else part[..., span, :] for part in self.sources))

    @cached
    def chunk_length(self) -> int:
        widest = max(1, self.first.numel(), *(part[..., :1, :].numel() for part in self.sources))
        length = max(1, CACHED_ELEMENTS // widest, min(LEAST_ROWS, CHUNK_ELEMENTS // widest))
        return length * (1 if self.first.is_cpu else GPU_FACTOR)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        if self.is_stored and self.sources[0].is_contiguous():
            yield slice(None), self.sources[0]
            return
        for start in range(0, self.n_rows, self.chunk_length):
            span = slice(start, start + self.chunk_length)
            yield span, self.read(span)

    def map(self, function: Callable[..., Tensor], *extra: Tensor) -> "Rows":
        """The matrix `function(self, *extra)`, evaluated chunk by chunk."""
        return Rows((*self.sources, *extra), partial(_compose, function, self.build, len(self.sources)))

    def with_sources(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        return replace(self, sources=tuple(map(change, self.sources)))

    def stored_if_small(self) -> "Rows":
        """The same matrix, built once if it is small, narrow, or little larger than a stored source."""
        if self.is_stored and self.sources[0].mT.is_contiguous():
            return self
        stored = self.sources[0].numel() if self.sources[0].is_contiguous() else 0
        if self.first.numel() * self.n_rows > max(STORED_ELEMENTS, NARROW * self.n_rows, 1.1 * stored):
            return self
        # Column by column, so that work on a few columns runs along rows, in long vectors.
        return Rows((self.rowwise(lambda _, chunk: chunk.mT).contiguous().mT,))

    def times(self, theta: Tensor) -> Tensor:
        """Xθ, of shape (..., n)."""
        if not self.batch and is_sparse_product(self.first, theta, self.n_rows):
            multiply = partial(sparse_product, theta)
        else:
            multiply = partial(apply, vector=theta)
        return multiply(self.sources[0]) if self.is_stored else self.rowwise(lambda _, chunk: multiply(chunk))

    def cross(self, values: Tensor) -> Tensor:
        """Xᵀv, of shape (..., p)."""
        return self.total(lambda span, chunk: apply(chunk.mT, values[..., span]), copies=False)

    def columns(self, index: Tensor) -> "Rows":
        """The chosen columns of each problem, (..., n, k)."""
        return self.map(_columns, index.unsqueeze(-2))

    def rowwise(self, term: Callable[[slice, Tensor], Tensor], dim: int = -1) -> Tensor:
        """`term(span, chunk)` for each chunk, joined along `dim`."""
        chunks = self.chunks()
        first = term(*next(chunks))
        if first.shape[dim] == self.n_rows:
            return first
        # Filled as it goes: small results kept between large temporaries would fragment the heap.
        shape = list(first.shape)
        shape[dim] = self.n_rows
        joined = empty(shape, first)
        joined.narrow(dim, 0, first.shape[dim]).copy_(first)
        for span, chunk in chunks:
            joined.narrow(dim, span.start, chunk.shape[-2]).copy_(term(span, chunk))
        return joined

    def total(self, term: Callable[[slice, Tensor], Tensor], copies: bool = True) -> Tensor:
        """The sum of `term(span, chunk)`. A term that `copies` nothing takes a stored matrix in one chunk."""
        if self.is_stored and not copies:
            return term(slice(None), self.sources[0])
        terms = (term(span, chunk) for span, chunk in self.chunks())
        return sum(terms, next(terms))
