"""Fit the shared mean to all series at once, with any links of single pairs beside it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.design.background.probe import Probe
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run, held
from torchsparse_ts.design.run_levels import from_earlier_rows, run_means
from torchsparse_ts.design.shared import SharedMean, Sharing
from torchsparse_ts.estimation.endemic import PRIOR_COUNT, Endemic
from torchsparse_ts.estimation.linearised import Linearised, Regression
from torchsparse_ts.estimation.sandwich import covariance, variances
from torchsparse_ts.estimation.select.automatic import cutoff_among
from torchsparse_ts.estimation.terms import Group, Terms
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.rows import Rows

COPIES = 8  # of the features
LONGEST_LOG_STEP = 1.0


class Known(NamedTuple):
    """A result to take as it is. Only counts have `levels` to be told; other series' follow from θ."""

    theta: Tensor
    h: Tensor
    levels: Tensor | None


@dataclass(frozen=True, eq=False)
class SharedFit:
    """θ holds the `links` (count, 2), each a target and a position among its lags, and then the `terms`.

    `model` is the regression linearised there, with the series end to end. `mean` and `variance` are (series,
    n), and so is `reach`, the change in the mean for a unit of covariate. Series other than counts have a
    `level` each, and their h is their variance.
    """

    shared: SharedMean
    terms: Terms
    links: Tensor
    level: Tensor
    theta: Tensor
    h: Tensor
    model: Linearised
    mean: Tensor
    variance: Tensor
    reach: Tensor
    converged: bool

    @classmethod
    def of(
        cls,
        sharing: Sharing,
        run: Run,
        links: Tensor | None = None,
        near: "SharedFit | None" = None,
        known: Known | None = None,
    ) -> "SharedFit":
        """A `near` fit, with the same terms but other links, gives the start. The result may also be `known`.

        A fit with no season is no start for one with it: its background may have vanished for good.
        """
        links, terms = torch.zeros(0, 2, dtype=torch.long) if links is None else links, sharing.terms(run)
        rows, count, size = slice(sharing.max_lag, None), len(run.series), len(links) + len(terms)
        require_memory(COPIES * run.values.numel() * size, f"A shared fit of {size:,} terms", links.device)
        frequency = (run.usable(sharing.max_lag) & ~sharing.lacking(run)).double()
        response, run = held(run.values)[rows].T, run.filled()
        windows = Lags(sharing.max_lag).windows(run)
        single = response.new_zeros(len(links), *response.shape)
        lag, source = links[:, 1] // count, links[:, 1] % count
        single[torch.arange(len(links)), links[:, 0]] = windows.T[
            (sharing.max_lag - 1 - lag) * count + source
        ]
        lags = torch.cat([single, sharing.lag_features(windows, run, rows)])
        data = lags, sharing.covariates(run, rows), response, frequency
        home = run.home[rows] * sharing.run_levels
        if sharing.counts:
            names = [*map(str, links.tolist()), *terms.name]
            level, means = response.new_zeros(count), run_means(response, frequency, home, PRIOR_COUNT)
            levels = means / run_means(response, frequency, 0 * home, PRIOR_COUNT)
            levels = levels if known is None or known.levels is None else known.levels
            theta, *rest = _counts(*data, sharing.exposure(run, rows) * levels[:, home], names, near, known)
        else:
            levels, theta, *rest = _measurements(*data, home, bool(run.jumps), known)
            level = (levels[:, home] * frequency).sum(1) / frequency.sum(1)
            levels = levels - level.unsqueeze(1)
        shared = SharedMean(sharing, theta[len(links) :], sharing.shares(run, rows)[:, -1], levels)
        return cls(shared, terms, links, level, theta, *rest)

    @cached_property
    def regression(self) -> Regression:
        """One step beyond θ with no bounds, so that intervals hold at a bound too."""
        fit = self._with_odd_levels_free().regress(torch.ones_like(self.theta, dtype=torch.bool))
        if not self.shared.sharing.counts:
            return fit
        # The background is the exponential of its terms, so a long step in them means nothing.
        step, is_logarithm = fit.coef - self.theta[fit.index], fit.index >= self._n_lags
        return replace(fit, coef=fit.coef - step * (is_logarithm & (step.abs() > LONGEST_LOG_STEP)))

    @property
    def _n_lags(self) -> int:
        sharing = self.shared.sharing
        return len(self.links) + len(sharing.kinds) * sharing.max_lag

    def _with_odd_levels_free(self) -> Linearised:
        """A missed link or a poor exposure moves a series' level, which its own lags would stand in for."""
        model, count = self.model, len(self.mean)
        pull = model.weight.view(count, -1) * self.reach
        information = (pull * self.reach).sum(1)
        residual = (model.response - model.slopes.times(self.theta)).view(count, -1)
        z = ((pull * residual).sum(1).abs() * (model.n / information).sqrt()).nan_to_num(0.0)
        odd = z > cutoff_among(z.new_tensor(count))
        odd[z.argmin()] = False  # One series must set the common level.
        if not odd.any():
            return model
        columns = torch.cat([model.slopes.read().T, model.response[None]]).unflatten(1, (count, -1))
        levels = ((columns * pull).sum(-1) / information).where(odd, 0.0)
        columns = columns.addcmul_(levels.unsqueeze(-1), self.reach, value=-1).flatten(1)
        return replace(model, slopes=Rows((columns[:-1].T,)), response=columns[-1])

    def stderr(self, cov_type: str = "hc3") -> Tensor:
        """Clustered by time. NaN for a term that the data cannot identify."""
        errors = self.regression.spread(variances(self.regression, cov_type).sqrt())
        return errors.where(self.regression.support, torch.nan)

    def contrasts(self, weights: Tensor, cov_type: str) -> tuple[Tensor, Tensor]:
        """The estimates and covariance of `weights` (q, terms) @ θ."""
        fit, weights = self.regression, pad(weights, (len(self.links), 0))
        unknown = ((weights != 0) & ~fit.support).any(1)
        slots = weights[:, fit.index].masked_fill(unknown.unsqueeze(1), torch.nan)
        return slots @ fit.coef, slots @ covariance(fit, cov_type) @ slots.T

    def probe_by_series(self) -> Probe:
        """For columns that differ by series. Each series is free to move the shared terms its own way."""
        model, count = self.model, len(self.mean)
        slopes = pad(model.slopes.read()[:, len(self.links) :], (0, 1), value=1.0).unflatten(0, (count, -1))
        response, frequency, precision = (
            part.view(count, -1) for part in (model.response, model.frequency, model.precision)
        )
        model = Linearised(Rows((slopes,)), response, frequency, precision)
        return Probe.regressing(model, torch.ones(count, slopes.shape[-1], dtype=torch.bool))

    def probe(self, without: Group | None = None) -> Probe:
        """For functions of time. Each time is one row, so that correlated series do not count many times."""
        model, count = self.model, len(self.mean)
        pull = model.weight.view(count, -1) * self.reach
        information = (pull * self.reach).sum(0)
        columns = torch.cat([model.slopes.read().T, self.reach.flatten()[None], model.response[None]])
        by_time = ((columns.view(len(columns), count, -1) * pull).sum(1) / information).nan_to_num(0.0)
        used = (information > 0).double()
        model = Linearised(Rows((by_time[:-1].T,)), by_time[-1], used, information.where(used > 0, 1.0))
        terms = (self.theta != 0) & torch.from_numpy(self.terms.group != without)
        return Probe.regressing(model, torch.cat([terms, torch.tensor([True])]))

    def outline(self, counts: Tensor) -> Probe:
        """Of the logarithm of the mean of `counts` (n, series), with no lags."""
        used = (self.model.frequency.view_as(self.mean) > 0).any(0).double()
        level, ones = (counts.nanmean(1) + 1 / counts.shape[1]).log().nan_to_num(0.0), torch.ones_like(used)
        return Probe.regressing(Linearised(Rows((ones[:, None],)), level, used, ones), torch.tensor([True]))


