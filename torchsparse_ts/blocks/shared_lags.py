"""A mean whose coefficients all series share: on their own lags, their neighbours', and the total's."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchsparse_ts.blocks.block import Block
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.past import Past
from torchsparse_ts.core.run import Run, held
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.shared_fit import SharedDesign
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.rows import Rows

ROUNDING = 1e-12
COPIES = 8  # of the features


def mean_term(covariate: str) -> str:
    return f"{covariate}, mean of all series"


@dataclass(frozen=True, eq=False)
class Sharing(Block):
    """The terms that all series share. Their columns differ by series, and so are (series, n, terms).

    The rows of `neighbours` (target, source) sum to 1, or to 0 for a series that has none.

    For `counts`, a series gets its exposure's share of the total, and a background of exposure times the
    exponential of its covariates. Other series get the mean of all, and add their covariates. A covariate
    that differs by series has a column "name[series]" for each. With `run_levels`, each series has a level in
    each run. The `compared` covariates have their mean over the series beside them, which takes up whatever
    moves all series at once (Mundlak, 1978). The `scaling` covariates, which are the same for all series,
    multiply the whole mean of counts and not only its background.
    """

    max_lag: int
    neighbours: Tensor | None
    counts: bool
    run_levels: bool = False
    compared: tuple[str, ...] = ()
    scaling: tuple[str, ...] = ()

    @property
    def kinds(self) -> list[str]:
        return ["own", *["neighbours"] * (self.neighbours is not None), "total" if self.counts else "mean"]

    def comparing(self, run: Run) -> "Sharing":
        """With each covariate compared that differs by series, and whose mean over them changes in time."""
        compared = []
        for name, values in zip(self.layout(run), self.covariates(Past.of(run, self.max_lag)), strict=False):
            mean = values.nanmean(0)
            in_time = (mean - mean.nanmean()).abs().nansum()
            across_series = (values - mean).abs().nansum()
            if min(in_time, across_series) > ROUNDING * values.abs().nansum():
                compared.append(name)
        return replace(self, compared=tuple(compared))

    def design(self, run: Run, links: Tensor, cov_type: str) -> SharedDesign:
        """The shared terms beside single `links` (count, 2), each a target and a position among its lags."""
        past = Past.of(run.filled(), self.max_lag)
        shared = self.terms(past)
        terms = Terms.of([f"link {pair}" for pair in links.tolist()], Group.BACKGROUND) + shared
        targets, positions = links.T
        width = int(targets.bincount(minlength=1).max())
        what = f"A shared fit of {len(terms):,} terms"
        require_memory(COPIES * run.values.numel() * (width + len(shared)), what, CPU)
        # Each link takes its target's next slot. A spare slot holds zeros, so it may name any term.
        slots = one_hot(targets, len(run.series)).cumsum(0)[torch.arange(len(links)), targets] - 1
        columns = pad(self.columns(past).mT, (0, 0, width, 0))
        columns[targets, slots] = past.lags.T[positions]
        term = torch.arange(len(links) - width, len(terms)).repeat(len(run.series), 1)
        term[targets, slots] = torch.arange(len(links))
        n_lags = len(self.kinds) * self.max_lag
        return SharedDesign(
            terms=terms,
            links=links,
            columns=columns,
            term=term,
            n_lags=n_lags,
            n_covariates=len(shared) - n_lags,
            response=held(run.values)[self.max_lag :].T,
            frequency=(run.usable(self.max_lag) & ~self.lacking(run)).double(),
            exposure=past.exposure.T if self.counts else None,
            scales=torch.from_numpy(np.isin(shared.name[n_lags:], self.scaling)).double(),
            run_index=past.run_index[:, 0] * self.run_levels,
            leaps=bool(run.jumps),
            cov_type=cov_type,
        )

    def columns(self, past: Past) -> Tensor:
        lags = self.lag_features(past)
        return torch.cat([lags, self.covariates(past).expand(-1, *lags.shape[1:])]).permute(1, 2, 0)

    def terms(self, past: Past | Run) -> Terms:
        """The lags, by kind; the covariates; and for counts the background's level."""
        names = [f"{kind} lag {lag + 1}" for kind in self.kinds for lag in range(self.max_lag)]
        terms = Terms.of(names, positive=self.counts)
        for name, columns in self.layout(past).items():
            terms += Terms.of([name], past.covariate_terms.group[columns[0]])
        terms += Terms.of([mean_term(name) for name in self.compared], Group.BACKGROUND)
        return terms + Terms.of(["log background"] * self.counts, Group.INTERCEPT)

    @staticmethod
    def layout(run: Past | Run) -> dict[str, list[int]]:
        """For each covariate, the column that each series has."""
        where = {name: column for column, name in enumerate(run.covariate_terms.name)}
        ending = f"[{run.series[0]}]"
        layout = {}
        for stem in [name.removesuffix(ending) for name in where if name.endswith(ending)]:
            if all(f"{stem}[{series}]" in where for series in run.series):
                layout[stem] = [where.pop(f"{stem}[{series}]") for series in run.series]
        return layout | {name: [column] * len(run.series) for name, column in where.items()}

    def lag_features(self, past: Past) -> Tensor:
        """The own lags, any neighbours' mean, and a share of the total: (kinds × lags, series, n)."""
        own = past.lags.T.unflatten(0, (self.max_lag, -1))
        near = [] if self.neighbours is None else [self.neighbours.to(own.device) @ own]
        return torch.cat([own, *near, own.sum(1, keepdim=True) * shares(past)])

    def covariates(self, past: Past) -> Tensor:
        """The covariates (count, series or 1, n or 1), which for counts end with ones."""
        layout = self.layout(past)
        columns = torch.tensor(list(layout.values()), dtype=torch.long).view(-1, len(past.series))
        if (columns == columns[:, :1]).all():
            columns = columns[:, :1]
        values = past.covariates.T[columns]
        means = values[[list(layout).index(name) for name in self.compared]].nanmean(1, keepdim=True)
        ones = values.new_ones(int(self.counts), *values.shape[1:])
        return torch.cat([values, means.expand(-1, *values.shape[1:]), ones])

    def lacking(self, run: Run) -> Tensor:
        """(series, time): whether a target's own lags or covariates are missing. Others are filled in."""
        own = run.values[:-1].isnan().unfold(0, self.max_lag, 1).any(-1).T
        return own | self.covariates(Past.of(run, self.max_lag)).isnan().any(0)


