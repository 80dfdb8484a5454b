"""The two-step estimator: select with ψₙ, fit the variance, and solve Ψₙ on the support."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchsparse_ts.core.design import Design, Earlier, shift_intercept
from torchsparse_ts.core.family import Family
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.batches import by_common_rows, in_parts
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.infer.double_selection import contrast_covariance
from torchsparse_ts.estimation.infer.identification import unidentified
from torchsparse_ts.estimation.law_fit import fit_class
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.linearised import Regression
from torchsparse_ts.estimation.means.steps import require_defined
from torchsparse_ts.estimation.objectives.score import WeightedScore, scores_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.profile import Profile
from torchsparse_ts.estimation.refit import Refit, refit, refit_non_negative
from torchsparse_ts.estimation.select.automatic import CONFIRMED, cutoff_among
from torchsparse_ts.estimation.select.cross_validation import fold_labels
from torchsparse_ts.estimation.select.first_step import FirstStep
from torchsparse_ts.estimation.select.pruning import Rule, prune, ranked
from torchsparse_ts.estimation.select.support import choose_support, first_step_of, selected
from torchsparse_ts.estimation.separable import Separation
from torchsparse_ts.estimation.variances.by_output import ByOutput
from torchsparse_ts.estimation.variances.choice import as_variance_model
from torchsparse_ts.estimation.variances.models import Parametric, VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.nested import changed, redone

STAGES = 3  # selection, the variance, the refit
TRAPEZOID_ROUNDS = 3
ROWS_FOR_EVERY_TERM = 100  # With so many a term, a fit of all terms is a sound start.


def fit_design(
    design: Design, family: Family, options: Options, progress: Callable[[float], object] = lambda _: None
) -> DesignFit:
    """Fit every problem of the batch, telling `progress` the share of the work that each stage did."""
    if options.is_automatic and (separation := Separation.of(design)):
        return _joined(design, separation, fit_design(separation.design(design), family, options, progress))
    if isinstance(design.drift, Recursion):
        require_defined(design)
    model = as_variance_model(options.variance, options.h_init, design, family)
    needs_autograd = isinstance(model, Parametric) or not design.drift.is_linear
    outputs = design.drift.outputs
    if outputs > 1:
        model = ByOutput(model, outputs)
    folds = design.frequency
    if options.lam_rule == "cv" and design.clusters is not None:
        folds = design.clusters % options.folds
    elif options.lam_rule == "cv":
        by_time = design.frequency.unflatten(-1, (outputs, -1)).sum(-2)
        folds = fold_labels(by_time, options.folds, options.generator).tile(outputs)

    def work(part: Design, family: Family, folds: Tensor) -> _Steps:
        share = part.batch.numel() / design.batch.numel() / STAGES
        # Inference mode makes each small operation cheaper.
        with torch.inference_mode(not needs_autograd):
            steps = _both_steps(part, family, options, folds, model, partial(progress, share))
        return changed(steps, lambda tensor, _: tensor.clone())

    copies = options.folds if options.lam_rule == "cv" else 1
    steps = by_common_rows(partial(in_parts, work, copies=copies), design, family, folds)
    narrowest, h = model.narrowed(steps.h)
    return fit_class(design)(
        design=design if steps.frequency is None else replace(design, frequency=steps.frequency),
        family=family,
        solver=options.solver,
        cov_type=options.cov_type,
        variance_model=narrowest,
        theta=steps.theta,
        theta_stderr=steps.stderr,
        active=steps.active,
        dantzig_theta=steps.dantzig_theta,
        bound=steps.bound,
        variance=steps.variance,
        h=h,
        power=steps.power,
        steps_converged=steps.converged,
    )


def _joined(design: Design, separation: Separation, parts: DesignFit) -> DesignFit:
    """The fit of a vector drift, from those of its outputs."""
    return replace(
        parts,
        design=replace(design, frequency=parts.design.frequency.expand_as(parts.variance).flatten()),
        variance_model=ByOutput(parts.variance_model, design.drift.outputs),
        theta=separation.joined(parts.theta),
        theta_stderr=separation.joined(parts.theta_stderr),
        active=separation.joined(parts.active),
        dantzig_theta=separation.joined(parts.dantzig_theta),
        bound=separation.joined(parts.bound),
        variance=parts.variance.flatten(),
        h=parts.h.flatten(),
        power=parts.power.expand_as(parts.variance).flatten(),
        steps_converged=parts.steps_converged.all(0),
    )


@dataclass(frozen=True, eq=False)
class _Steps:
    """The tensors of a `DesignFit`, for a part of its batch. Only gaps change the rows' `frequency`."""

    theta: Tensor
    stderr: Tensor
    active: Tensor
    dantzig_theta: Tensor
    bound: Tensor
    variance: Tensor
    h: Tensor
    power: Tensor
    converged: Tensor
    frequency: Tensor | None


