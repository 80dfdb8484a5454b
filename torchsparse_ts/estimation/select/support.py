"""The first step and its support, by the default rule or by the paper's λ and threshold."""

from dataclasses import replace

import torch
from scipy import special
from torch import Tensor

from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.refit import approached, refit
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.select.automatic import (
    FALSE_ALARM,
    Selection,
    select,
    strict_cutoff,
)
from torchsparse_ts.estimation.select.candidates import largest, room_beside
from torchsparse_ts.estimation.select.cross_validation import cross_validate
from torchsparse_ts.estimation.select.first_step import FirstStep, first_step
from torchsparse_ts.estimation.select.pruning import Rule, prune, ranked
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.estimation.terms import Terms

# Terms that the data cannot identify fit noise better than as many linear ones do.
OVERFIT = 2.0


def choose_support(
    score: WeightedScore, terms: Terms, options: Options, theta: Tensor, folds: Tensor
) -> tuple[FirstStep, Selection]:
    """Select from the start `theta`. `folds` labels the rows, for cross-validation."""
    theta = start = _start(score, terms.kept, theta)
    keep = terms.kept.expand_as(theta)
    if options.lam_rule == "auto":
        chosen = select(score, terms, options, theta)
        if options.is_automatic and score.drift.is_linear:
            problem = chosen.problem
            return FirstStep(
                problem.theta(chosen.solution), chosen.lam * problem.scale, chosen.converged
            ), chosen
        problem, lam, theta, converged = chosen.problem, chosen.lam, chosen.theta, chosen.converged
    else:
        problem, lam = Standardised.of(score.linearised(theta), terms.kept), theta.new_tensor(options.grid)
        converged = torch.ones_like(keep[..., :1])
        if options.lam_rule == "cv":
            lam = cross_validate(score, problem, terms.kept, options, theta, folds)
    first = first_step(score, problem, lam, terms.kept, theta, options.solver)
    if not options.is_automatic:
        support, theta = _thresholded(score, terms, options, problem, first.theta)
        return first, Selection(support, theta, problem, lam, first.theta * problem.scale, converged)
    blind = (problem.scale == 0) & ~problem.kept.support
    return replace(first, lost=_collapsed(score, start, theta, blind)), chosen


def _start(score: WeightedScore, keep: Tensor, theta: Tensor) -> Tensor:
    """θ with the kept terms fitted; from a start other than zero, as many more as the rows allow."""
    if score.drift.is_linear:
        return theta
    free, moved = keep.expand_as(theta), (theta != 0) & ~keep
    for wider in (keep | moved, keep | moved.any(-1, keepdim=True)):
        affordable = 2 * wider.sum(-1, keepdim=True) <= score.frequency.sum(-1, keepdim=True)
        free = torch.where(affordable, wider, free)
    return refit(score, free, approached(score, free, theta) if moved.any() else theta).theta


def _collapsed(score: WeightedScore, start: Tensor, end: Tensor, blind: Tensor) -> Tensor:
    """Whether θ ended where slopes vanish, as a product's do at zero, with a fit worse than chance explains.

    Such a point meets every constraint, and is no answer.
    """
    deviance = score.frequency.sum(-1, keepdim=True) * (score.loss(end) / score.loss(start)).log()
    return blind.any(-1, keepdim=True) & (deviance > OVERFIT * special.chdtri(end.shape[-1], FALSE_ALARM))


def _thresholded(
    score: WeightedScore, terms: Terms, options: Options, problem: Standardised, theta: Tensor
) -> tuple[Tensor, Tensor]:
    """The support of the first step's `theta`, cut by the threshold or by t-statistics, and a pilot θ."""
    keep, sizes = terms.kept.expand_as(theta), torch.where(terms.positive, theta, theta.abs())
    sizes = (sizes * problem.scale).masked_fill(
        sizes <= (0 if options.threshold == "auto" else options.threshold), 0
    )
    support = largest(sizes, room_beside(problem)) | keep
    if options.threshold != "auto":
        return support, theta
    model = refit(score, ranked(support, keep), theta * support)
    rule = Rule(keep, terms.positive, terms.preferred, strict_cutoff(problem).expand_as(theta))
    support = prune(model.regression, rule, options.cov_type).support | keep
    return support, refit(score, support, model.theta * support).theta
