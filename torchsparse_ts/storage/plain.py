"""Numbers, labels and tables as JSON and plain arrays, and back."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from dateutil import relativedelta

from torchsparse_ts.storage import labels


def plain(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`. Its arrays are added to `arrays`."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float | np.number | np.bool_) and not isinstance(value, np.timedelta64):
        number = value.item() if isinstance(value, np.generic) else value
        return number if np.isfinite(number) else {"kind": "float", "of": str(number)}
    if isinstance(value, list | range | set):
        return [plain(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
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


def _parts(value: Any) -> labels.Parts:
    """The kind of a `value`, and the arguments from which `BUILDERS` makes it again."""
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
            return labels.index_parts(value)
        case pd.Period() | datetime.datetime() | datetime.timedelta() | np.datetime64() | np.timedelta64():
            return "time", (pd.Index([value]),)
        case pd.Interval():
            return "interval", (value.left, value.right, value.closed)
        case datetime.date():
            return "date", (value.isoformat(),)
        case datetime.time():
            return "time of day", (value.isoformat(),)
        case datetime.tzinfo():
            return labels.zone_parts(value)
        case pd.offsets.BaseOffset():
            return labels.offset_parts(value)
        case relativedelta.weekday():
            return "weekday", (value.weekday, value.n)
    raise TypeError(f"A {type(value).__name__} cannot be saved: {value!r}.")


BUILDERS: dict[str, Callable[..., Any]] = labels.BUILDERS | {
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
    "time of day": datetime.time.fromisoformat,
}
