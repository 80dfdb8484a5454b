"""Plots of results. Each draws on `ax`, or on a new figure, and returns it. They need matplotlib.

Where a table is asked for, the fitted model that gives it will do.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "autocorrelation",
    "background",
    "coefficients",
    "forecast",
    "kernels",
    "loadings",
    "network",
    "path",
    "uniformity",
]

POSITIVE, NEGATIVE, MUTED = "tab:blue", "tab:red", "0.6"
MAX_LEGEND = 10  # as many as there are colours
MAX_LABELS = 40
HISTORY_PER_STEP, LEAST_HISTORY = 4, 30


def path(solution: Any, lams: Any, names: Sequence[Any] | None = None, ax: "Axes | None" = None) -> "Axes":
    """The coefficients of one problem of `dantzig_path` against λ. The largest are named."""
    theta, lams = _array(solution.theta), _array(lams)
    if theta.ndim != 2 or lams.shape != theta.shape[:1]:
        raise ValueError(
            f"path draws one problem, with theta (L, p) and lams (L,); got {theta.shape} and {lams.shape}."
        )
    ax, order, sizes = _axes(ax), lams.argsort(), np.nan_to_num(np.abs(theta)).max(0)
    ranked = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    ax.plot(lams[order], theta[order][:, ranked[MAX_LEGEND:]], color=MUTED, linewidth=0.6)
    lines = ax.plot(lams[order], theta[order][:, ranked[:MAX_LEGEND]])
    _legend(ax, lines, [j if names is None else list(names)[j] for j in ranked[:MAX_LEGEND]])
    ax.set(xscale="log" if lams.min() > 0 else "linear", xlabel="λ", ylabel="coefficient")
    ax.xaxis.set_inverted(True)
    return ax


def coefficients(table: Any, ax: "Axes | None" = None) -> "Axes":
    """The estimates and intervals of `summary().table`. A model's intercepts are left out."""
    if not isinstance(table, pd.DataFrame):
        table = _table(table, "summary").table
        table = table[~table.index.get_level_values(-1).isin(["intercept", "baseline"])]
    ax, rows = _axes(ax, height=min(1.2 + 0.25 * len(table), 10)), np.arange(len(table))
    ax.axvline(0, color=MUTED, linewidth=0.8)
    ax.hlines(rows, table["lower"], table["upper"], color=POSITIVE)
    ax.plot(table["estimate"], rows, "o", color=POSITIVE, markersize=4)
    labels = [f"{row[-1]} → {row[0]}" if isinstance(row, tuple) else row for row in table.index]
    _ticks(ax.yaxis, labels)
    ax.set(xlabel="estimate and interval", ylim=(max(len(table), 1) - 0.5, -0.5))
    return ax


def network(edges: Any, ax: "Axes | None" = None) -> "Axes":
    """An arrow for each pair in `edges()`, summed over lags: blue if positive, and wider if stronger.

    A node is filled if it acts on itself.
    """
    edges = _table(edges, "edges")
    strength = edges.groupby(["source", "target"], sort=False)["estimate"].sum()
    nodes = pd.unique(edges[["target", "source"]].to_numpy(object).ravel("F"))
    angles = dict(zip(nodes, np.linspace(0, 360, len(nodes), endpoint=False), strict=True))
    places = {node: (np.cos(np.radians(a)), np.sin(np.radians(a))) for node, a in angles.items()}
    links = strength[[source != target for source, target in strength.index]] if len(strength) else strength
    ax = _axes(ax, height=6.4)
    for (source, target), value in links.items():
        arrow = {
            "arrowstyle": "-|>",
            "connectionstyle": "arc3,rad=0.15",
            "shrinkA": 5,
            "shrinkB": 5,
            "alpha": 0.7,
        }
        arrow |= {
            "color": POSITIVE if value > 0 else NEGATIVE,
            "linewidth": 0.4 + 2.6 * abs(value) / links.abs().max(),
        }
        ax.annotate("", places[target], places[source], arrowprops=arrow)
    for node, angle in angles.items():
        own = strength.get((node, node), 0)
        ax.plot(
            *places[node],
            "o",
            color="black",
            markerfacecolor=[NEGATIVE, "white", POSITIVE][int(np.sign(own)) + 1],
        )
        left = 90 < angle < 270
        ax.text(
            1.07 * places[node][0],
            1.07 * places[node][1],
            str(node),
            rotation=angle - 180 * left,
            rotation_mode="anchor",
            ha="right" if left else "left",
            va="center",
            fontsize=min(10, 420 / len(nodes)),
            parse_math=False,
        )
    ax.set(xlim=(-1.55, 1.55), ylim=(-1.55, 1.55), aspect="equal")
    ax.set_axis_off()
    return ax


