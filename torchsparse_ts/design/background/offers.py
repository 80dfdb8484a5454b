"""The groups of background terms that are worth a test."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from torchsparse_ts.design.background.cycle import Cycle, Dates, slots_of
from torchsparse_ts.design.background.evidence import WANDER, Evidence, price
from torchsparse_ts.design.background.parts import Background, Part, Season, Shift, Trend
from torchsparse_ts.design.background.probe import Probe
from torchsparse_ts.design.background.scans import LEAST_CYCLES, Grid, step_gains, wave_gains
from torchsparse_ts.design.background.slot_levels import slot_levels
from torchsparse_ts.design.factors import KEPT_LAGS, factors_of
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.run_levels import earlier_means, recent_means

LEAST_CALENDAR_CYCLES = 1.75  # two, less the rows that serve as history
# A season is looked for in its first few harmonics, and then gets as many as it needs, each at this −log p.
FIRST_HARMONICS, MAX_HARMONICS, HARMONIC_PRICE = 3, 24, 2.0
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
JUMP = 4.0  # standard deviations of the first residual at a new level
# Needless levels of runs only widen the intervals, and missed ones bias the lags, so this test is lenient.
LEVELS_PRICE = 3.0
LEAST_THIRD, MOST_STEADINESS = 10, 100  # rows that give a slope; and the most that it lengthens a trend
FORGETTING = 0.4  # the weight of the latest row in a recent mean


@dataclass(frozen=True, eq=False)
class Offer:
    """`columns` (m, n) or (d, m, n), the −log p that they cost, and how to add them for a mask of targets.

    The `allowance` comes off each target's gain. Targets share the group by their `scope`: "some" that show
    it; "each" that passes alone, with columns of its own; "all" or none.
    """

    columns: Tensor
    price: float
    added: Callable[[Background, np.ndarray], Background]
    allowance: float = 0.0
    scope: str = "some"
    rival: Tensor | None = None  # a column that this one must beat, with a positive coefficient
    replaces_links: bool = False
    period: float | None = None  # of a season or a cycle
    has_slots: bool = False
    excused: Tensor | None = None  # columns that are fitted first, and whose gain is no evidence


@dataclass(frozen=True, eq=False)
class Setting:
    """The `position` of each fitted row, and what to look for. Levels and factors need the rows' `run`."""

    position: np.ndarray
    calendar: dict[float, str]
    run: Run | None = None
    memory: int = 0
    in_time: bool = True
    run_levels: bool = False
    factors: bool = False
    dates: Dates | None = None
    replacing: bool = False  # whether functions of time may also win in place of the lags

    @cached_property
    def grid(self) -> Grid:
        return Grid.of(self.position)

    @cached_property
    def values(self) -> Tensor:
        assert self.run is not None
        return self.run.filled().values

    @cached_property
    def _factors(self) -> tuple[list[Tensor], Iterator[Tensor]]:
        return [], factors_of(self.values)

    def factor(self, number: int) -> Tensor | None:
        """Each is extracted only once those before it have passed."""
        known, more = self._factors
        known += islice(more, number + 1 - len(known))
        return known[number] if number < len(known) else None

    def offer(self, part: Part, cost: float, allowance: float = 0.0) -> Offer:
        columns = torch.from_numpy(np.stack(list(part.columns(self.position).values())))
        return Offer(
            columns,
            cost,
            lambda found, targets: found.with_part(part, targets),
            allowance,
            replaces_links=self.replacing and not isinstance(part, Season),
            period=part.period if isinstance(part, Season) else None,
        )


def _slopes(position: np.ndarray, values: np.ndarray) -> np.ndarray:
    centred = position - position.mean()
    return centred @ values / max(centred @ centred, 1e-300)


def _steadiness(setting: Setting) -> float:
    """How many times the usual a trend will last: the more, the less its thirds differ in slope."""
    if setting.run is None or len(setting.position) < 3 * LEAST_THIRD:
        return 1.0
    values = setting.values[setting.memory :].numpy()
    slopes = np.array(
        [
            _slopes(setting.position[rows], values[rows])
            for rows in np.array_split(setting.position.argsort(), 3)
        ]
    )
    agreement = np.abs(slopes.mean(0)) / np.ptp(slopes, axis=0).clip(1e-300)
    return float(np.clip(np.median(agreement), 1, MOST_STEADINESS))


