"""What drives what: lagged links, straight or bent, and links within one step."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor
from torch.nn.functional import pad

from torchsparse_ts.blocks.basis import hinges
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.core.run import frequency_of
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.designs import design_of
from torchsparse_ts.estimation.engine import fit_design
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.select.groups import rough_p_value
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.links import same_time
from torchsparse_ts.links.explanations import Explanations
from torchsparse_ts.links.factors import HiddenFactors
from torchsparse_ts.links.group_tests import DOUBTFUL, Groups, group_tests
from torchsparse_ts.links.panel import Panel
from torchsparse_ts.links.same_time import Parents

KNOTS = 2  # for each lag
ROWS_PER_TERM = 20  # With fewer for each term of a source, bends are not looked for.
MANY_SERIES = 10, 25  # Over this span, it comes to be trusted that most pairs are unlinked.
BEYOND_MEDIAN = 0.6  # a p-value; the median pair needs all three Fs, since others are measured against it
CERTAIN = 1e-12  # a p-value, below which a rough one no longer tells two tests apart
NORMAL_MEDIAN = 0.6745  # of |z|
DECISIVE = 6.0  # The deviance that an edge's reverse must lose for the data to tell the two apart.


class Graph(NamedTuple):
    """Each is (target, source). The first two are the z of two-sided tests."""

    lagged: ndarray
    same_time: ndarray
    is_directed: ndarray


def graph_of(panel: Panel, n_lags: int, allowed: ndarray, n_factors: int | None, solver: str) -> Graph:
    """The graph of the links (target, source) that are `allowed`, beside so many factors, or those it finds.

    The `panel`'s first columns are `n_lags` lags of every series.
    """
    # Slow waves guard lagged links. They would only blur a river's or a brain's links within a step.
    guarded = _with_bends(panel, n_lags)
    unguarded = replace(guarded, past=panel.past[panel.n_waves :], n_waves=0)
    d = len(panel.responses)
    usable = _usable_columns(unguarded, allowed)
    offered = _offered(unguarded, usable, solver)
    alone = [frozenset[int]()] * d
    selected = Explanations(unguarded, offered, usable, [[]] * d).selected(alone)
    lagged, _ = _tests(guarded, n_lags, selected, alone)
    residuals = torch.cat(replace(unguarded, selected=selected).mapped(_weighted_residuals)).cpu()
    near = same_time.neighbours(residuals, solver)
    search = Explanations(unguarded, offered, usable, near)
    parents = same_time.causal_order(near, search.cost)
    given_parents, now = _tests(unguarded, n_lags, search.selected(parents), parents)
    # An edge must hold beside its target's other parents, and also beside all series and the factors.
    beyond = HiddenFactors.of(residuals, n_factors).beyond.numpy()
    now = _against_the_median(np.minimum(now, beyond), beyond) * allowed

    is_directed = np.ones((d, d), dtype=bool)
    for target, source in zip(*np.nonzero(now), strict=True):
        as_found = search.cost(target, parents[target]) + search.cost(source, parents[source])
        reverse = search.cost(target, parents[target] - {source}) + search.cost(
            source, parents[source] | {target}
        )
        is_directed[target, source] = is_directed[source, target] = reverse - as_found > DECISIVE
    # A lagged link must hold with the same-time parents and without: either alone can invent one.
    return Graph(np.fmin(lagged, given_parents), now, is_directed)


def _weighted_residuals(part: Panel) -> Tensor:
    fit, _ = part.reweighted()
    return fit.residual * fit.model.weight.sqrt()


def _with_bends(panel: Panel, n_lags: int) -> Panel:
    """The columns become the lags, their hinges, the covariates and functions of time, and the responses."""
    d, n = panel.responses.shape
    lags = panel.columns[0, : d * n_lags]
    bends = lags[:0]
    if ROWS_PER_TERM * (1 + KNOTS) * n_lags <= n:
        knots = lags.new_tensor(
            np.quantile(lags.cpu().numpy(), np.arange(1, KNOTS + 1) / (KNOTS + 1), axis=1)
        )
        bends = hinges(lags.T, knots).T
        bends = bends - bends.mean(1, keepdim=True)
        straight = lags.repeat(KNOTS, 1)
        slopes = ((bends * straight).sum(1) / straight.square().sum(1)).nan_to_num(0.0)
        bends -= straight * slopes.unsqueeze(1)
    others = ~panel.is_link
    now = panel.responses - panel.responses.mean(1, keepdim=True)
    n_links = len(lags) + len(bends)
    columns = torch.cat([lags, bends, panel.columns[0, others], now])
    return replace(
        panel,
        columns=columns[None],
        selected=pad(panel.selected[:, others], (n_links, d)),
        own=pad(panel.own[:, : len(lags)], (0, len(columns) - len(lags))),
        is_link=torch.arange(len(columns), device=panel.device) < n_links,
    )


def _usable_columns(panel: Panel, allowed: ndarray) -> ndarray:
    """(d, p): the lags, hinges and responses of the sources that each target is `allowed`."""
    d, p = panel.own.shape
    links = np.tile(allowed, int(panel.is_link.sum()) // d)
    return np.hstack([links, np.zeros((d, p - d - links.shape[1]), dtype=bool), allowed])


def _offered(panel: Panel, usable: ndarray, solver: str) -> ndarray:
    """(d, p): the `usable` links that the Dantzig selector finds for each series, beside its own past."""
    responses = panel.mapped(lambda part: part.regression(part.selected, part.used)[0].residual * part.used)
    links = panel.columns[0, panel.is_link]
    barred = torch.as_tensor(~usable[:, : len(links)], device=panel.device)
    terms = Terms.of([""] * len(links), device=panel.device)
    terms = replace(terms, kept=panel.own[:, : len(links)], barred=barred)
    options = Options(variance="constant", solver=solver)
    frequency = frequency_of(panel.used > 0)
    design = design_of(Rows((links.T,)), torch.cat(responses), terms, options, frequency=frequency)
    support = fit_design(design, Gaussian(), options).support
    return pad(support, (0, len(panel.is_link) - len(links))).cpu().numpy()


def _tests(panel: Panel, n_lags: int, selected: Tensor, parents: list[Parents]) -> tuple[ndarray, ndarray]:
    """The z (target, source) of the lagged links, and of the `parents`, given the `selected` columns."""
    d = len(parents)
    # Each source has its lags, and then its hinges.
    by_source = torch.arange(int(panel.is_link.sum()), device=panel.device).view(1, -1, d).mT
    lags = Groups(panel.columns, by_source[..., :n_lags])
    lags_and_hinges = Groups(panel.columns, by_source)
    has_bends = by_source.shape[-1] > n_lags
    others = 1 - torch.eye(d, device=panel.device)
    doubtful = (BEYOND_MEDIAN if d > MANY_SERIES[0] else DOUBTFUL) * others
    is_parent = torch.tensor([[source in own for source in range(d)] for own in parents], device=panel.device)

    def work(part: Panel) -> Tensor:
        """The tests (targets, 3, sources, 3) of straight links, of bent ones and of parents."""
        span = part.targets[:, 0]
        fit, slot = part.reweighted()
        straight = group_tests(fit, lags, slot, doubtful[span])
        bent = straight
        if has_bends:
            # The better test counts, so the bent one needs all three Fs only where it may be the better.
            statistic, count, freedom = straight.unbind(-1)
            to_beat = (
                rough_p_value(statistic * count, count, freedom).nan_to_num(1.0).clamp(CERTAIN, DOUBTFUL)
            )
            bent = group_tests(fit, lags_and_hinges, slot, to_beat * others[span])
        now = torch.zeros_like(straight)
        if is_parent[span].any():
            wanted = pad(is_parent[span], (len(panel.is_link) - d, 0))
            now[is_parent[span]] = part.single_tests(fit, slot, wanted)
        return torch.stack([straight, bent, now], 1)

    straight, bent, now = _z(torch.cat(replace(panel, selected=selected).mapped(work)).cpu().transpose(0, 1))
    either = straight
    if has_bends:  # Bonferroni's bound for the better of two tests
        log_tail = special.log_ndtr(-np.maximum(straight, bent)) + np.log(2)
        either = -special.ndtri_exp(np.minimum(log_tail, np.log(0.5)))
    return _against_the_median(either, straight), now


def _z(tests: Tensor) -> ndarray:
    """The |z| with the p-value of each F. Where that underflows, a larger one that keeps the order."""
    statistic, count, freedom = np.moveaxis(tests.nan_to_num(0.0).clamp_min(1e-12).numpy(), -1, 0)
    z = -special.ndtri(special.fdtrc(count, freedom, statistic) / 2)
    limit = -special.ndtri(np.finfo(float).tiny)
    return np.where(np.isfinite(z), z, limit + np.log1p(statistic * count)) * (count >= 1)


def _against_the_median(z: ndarray, typical: ndarray) -> ndarray:
    """Genomic control (Devlin and Roeder, 1999): what raises the `typical` z of most pairs is no link."""
    inflation = max(1.0, np.median(typical[~np.eye(len(z), dtype=bool)]) / NORMAL_MEDIAN)
    return z / inflation ** np.interp(len(z), MANY_SERIES, (0, 1))
