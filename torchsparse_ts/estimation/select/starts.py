"""A nonlinear fit from many starts, as one batch. The worst starts drop out in rounds."""

from dataclasses import replace

import torch
from torch import Tensor

from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.newton import CAUTIOUS, ROUGH, Descent, descended
from torchsparse_ts.estimation.objectives.score import WeightedScore
from torchsparse_ts.linalg.rows import Rows

# For each round: how many starts take part, on how many rows at most, and for how many steps.
ROUNDS = ((20, 250, 10), (6, 500, 12), (2, None, 30))
CHALLENGE = 8, 400, 8  # the one round of a law or a recursion
FEW_TERMS = 12  # Up to so many, that round also moves the terms that start at zero.
# Before those, so many starts move only the terms that are not kept.
N_STARTS, AMPLITUDE_ROWS, AMPLITUDE_STEPS = 64, 250, 2
ROWS_PER_TERM = 4  # A fit to fewer says nothing of how a start does on all.
# A round has fewer starts if its step would take more multiplications than this. One slope costs so many.
STEP_WORK, SLOPE_WORK = 6e7, 100
REDRAWN_SHARE = 0.6  # of the kept parameters of a start
JITTER = 0.1
# Many drifts fit as well with a sign flipped. The user's signs win unless others save this much deviance.
FLIP_PENALTY = 10.0


def affords_every_term(score: WeightedScore, theta: Tensor) -> bool:
    """If not, the Dantzig selector adds terms to the user's start."""
    return _step_work(score, theta) <= STEP_WORK


def _step_work(score: WeightedScore, theta: Tensor) -> int:
    p = theta.shape[-1]
    return score.features.n_rows * p * (p + SLOPE_WORK) * score.drift.companions


def best_start(score: WeightedScore, terms: Terms, theta: Tensor) -> Tensor:
    """The best θ that any start leads to, with every term in and those that are not kept shrunk."""
    n = score.features.n_rows
    p = theta.shape[-1]
    points = _starts(score, terms, theta, N_STARTS)
    if not terms.selects_inputs:
        # Until its amplitudes fit, a start's loss says little of its shapes, and their slopes point anywhere.
        some = on_rows(score, AMPLITUDE_ROWS, p)
        points = points[: _affordable(some, theta)]
        points = _best_first(descended(some, points, ~terms.kept, steps=AMPLITUDE_STEPS), terms, theta)
    every = ~terms.barred
    groups = terms.groups.to(theta.dtype)
    for count, rows, steps in ROUNDS:
        some = on_rows(score, rows or n, p)
        points = points[: min(count, _affordable(some, theta))]
        if len(points) > 1 or some.features.n_rows == n:
            found = descended(
                some, points, every, steps=steps, tolerance=ROUGH, damping=CAUTIOUS, shrunk=groups
            )
            points = _best_first(found, terms, theta)
    return points[0]


def challenged(score: WeightedScore, terms: Terms, fitted: Tensor, start: Tensor) -> Tensor:
    """The θ that was `fitted` from the user's `start`, or a clearly better one that another start leads to.

    A step of a law or a recursion costs many of a mean, so there is one round, on some of the rows.
    """
    count, rows, steps = CHALLENGE
    some = replace(on_rows(score, rows, start.shape[-1]), drift=score.drift.for_trials())
    free = ~terms.barred if start.shape[-1] <= FEW_TERMS else terms.kept | (start != 0)
    points = torch.cat([fitted[None], _starts(score, terms, start, count)[1:] * free])
    found = descended(some, points, free, steps=steps, tolerance=1.0, damping=CAUTIOUS)
    is_better = found.deviance.amin(0) < found.deviance[0] - FLIP_PENALTY
    if not is_better.any():
        return fitted
    rival = descended(score, _best_first(found, terms, start)[0], free, tolerance=ROUGH)
    return rival.theta.where(is_better & (rival.deviance < score.deviance(score.loss(fitted))), fitted)


