"""The days of holidays: those of a country or a region, or the user's own."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import instants, on_wall
from torchsparse_ts.data.foreign import as_pandas
from torchsparse_ts.data.times import given_times, is_dated

SPARE_YEARS = 30  # on each side of the data. A fit keeps these dates, so that it needs no package later.


def holiday_days(holidays: Any, times: pd.Index) -> dict[str, np.ndarray]:
    """The setting `holidays` as the days since 1970 of each named holiday, for data at these `times`."""
    years = range(times.year.min() - SPARE_YEARS, times.year.max() + SPARE_YEARS + 1)
    holidays = _calendar(holidays) if isinstance(holidays, str) else as_pandas(holidays)
    dates: dict[Any, Any] = defaultdict(list)
    if hasattr(holidays, "get_list"):  # A calendar of the package, which fills in a year once it is asked.
        calendar = deepcopy(holidays)
        for year in years:
            calendar.get(f"{year}-01-01")
        for day in sorted(calendar):
            for name in calendar.get_list(day):
                dates[name].append(day)
    else:
        dates = dict(holidays) if isinstance(holidays, Mapping) else {"holiday": holidays}
    if not any(np.size(own) for own in dates.values()):
        raise ValueError("holidays has no date.")
    return {str(name): _days(own) for name, own in dates.items()}


def wall_hours(times: pd.Index) -> np.ndarray:
    """The wall-clock hours since 1970 began of the `times`, which may be the last level of an index."""
    times = times.get_level_values(-1)
    if not is_dated(times):
        raise ValueError("holidays needs the date of each row. Index the data by their dates.")
    return on_wall(instants(times)).to_numpy().astype("datetime64[h]").astype(int)


def _calendar(code: str) -> Any:
    """The calendar of the `holidays` package for a `code` such as "US" or "DE-BY"."""
    try:
        import holidays
    except ImportError:
        raise ImportError(
            f"holidays={code!r} needs a package: pip install 'torchsparse_ts[holidays]'."
        ) from None
    country, _, region = code.partition("-")
    try:
        return holidays.country_holidays(country, subdiv=region or None)
    except NotImplementedError as error:
        raise ValueError(
            f"holidays must be a code such as 'US' or 'DE-BY', or a list of dates; got {code!r} ({error})."
        ) from None


def _days(dates: Any) -> np.ndarray:
    """One holiday's `dates` as days since 1970 began."""
    try:
        times = given_times(list(dates) if isinstance(dates, set) else dates, "holidays", dated=True)
        return np.unique(wall_hours(times).astype("datetime64[h]").astype("datetime64[D]").astype(int))
    except ValueError as error:
        raise ValueError(
            "holidays must be a code such as 'US', a list of dates, or a dict from each name to its dates; "
            f"got {dates!r}."
        ) from error
