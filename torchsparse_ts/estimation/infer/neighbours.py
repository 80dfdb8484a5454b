"""A term's neighbours: the columns that predict its own, and so could confound it."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchsparse_ts.estimation.batches import room_on
from torchsparse_ts.estimation.designs import WORKING_COLUMNS
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.sandwich import autocorrelation
from torchsparse_ts.estimation.standardised import Standardised, reciprocal
from torchsparse_ts.linalg.rows import apply
from torchsparse_ts.solvers.dantzig import solve

# A column that others predict almost exactly would drive λ to zero and bring in every column.
MIN_UNEXPLAINED = 1e-4
# The first search must find a column's close relatives, however persistent they all are.
CLOSE = 0.5  # a correlation


@dataclass(frozen=True, eq=False)
class NeighbourSearch:
    """Dantzig selectors of single `columns` on the others, beside the terms in `keep`.

    A term that is `held` is no neighbour. The columns are measured from `origin`.
    See `Design` for `has_feedback`.
    """

    columns: Linearised
    keep: Tensor
    held: Tensor
    origin: Tensor
    solver: str
    has_feedback: bool

    def of_terms(self, terms: Tensor) -> Tensor:
        """(..., p, most): the neighbours of each of the `terms` (m,), strongest first and then −1."""
        keep = self.keep
        p = keep.shape[-1]
        problem = Standardised.of(self.columns, keep, len(terms))
        size = problem.b[..., 0].numel() * (p * WORKING_COLUMNS + self.columns.slopes.n_rows)
        lists = []
        for part in terms.split(max(1, room_on(keep.device) // size)):
            own = one_hot(part, p).bool().view(len(part), *[1] * (problem.b.ndim - 1), p)
            sizes = self._predictors(problem, problem.correlations(part), own)
            for position in (own & keep).flatten(1).any(1).nonzero().flatten().tolist():
                # A kept term was partialled out of the shared matrix, so it needs a matrix of its own.
                freed = own[position] & keep
                shift = (-self.origin * freed[..., -1:]).unsqueeze(-2)
                slopes = self.columns.slopes.map(_shifted, shift)
                alone = Standardised.of(replace(self.columns, slopes=slopes), keep & ~freed)
                found = self._predictors(alone, alone.correlations(part[position, None])[0], own[position])
                sizes[position] = torch.where(freed.any(-1, keepdim=True), found, sizes[position])
            strongest = sizes.topk(max(1, int(sizes.count_nonzero(-1).max())))
            lists.append(strongest.indices.masked_fill(strongest.values == 0, -1))
        most = max(part.shape[-1] for part in lists)
        found = torch.cat([pad(part, (0, most - part.shape[-1]), value=-1) for part in lists]).movedim(0, -2)
        return found.new_full((*found.shape[:-2], p, most), -1).index_copy_(-2, terms, found)

    def _predictors(self, problem: Standardised, column: Tensor, own: Tensor) -> Tensor:
        """|γ| from the Dantzig selector of the `own` column on the others, at λ = σ̂ √(log p / n).

        `column` holds its correlations with the others. σ̂ comes from a first solve with σ̂ = 1.
        """
        allowed = ~(own | self.held)
        rate = (problem.n_candidates.clamp_min(2).log() / problem.kept.model.n).sqrt()
        rate = rate.where(allowed, torch.inf)
        lam = (rate * self._inflation(problem, own.double())).clamp_max(CLOSE).maximum(rate)
        first = solve(problem.matrix, column, lam, self.solver, allowed=allowed)
        fitted = problem.matrix.products(first.theta, first.theta)[0]
        unexplained = 1 - (first.theta * (2 * column - fitted)).sum(-1, keepdim=True)
        lam = rate * unexplained.clamp_min(MIN_UNEXPLAINED).sqrt()
        lam = lam * self._inflation(problem, own.double() - first.theta)
        second = solve(problem.matrix, column, lam, self.solver, allowed=allowed, start=first.pair)
        return second.theta.abs().nan_to_num(0.0)

    def _inflation(self, problem: Standardised, standardised: Tensor) -> Tensor | float:
        """The factor (..., p) on λ for a residual that is the combination `standardised` of the columns.

        Persistent series correlate by chance. If r is the product of their autocorrelations, that adds
        2r / (1 − r) to the variance of a correlation (Bartlett). Each such neighbour would add feedback bias,
        so this part is doubled, as in the threshold √(2 log p) that chance does not pass.
        """
        if not self.has_feedback:
            return 1.0
        coef = standardised * reciprocal(problem.scale)
        coef = coef - problem.kept.spread(apply(problem.projection, coef))
        residual = problem.kept.model.slopes.times(coef)
        r = (autocorrelation(residual.unsqueeze(-1)) * self._persistence).clamp_min(0)
        return (1 + 2 * (2 * r / (1 - r))).sqrt()

    @cached_property
    def _persistence(self) -> Tensor:
        """Each column's autocorrelation at lag 1."""
        slopes = self.columns.slopes
        return slopes.total(lambda _, chunk: autocorrelation(chunk) * (chunk.shape[-2] / slopes.n_rows))


def _shifted(chunk: Tensor, origin: Tensor) -> Tensor:
    return chunk - chunk[..., -1:] * origin
