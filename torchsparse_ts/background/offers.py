"""The groups of background terms that are worth a test."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.evidence import WANDER, threshold
from torchsparse_ts.background.scans import step_gains
from torchsparse_ts.background.season_offers import cycle_offers, periods, season_offers
from torchsparse_ts.background.setting import Offer, Setting
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.factors import KEPT_LAGS
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.blocks.shift import Shift
from torchsparse_ts.blocks.trend import Trend
from torchsparse_ts.core.within_runs import earlier_means, recent_means
from torchsparse_ts.estimation.probe import Probe

JUMP = 4.0  # standard deviations of the first residual at a new level
# Needless levels of runs only widen the intervals, and missed ones bias the lags, so this test is lenient.
LEVELS_THRESHOLD = 3.0
LEAST_THIRD, MOST_STEADINESS = 10, 100  # rows that give a slope; and the most that it lengthens a trend
FORGETTING = 0.4  # the weight of the latest row in a recent mean


def _steadiness(setting: Setting) -> float:
    """How many times the usual a trend will last: the more, the less its thirds differ in slope."""
    if setting.run is None or len(setting.position) < 3 * LEAST_THIRD:
        return 1.0
    # Each third's least-squares slope is a weighted sum of the rows.
    weights = np.zeros((3, len(setting.position)))
    for own, rows in zip(weights, np.array_split(setting.position.argsort(), 3), strict=True):
        centred = setting.position[rows] - setting.position[rows].mean()
        own[rows] = centred / max(centred @ centred, 1e-300)
    values = setting.values[setting.memory :]
    slopes = (values.new_tensor(weights) @ values).cpu().numpy()
    agreement = np.abs(slopes.mean(0)) / np.ptp(slopes, axis=0).clip(1e-300)
    return float(np.clip(np.median(agreement), 1, MOST_STEADINESS))


def offers(probe: Probe, setting: Setting, found: Background) -> Iterator[Offer]:
    if setting.in_time:
        trend = Trend(setting.position.min(), setting.position.max())
        yield setting.offer(replace(trend, reach=trend.reach * _steadiness(setting)), threshold(1), WANDER)
        yield from _shifts(probe, setting)
        for period in periods(probe, setting, found.of_kind(Season)):
            yield from season_offers(probe, setting, *period)
        yield from cycle_offers(probe, setting)
    if setting.run and setting.run_levels and not found.run_levels:
        # If runs differ in level, the mean of a run so far predicts its next value. So it does where a slow
        # path is seen through noise, but then no better than recent values.
        values = setting.values - setting.values.mean(0)
        run_index = setting.run.run_index.to(setting.device)
        columns, rival = (
            means[setting.memory :].T.unsqueeze(1).contiguous()
            for means in (earlier_means(values, run_index), recent_means(values, run_index, FORGETTING))
        )
        yield Offer(
            columns, LEVELS_THRESHOLD, lambda old, _: replace(old, run_levels=True), 0.0, "all", rival
        )
    if setting.factors and (weights := setting.factor(found.n_factors)) is not None:
        scores = (setting.values - setting.values.mean(0)) @ weights
        memory = setting.memory
        columns = torch.stack([scores[memory - lag : -lag] for lag in range(1, 1 + min(memory, KEPT_LAGS))])
        loadings = weights.cpu()
        yield Offer(
            columns, threshold(1), lambda old, _: old.with_factor(loadings), scope="all", replaces_links=True
        )


def _shifts(probe: Probe, setting: Setting) -> Iterator[Offer]:
    """The step that serves all targets best, and the best of each."""
    gains = step_gains(probe, setting.grid)
    grid = setting.grid
    position = setting.position
    cost = threshold(grid.size)
    best, cells = gains.max(1)
    if best.max() <= WANDER:
        return
    shared = gains.sub_(WANDER).clamp_min_(0).sum(0)
    times = np.unique(position)
    edges = grid.first + (np.append(cells.cpu(), int(shared.argmax())) + 0.5) * grid.width
    *own, common = times[times.searchsorted(edges).clip(max=len(times) - 1)]

    positions = probe.root.new_tensor(position)

    def jumps(starts: np.ndarray) -> Tensor | None:
        """(d, 1, n): the row at which a target leaps to its new level, whose lags are still at the old."""
        rows = (positions == positions.new_tensor(starts).unsqueeze(1)) & (probe.residual.abs() > JUMP)
        return rows.unsqueeze(1).double() if setting.memory and rows.any() else None

    leaps = jumps(np.array([common]))
    own_leaps = jumps(np.array(own))
    yield replace(setting.offer(Shift(common, leaps is not None), cost, WANDER), excused=leaps)

    def added(found: Background, targets: np.ndarray) -> Background:
        for time in np.unique(np.array(own)[targets]):
            chosen = targets & (own == time)
            found = found.with_part(
                Shift(time, own_leaps is not None and bool(own_leaps[chosen].any())), chosen
            )
        return found

    if len(own) > 1 and float(probe.ratio(best.unsqueeze(1)).max()) > cost + WANDER:
        is_before = positions < positions.new_tensor(own).unsqueeze(1)
        columns = (is_before & (best > 0).unsqueeze(1)).unsqueeze(1)
        yield Offer(columns.double(), cost, added, WANDER, "each", excused=own_leaps)
