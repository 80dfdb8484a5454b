"""The seasons that a calendar suggests."""

import numpy as np
import pandas as pd

from torchsparse_ts.core.calendar import MONTHS, SHORTEST_MONTH, WEEK, YEAR
from torchsparse_ts.data.clock import instants, on_wall

DAY = 86_400  # seconds
SAMPLED_ROWS = 500


def calendar_periods(index: pd.Index, position: np.ndarray) -> dict[float, str]:
    """The day, week and year in steps, for times at these positions on their clock."""
    if not isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) or len(index) < 2:
        return {}
    times = on_wall(instants(index))
    steps_a_day = (position[-1] - position[0]) / ((times[-1] - times[0]).total_seconds() / DAY)
    if steps_a_day * SHORTEST_MONTH <= 1:
        periods = {"year": MONTHS / round(MONTHS / YEAR / steps_a_day)}
    else:
        # Closed hours and days take no steps, so count those between a time and the same time a week on.
        periods = {"day": _steps_in(1, times, position), "week": _steps_in(WEEK, times, position)}
        periods["year"] = YEAR * (periods["week"] / WEEK or steps_a_day)
    return {float(period): name for name, period in reversed(periods.items()) if period >= 2}


def _steps_in(days: int, times: pd.DatetimeIndex, position: np.ndarray) -> float:
    """The median number of steps from a time to that so many `days` later, or 0 if no such pair was seen."""
    rows = np.arange(0, len(times), max(1, len(times) // SAMPLED_ROWS))
    later = times[rows] + pd.Timedelta(days=days)
    found = times.searchsorted(later).clip(max=len(times) - 1)
    steps = (position[found] - position[rows])[times[found] == later]
    return float(np.median(steps)) if len(steps) else 0.0
