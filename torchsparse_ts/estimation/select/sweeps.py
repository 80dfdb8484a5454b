"""Grid searches for the parameters that no gradient can find: a threshold, and a period or a frequency."""

import torch
from torch import Tensor

from torchsparse_ts.core.drift import UserDrift
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.newton import ROUGH, descended
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.estimation.select.starts import FLIP_PENALTY, on_rows
from torchsparse_ts.linalg.rows import CHUNK_ELEMENTS

GRID_ROWS = 500
# Each side of a threshold keeps this share of the rows (Andrews, 1993). The other terms are refitted at
# the coarse quantiles, and the best fit then tries the fine ones.
TRIMMED, COARSE_QUANTILES, FINE_QUANTILES = 0.1, 17, 1024
# A period is sought within this many octaves of its start, on a grid with so many points for each row.
OCTAVES, POINTS_A_ROW, MOST_POINTS = 2, 4, 2**14
# Twice this relative change of a parameter moves a smooth drift twice as far, and one that oscillates less.
NUDGE, LEAST_GROWTH = 0.05, 1.5


def swept(score: WeightedScore, terms: Terms, theta: Tensor, start: Tensor) -> Tensor:
    """The fitted `theta`, or a better one after a search for each threshold and for each kept period."""
    assert isinstance(score.drift, UserDrift)
    for term in score.drift.thresholds:
        theta = _with_best_threshold(score, terms, theta, term)
    some = on_rows(score, GRID_ROWS, len(terms))
    is_shape = (terms.kept & (start != 0)).reshape(-1, len(terms)).all(0)
    for term in is_shape.nonzero()[:, 0].tolist():
        if term not in score.drift.thresholds and _oscillates(some, theta, term, start[..., term]):
            theta = _with_best_period(score, terms, theta, start, term)
    return theta


def _with_best_period(score: WeightedScore, terms: Terms, theta: Tensor, start: Tensor, term: int) -> Tensor:
    """θ with the `term` at the best point of a grid around its `start`, unless `theta` is clearly better."""
    some = on_rows(score, GRID_ROWS, len(terms))
    count = min(POINTS_A_ROW * score.features.n_rows, MOST_POINTS)
    grid = _times(start[..., term], torch.logspace(-OCTAVES, OCTAVES, count, base=2))
    extremes = []
    # Fitted lags imitate a cycle and so hide it, which the user's start does not.
    for others in (theta, start.expand_as(theta)):
        points = score.within_bounds(_with(others, term, grid))
        losses = _losses(some, points)
        # The worst point may be the best one with the sign of its amplitude reversed.
        extremes += [_least(points, losses), _least(points, -losses)]
    best = _best_descent(score, terms, torch.stack(extremes))
    # A period far from the grid may be an alias of one on it.
    is_worse = score.deviance(score.loss(best)) > score.deviance(score.loss(theta)) + FLIP_PENALTY
    return theta.where(is_worse, best)


def _with_best_threshold(score: WeightedScore, terms: Terms, theta: Tensor, term: int) -> Tensor:
    """θ with the threshold `term` at the quantile of its variable that fits best, as in Chan (1993)."""
    some = on_rows(score, GRID_ROWS, len(terms))
    theta = _best_descent(score, terms, theta[None])
    # A row flips where the threshold passes its variable, whichever feature that may be.
    values = some.features.read().nan_to_num(0.0).unique()
    values = values[:: max(1, len(values) // MOST_POINTS)]
    points = _with(theta, term, _times(torch.ones_like(theta[..., term]), values))
    lowest = some.mean(points[0])
    flipped = torch.cat([(some.mean(part) != lowest).sum(-1) for part in _parts(some, points)])
    passed = flipped.cummax(0).values.movedim(0, -1)

    def quantiles(count: int) -> Tensor:
        shares = torch.linspace(TRIMMED, 1 - TRIMMED, count).to(theta)
        places = torch.searchsorted(passed.contiguous(), (shares * passed[..., -1:]).long())
        return score.within_bounds(_with(theta, term, values[places].movedim(-1, 0)))

    theta = _best_descent(score, terms, quantiles(COARSE_QUANTILES))
    points = quantiles(FINE_QUANTILES)
    return _best_descent(score, terms, _least(points, _losses(score, points))[None])


def _oscillates(score: WeightedScore, theta: Tensor, term: int, value: Tensor) -> bool:
    """Whether the drift stops moving away as the `term` moves a little from its `value`."""
    means = score.trial_mean(_with(theta, term, _times(value, 1 + NUDGE * torch.arange(3))))
    near, far = (means[1:] - means[0]).norm(dim=-1)
    return bool((far < LEAST_GROWTH * near).any())


def _best_descent(score: WeightedScore, terms: Terms, points: Tensor) -> Tensor:
    """The best θ that any of the `points` (m, ..., p) leads to, with the terms that are not kept shrunk."""
    found = descended(score, points, ~terms.barred, tolerance=ROUGH, shrunk=terms.groups.to(points.dtype))
    return _least(found.theta, found.deviance)


def _times(values: Tensor, factors: Tensor) -> Tensor:
    """Each of the `factors` (m,) times the `values` (...), as (m, ...)."""
    return (values.unsqueeze(-1) * factors.to(values)).movedim(-1, 0)


def _with(theta: Tensor, term: int, values: Tensor) -> Tensor:
    """A copy of `theta` (..., p) for each of the `values` (m, ...) of one `term`."""
    points = theta.expand(len(values), *theta.shape).clone()
    points[..., term] = values
    return points


def _parts(score: WeightedScore, points: Tensor) -> tuple[Tensor, ...]:
    return points.split(max(1, CHUNK_ELEMENTS // (score.features.n_rows * points[0].numel())))


def _losses(score: WeightedScore, points: Tensor) -> Tensor:
    return torch.cat([score.loss(part) for part in _parts(score, points)])


def _least(points: Tensor, losses: Tensor) -> Tensor:
    """For each problem, the one of the `points` (m, ..., p) with the least of the `losses` (m, ..., 1)."""
    return points.take_along_dim(losses.nan_to_num(torch.inf).argmin(0, keepdim=True), 0)[0]
