"""Find the opening hours of events: the closures that recur, and then holidays and outages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy import ndarray

from torchsparse_ts.background.evidence import threshold
from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.bins import COARSE_BINS, Events
from torchsparse_ts.blocks.events.opening_hours import Closure, OpeningHours
from torchsparse_ts.blocks.outage import Outage
from torchsparse_ts.blocks.time_block import TimeBlock

LEAST_SHARE = 1 / 50  # of its period, so that half an hour a day counts
MOST_CYCLES_PER_EVENT = 10  # A shorter period would only cost time.
# Events may come while closed, at up to these shares of the mean rate and of the rate of bursts at its ends.
STRAY_RATE, STRAY_BURSTS = 0.01, 0.1
# A holiday lasts this many times the longest wait that is usual between two closures.
LULLS = 5
# An outage lasts LULLS times the tenth longest wait. It takes this many waits for that to be a long one.
MOST_OUTAGES, LEAST_WAITS = 10, 200
SAMPLED_TIMES = 1000


def opening_hours(
    always: OpeningHours,
    events: list[Events],
    calendars: Iterable[Iterable[float]],
    max_lag: float,
    unit: float,
) -> OpeningHours:
    """The opening hours by whichever of the `calendars` of periods closes most time.

    Times may be rounded to a `unit`.
    """
    shown = [part._replace(times=np.sort(always.wall(part.times[part.counted]))) for part in events]
    low = min(part.start for part in events)
    high = max(part.end for part in events)
    found = (
        _with_closures(always, shown, [each for each in periods if each <= high - low + unit], max_lag, unit)
        for periods in calendars
    )
    hours = min(found, key=lambda each: each.open_time(low, high))
    return replace(hours, holidays=_holidays(hours, events, max_lag, unit))


def _with_closures(
    always: OpeningHours, events: list[Events], periods: list[float], max_lag: float, unit: float
) -> OpeningHours:
    """The hours with the closures of each period, shortest first. Times are on the wall clock."""
    times = np.concatenate([part.times for part in events])
    hours = always
    observed = sum(part.end - part.start for part in events)
    # In a shorter period, rounding that is too fine to give a `unit` would look like a closure.
    shortest = max(max_lag / COARSE_BINS / LEAST_SHARE, observed / len(times) / MOST_CYCLES_PER_EVENT)
    for period in sorted(each for each in periods if shortest < each < observed / 2):
        for closure in sorted(_empty_phases(times, period, unit)):
            samples = closure.start + np.linspace(0, closure.length, SAMPLED_TIMES)
            new = closure.length * hours.is_usually_open(samples).mean()
            if new > LEAST_SHARE * period and _is_abrupt(closure, new, events):
                hours = replace(hours, closures=(*hours.closures, closure))
    return hours


def _empty_phases(times: ndarray, period: float, unit: float) -> Iterator[Closure]:
    """The long spans of phase in which events are rarer than strays may be."""
    phases = np.sort(times % period)
    reach = max(1, round(LEAST_SHARE * len(phases)))
    busiest = int((phases[reach:] - phases[:-reach]).argmin()) + reach // 2
    phases = np.append(phases[busiest:], phases[: busiest + 1] + period)
    shortfall = STRAY_RATE * len(times) / period * phases - np.arange(len(phases))
    pending = [(0, len(phases))]
    spans = []
    while pending:
        low, high = pending.pop()
        if high - low < 2 or phases[high - 1] - phases[low] - unit <= LEAST_SHARE * period:
            continue
        part = shortfall[low:high]
        last = low + 1 + int((part[1:] - np.minimum.accumulate(part[:-1])).argmax())
        first = low + int(shortfall[low:last].argmin())
        if phases[last] - phases[first] - unit > LEAST_SHARE * period:
            spans.append((float(phases[first]), float(phases[last] - phases[first])))
            pending += [(low, first + 1), (last, high)]
    # The true ends lie about one spacing beyond the outermost events.
    margin = unit / 2 or (period - sum(length for _, length in spans)) / len(times)
    return (Closure(period, (start + margin) % period, length - 2 * margin) for start, length in spans)


def _is_abrupt(closure: Closure, new: float, events: list[Events]) -> bool:
    """Whether the `new` time that it closes is too long to be empty in every cycle that was observed.

    The waits from its ends to the nearest events give the rate of bursts, however large each burst is.
    Those from its middle must give a far lower one, or a single huge burst would make all else look closed.
    """
    period, start, length = closure
    reach = min(length, period - length)
    cycles = 0.0
    before = []
    after = []
    within = []
    for part in events:
        first, last = (np.array([part.start, part.end]) - start) // period
        ends = start + period * np.arange(first, last + 1)[:, None] + [0, length]
        cycles += np.diff(ends.clip(part.start, part.end)).sum() / length
        points = *ends.T, ends.mean(1)
        closing, opening, middle = (each[(each > part.start) & (each < part.end)] for each in points)
        times = np.concatenate([[-np.inf], part.times, [np.inf]])
        before.append(closing - times[times.searchsorted(closing) - 1])
        after.append(times[times.searchsorted(opening)] - opening)
        within.append(times[times.searchsorted(middle)] - middle)
    evidence = 0.0
    inside = np.concatenate(within)
    strays = (inside < length / 2).sum() / max(inside.clip(max=length / 2).sum(), length / 2)
    for waits in map(np.concatenate, (before, after)):
        seen = (waits < reach).sum()
        waited = waits.clip(1e-9 * period, reach).sum()
        if not seen or strays * waited > STRAY_BURSTS * seen:
            return False
        # One event only sets the closure's end.
        evidence += (seen - 1) * np.log1p(cycles * new / waited) / 2
    return evidence > threshold(sum(map(len, after)) / LEAST_SHARE)


def _holidays(hours: OpeningHours, events: list[Events], max_lag: float, unit: float) -> ndarray:
    """The ends (count, 2) of the waits whose open time is far longer than the usual long ones."""
    times, waits, observed = _waits(hours, events, unit)
    clock = hours.clock(times[0], times[-1])
    outage = _least_outage(waits[observed], max_lag, unit)
    least = min(outage, _least_holiday(hours, clock, times, observed & (waits <= outage), unit))
    long = np.flatnonzero(observed & (waits > least))
    margin = unit / 2 or waits[observed].sum() / len(waits)
    return np.column_stack([times[long] + margin, times[long + 1] - margin])


def outages_of_marks(
    baseline: BaselineTerms, events: list[Events], n_marks: int, max_lag: float, unit: float
) -> dict[TimeBlock, ndarray]:
    """The silences of single marks while others go on, each with a mask of that mark."""
    found: dict[TimeBlock, ndarray] = {}
    for mark in range(n_marks):
        own = [part._replace(times=part.times[part.marks == mark]) for part in events]
        if sum(part.counted.sum() for part in own) <= LEAST_WAITS:
            continue
        times, waits, observed = _waits(baseline.hours, own, unit)
        for long in np.flatnonzero(observed & (waits > _least_outage(waits[observed], max_lag, unit))):
            # A cell at either end may hold an event.
            first, last = baseline.positions(times[long : long + 2]) + np.array([0.5, -0.5])
            if last > first + 1:
                found[Outage(float(first), float(last))] = np.arange(n_marks) == mark
    return found


def _waits(hours: OpeningHours, events: list[Events], unit: float) -> tuple[ndarray, ndarray, ndarray]:
    """All times in order, the open time between them, and whether that lies within one realisation."""
    times = np.sort(np.concatenate([part.times[part.counted] for part in events]))
    starts = np.sort([part.start for part in events])
    ends = np.sort([part.end for part in events])
    observed = starts.searchsorted(times[:-1], "right") > ends.searchsorted(times[1:])
    return times, np.diff(hours.clock(times[0], times[-1])(times)) - unit, observed


def _least_outage(waits: ndarray, max_lag: float, unit: float) -> float:
    """The shortest wait that counts as an outage.

    Beyond `max_lag` the waits of a Hawkes process have an exponential tail, so the longest are alike.
    """
    if len(waits) < LEAST_WAITS:
        return np.inf
    least = max(LULLS * (np.sort(waits)[-MOST_OUTAGES] + unit), max_lag)
    # If such waits fill most of the time, they are the process itself: a few great bursts.
    return least if waits[waits > least].sum() < waits.sum() / 2 else np.inf


def _least_holiday(
    hours: OpeningHours, clock: Callable[[ndarray], ndarray], times: ndarray, observed: ndarray, unit: float
) -> float:
    """The shortest wait that counts as a holiday.

    Holidays may be many, but the waits across the closures show what is usual.
    """
    if not hours.closures:
        return np.inf
    whole = np.diff(times)
    waits = np.diff(clock(times))
    crossing = observed & (whole - waits > min(each.length for each in hours.closures) / 2)
    if not len(across := waits[crossing] - unit):
        return np.inf
    last = times[:-1][crossing]
    _refuse_moving(hours, clock(last + whole[crossing] / 2) - clock(last), across)
    # Such a wait is two waits for a burst, one on each side. It counts for all the closed time that it spans.
    usual = np.quantile(across, 0.75, method="inverted_cdf", weights=(whole - waits)[crossing]) / 2
    lull = np.median(np.sort(waits[observed])[-len(across) :]) - unit
    return max(LULLS * lull, threshold(len(waits)) * usual)


def _refuse_moving(hours: OpeningHours, before: ndarray, across: ndarray) -> None:
    """Refuse hours that move: the wait `before` a closure then varies more than that `across` it."""
    moves, noise = (np.ptp(np.quantile(waits, [0.1, 0.9])) for waits in (before, across))
    if moves > max(1.5 * noise, LEAST_SHARE * hours.closures[0].period):
        raise ValueError(
            "The opening hours move during the record, as they do with summer time if the times are in UTC. "
            "Pass dates on the local clock, as from .tz_convert(zone), fit each part alone, or ignore the "
            "hours with deterministic=None."
        )