def _both_steps(
    design: Design,
    family: Family,
    options: Options,
    folds: Tensor,
    model: VarianceModel,
    stage_done: Callable[[], object],
) -> _Steps:
    """Select the support, fit the variance, and solve the weighted score on that support."""
    terms = design.terms
    design = replace(design, features=design.features.stored_if_small())
    state = _State.of(design, family, model, options)
    state, first = _selection(state, folds) if design.earlier is None else _continued(state, design.earlier)
    stage_done()

    variance = state.variance(state.score)
    if options.is_automatic:
        # Where the variance rises with the mean, as with counts, selection gains from a weighted round.
        weighted = state.score.weighted(variance.rows, state.theta)
        uneven = weighted.precision.amax(-1, keepdim=True) > 1.001 * weighted.precision.amin(-1, keepdim=True)
        again = uneven & variance.follows_mean & (state.support & ~terms.kept).any(-1, keepdim=True)
        if (later := state.selected_again(again, weighted)) is not state:
            state = later
            variance = later.variance(later.score, variance)
    stage_done()

    state, variance, final, power = _second_step(state.on_complete_rows(design), variance)
    regression = final.regression
    finite = design.response.isfinite().all(-1, keepdim=True) & first.bound.isfinite().all(-1, keepdim=True)
    variances = contrast_covariance(regression, state.origin, options.cov_type).diagonal(dim1=-2, dim2=-1)
    stderr = regression.spread(variances.sqrt())
    active = regression.support | (final.theta != 0) & finite
    if design.drift.is_curved and design.drift.loss.is_quasi_likelihood:
        weighted = state.score.weighted(variance.rows**power, final.theta)
        stderr = stderr.masked_fill(unidentified(weighted, final.theta, active), torch.nan)
    theta = shift_intercept(final.theta, -state.origin)
    if design.drift.saturates:
        stderr = stderr.masked_fill(Profile.of(state.design, theta, active).unbounded(), torch.inf)
        stderr = stderr.where(final.converged, torch.nan)  # as where a plane separates the classes
    stage_done()
    return _Steps(
        theta=torch.where(finite, theta, torch.nan),
        stderr=torch.where(finite, stderr, torch.nan),
        active=active,
        dantzig_theta=shift_intercept(first.theta, -state.origin),
        bound=first.bound,
        variance=variance.rows,
        h=variance.h,
        power=power,
        converged=torch.cat([state.converged & first.converged & finite, final.converged], -1),
        frequency=None if design.gaps is None else state.design.frequency,
    )


@dataclass(frozen=True, eq=False)
class _Variance:
    pilot: Pilot
    h: Tensor
    rows: Tensor
    follows_mean: Tensor


