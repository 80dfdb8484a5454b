"""Plots of links between series, and of how shocks spread along them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import depth_first_order

from torchsparse_ts.report.plot.canvas import (
    MAX_LABELS,
    MUTED,
    NEGATIVE,
    POSITIVE,
    add_legend,
    axes_of,
    label_ticks,
    table_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_RESPONSES = 6
KINDS = {"lagged": POSITIVE, "same time": "tab:green", "both": "tab:purple"}
LETTER_WIDTH = 0.07  # in radii of the circle of nodes


def network(edges: Any, ax: "Axes | None" = None) -> "Axes":
    """An arrow for each pair in `edges()`, summed over lags: blue if positive, and wider if stronger.

    A node is filled if it acts on itself. Linked nodes lie near each other, and those with no edge are left
    out. From `graph()`, links within a step are green, and have no head if their direction is unknown.
    """
    edges = table_of(edges, "edges")
    is_graph = "kind" in edges
    if is_graph:
        edges = edges[edges["significant"]].rename(columns={"statistic": "coef"})
    if edges.empty:
        ax = axes_of(ax, 1.5)
        ax.text(0.5, 0.5, "No link passes its test", ha="center", va="center", transform=ax.transAxes)
        ax.set_axis_off()
        return ax
    by_pair = edges.groupby(["source", "target"], sort=False)
    strength = by_pair["coef"].sum()
    links = strength[[source != target for source, target in strength.index]]
    nodes = _in_order(pd.unique(edges[["target", "source"]].to_numpy(object).ravel("F")), links.index)
    ax = axes_of(ax, *[min(6.4 + len(nodes) / 40, 12)] * 2)
    crowd = max(1, len(nodes) / MAX_LABELS) ** 0.5
    angles = dict(zip(nodes, np.linspace(0, 360, len(nodes), endpoint=False), strict=True))
    places = {node: np.array([np.cos(np.radians(a)), np.sin(np.radians(a))]) for node, a in angles.items()}
    # Series may have different units, so widths follow the ranks.
    for ((source, target), value), rank in zip(links.items(), links.abs().rank(pct=True), strict=True):
        start = places[source]
        end = places[target]
        # Arrows bend inwards, the shorter the more, and the two of a pair by different amounts.
        turn = np.sign(start[0] * end[1] - start[1] * end[0]) or 1
        chord = np.linalg.norm(end - start)
        bend = -turn * (0.12 + 0.7 * (1 - chord / 2) ** 2) * (1 + 0.3 * turn)
        arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "mutation_scale": 12 / crowd}
        arrow |= {"shrinkA": 4 / crowd, "shrinkB": 4 / crowd, "color": POSITIVE if value > 0 else NEGATIVE}
        if is_graph:
            edge = by_pair.get_group((source, target)).iloc[0]
            arrow |= {"color": KINDS[edge["kind"]], "arrowstyle": "-|>" if edge["directed"] else "-"}
        width = (0.5 + 1.5 * rank) / crowd
        ax.annotate("", tuple(end), tuple(start), arrowprops=arrow | {"linewidth": width, "alpha": 0.7})
    for node, angle in angles.items():
        fill = [NEGATIVE, "white", POSITIVE][int(np.sign(strength.get((node, node), 0))) + 1]
        left = 90 < angle < 270
        ax.plot(*places[node], "o", color="black", markerfacecolor=fill, markersize=7 / crowd, mew=0.6)
        style: dict[str, Any] = {"ha": "right" if left else "left", "va": "center", "parse_math": False}
        style |= {
            "rotation": angle - 180 * left,
            "rotation_mode": "anchor",
            "fontsize": min(10, 1100 / len(nodes)),
        }
        x, y = (1 + 0.06 / crowd) * places[node]
        ax.text(x, y, str(node), **style)
    colours = KINDS if is_graph else {"raises (wider: more)": POSITIVE, "lowers": NEGATIVE}
    keys = {label: ax.plot([], [], color=colour)[0] for label, colour in colours.items()}
    if not is_graph:
        keys["acts on itself"] = ax.plot([], [], "o", color="black", markerfacecolor=POSITIVE, mew=0.6)[0]
    add_legend(ax, list(keys.values()), keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3)
    margin = 1.15 + max(0.35, LETTER_WIDTH * max(len(str(node)) for node in nodes)) / crowd
    ax.set(xlim=(-margin, margin), ylim=(-margin, margin), aspect="equal")
    ax.set_axis_off()
    return ax


def impulse_response(
    table: pd.DataFrame, responses: Sequence[Any] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The estimates and bands of `impulse_response()`: by default the shocked series and the clearest."""
    clarity = (table["estimate"] / (table["upper"] - table["lower"]))[table["step"] > 0] ** 2
    clarity = clarity.groupby(table["response"], sort=False).sum()
    clearest = (
        clarity.mask(clarity.index.astype(str) == table.attrs.get("shock"), np.inf)
        .nlargest(MAX_RESPONSES)
        .index
    )
    ax = axes_of(ax)
    names = list(clearest if responses is None else responses)
    lines = []
    ax.axhline(0, color=MUTED, linewidth=0.8)
    for name in names:
        if (own := table[table["response"] == name]).empty:
            raise ValueError(f"There is no response {name!r}.")
        lines += ax.plot(own["step"], own["estimate"], marker=".")
        ax.fill_between(
            own["step"], own["lower"], own["upper"], color=lines[-1].get_color(), alpha=0.12, lw=0
        )
    add_legend(
        ax, lines, names, title=f"{len(names)} of {len(clarity)}" if len(names) < len(clarity) else None
    )
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="steps after the shock", ylabel="response")
    ax.set_title(table.attrs.get("identification", ""), fontsize="medium", parse_math=False)
    return ax


def connectedness(table: pd.DataFrame, ax: "Axes | None" = None) -> "Axes":
    """The shares of `connectedness()`. Colours are scaled to those between different series."""
    ax = axes_of(ax, height=5.6)
    between = table.to_numpy()[~np.eye(len(table), dtype=bool)]
    image = ax.imshow(table, cmap="Blues", vmin=0, vmax=np.nanmax(between))
    ax.figure.colorbar(image, ax=ax, label="share of forecast error variance", extend="max", shrink=0.8)
    size = min(10, 280 / min(len(table), MAX_LABELS))
    label_ticks(ax.xaxis, list(table.columns), rotation=90, fontsize=size)
    label_ticks(ax.yaxis, list(table.index), fontsize=size)
    ax.set(xlabel="source", ylabel="target")
    ax.set_title(table.attrs.get("identification", ""), fontsize="medium")
    return ax


def _in_order(nodes: np.ndarray, pairs: pd.Index) -> np.ndarray:
    if not len(pairs):
        return nodes
    ends = [pd.Index(nodes, tupleize_cols=False).get_indexer(pairs.get_level_values(side)) for side in (0, 1)]
    # A root that touches every node lets one search cover all parts of the network.
    count = len(nodes)
    ends = [np.append(ends[0], np.full(count, count)), np.append(ends[1], np.arange(count))]
    graph = coo_array((np.ones(len(ends[0])), ends), (count + 1,) * 2)
    return nodes[depth_first_order(graph, count, directed=False)[0][1:]]