def offers(probe: Probe, setting: Setting, found: Background) -> Iterator[Offer]:
    if setting.in_time:
        trend = Trend(setting.position.min(), setting.position.max())
        yield setting.offer(replace(trend, reach=trend.reach * _steadiness(setting)), price(1), WANDER)
        yield from _shifts(probe, setting)
        for period in periods(probe, setting, [part for part in found.parts if isinstance(part, Season)]):
            yield from _season(probe, setting, *period)
        yield from _cycles(probe, setting)
    if setting.run and setting.run_levels and not found.run_levels:
        # If runs differ in level, the mean of a run so far predicts its next value. So it does where a slow
        # path is seen through noise, but then no better than recent values.
        values, home = setting.values - setting.values.mean(0), setting.run.home
        columns, rival = (
            means[setting.memory :].T.unsqueeze(1).contiguous()
            for means in (earlier_means(values, home), recent_means(values, home, FORGETTING))
        )
        yield Offer(columns, LEVELS_PRICE, lambda old, _: replace(old, run_levels=True), 0.0, "all", rival)
    if setting.factors and (weights := setting.factor(found.n_factors)) is not None:
        scores, memory = (setting.values - setting.values.mean(0)) @ weights, setting.memory
        columns = torch.stack([scores[memory - lag : -lag] for lag in range(1, 1 + min(memory, KEPT_LAGS))])
        yield Offer(
            columns, price(1), lambda old, _: old.with_factor(weights), scope="all", replaces_links=True
        )


def _shifts(probe: Probe, setting: Setting) -> Iterator[Offer]:
    """The step that serves all targets best, and the best of each."""
    gains, grid, position = step_gains(probe, setting.grid), setting.grid, setting.position
    cost, (best, cells) = price(grid.size), gains.max(1)
    if best.max() <= WANDER:
        return
    shared = gains.sub_(WANDER).clamp_min_(0).sum(0)
    times = np.unique(position)
    edges = grid.first + (np.append(cells, shared.argmax()) + 0.5) * grid.width
    *own, common = times[times.searchsorted(edges).clip(max=len(times) - 1)]

    def jumps(starts: np.ndarray) -> Tensor | None:
        """(d, 1, n): the row at which a target leaps to its new level, whose lags are still at the old."""
        rows = torch.from_numpy(position == starts[:, None]) & (probe.residual.abs() > JUMP)
        return rows.unsqueeze(1).double() if setting.memory and rows.any() else None

    leaps, own_leaps = jumps(np.array([common])), jumps(np.array(own))
    yield replace(setting.offer(Shift(common, leaps is not None), cost, WANDER), excused=leaps)

    def added(found: Background, targets: np.ndarray) -> Background:
        for time in np.unique(np.array(own)[targets]):
            chosen = targets & (own == time)
            found = found.with_part(
                Shift(time, own_leaps is not None and bool(own_leaps[chosen].any())), chosen
            )
        return found

    if len(own) > 1 and float(probe.ratio(best.unsqueeze(1)).max()) > cost + WANDER:
        columns = torch.from_numpy(
            (position < np.array(own)[:, None, None]) & (best > 0).numpy()[:, None, None]
        )
        yield Offer(columns.double(), cost, added, WANDER, "each", excused=own_leaps)


def _cycles(probe: Probe, setting: Setting) -> Iterator[Offer]:
    """The cycles that have more slots than harmonics can draw, or whose length varies."""
    for period, name in setting.calendar.items():
        by_date = name in ("month", "year") and setting.dates is not None
        is_long = name in ("day", "week") and period % 1 == 0 and period > 2 * MAX_HARMONICS
        if (by_date or is_long) and LEAST_SLOT_CYCLES * period <= len(setting.position):
            yield _cycle(probe, setting, name if by_date else "steps", period)
            if by_date and name == "year":
                yield _cycle(probe, setting, "weekdays of the year", period)


def _cycle(probe: Probe, setting: Setting, unit: str, period: float) -> Offer:
    slot, count = slots_of(unit, period, setting.dates, setting.position)
    levels = slot_levels(probe, torch.from_numpy(slot), count)

    def added(found: Background, targets: np.ndarray) -> Background:
        for target in np.flatnonzero(targets):
            cycle = Cycle(unit, period, setting.dates, tuple(levels[target].tolist()))
            found = found.with_part(cycle, np.arange(len(targets)) == target)
        return found

    # The levels were fitted to these very residuals, so they gain by chance what as many free ones would.
    by_chance = count + 3 * (2 * count) ** 0.5
    return Offer(
        levels[:, None, slot],
        price(len(setting.calendar)),
        added,
        by_chance,
        "each",
        period=period,
        has_slots=True,
    )


