"""One fit to all series of a panel at once, with coefficients that they share."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.fit import Fit
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.core.within_runs import from_earlier_rows, run_means
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.endemic import PRIOR_COUNT, Endemic
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.estimation.sandwich import covariance, variances
from torchsparse_ts.estimation.select.automatic import cutoff_among
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.linalg.rows import Rows

LONGEST_LOG_STEP = 1.0
# θ and the law's size are fitted in turn, until a round gains less deviance than this.
MAX_ROUNDS, SETTLED = 30, 1e-3
WEIGHTINGS = 2


@dataclass(frozen=True, eq=False)
class SharedDesign:
    """The `response` and `frequency` (series, n), and a matrix of that shape for each of the `terms`.

    The terms are the `lags`, which begin with the single `links`, and then the `covariates`. A link is a
    target and a position among its lags. Each series has a level for each `run_index` (n,). Only counts have
    an `exposure` (series, n). If the level `leaps`, the covariates hold that leap.
    """

    terms: Terms
    links: Tensor
    lags: Tensor
    covariates: Tensor
    response: Tensor
    frequency: Tensor
    exposure: Tensor | None
    run_index: Tensor
    leaps: bool
    cov_type: str


class Known(NamedTuple):
    """A result to take as it is. Only counts have `levels` to be told; other series' follow from θ."""

    theta: Tensor
    h: Tensor
    levels: Tensor | None


@dataclass(frozen=True, eq=False)
class Solved:
    """θ, the variance's `h`, and the `model` that is linearised there, with the series end to end.

    `levels` (series, runs) multiply the background of counts, and add to the mean of other series. The rest
    are (series, n); `reach` is the change in the mean for a unit of covariate.
    """

    theta: Tensor
    h: Tensor
    levels: Tensor
    model: Linearised
    mean: Tensor
    variance: Tensor
    reach: Tensor
    converged: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedFit(Fit):
    """Every term is kept, and errors are clustered by time. They are NaN for a term that is not identified.

    The `regression` lies one step beyond θ with no bounds, so that intervals hold at a bound too.
    """

    design: SharedDesign
    solved: Solved
    regression: Regression

    @classmethod
    def of(
        cls, design: SharedDesign, near: "SharedFit | None" = None, known: Known | None = None
    ) -> "SharedFit":
        """A `near` fit, with the same shared terms but other links, gives the start.

        A fit with no season is no start for one with it: its background may have vanished for good.
        """
        solved = _measurements(design, known) if design.exposure is None else _counts(design, near, known)
        regression = _unbounded(design, solved)
        stderr = regression.spread(variances(regression, design.cov_type).sqrt())
        # A panel that never varies says nothing about its noise.
        observed = design.response[design.frequency > 0]
        identified = regression.support & (observed != observed[0]).any()
        return cls(
            design=design,
            solved=solved,
            regression=regression,
            theta=solved.theta,
            theta_stderr=stderr.where(identified, torch.nan),
            active=solved.theta != 0,
            dantzig_theta=solved.theta,
            bound=torch.zeros_like(solved.theta),
            h=solved.h,
            power=torch.ones(1),
            steps_converged=torch.tensor([True, solved.converged]),
        )

    @property
    def terms(self) -> Terms:
        return self.design.terms

    @property
    def has_intercept(self) -> bool:
        return self.design.exposure is not None

    def refitted(self, index: Tensor) -> Estimates:
        return Estimates(self.regression.theta[index], self.theta_stderr[index])

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        fit = self.regression
        weights = torch.as_tensor(weights)
        unknown = ((weights != 0) & ~fit.support).any(1)
        slots = weights[:, fit.index].masked_fill(unknown.unsqueeze(1), torch.nan)
        return slots @ fit.coef, slots @ covariance(fit, self.design.cov_type) @ slots.T

    def probe_by_series(self) -> Probe:
        """For columns that differ by series. Each series is free to move the shared terms its own way."""
        model = self.solved.model
        shape = self.design.response.shape
        slopes = pad(model.slopes.read()[:, len(self.design.links) :], (0, 1), value=1.0).unflatten(0, shape)
        model = Linearised(
            Rows((slopes,)), model.response.view(shape), self.design.frequency, model.precision.view(shape)
        )
        return Probe.regressing(model, torch.ones(len(slopes), slopes.shape[-1], dtype=torch.bool))

    def probe(self, without: Group | None = None) -> Probe:
        """For functions of time. Each time is one row, so that correlated series do not count many times."""
        model = self.solved.model
        reach = self.solved.reach
        pull = model.weight.view_as(reach) * reach
        information = (pull * reach).sum(0)
        columns = torch.cat([model.slopes.read().T, reach.flatten()[None], model.response[None]])
        by_time = ((columns.unflatten(1, reach.shape) * pull).sum(1) / information).nan_to_num(0.0)
        used = (information > 0).double()
        model = Linearised(Rows((by_time[:-1].T,)), by_time[-1], used, information.where(used > 0, 1.0))
        terms = self.active & torch.from_numpy(self.terms.group != without)
        return Probe.regressing(model, pad(terms, (0, 1), value=True))

    def outline(self, counts: Tensor) -> Probe:
        """Of the logarithm of the mean of `counts` (n, series), with no lags."""
        used = (self.design.frequency > 0).any(0).double()
        level = (counts.nanmean(1) + 1 / counts.shape[1]).log().nan_to_num(0.0)
        ones = torch.ones_like(used)
        return Probe.regressing(Linearised(Rows((ones[:, None],)), level, used, ones), torch.tensor([True]))


