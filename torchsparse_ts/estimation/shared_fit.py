"""One fit to all series of a panel at once, with coefficients that they share."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.core.family import Counts
from torchsparse_ts.core.fit import Fit
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.core.within_runs import from_earlier_rows, run_means
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.estimation.newton import descended
from torchsparse_ts.estimation.objectives.endemic import PRIOR_COUNT, Endemic
from torchsparse_ts.estimation.pooled import PooledRegression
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
    """The `response` and `frequency` (series, n), and each series' `columns` (series, k, n).

    The columns hold a series' single links, zeros in the spare slots, the `n_lags` shared lags, and then the
    `n_covariates`. `term` (series, k) gives the place of each among the `terms`. Each of the `links` is a
    target and a position among its lags. Each series has a level for each `run_index` (n,). Only counts have
    an `exposure` (series, n), and covariates with a 1 in `scales`, which multiply the whole mean. If the
    level `leaps`, the covariates hold that leap.
    """

    terms: Terms
    links: Tensor
    columns: Tensor
    term: Tensor
    n_lags: int
    n_covariates: int
    response: Tensor
    frequency: Tensor
    exposure: Tensor | None
    scales: Tensor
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
    """θ, the variance's `h`, and the regression that is linearised there.

    `levels` (series, runs) multiply the background of counts, and add to the mean of other series. The
    `reach` (series, n) is the change in the mean for a unit of covariate.
    """

    theta: Tensor
    h: Tensor
    levels: Tensor
    regression: PooledRegression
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
        """The fit of the `design`, or the one that is `known` already.

        A `near` fit, with the same shared terms but other links, gives the start.
        A fit with no season is no start for one with it: its background may have vanished for good.
        """
        solved = _measurements(design, known) if design.exposure is None else _counts(design, near, known)
        regression = _with_odd_levels_free(solved)
        estimate = _without_long_steps(regression.theta, solved.theta, design)
        covariance = regression.covariance(estimate, design.cov_type)
        # A panel that never varies says nothing about its noise.
        observed = design.response[design.frequency > 0]
        identified = regression.inverse.any(1) & (observed != observed[0]).any()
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

    @property
    def log_likelihood(self) -> float:
        """The negative binomial log-likelihood of a fit to counts."""
        counts = self.design.response
        mean = counts - self.solved.regression.residual(self.theta)
        return float((self.design.frequency * Counts().log_density(counts, mean, self.solved.variance)).sum())

    def refitted(self, index: Tensor) -> Estimates:
        return Estimates(self.estimate[index], self.theta_stderr[index])

    def contrasts(self, weights: Any, method: str = "double") -> tuple[Tensor, Tensor]:
        weights = torch.as_tensor(weights)
        unknown = ((weights != 0) & self.theta_stderr.isnan()).any(1, keepdim=True)
        weights = weights.masked_fill(unknown, torch.nan)
        return weights @ self.estimate, weights @ self.covariance @ weights.T

    def probe_by_series(self) -> Probe:
        """The probe for columns that differ by series. Each may move the shared terms its own way."""
        model = self.solved.regression.model
        shared = model.slopes.read()[..., -self.design.n_lags - self.design.n_covariates :]
        apart = replace(model, slopes=Rows((pad(shared, (1, 0), value=1.0),)), instruments=None)
        return Probe.regressing(apart)

    def probe(self, without: Group | None = None) -> Probe:
        """The probe for functions of time. Each time is one row, so correlated series count only once."""
        regression = self.solved.regression
        pull = regression.weight * self.solved.reach
        information = (pull * self.solved.reach).sum(0)
        share = (pull / information).nan_to_num(0.0)
        terms = self.active & torch.from_numpy(self.terms.group != without)
        columns = pad(regression.by_time(regression.model.slopes, share)[terms], (0, 0, 1, 0), value=1.0)
        return Probe.regressing(
            Linearised.of(columns, (share * regression.model.response).sum(0), information)
        )

    def outline(self, counts: Tensor) -> Probe:
        """The probe of the logarithm of the mean of `counts` (n, series), with no lags."""
        level = (counts.nanmean(1) + 1 / counts.shape[1]).log().nan_to_num(0.0)
        used = self.design.frequency.any(0).double()
        return Probe.regressing(Linearised.of(used[None], level, used))


def _counts(design: SharedDesign, near: SharedFit | None, known: Known | None) -> Solved:
    """The maximum likelihood. A series' level in a run is its mean count there, over that in all runs."""
    assert design.exposure is not None
    response = design.response
    in_runs = run_means(response, design.frequency, design.run_index, PRIOR_COUNT)
    levels = in_runs / run_means(response, design.frequency, 0 * design.run_index, PRIOR_COUNT)
    if known is not None and known.levels is not None:
        levels = known.levels
    exposure = design.exposure * levels[:, design.run_index]
    objective = Endemic(
        design.columns,
        design.term,
        design.n_covariates,
        exposure,
        response,
        design.frequency,
        scales=design.scales,
    )
    if known is not None:
        theta, h, converged = known.theta, known.h, True
    elif near is None:
        theta, h, converged = _likeliest(objective, objective.start(design.n_lags), None)
    else:
        earlier = dict(zip(near.terms.name, near.theta.tolist(), strict=True))
        start = response.new_tensor([earlier.get(name, 0.0) for name in design.terms.name])
        theta, h, converged = _likeliest(objective, start, near.h)
    mean = objective.mean(theta).view_as(response)
    regression = replace(objective, size=PowerLaw.size(h, mean)).linearised(theta, mean)
    return Solved(
        theta, h, levels, regression, PowerLaw.variance(h, mean), objective.background(theta), converged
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
    """Weighted least squares within runs, with instruments for the lags. h is each series' variance."""
    frequency = design.frequency
    centres = run_means(design.columns, frequency.unsqueeze(1), design.run_index)
    within = design.columns - centres[..., design.run_index]
    levels = run_means(design.response, frequency, design.run_index)
    residual = response = design.response - levels[:, design.run_index]
    instruments = Rows((_instruments(design, within).mT,))
    for _ in range(WEIGHTINGS):
        h = (residual.square() * frequency).sum(1, keepdim=True) / frequency.sum(1, keepdim=True)
        precision = (1 / h).nan_to_num(0.0, 0.0).expand_as(response)
        model = Linearised(Rows((within.mT,)), response, frequency, precision, instruments)
        regression = PooledRegression(model, design.term)
        residual = regression.residual(regression.theta)
    theta, h = (regression.theta, h.masked_fill(h == 0, 1.0)) if known is None else known[:2]
    levels = levels - apply(centres.mT, theta[design.term])
    return Solved(theta, h, levels, regression, h.expand_as(response), torch.ones_like(response), True)


def _instruments(design: SharedDesign, columns: Tensor) -> Tensor:
    """Instruments from earlier rows, which the lags need since each series has a level in each run."""
    used = design.frequency > 0
    n_runs = int(design.run_index.max()) + 1
    stretch = n_runs * torch.arange(len(used)).unsqueeze(1) + design.run_index
    n_lags = columns.shape[1] - design.n_covariates
    lags, covariates = columns.tensor_split([n_lags], 1)
    if design.leaps:  # A leap that stayed in the lags would swamp what their instruments say of the dynamics.
        lags = Linearised.of(covariates, design.response, design.frequency).regress().unexplained(lags)
    instruments = columns.clone()
    instruments[:, :n_lags].mT[used] = from_earlier_rows(lags.mT[used], stretch[used])
    return instruments


def _without_long_steps(unbounded: Tensor, theta: Tensor, design: SharedDesign) -> Tensor:
    """The `unbounded` estimate, but θ where it takes a step too long for a logarithm to be linear."""
    if design.exposure is None:
        return unbounded
    is_logarithm = torch.arange(len(theta)) >= len(theta) - design.n_covariates
    return theta.where(is_logarithm & ((unbounded - theta).abs() > LONGEST_LOG_STEP), unbounded)


def _with_odd_levels_free(solved: Solved) -> PooledRegression:
    """The regression with a level of its own for each series that departs from the shared mean.

    A missed link or a poor exposure moves a series' level, which its own lags would stand in for.
    """
    regression = solved.regression
    reach = solved.reach.unsqueeze(1)
    levels = Linearised.of(reach, regression.residual(solved.theta), regression.weight).regress()
    z = (levels.coef * (levels.gram[:, 0] * levels.model.n).sqrt()).abs().nan_to_num(0.0)
    odd = z > cutoff_among(z.new_tensor(len(reach)))
    odd[z.argmin()] = False  # One series must set the common level.
    if not odd.any():
        return regression
    model = regression.model
    levels = levels.model.regress(odd)
    slopes = Rows((levels.unexplained(model.slopes.read().mT).mT,))
    response = levels.unexplained(model.response.unsqueeze(1)).squeeze(1)
    return replace(regression, model=replace(model, slopes=slopes, response=response))