def kernels(table: Any, ax: "Axes | None" = None) -> "Axes":
    """The strongest Hawkes kernels of `kernels()`, with bands. The axes are logarithmic away from zero."""
    table, ax = _table(table, "kernels"), _axes(ax)
    pairs = sorted(
        table.groupby(["source", "target"]),
        key=lambda pair: -pair[1]["estimate"] @ (pair[1]["end"] - pair[1]["start"]),
    )
    lines = []
    for _, steps in pairs[:MAX_LEGEND]:
        edges = np.union1d(0, steps[["start", "end"]])
        steps = (
            steps.set_index("start")[["estimate", "lower", "upper"]]
            .reindex(edges, fill_value=0.0)
            .clip(lower=0)
        )
        lines += ax.step(edges, steps["estimate"], where="post")
        ax.fill_between(
            edges, steps["lower"], steps["upper"], step="post", color=lines[-1].get_color(), alpha=0.15, lw=0
        )
    if len(table) and table["end"].max() > 100 * table["end"].min():
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(table["end"].min())), linscale=0.3)
    if len(table) and table["estimate"].max() > 1000 * table["estimate"].min():
        ax.set_yscale(
            "symlog", linthresh=10 ** np.round(np.log10(table["estimate"].max() / 1000)), linscale=0.5
        )
    if len(pairs) > 1:
        _legend(ax, lines, [f"{source} → {target}" for (source, target), _ in pairs[:MAX_LEGEND]])
    ax.set(xlabel="lag", ylabel="added rate", xlim=(0, None), ylim=(0, None))
    return ax


def loadings(table: Any, component: int = 0, ax: "Axes | None" = None) -> "Axes":
    """One column of `SparsePCA.loadings()`, as bars. If few are not zero, only those are shown."""
    table = _table(table, "loadings")
    if not -table.shape[1] <= component < table.shape[1]:
        raise ValueError(f"There is no component {component}: the fit has {table.shape[1]}.")
    values, ax = table.iloc[:, component], _axes(ax)
    if 0 < np.count_nonzero(values) <= MAX_LABELS:
        values = values[values != 0]
    ax.bar(
        np.arange(len(values)),
        values,
        width=0.8 if len(values) <= MAX_LABELS else 1,
        color=np.where(values > 0, POSITIVE, NEGATIVE),
    )
    ax.axhline(0, color=MUTED, linewidth=0.8)
    _ticks(ax.xaxis, list(values.index), rotation=90)
    ax.set_ylabel("loading")
    return ax


