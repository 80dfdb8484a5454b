"""Indexes, time zones and calendar steps, each as a kind and its plain parts; and the way back."""

import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from dateutil import relativedelta, tz

Parts = tuple[str, tuple]


def index_parts(index: pd.Index) -> Parts:
    """The kind of an `index`, and the arguments from which `BUILDERS` makes it again."""
    match index:
        case pd.MultiIndex():
            return "levels", tuple(index.get_level_values(level) for level in range(index.nlevels))
        case pd.RangeIndex():
            return "range", (index.start, index.stop, index.step, index.name)
        case pd.CategoricalIndex():
            return "categories", (index.codes, index.categories, index.ordered, index.name)
        case pd.PeriodIndex():
            return "periods", (index.asi8, index.freq, index.name)
        case pd.DatetimeIndex():
            instants = index if index.tz is None else index.tz_convert(None)
            return "dates", (instants.to_numpy(), index.tz, index.freq, index.name)
        case pd.TimedeltaIndex():
            return "durations", (index.to_numpy(), index.freq, index.name)
    if isinstance(index.dtype, pd.ArrowDtype):
        # Python's own values, so that the file opens without pyarrow.
        return "index", (index.to_numpy(object), None, index.name)
    if isinstance(index, pd.IntervalIndex):
        return "intervals", (index.left, index.right, index.closed, index.name)
    return "index", (index.to_numpy(), str(index.dtype), index.name)


def zone_parts(zone: datetime.tzinfo) -> Parts:
    """A time `zone` by its offset or its name."""
    if (offset := zone.utcoffset(None)) is not None:
        return "fixed zone", (offset.total_seconds(), zone.tzname(None))
    if isinstance(zone, tz.tzlocal):
        return "local zone", ()
    if isinstance(zone, tz.tzfile):
        # dateutil knows only the file that it read, which may be a link such as /etc/localtime.
        name = Path(zone._filename).resolve().as_posix().partition("zoneinfo/")[2] or zone._filename
        return "zone", (name,)
    return "zone", (str(zone),)


def offset_parts(offset: pd.offsets.BaseOffset) -> Parts:
    """A calendar step by its class and arguments. Its name, such as "bh", would lose hours and holidays."""
    words = {name: part for name, part in offset.kwds.items() if name != "calendar"}
    if calendar := offset.kwds.get("calendar"):
        words |= {
            "weekmask": "".join("01"[int(day)] for day in calendar.weekmask),
            "holidays": calendar.holidays.astype(str).tolist(),
        }
    if offset.normalize:
        words["normalize"] = True
    kind = next(each for each in type(offset).__mro__ if getattr(pd.offsets, each.__name__, None) is each)
    return "offset", (kind.__name__, offset.n, words)


def _offset(name: str, count: int, words: dict[str, Any]) -> pd.offsets.BaseOffset:
    kind = getattr(pd.offsets, name)
    if not issubclass(kind, pd.offsets.BaseOffset):
        raise ValueError(f"{name} is no calendar step.")
    return kind(count, **words)


def _fixed_zone(seconds: float, name: str | None) -> datetime.timezone:
    offset = datetime.timedelta(seconds=seconds)
    unnamed = datetime.timezone(offset)
    return unnamed if name in (None, unnamed.tzname(None)) else datetime.timezone(offset, str(name))


def _dates(instants: np.ndarray, zone: Any, freq: Any, name: Any) -> pd.DatetimeIndex:
    """The index of these `instants`, which are in UTC if it has a `zone`."""
    dates = pd.DatetimeIndex(instants, name=name)
    if zone is not None:
        dates = dates.tz_localize("UTC").tz_convert(zone)
    try:
        return pd.DatetimeIndex(dates, freq=freq)
    except ValueError:
        # pandas makes some ranges, such as business hours across a change of time, that fail its own check.
        return dates


BUILDERS: dict[str, Callable[..., Any]] = {
    "levels": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "categories": lambda *codes: pd.CategoricalIndex(pd.Categorical.from_codes(*codes[:3]), name=codes[3]),
    "periods": lambda ordinals, freq, name: pd.PeriodIndex.from_ordinals(ordinals, freq=freq, name=name),
    "dates": _dates,
    "durations": lambda values, freq, name: pd.TimedeltaIndex(values, freq=freq, name=name),
    "intervals": pd.IntervalIndex.from_arrays,
    "index": lambda values, dtype, name: pd.Index(values, dtype=dtype, name=name, tupleize_cols=False),
    "fixed zone": _fixed_zone,
    "local zone": tz.tzlocal,
    "zone": lambda name: pd.DatetimeTZDtype(tz=name).tz,
    "offset": _offset,
    "weekday": relativedelta.weekday,
    "frequency": pd.tseries.frequencies.to_offset,
}
