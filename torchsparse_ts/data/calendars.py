"""Times as people write them: 20191231, 201912, 202053, 1990Q1, 1990M01, 2020-W53 and 09:30."""

import numpy as np
import pandas as pd

FIRST_YEAR, LAST_YEAR = 1700, 2200
# Fewer numbers than this may look like dates by chance.
LEAST_CODES = 5


def from_codes(index: pd.Index, name: str, least: int = LEAST_CODES) -> pd.Index | None:
    """Numbers as days, months or weeks, if every one of them is such a code; else None."""
    values = index.to_numpy(float, na_value=np.nan)
    if len(values) < least or not values.min() > 100 * FIRST_YEAR or (values % 1).any():
        return None
    if values.min() > 10_000 * FIRST_YEAR and values.max() < 10_000 * LAST_YEAR:
        days = pd.to_datetime(index.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return None if days.hasnans else days
    year, part = np.divmod(values, 100)
    # Within one year, such codes count evenly as they are.
    if year.max() >= LAST_YEAR or part.min() < 1 or part.max() > 53 or (least > 1 and not np.ptp(year)):
        return None
    return _periods(index, year, part, "M" if part.max() <= 12 else "W", name)


def from_text(index: pd.Index, name: str) -> pd.Index | None:
    """Text as quarters, months, weeks or times of day, if all of it has one of those forms; else None."""
    text = index.astype(str).str.strip()
    year, kind, part = text.str.extract(r"(?i)^(\d{4})[-: ]?([QMW])(\d\d?)$").to_numpy().T
    if len(text) and not pd.isna(kind).any() and len(kinds := {each.upper() for each in kind}) == 1:
        return _periods(index, year.astype(int), part.astype(int), kinds.pop(), name)
    if len(text) and text.str.fullmatch(r"\d\d?:\d\d(:\d\d(\.\d+)?)?").all():
        return pd.to_timedelta(text.where(text.str.count(":") > 1, text + ":00"))
    return None


def _periods(index: pd.Index, year: np.ndarray, part: np.ndarray, kind: str, name: str) -> pd.Index:
    years, parts = (pd.Index(each.astype(int)) for each in (year, part))
    if kind == "W":
        text, form = years.astype(str) + "-" + parts.astype(str) + "-1", "%G-%V-%u"
    else:
        text, form = years.astype(str) + "-" + (parts * (3 if kind == "Q" else 1)).astype(str), "%Y-%m"
    days = pd.to_datetime(text, format=form, errors="coerce")
    if days.hasnans:
        unit = {"W": "ISO week", "M": "month", "Q": "quarter"}[kind]
        raise ValueError(
            f"{name} has {index[days.isna().argmax()]}, which is no {unit}. If these are weeks of another "
            "calendar, replace each by the date of its first day."
        )
    return days.to_period(kind).rename(index.name)
