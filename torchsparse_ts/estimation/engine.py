"""The two-step estimator: select with ψₙ, fit the variance, and solve Ψₙ on the support."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.estimation.design import Problem, shift_intercept
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.double_selection import contrast_covariance
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.refit import Refit, refit, refit_non_negative
from torchsparse_ts.estimation.sandwich import COV_TYPES
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.select.automatic import Terms, largest, room_beside, select, strict_cutoff
from torchsparse_ts.estimation.select.cross_validation import cross_validate, fold_labels
from torchsparse_ts.estimation.select.first_step import FirstStep, first_step
from torchsparse_ts.estimation.select.pruning import prune, ranked
from torchsparse_ts.estimation.standardised import Standardised
from torchsparse_ts.estimation.variances.models import (
    Parametric,
    Pilot,
    VarianceModel,
    as_variance_model,
    is_non_negative,
)
from torchsparse_ts.solvers.dantzig import METHODS

COLLAPSE = 3  # times its degrees of freedom, a χ² is beyond chance
STAGES = 3  # selection, the variance, the refit


@dataclass(frozen=True)
class Options:
    """How to fit. `ts.two_step` describes each field but the last.

    `revise` gives the final support, from the weighted regression on the selected and kept terms.
    """

    lam: Any = "auto"
    threshold: Any = "auto"
    variance: Any = "auto"
    h_init: Any = None
    solver: str = "auto"
    cov_type: str = "hc3"
    folds: int = 5
    generator: torch.Generator | None = None
    revise: Callable[[Regression], Tensor] | None = None

    def __post_init__(self) -> None:
        if not (self.lam in ("auto", "cv") if isinstance(self.lam, str) else _non_negative(self.lam)):
            raise ValueError(f"lam must be 'auto', 'cv', a number ≥ 0 or a list of them; got {self.lam!r}.")
        if not (
            self.threshold == "auto" or (isinstance(self.threshold, Real) and _non_negative(self.threshold))
        ):
            raise ValueError(f"threshold must be 'auto' or a number ≥ 0; got {self.threshold!r}.")
        for name, choices in {"solver": METHODS, "cov_type": COV_TYPES}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}; got {getattr(self, name)!r}.")
        if not isinstance(self.folds, Integral) or self.folds < 2:
            raise ValueError(f"folds must be an integer ≥ 2; got {self.folds!r}.")

    @property
    def lam_rule(self) -> str:
        return self.lam if isinstance(self.lam, str) else "given" if len(self.grid) == 1 else "cv"

    @property
    def is_automatic(self) -> bool:
        return self.lam_rule == self.threshold == "auto"

    @property
    def grid(self) -> list[float]:
        return [] if isinstance(self.lam, str) else sorted(_numbers(self.lam), reverse=True)


def fit_problem(
    problem: Problem, options: Options, progress: Callable[[float], object] = lambda _: None
) -> Fit:
    """Fit every problem of the batch, telling `progress` the share of the work that each stage did."""
    variance_model = as_variance_model(options.variance, options.h_init, problem)
    labels = problem.frequency
    if options.lam_rule == "cv":
        labels = fold_labels(problem.frequency, options.folds, options.generator)

    def work(part: Problem, labels: Tensor) -> dict[str, Tensor]:
        share = part.batch.numel() / problem.batch.numel() / STAGES
        # Where autograd has nothing to do, inference mode makes each small operation cheaper.
        with torch.inference_mode(part.drift.is_linear and not isinstance(variance_model, Parametric)):
            results = _fit_part(part, labels, options, variance_model, partial(progress, share))
        return {name: value.clone() for name, value in results.items()}

    results = problem.in_parts(work, labels, copies=options.folds if options.lam_rule == "cv" else 1)
    return Fit(problem, options.solver, options.cov_type, variance_model, **results, dtype=torch.float64)


def _fit_part(
    problem: Problem,
    labels: Tensor,
    options: Options,
    variance_model: VarianceModel,
    stage_done: Callable[[], object],
) -> dict[str, Tensor]:
    score, second_score, origin = problem.scores()
    terms = Terms(problem.keep, problem.positive, options.solver, options.cov_type)
    start = _start(problem, score, origin)
    first, support, pilot, converged, unweighted = _select(score, terms, start, labels, options)
    if not score.drift.is_linear and options.is_automatic:
        converged = converged & ~_collapsed(score, start, pilot, (unweighted.scale == 0) & ~terms.keep)

    def fit_variance(score: WeightedScore) -> tuple[Tensor, Tensor]:
        fitted = Pilot(problem, shift_intercept(pilot, -origin), score.mean(pilot), support, options.solver)
        h = variance_model.fit(fitted)
        return variance_model.at(fitted, h, problem.features, fitted.mean), h

    def reweighted(score: WeightedScore) -> WeightedScore:
        return score.weighted(variance_model.weighting(variance), pilot)

    stage_done()
    variance, h = fit_variance(score)
    if options.is_automatic:
        # Counts are far from equally precise, so selection gains from a second, weighted round.
        weighted = reweighted(score)
        uneven = weighted.precision.amax(-1, keepdim=True) > 1.001 * weighted.precision.amin(-1, keepdim=True)
        again = uneven & is_non_negative(problem) & (support & ~terms.keep).any(-1, keepdim=True)
        if again.any():
            second = select(weighted, terms, pilot, support, unweighted)
            support, pilot = (
                torch.where(again, second.support, support),
                torch.where(again, second.theta, pilot),
            )
            converged = converged & (second.converged | ~again)
            variance, h = fit_variance(score)

    stage_done()

    def second_step() -> Refit:
        rank = ranked(support, terms.keep)
        return refit_non_negative(reweighted(second_score), rank, pilot, terms.positive)

    if options.revise:
        support = options.revise(refit(reweighted(second_score), support, pilot).regression)
    final = second_step()
    if options.revise or second_score is not score:
        # The pilot had other terms or another score, so its residuals were a poor guide to the variance.
        pilot = final.theta
        variance, h = fit_variance(second_score)
        final = second_step()
    finite = problem.response.isfinite().all(-1, keepdim=True) & first.bound.isfinite().all(-1, keepdim=True)
    variances = contrast_covariance(final.regression, origin, options.cov_type).diagonal(dim1=-2, dim2=-1)
    stage_done()
    return {
        "theta": torch.where(finite, shift_intercept(final.theta, -origin), torch.nan),
        "theta_stderr": torch.where(finite, final.regression.spread(variances.sqrt()), torch.nan),
        "active": final.regression.support | (final.theta != 0) & finite,
        "dantzig_theta": shift_intercept(first.theta, -origin),
        "bound": first.bound,
        "variance": variance,
        "h": h,
        "steps_converged": torch.cat([converged & first.converged & finite, final.converged], -1),
    }


def _start(problem: Problem, score: WeightedScore, origin: Tensor) -> Tensor:
    """θ with the kept terms fitted; from a start other than zero, as many more as the rows allow."""
    theta = shift_intercept(problem.theta_init, origin).expand(*problem.batch, -1)
    if score.drift.is_linear:
        return theta
    free, moved = problem.keep.expand_as(theta), (theta != 0) & ~problem.keep
    for wider in (problem.keep | moved, problem.keep | moved.any(-1, keepdim=True)):
        affordable = 2 * wider.sum(-1, keepdim=True) <= problem.frequency.sum(-1, keepdim=True)
        free = torch.where(affordable, wider, free)
    return refit(score, free, theta).theta


def _collapsed(score: WeightedScore, start: Tensor, end: Tensor, blind: Tensor) -> Tensor:
    """Whether θ ended where slopes vanish, as a product's do at zero, with a far worse fit than at first.

    Such a point meets every constraint, and is no answer.
    """
    deviance = score.frequency.sum(-1, keepdim=True) * (score.loss(end) / score.loss(start)).log()
    return blind.any(-1, keepdim=True) & (deviance > COLLAPSE * (end.shape[-1] + COLLAPSE**2))


def _select(
    score: WeightedScore, terms: Terms, theta: Tensor, labels: Tensor, options: Options
) -> tuple[FirstStep, Tensor, Tensor, Tensor, Standardised]:
    """The first step, the support with the kept terms, the pilot θ, whether all converged, the programme."""
    keep = terms.keep.expand_as(theta)
    if options.lam_rule == "auto":
        chosen = select(score, terms, theta, keep)
        problem, lam, theta, converged = chosen.problem, chosen.lam, chosen.theta, chosen.converged
    else:
        problem, grid = Standardised.of(score.linearised(theta), terms.keep), theta.new_tensor(options.grid)
        lam, converged = grid, torch.ones_like(keep[..., :1])
        if options.lam_rule == "cv":
            lam = cross_validate(score, problem, terms, theta, labels, grid if options.grid else None)
    first = first_step(score, problem, lam, terms.keep, theta, terms.solver)
    if options.is_automatic:
        return first, chosen.support, theta, converged, problem

    sizes = torch.where(terms.positive, first.theta, first.theta.abs())
    sizes = (sizes * problem.scale).masked_fill(
        sizes <= (0 if options.threshold == "auto" else options.threshold), 0
    )
    support = largest(sizes, room_beside(problem)) | keep
    if options.threshold != "auto":
        return first, support, first.theta, converged, problem
    model = refit(score, ranked(support, keep), first.theta * support)
    cutoff = strict_cutoff(problem).expand_as(theta)
    support = prune(model.regression, keep, terms.positive, cutoff, terms.cov_type).support | keep
    return first, support, refit(score, support, model.theta * support).theta, converged, problem


def _numbers(values: Any) -> list[float]:
    return np.ravel(values.tolist() if isinstance(values, Tensor) else values).tolist()


def _non_negative(values: Any) -> bool:
    numbers = _numbers(values)
    return bool(numbers) and all(isinstance(value, Real) and 0 <= float(value) < np.inf for value in numbers)