def forecast(
    table: pd.DataFrame, history: Any = None, series: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """The mean and band of `forecast()`, after the end of `history`. Name the `series` of a panel.

    A list of tables, at different levels, makes a fan.
    """
    ax = _axes(ax)
    for band in table if isinstance(table, list) else [table]:
        if band.index.nlevels > 1:
            if series not in band.index.levels[1]:
                raise ValueError(
                    f"Pass series=, such as {band.index.levels[1][0]!r}, to pick one of the panel."
                )
            band = band.xs(series, level=1)
        ax.fill_between(_times(band.index), band["lower"], band["upper"], color=POSITIVE, alpha=0.2, lw=0)
    ax.plot(_times(band.index), band["mean"], color=POSITIVE, marker="." if len(band) < MAX_LABELS else "")
    if history is not None:
        past = pd.DataFrame(history if isinstance(history, pd.Series | pd.DataFrame) else _array(history))
        past = past[series] if past.shape[1] > 1 else past.iloc[:, 0]
        if isinstance(band.index, pd.DatetimeIndex):
            past.index = pd.to_datetime(past.index, format="ISO8601")
        past = past.sort_index().tail(max(LEAST_HISTORY, HISTORY_PER_STEP * len(band)))
        ax.plot(_times(past.index), past, color="black", linewidth=0.9)
    if series is not None:
        ax.set_title(str(series), parse_math=False)
    if isinstance(band.index, pd.DatetimeIndex | pd.PeriodIndex):
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    return ax


def background(model: Any, series: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The background of `decompose()` over the data. Name the `series` of a panel. Runs lie end to end."""
    table, ax = model if isinstance(model, pd.DataFrame) else model.decompose(series), _axes(ax)
    times = _times(table.index) if table.index.nlevels == 1 else np.arange(len(table))
    thin = 0.9 if len(table) < 1000 else 0.3
    lines = ax.plot(times, table["value"], color=MUTED, linewidth=thin)
    lines += ax.plot(times, table["background"], color=POSITIVE, linewidth=1.5 * thin)
    _legend(ax, lines, ["data", "background"])
    if series is not None:
        ax.set_title(str(series), parse_math=False)
    return ax


def autocorrelation(diagnostics: Any, ax: "Axes | None" = None) -> "Axes":
    """The residual autocorrelations of `diagnostics()`, with the band that holds 95% of white noise's."""
    diagnostics, ax = _table(diagnostics, "diagnostics"), _axes(ax)
    table, bound = diagnostics.autocorrelation, 1.96 / np.sqrt(diagnostics.tests["n"].median())
    ax.axhspan(-bound, bound, color=MUTED, alpha=0.25, lw=0)
    ax.vlines(
        table.index, table.min(axis=1).clip(upper=0), table.max(axis=1).clip(lower=0), color=MUTED, lw=0.8
    )
    ax.plot(table, "o", color=POSITIVE, markersize=4, alpha=max(0.3, table.shape[1] ** -0.5))
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="lag", ylabel="residual autocorrelation")
    return ax


def uniformity(diagnostics: Any, ax: "Axes | None" = None) -> "Axes":
    """The transformed data of `diagnostics()`, pooled. The histogram is flat if the predicted law holds."""
    values, ax = _table(diagnostics, "diagnostics").uniform.stack().dropna(), _axes(ax)
    ax.hist(values, bins=10, range=(0, 1), density=True, color=POSITIVE, rwidth=0.95)
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set(xlabel="probability integral transform", ylabel="density")
    return ax


def _axes(ax: "Axes | None", height: float = 3.6) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return cast("Axes", pyplot.subplots(figsize=(6.4, height), layout="constrained")[1])


def _table(source: Any, method: str) -> Any:
    """The result of a model's `method`, or `source` if it is that result."""
    return getattr(source, method)() if hasattr(type(source), method) else source


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=float)


def _times(index: pd.Index) -> pd.Index:
    return index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index


def _ticks(axis: Any, labels: list[Any], **style: Any) -> None:
    shown = range(0, len(labels), max(1, -(-len(labels) // MAX_LABELS)))
    axis.set_ticks(shown, [str(labels[position]) for position in shown], parse_math=False, **style)


def _legend(ax: "Axes", lines: list[Any], labels: Iterable[Any]) -> None:
    if lines:
        for text in ax.legend(lines, list(map(str, labels)), fontsize="small", frameon=False).get_texts():
            text.set_parse_math(False)