def _counts(design: SharedDesign, near: SharedFit | None, known: Known | None) -> Solved:
    """By maximum likelihood. A series' level in a run is its mean count there, over that in all runs."""
    assert design.exposure is not None
    response = design.response
    in_runs = run_means(response, design.frequency, design.run_index, PRIOR_COUNT)
    levels = in_runs / run_means(response, design.frequency, 0 * design.run_index, PRIOR_COUNT)
    if known is not None and known.levels is not None:
        levels = known.levels
    exposure = design.exposure * levels[:, design.run_index]
    objective = Endemic.of(
        design.links[:, 0], design.lags, design.covariates, exposure, response, design.frequency
    )
    if known is not None:
        theta = known.theta
        h = known.h
        converged = True
    elif near is None:
        theta, h, converged = _likeliest(objective, objective.start(), None)
    else:
        earlier = dict(zip(near.terms.name, near.theta.tolist(), strict=True))
        start = response.new_tensor([earlier.get(name, 0.0) for name in design.terms.name])
        theta, h, converged = _likeliest(objective, start, near.h)
    mean = objective.mean(theta)
    slopes = torch.cat([design.lags[: len(design.links)].flatten(1), objective.shared_slopes(theta)])
    variance = PowerLaw.variance(h, mean)
    working_response = objective.response - mean + theta @ slopes
    return Solved(
        theta=theta,
        h=h,
        levels=levels,
        model=Linearised(
            Rows((slopes.T,)), working_response, objective.frequency, 1 / variance, None, len(response)
        ),
        mean=mean.view_as(response),
        variance=variance.view_as(response),
        reach=objective.background(theta).view_as(response),
        converged=converged,
    )


def _likeliest(objective: Endemic, theta: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor, bool]:
    """θ and the variance's h, from those given, and whether they converged."""
    every = torch.ones_like(theta, dtype=torch.bool)
    for _ in range(MAX_ROUNDS):
        mean = objective.mean(theta)
        h = PowerLaw.best(objective.response, mean, objective.frequency, h)
        objective = replace(objective, size=PowerLaw.size(h, mean))
        before = objective.deviance(objective.loss_at(theta, mean))
        found = descended(objective, theta, every, tolerance=SETTLED**0.5)
        theta = found.theta
        if before - found.deviance < SETTLED:
            return theta, h, bool(found.converged)
    assert h is not None
    return theta, h, False