def periods(
    probe: Probe, setting: Setting, known: list[Season], has_lags: bool = True
) -> Iterator[tuple[float, float, int]]:
    """Each with its price, and the number of harmonics in which to look for it."""
    span = setting.grid.span
    # Months differ in length, so they are left to their slots.
    calendar = {
        period
        for period, name in setting.calendar.items()
        if name != "month" and LEAST_CALENDAR_CYCLES * period <= span
    }
    for period in sorted(calendar | {each.period for each in known}):
        yield period, price(max(1, len(calendar))), FIRST_HARMONICS
    least_cost = price(setting.grid.n_fourier)
    for frequency, level in _peaks(probe, setting, known, least_cost):
        # Only the residuals of a fit with lags should have a flat spectrum.
        cost = least_cost * (level if has_lags else 1)
        if setting.dates is not None:
            cost = max(cost, LEAST_SHARE * len(setting.position) / 2)
        yield 1 / frequency, cost, MAX_HARMONICS
        for multiple in range(1, MAX_MULTIPLE + 1):
            period = round(multiple / frequency)
            if abs(multiple / period - frequency) * span < 0.5 and period * LEAST_CYCLES <= span:
                yield float(period), cost - WHOLE_DISCOUNT, MAX_HARMONICS


def _season(
    probe: Probe, setting: Setting, period: float, cost: float, first: int = MAX_HARMONICS
) -> Iterator[Offer]:
    """With the best number of harmonics, if the `first` show any."""
    most = max(1, min(int(period / 2), MAX_HARMONICS, len(setting.position) // ROWS_PER_HARMONIC))
    effects = probe.effects(setting.offer(Season(period, min(first, most)), cost).columns)
    ends = [*range(1, effects.shape[1] - 1, 2), effects.shape[1] - 1]
    gains = probe.ratio(effects.nan_to_num(0.0).square().cumsum(1))[:, ends].numpy()
    strength = Evidence(gains, (~effects.isnan()).cumsum(1)[:, ends].numpy()).strength(probe.dependence)
    if strength.max() <= cost:
        return
    if first < most:
        yield from _season(probe, setting, period, cost)
    else:
        best = int((strength - HARMONIC_PRICE * np.arange(len(ends))).argmax())
        yield setting.offer(Season(period, best + 1), cost + HARMONIC_PRICE * best)


def _peaks(probe: Probe, setting: Setting, known: list[Season], cost: float) -> Iterator[tuple[float, float]]:
    """The highest peak of any target and of all together: its cycles a step, and the level near it.

    A season is a line in the spectrum. Slow noise or a cycle that drifts raises its neighbours too.
    """
    gains, grid = wave_gains(probe, setting.grid), setting.grid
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
        heights = probe.ratio(gains[:, peak, None].double())[:, 0].numpy()
        evidence = Evidence(heights, np.full(len(heights), 2))
        if evidence.strength(probe.dependence) <= cost - 2 * WHOLE_DISCOUNT:
            continue
        strong = probe.only(torch.from_numpy(heights >= heights.max() / 4))

        def loss(offset: float, strong: Probe = strong, peak: int = peak) -> float:
            angle = torch.from_numpy(2 * np.pi * (peak + offset) * spacing * setting.position)
            return -float(strong.effects(torch.stack([angle.cos(), angle.sin()])).square().nansum())

        bounds = -1, min(1, 0.5 / spacing - peak)
        frequency = (peak + minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-4}).x) * spacing
        yield frequency, _level_around(strong, setting, frequency)


def _level_around(probe: Probe, setting: Setting, frequency: float) -> float:
    """How much higher than white noise the spectrum of the residuals is near a line, once that is fitted."""
    angle = torch.from_numpy(2 * np.pi * frequency * setting.position)
    rest = probe.absorbing(
        torch.stack([angle.cos(), angle.sin()]), torch.ones(len(probe.root), dtype=torch.bool)
    )
    grid = setting.grid
    power = torch.fft.rfft(grid.summed(rest.residual)).abs().square().mean(0) / rest.freedom.mean()
    nearest = (torch.arange(1, len(power)) - frequency * grid.span).abs().argsort()[1 : 1 + NEIGHBOURS] + 1
    return max(1.0, float(power[nearest].mean()) / (1 + NEIGHBOURS**-0.5))
