"""The terms that the Dantzig selector offers to a refit."""

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.linalg.lu import inverse_of
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.nested import Remainder, changed
from torchsparse_ts.linalg.rows import apply, place, take
from torchsparse_ts.solvers.dantzig import solve
from torchsparse_ts.solvers.problems import Pair

# Shrinkage at the full λ hides terms, so candidates come from this share of it too. A term's score shrinks
# with the length of column that the terms found so far leave it, and so does its share.
DEEP = 0.5
# A refit holds at most this share of n terms, so that residuals are left to judge it by.
MAX_SHARE_OF_ROWS = 0.5
FEW_TERMS = 6
Starts = tuple[Pair, Pair]  # the solutions at the full λ and at the lower one


def candidates(
    problem: Standardised,
    lam: Tensor,
    support: Tensor,
    positive: Tensor,
    preferred: Tensor,
    solver: str,
    starts: Starts | None,
) -> tuple[Tensor, Starts, Tensor]:
    """A mask of the candidates, the solutions, and whether they converged. Earlier ones are the `starts`."""
    if starts:  # Zero solves a problem whose λ is infinite.
        starts = changed(starts, lambda part, _: part * lam.isfinite())
    selected = support & (problem.scale > 0)
    first = solve(problem.matrix, problem.b, lam, solver, start=starts and starts[0])
    full = first.theta.abs().nan_to_num_(0.0)
    left, rival = _beside(problem, selected | (full > 0), positive, preferred)
    depth = left.clamp_min_(DEEP**4).sqrt_().mul_(DEEP)
    second = solve(problem.matrix, problem.b, depth * lam, solver, start=starts[1] if starts else first.pair)
    deep = second.theta.abs().nan_to_num_(0.0)
    offered = largest((full + deep).masked_fill_(selected | rival, torch.inf), room_beside(problem))
    return offered, (first.pair, second.pair), (first.converged & second.converged).unsqueeze(-1)


def largest(sizes: Tensor, room: Tensor) -> Tensor:
    """A mask of the non-zero `sizes` (..., p), cut to the `room` (..., 1) largest."""
    present = sizes > 0
    if sizes.is_cpu and (present.sum(-1, keepdim=True) <= room).all():
        return present
    return present & (sizes.argsort(dim=-1, descending=True, stable=True).argsort(-1) < room)


def room_beside(problem: Standardised) -> Tensor:
    """How many terms a refit may hold beside the kept ones."""
    return (MAX_SHARE_OF_ROWS * problem.kept.degrees_of_freedom).floor()


def _beside(
    problem: Standardised, selected: Tensor, positive: Tensor, preferred: Tensor
) -> tuple[Tensor, Tensor]:
    """The share of each column that `selected` terms leave unexplained, and a mask of their rivals.

    The ℓ1 norm may prefer a stand-in to a true term at every λ, as x⁵ to x³. So the rivals are the best
    addition, and the `preferred` term for which the selected ones stand in best.
    """
    counts = selected.sum(-1, keepdim=True)
    if not (width := int(counts.max())):
        return torch.ones_like(problem.b), selected
    # Every problem pays for the widest, so a few wide ones go apart.
    wide = 2 * counts > width
    if width > FEW_TERMS and (rest := Remainder.of(wide)):
        left, rival = _beside(problem, selected & ~wide, positive, preferred)
        own_left, own_rival = _beside(*rest.take((problem, selected, positive, preferred)))
        return rest.put(left, own_left), rest.put(rival, own_rival)
    filled, index = selected.to(torch.int8).topk(width)
    columns = problem.correlations(index).movedim(0, -2) * filled.unsqueeze(-1)
    used = filled.bool()
    inverse = inverse_of(padded(take(columns, index.unsqueeze(-2)), used))
    projection = inverse @ columns
    score = problem.b - apply(projection.mT, take(problem.b, index))
    left = 1 - torch.linalg.vecdot(projection, columns, dim=-2)
    spanned = selected | ~(left > DEPENDENT**0.5)
    t = torch.where(positive, score, score.abs()) / left.sqrt()
    merits = torch.stack([t, (1 - left) * preferred]).nan_to_num_(0.0)
    merit, best = merits.masked_fill_(spanned | ~selected.any(-1, keepdim=True), 0.0).max(-1, keepdim=True)
    rival = place(merit > 0, best, t.shape[-1]).any(0)
    return left.masked_fill(spanned, 0.0), rival
