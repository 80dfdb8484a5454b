"""Forward selection of a background: add the best group of terms that passes its test, and look again."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from numpy import ndarray

from torchsparse_ts.background.offers import factor_trials, levels_trials, shift_trials, trend_trial
from torchsparse_ts.background.season_offers import (
    calendar_candidates,
    cycle_trials,
    other_candidates,
    season_trials,
    waves,
)
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.background.trial import Trial
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.estimation.probe import Dependence, Probe

MAX_GROUPS = 24
Fitted = TypeVar("Fitted")


def settled(
    fit: Fitted,
    refit: Callable[[Background, Fitted], Fitted],
    setting: Setting,
    probe: Callable[[Fitted, bool], Probe],
    start: Background | None = None,
) -> tuple[Background, Fitted]:
    """The background that the search finds, and the fit with it, from a `fit` with none or with a `start`.

    `refit` is also given the fit before. `probe` probes a fit, with or without its links.
    """
    found = Background() if start is None else start
    each = searched(partial(probe, fit), setting, found)
    if all(own is found for own in each):
        return found, fit
    more = Background.joined(each) if setting.apart else each[0]
    fit = refit(more, fit)
    # Levels of runs are tested by a proxy, so only a refit shows what they leave.
    return (more, fit) if more.run_levels == found.run_levels else settled(fit, refit, setting, probe, more)


@torch.no_grad()
def searched(
    probed: Callable[[bool], Probe], setting: Setting, start: Background | None = None
) -> list[Background]:
    """The `start` with each group that passes: one background for a panel, or one for each target if apart.

    `probed` gives the probe of the fit, with or without its links. Levels of runs end the search.
    """
    probe = probed(True)
    found = np.full(len(probe.residual) if setting.apart else 1, Background() if start is None else start)
    had_levels = found[0].run_levels
    taken: list[tuple[Trial, ndarray]] = []
    without_links: list[Probe] = []

    def unlinked() -> Probe:
        """The probe without links, brought up to date only when a trial needs it."""
        latest = without_links.pop() if without_links else probed(False)
        while taken:
            trial, targets = taken.pop(0)
            latest = trial.absorbed(latest, targets)
        without_links.append(latest)
        return latest

    places = np.arange(len(found))  # of the backgrounds that may still grow
    for _ in range(MAX_GROUPS):
        if not (winners := _winners(probe, setting, list(found[places]), unlinked)):
            break
        for trial, targets in winners:
            found[places] = _with(list(found[places]), trial, targets)
            probe = trial.absorbed(probe, targets)
        taken += winners
        if found[0].run_levels != had_levels:
            break
        if setting.apart:  # A target for which nothing passed is done.
            growing = np.flatnonzero(sum(targets for _, targets in winners))
            places, setting = places[growing], setting.only(growing)
            probe = probe.only(torch.as_tensor(growing, device=probe.device))
    return list(found)


def _winners(
    probe: Probe, setting: Setting, found: list[Background], unlinked: Callable[[], Probe]
) -> list[tuple[Trial, ndarray]]:
    """The best trial that passes for each background, with the mask of its targets."""
    contest = _Contest(setting.dependence(probe), np.zeros(len(found)))
    trials: list[Trial] = []
    if setting.in_time:
        contest.enter(
            [each for args in calendar_candidates(setting) for each in season_trials(probe, setting, *args)]
        )
        # Slots could draw the calendar's smooth seasons too, but are there for what those leave.
        if (wants_slots := contest.merit == 0).any():
            barred = np.where(wants_slots, 0.0, np.inf)
            trials += [replace(each, cost=each.cost + barred) for each in cycle_trials(probe, setting)]
        for candidate in other_candidates(probe, setting, found):
            trials += season_trials(probe, setting, *candidate)
        for trial in chain([trend_trial(probe, setting)], shift_trials(probe, setting)):
            trials.append(replace(trial, unlinked=unlinked()) if setting.replacing else trial)
    if setting.run_levels and not found[0].run_levels:
        trials += levels_trials(probe, setting)
    if setting.factors:
        trials += factor_trials(probe, setting, found[0].n_factors, unlinked)
    contest.enter(trials)
    return [(trial, targets) for trial, targets in contest.leaders if targets.any()]


class _Contest:
    """The best `merit` so far of each background, and the trials that reached it, with their targets."""

    def __init__(self, dependence: Dependence | None, merit: ndarray) -> None:
        self.dependence = dependence
        self.merit = merit
        self.leaders: list[tuple[Trial, ndarray]] = []

    def enter(self, trials: list[Trial]) -> None:
        """Judge the `trials`. A verdict is costly, and is not asked of one whose bound is too low."""
        bounds = [(trial.bound(self.dependence), trial) for trial in trials]
        for bound, trial in sorted(bounds, key=lambda pair: -pair[0].max()):
            if (bound > self.merit).any():
                merit, targets = trial.verdict(self.dependence)
                leads = merit > self.merit
                self.merit = np.fmax(merit, self.merit)
                self.leaders = [(old, own & ~leads) for old, own in self.leaders] + [(trial, targets & leads)]


def _with(found: list[Background], trial: Trial, targets: ndarray) -> list[Background]:
    """The backgrounds `found`, with the group of a `trial` for the mask of `targets`."""
    size = len(targets) // len(found)
    masks: dict = defaultdict(lambda: np.zeros(size, dtype=bool))
    for target in np.flatnonzero(targets).tolist():
        masks[target // size, trial.block and trial.block(target)][target % size] = True
    found = list(found)
    for (place, block), mask in masks.items():
        found[place] = trial.change(found[place]) if trial.change else found[place].with_part(block, mask)
    return found


def seasonal_start(
    base: Background,
    outline: Probe,
    refit: Callable[[Background], Fitted],
    setting: Setting,
    dropped: Callable[[Fitted], Probe],
) -> Fitted | None:
    """The fit of `base` with the sinusoid that an `outline` of the data shows best, if it passes there.

    `dropped` probes a fit without its background.
    """

    def merit(probe: Probe, period: ndarray, cost: ndarray, _: int) -> float:
        return Trial(probe.adding(waves(period, np.ones(1), setting)), cost).verdict(None)[0].item()

    candidates = [*calendar_candidates(setting), *other_candidates(outline, setting, [], has_lags=False)]
    best = max(candidates, key=lambda each: merit(outline, *each), default=None)
    if best is None or merit(outline, *best) <= 0:
        return None
    fit = refit(base.with_part(Season(best[0].item(), 1), np.ones(1, dtype=bool)))
    return fit if merit(dropped(fit), *best) > 0 else None
