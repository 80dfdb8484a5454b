"""What drives what: lagged links, straight or bent, and links within one step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.basis import hinges
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.linalg.devices import CPU
from torchsparse_ts.linalg.nested import moved
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.links import same_time
from torchsparse_ts.links.group_tests import DOUBTFUL, SPANNED, Controlled
from torchsparse_ts.links.panel import Panel, single_tests
from torchsparse_ts.links.same_time import Parents

KNOTS = 2  # for each lag
ROWS_PER_TERM = 20  # With fewer for each term of a source, bends are not looked for.
LEAST_SERIES = 20  # from which most pairs are taken to be unlinked
BEYOND_MEDIAN = 0.6  # a p-value; the median pair needs all three Fs, since others are measured against it
NORMAL_MEDIAN = 0.6745  # of |z|
DECISIVE = 6.0  # The deviance that an edge's reverse must lose for the data to tell the two apart.


class Graph(NamedTuple):
    """Each is (target, source). The first two are the z of two-sided tests."""

    lagged: ndarray
    same_time: ndarray
    is_directed: ndarray


def graph_of(panel: Panel, n_lags: int, fdr: float, solver: str) -> Graph:
    """The `panel`'s first columns are `n_lags` lags of every series."""
    # Slow waves guard lagged links. They would only blur a river's or a brain's links within a step.
    guarded = _with_bends(panel, n_lags)
    search = _Regressions(replace(guarded, waves=panel.waves[:0]), n_lags, solver)
    d = len(panel.responses)
    alone = [frozenset[int]()] * d
    lagged, _ = search.tests(guarded, alone)
    residuals = torch.cat([fit.residual for _, fit, _ in search.panel.regressions(search.selected(alone))])
    residuals = residuals.cpu()
    parents = same_time.causal_order(same_time.neighbours(residuals, solver), search.cost)
    given_parents, now = search.tests(search.panel, parents)
    now = _against_the_median(now, _partial_z(residuals.numpy())) * same_time.beyond_a_factor(
        residuals.numpy(), fdr
    )

    is_directed = np.ones((d, d), dtype=bool)
    for target, source in zip(*np.nonzero(now), strict=True):
        as_found = search.cost(target, parents[target]) + search.cost(source, parents[source])
        reverse = search.cost(target, parents[target] - {source}) + search.cost(
            source, parents[source] | {target}
        )
        is_directed[target, source] = is_directed[source, target] = reverse - as_found > DECISIVE
    # A lagged link must hold with the same-time parents and without: either alone can invent one.
    return Graph(np.fmin(lagged, given_parents), now, is_directed)


def _with_bends(panel: Panel, n_lags: int) -> Panel:
    """The columns become the lags, their hinges, the covariates and functions of time, and the responses."""
    d, n = panel.responses.shape
    lags = panel.columns[: d * n_lags]
    bends = lags[:0]
    if ROWS_PER_TERM * (1 + KNOTS) * n_lags <= n:
        knots = lags.new_tensor(
            np.quantile(lags.cpu().numpy(), np.arange(1, KNOTS + 1) / (KNOTS + 1), axis=1)
        )
        bends = hinges(lags.T, knots).T
        bends = bends - bends.mean(1, keepdim=True)
        straight = lags.repeat(KNOTS, 1)
        bends -= straight * ((bends * straight).sum(1) / straight.square().sum(1)).nan_to_num(0.0).unsqueeze(
            1
        )
    others = ~panel.is_link
    now = panel.responses - panel.responses.mean(1, keepdim=True)
    n_links = len(lags) + len(bends)
    columns = torch.cat([lags, bends, panel.columns[others], now])
    return replace(
        panel,
        columns=columns,
        selected=pad(panel.selected[:, others], (n_links, d)),
        own=pad(panel.own[:, : len(lags)], (0, len(columns) - len(lags))),
        is_link=torch.arange(len(columns), device=panel.device) < n_links,
    )


@dataclass(frozen=True, eq=False)
class _Partialled:
    """One target's `used` rows, less their fit on the orthonormal `basis` of the terms that it keeps."""

    columns: ndarray
    used: ndarray
    basis: ndarray
    residual: ndarray
    known: dict[int, ndarray] = field(default_factory=dict)

    def rows(self, index: ndarray) -> ndarray:
        """The columns at `index`, and then the response, each of unit length."""
        if new := [column for column in index if column not in self.known]:
            columns = self.columns[new][:, self.used]
            left = columns - columns @ self.basis.T @ self.basis
            # What is left of a column that the kept terms span is rounding.
            left *= np.square(left).sum(1, keepdims=True) > SPANNED * np.square(columns).sum(1, keepdims=True)
            self.known.update(zip(new, _unit(left), strict=True))
        return np.stack([*(self.known[column] for column in index), _unit(self.residual)])


def _unit(rows: ndarray) -> ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-300)


