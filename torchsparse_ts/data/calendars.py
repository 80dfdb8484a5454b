"""Times as people write them: 20191231, 201912, 202053, 1990Q1, 1960 Jan, 2020-W53, 31.12.2019 and 09:30."""

import numpy as np
import pandas as pd

from torchsparse_ts.core.calendar import MONTHS

FIRST_YEAR, LAST_YEAR = 1700, 2200
MOST_WEEKS = 53
TWO_DIGITS = 100  # A code gives them to its month or week, and to any day.
# Fewer numbers than this may look like dates by chance.
LEAST_CODES = 5
DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %Y", "%Y %b", "%Y-%b", "%b-%Y"),
    *("%d %B %Y", "%B %d, %Y", "%B %Y", "%Y %B"),
)
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S")


def from_codes(index: pd.Index, name: str, least: int = LEAST_CODES) -> pd.Index | None:
    """Numbers as days, months or weeks, if every one of them is such a code; else None."""
    values = index.to_numpy(float, na_value=np.nan)
    if len(values) < least or not values.min() > TWO_DIGITS * FIRST_YEAR or (values % 1).any():
        return None
    year, part = np.divmod(values, TWO_DIGITS)
    if year.min() >= TWO_DIGITS * FIRST_YEAR and year.max() < TWO_DIGITS * LAST_YEAR:
        days = pd.to_datetime(index.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return None if days.hasnans else days
    # Codes within one year count evenly as they are, and so may row numbers.
    even = least > 1 and not (np.ptp(year) and np.ptp(np.diff(np.unique(values))))
    if year.max() >= LAST_YEAR or part.min() < 1 or part.max() > MOST_WEEKS or even:
        return None
    return _periods(index, year, part, "M" if part.max() <= MONTHS else "W", name)


def from_text(index: pd.Index, name: str) -> pd.Index | None:
    """Text as periods, times of day, or dates of the one format that fits all of it; else None."""
    text = index.astype(str).str.strip()
    year, kind, part = text.str.extract(r"(?i)^(\d{4})[-: ]?([QMW])(\d\d?)$").to_numpy().T
    if len(text) and not pd.isna(kind).any() and len(kinds := {each.upper() for each in kind}) == 1:
        return _periods(index, year.astype(int), part.astype(int), kinds.pop(), name)
    if len(text) and text.str.fullmatch(r"\d\d?:\d\d(:\d\d(\.\d+)?)?").all():
        return pd.to_timedelta(text.where(text.str.count(":") > 1, text + ":00"))
    if not len(text) or not text.str.contains(r"\d{4}").all():
        return None
    forms = [date + time for date in DATE_FORMATS for time in TIME_FORMATS]
    forms = [form for form in forms if pd.to_datetime(text[:1], format=form, errors="coerce").notna()[0]]
    readings = {form: pd.to_datetime(text, format=form, errors="coerce") for form in forms}
    readings = {form: dates for form, dates in readings.items() if not dates.hasnans}
    if len({tuple(dates.asi8) for dates in readings.values()}) > 1:
        raise ValueError(
            f"{name} has {index[0]!r}, which is not an unambiguous date: {' and '.join(readings)} both fit. "
            "Convert it with pd.to_datetime(..., format=...)."
        )
    return next(iter(readings.values()), None)


def _periods(index: pd.Index, year: np.ndarray, part: np.ndarray, kind: str, name: str) -> pd.Index:
    """The periods of each `year` and its `part`: a month, quarter or week, for `kind` "M", "Q" or "W"."""
    years, parts = (pd.Index(each.astype(int)) for each in (year, part))
    if kind == "W":
        text = years.astype(str) + "-" + parts.astype(str) + "-1"
        form = "%G-%V-%u"
    else:
        text = years.astype(str) + "-" + (parts * (3 if kind == "Q" else 1)).astype(str)
        form = "%Y-%m"
    days = pd.to_datetime(text, format=form, errors="coerce")
    if kind == "W":  # pandas 2 runs on into the next year.
        days = days.where(days.strftime("%G") == years.astype(str))
    if days.hasnans:
        unit = {"W": "ISO week", "M": "month", "Q": "quarter"}[kind]
        raise ValueError(
            f"{name} has {index[days.isna().argmax()]}, which is no {unit}. If these are weeks of another "
            "calendar, replace each by the date of its first day."
        )
    return days.to_period(kind).rename(index.name)
