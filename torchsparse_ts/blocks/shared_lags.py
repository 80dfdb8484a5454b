"""A mean whose coefficients all series share: on their own lags, their neighbours', and the total's."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.lags import Lags
from torchsparse_ts.core.run import RowIndex, Run, held
from torchsparse_ts.core.terms import Group, Terms
from torchsparse_ts.estimation.shared_fit import SharedDesign
from torchsparse_ts.linalg.checks import require_memory
from torchsparse_ts.linalg.devices import CPU

ROUNDING = 1e-12
COPIES = 8  # of the features


def mean_term(covariate: str) -> str:
    return f"{covariate}, mean of all series"


@dataclass(frozen=True, eq=False)
class Sharing:
    """The rows of `neighbours` (target, source) sum to 1, or to 0 for a series that has none.

    For `counts`, a series gets its exposure's share of the total, and a background of exposure times the
    exponential of its covariates. Other series get the mean of all, and add their covariates. A covariate
    that differs by series has a column "name[series]" for each. With `run_levels`, each series has a level in
    each run. The `compared` covariates have their mean over the series beside them, which takes up whatever
    moves all series at once (Mundlak, 1978).
    """

    max_lag: int
    neighbours: Tensor | None
    counts: bool
    run_levels: bool = False
    compared: tuple[str, ...] = ()

    @property
    def kinds(self) -> list[str]:
        return ["own", *["neighbours"] * (self.neighbours is not None), "total" if self.counts else "mean"]

    def comparing(self, run: Run) -> "Sharing":
        """With each covariate compared that differs by series, and whose mean over them changes in time."""
        compared = []
        for name, values in zip(self.layout(run), self.covariates(run, slice(None)), strict=False):
            mean = values.nanmean(0)
            in_time = (mean - mean.nanmean()).abs().nansum()
            across_series = (values - mean).abs().nansum()
            if min(in_time, across_series) > ROUNDING * values.abs().nansum():
                compared.append(name)
        return replace(self, compared=tuple(compared))

    def design(self, run: Run, links: Tensor, cov_type: str) -> SharedDesign:
        """Each of the `links` (count, 2) is a target, and a position among its lags."""
        terms = Terms.of([f"link {pair}" for pair in links.tolist()], Group.BACKGROUND) + self.terms(run)
        widest = len(terms) - len(links) + int(links[:, 0].bincount(minlength=1).max())
        require_memory(COPIES * run.values.numel() * widest, f"A shared fit of {len(terms):,} terms", CPU)
        rows = slice(self.max_lag, None)
        frequency = (run.usable(self.max_lag) & ~self.lacking(run)).double()
        response = held(run.values)[rows].T
        run = run.filled()
        windows = Lags(self.max_lag).windows(run)
        n_series = len(run.series)
        position = links[:, 1]
        in_window = (self.max_lag - 1 - position // n_series) * n_series + position % n_series
        return SharedDesign(
            terms=terms,
            links=links,
            link_columns=windows.T[in_window],
            lags=self.lag_features(windows, run, rows),
            covariates=self.covariates(run, rows),
            response=response,
            frequency=frequency,
            exposure=self.exposure(run, rows) if self.counts else None,
            run_index=run.run_index[rows] * self.run_levels,
            leaps=bool(run.jumps),
            cov_type=cov_type,
        )

    def terms(self, run: Run) -> Terms:
        """The lags, by kind; the covariates; and for counts the background's level."""
        names = [f"{kind} lag {lag + 1}" for kind in self.kinds for lag in range(self.max_lag)]
        terms = Terms.of(names, positive=self.counts)
        layout = self.layout(run)
        for name, columns in layout.items():
            terms += Terms.of([name], run.covariate_terms.group[columns[0]])
        terms += Terms.of([mean_term(name) for name in self.compared], Group.BACKGROUND)
        return terms + Terms.of(["log background"] * self.counts, Group.INTERCEPT)

    @staticmethod
    def layout(run: Run) -> dict[str, list[int]]:
        """For each covariate, the column that each series has."""
        where = {name: column for column, name in enumerate(run.covariate_terms.name)}
        ending = f"[{run.series[0]}]"
        layout = {}
        for stem in [name.removesuffix(ending) for name in where if name.endswith(ending)]:
            if all(f"{stem}[{series}]" in where for series in run.series):
                layout[stem] = [where.pop(f"{stem}[{series}]") for series in run.series]
        return layout | {name: [column] * len(run.series) for name, column in where.items()}

    def lag_features(self, windows: Tensor, run: Run, rows: RowIndex) -> Tensor:
        """(kinds × lags, series, n)."""
        own = windows.unflatten(1, (self.max_lag, -1)).flip(1).permute(1, 2, 0)
        near = [] if self.neighbours is None else [self.neighbours @ own]
        return torch.cat([own, *near, own.sum(1, keepdim=True) * self.shares(run, rows)])

    def covariates(self, run: Run, rows: RowIndex) -> Tensor:
        """(covariates, series or 1, n or 1), which for counts end with ones."""
        columns = torch.tensor(list(self.layout(run).values()), dtype=torch.long).view(-1, len(run.series))
        if (columns == columns[:, :1]).all():
            columns = columns[:, :1]
        values = run.covariates[rows].T[columns]
        names = list(self.layout(run))
        means = values[[names.index(name) for name in self.compared]].nanmean(1, keepdim=True)
        ones = values.new_ones(int(self.counts), *values.shape[1:])
        return torch.cat([values, means.expand(-1, *values.shape[1:]), ones])

    def shares(self, run: Run, rows: RowIndex) -> Tensor:
        exposure = self.exposure(run, rows)
        return exposure / exposure.sum(0)

    def exposure(self, run: Run, rows: RowIndex) -> Tensor:
        return torch.ones_like(run.values[rows].T) if run.exposure is None else run.exposure[rows].T

    def lacking(self, run: Run) -> Tensor:
        """(series, time): whether a target's own lags or covariates are missing. Others are filled in."""
        own = run.values[:-1].isnan().unfold(0, self.max_lag, 1).any(-1).T
        return own | self.covariates(run, slice(self.max_lag, None)).isnan().any(0)


