"""The default choice of λ and of the support, which depends on no units and needs no folds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchsparse_ts.estimation.linearised import DEPENDENT, Regression
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.select.pruning import prune, ranked
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.linalg.matrix import padded
from torchsparse_ts.linalg.rows import apply, take
from torchsparse_ts.solvers.dantzig import solve

# The chance that any term without an effect has a score beyond the full λ.
FALSE_ALARM = 0.005
# The t that a term needs if the full λ found it. One that needed a smaller λ must pass the stricter z.
CONFIRMED = 2.8
# With many candidates that t is raised for the others, until about this many pass it by chance. More
# would keep the support from settling.
CHANCE_TERMS = 2.5
# Shrinkage at the full λ hides terms, so candidates come from this share of it too. A term's score shrinks
# with the length of column that the support leaves it, and so does its share.
DEEP = 0.5
MAX_PASSES = 12
# A refit holds at most this share of n terms, so that residuals are left to judge it by.
MAX_SHARE_OF_ROWS = 0.5


@dataclass(frozen=True, eq=False)
class Selection:
    """The support (kept terms too), θ refitted on it, and the last Dantzig problem with its λ."""

    support: Tensor
    theta: Tensor
    problem: Standardised
    lam: Tensor
    converged: Tensor


def strict_cutoff(problem: Standardised) -> Tensor:
    return -torch.special.ndtri(FALSE_ALARM / (2 * problem.n_candidates))


def _for_small_samples(z: Tensor, freedom: Tensor) -> Tensor:
    """The t whose likelihood ratio is that of `z`, which is close to Student's quantile."""
    return (freedom * (z.square() / freedom).expm1()).sqrt()


def largest(sizes: Tensor, room: Tensor) -> Tensor:
    """A mask of the non-zero `sizes` (..., p), cut to the `room` (..., 1) largest."""
    present = sizes > 0
    if (present.sum(-1, keepdim=True) <= room).all():
        return present
    return present & (sizes.argsort(dim=-1, descending=True, stable=True).argsort(-1) < room)


def room_beside(problem: Standardised) -> Tensor:
    """How many terms a refit may hold beside the kept ones."""
    return (MAX_SHARE_OF_ROWS * problem.kept.degrees_of_freedom).floor()


def select(score: WeightedScore, terms: Terms, options: Options, theta: Tensor, support: Tensor) -> Selection:
    """Alternate between λ, set from the residuals on `support`, and the support that this λ gives.

    A nonlinear drift is linearised at `theta`, and then at each refit.
    """
    keep, seen = terms.kept, [support]

    def pruned(fit: Regression, cutoff: Tensor) -> Regression:
        return prune(fit, keep, terms.positive, cutoff.expand_as(support), options.cov_type)

    model = score.linearised(theta)
    problem, fit = Standardised.of(model, keep), model.regress(support)
    done = torch.zeros_like(theta[..., :1], dtype=torch.bool)
    lam, converged = torch.zeros_like(theta), ~done
    lenient_cutoff = -torch.special.ndtri((CHANCE_TERMS / 2 / problem.n_candidates).clamp_max(0.5))
    lenient_cutoff = lenient_cutoff.clamp_min(CONFIRMED)
    for _ in range(MAX_PASSES):
        lam = torch.where(done, lam, strict_cutoff(problem) * problem.score_spread(fit))
        left, rival = _beside(problem, support, terms.positive)
        pending = lam.masked_fill(done, torch.inf)
        first = solve(problem.matrix, problem.b, pending, options.solver)
        second = solve(
            problem.matrix,
            problem.b,
            DEEP * left.sqrt().clamp_min(DEEP**2) * pending,
            options.solver,
            start=first,
        )
        full, deep = (found.theta.abs().nan_to_num(0.0) for found in (first, second))
        converged = converged & (first.converged & second.converged).unsqueeze(-1)
        sizes = (full + deep).masked_fill((support | rival) & ~keep, torch.inf)
        candidates = torch.where(done, support, largest(sizes, room_beside(problem)))
        cutoff = torch.where(done | (full > 0), CONFIRMED, lenient_cutoff)
        fit = pruned(model.regress(ranked(candidates | keep, keep)), cutoff)
        support = torch.where(done, support, fit.support | keep)
        done = done | torch.stack([(support == earlier).all(-1, keepdim=True) for earlier in seen]).any(0)
        seen.append(support)
        if not score.drift.is_linear:
            refitted = refit(score, ranked(support, keep), theta * support)
            theta, fit, model = refitted.theta, refitted.regression, refitted.regression.model
            problem = Standardised.of(model, keep)
        if done.all():
            break
    # Chance terms shrink the residuals, and so λ, until it finds them. So a term that falls short of the
    # strict cutoff must be found by the λ of a fit without any such term.
    strict = _for_small_samples(strict_cutoff(problem), fit.degrees_of_freedom).clamp_min(CONFIRMED)
    lenient, fit = fit, pruned(fit, strict)
    doubtful = support & ~keep & ~fit.support
    # λ takes no account of serial dependence, so with it the full λ confirms nothing.
    if doubtful.any() and options.cov_type != "hac":
        lam = torch.where(
            doubtful.any(-1, keepdim=True), strict_cutoff(problem) * problem.score_spread(fit), lam
        )
        firm = solve(problem.matrix, problem.b, lam, options.solver).theta.abs() > 0
        if (doubtful & firm).any():
            fit = model.regress(ranked(fit.support | doubtful & firm, keep), within=lenient)
            fit = pruned(fit, torch.where(firm, CONFIRMED, strict))
    support = fit.support | keep
    theta = fit.theta if score.drift.is_linear else refit(score, support, theta * support).theta
    return Selection(support, theta, problem, lam, converged)


def _beside(problem: Standardised, support: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each column that `support` leaves unexplained, and a mask of the best addition.

    The ℓ1 norm may prefer a stand-in to a true term at every λ, as x⁵ to x³, so that is a candidate too.
    """
    selected = support & (problem.scale > 0)
    if not selected.any():
        return torch.ones_like(problem.b), selected
    filled, index = selected.to(torch.int8).topk(int(selected.count_nonzero(-1).max()))
    columns, used = problem.correlations(index).movedim(0, -2) * filled.unsqueeze(-1), filled.bool()
    inverse = torch.linalg.inv_ex(padded(take(columns, index.unsqueeze(-2)), used)).inverse
    projection = inverse @ columns
    score = problem.b - apply(projection.mT, take(problem.b, index))
    left = 1 - torch.linalg.vecdot(projection, columns, dim=-2)
    spanned = selected | ~(left > DEPENDENT**0.5)
    t = torch.where(positive, score, score.abs()) / left.sqrt()
    largest_t, best = t.nan_to_num(0.0).masked_fill(spanned, 0.0).max(-1, keepdim=True)
    rival = torch.zeros_like(selected).scatter_(-1, best, (largest_t > 0) & selected.any(-1, keepdim=True))
    return left.masked_fill(spanned, 0.0), rival