@dataclass(frozen=True, eq=False)
class _State:
    """The rows in use, the scores of both steps, and the support and centred θ so far."""

    design: Design
    family: Family
    model: VarianceModel
    options: Options
    score: WeightedScore
    second_score: WeightedScore
    origin: Tensor
    theta: Tensor
    support: Tensor
    converged: Tensor

    @classmethod
    def of(cls, design: Design, family: Family, model: VarianceModel, options: Options) -> "_State":
        first, second, origin = scores_of(design)
        theta = shift_intercept(design.theta_init * ~design.terms.barred, origin).expand(*design.batch, -1)
        kept = design.terms.kept
        return cls(design, family, model, options, first, second, origin, theta, kept, kept[..., :1])

    def on_complete_rows(self, whole: Design) -> "_State":
        """This state without the rows of the `whole` design in which a selected term had a gap."""
        if whole.gaps is None:
            return self
        design = whole.complete_for(self.theta * self.support)
        score = replace(self.score, frequency=design.frequency)
        second = (
            score
            if self.second_score is self.score
            else replace(self.second_score, frequency=design.frequency)
        )
        return replace(self, design=design, score=score, second_score=second)

    def selected_again(self, again: Tensor, score: WeightedScore) -> "_State":
        """After a second search, from the first, where `again` is true."""
        if not (self.options.is_automatic and again.any()):
            return self

        def work(score: WeightedScore, terms: Terms, theta: Tensor, support: Tensor) -> tuple[Tensor, ...]:
            new = selected(score, terms, self.options, theta, support)
            return new.support, new.theta, new.converged

        again = again.expand(*self.theta.shape[:-1], 1)
        given = score, self.design.terms, self.theta, self.support
        support, theta, converged = redone(again, work, given, (self.support, self.theta, ~again))
        return replace(self, support=support, theta=theta, converged=self.converged & converged)

    def variance(self, score: WeightedScore, earlier: _Variance | None = None) -> _Variance:
        """The variance model, fitted to the residuals under `score`. An `earlier` one has chosen its form."""
        theta = shift_intercept(self.theta, -self.origin)
        mean = score.mean(self.theta)
        is_centred = self.design.has_intercept and not self.design.terms.positive[..., -1].any()
        centred = (self.score.features, self.origin) if is_centred else None
        pilot = Pilot(self.design, self.family, theta, mean, self.support, self.options.solver, centred)
        h = self.model.fit_again(pilot, earlier.h) if earlier else self.model.fit(pilot)
        rows = self.model.at(pilot, h, self.design.features, mean)
        return _Variance(pilot, h, rows, self.model.follows_mean(pilot, h))

    def refitted(self, weighting: Tensor) -> Refit:
        terms = self.design.terms
        weighted = self.second_score.weighted(weighting, self.theta)
        return refit_non_negative(weighted, ranked(self.support, terms.kept), self.theta, terms.positive)


def _selection(state: _State, folds: Tensor) -> tuple[_State, FirstStep]:
    """The state at the selected support, and the Dantzig estimate that led to it."""
    first, chosen = choose_support(state.score, state.design.terms, state.options, state.theta, folds)
    state = replace(state, support=chosen.support, theta=chosen.theta, converged=chosen.converged)
    whole = state.design
    if whole.gaps is None:
        return state, first
    # Other terms make up for a selected one where it was filled in, so select again without those rows.
    state = state.on_complete_rows(whole)
    has_fewer_rows = (state.design.frequency != whole.frequency).any(-1, keepdim=True)
    return state.selected_again(has_fewer_rows, state.score), first


def _continued(state: _State, earlier: Earlier) -> tuple[_State, FirstStep]:
    """`_selection` from the support of an `earlier` fit, for the targets whose terms have changed since."""
    terms = state.design.terms
    again = ~earlier.is_settled
    state = replace(state, support=earlier.support).on_complete_rows(state.design)

    def work(score: WeightedScore, terms: Terms, theta: Tensor, support: Tensor) -> tuple[Tensor, ...]:
        chosen = selected(score, terms, state.options, theta, support)
        first = first_step_of(chosen, score, terms, state.options)
        return chosen.support, chosen.theta, first.theta, first.bound, first.converged

    dantzig_theta = shift_intercept(earlier.dantzig_theta, state.origin)
    found: tuple[Tensor, ...] = earlier.support, state.theta, dantzig_theta, earlier.bound, earlier.converged
    if again.any():
        found = redone(again, work, (state.score, terms, state.theta, earlier.support), found)
    support, theta, dantzig_theta, bound, converged = found
    state = replace(state, support=support, theta=theta, converged=converged)
    return state, FirstStep(dantzig_theta, bound, converged)