@dataclass(frozen=True, eq=False)
class SharedMean:
    """θ follows `Sharing.terms`. `shares` (series,) are the last fitted ones.

    `levels` (series, runs or 1) multiply the background of counts, and add to the mean of other series.
    """

    sharing: Sharing
    theta: Tensor
    shares: Tensor
    levels: Tensor

    def at(self, windows: Tensor, run: Run, rows: RowIndex) -> Tensor:
        """(series, n)."""
        lags = self.sharing.lag_features(windows, run, rows)
        return torch.tensordot(self.theta[: len(lags)], lags, 1) + self.background(run, rows)

    def background(self, run: Run, rows: RowIndex) -> Tensor:
        """What the lags do not explain, (series, n or 1)."""
        covariates = self.sharing.covariates(run, rows)
        linear = torch.tensordot(self.theta[len(self.theta) - len(covariates) :], covariates, 1)
        levels = self.levels[:, run.run_index[rows] * self.sharing.run_levels]
        if self.sharing.counts:
            return self.sharing.exposure(run, rows) * levels * linear.exp()
        return linear + levels

    def feedback(self) -> np.ndarray:
        """(lag, target, source)."""
        count = len(self.shares)
        sharing = self.sharing
        near = [] if sharing.neighbours is None else [sharing.neighbours]
        patterns = torch.stack([torch.eye(count).double(), *near, self.shares.unsqueeze(1).expand(-1, count)])
        lags = self.theta[: len(patterns) * sharing.max_lag].view(len(patterns), -1)
        return torch.tensordot(lags.T, patterns, 1).numpy()
