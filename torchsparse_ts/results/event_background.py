"""What the baseline of a Hawkes process was found to vary with, as rows of `background_`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.design.background.parts import Season, Shift
from torchsparse_ts.design.event_baseline import Varying
from torchsparse_ts.design.event_blocks import GOLDEN, LEAST_SAMPLES
from torchsparse_ts.forecast.intensity import Baseline

Row = dict[str, Any]


def closure_rows(varying: Varying, clock: Clock, marks: pd.Index, unit: float) -> list[Row]:
    """`size` is how long each lasts. A time rounded to a `unit` is taken to have been rounded down."""
    hours = varying.hours
    spans = []
    for period, start, length in hours.closures:
        first = varying.origin + (start - varying.origin) % period
        spans.append(("closure", period, hours.unwound(np.array([first]))[0], length))
    usual = replace(hours, holidays=hours.holidays[:0])
    for low, high in hours.holidays:
        lost = usual.open_spans(low, high)
        lengths = np.diff(lost)[:, 0]
        spans.append(
            (
                "holiday" if hours.closures else "outage",
                np.nan,
                lost[(lengths > lengths.max() / 2).argmax(), 0],
                lengths.sum(),
            )
        )
    return [
        {
            "kind": kind,
            "period": period,
            "time": _label(clock, time + unit / 2),
            "size": size,
            "series": tuple(marks),
        }
        for kind, period, time, size in spans
    ]


def part_rows(baseline: Baseline, clock: Clock, marks: pd.Index, end: float) -> list[Row]:
    """`size` is what a season, a shift or a unit of time adds to the rate: the median over its marks."""
    varying = baseline.varying
    rows = []
    for part, span in varying.background.spans(varying.terms).items():
        having = varying.background.parts[part]
        row: Row = {"kind": part.kind, "series": tuple(marks[having])}
        if isinstance(part, Season):
            sizes = _range(part, baseline, end)[having]
            row |= {"period": float(f"{part.period * varying.step:.12g}"), "harmonics": part.harmonics}
        elif isinstance(part, Shift):
            sizes = baseline.coef[having, span]
            row["time"] = _label(clock, varying.origin + part.position * varying.step)
        else:
            sizes = baseline.coef[having, span] / varying.step
        rows.append(row | {"size": np.median(sizes)})
    return rows


def _label(clock: Clock, time: float) -> Any:
    return clock.labels(np.array([time]))[0]


def _range(season: Season, baseline: Baseline, end: float) -> np.ndarray:
    """Of the season's own fit to each mark's baseline while open. Its coefficients may cancel another's."""
    varying = baseline.varying
    times = varying.origin + np.arange(LEAST_SAMPLES) * GOLDEN % 1 * (end - varying.origin)
    times = times[varying.hours.is_open(times)]
    waves = np.column_stack([*season.columns(varying.positions(times)).values(), np.ones(len(times))])
    return np.ptp((waves @ np.linalg.lstsq(waves, baseline.at(times))[0]).clip(0), axis=0)
