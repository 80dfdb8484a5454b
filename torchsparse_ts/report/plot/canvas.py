"""What the plots share. Users' text is never read as mathematics."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POSITIVE, NEGATIVE, MUTED = "tab:blue", "tab:red", "0.6"
MAX_LEGEND = 10  # as many as there are colours
MAX_LABELS = 40


def axes_of(ax: "Axes | None", height: float = 3.6, width: float = 6.4) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return cast("Axes", pyplot.subplots(figsize=(width, height), layout="constrained")[1])


def table_of(source: Any, method: str) -> Any:
    """The result of a model's `method`, or `source` if it is that result."""
    return getattr(source, method)() if hasattr(type(source), method) else source


def as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=float)


def plotted_times(index: pd.Index) -> pd.Index:
    return index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index


def label_ticks(axis: Any, labels: list[Any], **style: Any) -> None:
    shown = range(0, len(labels), max(1, -(-len(labels) // MAX_LABELS)))
    axis.set_ticks(shown, [str(labels[position]) for position in shown], parse_math=False, **style)


def add_legend(ax: "Axes", lines: list[Any], labels: Iterable[Any], **style: Any) -> None:
    if lines:
        for text in ax.legend(
            lines, list(map(str, labels)), fontsize="small", frameon=False, **style
        ).get_texts():
            text.set_parse_math(False)
