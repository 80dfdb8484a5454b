"""The seasons worth testing: the calendar's, the peaks of the spectrum, and levels for slots.

Periods and costs are arrays: (1,) for a panel, and (d,) for targets that are apart. An infinite cost stands
for no offer.
"""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np
import torch
from numpy import ndarray
from scipy.fft import next_fast_len
from torch import Tensor

from torchsparse_ts.background.evidence import Evidence, threshold
from torchsparse_ts.background.scans import LEAST_CYCLES, wave_gains
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.background.slot_levels import slot_levels
from torchsparse_ts.background.trial import Trial
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.cycle import Cycle, slots_of
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.linalg.kernels import empty, rfft

LEAST_CALENDAR_CYCLES = 1.75  # two, less the rows that serve as history
# A season is looked for in its first few harmonics, and then gets as many as it needs, each at this −log p.
FIRST_HARMONICS, MAX_HARMONICS, HARMONIC_THRESHOLD = 3, 24, 2.0
ROWS_PER_HARMONIC = 10
# A peak may be a harmonic of a whole period. There are few of those, so one is this much easier to believe.
MAX_MULTIPLE, WHOLE_DISCOUNT = 4, 3.0
# A peak within so many cycles over the record of a known harmonic only says that its height varies.
SIDEBAND = 3.0
NEIGHBOURS = 10  # frequencies, against which a peak is measured
LEAST_SLOT_CYCLES = 3
# Holidays scatter weak lines all over the spectrum of daily data. A period that the calendar does not know
# must explain this share of the residuals' variance.
LEAST_SHARE = 0.05
# Periods, their costs, and the number of harmonics in which to look for them.
Candidate = tuple[ndarray, ndarray, int]


def cycle_trials(probe: Probe, setting: Setting) -> Iterator[Trial]:
    """The trials of the cycles that have more slots than harmonics can draw, or whose length varies."""
    for period, name in setting.calendar.items():
        by_date = name in ("month", "year") and setting.dates is not None
        is_long = (
            name in ("day", "week")
            and setting.run is not None
            and period % 1 == 0
            and period > 2 * MAX_HARMONICS
        )
        if (by_date or is_long) and LEAST_SLOT_CYCLES * period <= len(setting.position):
            yield _cycle_trial(probe, setting, name if by_date else "steps", period)
            if by_date and name == "year":
                yield _cycle_trial(probe, setting, "weekdays of the year", period)


def _cycle_trial(probe: Probe, setting: Setting, unit: str, period: float) -> Trial:
    """The trial of each target's shrunken levels in the slots of a cycle, as one column."""
    slot, count = slots_of(unit, period, setting.dates, setting.position)
    levels = slot_levels(probe, (unit, period), torch.from_numpy(slot), count).cpu()
    return Trial(
        probe.adding(levels[:, None, slot]),
        threshold(len(setting.calendar)),
        lambda target: Cycle(period, unit, setting.dates, tuple(levels[target].tolist())),
        # The levels were fitted to these very residuals, so they gain by chance what as many free ones would.
        allowance=count + 3 * (2 * count) ** 0.5,
        scope="each",
    )


def calendar_candidates(setting: Setting) -> Iterator[Candidate]:
    periods = _calendar_periods(setting)
    for period in periods:
        yield np.array([period]), np.array([threshold(len(periods))]), FIRST_HARMONICS


def _calendar_periods(setting: Setting) -> list[float]:
    """Those that the record holds often enough. Months differ in length, so they are left to their slots."""
    return sorted(
        period
        for period, name in setting.calendar.items()
        if name != "month" and LEAST_CALENDAR_CYCLES * period <= setting.grid.span
    )


