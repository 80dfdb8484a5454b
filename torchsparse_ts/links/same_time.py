"""Links that act within one step: which series are neighbours, and which way each edge points."""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchsparse_ts.core.loss import TINY
from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.linalg.matrix import Dense
from torchsparse_ts.solvers.dantzig import solve

Parents = frozenset[int]
# What it costs to explain a series with these same-time parents: a deviance, with a penalty for each term.
Cost = Callable[[int, Parents], float]
MAX_SWEEPS = 5
TIED = 1e-6  # a difference in cost


def unit_rows(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=-1, eps=TINY)


def neighbours(residuals: Tensor, solver: str) -> list[list[int]]:
    """Of each of the `residuals` (d, n), those that predict it or that it predicts, given the others."""
    d, n = residuals.shape
    unit = unit_rows(residuals)
    correlation = unit @ unit.T
    own = torch.eye(d, dtype=torch.bool)
    lam = torch.where(own, torch.inf, correlation.new_tensor(n**-0.5))
    offered = solve(Dense(correlation), correlation, lam, solver, allowed=~own).theta.abs() > 0
    linked = np.zeros((d, d), dtype=bool)
    for target, candidates in enumerate(offered.numpy()):
        strongest = np.argsort(-np.abs(correlation[target].numpy()) * candidates)[
            : min(candidates.sum(), n // 4)
        ]
        kept, _ = pruned(correlation.numpy(), target, strongest, n, np.log(n))
        linked[target, kept] = True
    return [np.flatnonzero(row).tolist() for row in linked | linked.T]


def pruned(gram: ndarray, response: int, terms: ndarray, n: float, penalty: float) -> tuple[ndarray, ndarray]:
    """Drop the weakest of `terms` until each saves its `penalty` in deviance.

    `gram` has a unit diagonal. The result is the terms that are left, and their coefficients.
    """
    inverse = np.linalg.inv(gram[np.ix_(terms, terms)] + DEPENDENT * np.eye(len(terms)))
    coef = inverse @ gram[terms, response]
    squares = max(1 - coef @ gram[terms, response], DEPENDENT)
    is_left = np.ones(len(terms), dtype=bool)
    while is_left.any():
        rise = np.divide(coef**2, inverse.diagonal(), out=np.full(len(terms), np.inf), where=is_left)
        weakest = rise.argmin()
        if n * np.log1p(max(rise[weakest], 0) / squares) > penalty:
            break
        # One sweep of the inverse takes the term out.
        ratio = inverse[weakest] / inverse[weakest, weakest]
        squares += max(rise[weakest], 0)
        coef = coef - ratio * coef[weakest]
        inverse = inverse - np.outer(ratio, inverse[weakest])
        is_left[weakest] = False
    return terms[is_left], coef[is_left]


def negentropy(residual: ndarray) -> float:
    """How far from normal it is, by Hyvärinen's (1998) approximation. A cause is further than a mixture."""
    standard = (residual - residual.mean()) / max(residual.std(), TINY)
    log_cosh = (np.abs(standard) + np.log1p(np.exp(-2 * np.abs(standard)))).mean() - np.log(2)
    skew = (standard * np.exp(-(standard**2) / 2)).mean()
    return 79.047 * (log_cosh - 0.37457) ** 2 + 7.4129 * skew**2


def causal_order(near: list[list[int]], cost: Cost) -> list[Parents]:
    """The parents of each series in the order of least total cost.

    The search starts from how well their neighbours explain the series, and from the reverse of that, so that
    the order of the user's columns plays no part.
    """
    explained = [cost(series, frozenset()) - cost(series, frozenset(own)) for series, own in enumerate(near)]
    start = np.argsort(np.round(np.divide(explained, TIED)), stable=True).tolist()
    found = [_improved(order, near, cost) for order in (start, start[::-1])]
    return found[_first_least([_total(parents, cost) for parents in found])]


def _first_least(costs: list[float]) -> int:
    """The position of the least cost, or of the first among ties.

    Orders that differ only in pruned edges cost the same, and rounding must not choose among them.
    """
    return int(np.argmax(np.array(costs) <= min(costs) + TIED))


def _improved(order: list[int], near: list[list[int]], cost: Cost) -> list[Parents]:
    """By moving one series at a time, and by reversing one edge at a time."""
    for _ in range(MAX_SWEEPS):
        before = order
        for series in before:
            order = _best_place(series, order, near, cost)
        parents = _parents_in(order, near)
        total = _total(parents, cost)
        for child in before:
            for parent in sorted(parents[child], key=order.index):
                if parent not in parents[child]:  # An earlier reversal took this edge away.
                    continue
                turned = _tucked(child, parent, order, parents)
                its_parents = _parents_in(turned, near)
                its_total = _total(its_parents, cost)
                if its_total < total - TIED:
                    order, parents, total = turned, its_parents, its_total
        if order == before:
            break
    return parents


def _tucked(child: int, parent: int, order: list[int], parents: list[Parents]) -> list[int]:
    """The child and its ancestors move in front of the parent (Lam, Andrews and Ramsey, 2022)."""
    first = order.index(parent)
    last = order.index(child)
    between = order[first + 1 : last + 1]
    moving = {child}
    for series in reversed(between):
        if series in moving:
            moving |= parents[series]
    ahead = [series for series in between if series in moving]
    behind = [series for series in between if series not in moving]
    return [*order[:first], *ahead, parent, *behind, *order[last + 1 :]]


def _parents_in(order: list[int], near: list[list[int]]) -> list[Parents]:
    place = {series: number for number, series in enumerate(order)}
    return [
        frozenset(other for other in own if place[other] < place[series]) for series, own in enumerate(near)
    ]


def _total(parents: list[Parents], cost: Cost) -> float:
    return sum(cost(series, own) for series, own in enumerate(parents))


def _best_place(series: int, order: list[int], near: list[list[int]], cost: Cost) -> list[int]:
    """Only its place among its neighbours matters."""
    rest = [other for other in order if other != series]
    place = {other: number for number, other in enumerate(rest)}
    passed = sorted(near[series], key=place.__getitem__)
    totals = [cost(series, frozenset())]
    saved = 0.0
    for count, neighbour in enumerate(passed, 1):
        earlier = frozenset(
            other for other in near[neighbour] if other != series and place[other] < place[neighbour]
        )
        saved += cost(neighbour, earlier | {series}) - cost(neighbour, earlier)
        totals.append(cost(series, frozenset(passed[:count])) - saved)
    present = sum(place[neighbour] < order.index(series) for neighbour in passed)
    best = _first_least(totals)
    if totals[best] >= totals[present] - TIED:
        return order
    rest.insert(place[passed[best - 1]] + 1 if best else 0, series)
    return rest
