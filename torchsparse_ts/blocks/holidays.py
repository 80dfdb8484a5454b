"""The effects of holidays, which are taken out of a series before the fit and put back into predictions.

As a term of the mean, a holiday would be carried on to later days by the lags. Taken out, it is not.
Times are wall-clock hours since 1970 began.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from torchsparse_ts.blocks.findings import Finding
from torchsparse_ts.core.calendar import HOURS, WEEK

NEIGHBOURS = np.arange(-3, 4)  # days from a holiday, which reach from a Thursday to the end of its weekend


@dataclass(frozen=True, eq=False)
class Holidays:
    """The `days` of each named holiday, and their effect on each series.

    A holiday and each of its neighbouring days is a term, with two coefficients in `coef` (2, terms, series).
    One is a plain effect. The other multiplies the `slack` (hours of the week, series), which is how far the
    quietest day of the week lies from this one. So a holiday that acts as a Sunday does nothing on a Sunday.

    If a series `is_ratio`, effects add to the logarithm of its value plus `shift`; else to the value itself.
    From year to year an effect varies by the share `doubt` of itself.
    """

    days: dict[str, np.ndarray]
    coef: np.ndarray
    slack: np.ndarray
    is_ratio: np.ndarray
    shift: np.ndarray
    doubt: np.ndarray

    @property
    def names(self) -> list[str]:
        return [f"{name} {offset:+d}" if offset else name for name in self.days for offset in NEIGHBOURS]

    def effects(self, hours: np.ndarray) -> np.ndarray:
        """The sum of all effects at each of the `hours`, (times, series)."""
        marks = indicators(self.days, hours)
        return marks @ self.coef[0] + (marks @ self.coef[1]) * self.slack[hours % (WEEK * HOURS)]

    def mean_effects(self, hours: np.ndarray) -> np.ndarray:
        """Each term's mean effect on those of the `hours` that it covers, (terms, series)."""
        marks = indicators(self.days, hours)
        slack = marks.T @ self.slack[hours % (WEEK * HOURS)] / marks.sum(0).clip(1)[:, None]
        return self.coef[0] + self.coef[1] * slack

    def applied(self, values: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The `values` (..., series) with these `effects` put in. Minus the effects takes them out."""
        scaled = ((values + self.shift) * np.exp(effects * self.is_ratio) - self.shift).clip(0)
        return np.where(self.is_ratio & (effects != 0), scaled, values + effects)


def described_holiday(name: str, size: float, is_ratio: bool) -> Finding:
    line = f"{name}, {size:.3g} times the usual" if is_ratio else f"{name}, {size:+.3g}"
    return Finding("holiday", float(size), line, time=name)


def indicators(days: dict[str, np.ndarray], hours: np.ndarray) -> sparse.csr_array:
    """The matrix (times, terms) that marks the `hours` of each holiday and of each neighbouring day.

    A day belongs only to the holidays that are nearest, so that two large effects cannot cancel on it.
    """
    today = hours // HOURS
    every = np.concatenate(list(days.values()))
    is_free = {
        offset: ~np.isin(today, every[:, None] + np.arange(1 - abs(offset), abs(offset)))
        for offset in NEIGHBOURS
    }
    rows = [
        np.flatnonzero(np.isin(today, own + offset) & is_free[offset])
        for own in days.values()
        for offset in NEIGHBOURS
    ]
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array(
        (np.ones(starts[-1]), np.concatenate(rows), starts), (len(hours), len(rows))
    ).tocsr()
