"""A fitted Hawkes process with its events and labels, and its tables of kernels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.events import read_covariates, read_events
from torchsparse_ts.data.series import labelled
from torchsparse_ts.design.background.parts import Season, Shift
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.event_blocks import GOLDEN, LEAST_SAMPLES
from torchsparse_ts.design.opening_hours import OpeningHours
from torchsparse_ts.estimation.events.fit import EventFit
from torchsparse_ts.estimation.fit import Fit
from torchsparse_ts.estimation.infer.estimates import Estimates
from torchsparse_ts.forecast.events import Future
from torchsparse_ts.forecast.intensity import Baseline, Intensity
from torchsparse_ts.forecast.paths import seeded
from torchsparse_ts.forecast.stability import spectral_radius
from torchsparse_ts.models.background import COLUMNS, background_facts
from torchsparse_ts.models.hawkes_fit import CALENDAR, Observed
from torchsparse_ts.models.result import Result, columns_of

BEYOND = 4.0  # the z at which excitation after the longest lag is plain
SIZE_EFFECT = "size effect"


@dataclass(frozen=True, eq=False, kw_only=True)
class HawkesResult(Result):
    observed: Observed
    intensity: Intensity

    def read(
        self, times: Any, marks: Any, sizes: Any, start: Any = None, end: Any = None, windowed: bool = True
    ) -> list[Events]:
        if (sizes is None) == self.observed.sized:
            raise ValueError(
                "The fit used sizes, so pass sizes." if sizes is None else "The fit used no sizes."
            )
        like = self.observed.clock, self.observed.marks
        return [Events(*part) for part in read_events(times, marks, sizes, start, end, like, windowed)[0]]

    def given(self, exog: Any) -> Intensity:
        """With new covariates from their first time on. Without any, the last fitted ones stay."""
        if exog is None:
            return self.intensity
        varying = self.intensity.baseline.varying
        _, times, values = read_covariates(
            exog, varying.exog_levels, self.observed.clock, np.inf, varying.exog_names
        )
        earlier = varying.exog_times < times[0]
        times, values = (
            np.append(varying.exog_times[earlier], times),
            np.vstack([varying.exog[earlier], values]),
        )
        varying = replace(varying, exog_times=times, exog=values)
        return replace(self.intensity, baseline=replace(self.intensity.baseline, varying=varying))

    def future(self, horizon: float, exog: Any, random_state: int | None) -> Future:
        events, blocks = self.observed.events, self.observed.blocks
        after = events[-1]
        if blocks.rounded:
            # A time stands for the bin around it, and excites from that bin's end on.
            after = self.observed.windows[-1]._replace(times=after.times + blocks.width / 2)
        return Future(self.given(exog), after, events, horizon, seeded(random_state))

    def labelled(self, values: np.ndarray, times: np.ndarray) -> pd.Series | pd.DataFrame:
        table = labelled(values, self.observed.clock.labels(times), self.observed.marks)
        return table if table.ndim > 1 else table.rename(None)

    def sums(self, alpha: float, method: str) -> pd.DataFrame:
        """For each target, a row for each source's integral, and then for each other term that is shown."""
        n_marks, others = len(self.observed.marks), self.terms.shown[self.terms.n_main :]
        weights = np.zeros((n_marks + len(others), len(self.terms)))
        weights[:n_marks, : self.terms.n_main] = np.kron(np.diff(self.intensity.edges), np.eye(n_marks))
        weights[np.arange(n_marks, len(weights)), others] = 1.0
        return self.combined(weights, alpha, method)

    def combined(self, weights: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """As in a summary: the sparse model's `coef` and, where that is not zero, a refit by `method`."""
        coef = np.atleast_2d(self.fit.theta.numpy()) @ weights.T
        if isinstance(self.fit, EventFit):
            slots = np.argsort(coef == 0, 1, stable=True)[:, : np.count_nonzero(coef, 1).max()]
            found = self.fit.contrasts(
                weights[slots] * np.take_along_axis(coef != 0, slots, 1)[..., None], method
            )
        else:
            slots, found = (
                np.tile(np.arange(len(weights)), (len(coef), 1)),
                self.fit.contrasts(weights, method),
            )
        table = {"coef": coef}
        for name, values in columns_of(
            Estimates(found[0], found[1].diagonal(dim1=-2, dim2=-1).sqrt()), alpha
        ).items():
            np.put_along_axis(table.setdefault(name, np.full_like(coef, np.nan)), slots, values, 1)
        return pd.DataFrame({name: values.ravel() for name, values in table.items()})

    def size_table(self, alpha: float) -> pd.DataFrame:
        """One row, or none if there are no sizes."""
        effect = self.fit.size_effect if isinstance(self.fit, EventFit) else (np.nan, np.nan)
        columns = columns_of(Estimates(*torch.tensor(effect, dtype=torch.float64)), alpha)
        index = pd.Index([SIZE_EFFECT] if self.targets is None else [("(all)", SIZE_EFFECT)])
        table = pd.DataFrame(
            {"coef": effect[0]} | {name: values[0] for name, values in columns.items()}, index
        )
        return table[: int(self.observed.sized)]

    def asked_for(self, terms: Any, alpha: float, method: str) -> pd.DataFrame:
        if self.observed.sized and np.ravel(terms).tolist() == [SIZE_EFFECT]:
            return self.size_table(alpha).drop(columns="coef")
        return super().asked_for(terms, alpha, method)


def hawkes_result(fit: Fit | EventFit, intensity: Intensity, observed: Observed) -> dict[str, Any]:
    events, lags, heights = (
        observed.events,
        intensity.edges,
        fit.terms.arranged(np.atleast_2d(fit.theta.numpy())),
    )
    branching, count = (
        replace(intensity, heights=heights).masses.sum(0),
        sum(int(part.counted.sum()) for part in events),
    )
    radius, found = spectral_radius(intensity.masses.clip(0).sum(0)[None]), _found(fit, intensity, observed)
    unit = "days" if observed.clock.in_days else "units of time"
    facts: dict[str, object] = {
        "Events": f"{count:,}",
        **({"Unit of time": "day"} if observed.clock.in_days else {}),
        "Blocks": f"{len(heights)}, ending at lags {lags[1]:.4g} to {lags[-1]:.4g}",
        **background_facts(found, CALENDAR if observed.clock.in_days else {}, len(branching), unit),
        "Spectral radius": f"{radius:.4g}",
    }
    if intensity.baseline.strays.any():
        facts["Events"] = f"{count:,}, of which {count - int(fit.n_rows.sum()):,} came while closed"
    several, tied = len(branching) > 1, sum(int((np.diff(part.times) == 0).sum()) for part in events)
    notes = [
        "Each row is a source's kernel on a target: the lag at which it ends, and its integral." * several,
        f"Events that share their time with another, and so are not excited by it: {tied:,}." * bool(tied),
    ]
    if isinstance(fit, EventFit) and observed.blocks.rounded:
        dispersion = np.average([each.dispersion for each in fit.targets], weights=fit.n_rows.reshape(-1))
        facts["Ratio between bins"] = f"{radius:.3g}, if the excess variance within a bin is over-dispersion"
        facts["Ratio with the excess"] = f"{1 - (1 - radius) / dispersion**0.5:.3g}, if it is all excitation"
        notes.append(
            f"Times are rounded to {observed.blocks.width:.4g}, and counts cannot tell those two apart."
        )
    if isinstance(fit, EventFit) and max(each.beyond for each in fit.targets) > BEYOND:
        notes.append(
            "Excitation goes on beyond max_lag, so the branching ratios are too low. Try a longer one."
        )
    instability = (
        f"The fit is not stationary: its spectral radius is {radius:.4g}. Look for a "
        "trend in the rate, or for events that were recorded more than once."
    ) * (radius >= 1)
    report = observed.marks if several else None, facts, tuple(notes), instability, True
    return {
        "result": HawkesResult(fit, *report, observed=observed, intensity=intensity),
        "marks_": observed.marks,
        "n_events_": count,
        "blocks_": lags,
        "baseline_": np.atleast_1d(fit.intercept.numpy()).clip(intensity.baseline.least),
        "background_": found,
        "size_effect_": fit.size_effect[0] if isinstance(fit, EventFit) else np.nan,
        "branching_matrix_": branching,
        "kernel_support_": ((heights != 0) * lags[1:, None, None]).max(0),
        "spectral_radius_": radius,
    }


def _ranges(baseline: Baseline, end: float) -> dict[Season, np.ndarray]:
    """Of each season's own fit to each mark's baseline while open. Its coefficients may cancel another's."""
    varying, ranges = baseline.varying, {}
    seasons = [part for part in varying.background.parts if isinstance(part, Season)]
    if not seasons:
        return {}
    times = varying.origin + np.arange(LEAST_SAMPLES) * GOLDEN % 1 * (end - varying.origin)
    times = times[varying.hours.is_open(times)]
    positions, rates = varying.positions(times), baseline.at(times)
    for season in seasons:
        waves = np.column_stack([*season.columns(positions).values(), np.ones(len(times))])
        ranges[season] = np.ptp((waves @ np.linalg.lstsq(waves, rates)[0]).clip(0), axis=0)
    return ranges


def _closed(hours: OpeningHours, origin: float, observed: Observed) -> list[dict[str, Any]]:
    """A rounded time is taken to have been rounded down."""
    spans = [
        ("closure", period, hours.unwound(np.array([origin + (start - origin) % period]))[0], length)
        for period, start, length in hours.closures
    ]
    usual, late = (
        replace(hours, holidays=hours.holidays[:0]),
        observed.blocks.unit / 2,
    )
    for low, high in hours.holidays:
        lost = usual.open_spans(low, high)
        lengths = np.diff(lost)[:, 0]
        spans.append(("holiday", np.nan, lost[(lengths > lengths.max() / 2).argmax(), 0], lengths.sum()))
    return [
        {
            "kind": kind,
            "period": period,
            "time": observed.clock.labels(np.array([time + late]))[0],
            "size": size,
            "series": tuple(observed.marks),
        }
        for kind, period, time, size in spans
    ]


def _found(fit: Fit | EventFit, intensity: Intensity, observed: Observed) -> pd.DataFrame:
    """`size` is what a part adds to the baseline, as a rate; how long a closure lasts; or a ratio."""
    baseline, varying, labels = intensity.baseline, intensity.baseline.varying, observed.clock.labels
    rows = _closed(varying.hours, varying.origin, observed)
    ranges = _ranges(baseline, max(each.end for each in observed.events))
    for (part, marks), span in zip(
        varying.background.parts.items(), varying.background.spans(varying.terms).values(), strict=True
    ):
        coef = baseline.coef[marks, span]
        row: dict[str, Any] = {"kind": type(part).__name__.lower(), "series": tuple(observed.marks[marks])}
        if isinstance(part, Season):
            sizes = ranges[part][marks]
            row |= {"period": float(f"{part.period * varying.step:.12g}"), "harmonics": part.harmonics}
        elif isinstance(part, Shift):
            sizes, row["time"] = (
                coef,
                labels(np.array([varying.origin + part.position * varying.step]))[0],
            )
        else:
            sizes = coef / varying.step
        rows.append(row | {"size": np.median(sizes)})
    if isinstance(fit, EventFit) and fit.common.any():
        ratios = np.diff(intensity.edges) @ fit.common
        size, series = np.median(ratios[ratios != 0]), tuple(observed.marks[ratios != 0])
        rows.append({"kind": "common input", "size": size, "series": series})
    return pd.DataFrame(rows, columns=COLUMNS)