def other_candidates(
    probe: Probe, setting: Setting, found: list[Background], has_lags: bool = True
) -> Iterator[Candidate]:
    """The periods that were `found` beside the calendar's, and those that the spectrum's peaks suggest."""
    span = setting.grid.span
    calendar = _calendar_periods(setting)
    known = [
        np.transpose([(season.period, season.harmonics) for season in seasons])
        for seasons in zip_longest(*(each.of_kind(Season) for each in found), fillvalue=Season(2, 0))
    ]
    for period, harmonics in known:
        is_other = (harmonics > 0) & ~np.isin(period, calendar)
        yield period, np.where(is_other, threshold(max(1, len(calendar))), np.inf), FIRST_HARMONICS

    least_cost = threshold(setting.grid.n_fourier)
    share_cost = LEAST_SHARE * len(setting.position) / 2 if setting.dates is not None else 0.0
    multiples = np.arange(1, MAX_MULTIPLE + 1)[:, None]
    for frequency, level in _peaks(probe, setting, known, least_cost - 2 * WHOLE_DISCOUNT):
        # Only the residuals of a fit with lags should have a flat spectrum.
        cost = np.maximum(least_cost * (level if has_lags else level.clip(max=1)), share_cost)
        cost = np.where(level < np.inf, cost, np.inf)
        # The record cannot tell periods apart that differ by under half a cycle in all.
        period = 1 / frequency
        for each in reversed(calendar):
            period[(abs(multiples / each - frequency) * span < 0.5).any(0)] = each
        yield period, cost, MAX_HARMONICS
        wholes = (multiples / frequency).round()
        fits = (abs(multiples / wholes - frequency) * span < 0.5) & (wholes * LEAST_CYCLES <= span)
        for whole, is_offered in zip(wholes, fits & ~np.isin(period, calendar), strict=True):
            yield whole, np.where(is_offered, cost - WHOLE_DISCOUNT, np.inf), MAX_HARMONICS


