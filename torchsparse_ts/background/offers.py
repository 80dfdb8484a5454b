"""The trials of a trend, shifts, levels of runs and a factor."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from torchsparse_ts.background.evidence import WANDER, threshold
from torchsparse_ts.background.scans import step_gains
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.background.trial import Trial
from torchsparse_ts.blocks.factors import KEPT_LAGS
from torchsparse_ts.blocks.shift import Shift
from torchsparse_ts.blocks.trend import Trend
from torchsparse_ts.core.within_runs import earlier_means, recent_means
from torchsparse_ts.estimation.probe import Probe

JUMP = 4.0  # standard deviations of the first residual at a new level
# Needless levels of runs only widen the intervals, and missed ones bias the lags, so this test is lenient.
LEVELS_THRESHOLD = 3.0
RIVAL_MARGIN = 4.0  # by which recent means must beat a run's mean. In short runs the two are nearly the same.
LEAST_THIRD, MOST_STEADINESS = 10, 100  # rows that give a slope; and the most that it lengthens a trend
FORGETTING = 0.4  # the weight of the latest row in a recent mean


def trend_trial(probe: Probe, setting: Setting) -> Trial:
    """The trial of a straight line, which lasts the longer in forecasts, the steadier it has been."""
    trend = Trend(setting.position.min(), setting.position.max())
    added = probe.adding(torch.from_numpy(trend.at(setting.position)["trend"])[None, None], "trend")
    reach = trend.reach * np.broadcast_to(_steadiness(setting), len(probe.residual))
    return Trial(added, threshold(1), lambda target: replace(trend, reach=reach[target]), allowance=WANDER)


def _steadiness(setting: Setting) -> ndarray | float:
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
    return np.clip(agreement if setting.apart else np.median(agreement), 1, MOST_STEADINESS)


def shift_trials(probe: Probe, setting: Setting) -> Iterator[Trial]:
    """The trials of each target's best step, and of the step that serves a panel best."""
    gains = step_gains(probe, setting.grid).sub_(WANDER).clamp_min_(0)
    is_panel = setting.dependence(probe) is not None
    for each in (gains.sum(0, keepdim=True), gains) if is_panel else (gains,):
        best, cell = (part.cpu().numpy() for part in each.max(1))
        if best.any():
            yield _shift_trial(probe, setting, cell, best > 0)


def _shift_trial(probe: Probe, setting: Setting, cell: ndarray, exists: ndarray) -> Trial:
    """The trial of a new level after the `cell` (d or 1,), where that `exists`."""
    grid = setting.grid
    times = np.sort(setting.position)
    start = times[times.searchsorted(grid.first + (cell + 0.5) * grid.width).clip(max=len(times) - 1)]
    since = probe.root.new_tensor(setting.position) - probe.root.new_tensor(start).unsqueeze(1)
    # In the row at which a target leaps to its new level, its lags are still at the old.
    leaps = (since == 0) & (probe.residual.abs() > JUMP) & (setting.memory > 0)
    has_leap = leaps.reshape(len(cell), -1).any(1).cpu().numpy()
    excused = leaps.unsqueeze(1).double() if has_leap.any() else None
    if excused is not None:
        probe = probe.adding(excused).absorbed()
    return Trial(
        probe.adding((since < 0).unsqueeze(1).double()).first(exists.astype(int)),
        threshold(grid.size),
        lambda target: Shift(start[target % len(cell)], bool(has_leap[target % len(cell)])),
        allowance=WANDER,
        scope="some" if len(cell) == 1 else "each",
        excused=excused,
    )


def levels_trials(probe: Probe, setting: Setting) -> Iterator[Trial]:
    """The trial of a level for each run, by a proxy: the mean of a run so far then predicts its next value.

    So it does where a slow path is seen through noise, but then no better than recent values.
    """
    assert setting.run
    values = setting.values - setting.values.mean(0)
    run_index = setting.run.run_index.to(setting.device)
    so_far, recent = (
        probe.adding(means[setting.memory :].T.unsqueeze(1).contiguous())
        for means in (earlier_means(values, run_index), recent_means(values, run_index, FORGETTING))
    )
    own, rival = (each.effects[:, 0].clamp_min(0).square().cpu().numpy() for each in (so_far, recent))
    wins = (own > 0) & (setting.averaged(own - rival, np.ones_like(own)) > -RIVAL_MARGIN)
    counted = replace(so_far, effects=so_far.effects * so_far.effects.new_tensor(wins).unsqueeze(1))
    yield Trial(counted, LEVELS_THRESHOLD, change=lambda old: replace(old, run_levels=True), scope="all")


def factor_trials(
    probe: Probe, setting: Setting, number: int, unlinked: Callable[[], Probe]
) -> Iterator[Trial]:
    """The trial of the first lags of the panel's factor with this `number`, if there is one."""
    if (weights := setting.factor(number)) is None:
        return
    scores = (setting.values - setting.values.mean(0)) @ weights
    memory = setting.memory
    columns = torch.stack([scores[memory - lag : -lag] for lag in range(1, 1 + min(memory, KEPT_LAGS))])
    yield Trial(
        probe.adding(columns[None]),
        threshold(1),
        change=lambda old: old.with_factor(weights.cpu()),
        scope="together",
        unlinked=unlinked(),
    )
