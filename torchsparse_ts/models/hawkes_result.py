"""A fitted Hawkes process with its events and labels, and its tables of kernels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.clock import Clock
from torchsparse_ts.data.events import read_events
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.event_blocks import Blocks
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.forecast.intensity import Intensity
from torchsparse_ts.forecast.stability import spectral_radius
from torchsparse_ts.models.result import Result

# The least baseline, in events over the whole window. At zero, one unprovoked event would score −∞.
LEAST_IMMIGRANTS = 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class HawkesResult(Result):
    events: list[Events]
    clock: Clock
    marks: pd.Index
    blocks: Blocks
    intensity: Intensity
    max_lag: float

    def read(self, times: Any, marks: Any, start: Any = None, end: Any = None) -> list[Events]:
        return [Events(*part) for part in read_events(times, marks, start, end, (self.clock, self.marks))[0]]

    def labelled(self, values: np.ndarray, times: np.ndarray) -> pd.Series | pd.DataFrame:
        table = pd.DataFrame(values, self.clock.labels(times), self.marks)
        return table if table.shape[1] > 1 else table.iloc[:, 0].rename(None)

    def sums(self, alpha: float, method: str) -> pd.DataFrame:
        """For each target, a row for each source's integral and a last row for the baseline."""
        n_marks = len(self.marks)
        weights = np.zeros((n_marks + 1, len(self.terms)))
        weights[:-1, :-1], weights[-1, -1] = np.kron(np.diff(self.blocks.lags), np.eye(n_marks)), 1.0
        return self.combined(weights, alpha, method)

    def combined(self, weights: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """As in a summary: the sparse model's `coef`, and all of a refit by `method`."""
        table = self.combinations(weights, alpha, method)
        table.insert(0, "coef", (self.fit.theta.numpy() @ weights.T).ravel())
        return table


def hawkes_result(
    fit: Fit, events: list[Events], clock: Clock, marks: pd.Index, blocks: Blocks, max_lag: float
) -> dict[str, Any]:
    heights, lags = fit.design.terms.arranged(np.atleast_2d(fit.theta.numpy())), blocks.lags
    least = LEAST_IMMIGRANTS / (float(fit.design.frequency.sum()) * blocks.width)
    intensity = Intensity(np.atleast_1d(fit.intercept.numpy()).clip(least), lags, heights)
    branching, count = intensity.masses.sum(0), sum(int(part.counted.sum()) for part in events)
    radius, tied = (
        spectral_radius(branching[None]),
        sum(int((np.diff(part.times) == 0).sum()) for part in events),
    )
    facts: dict[str, object] = {
        "Events": f"{count:,}",
        **({"Unit of time": "day"} if clock.in_days else {}),
        "Blocks": f"{len(heights)}, ending at lags {lags[1]:.4g} to {lags[-1]:.4g}",
        "Spectral radius": f"{radius:.4g}",
    }
    rows = "Each row is a source's kernel on a target: the lag at which it ends, and its integral."
    ties = f"Events that share their time with another, and so are not excited by it: {tied:,}."
    note = (
        f"The fit is not stationary: its spectral radius is {radius:.4g}. Look for a "
        "trend in the rate, or for events that were recorded more than once."
    )
    several = len(marks) > 1
    report = (
        marks if several else None,
        facts,
        (rows * several, ties * bool(tied)),
        note * (radius >= 1),
        True,
    )
    return {
        "result": HawkesResult(
            fit,
            *report,
            events=events,
            clock=clock,
            marks=marks,
            blocks=blocks,
            intensity=intensity,
            max_lag=max_lag,
        ),
        "marks_": marks,
        "n_events_": count,
        "blocks_": lags,
        "baseline_": intensity.baseline.copy(),
        "branching_matrix_": branching,
        "kernel_support_": ((heights > 0) * lags[1:, None, None]).max(0),
        "spectral_radius_": radius,
    }