def shares(past: Past) -> Tensor:
    """Each series' share of the exposure, (series, n or 1)."""
    exposure = past.exposure.T.expand(len(past.series), -1)
    return exposure / exposure.sum(0)


@dataclass(frozen=True, eq=False)
class SharedMean(Blocks):
    """The lags of single pairs, whose offset is the mean that all series share.

    `theta` follows `Sharing.terms`, and `shares` (series,) are the last fitted ones. `levels` (series, runs
    or 1) multiply the background of counts, and add to the mean of other series.
    """

    sharing: Sharing
    theta: Tensor
    shares: Tensor
    levels: Tensor
    log_ratios: (
        Tensor  # on the user's covariates: the coefficients of those that scale the whole mean, else 0
    )

    def columns(self, past: Past) -> Tensor:
        return past.lags * self._ratio(past)

    def features(self, past: Past) -> Rows:
        return past.rows(self.columns)

    def _ratio(self, past: Past) -> Tensor:
        """The factor (n or 1, 1) by which the scaling covariates multiply the whole mean."""
        given = past.covariates[:, : len(self.log_ratios)].nan_to_num(0.0)
        return (given @ self.log_ratios.to(given.device)).exp().unsqueeze(1)

    def offset(self, past: Past) -> Tensor:
        """The shared mean, (series, n)."""
        lags = self.sharing.lag_features(past)
        on_lags, on_covariates = self.theta.tensor_split([len(lags)])
        background = torch.tensordot(on_covariates, self.sharing.covariates(past), 1)
        levels = self.levels[:, past.run_index[:, 0] * self.sharing.run_levels]
        background = (
            past.exposure.T * levels * background.exp() if self.sharing.counts else background + levels
        )
        return torch.tensordot(on_lags, lags, 1) * self._ratio(past).T + background

    def feedback(self) -> np.ndarray:
        """The shared coefficients as a VAR's, (lag, target, source)."""
        count = len(self.shares)
        sharing = self.sharing
        near = [] if sharing.neighbours is None else [sharing.neighbours]
        patterns = torch.stack([torch.eye(count).double(), *near, self.shares.unsqueeze(1).expand(-1, count)])
        lags = self.theta[: len(patterns) * sharing.max_lag].view(len(patterns), -1)
        return torch.tensordot(lags.T, patterns, 1).numpy()
