"""Numbers, labels and tables as JSON and plain arrays, and back."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

OFFSETS = {kind.__name__: kind for kind in (pd.DateOffset, pd.offsets.CustomBusinessDay)}


def plain(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`. Its arrays are added to `arrays`."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.number | np.bool_) and not isinstance(value, np.timedelta64):
        number = value.item() if isinstance(value, np.generic) else value
        return number if np.isfinite(number) else {"kind": "float", "of": str(number)}
    if isinstance(value, list | range | set):
        return [plain(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        arrays[name := f"array{len(arrays)}"] = value
        return {"kind": "array", "of": name}
    kind, parts = _parts(value)
    return {"kind": kind, "of": plain(list(parts), arrays)}


def restored(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [restored(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if node["kind"] in ("array", "float"):
        return arrays[node["of"]] if node["kind"] == "array" else float(node["of"])
    return BUILDERS[node["kind"]](*restored(node["of"], arrays))


def _parts(value: Any) -> tuple[str, tuple]:
    match value:
        case tuple():
            return "tuple", value
        case Mapping():
            return "dict", tuple(map(list, value.items()))
        case torch.Tensor():
            return "tensor", (value.detach().cpu().numpy(),)
        case np.ndarray():
            return "objects", (value.ravel().tolist(), value.shape)
        case pd.DataFrame() if value.dtypes.nunique() == 1 and value.dtypes.iloc[0].kind in "biuf":
            return "matrix", (value.to_numpy(), value.index, value.columns)
        case pd.DataFrame():
            return "table", ([pd.Index(column) for _, column in value.items()], value.index, value.columns)
        case pd.Series():
            return "series", (value.to_numpy(), value.index, value.name)
        case pd.Index():
            return _index_parts(value)
        case pd.Timestamp() | pd.Timedelta() | pd.Period():
            return "time", (pd.Index([value]),)
        case datetime.datetime() | datetime.timedelta() | np.datetime64() | np.timedelta64():
            return "time", (pd.Index([value]),)
        case pd.Interval():
            return "interval", (value.left, value.right, value.closed)
        case datetime.date():
            return "date", (value.isoformat(),)
        case pd.offsets.BaseOffset() if type(value).__name__ in OFFSETS:
            words = {name: part for name, part in value.kwds.items() if name != "calendar"}
            return "offset", (type(value).__name__, value.n, words)
        case pd.offsets.BaseOffset():
            return "frequency", (value.freqstr,)
    raise TypeError(f"A {type(value).__name__} cannot be saved: {value!r}.")


def _index_parts(index: pd.Index) -> tuple[str, tuple]:
    match index:
        case pd.MultiIndex():
            return "levels", tuple(index.get_level_values(level) for level in range(index.nlevels))
        case pd.RangeIndex():
            return "range", (index.start, index.stop, index.step, index.name)
        case pd.CategoricalIndex():
            return "categories", (index.codes, index.categories, index.ordered, index.name)
        case pd.PeriodIndex():
            return "periods", (index.asi8, index.freqstr, index.name)
        case pd.DatetimeIndex():
            # A zone that dateutil read has no name of its own, only that of its file.
            zone = index.tz and getattr(index.tz, "_filename", str(index.tz)).rpartition("zoneinfo/")[2]
            zone = "UTC" if zone == "tzutc()" else zone
            return "dates", (
                (index.tz_convert(None) if zone else index).to_numpy(),
                zone,
                index.freq,
                index.name,
            )
        case pd.TimedeltaIndex():
            return "durations", (index.to_numpy(), index.freq, index.name)
    return "index", (index.to_numpy(), str(index.dtype), index.name)


def _dates(values: np.ndarray, zone: str | None, freq: Any, name: Any) -> pd.DatetimeIndex:
    dates = pd.DatetimeIndex(values, name=name)
    return pd.DatetimeIndex(dates.tz_localize("UTC").tz_convert(zone) if zone else dates, freq=freq)


BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "dict": lambda *items: dict(items),
    "tensor": torch.from_numpy,
    "objects": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
    "matrix": pd.DataFrame,
    "table": lambda parts, index, columns: (
        pd.DataFrame(dict(enumerate(parts)), range(len(index))).set_axis(index).set_axis(columns, axis=1)
    ),
    "series": lambda values, index, name: pd.Series(values, index, name=name),
    "time": lambda index: index[0],
    "interval": pd.Interval,
    "date": datetime.date.fromisoformat,
    "offset": lambda kind, count, words: OFFSETS[kind](count, **words),
    "frequency": pd.tseries.frequencies.to_offset,
    "levels": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "categories": lambda *codes: pd.CategoricalIndex(pd.Categorical.from_codes(*codes[:3]), name=codes[3]),
    "periods": lambda ordinals, freq, name: pd.PeriodIndex.from_ordinals(ordinals, freq=freq, name=name),
    "dates": _dates,
    "durations": lambda values, freq, name: pd.TimedeltaIndex(values, freq=freq, name=name),
    "index": lambda values, dtype, name: pd.Index(values, dtype=dtype, name=name, tupleize_cols=False),
}
