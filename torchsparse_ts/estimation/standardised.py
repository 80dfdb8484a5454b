"""The Dantzig problem of a linearised score: kept terms partialled out, the others at unit variance."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.linearised import DEPENDENT, Linearised, Regression
from torchsparse_ts.estimation.sandwich import cluster_sums
from torchsparse_ts.linalg.kernels import product
from torchsparse_ts.linalg.matrix import Dense, Symmetric, crossed, gram, reduced, weighted_gram
from torchsparse_ts.linalg.nested import Matrices
from torchsparse_ts.linalg.rows import (
    STORED_ELEMENTS,
    Rows,
    apply,
    working_numbers,
)
from torchsparse_ts.linalg.small import whitening


@dataclass(frozen=True, eq=False)
class SharedSquares:
    """The `squares` (p, n) of what the kept terms leave of each column, and each problem's weighted `totals`.

    They serve problems that share their columns, and their kept terms but for a background. They only say
    which rows matter to a column, so one projection will do: on all those terms, with the mean weights.
    """

    squares: Matrices
    totals: Tensor

    @classmethod
    def of(cls, kept: Regression, is_background: Tensor) -> "SharedSquares | None":
        """The squares beside the `kept` fit, or None if the problems do not share their columns."""
        model = kept.model
        slopes = model.slopes
        if slopes.batch or not slopes.is_stored or slopes.read().numel() > STORED_ELEMENTS:
            return None
        columns = slopes.read().T
        support = kept.support.reshape(-1, len(columns))
        if not ((support == support[0]) | is_background).all():
            return None
        is_kept = support.any(0)
        common = columns[is_kept]
        if model.moments:
            overlap = model.moments.gram.reshape(-1, len(columns), len(columns))[:, is_kept].mean(0)
        else:
            overlap = product(common * model.weight.reshape(-1, slopes.n_rows).mean(0), columns.T)
        gram = overlap[:, is_kept]
        change, _ = whitening(gram, gram.diagonal(), DEPENDENT)
        squares = product((change.T @ change @ overlap).T, common).sub_(columns).square_()
        return cls(squares, apply(squares, model.weight))


@dataclass(frozen=True, eq=False)
class Standardised:
    """A and b of the programme, and the way back to θ.

    `kept` is the fit on the kept terms alone, and `projection` (..., k, p) regresses each column on
    them. `scale` (..., p) is what is left of a column, and 0 if it is kept or nothing is left.
    """

    matrix: Symmetric
    b: Tensor
    scale: Tensor
    kept: Regression
    projection: Matrices
    shared_squares: SharedSquares | None = None

    @classmethod
    def of(
        cls, model: Linearised, keep: Tensor, uses: int = 1, barred: Tensor | None = None
    ) -> "Standardised":
        """The problem in the terms that are not kept or `barred`. Each matrix will be solved for `uses` b."""
        kept = model.regress(keep)
        if kept.mean_square_from_moments is not None and model.moments:
            squares = model.moments.gram.diagonal(dim1=-2, dim2=-1)
            overlap = Dense(model.moments.gram).whole_rows(kept.index).mT
            score = (model.moments.cross - apply(overlap, kept.coef)).unsqueeze(-1)
        else:
            squares, overlap, score = _sums(
                model.slopes, model.weight, kept.slopes, Rows((kept.residual.unsqueeze(-1),))
            )
        projection = kept.inverse @ overlap.mT
        left = squares - torch.linalg.vecdot(overlap.mT, projection, dim=-2)
        is_candidate = ~keep if barred is None else ~keep & ~barred
        scale = torch.where(is_candidate & (left > DEPENDENT * squares), left, 0.0).sqrt()
        b = score.squeeze(-1) * reciprocal(scale)
        n_problems = uses * math.prod(b.shape[:-1])
        whole = Dense(model.moments.gram) if model.moments else gram(model.slopes, model.weight, n_problems)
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
        model = self.kept.model
        weight = model.weight * model.precision * fit.residual.square()
        if model.outputs > 1 or model.clusters is not None:
            robust = self._clustered_squares(fit) * reciprocal(self.scale).square()
        elif shared := self.shared_squares:
            robust = apply(shared.squares, weight) * reciprocal(shared.totals)
        else:
            kept = self.kept.slopes
            squares, mixed = _sums(model.slopes, weight, kept)
            correction = weighted_gram(kept, weight) @ self.projection - 2 * mixed.mT
            robust = squares + torch.linalg.vecdot(self.projection, correction, dim=-2)
            robust = robust * reciprocal(self.scale).square()
        variance = torch.maximum(robust * (self.scale > 0), fit.mean_square)
        return (variance / fit.degrees_of_freedom).sqrt()

    def _clustered_squares(self, fit: Regression) -> Tensor:
        """n times the sum of each column's squared scores, each summed first over a time or a cluster."""
        model = self.kept.model
        residual = (model.weight * fit.residual).unsqueeze(-1)

        def summed(columns: Rows) -> Tensor:
            return cluster_sums((columns.read() * residual).unflatten(-2, (model.outputs, -1)).sum(-3), model)

        scores = summed(model.slopes) - summed(self.kept.slopes) @ self.projection
        return model.n * scores.square().sum(-2)

    def for_many_rounds(self, terms: Terms) -> "Standardised":
        """With `shared_squares`, which make each `score_spread` one product."""
        is_background = torch.as_tensor(terms.group == Group.BACKGROUND, device=self.b.device)
        return replace(self, shared_squares=SharedSquares.of(self.kept, is_background))

    def correlations(self, index: Tensor) -> Tensor:
        """Columns `index` (..., m) of the matrix, as (m, ..., p)."""
        return self.matrix.whole_rows(index.expand(*self.b.shape[:-1], -1)).movedim(-2, 0)


def reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, 1 / scale, 0.0)


def _sums(slopes: Rows, weight: Tensor, *others: Rows) -> list[Tensor]:
    """The diagonal of XᵀWX, then XᵀW times each of the `others`, (..., p, k).

    They share one pass, since building a chunk of a long lag matrix costs more than any of them.
    """
    sums: list[Tensor] = []
    for span, chunk in [(slice(None), slopes.read())] if slopes.is_stored else slopes.chunks():
        weights = weight[..., span]
        # A few columns at a time, so that their squares stay in cache.
        width = max(1, working_numbers(chunk.device) // chunk[..., 0].numel())
        terms = [torch.cat([apply(part.square().mT, weights) for part in chunk.split(width, -1)], -1)]
        terms += [crossed(chunk, other.read(span) * weights.unsqueeze(-1)) for other in others]
        sums = [total + term for total, term in zip(sums, terms, strict=True)] if sums else terms
    return sums
