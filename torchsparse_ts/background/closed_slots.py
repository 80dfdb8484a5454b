"""Find the times of a cycle at which a series is always at its least."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.blocks.closed_slots import ClosedSlots
from torchsparse_ts.linalg.filters import lagged_products

LEAST_CYCLES = 4
# The value must be this rare in the other slots, or it is merely common, as zero is among rare counts.
MOST_ELSEWHERE = 0.25
MOST_CLOSED = 0.8  # of all rows
FALSE_ALARM = 1e-4
LONGEST_PERIOD = 400  # that is looked for where no calendar suggests it


def closed_slots(values: Tensor, position: np.ndarray, calendar: Iterable[float]) -> list[ClosedSlots]:
    """For each column of `values` (T, series) that is always at its least at some times of a cycle."""
    least = values.nan_to_num(torch.inf).amin(0)
    is_least = values == least
    repeats = is_least.sum(0)
    has_others = repeats < (~values.isnan()).sum(0)
    chosen = (has_others & (repeats >= LEAST_CYCLES) & (repeats <= MOST_CLOSED * len(values))).nonzero()[:, 0]
    if not len(chosen):
        return []
    hits = is_least[:, chosen].double().masked_fill_(values[:, chosen].isnan(), torch.nan).T
    whole_periods = {round(each) for each in calendar if each % 1 == 0}
    steps = position.round().astype(int)
    found = []
    for row, (series, recurrence) in enumerate(zip(chosen.tolist(), recurrences(hits).tolist(), strict=True)):
        best = 0
        for period in sorted({*whole_periods, recurrence} - {0}):
            if not (slots := _always(hits[row].cpu().numpy(), steps % period, period)):
                continue
            closed = ClosedSlots(series, period, slots, float(least[series]))
            if (count := closed.covers(position).sum()) > best:
                best = count
                widest = closed
        found += [widest] if best else []
    return found


def recurrences(hits: Tensor) -> Tensor:
    """For each row of 1, 0 and NaN: the shortest period with which its ones mostly recur, or 0 if none."""
    n = hits.shape[1]
    longest = min(LONGEST_PERIOD, n // LEAST_CYCLES)
    products = lagged_products((hits - hits.nanmean(1, keepdim=True)).nan_to_num_(0.0), longest)
    overlap = 1 - torch.arange(longest + 1, device=hits.device) / n
    correlation = (products / (products[:, :1] * overlap)).nan_to_num(0.0)
    # One long stretch correlates with itself at every short lag, so a period must come after a trough.
    correlation = correlation * (correlation.cummin(1).values < 0)
    peak = correlation.amax(1)
    period = (correlation > 0.95 * peak.unsqueeze(1)).char().argmax(1)
    return period * (peak > 1 / 2) * (hits.nansum(1) >= LEAST_CYCLES)


def _always(hits: np.ndarray, slot: np.ndarray, period: int) -> tuple[int, ...]:
    rows = np.bincount(slot, ~np.isnan(hits), period)
    hit = np.bincount(slot, hits == 1, period)
    always = (hit == rows) & (rows >= LEAST_CYCLES)
    elsewhere = (hit[~always].sum() + 1) / (rows[~always].sum() + 1)
    if elsewhere > MOST_ELSEWHERE:
        return ()
    return tuple(np.flatnonzero(always & (period * elsewhere**rows < FALSE_ALARM)).tolist())