def season_trials(
    probe: Probe, setting: Setting, period: ndarray, cost: ndarray, first: int
) -> Iterator[Trial]:
    """The trial of the `period` with its best number of harmonics, if the `first` of them show any."""
    most = (period // 2).clip(max=min(MAX_HARMONICS, len(setting.position) // ROWS_PER_HARMONIC)).clip(1)
    for limit in np.unique(np.minimum([first, MAX_HARMONICS], most.max())):
        if cost.min() == np.inf:
            return
        harmonics = np.minimum(most, limit)
        key = (period.item(), limit) if period.size == 1 else None
        added = probe.adding(waves(period, harmonics, setting), key)
        gains = probe.ratio(added.effects.square().cumsum(1)[:, 1::2]).cpu().numpy()
        counts = added.used.cumsum(1)[:, 1::2].cpu().numpy()
        strength = Evidence(gains, counts, setting.dependence(probe)).strength()
        cost = np.where(strength.max(1) > cost, cost, np.inf)
    if cost.min() == np.inf:
        return
    best = (strength - HARMONIC_THRESHOLD * np.arange(limit)).argmax(1)
    added = added.first(2 * best + 2)
    # A cycle that the lags can draw, as of a predator and its prey, has no fixed phase.
    is_free = ~np.isin(period, list(setting.calendar))
    excused = None
    if is_free.any() and setting.own_lags is not None:
        excused = setting.own_lags * setting.own_lags.new_tensor(is_free)[:, None, None]
        added = probe.adding(excused).absorbed().adding(added.columns).first(2 * best + 2)
    periods, counts = (np.broadcast_to(each, len(gains)).tolist() for each in (period, best + 1))
    cost = cost + HARMONIC_THRESHOLD * best
    yield Trial(added, cost, lambda target: Season(periods[target], counts[target]), excused=excused)


def waves(period: ndarray, harmonics: ndarray, setting: Setting) -> Tensor:
    """The cosine and the sine of each of so many `harmonics` of each period, (periods, 2 × most, n)."""
    angle = torch.from_numpy(2 * np.pi * (setting.position / period[:, None] % 1)).to(setting.device)
    order = np.arange(1, harmonics.max() + 1)
    columns = empty((len(period), len(order), 2, angle.shape[1]), angle)
    cosines, sines = columns.unbind(2)
    torch.mul(angle.unsqueeze(1), angle.new_tensor(order).unsqueeze(1), out=sines)
    torch.cos(sines, out=cosines)
    sines.sin_()
    # A wave of two steps has no sine.
    exists = np.stack([order <= harmonics[:, None], 2 * order < period[:, None]], -1).cumprod(-1)
    return columns.mul_(angle.new_tensor(exists).unsqueeze(-1)).flatten(1, 2)


def _peaks(
    probe: Probe, setting: Setting, known: list[ndarray], cost: float
) -> Iterator[tuple[ndarray, ndarray]]:
    """The highest peak of any target and of all together: its cycles a step, and the level near it.

    A season is a line in the spectrum. Slow noise or a cycle that drifts raises its neighbours too. The level
    is infinite for a peak that is not worth the `cost`. `known` holds the periods and harmonics found so far.
    """
    grid = setting.grid
    gains = wave_gains(probe, grid)
    spacing = 1 / (grid.n_fourier * grid.width)
    # A harmonic of the calendar is the calendar's, and no season of its own.
    lines = known + [
        np.full((2, 1), period)
        for period, name in setting.calendar.items()
        if name in ("day", "week") and SIDEBAND**2 * period < grid.span
    ]
    for period, harmonics in (line[..., None] for line in lines):
        cycles = np.arange(gains.shape[1]) * spacing * period
        nearest = cycles.round().clip(1, np.minimum(harmonics, period // 2))
        is_near = (abs(cycles - nearest) * grid.span <= SIDEBAND * period) & (nearest > 0)
        gains.masked_fill_(torch.from_numpy(is_near).to(probe.device), 0.0)
    highest = torch.stack([gains.amax(0).argmax(), gains.sum(0).argmax()]).cpu().unique().unsqueeze(1)
    for peak in [gains.argmax(1).cpu()] if setting.apart else highest:
        at_peak = gains.take_along_dim(peak.to(probe.device).unsqueeze(1), 1)
        heights = probe.ratio(at_peak.double())[:, 0].cpu().numpy()
        is_high = Evidence(heights, np.full(len(heights), 2), setting.dependence(probe)).strength() > cost
        if is_high.any():
            frequency = _refined(probe, setting, peak.numpy().clip(1) * spacing, spacing, heights)
            level = setting.averaged(_level_around(probe, setting, frequency), heights**2)
            yield frequency, np.where(is_high, level.clip(1), np.inf)


def _refined(probe: Probe, setting: Setting, start: ndarray, spacing: float, heights: ndarray) -> ndarray:
    """The best frequency within one `spacing` of the `start`, by three steps of Gauss and Newton.

    A wave at a slightly wrong frequency has a phase that drifts in time, at a rate that is the error.
    """
    time = probe.root.new_tensor(setting.position - setting.position.mean())
    frequency = start
    for _ in range(3):
        wave = waves(1 / frequency, np.ones_like(frequency), setting)
        a, b, slope_a, slope_b = probe.adding(torch.cat([wave, wave * time], 1)).coef.T
        drift = ((a * slope_b - b * slope_a) / (a.square() + b.square())).nan_to_num(0.0).cpu().numpy()
        step = setting.averaged((drift / (2 * np.pi)).clip(-spacing, spacing), heights**2)
        frequency = (frequency - step).clip(start - spacing / 2, start + spacing / 2).clip(max=0.5)
    return frequency


def _level_around(probe: Probe, setting: Setting, frequency: ndarray) -> ndarray:
    """How much higher than white noise each target's spectrum is near a line, once that is fitted."""
    rest = probe.adding(waves(1 / frequency, np.ones_like(frequency), setting)).absorbed()
    grid = setting.grid
    length = next_fast_len(grid.size, real=True)
    power = rfft(grid.summed(rest.residual), length)[:, 1:].abs().square()
    distance = abs(np.arange(1, power.shape[1] + 1) - frequency[:, None] * length * grid.width)
    nearest = torch.from_numpy(distance.argsort(1)[:, 1 : 1 + NEIGHBOURS]).to(probe.device)
    level = power.take_along_dim(nearest, 1).mean(1) / rest.freedom[:, 0]
    return level.cpu().numpy() / (1 + NEIGHBOURS**-0.5)