@dataclass(frozen=True, eq=False)
class _Regressions:
    """Regressions of each series on selected links and on given same-time parents."""

    panel: Panel
    n_lags: int
    solver: str

    @property
    def d(self) -> int:
        return len(self.panel.responses)

    @cached_property
    def groups(self) -> Tensor:
        """Each source's lags, and then its hinges."""
        return torch.arange(int(self.panel.is_link.sum()), device=self.panel.device).view(-1, self.d).T

    @cached_property
    def on_host(self) -> Panel:
        """The search for an order is a long chain of small regressions, which a GPU would only slow."""
        return moved(self.panel, CPU)

    @cached_property
    def offered(self) -> ndarray:
        """(d, p): the links that the Dantzig selector finds for each series, beside its own past."""
        panel = self.panel
        responses = [
            Controlled(
                panel.responses[span],
                panel.beside(past, panel.own[span] | panel.selected[span])[0],
                panel.used[span],
            ).residual
            for span, past in panel.parts
        ]
        links = panel.columns[panel.is_link]
        terms = replace(Terms.of([""] * len(links), device=panel.device), kept=panel.own[:, : len(links)])
        options = Options(variance="constant", solver=self.solver)
        frequency = panel.used[0] if (panel.used == panel.used[0]).all() else panel.used
        design = design_of(Rows((links.T,)), torch.cat(responses), terms, options, frequency=frequency)
        support = fit_design(design, Gaussian(), options).support
        return pad(support, (0, len(panel.columns) - len(links))).cpu().numpy()

    @cached_property
    def beyond_kept(self) -> Callable[[int], _Partialled]:
        return cache(self._beyond_kept)

    @cached_property
    def fitted(self) -> Callable[[int, Parents], tuple[ndarray, float]]:
        """For a series and its parents: the columns that are left after pruning, and their cost."""
        return cache(self._fitted)

    def _beyond_kept(self, target: int) -> _Partialled:
        panel = self.panel
        span, past = next(part for part in panel.parts if target < part[0].stop)
        kept = panel.own[target] | panel.selected[target]
        controls, _ = panel.beside(past[target - span.start, None], kept[None])
        fit = Controlled(panel.responses[target, None], controls, panel.used[target, None])
        used = self.on_host.used[target].numpy() > 0
        basis = (fit.change[0] @ controls[0]).cpu().numpy()
        residual = fit.residual[0].cpu().numpy()
        return _Partialled(self.on_host.columns.numpy(), used, basis[:, used], residual[used])

    def _fitted(self, target: int, parents: Parents) -> tuple[ndarray, float]:
        # What a parent inherits from the past may have to be taken out again, or may no longer be needed.
        candidates = self.offered[[target, *parents]].any(0) & ~self.on_host.own[target].numpy()
        candidates[[parent - self.d for parent in parents]] = True
        index = np.flatnonzero(candidates)
        rows = self.beyond_kept(target).rows(index)
        n = rows.shape[1]
        penalty = np.log(n) + np.log(self.groups.numel())
        left, coef = same_time.pruned(rows @ rows.T, -1, np.arange(len(index)), n, penalty)
        residual = rows[-1] - coef @ rows[left]
        deviance = n * np.log(max(residual @ residual, 1e-300)) - 2 * n * same_time.negentropy(residual)
        return index[left], deviance + penalty * len(left)

    def cost(self, target: int, parents: Parents) -> float:
        """Up to a constant for each target."""
        return self.fitted(target, parents)[1]

    def selected(self, parents: list[Parents]) -> Tensor:
        mask = self.on_host.selected.clone()
        for target, own in enumerate(parents):
            mask[target, self.fitted(target, own)[0]] = True
        return mask.to(self.panel.device)

    def tests(self, panel: Panel, parents: list[Parents]) -> tuple[ndarray, ndarray]:
        """The z (target, source) of the lagged links, and of the `parents`."""
        columns = self.panel.columns
        d = self.d
        straight, bent, now = np.zeros((3, d, d))
        has_bends = self.groups.shape[1] > self.n_lags
        others = 1 - torch.eye(d, device=panel.device)
        doubtful = (BEYOND_MEDIAN if d >= LEAST_SERIES else DOUBTFUL) * others
        is_parent = torch.tensor([[source in own for source in range(d)] for own in parents])
        for span, fit, slot in panel.regressions(self.selected(parents)):
            straight[span] = _z(fit.tests(columns, slot, self.groups[None, :, : self.n_lags], doubtful[span]))
            if has_bends:
                bent[span] = _z(fit.tests(columns, slot, self.groups[None], DOUBTFUL * others[span]))
            if is_parent[span].any():
                wanted = pad(is_parent[span], (len(columns) - d, 0)).to(panel.device)
                now[span][is_parent[span].numpy()] = _z(single_tests(fit, columns, slot, wanted))
        either = straight
        if has_bends:  # Bonferroni's bound for the better of two tests
            either = -special.ndtri_exp(
                np.minimum(special.log_ndtr(-np.maximum(straight, bent)) + np.log(2), np.log(0.5))
            )
        return _against_the_median(either, straight), now


def _z(tests: Tensor) -> ndarray:
    """The |z| with the p-value of each F. Where that underflows, a larger one that keeps the order."""
    statistic, count, freedom = np.moveaxis(tests.nan_to_num(0.0).clamp_min(1e-12).cpu().numpy(), -1, 0)
    z = -special.ndtri(special.fdtrc(count, freedom, statistic) / 2)
    limit = -special.ndtri(np.finfo(float).tiny)
    return np.where(np.isfinite(z), z, limit + np.log1p(statistic * count)) * (count >= 1)


def _partial_z(residuals: ndarray) -> ndarray:
    precision = np.linalg.pinv(residuals @ residuals.T, hermitian=True)
    return np.abs(precision) * np.sqrt(
        residuals.shape[1] / np.outer(precision.diagonal(), precision.diagonal()).clip(1e-300)
    )


def _against_the_median(z: ndarray, typical: ndarray) -> ndarray:
    """Genomic control (Devlin and Roeder, 1999): what raises the `typical` z of most pairs is no link."""
    if len(z) < LEAST_SERIES:
        return z
    return z / max(1.0, np.median(typical[~np.eye(len(z), dtype=bool)]) / NORMAL_MEDIAN)
