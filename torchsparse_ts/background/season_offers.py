"""The seasons worth testing: the calendar's, the peaks of the spectrum, and levels for slots."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.optimize import minimize_scalar
from torch import Tensor

from torchsparse_ts.background.evidence import Evidence, threshold
from torchsparse_ts.background.scans import LEAST_CYCLES, LEAST_SHOWN, wave_gains
from torchsparse_ts.background.setting import Offer, Setting
from torchsparse_ts.background.slot_levels import slot_levels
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
TIMING_TARGETS = 8  # The strongest so many set a peak's exact frequency.
LEAST_SLOT_CYCLES = 3
# Holidays scatter weak lines all over the spectrum of daily data. A period that the calendar does not know
# must explain this share of the residuals' variance.
LEAST_SHARE = 0.05


def cycle_offers(probe: Probe, setting: Setting) -> Iterator[Offer]:
    """The cycles that have more slots than harmonics can draw, or whose length varies."""
    for period, name in setting.calendar.items():
        by_date = name in ("month", "year") and setting.dates is not None
        is_long = (
            name in ("day", "week")
            and setting.run is not None
            and period % 1 == 0
            and period > 2 * MAX_HARMONICS
        )
        if (by_date or is_long) and LEAST_SLOT_CYCLES * period <= len(setting.position):
            yield _cycle(probe, setting, name if by_date else "steps", period)
            if by_date and name == "year":
                yield _cycle(probe, setting, "weekdays of the year", period)


def _cycle(probe: Probe, setting: Setting, unit: str, period: float) -> Offer:
    slot, count = slots_of(unit, period, setting.dates, setting.position)
    levels = slot_levels(probe, (unit, period), torch.from_numpy(slot), count)

    def added(found: Background, targets: np.ndarray) -> Background:
        for target in np.flatnonzero(targets):
            cycle = Cycle(period, unit, setting.dates, tuple(levels[target].tolist()))
            found = found.with_part(cycle, np.arange(len(targets)) == target)
        return found

    # The levels were fitted to these very residuals, so they gain by chance what as many free ones would.
    by_chance = count + 3 * (2 * count) ** 0.5
    return Offer(
        levels[:, None, slot],
        threshold(len(setting.calendar)),
        added,
        by_chance,
        "each",
        period=period,
        has_slots=True,
    )


def periods(
    probe: Probe, setting: Setting, known: list[Season], has_lags: bool = True
) -> Iterator[tuple[float, float, int]]:
    """Each with its threshold, and the number of harmonics in which to look for it."""
    span = setting.grid.span
    # Months differ in length, so they are left to their slots.
    calendar = {
        period
        for period, name in setting.calendar.items()
        if name != "month" and LEAST_CALENDAR_CYCLES * period <= span
    }
    for period in sorted(calendar | {each.period for each in known}):
        yield period, threshold(max(1, len(calendar))), FIRST_HARMONICS
    least_cost = threshold(setting.grid.n_fourier)
    share_cost = LEAST_SHARE * len(setting.position) / 2 if setting.dates is not None else 0.0
    for frequency, level in _peaks(probe, setting, known, least_cost, share_cost):
        # Only the residuals of a fit with lags should have a flat spectrum.
        cost = max(least_cost * (level if has_lags else 1), share_cost)
        multiples = range(1, MAX_MULTIPLE + 1)
        # The record cannot tell periods apart that differ by under half a cycle in all.
        alike = [
            each
            for each in calendar
            for multiple in multiples
            if abs(multiple / each - frequency) * span < 0.5
        ]
        if alike:
            yield min(alike), cost, MAX_HARMONICS
            continue
        yield 1 / frequency, cost, MAX_HARMONICS
        for multiple in multiples:
            period = round(multiple / frequency)
            if abs(multiple / period - frequency) * span < 0.5 and period * LEAST_CYCLES <= span:
                yield float(period), cost - WHOLE_DISCOUNT, MAX_HARMONICS


def season_offers(
    probe: Probe, setting: Setting, period: float, cost: float, first: int = MAX_HARMONICS
) -> Iterator[Offer]:
    """With the best number of harmonics, if the `first` show any."""
    most = max(1, min(int(period / 2), MAX_HARMONICS, len(setting.position) // ROWS_PER_HARMONIC))
    season = Season(period, min(first, most))
    effects = probe.effects(setting.offer(season, cost).columns, season)
    ends = [*range(1, effects.shape[1] - 1, 2), effects.shape[1] - 1]
    gains = probe.ratio(effects.nan_to_num(0.0).square().cumsum(1)).cpu().numpy()[:, ends]
    counts = (~effects.isnan()).cumsum(1).cpu().numpy()[:, ends]
    strength = Evidence(gains, counts).strength(probe.dependence)
    if strength.max() <= cost:
        return
    if first < most:
        yield from season_offers(probe, setting, period, cost)
    else:
        best = int((strength - HARMONIC_THRESHOLD * np.arange(len(ends))).argmax())
        offer = setting.offer(Season(period, best + 1), cost + HARMONIC_THRESHOLD * best)
        # A cycle that the lags can draw, as of a predator and its prey, has no fixed phase.
        yield offer if period in setting.calendar else replace(offer, excused=setting.own_lags)


def _peaks(
    probe: Probe, setting: Setting, known: list[Season], cost: float, share_cost: float
) -> Iterator[tuple[float, float]]:
    """The highest peak of any target and of all together: its cycles a step, and the level near it.

    A season is a line in the spectrum. Slow noise or a cycle that drifts raises its neighbours too. A
    peak must be worth nearly the `cost` alone, and the `share_cost` if all its harmonics were as high.
    """
    gains = wave_gains(probe, setting.grid)
    grid = setting.grid
    spacing = 1 / (grid.n_fourier * grid.width)
    # A harmonic of the calendar is the calendar's, and no season of its own.
    lines: list[tuple[float, float]] = [(each.period, each.harmonics) for each in known]
    lines += [
        (period, period)
        for period, name in setting.calendar.items()
        if name in ("day", "week") and SIDEBAND**2 * period < grid.span
    ]
    for period, harmonics in lines:
        for centre in np.arange(1, int(min(period / 2, harmonics)) + 1) / period:
            low, high = (round((centre + side * SIDEBAND / grid.span) / spacing) for side in (-1, 1))
            gains[:, max(low, 0) : high + 1] = 0.0
    for peak in {int(gains.amax(0).argmax()), int(gains.sum(0).argmax())}:
        heights = probe.ratio(gains[:, peak, None].double())[:, 0].cpu().numpy()
        evidence = Evidence(heights, np.full(len(heights), 2))
        if not evidence.strength(probe.dependence) > cost - 2 * WHOLE_DISCOUNT:
            continue
        harmonics = min(MAX_HARMONICS, MAX_MULTIPLE / (2 * max(peak, 1) * spacing))
        at_most = replace(evidence, gain=heights * harmonics / LEAST_SHOWN)
        if at_most.strength(probe.dependence) <= share_cost - WHOLE_DISCOUNT:
            continue
        strongest = np.argsort(-heights, stable=True)[:TIMING_TARGETS]
        strong = probe.only(torch.from_numpy(strongest[heights[strongest] >= heights.max() / 4]))

        def loss(offset: float, strong: Probe = strong, peak: int = peak) -> float:
            return -float(strong.effects(_wave((peak + offset) * spacing, setting)).square().nansum())

        bounds = -1, min(1, 0.5 / spacing - peak)
        frequency = (peak + minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4}).x) * spacing
        yield frequency, _level_around(strong, setting, frequency)


def _level_around(probe: Probe, setting: Setting, frequency: float) -> float:
    """How much higher than white noise the spectrum of the residuals is near a line, once that is fitted."""
    rest = probe.absorbing(_wave(frequency, setting))
    grid = setting.grid
    length = next_fast_len(grid.size, real=True)
    waves = rfft(grid.summed(rest.residual), length)
    centre = frequency * length * grid.width
    around = torch.arange(
        max(1, int(centre) - NEIGHBOURS - 1), min(waves.shape[1], int(centre) + NEIGHBOURS + 2)
    )
    nearest = around[(around - centre).abs().argsort()[1 : 1 + NEIGHBOURS]]
    power = waves[:, nearest.to(waves.device)].abs().square().mean() / rest.freedom.mean()
    return max(1.0, float(power) / (1 + NEIGHBOURS**-0.5))


def _wave(frequency: float, setting: Setting) -> Tensor:
    """The cosine and the sine, (2, n)."""
    angle = torch.from_numpy(2 * np.pi * frequency * setting.position)
    wave = empty((2, len(angle)), angle)
    torch.cos(angle, out=wave[0])
    torch.sin(angle, out=wave[1])
    return wave
