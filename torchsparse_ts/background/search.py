"""Add the best group of background terms that passes its test against a fit, and look again."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.background.evidence import Evidence
from torchsparse_ts.background.offers import offers
from torchsparse_ts.background.season_offers import periods
from torchsparse_ts.background.setting import Offer, Setting
from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.block import NEEDLESS_T
from torchsparse_ts.blocks.season import Season
from torchsparse_ts.core.terms import Terms
from torchsparse_ts.estimation.probe import Probe
from torchsparse_ts.estimation.select.automatic import CONFIRMED

MAX_REFITS, MAX_GROUPS = 3, 12  # and so many groups between two fits
# A group must leave a target this many degrees of freedom for each of its terms.
ROWS_PER_TERM = 5
Fitted = TypeVar("Fitted")


def settled(
    plain: Fitted,
    refit: Callable[[Background], Fitted],
    setting: Setting,
    probe: Callable[[Fitted, bool], Probe],
    statistics: Callable[[Fitted], tuple[Terms, Tensor]],
    start: tuple[Background, Fitted] | None = None,
) -> tuple[Background, Fitted]:
    """The background, and the fit with it, from the `plain` fit with none, or from another `start`.

    `probe` probes a fit, with or without its links, and `statistics` gives its terms and their t.
    """
    found, fit = start or (Background(), plain)
    for _ in range(MAX_REFITS):
        with torch.no_grad():
            kept = _pruned(found, *statistics(fit)) if found.parts else found
            more = _extended(kept, partial(probe, fit), setting)
        if more is found:
            break
        found = more
        fit = refit(more) if more else plain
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
    passing = [(merit, wave) for wave in waves if (merit := _judged(wave, outline, None)[0]) > 0]
    if not passing:
        return None
    best = max(passing, key=lambda each: each[0])[1]
    fit = refit(best.added(base, np.ones(1, dtype=bool)))
    return fit if _judged(best, dropped(fit), None)[0] > 0 else None


def _extended(found: Background, probed: Callable[[bool], Probe], setting: Setting) -> Background:
    """With each group that passes, best first. It is `found` itself if none does."""
    probe = probed(True)
    unlinked = None
    taken: list[tuple[Tensor, Tensor]] = []
    for _ in range(MAX_GROUPS):
        judged = []
        for offer in offers(probe, setting, found):
            if offer.replaces_links and unlinked is None:
                unlinked = reduce(lambda old, new: old.absorbing(*new), taken, probed(False))
            every = torch.ones(len(probe.residual), dtype=torch.bool)
            fair = probe if offer.excused is None else probe.absorbing(offer.excused, every)
            judged.append((*_judged(offer, fair, unlinked if offer.replaces_links else None), offer))
        passing = [each for each in judged if each[0] > 0]
        if not passing:
            break
        # Slots could draw the calendar's smooth seasons too, but are there for what those leave.
        if any(offer.period in setting.calendar and not offer.has_slots for *_, offer in passing):
            passing = [each for each in passing if not each[2].has_slots]
        _, targets, best = max(passing, key=lambda each: each[0])
        found, had_levels = best.added(found, targets), found.run_levels
        if found.run_levels != had_levels:
            break  # Levels of runs are tested by a proxy, so only a refit shows what they leave.
        for columns in (each for each in (best.excused, best.columns) if each is not None):
            taken.append((columns, torch.from_numpy(targets)))
            probe = probe.absorbing(*taken[-1])
            unlinked = unlinked and unlinked.absorbing(*taken[-1])
    return found


def _pruned(found: Background, terms: Terms, statistics: Tensor) -> Background:
    """Without what the fit shows to be needless. It is `found` itself if nothing is."""
    t = np.atleast_2d(statistics.abs().nan_to_num(0.0).numpy())
    spans = found.spans(terms)
    strengths = np.column_stack(
        [np.where(targets, part.strength(t[:, spans[part]]), np.inf) for part, targets in found.parts.items()]
    )
    # Two trends or shifts that stand in for each other are both weak, so each target loses only its weakest.
    weakest = np.where(strengths.min(1) < NEEDLESS_T, strengths.argmin(1), -1)
    kept = {}
    for number, (part, targets) in enumerate(found.parts.items()):
        if (left := targets & (weakest != number)).any():
            kept[part.trimmed(t[:, spans[part]])] = left
    is_unchanged = weakest.max() < 0 and kept.keys() == found.parts.keys()
    return found if is_unchanged else replace(found, parts=kept)


def _gain(offer: Offer, probe: Probe) -> tuple[Tensor, Tensor]:
    """Each target's likelihood ratio, and its degrees of freedom."""
    effects = probe.effects(offer.columns)
    count = (~effects.isnan()).sum(1)
    counts = ROWS_PER_TERM * count <= probe.freedom[:, 0]
    if offer.rival is not None:
        own, other = (each.nan_to_num(0.0).clamp_min(0) for each in (effects, probe.effects(offer.rival)))
        counts &= (own[:, 0] > 0) & (own.norm() > other.norm())
    return probe.ratio(effects.square().nansum(1, keepdim=True))[:, 0] * counts, count


def _gain_over_links(offer: Offer, gain: Tensor, probe: Probe, unlinked: Probe) -> Tensor:
    """A few links stand in well for a factor, so it may also win by saving the cost of selecting them."""
    explained = (probe.basis @ unlinked.residual.unsqueeze(-1)).square().sum(1)
    worth = (unlinked.ratio(explained) - CONFIRMED**2 * (unlinked.freedom - probe.freedom))[:, 0]
    return torch.maximum(worth + gain, _gain(offer, unlinked)[0]) - worth.clamp_min(0)


def _judged(offer: Offer, probe: Probe, unlinked: Probe | None) -> tuple[float, np.ndarray]:
    """By how much −log p exceeds the threshold, and the targets that would keep the group."""
    gain, count = _gain(offer, probe)
    gain = gain if unlinked is None else _gain_over_links(offer, gain, probe, unlinked)

    def verdict(inflation: Tensor) -> tuple[float, Evidence]:
        # Each target's inflation is noisy, which costs a sum of weak gains more than the mean one does.
        own, mean = (
            Evidence(
                (gain / factors.clamp_min(1).prod(-1) - offer.allowance).clamp_min(0).numpy(), count.numpy()
            )
            for factors in (inflation, inflation.mean(0))
        )
        each = own.each() - offer.threshold
        together = max(float(one.together(probe.dependence)) for one in (own, mean)) - offer.threshold
        if offer.scope == "each":
            return max(each.max(), each.clip(0).sum() / probe.dependence.largest), own
        return together if offer.scope == "all" and offer.replaces_links else max(each.max(), together), own

    if verdict(torch.ones(len(gain), 2).double())[0] <= 0:
        return 0.0, np.zeros(len(gain), dtype=bool)
    merit, evidence = verdict(probe.inflation(offer.columns))
    if offer.scope == "all":
        return merit, np.ones(len(gain), dtype=bool)
    targets = evidence.each() > offer.threshold if offer.scope == "each" else evidence.showing()
    return merit * targets.any(), targets
