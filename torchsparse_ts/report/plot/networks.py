"""Plots of links between series, and of how shocks spread along them."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import depth_first_order

from torchsparse_ts.report.plot.canvas import (
    BAND,
    HEIGHT,
    MAX_LABELS,
    MAX_PANELS,
    NEGATIVE,
    POSITIVE,
    ROW,
    WIDTH,
    WRAP,
    add_legend,
    axes_of,
    how_many,
    label_ticks,
    panels,
    room_for,
    table_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KINDS = {"lagged": POSITIVE, "same time": "tab:green", "both": "tab:purple"}
SIGNS = {"raises (wider: more)": POSITIVE, "lowers": NEGATIVE}
TEXT_SIZE, NODE_SIZE = 10, 7  # in points, unless the nodes are crowded
MAX_LEVEL_NAMES = 8  # More names would collide, unless they run along the radius.
BEND = 0.15  # of an arrow, so that the two of a pair lie apart


def network(edges: Any, ax: "Axes | None" = None) -> "Axes":
    """An arrow for each pair in `edges()`, summed over lags: blue if positive, and wider if stronger.

    A node is filled if it acts on itself. Linked nodes lie near each other. From `graph()`, links within a
    step are green, and have no head if their direction is unknown.
    """
    edges = table_of(edges, "edges")
    names = [*edges.attrs.get("series", []), *edges["source"], *edges["target"]]
    colours = SIGNS
    if "kind" in edges:
        colours = KINDS
        pairs = edges[edges["significant"]].set_index(["source", "target"])
        pairs = pairs.assign(coef=pairs["statistic"], colour=pairs["kind"].map(KINDS))
    else:
        pairs = edges.groupby(["source", "target"], sort=False)[["coef"]].sum()
        pairs = pairs.assign(directed=True, colour=np.where(pairs["coef"] > 0, POSITIVE, NEGATIVE))
    links = pairs.loc[[source != target for source, target in pairs.index]]
    nodes = _in_order(list(dict.fromkeys(names)), links.index)

    # The nodes lie on the unit circle, as points of the complex plane.
    places = dict(zip(nodes, np.exp(2j * np.pi * np.linspace(0, 1, len(nodes), endpoint=False)), strict=True))
    scale = min(1.0, 2 * MAX_LABELS / max(len(nodes), 1))
    radius = 1 + scale * len(nodes) / MAX_LABELS  # in inches
    # Few nodes leave room for names on several lines.
    labels = [textwrap.fill(str(node), WRAP * (1 + 2 * len(nodes) // MAX_LABELS)) for node in nodes]
    margin = 1 + (scale * room_for("\n".join(labels).splitlines()) + ROW) / radius
    is_radial = len(nodes) > MAX_LEVEL_NAMES
    top = margin if is_radial else 1 + 3 * ROW / radius
    ax = axes_of(ax, 2 * radius * top + 2 * ROW, max(2 * radius * margin, WIDTH))
    # Series may have different units, so widths follow the ranks.
    for link in links.assign(rank=links["coef"].abs().rank(pct=True)).itertuples():
        style = {"arrowstyle": "-|>" if link.directed else "-", "color": link.colour}
        source, target = link.Index
        _draw_arrow(ax, places[source], places[target], scale, style | {"lw": scale * (0.5 + link.rank)})
    for node, label in zip(nodes, labels, strict=True):
        _draw_node(ax, label, places[node], scale, pairs["colour"].get((node, node), "white"), is_radial)

    keys = {label: ax.plot([], [], color=colour)[0] for label, colour in colours.items()}
    if len(links) < len(pairs):
        keys["acts on itself"] = ax.plot([], [], "o", color="black", markerfacecolor=POSITIVE)[0]
    title = "No link passes its test" if links.empty else None
    add_legend(ax, list(keys.values()), keys, title=title, loc="lower center", ncols=3)
    ax.set(xlim=(-margin, margin), ylim=(-top - 2 * ROW / radius, top), aspect="equal")
    ax.set_axis_off()
    return ax


def _draw_arrow(ax: "Axes", start: Any, end: Any, scale: float, style: dict[str, Any]) -> None:
    """Draw an arrow between two points of the unit circle. The shorter it is, the more it bends inwards."""
    inwards = -np.sign((end / start).imag) * (1 - abs(end - start) / 2) ** 2
    style = style | {"connectionstyle": f"arc3,rad={BEND + inwards}", "mutation_scale": scale * TEXT_SIZE}
    style |= dict.fromkeys(["shrinkA", "shrinkB"], scale * NODE_SIZE / 2)
    ax.annotate("", (end.real, end.imag), (start.real, start.imag), arrowprops=style)


def _draw_node(ax: "Axes", name: str, place: complex, scale: float, fill: str, is_radial: bool) -> None:
    """Draw a node at a point of the unit circle, with its name outside: along the radius, or level."""
    ax.plot(place.real, place.imag, "o", color="black", mfc=fill, markersize=scale * NODE_SIZE, mew=0.5)
    is_left = place.real < 0
    offset = scale * NODE_SIZE * place
    ax.annotate(
        name,
        (place.real, place.imag),
        (offset.real, offset.imag),
        textcoords="offset points",
        rotation=np.angle(-place if is_left else place, deg=True) * is_radial,
        rotation_mode="anchor",
        horizontalalignment="right" if is_left else "left",
        verticalalignment="center"
        if is_radial or abs(place.imag) < 0.5
        else "top"
        if place.imag < 0
        else "bottom",
        fontsize=scale * TEXT_SIZE,
        parse_math=False,
    )


def _in_order(nodes: list[Any], links: pd.Index) -> list[Any]:
    """The nodes in the order of a depth-first search along the `links`, which keeps linked ones together."""
    number = {node: position for position, node in enumerate(nodes)}
    graph = np.zeros((len(nodes) + 1,) * 2)
    graph[-1] = 1  # A root that touches every node lets one search cover all parts of the network.
    for source, target in links:
        graph[number[source], number[target]] = graph[number[target], number[source]] = 1
    return [nodes[position] for position in depth_first_order(graph, len(nodes))[0][1:]]


def impulse_response(
    table: pd.DataFrame, responses: Sequence[Any] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A panel for each response of `impulse_response()`: by default the shocked series and the clearest.

    The panels share the place of `ax`, which becomes the first of them.
    """
    table = table_of(table, "impulse_response", "shock, steps")
    clarity = (table["estimate"] / (table["upper"] - table["lower"]))[table["step"] > 0] ** 2
    clarity = clarity.groupby(table["response"], sort=False).sum()
    clarity[clarity.index.astype(str) == table.attrs.get("shock")] = np.inf
    names = list(clarity.nlargest(MAX_PANELS).index if responses is None else responses)
    if unknown := [name for name in names if not (table["response"] == name).any()]:
        raise ValueError(f"There is no response {unknown[0]!r}.")
    heading = table.attrs.get("identification", "") + how_many(names, clarity, "clearest responses")
    found = panels(ax, names, "steps after the shock", heading)
    for panel, name in zip(found, names, strict=True):
        own = table[table["response"] == name]
        panel.plot(own["step"], own["estimate"], ".-", color=POSITIVE)
        panel.fill_between(own["step"], own["lower"], own["upper"], **BAND)
        panel.locator_params(axis="x", integer=True, nbins="auto")
    return found[0]


def connectedness(table: pd.DataFrame, ax: "Axes | None" = None) -> "Axes":
    """The shares of `connectedness()`, as a map. Colours are scaled to those between different series."""
    table = table_of(table, "connectedness", "steps")
    side = max(HEIGHT, ROW * min(len(table), MAX_LABELS)) + room_for(table.index)
    ax = axes_of(ax, side + 1, side + 2)
    between = table.to_numpy()[~np.eye(len(table), dtype=bool)]
    image = ax.imshow(table, cmap="Blues", vmin=0, vmax=np.nanmax(between), aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="share of forecast error variance", extend="max")
    label_ticks(ax.xaxis, list(table.columns), rotation="vertical")
    label_ticks(ax.yaxis, list(table.index))
    ax.set(xlabel="source", ylabel="target")
    ax.set_title(table.attrs.get("identification", ""), fontsize="medium")
    return ax