def _second_step(state: _State, variance: _Variance) -> tuple[_State, _Variance, Refit, Tensor]:
    """The last state and variance, the refit, and the power of that variance by which rows were divided."""
    terms = state.design.terms
    options = state.options
    score = state.second_score
    if score is not state.score and options.is_automatic and not terms.selects_inputs:
        state = _under_second_score(state, variance.rows)
    revise = (
        partial(_without_idle_categories, options.cov_type) if terms.category.max() >= 0 else options.revise
    )
    if revise:
        weighted = score.weighted(variance.rows, state.theta)
        whole = refit(weighted, state.support, state.theta)
        state = replace(state, support=revise(whole.regression, terms) | _separating(state, whole.theta))
    final = state.refitted(variance.rows)
    if revise or score is not state.score:
        # The pilot had other terms or another score, so its residuals were a poor guide to the variance.
        state = replace(state, theta=final.theta)
        variance = state.variance(score)
        final = state.refitted(variance.rows)
    power = torch.ones_like(final.theta[..., :1])
    may_flatten = options.variance == "auto" and score.drift.loss.is_quasi_likelihood
    for lower in (0.5, 0.0) if may_flatten else ():
        sign = state.model.direction(variance.h)
        overshoots = _overshoots(variance.pilot.mirrored(sign), sign * score.mean(final.theta))
        overshoots = overshoots & variance.follows_mean
        if not overshoots.any():
            break
        power = power.masked_fill(overshoots, lower)
        final = state.refitted(variance.rows**power)
    return state, variance, final, power


def _separating(state: _State, theta: Tensor) -> Tensor:
    """The categories with a level whose coefficient is infinite, and needed. A Wald test would drop them."""
    terms = state.design.terms
    if not state.design.drift.saturates:
        return torch.zeros_like(state.support)
    profile = Profile.of(state.design, shift_intercept(theta, -state.origin), state.support)
    cost = profile.cost(profile.unbounded(), 0 * theta)
    is_needed = cost > cutoff_among(terms.n_groups.double()).square()
    return (is_needed.unsqueeze(-2) & (terms.leader.unsqueeze(1) == terms.leader)).any(-1)


def _without_idle_categories(cov_type: str, fit: Regression, terms: Terms) -> Tensor:
    """The support of `fit`, less the levels of each category that fails its test."""
    settled = (fit.support | terms.kept) & ~terms.tentative
    cutoff = cutoff_among(fit.coef.new_ones(1)).expand(len(terms))
    rule = Rule(settled, torch.zeros_like(settled), torch.zeros_like(settled), cutoff, terms.leader)
    return prune(fit, rule, cov_type).support | settled


def _under_second_score(state: _State, variance: Tensor) -> _State:
    """The first score's bias hides true terms, and lets in more false ones the more rows there are."""
    terms = state.design.terms
    score = state.second_score
    rule = Rule(terms.kept, terms.positive, terms.preferred, torch.full_like(state.theta, CONFIRMED))

    is_linear = score.drift.is_linear_in_theta

    def pruned(state: _State) -> _State:
        fit = prune(state.refitted(variance).regression, rule, state.options.cov_type)
        return replace(state, support=fit.support | terms.kept, theta=fit.theta if is_linear else state.theta)

    state = pruned(state)
    if score.end_features is None or score.instruments is not None or not is_linear:
        return state
    if ROWS_FOR_EVERY_TERM * len(terms) <= score.features.n_rows:
        # A correction that lacks a hidden term would go on hiding it, so the first one has every term.
        every = replace(state, support=~terms.barred.expand_as(state.support))
        state = replace(state, theta=every.refitted(variance).theta)
    again = torch.ones_like(state.converged)
    for _ in range(TRAPEZOID_ROUNDS):
        # With the trapezoid rule's correction as a known part of the mean, Euler's score is unbiased.
        corrected = replace(state.score, offset=score.mean(state.theta) - state.score.mean(state.theta))
        before = state.support
        state = pruned(state.selected_again(again, corrected))
        if not (again := (state.support != before).any(-1, keepdim=True)).any():
            break
    return state


def _overshoots(pilot: Pilot, mean: Tensor) -> Tensor:
    """Whether the fitted means lie further above their least, on average, than the response does above its.

    Weights cause that if the mean is wrong: in outbreaks they favour the rows in which small counts grow. For
    one lag it is the same as a coefficient above 1.
    """
    response = pilot.design.response
    excess = pilot.average(mean - response) - (pilot.least(mean) - pilot.least(response)).clamp_min(0)
    return excess > 1e-6 * pilot.level.sqrt()
