"""Add the best group of background terms that passes its test against a fit, and look again."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.offers import offers
from torchsparse_ts.background.season_offers import periods
from torchsparse_ts.background.setting import Setting
from torchsparse_ts.background.trial import Trial
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.estimation.probe import Probe

MAX_REFITS, MAX_GROUPS = 3, 12  # and so many groups between two fits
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
    for _ in range(MAX_REFITS):
        with torch.no_grad():
            more = _extended(found, partial(probe, fit), setting)
        if more is found:
            break
        found = more
        fit = refit(more, fit)
    return found, fit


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
    waves = [
        setting.offer(Season(period, 1), cost)
        for period, cost, _ in periods(outline, setting, [], has_lags=False)
    ]
    best = _best([Trial.of(wave, outline) for wave in waves])
    if best is None:
        return None
    fit = refit(best.offer.added(base, np.ones(1, dtype=bool)))
    return fit if _best([Trial.of(best.offer, dropped(fit))]) else None


def _extended(found: Background, probed: Callable[[bool], Probe], setting: Setting) -> Background:
    """With each group that passes, best first. It is `found` itself if none does."""
    probe = probed(True)
    unlinked = None
    taken: list[tuple[Tensor, Tensor]] = []
    for _ in range(MAX_GROUPS):
        offered = list(offers(probe, setting, found))
        if unlinked is None and any(offer.replaces_links for offer in offered):
            unlinked = reduce(lambda old, new: old.absorbing(*new), taken, probed(False))
        trials = [Trial.of(offer, probe, unlinked) for offer in offered]
        best = _best(trials)
        # Slots could draw the calendar's smooth seasons too, but are there for what those leave.
        smooth = [each for each in trials if not each.offer.has_slots]
        if (
            best
            and best.offer.has_slots
            and _best([each for each in smooth if each.offer.period in setting.calendar])
        ):
            best = _best(smooth)
        if best is None:
            break
        _, targets = best.verdict
        had_levels = found.run_levels
        found = best.offer.added(found, targets)
        if found.run_levels != had_levels:
            break  # Levels of runs are tested by a proxy, so only a refit shows what they leave.
        for columns in (best.offer.excused, best.offer.columns):
            if columns is not None:
                taken.append((columns, torch.from_numpy(targets)))
                probe = probe.absorbing(*taken[-1])
                unlinked = unlinked and unlinked.absorbing(*taken[-1])
    return found


def _best(trials: list[Trial]) -> Trial | None:
    """Of those that pass. A verdict is costly, and is not asked of one whose bound is too low."""
    best = None
    merit = 0.0
    for trial in sorted(trials, key=lambda each: -each.bound):
        if trial.bound > merit and trial.verdict[0] > merit:
            best = trial
            merit = trial.verdict[0]
    return best
