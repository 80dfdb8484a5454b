"""A term's neighbours: the columns that predict its own, and so could confound it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchsparse_ts.estimation.batches import room_on
from torchsparse_ts.estimation.designs import WORKING_COLUMNS
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.solvers.dantzig import solve

# A column that others predict almost exactly would drive λ to zero and bring in every column.
MIN_UNEXPLAINED = 1e-4


def neighbours(columns: Linearised, keep: Tensor, origin: Tensor, terms: Tensor, solver: str) -> Tensor:
    """For each of the p terms its neighbours, strongest first and then −1: (..., p, most).

    Only those of `terms` (m,) are looked for. The response of `columns` plays no part.
    """
    p = keep.shape[-1]
    problem = Standardised.of(columns, keep, len(terms))
    at_once = max(1, room_on(keep.device) // (problem.b.numel() * WORKING_COLUMNS))
    lists = []
    for part in terms.split(at_once):
        own = one_hot(part, p).bool().view(len(part), *[1] * (problem.b.ndim - 1), p)
        sizes = _predictors(problem, problem.correlations(part), own, solver)
        for position in (own & keep).flatten(1).any(1).nonzero().flatten().tolist():
            # A kept term was partialled out of the shared matrix, so it needs a matrix of its own.
            freed = own[position] & keep
            shift = (-origin * freed[..., -1:]).unsqueeze(-2)
            alone = Standardised.of(
                replace(columns, slopes=columns.slopes.map(_shifted, shift)), keep & ~freed
            )
            found = _predictors(alone, alone.correlations(part[position, None])[0], own[position], solver)
            sizes[position] = torch.where(freed.any(-1, keepdim=True), found, sizes[position])
        strongest = sizes.topk(max(1, int(sizes.count_nonzero(-1).max())))
        lists.append(strongest.indices.masked_fill(strongest.values == 0, -1))
    most = max(part.shape[-1] for part in lists)
    found = torch.cat([pad(part, (0, most - part.shape[-1]), value=-1) for part in lists]).movedim(0, -2)
    return found.new_full((*found.shape[:-2], p, most), -1).index_copy_(-2, terms, found)


def _predictors(problem: Standardised, column: Tensor, own: Tensor, solver: str) -> Tensor:
    """|γ| from the Dantzig selector of one column on the others, at λ = σ̂ √(log p / n).

    `column` holds its correlations with the others. σ̂ comes from a first solve with σ̂ = 1.
    """
    rate = (problem.n_candidates.clamp_min(2).log() / problem.kept.model.n).sqrt()
    first = solve(problem.matrix, column, torch.where(own, torch.inf, rate), solver, allowed=~own)
    fitted = problem.matrix.products(first.theta, first.theta)[0]
    unexplained = 1 - (first.theta * (2 * column - fitted)).sum(-1, keepdim=True)
    lam = torch.where(own, torch.inf, rate * unexplained.clamp_min(MIN_UNEXPLAINED).sqrt())
    return (
        solve(problem.matrix, column, lam, solver, allowed=~own, start=first.pair).theta.abs().nan_to_num(0.0)
    )


def _shifted(chunk: Tensor, origin: Tensor) -> Tensor:
    return chunk - chunk[..., -1:] * origin