def _measurements(design: SharedDesign, known: Known | None) -> Solved:
    """By weighted least squares within runs, with instruments for the lags. h is each series' variance."""
    response = design.response
    frequency = design.frequency
    columns = torch.cat([design.lags, design.covariates, response[None]])
    centres = run_means(columns, frequency, design.run_index)
    within = (columns - centres[..., design.run_index]).flatten(1).T
    features = within[:, :-1]
    instruments = Rows((_instruments(design, features),))
    share = frequency / frequency.sum(1, keepdim=True)
    residual = within[:, -1].view_as(response)
    for _ in range(WEIGHTINGS):
        h = (residual.square() * share).sum(1, keepdim=True)
        precision = (1 / h).nan_to_num(0.0, 0.0).expand_as(response).flatten()
        model = Linearised(
            Rows((features,)), within[:, -1], frequency.flatten(), precision, instruments, len(response)
        )
        fit = model.regress(torch.ones(features.shape[1], dtype=torch.bool))
        residual = fit.residual.view_as(response)
    theta = fit.theta if known is None else known.theta
    h = h.masked_fill(h == 0, 1.0) if known is None else known.h
    return Solved(
        theta=theta,
        h=h,
        levels=centres[-1] - torch.tensordot(theta, centres[:-1], 1),
        model=model,
        mean=response - (within[:, -1] - features @ theta).view_as(response),
        variance=h.expand_as(response),
        reach=torch.ones_like(response),
        converged=True,
    )


def _instruments(design: SharedDesign, features: Tensor) -> Tensor:
    """Each series has a level in each run, so its lags need instruments from earlier rows."""
    used = design.frequency.flatten() > 0
    n_runs = int(design.run_index.max()) + 1
    stretch = (n_runs * torch.arange(len(design.response)).unsqueeze(1) + design.run_index).flatten()
    lags, covariates = features[used].tensor_split([len(design.lags)], 1)
    if design.leaps:  # A leap that stayed in the lags would swamp what their instruments say of the dynamics.
        lags = lags - covariates @ torch.linalg.lstsq(covariates, lags, driver="gelsd").solution
    instruments = features.clone()
    instruments[used, : len(design.lags)] = from_earlier_rows(lags, stretch[used])
    return instruments


def _unbounded(design: SharedDesign, solved: Solved) -> Regression:
    fit = _with_odd_levels_free(solved).regress(torch.ones_like(solved.theta, dtype=torch.bool))
    if design.exposure is None:
        return fit
    # The background is the exponential of its terms, so a long step in them means nothing.
    step = fit.coef - solved.theta[fit.index]
    is_logarithm = fit.index >= len(design.lags)
    return replace(fit, coef=fit.coef - step * (is_logarithm & (step.abs() > LONGEST_LOG_STEP)))


def _with_odd_levels_free(solved: Solved) -> Linearised:
    """A missed link or a poor exposure moves a series' level, which its own lags would stand in for."""
    model = solved.model
    reach = solved.reach
    pull = model.weight.view_as(reach) * reach
    information = (pull * reach).sum(1)
    residual = (model.response - model.slopes.times(solved.theta)).view_as(reach)
    z = ((pull * residual).sum(1).abs() * (model.n / information).sqrt()).nan_to_num(0.0)
    odd = z > cutoff_among(z.new_tensor(len(reach)))
    odd[z.argmin()] = False  # One series must set the common level.
    if not odd.any():
        return model
    columns = torch.cat([model.slopes.read().T, model.response[None]]).unflatten(1, reach.shape)
    levels = ((columns * pull).sum(-1) / information).where(odd, 0.0)
    columns = columns.addcmul_(levels.unsqueeze(-1), reach, value=-1).flatten(1)
    return replace(model, slopes=Rows((columns[:-1].T,)), response=columns[-1])
