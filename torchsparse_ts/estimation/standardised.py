"""The Dantzig problem of a linearised score: kept terms partialled out, the others at unit variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import DEPENDENT, Linearised, Regression
from torchsparse_ts.linalg.matrix import Matrix, gram, reduced, weighted_product
from torchsparse_ts.linalg.rows import CACHED_ELEMENTS, GPU_FACTOR, apply


@dataclass(frozen=True, eq=False)
class Standardised:
    """A and b of the programme, and the way back to θ.

    `kept` is the fit on the kept terms alone, and `projection` (..., k, p) regresses each column on
    them. `scale` (..., p) is what is left of a column, and 0 if it is kept or nothing is left.
    """

    matrix: Matrix
    b: Tensor
    scale: Tensor
    kept: Regression
    projection: Tensor

    @classmethod
    def of(cls, model: Linearised, keep: Tensor) -> "Standardised":
        kept = model.regress(keep)
        overlap = weighted_product(model.slopes, model.weight, kept.slopes)
        projection = kept.inverse @ overlap.mT
        squares = _weighted_squares(model, model.weight)
        left = squares - torch.linalg.vecdot(overlap.mT, projection, dim=-2)
        scale = torch.where(~keep & (left > DEPENDENT * squares), left, 0.0).sqrt()
        b = model.slopes.cross(model.weight * kept.residual) * reciprocal(scale)
        whole = gram(model.slopes, model.weight, math.prod(b.shape[:-1]))
        return cls(reduced(whole, overlap, projection, reciprocal(scale)), b, scale, kept, projection)

    @property
    def n_candidates(self) -> Tensor:
        return self.scale.count_nonzero(-1).clamp_min(1).unsqueeze(-1).to(self.scale.dtype)

    def theta(self, standardised: Tensor) -> Tensor:
        """θ from the programme's solution, with the kept terms at their best given the others."""
        penalised = standardised * reciprocal(self.scale)
        return penalised + self.kept.spread(self.kept.coef - apply(self.projection, penalised))

    def score_spread(self, fit: Regression) -> Tensor:
        """The standard deviation of each standardised score, (..., p), judged from the residuals of `fit`.

        It is the larger of a robust and a classical estimate: alone, the robust one collapses on
        rare counts.
        """
        model, kept = self.kept.model, self.kept.slopes
        weight = model.weight * model.precision * fit.residual.square()
        mixed = weighted_product(model.slopes, weight, kept).mT
        correction = weighted_product(kept, weight) @ self.projection - 2 * mixed
        robust = _weighted_squares(model, weight) + torch.linalg.vecdot(self.projection, correction, dim=-2)
        variance = torch.maximum(robust * reciprocal(self.scale).square(), fit.mean_square)
        return (variance / fit.degrees_of_freedom).sqrt()

    def correlations(self, index: Tensor) -> Tensor:
        """Columns `index` (..., m) of the matrix, as (m, ..., p)."""
        every_row = torch.arange(self.b.shape[-1], device=index.device)
        return self.matrix.block(every_row, index.expand(*self.b.shape[:-1], -1)).movedim(-1, 0)


def reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, 1 / scale, 0.0)


def _weighted_squares(model: Linearised, weight: Tensor) -> Tensor:
    def term(span: slice, chunk: Tensor) -> Tensor:
        # A few columns at a time, so that their squares stay in cache.
        width = max(1, CACHED_ELEMENTS // chunk[..., 0].numel()) * (1 if chunk.is_cpu else GPU_FACTOR**2)
        return torch.cat([apply(part.square().mT, weight[..., span]) for part in chunk.split(width, -1)], -1)

    return model.slopes.total(term, copies=False)
