"""The two-step estimator: select with ψₙ, fit the variance, and solve Ψₙ on the support."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchsparse_ts.estimation.batches import in_parts
from torchsparse_ts.estimation.design import Design, shift_intercept
from torchsparse_ts.estimation.family import Family
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.double_selection import contrast_covariance
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.refit import Refit, refit, refit_non_negative
from torchsparse_ts.estimation.score import WeightedScore
from torchsparse_ts.estimation.select.automatic import select
from torchsparse_ts.estimation.select.cross_validation import fold_labels
from torchsparse_ts.estimation.select.levels import whole_blocks
from torchsparse_ts.estimation.select.pruning import ranked
from torchsparse_ts.estimation.select.support import choose_support
from torchsparse_ts.estimation.terms import Terms
from torchsparse_ts.estimation.variances.choice import as_variance_model
from torchsparse_ts.estimation.variances.models import Parametric, VarianceModel
from torchsparse_ts.estimation.variances.pilot import Pilot
from torchsparse_ts.linalg.nested import Remainder

STAGES = 3  # selection, the variance, the refit


def fit_design(
    design: Design, family: Family, options: Options, progress: Callable[[float], object] = lambda _: None
) -> Fit:
    """Fit every problem of the batch, telling `progress` the share of the work that each stage did."""
    model = as_variance_model(options.variance, options.h_init, design, family)
    folded = options.lam_rule == "cv"
    folds = fold_labels(design.frequency, options.folds, options.generator) if folded else design.frequency

    def work(part: Design, family: Family, folds: Tensor) -> dict[str, Tensor]:
        share = part.batch.numel() / design.batch.numel() / STAGES
        # Where autograd has nothing to do, inference mode makes each small operation cheaper.
        with torch.inference_mode(part.drift.is_linear and not isinstance(model, Parametric)):
            results = _fit_part(part, family, options, folds, model, partial(progress, share))
        return {name: value.clone() for name, value in results.items()}

    results = in_parts(work, design, family, folds, copies=options.folds if folded else 1)
    narrowest, results["h"] = model.narrowed(results["h"])
    if design.gaps is not None:
        design = replace(design, frequency=results.pop("frequency"))
    return Fit(design, family, options.solver, options.cov_type, narrowest, **results)  # type: ignore[arg-type]


def _fit_part(
    design: Design,
    family: Family,
    options: Options,
    folds: Tensor,
    model: VarianceModel,
    stage_done: Callable[[], object],
) -> dict[str, Tensor]:
    (score, second_score, origin), terms = design.scores(), design.terms
    start = shift_intercept(design.theta_init, origin).expand(*design.batch, -1)
    first, chosen = choose_support(score, terms, options, start, folds)
    support, theta, converged, whole = chosen.support, chosen.theta, chosen.converged, design
    if whole.gaps is not None:
        # Other terms make up for a selected one where it was filled in, so select again without those rows.
        design = whole.complete_for(theta * support)
        score, second_score, _ = design.scores()
        fewer = (design.frequency != whole.frequency).any(-1, keepdim=True)
        if options.is_automatic and fewer.any():
            support, theta, settled = _selected_again(fewer, score, terms, options, theta, support)
            converged = converged & settled
    stage_done()

    def fit_variance(score: WeightedScore) -> tuple[Pilot, Tensor, Tensor]:
        pilot = Pilot(
            design, family, shift_intercept(theta, -origin), score.mean(theta), support, options.solver
        )
        h = model.fit(pilot)
        return pilot, h, model.at(pilot, h, design.features, pilot.mean)

    def second_step(weighting: Tensor) -> Refit:
        weighted = second_score.weighted(weighting, theta)
        return refit_non_negative(weighted, ranked(support, terms.kept), theta, terms.positive)

    pilot, h, variance = fit_variance(score)
    if options.is_automatic:
        # Where the variance rises with the mean, as with counts, selection gains from a weighted round.
        weighted = score.weighted(variance, theta)
        uneven = weighted.precision.amax(-1, keepdim=True) > 1.001 * weighted.precision.amin(-1, keepdim=True)
        again = uneven & model.follows_mean(pilot, h) & (support & ~terms.kept).any(-1, keepdim=True)
        if again.any():
            support, theta, settled = _selected_again(again, weighted, terms, options, theta, support)
            converged = converged & settled
            pilot, h, variance = fit_variance(score)
    stage_done()

    if whole.gaps is not None:
        design = whole.complete_for(theta * support)
        second_score = design.scores()[1]
    revise = partial(whole_blocks, options.cov_type) if terms.block.max() >= 0 else options.revise
    if revise:
        support = revise(refit(second_score.weighted(variance, theta), support, theta).regression, terms)
    final = second_step(variance)
    if revise or second_score is not score:
        # The pilot had other terms or another score, so its residuals were a poor guide to the variance.
        theta = final.theta
        pilot, h, variance = fit_variance(second_score)
        final = second_step(variance)
    power = torch.ones_like(pilot.level)
    for lower in (0.5, 0.0) if options.variance == "auto" else ():
        overshoots = model.follows_mean(pilot, h) & _overshoots(pilot, second_score.mean(final.theta))
        if not overshoots.any():
            break
        power = power.masked_fill(overshoots, lower)
        final = second_step(variance**power)

    finite = design.response.isfinite().all(-1, keepdim=True) & first.bound.isfinite().all(-1, keepdim=True)
    variances = contrast_covariance(final.regression, origin, options.cov_type).diagonal(dim1=-2, dim2=-1)
    stage_done()
    return ({} if whole.gaps is None else {"frequency": design.frequency}) | {
        "theta": torch.where(finite, shift_intercept(final.theta, -origin), torch.nan),
        "theta_stderr": torch.where(finite, final.regression.spread(variances.sqrt()), torch.nan),
        "active": final.regression.support | (final.theta != 0) & finite,
        "dantzig_theta": shift_intercept(first.theta, -origin),
        "bound": first.bound,
        "variance": variance,
        "h": h,
        "power": power,
        "steps_converged": torch.cat([converged & first.converged & finite, final.converged], -1),
    }


def _selected_again(
    again: Tensor, score: WeightedScore, terms: Terms, options: Options, theta: Tensor, support: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The support, θ and convergence after a second search, from the first, where `again` is true."""
    again = again.expand(*theta.shape[:-1], 1)
    if rest := Remainder.of(again):
        score, terms, start = rest.take((score, terms, (theta, support)))
        new = select(score, terms, options, *start)
        return rest.put(support, new.support), rest.put(theta, new.theta), rest.put(~again, new.converged)
    new = select(score, terms, options, theta, support)
    return new.support.where(again, support), new.theta.where(again, theta), new.converged | ~again


def _overshoots(pilot: Pilot, mean: Tensor) -> Tensor:
    """Whether the fitted means lie further above their least, on average, than the response does above its.

    Weights cause that if the mean is wrong: in outbreaks they favour the rows in which small counts grow. For
    one lag it is the same as a coefficient above 1.
    """
    response = pilot.design.response
    excess = pilot.average(mean - response) - (pilot.least(mean) - pilot.least(response)).clamp_min(0)
    return excess > 1e-6 * pilot.level.sqrt()
