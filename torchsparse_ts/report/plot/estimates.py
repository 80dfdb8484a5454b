"""Plots of coefficients, kernels and components."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torchsparse_ts.report.plot.canvas import (
    BAND,
    MAX_LABELS,
    MAX_LEGEND,
    MAX_PANELS,
    MUTED,
    NEGATIVE,
    POSITIVE,
    THIN,
    WIDTH,
    add_legend,
    as_array,
    axes_of,
    compress_range,
    how_many,
    labelled_rows,
    panels,
    room_for,
    table_of,
)
from torchsparse_ts.report.summary import LEVELS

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
    order = lams.argsort()
    sizes = np.nan_to_num(np.abs(theta)).max(0)
    named, others = np.split(np.argsort(-sizes)[: np.count_nonzero(sizes)], [MAX_LEGEND])
    labels = [column if names is None else list(names)[column] for column in named]
    ax = axes_of(ax, width=WIDTH + room_for(labels))
    ax.plot(lams[order], theta[order][:, others], color=MUTED, linewidth=THIN)
    lines = ax.plot(lams[order], theta[order][:, named])
    add_legend(ax, lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xscale="log" if lams.min() > 0 else "linear", xlabel="λ", ylabel="coefficient")
    ax.xaxis.set_inverted(True)
    return ax


def coefficients(table: Any, ax: "Axes | None" = None) -> "Axes":
    """The estimates and intervals of `summary().table`: of more than 50, those that are furthest from zero.

    A model's intercepts are left out. The axis is logarithmic away from zero if the estimates differ much.
    """
    if not isinstance(table, pd.DataFrame):
        table = table_of(table, "summary").table
        table = table[~table.index.get_level_values(-1).isin(LEVELS)]
    clarity = (table["estimate"].abs() / (table["upper"] - table["lower"])).fillna(np.inf)
    shown = table[clarity.rank(method="first", ascending=False).to_numpy() <= MAX_LABELS]
    ax = labelled_rows(
        ax, [f"{row[-1]} → {row[0]}" if isinstance(row, tuple) else row for row in shown.index]
    )
    bounds = shown[["lower", "upper"]].to_numpy()
    reach = 2 * np.abs(bounds[np.isfinite(bounds)]).max(initial=0.0)  # where an unbounded interval is cut
    ax.hlines(range(len(shown)), *bounds.clip(-reach, reach).T, color=POSITIVE)
    ax.plot(shown["estimate"], range(len(shown)), ".", color=POSITIVE)
    compress_range(ax.xaxis, shown["estimate"].abs().median(), reach / 2)
    ax.set_xlabel("estimate and interval" + how_many(shown, table, "clearest"))
    return ax


def kernels(table: Any, ax: "Axes | None" = None) -> "Axes":
    """A panel for each of the strongest Hawkes kernels of `kernels()`, with its band.

    An axis is logarithmic away from zero if its values differ much. The panels share the place of `ax`.
    """
    table = table_of(table, "kernels")
    masses = table["coef"].abs() * (table["end"] - table["start"])
    pairs = masses.groupby([table["source"], table["target"]]).sum()
    strongest = pairs.nlargest(MAX_PANELS).index
    titles = [f"{source} → {target}" for source, target in strongest] or ["No kernel was selected"]
    heading = "The rate that an event adds" + how_many(strongest, pairs, "strongest kernels")
    found = panels(ax, titles, table.attrs.get("lag", "lag"), heading)
    lowest = None if (table["coef"] < 0).any() else 0
    for panel, pair in zip(found, strongest, strict=False):
        steps = table.groupby(["source", "target"]).get_group(pair)
        edges = np.union1d(0, steps[["start", "end"]])
        steps = steps.set_index("start")[["estimate", "lower", "upper"]].reindex(edges, fill_value=0.0)
        estimate, lower, upper = steps.clip(lower=lowest).to_numpy().T
        panel.step(edges, estimate, where="post", color=POSITIVE)
        panel.fill_between(edges, lower, upper, step="post", **BAND)
        compress_range(panel.xaxis, table["end"].min(), table["end"].max())
        compress_range(panel.yaxis, table["coef"].abs().median(), table["coef"].max())
        panel.set(xlim=(0, table["end"].max()), ylim=(lowest, None))
    return found[0]


def loadings(table: Any, component: int = 0, ax: "Axes | None" = None) -> "Axes":
    """The loadings of one column of `SparsePCA.loadings()` that are not zero, as sorted bars: at most 50.

    Given the model, a detected component's bars get their 95% intervals.
    """
    model = table
    table = table_of(table, "loadings")
    if not -table.shape[1] <= component < table.shape[1]:
        raise ValueError(f"There is no component {component}: the fit has {table.shape[1]}.")
    values = table.iloc[:, component].reset_index(drop=True)
    values = values[values != 0]
    shown = values[values.abs().nlargest(MAX_LABELS).index].sort_values(ascending=False)
    ax = labelled_rows(ax, list(table.index[shown.index]))
    ax.barh(range(len(shown)), shown, color=np.where(shown > 0, POSITIVE, NEGATIVE))
    if hasattr(model, "loading_stderr_") and model.detected_[component]:
        intervals = model.conf_int(component=component % table.shape[1]).iloc[shown.index]
        ax.hlines(range(len(shown)), intervals["lower"], intervals["upper"], color="black")
    ax.set_xlabel("loading" + how_many(shown, values, "largest"))
    return ax


def scree(model: Any, ax: "Axes | None" = None) -> "Axes":
    """The share of the variance that each component of a `SparsePCA` adds, and whether it is detected."""
    table = table_of(model, "summary").table
    ax = axes_of(ax)
    number = np.arange(1, len(table) + 1)
    shown: dict[str, Any] = {
        "cumulative": ax.plot(number, table["cumulative"], ".-", color="black", linewidth=THIN)[0]
    }
    for label, colour, own in (
        ("detected", POSITIVE, table["detected"]),
        ("not detected", MUTED, ~table["detected"]),
    ):
        if own.any():
            shown[label] = ax.bar(number[own], table["share"][own], color=colour)
    add_legend(ax, list(shown.values()), shown)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, None))
    return ax
