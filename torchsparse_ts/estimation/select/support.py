"""The first step and its support, by the default rule or by the paper's λ and threshold."""

import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.newton import ROUGH
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.refit import refit
from torchsparse_ts.estimation.select.automatic import Selection, select, strict_cutoff
from torchsparse_ts.estimation.select.candidates import largest, room_beside
from torchsparse_ts.estimation.select.checked import checked_selection
from torchsparse_ts.estimation.select.cross_validation import cross_validate
from torchsparse_ts.estimation.select.first_step import (
    FirstStep,
    first_step,
    first_step_near,
    has_exact_first_step,
)
from torchsparse_ts.estimation.select.pruning import Rule, prune, ranked
from torchsparse_ts.estimation.select.starts import affords_every_term, best_start, challenged
from torchsparse_ts.estimation.select.sweeps import swept
from torchsparse_ts.estimation.standardised import Standardised


def choose_support(
    score: WeightedScore, terms: Terms, options: Options, theta: Tensor, folds: Tensor
) -> tuple[FirstStep, Selection]:
    """Select from the start `theta`. `folds` labels the rows, for cross-validation."""
    theta = _start(score, terms, theta)
    if options.is_automatic:
        support = ~terms.barred.expand_as(theta) if options.starts_full else None
        chosen = selected(score, terms, options, theta, support)
        return first_step_of(chosen, score, terms, options), chosen
    if options.lam_rule == "auto":
        chosen = selected(score, terms, options, theta)
        problem = chosen.problem
        lam = chosen.lam
        theta = chosen.theta
        converged = chosen.converged
    else:
        if not has_exact_first_step(score):
            # The programme is that of the loss's quadratic approximation, which must be taken near the truth.
            theta = selected(score, terms, options, theta).theta
        problem = Standardised.of(score.linearised(theta), terms.kept, barred=terms.barred)
        lam = theta.new_tensor(options.grid)
        converged = torch.ones_like(theta[..., :1], dtype=torch.bool)
        if options.lam_rule == "cv":
            lam = cross_validate(score, problem, terms.kept, options, theta, folds)
    first = first_step(score, problem, lam, terms.kept, theta, options.solver)
    support, theta = _thresholded(score, terms, options, problem, first.theta)
    return first, Selection(support, theta, problem, lam, first.theta * problem.scale, converged)


def selected(
    score: WeightedScore, terms: Terms, options: Options, theta: Tensor, support: Tensor | None = None
) -> Selection:
    """The default selection, from `theta` and any earlier `support`."""
    if not score.drift.is_curved:
        return select(score, terms, options, theta, support)
    return checked_selection(score.calibrated(theta), terms, options, theta, support)


def _start(score: WeightedScore, terms: Terms, theta: Tensor) -> Tensor:
    """Where selection starts: the best of many starts for a curved drift, else the fit of the kept terms."""
    if score.drift.is_linear:
        return theta
    if not score.drift.is_curved:
        return refit(score, terms.kept.expand_as(theta), theta).theta
    start = theta
    if not has_exact_first_step(score):
        theta = refit(score, terms.kept | (theta != 0), theta, ROUGH).theta
        score = score.calibrated(theta)
    if isinstance(score.drift, Recursion):
        theta = challenged(score, terms, theta, start)
    # Zero may be a point that a drift cannot leave, so terms that start away from it are always fitted.
    elif affords_every_term(score, theta) or (theta * ~terms.kept).any():
        theta = best_start(score, terms, theta)
    else:
        theta = refit(score, terms.kept.expand_as(theta), theta).theta
    return theta if terms.selects_inputs else swept(score, terms, theta, start)


def first_step_of(chosen: Selection, score: WeightedScore, terms: Terms, options: Options) -> FirstStep:
    """The Dantzig estimate at the λ that was chosen. It is for the record: the support is settled."""
    problem = chosen.problem
    bound = chosen.lam * problem.scale
    if score.drift.is_linear_in_theta or not has_exact_first_step(score):
        return FirstStep(problem.theta(chosen.solution), bound, chosen.converged)
    met = FirstStep(chosen.theta, bound.maximum(score(chosen.theta).abs()), chosen.converged)
    if terms.selects_inputs or score.bounds is not None:
        return met
    solved = first_step_near if score.drift.is_curved else first_step
    least = solved(score, problem, chosen.lam, terms.kept, chosen.theta, options.solver)
    # Where no point of smaller norm is found, the selected fit serves, with the bound that it meets.
    theta = least.theta.where(least.converged, met.theta)
    return FirstStep(theta, least.bound.where(least.converged, met.bound), met.converged)


def _thresholded(
    score: WeightedScore, terms: Terms, options: Options, problem: Standardised, theta: Tensor
) -> tuple[Tensor, Tensor]:
    """The support of the first step's `theta`, cut by the threshold or by t-statistics, and a pilot θ."""
    keep = terms.kept.expand_as(theta)
    sizes = torch.where(terms.positive, theta, theta.abs())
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
