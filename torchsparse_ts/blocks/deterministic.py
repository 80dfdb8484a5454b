"""The trends and seasons that the user names. Unlike those of the background, they are shown in tables."""

from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from torchsparse_ts.blocks.season import harmonics_of
from torchsparse_ts.core.calendar import MONTHS
from torchsparse_ts.linalg.checks import require_memory, require_positive_integers
from torchsparse_ts.linalg.devices import CPU

# A period up to a year of months gets every harmonic, which equals a level for each season. A longer one is
# taken to be smooth.
FULL_SEASON, SMOOTH_HARMONICS = MONTHS, 3
MAX_HARMONICS = 1000
# What a user may name: a trend, or a season as its period and its number of harmonics.
Named = Literal["trend"] | tuple[float, int]


def named_terms(wanted: Any) -> Iterator[Any]:
    """Each "trend", and each season as its period and its number of harmonics, which may be None."""
    if wanted is None:
        return
    is_list = isinstance(wanted, Iterable) and not isinstance(wanted, str | tuple)
    for item in wanted if is_list else [wanted]:
        is_trend = isinstance(item, str) and item == "trend"
        is_pair = isinstance(item, tuple) and len(item) == 2
        yield item if is_trend or is_pair else (item, None)


def resolved_terms(wanted: Any) -> list[Named]:
    """The user's `deterministic`, checked, with periods in steps and the default number of harmonics."""
    return [item if item == "trend" else _season(*item) for item in named_terms(wanted)]


def _season(period: Any, harmonics: Any) -> tuple[float, int]:
    """A season's period and number of harmonics, checked, with the default for that number filled in."""
    if not (isinstance(period, Real) and 2 <= float(period) < np.inf):
        raise ValueError(
            "deterministic is 'auto', 'search', None, or a list of 'trend', periods ≥ 2 and "
            f"(period, harmonics); got {period!r}."
        )
    period = float(period)
    if harmonics is None:
        harmonics = int(period / 2) if period <= FULL_SEASON else SMOOTH_HARMONICS
    if not (isinstance(harmonics, Integral) and 1 <= int(harmonics) <= period / 2):
        raise ValueError(f"A period of {period:g} has 1 to {int(period / 2)} harmonics; got {harmonics!r}.")
    require_harmonics(int(harmonics))
    return period, int(harmonics)


def deterministic_terms(named: list[Named], positions: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of the `named` trends and seasons at the `positions`, by name."""
    terms = {}
    for item in named:
        if item == "trend":
            terms["trend"] = positions
            continue
        period, harmonics = item
        require_memory(
            4 * harmonics * len(positions), f"{harmonics:,} harmonics of {len(positions):,} rows", CPU
        )
        terms |= harmonics_of(period, harmonics, positions)
    return terms


def require_harmonics(harmonics: int) -> None:
    require_positive_integers(harmonics=harmonics)
    if harmonics > MAX_HARMONICS:
        raise ValueError(f"A season has at most {MAX_HARMONICS:,} harmonics; got {harmonics:,}.")
