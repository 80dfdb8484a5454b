"""Plots of coefficients, kernels and loadings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torchsparse_ts.report.plot.canvas import (
    MAX_LABELS,
    MAX_LEGEND,
    MUTED,
    NEGATIVE,
    POSITIVE,
    add_legend,
    as_array,
    axes_of,
    label_ticks,
    table_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def path(solution: Any, lams: Any, names: Sequence[Any] | None = None, ax: "Axes | None" = None) -> "Axes":
    """The coefficients of one problem of `dantzig_path` against λ. The largest are named."""
    theta = as_array(solution.theta)
    lams = as_array(lams)
    if theta.ndim != 2 or lams.shape != theta.shape[:1]:
        raise ValueError(
            f"path draws one problem, with theta (L, p) and lams (L,); got {theta.shape} and {lams.shape}."
        )
    ax = axes_of(ax)
    order = lams.argsort()
    sizes = np.nan_to_num(np.abs(theta)).max(0)
    ranked = np.argsort(-sizes)[: np.count_nonzero(sizes)]
    ax.plot(lams[order], theta[order][:, ranked[MAX_LEGEND:]], color=MUTED, linewidth=0.6)
    lines = ax.plot(lams[order], theta[order][:, ranked[:MAX_LEGEND]])
    add_legend(ax, lines, [j if names is None else list(names)[j] for j in ranked[:MAX_LEGEND]])
    ax.set(xscale="log" if lams.min() > 0 else "linear", xlabel="λ", ylabel="coefficient")
    ax.xaxis.set_inverted(True)
    return ax


def coefficients(table: Any, ax: "Axes | None" = None) -> "Axes":
    """The estimates and intervals of `summary().table`. A model's intercepts are left out."""
    if not isinstance(table, pd.DataFrame):
        table = table_of(table, "summary").table
        table = table[~table.index.get_level_values(-1).isin(["intercept", "baseline"])]
    ax = axes_of(ax, height=min(1.2 + 0.25 * len(table), 10))
    rows = np.arange(len(table))
    ax.axvline(0, color=MUTED, linewidth=0.8)
    bounds = table[["lower", "upper"]].to_numpy()
    reach = 1.5 * np.abs(bounds[np.isfinite(bounds)]).max(initial=0.0)  # where an unbounded interval is cut
    ax.hlines(rows, *bounds.clip(-reach, reach).T, color=POSITIVE)
    ax.plot(table["estimate"], rows, "o", color=POSITIVE, markersize=4)
    labels = [f"{row[-1]} → {row[0]}" if isinstance(row, tuple) else row for row in table.index]
    label_ticks(ax.yaxis, labels)
    ax.set(xlabel="estimate and interval", ylim=(max(len(table), 1) - 0.5, -0.5))
    return ax


def kernels(table: Any, ax: "Axes | None" = None) -> "Axes":
    """The strongest Hawkes kernels of `kernels()`, with bands. The axes are logarithmic away from zero."""
    table = table_of(table, "kernels")
    ax = axes_of(ax)
    pairs = sorted(
        table.groupby(["source", "target"]),
        key=lambda pair: -pair[1]["estimate"].abs() @ (pair[1]["end"] - pair[1]["start"]),
    )
    lines = []
    signed = (table["coef"] < 0).any()
    for _, steps in pairs[:MAX_LEGEND]:
        edges = np.union1d(0, steps[["start", "end"]])
        steps = steps.set_index("start")[["estimate", "lower", "upper"]].reindex(edges, fill_value=0.0)
        steps = steps.clip(lower=None if signed else 0)
        lines += ax.step(edges, steps["estimate"], where="post")
        ax.fill_between(
            edges, steps["lower"], steps["upper"], step="post", color=lines[-1].get_color(), alpha=0.15, lw=0
        )
    if len(table) and table["end"].max() > 100 * table["end"].min():
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(table["end"].min())), linscale=0.3)
    if len(table) and not signed and table["estimate"].max() > 1000 * table["estimate"].min():
        ax.set_yscale(
            "symlog", linthresh=10 ** np.round(np.log10(table["estimate"].max() / 1000)), linscale=0.5
        )
    if not pairs:
        ax.text(0.5, 0.5, "No kernel was selected", ha="center", va="center", transform=ax.transAxes)
    if len(pairs) > 1:
        add_legend(
            ax,
            lines,
            [f"{source} → {target}" for (source, target), _ in pairs[:MAX_LEGEND]],
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
    ax.set(
        xlabel=table.attrs.get("lag", "lag"),
        ylabel="added rate",
        xlim=(0, None),
        ylim=(None if signed else 0, None),
    )
    return ax


def loadings(table: Any, component: int = 0, ax: "Axes | None" = None) -> "Axes":
    """One column of `SparsePCA.loadings()`, as bars. If few are not zero, only those are shown.

    Given the model, a detected component's bars get their 95% intervals.
    """
    model = table
    table = table_of(table, "loadings")
    if not -table.shape[1] <= component < table.shape[1]:
        raise ValueError(f"There is no component {component}: the fit has {table.shape[1]}.")
    values = table.iloc[:, component]
    ax = axes_of(ax)
    shown = (values != 0).to_numpy() | (not 0 < np.count_nonzero(values) <= MAX_LABELS)
    values = values[shown]
    if hasattr(model, "loading_stderr_") and model.detected_[component] and len(values) <= MAX_LABELS:
        intervals = model.conf_int(component=component % table.shape[1])[shown]
        ax.vlines(np.arange(len(values)), intervals["lower"], intervals["upper"], color="black", zorder=3)
    ax.bar(
        np.arange(len(values)),
        values,
        width=0.8 if len(values) <= MAX_LABELS else 1,
        color=np.where(values > 0, POSITIVE, NEGATIVE),
    )
    ax.axhline(0, color=MUTED, linewidth=0.8)
    label_ticks(ax.xaxis, list(values.index), rotation=90)
    ax.set_ylabel("loading")
    return ax
