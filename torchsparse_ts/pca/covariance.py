"""The matrix Σ̂ of the risk, either given or implied by data."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import nonzero_columns
from torchsparse_ts.linalg.rows import apply


class Covariance(NamedTuple):
    """XᵀX/n for data X (..., n, p), or a matrix (..., p, p) that stands for itself."""

    matrix: Tensor
    is_data: bool = True

    def times(self, vectors: Tensor) -> Tensor:
        """Σ̂v for vectors (..., p)."""
        used = nonzero_columns(vectors)
        image = apply(self.matrix[..., used], vectors[..., used])
        return apply(self.matrix.mT, image) / self.matrix.shape[-2] if self.is_data else image

    def leading(self) -> Tensor:
        """PCA's β (..., p): the leading eigenvector, with the root of its eigenvalue as its length."""
        n, p = self.matrix.shape[-2:]
        if not self.is_data:
            return _scaled_eigenvector(self.matrix)
        if p <= n:
            return _scaled_eigenvector(product(self.matrix.mT, self.matrix) / n)
        _, scores = _top_eigenpair(product(self.matrix, self.matrix.mT))
        return apply(self.matrix.mT, scores) / n**0.5


def leading_sign(vectors: Tensor) -> Tensor:
    """The factor ±1, (..., 1), that makes the largest loading of each vector (..., p) positive."""
    # In single precision, loadings that tie but for rounding tie exactly, and the first one decides.
    sizes = vectors.abs()
    largest = (sizes / sizes.amax(-1, keepdim=True)).float().argmax(-1, keepdim=True)
    return 1 - 2 * (vectors.gather(-1, largest) < 0)


def _scaled_eigenvector(matrix: Tensor) -> Tensor:
    value, vector = _top_eigenpair(matrix)
    return value.clamp(min=0).sqrt() * vector


def _top_eigenpair(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # eigh fails for the whole batch on one matrix that is not finite.
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0))
    return values[..., -1:], vectors[..., -1]
