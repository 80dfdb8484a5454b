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
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.endemic import PRIOR_COUNT, Endemic
from torchsparse_ts.estimation.pooled import PooledRegression, SeriesColumns
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.estimation.select.automatic import cutoff_among
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.linalg.rows import Rows, apply

LONGEST_LOG_STEP = 1.0
# θ and the law's size are fitted in turn, until a round gains less deviance than this.
MAX_ROUNDS, SETTLED = 30, 1e-3
WEIGHTINGS = 2


@dataclass(frozen=True, eq=False)
class SharedDesign:
    """The `response` and `frequency` (series, n), and the columns of the `terms`, in this order.

    Each of the single `links` is a target and a position among its lags, and has one of the `link_columns`
    (count, n). The `lags` are (m, series, n), and the `covariates` (q, series or 1, n). Each series has a
    level for each `run_index` (n,). Only counts have an `exposure` (series, n). If the level `leaps`, the
    covariates hold that leap.
    """

    terms: Terms
    links: Tensor
    link_columns: Tensor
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
    """θ, the variance's `h`, and the `model` that is linearised there.

    `levels` (series, runs) multiply the background of counts, and add to the mean of other series. The rest
    are (series, n); `reach` is the change in the mean for a unit of covariate.
    """

    theta: Tensor
    h: Tensor
    levels: Tensor
    model: PooledRegression
    mean: Tensor
    variance: Tensor
    reach: Tensor
    converged: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SharedFit(Fit):
    """Every term is kept, and errors are clustered by time. They are NaN for a term that is not identified.

    The `estimate` lies one step beyond θ with no bounds, so that intervals hold at a bound too. Its
    `covariance` is (p, p).
    """

    design: SharedDesign
    solved: Solved
    estimate: Tensor
    covariance: Tensor

    @classmethod
    def of(
        cls, design: SharedDesign, near: "SharedFit | None" = None, known: Known | None = None
    ) -> "SharedFit":
        """A `near` fit, with the same shared terms but other links, gives the start.

        A fit with no season is no start for one with it: its background may have vanished for good.
        """
        solved = _measurements(design, known) if design.exposure is None else _counts(design, near, known)
        regression = _with_odd_levels_free(solved)
        estimate = _without_long_steps(regression.theta, solved.theta, design)
        covariance = regression.covariance(estimate, design.cov_type)
        # A panel that never varies says nothing about its noise.
        observed = design.response[design.frequency > 0]
        identified = regression.support & (observed != observed[0]).any()
        return cls(
            design=design,
            solved=solved,
            estimate=estimate,
            covariance=covariance,
            theta=solved.theta,
            theta_stderr=covariance.diagonal().sqrt().where(identified, torch.nan),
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
        return Estimates(self.estimate[index], self.theta_stderr[index])

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        weights = torch.as_tensor(weights)
        unknown = ((weights != 0) & self.theta_stderr.isnan()).any(1, keepdim=True)
        weights = weights.masked_fill(unknown, torch.nan)
        return weights @ self.estimate, weights @ self.covariance @ weights.T

    def probe_by_series(self) -> Probe:
        """For columns that differ by series. Each series is free to move the shared terms its own way."""
        model = self.solved.model
        slopes = pad(model.slopes.shared.mT, (0, 1), value=1.0)
        apart = Linearised(Rows((slopes,)), model.response, model.frequency, model.precision)
        return Probe.regressing(apart, torch.ones(len(slopes), slopes.shape[-1], dtype=torch.bool))

    def probe(self, without: Group | None = None) -> Probe:
        """For functions of time. Each time is one row, so that correlated series do not count many times."""
        model = self.solved.model
        pull = model.weight * self.solved.reach
        information = (pull * self.solved.reach).sum(0)
        used = (information > 0).double()
        share = (pull / information).nan_to_num(0.0)
        slopes = torch.cat([model.slopes.by_time(share), used[None]])
        response = (share * model.response).sum(0)
        by_time = Linearised(Rows((slopes.T,)), response, used, information.where(used > 0, 1.0))
        terms = self.active & torch.from_numpy(self.terms.group != without)
        return Probe.regressing(by_time, pad(terms, (0, 1), value=True))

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
    objective = Endemic(
        design.link_columns,
        design.links[:, 0],
        design.lags,
        design.covariates,
        exposure,
        response,
        design.frequency,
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
    mean = objective.mean(theta).view_as(response)
    slopes = objective.slopes(theta)
    variance = PowerLaw.variance(h, mean)
    working_response = response - mean + slopes.times(theta)
    return Solved(
        theta=theta,
        h=h,
        levels=levels,
        model=PooledRegression(slopes, working_response, design.frequency, 1 / variance),
        mean=mean,
        variance=variance,
        reach=objective.background(theta),
        converged=converged,
    )


def _likeliest(objective: Endemic, theta: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor, bool]:
    """θ and the variance's h, from those given, and whether they converged."""
    every = torch.ones_like(theta, dtype=torch.bool)
    for _ in range(MAX_ROUNDS):
        mean = objective.mean(theta)
        h = PowerLaw.best(objective.response.flatten(), mean, objective.frequency.flatten(), h)
        objective = replace(objective, size=PowerLaw.size(h, mean).view_as(objective.response))
        before = objective.deviance(objective.loss_at(theta, mean))
        found = descended(objective, theta, every, tolerance=SETTLED**0.5)
        theta = found.theta
        if before - found.deviance < SETTLED:
            return theta, h, bool(found.converged)
    assert h is not None
    return theta, h, False


def _measurements(design: SharedDesign, known: Known | None) -> Solved:
    """By weighted least squares within runs, with instruments for the lags. h is each series' variance."""
    frequency = design.frequency
    columns = SeriesColumns.of(design.link_columns, design.links[:, 0], design.lags, design.covariates)
    centres = replace(columns, values=run_means(columns.values, frequency.unsqueeze(1), design.run_index))
    within = replace(columns, values=columns.values - centres.values[..., design.run_index])
    levels = run_means(design.response, frequency, design.run_index)
    response = design.response - levels[:, design.run_index]
    instruments = _instruments(design, within)
    share = frequency / frequency.sum(1, keepdim=True)
    residual = response
    for _ in range(WEIGHTINGS):
        h = (residual.square() * share).sum(1, keepdim=True)
        precision = (1 / h).nan_to_num(0.0, 0.0).expand_as(response)
        model = PooledRegression(within, response, frequency, precision, instruments)
        residual = model.residual
    theta = model.theta if known is None else known.theta
    h = h.masked_fill(h == 0, 1.0) if known is None else known.h
    return Solved(
        theta=theta,
        h=h,
        levels=levels - centres.times(theta),
        model=model,
        mean=design.response - (response - within.times(theta)),
        variance=h.expand_as(response),
        reach=torch.ones_like(response),
        converged=True,
    )


def _instruments(design: SharedDesign, columns: SeriesColumns) -> SeriesColumns:
    """Each series has a level in each run, so its lags need instruments from earlier rows."""
    used = design.frequency > 0
    n_runs = int(design.run_index.max()) + 1
    stretch = n_runs * torch.arange(len(used)).unsqueeze(1) + design.run_index
    n_lags = columns.values.shape[1] - len(design.covariates)
    lags, covariates = columns.values.tensor_split([n_lags], 1)
    if design.leaps:  # A leap that stayed in the lags would swamp what their instruments say of the dynamics.
        coef = torch.linalg.lstsq((covariates * used.unsqueeze(1)).mT, lags.mT, driver="gelsd").solution
        lags = lags - coef.mT @ covariates
    instruments = columns.values.clone()
    instruments[:, :n_lags].mT[used] = from_earlier_rows(lags.mT[used], stretch[used])
    return replace(columns, values=instruments)


def _without_long_steps(unbounded: Tensor, theta: Tensor, design: SharedDesign) -> Tensor:
    """The background of counts is the exponential of its terms, so a long step in them means nothing."""
    if design.exposure is None:
        return unbounded
    is_logarithm = torch.arange(len(theta)) >= len(theta) - len(design.covariates)
    return theta.where(is_logarithm & ((unbounded - theta).abs() > LONGEST_LOG_STEP), unbounded)


def _with_odd_levels_free(solved: Solved) -> PooledRegression:
    """A missed link or a poor exposure moves a series' level, which its own lags would stand in for."""
    model = solved.model
    reach = solved.reach
    pull = model.weight * reach
    information = (pull * reach).sum(1)
    residual = model.response - model.slopes.times(solved.theta)
    z = ((pull * residual).sum(1).abs() / information.sqrt()).nan_to_num(0.0)
    odd = z > cutoff_among(z.new_tensor(len(reach)))
    odd[z.argmin()] = False  # One series must set the common level.
    if not odd.any():
        return model
    share = (pull / information.unsqueeze(1)).where(odd.unsqueeze(1), 0.0)
    values = model.slopes.values
    values = values.addcmul(apply(values, share).unsqueeze(2), reach.unsqueeze(1), value=-1)
    response = model.response - (model.response * share).sum(1, keepdim=True) * reach
    return replace(model, slopes=replace(model.slopes, values=values), response=response)