def _counts(
    lags: Tensor,
    covariates: Tensor,
    response: Tensor,
    frequency: Tensor,
    exposure: Tensor,
    names: list[str],
    near: SharedFit | None,
    known: Known | None,
) -> tuple:
    problem = Endemic(*(part.flatten(-2) for part in (lags, covariates, exposure, response, frequency)))
    if known:
        theta, h, converged = known.theta, known.h, True
    elif near is None:
        theta, h, converged = problem.fitted(problem.start())
    else:
        earlier = dict(
            zip([*map(str, near.links.tolist()), *near.terms.name], near.theta.tolist(), strict=True)
        )
        theta, h, converged = problem.fitted(
            response.new_tensor([earlier.get(name, 0) for name in names]), near.h
        )
    mean, slopes = problem.mean(theta), problem.slopes(theta)
    variance, working = PowerLaw.variance(h, mean), problem.response - mean + theta @ slopes
    model = Linearised(Rows((slopes.T,)), working, problem.frequency, 1 / variance, None, len(response))
    by_series = (part.view_as(response) for part in (mean, variance, problem.background(theta)))
    return theta, h, model, *by_series, converged


def _measurements(
    lags: Tensor,
    covariates: Tensor,
    response: Tensor,
    frequency: Tensor,
    home: Tensor,
    jumps: bool,
    known: Known | None,
) -> tuple:
    """Each series has a level in each `home`, so its lags need the instruments of `RunLevels`."""
    columns, share = torch.cat([lags, covariates, response[None]]), frequency / frequency.sum(1, keepdim=True)
    centres = run_means(columns, frequency, home)
    within, used = (columns - centres[..., home]).flatten(1).T, frequency.flatten() > 0
    groups = (centres.shape[-1] * torch.arange(len(response)).unsqueeze(1) + home).flatten()
    instruments = within[:, :-1].clone()
    own, fixed = within[used, : len(lags)], within[used, len(lags) : -1]
    if jumps:  # One that stayed in the lags would swamp what their instruments say of the dynamics.
        own = own - fixed @ torch.linalg.lstsq(fixed, own, driver="gelsd").solution
    instruments[used, : len(lags)] = from_earlier_rows(own, groups[used])
    residual, every = within[:, -1].view_as(response), torch.ones(len(columns) - 1, dtype=torch.bool)
    for _ in range(2):
        h = (residual.square() * share).sum(1, keepdim=True)
        precision = (1 / h).nan_to_num(0.0, 0.0).expand_as(response).flatten()
        weights = frequency.flatten(), precision, Rows((instruments,)), len(response)
        fit = Linearised(Rows((within[:, :-1],)), within[:, -1], *weights).regress(every)
        residual = fit.residual.view_as(response)
    theta, h = fit.theta, h.masked_fill(h == 0, 1.0)
    if known is not None:
        theta, h = known.theta, known.h
        residual = (within[:, -1] - within[:, :-1] @ theta).view_as(response)
    levels = centres[-1] - torch.tensordot(theta, centres[:-1], 1)
    by_series = response - residual, h.expand_as(response), torch.ones_like(response)
    return levels, theta, h, fit.model, *by_series, True