def _affordable(score: WeightedScore, theta: Tensor) -> int:
    return max(1, int(STEP_WORK / _step_work(score, theta)))


def _best_first(found: Descent, terms: Terms, start: Tensor) -> Tensor:
    is_flipped = ((found.theta * start < 0) & terms.kept).any(-1, keepdim=True)
    order = (found.deviance + FLIP_PENALTY * is_flipped).argsort(dim=0, stable=True)
    return found.theta.gather(0, order.expand_as(found.theta))


def _starts(score: WeightedScore, terms: Terms, theta: Tensor, count: int) -> Tensor:
    """(count, ..., p), of which the first is the user's. Every problem of a batch has the same draws."""
    shape = (count, *[1] * (theta.ndim - 1), theta.shape[-1])
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(5, *shape, generator=generator, dtype=theta.dtype).to(theta.device)
    normal = torch.randn(shape, generator=generator, dtype=theta.dtype).to(theta.device)
    sizes = _sizes(score, theta.shape[:-1])
    if terms.selects_inputs:
        # A network's weights start as if its inputs had unit size.
        feature = torch.as_tensor(terms.feature, device=theta.device)
        spread = theta.square().mean(-1, keepdim=True).sqrt()
        starts = spread * normal / sizes[..., feature].where(feature >= 0, 1.0)
    else:
        # A threshold has the unit of some feature or of the response, and a rate the inverse of one.
        which = (uniform[0] * sizes.shape[-1]).long().expand(count, *theta.shape)
        unit = sizes.expand(count, *sizes.shape).gather(-1, which) ** (uniform[1] * 3 - 1).floor()
        drawn = unit * 10 ** (2 * uniform[2] - 1) * torch.where(theta == 0, normal.sign(), theta.sign())
        shapes = drawn.where(uniform[3] < REDRAWN_SHARE, theta)
        # Half of the starts forget the user's amplitudes, which may be far too large.
        amplitudes = theta * (uniform[4, ..., :1] < 0.5) + JITTER * normal / sizes.amax(
            -1, keepdim=True
        ).clamp_min(1)
        starts = shapes.where(terms.kept, amplitudes)
    return score.within_bounds(torch.cat([theta[None], starts[1:]]) * ~terms.barred)


def _sizes(score: WeightedScore, batch: torch.Size) -> Tensor:
    """The root mean square of each feature, and then of the response."""
    squares = score.features.total(lambda _, chunk: chunk.square().sum(-2)) / score.features.n_rows
    response = score.response.square().mean(-1, keepdim=True)
    sizes = torch.cat([squares.expand(*batch, -1), response.expand(*batch, -1)], -1).sqrt()
    return sizes.where(sizes > 0, 1.0)


def on_rows(score: WeightedScore, rows: int, n_terms: int) -> WeightedScore:
    """The score on so many `rows`: evenly spread ones, or the first if a state links them.

    A vector drift keeps all, since its outputs lie end to end.
    """
    n = score.features.n_rows
    rows = max(rows, ROWS_PER_TERM * n_terms)
    if n <= rows or score.drift.outputs > 1:
        return score
    picked = torch.arange(rows, device=score.response.device)
    if not (isinstance(score.drift, Recursion) and len(score.drift.first)):
        # Steps of the golden ratio cannot keep step with a season, as a fixed stride could.
        picked = (picked * (5**0.5 - 1) / 2 % 1 * n).long().sort().values

    def thinned(values: Tensor) -> Tensor:
        return values if values.shape[-1] == 1 else values[..., picked]

    features = score.features.with_sources(lambda part: thinned(part.mT).mT)
    return replace(
        score,
        features=Rows((features.read(),)),
        response=thinned(score.response.unflatten(-1, (-1, n))).flatten(-2),
        frequency=thinned(score.frequency),
        precision=thinned(score.precision),
        resolution=None if score.resolution is None else thinned(score.resolution),
        offset=None if score.offset is None else thinned(score.offset),
    )
