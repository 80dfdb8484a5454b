"""Plots over time, and of residuals."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torchsparse_ts.report.plot.canvas import (
    BAND,
    MAX_LABELS,
    MUTED,
    POSITIVE,
    THIN,
    add_legend,
    as_array,
    axes_of,
    table_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HISTORY_PER_STEP, LEAST_HISTORY = 4, 30
DENSE_ROWS = 1000


def forecast(
    table: pd.DataFrame, history: Any = None, series: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """The mean and band of `forecast()`, after the end of `history`. Name the `series` of a panel.

    Several levels, or a list of tables, make a fan.
    """
    ax = axes_of(ax)
    table = table_of(table, "forecast", "steps")
    for band in table if isinstance(table, list) else [table]:
        if "series" in band.index.names:
            if series not in (names := band.index.unique("series")):
                raise ValueError(f"Pass series=, such as {names.tolist()[0]!r}, to pick one of the panel.")
            band = band.xs(series, level="series")
        if band.index.nlevels > 1:
            raise ValueError(
                f"This forecast has several runs; pass one, as table.loc[{band.index.tolist()[0][0]!r}]."
            )
        for lower in band.filter(like="lower"):
            bounds = band[lower], band[lower.replace("lower", "upper")]
            ax.fill_between(_plotted(band.index), *bounds, **BAND)
    ax.plot(_plotted(band.index), band["mean"], color=POSITIVE, marker="." if len(band) < MAX_LABELS else "")
    if history is not None:
        past = pd.DataFrame(history if isinstance(history, pd.Series | pd.DataFrame) else as_array(history))
        past = past[series] if past.shape[1] > 1 else past.iloc[:, 0]
        if isinstance(band.index, pd.DatetimeIndex):
            past.index = pd.to_datetime(past.index, format="ISO8601")
        past = past.sort_index().tail(max(LEAST_HISTORY, HISTORY_PER_STEP * len(band)))
        ax.plot(_plotted(past.index), past, color="black", linewidth=THIN)
    if series is not None:
        ax.set_title(str(series), parse_math=False)
    return _dated(ax, band.index)


def background(model: Any, series: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The background of `decompose()` over the data. Name the `series` of a panel. Runs lie end to end."""
    table = model if isinstance(model, pd.DataFrame) else model.decompose(series)
    ax = axes_of(ax)
    times = _plotted(table.index) if table.index.nlevels == 1 else np.arange(len(table))
    thin = THIN if len(table) < DENSE_ROWS else THIN / 3
    lines = ax.plot(times, table["value"], color=MUTED, linewidth=thin)
    lines += ax.plot(times, table["background"], color=POSITIVE, linewidth=2 * thin)
    add_legend(ax, lines, ["data", "background"])
    if series is not None:
        ax.set_title(str(series), parse_math=False)
    return _dated(ax, table.index)


def autocorrelation(diagnostics: Any, ax: "Axes | None" = None) -> "Axes":
    """The residual autocorrelations of `diagnostics()`, with the band that holds 95% of white noise's."""
    diagnostics = table_of(diagnostics, "diagnostics")
    ax = axes_of(ax)
    table = diagnostics.autocorrelation
    bound = 1.96 / np.sqrt(diagnostics.tests["n"].median())
    ax.axhspan(-bound, bound, **BAND)
    ax.vlines(
        table.index, table.min(axis=1).clip(upper=0), table.max(axis=1).clip(lower=0), color=MUTED, lw=THIN
    )
    ax.plot(table, ".", color=POSITIVE, alpha=table.shape[1] ** (-1 / 3))
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="lag", ylabel="residual autocorrelation")
    return ax


def uniformity(diagnostics: Any, ax: "Axes | None" = None) -> "Axes":
    """The transformed data of `diagnostics()`, pooled. The histogram is flat if the predicted law holds."""
    values = table_of(diagnostics, "diagnostics").uniform.stack().dropna()
    ax = axes_of(ax)
    ax.hist(values, range=(0, 1), density=True, color=POSITIVE, edgecolor="white")
    ax.axhline(1, color="black", linewidth=THIN)
    ax.set(xlabel="probability integral transform", ylabel="density")
    return ax


def _plotted(index: pd.Index) -> pd.Index:
    return index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index


def _dated(ax: "Axes", index: pd.Index) -> "Axes":
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(
            ConciseDateFormatter(ax.xaxis.get_major_locator(), tz=getattr(index, "tz", None))
        )
    return ax
