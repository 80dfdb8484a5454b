"""A fitted Hawkes process with its events and labels, and its tables of kernels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.blocks.events.baseline import BaselineTerms
from torchsparse_ts.blocks.events.kernels import LEAST_SAMPLES, described_common_input
from torchsparse_ts.blocks.findings import TimeScale
from torchsparse_ts.blocks.run_levels import described_levels
from torchsparse_ts.core.estimates import Estimates
from torchsparse_ts.data.events import read_covariates
from torchsparse_ts.data.foreign import as_timed
from torchsparse_ts.data.periods import YEAR
from torchsparse_ts.data.series import labelled
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.estimation.events.fit import EventFit
from torchsparse_ts.forecast.events import Future
from torchsparse_ts.forecast.intensity import Baseline, Intensity
from torchsparse_ts.forecast.paths import seeded
from torchsparse_ts.forecast.stability import spectral_radius
from torchsparse_ts.results.background import Findings, background_facts, background_table
from torchsparse_ts.results.event_background import block_findings
from torchsparse_ts.results.event_log import EventLog
from torchsparse_ts.results.result import Facts, Result, columns_of

CALENDAR = {1.0: "day", 7.0: "week", YEAR: "year"}
BEYOND = 4.0  # the z at which excitation after the longest lag is plain
SIZE_EFFECT, RATIO = "size effect", "branching ratio"
NOTABLE_DISPERSION = 1.01
SPANS = 200  # of `decomposed`


@dataclass(frozen=True, eq=False)
class HawkesResult(Result):
    """What the fits by likelihood and by regression have in common. The baseline is `varying`."""

    by_target = True
    log: EventLog
    varying: BaselineTerms

    @property
    def intensity(self) -> Intensity:
        raise NotImplementedError

    @property
    def size_effect(self) -> tuple[float, float]:
        """An estimate and its error."""
        return np.nan, np.nan

    def pair_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """The statistic and the p-value (target, source) of each kernel."""
        raise NotImplementedError

    @property
    def targets(self) -> pd.Index | None:
        return self.log.marks if len(self.log.marks) > 1 else None

    @cached_property
    def heights(self) -> np.ndarray:
        """Of the links (block, target, source), without any common input."""
        return self.arranged(self.fit.theta)

    @cached_property
    def spectral_radius(self) -> float:
        """Of the kernels' positive parts, less the share of each block of lags that falls in closed time."""
        lags = self.log.blocks.lags
        times = np.concatenate([part.times for part in self.log.events])
        ends = np.sort(times)[:: len(times) // LEAST_SAMPLES + 1, None] + lags
        open_time = np.diff(self.varying.hours.clock(ends.min(), ends.max())(ends)).mean(0)
        return spectral_radius(np.tensordot(open_time, self.intensity.heights.clip(0), 1)[None])

    @cached_property
    def findings(self) -> Findings:
        return []

    @property
    def instability(self) -> str:
        if not self.spectral_radius >= 1:
            return ""
        return (
            f"The fit is not stationary: its spectral radius is {self.spectral_radius:.4g}. Look for a "
            "trend in the rate, or for events that were recorded more than once."
        )

    def facts(self) -> Facts:
        """The first lines of the summary: what was read, the blocks, the background and the radius."""
        log = self.log
        facts: Facts = {"Events": f"{log.n_events:,}"}
        if self.intensity.baseline.strays.any():
            closed = log.n_events - int(self.fit.n_rows.sum())
            facts["Events"] = f"{log.n_events:,}, of which {closed:,} came while closed"
        if len(log.events) > 1:
            facts["Realisations"] = f"{len(log.events):,}"
        if log.clock.in_days:
            facts["Unit of time"] = "day"
        lags = log.blocks.lags
        facts["Kernel steps"] = (
            f"{len(self.heights)} up to lag {lags[-1]:.4g}; the first is {lags[1]:.3g} wide"
        )
        facts |= background_facts(self.findings, len(log.marks))
        return facts | {"Spectral radius": f"{self.spectral_radius:.3g} (stationary if below 1)"}

    def notes(self) -> list[str]:
        """Notes on how to read the table, and on how the input was read."""
        notes = [
            "A kernel's size, or branching ratio, is the mean number of events that one event triggers. The "
            "baseline is the rate of events that nothing triggered."
        ]
        if self.targets is None and len(self.log.events) > 1:
            notes.append(
                "The arrays of times were read as separate realisations of one mark. If each is a mark, pass "
                "them as a dict, by name."
            )
        if tied := sum(int((np.diff(part.times) == 0).sum()) for part in self.log.events):
            notes.append(
                f"Events that share their time with another, and so are not excited by it: {tied:,}."
            )
        return notes

    def attributes(self) -> dict[str, Any]:
        """The estimator's fitted attributes."""
        lags = self.log.blocks.lags
        return super().attributes() | {
            "marks_": self.log.marks,
            "n_events_": self.log.n_events,
            "blocks_": lags,
            "baseline_": np.atleast_1d(self.fit.intercept.numpy()).clip(self._least_rate),
            "background_": background_table(self.findings),
            "size_effect_": self.size_effect[0],
            "branching_matrix_": replace(self.intensity, heights=self.heights).masses.sum(0),
            "kernel_support_": ((self.heights != 0) * lags[1:, None, None]).max(0),
            "spectral_radius_": self.spectral_radius,
        }

    def given(self, exog: Any) -> Intensity:
        """The intensity with new covariates from their first time on. Without any, the last ones stay."""
        if exog is None:
            return self.intensity
        old = self.varying
        _, times, values = read_covariates(
            as_timed(exog), old.exog_levels, self.log.clock, np.inf, old.exog_names
        )
        earlier = old.exog_times < times[0]
        varying = replace(
            old,
            exog_times=np.append(old.exog_times[earlier], times),
            exog=np.vstack([old.exog[earlier], values]),
        )
        return replace(self.intensity, baseline=replace(self.intensity.baseline, varying=varying))

    def future(self, horizon: float, exog: Any, random_state: int | None) -> Future:
        log = self.log
        after = log.events[-1]
        if log.blocks.rounded:
            # A time stands for the bin around it, and excites from that bin's end on.
            after = log.windows[-1]._replace(times=after.times + log.blocks.width / 2)
        return Future(self.given(exog), after, log.events, horizon, seeded(random_state))

    def labelled(self, values: np.ndarray, times: np.ndarray) -> pd.Series | pd.DataFrame:
        table = labelled(values, self.log.clock.labels(times), self.log.marks)
        return table if table.ndim > 1 else table.rename(None)

    def decomposed(self, mark: int) -> pd.DataFrame:
        """Rates in equal spans of time, over all the realisations that were observed in each."""
        windows = self.log.windows
        edges = np.linspace(min(part.start for part in windows), max(part.end for part in windows), SPANS + 1)
        breaks, integral = self.intensity.baseline.cumulative(edges[0], edges[-1])
        counts, time, baseline = np.zeros((3, SPANS))
        for part in windows:
            inside = edges.clip(part.start, part.end)
            counts += np.histogram(part.times[part.counted & (part.marks == mark)], edges)[0]
            time += np.diff(inside)
            baseline += np.diff(np.interp(inside, breaks, integral[:, mark]))
        times = self.log.clock.labels((edges[:-1] + edges[1:]) / 2)
        return pd.DataFrame({"value": counts, "background": baseline}, times).div(time, axis=0)

    def sums(self, alpha: float, method: str) -> pd.DataFrame:
        """For each target, a row for each source's integral, and then for each other term that is shown."""
        n_marks = len(self.log.marks)
        others = self.terms.shown[self.terms.n_main :]
        weights = np.zeros((n_marks + len(others), len(self.terms)))
        weights[:n_marks, : self.terms.n_main] = np.kron(np.diff(self.log.blocks.lags), np.eye(n_marks))
        weights[np.arange(n_marks, len(weights)), others] = 1.0
        return self.combined(weights, alpha, method)

    def combined(self, weights: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """A row for each target and row of `weights`: the sparse model's `coef`, and a refit by `method`."""
        coef = np.atleast_2d(self.fit.theta.numpy()) @ weights.T
        slots, asked = self._refitted_rows(coef, weights)
        estimate, covariance = self.fit.contrasts(asked, method)
        found = Estimates(estimate, covariance.diagonal(dim1=-2, dim2=-1).sqrt())
        table = {"coef": coef}
        for name, values in columns_of(found, alpha).items():
            table[name] = np.full_like(coef, np.nan)
            np.put_along_axis(table[name], slots, values, 1)
        return pd.DataFrame({name: values.ravel() for name, values in table.items()})

    def size_table(self, alpha: float) -> pd.DataFrame:
        """One row, or none if there are no sizes."""
        found = Estimates(*torch.tensor(self.size_effect, dtype=torch.float64))
        columns = {name: values[0] for name, values in columns_of(found, alpha).items()}
        index = pd.Index([SIZE_EFFECT] if self.targets is None else [("(all)", SIZE_EFFECT)])
        return pd.DataFrame({"coef": self.size_effect[0]} | columns, index)[: int(self.log.sized)]

    def asked_for(self, terms: Any, alpha: float, method: str) -> pd.DataFrame:
        """The table of `terms`, which may also be the size effect, or the branching ratio of one mark."""
        if self.log.sized and np.ravel(terms).tolist() == [SIZE_EFFECT]:
            return self.size_table(alpha).drop(columns="coef")
        if len(self.log.marks) == 1 and np.ravel(terms).tolist() == [RATIO]:
            weights = np.pad(np.diff(self.log.blocks.lags), (0, len(self.terms) - self.terms.n_main))
            return self.combinations(weights[self.terms.shown], alpha, method).set_axis(
                pd.Index([RATIO], name="term")
            )
        return super().asked_for(terms, alpha, method)

    def _refitted_rows(self, coef: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows of `weights` each target refits, (targets, q); and those rows."""
        return np.tile(np.arange(len(weights)), (len(coef), 1)), weights

    @property
    def _least_rate(self) -> float:
        return self.varying.least_events / sum(part.end - part.start for part in self.log.windows)


@dataclass(frozen=True, eq=False)
class BinnedResult(HawkesResult):
    """The paper's `regression` on counts in bins, whose baseline is constant."""

    regression: DesignFit

    @property
    def fit(self) -> DesignFit:
        return self.regression

    @cached_property
    def intensity(self) -> Intensity:
        levels = self.fit.intercept.numpy().reshape(-1, 1)
        knees = np.full(len(levels), self._least_rate)
        baseline = Baseline(self.varying, levels, knees, self._least_rate, strays=np.zeros(len(levels)))
        return Intensity(baseline, self.log.blocks.lags, self.heights)

    def pair_tests(self) -> tuple[np.ndarray, np.ndarray]:
        statistic, p_value = self.fit.group_tests(self.terms.by_source(len(self.log.marks)))
        return statistic.numpy(), p_value.numpy()


@dataclass(frozen=True, eq=False)
class LikelihoodResult(HawkesResult):
    """The default fit, by the exact `likelihood`."""

    likelihood: EventFit

    @property
    def fit(self) -> EventFit:
        return self.likelihood

    @property
    def size_effect(self) -> tuple[float, float]:
        return self.fit.size_effect

    @cached_property
    def intensity(self) -> Intensity:
        """The fitted intensity, with any common input and effect of sizes."""
        targets = self.fit.targets
        coef = np.array([each.latent[-1 - len(self.varying.terms) :] for each in targets])
        knees = np.array([each.knee for each in targets])
        baseline = Baseline(self.varying, coef, knees, self._least_rate, self._strays())
        heights = self.heights + self.fit.common[..., None] * (1 - np.eye(len(targets)))
        intensity = Intensity(baseline, self.log.blocks.lags, heights)
        if not (effect := np.nan_to_num(self.size_effect[0])):
            return intensity
        # The size whose weight is the mean weight, found without overflow.
        sizes = self.log.sizes
        usual = sizes.max() + np.log(np.exp(effect * (sizes - sizes.max())).mean()) / effect
        return replace(intensity, size_effect=effect, usual_size=usual)

    def pair_tests(self) -> tuple[np.ndarray, np.ndarray]:
        return self.fit.kernel_tests

    def facts(self) -> Facts:
        """The summary's first lines, with both ends of the ratio where rounded times leave it open."""
        facts = super().facts()
        if self._dispersion > NOTABLE_DISPERSION:
            radius = self.spectral_radius
            facts["Ratio between bins"] = (
                f"{radius:.3g}, if the excess variance within a bin is over-dispersion"
            )
            facts["Ratio with the excess"] = (
                f"{1 - (1 - radius) / self._dispersion**0.5:.3g}, if it is all excitation"
            )
        return facts

    def notes(self) -> list[str]:
        """The notes of any Hawkes fit, and those on rounded times and on too short a `max_lag`."""
        notes = super().notes()
        if self._dispersion > NOTABLE_DISPERSION:
            notes.append(
                f"Times are rounded to bins of {self.log.blocks.width:.4g}. Excitation within a bin cannot "
                "be told from over-dispersion, so both ends of the branching ratio are given."
            )
        if max(each.beyond for each in self.fit.targets) > BEYOND:
            notes.append(
                "Excitation goes on beyond max_lag, so the branching ratios are too low. Try a longer one."
            )
        return notes

    def _refitted_rows(self, coef: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose `coef` is not zero, since each other kernel would cost a refit."""
        slots = np.argsort(coef == 0, 1, stable=True)[:, : np.count_nonzero(coef, 1).max()]
        return slots, weights[slots] * np.take_along_axis(coef != 0, slots, 1)[..., None]

    @cached_property
    def findings(self) -> Findings:
        """The opening hours, background, levels and common input, each with the marks that have it."""
        log = self.log
        terms = self.varying

        def label(time: float) -> Any:
            return log.clock.labels(np.array([time]))[0]

        times = (
            TimeScale(label, CALENDAR, "days") if log.clock.in_days else TimeScale(label, {}, "units of time")
        )
        positions = replace(
            times, label=lambda position: label(terms.origin + position * terms.step), step=terms.step
        )
        findings = [(each, log.marks) for each in terms.hours.described(terms.origin, log.blocks.unit, times)]
        findings += block_findings(
            self.intensity.baseline, positions, log.marks, max(each.end for each in log.events)
        )
        if terms.background.run_levels:
            levels = np.atleast_2d(self.fit.theta.numpy())[:, self.terms.n_main :][:, : len(log.events) - 1]
            findings.append((described_levels(np.median(levels.std(1))), log.marks))
        ratios = np.diff(log.blocks.lags) @ self.fit.common
        if (having := ratios != 0).any():
            findings.append((described_common_input(np.median(ratios[having])), log.marks[having]))
        return findings

    @property
    def _dispersion(self) -> float:
        """The variance over the mean of the counts within a bin, where times are rounded to bins."""
        each = [target.dispersion for target in self.fit.targets]
        return (
            float(np.average(each, weights=self.fit.n_rows.reshape(-1))) if self.log.blocks.rounded else 1.0
        )

    def _strays(self) -> np.ndarray:
        """Each mark's rate while closed."""
        hours = self.varying.hours
        counts = np.zeros(len(self.log.marks))
        closed_time = 0.0
        for part in self.log.windows:
            strays = part.counted & ~hours.is_open(part.times)
            counts += np.bincount(part.marks[strays], minlength=len(counts))
            closed_time += part.end - part.start - hours.open_time(part.start, part.end)
        return counts / closed_time if counts.any() else counts
