"""What the plots share. Users' text is never read as mathematics."""

import textwrap
from collections.abc import Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, cast

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POSITIVE, NEGATIVE, MUTED = "tab:blue", "tab:red", "0.6"
THIN = 0.8  # the width of a line of reference
BAND: dict[str, Any] = {"color": POSITIVE, "alpha": 0.2, "linewidth": 0}
LINEAR_RANGE = 100  # the most by which the values on a linear axis differ
MAX_LEGEND = 10  # as many as there are colours
MAX_LABELS, MAX_PANELS = 50, 6
WRAP = 28  # the letters in a line of a panel's title, or of a node's name
# In inches: a figure, a row with its label, and a letter of a label.
WIDTH, HEIGHT, ROW, LETTER = 6.4, 3.6, 0.2, 0.08


def axes_of(ax: "Axes | None", height: float = HEIGHT, width: float = WIDTH) -> "Axes":
    """The given axes, or those of a new figure of this size."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return cast("Axes", pyplot.subplots(figsize=(width, height), layout="constrained")[1])


def room_for(labels: Iterable[Any]) -> float:
    """The length of the longest label, in inches."""
    return LETTER * max((len(str(label)) for label in labels), default=0)


def labelled_rows(ax: "Axes | None", labels: Sequence[Any]) -> "Axes":
    """Axes with a row for each label, from the top down, and a line at zero. A new figure is sized to fit."""
    ax = axes_of(ax, 1 + ROW * max(len(labels), 3), HEIGHT + 1 + room_for(labels))
    label_ticks(ax.yaxis, labels)
    ax.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    ax.axvline(0, color=MUTED, linewidth=THIN)
    return ax


def panels(ax: "Axes | None", titles: Sequence[Any], xlabel: str, heading: str) -> list["Axes"]:
    """A small panel for each title, in the place of `ax`, which becomes the first. A new figure is headed."""
    n_columns = min(len(titles), 3)
    n_rows = -(-len(titles) // n_columns)
    first = axes_of(ax, 1 + n_rows * (HEIGHT - 1), WIDTH + 2)
    if ax is None:
        first.figure.suptitle(textwrap.fill(heading, 3 * WRAP), fontsize="medium", parse_math=False)
    if (place := first.get_subplotspec()) is None:
        raise ValueError("ax must be a subplot, since it is divided into panels.")
    grid = place.subgridspec(n_rows, n_columns)
    first.set_subplotspec(grid[0])
    found = [first, *(first.figure.add_subplot(grid[number]) for number in range(1, len(titles)))]
    for panel, title in zip(found, titles, strict=True):
        panel.set_title(textwrap.fill(str(title), WRAP), fontsize="medium", parse_math=False)
        panel.axhline(0, color=MUTED, linewidth=THIN)
    for panel in found[-n_columns:]:
        panel.set_xlabel(xlabel)
    return found


def how_many(shown: Sized, whole: Sized, adjective: str) -> str:
    """Words for a label that say that only some of the `whole` are `shown`, if that is so."""
    return f" (the {len(shown)} {adjective} of {len(whole):,})" if len(shown) < len(whole) else ""


def table_of(source: Any, method: str, arguments: str = "") -> Any:
    """The result of a model's `method`, or `source` if it is that result. Only the user knows `arguments`."""
    if not hasattr(type(source), method):
        return source
    if arguments:
        raise TypeError(f"This plot needs a table: pass model.{method}({arguments}), and not the model.")
    return getattr(source, method)()


def compress_range(axis: Any, usual: float, largest: float) -> None:
    """Make an axis logarithmic beyond the `usual` size, if the `largest` would dwarf that."""
    if largest > LINEAR_RANGE * usual > 0:
        linear = 10 ** np.floor(np.log10(usual))
        getattr(axis.axes, f"set_{axis.axis_name}scale")("symlog", linthresh=linear, linscale=0.5)


def as_array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=float)


def label_ticks(axis: Any, labels: Sequence[Any], **style: Any) -> None:
    shown = range(0, len(labels), max(1, -(-len(labels) // MAX_LABELS)))
    axis.set_ticks(shown, [str(labels[position]) for position in shown], parse_math=False, **style)


def add_legend(ax: "Axes", lines: list[Any], labels: Iterable[Any], **style: Any) -> None:
    legend = ax.legend(lines, list(map(str, labels)), fontsize="small", frameon=False, **style)
    for text in legend.get_texts():
        text.set_parse_math(False)
