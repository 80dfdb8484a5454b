"""Hawkes processes with one mark or many (section 3.3)."""

from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchsparse_ts.estimation.select.kernels import whole_kernels
from torchsparse_ts.linalg.rows import Rows
from torchsparse_ts.models import event_bins, network
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.models.diagnostics import DEFAULT_LAGS, diagnose
from torchsparse_ts.models.events import Events, read_events
from torchsparse_ts.models.forecasting import N_PATHS, require_level, require_room, seeded, with_intervals
from torchsparse_ts.models.inputs import as_tensor, choose_device
from torchsparse_ts.models.intensity import Intensity
from torchsparse_ts.report.diagnostics import Diagnostics
from torchsparse_ts.simulate.hawkes import Draws, continued

MIN_EVENTS = 5
MAX_TERMS = 100_000
# The least baseline, in events over the whole window. At zero, one unprovoked event would score −∞.
LEAST_IMMIGRANTS = 0.5


class Hawkes(TwoStepModel):
    """Find which marks excite which, and for how long. Each kernel is a step function of the lag.

    Parameters
    ----------
    max_lag : float, or a duration such as "30D" if the times are dates
    blocks : sequence of lags, optional
        The edges of the kernels' steps. By default they halve from `max_lag` down, as far as the data allow.
    bin_width : float or duration, optional
        Gives the paper's INAR approximation: counts in bins of this width, with a step for each bin.
    keep : "own", names or positions, optional
        "own" keeps every block of each mark's kernel on itself.
    lam, threshold, variance, solver, folds, device
        As in `TwoStepRegressor`. Without a `threshold`, a kernel keeps all its blocks up to one
        beyond the last that is significant.

    Attributes
    ----------
    marks_ : Index
        In sorted order, which is that of the arrays below.
    baseline_ : ndarray (marks,)
        Events per unit of time, which is a day if the times are dates.
    branching_matrix_, kernel_support_ : ndarray (target, source)
        Each kernel's integral, and the lag at which it ends (the paper's τ).
    spectral_radius_ : float
        Of the branching matrix; below 1 if the fit is stationary.
    blocks_ : ndarray (blocks + 1,)
    coef_, stderr_, support_, dantzig_coef_ : ndarray (block, target, source)
        Each kernel's height on each block.
    """

    max_lag: Any
    blocks: Any
    bin_width: Any
    lam: Any
    threshold: Any

    def __init__(
        self,
        max_lag: Any,
        *,
        blocks: Any = None,
        bin_width: Any = None,
        lam: Any = "auto",
        threshold: Any = "auto",
        variance: Any = "mean",
        keep: Any = None,
        solver: str = "auto",
        folds: int = 5,
        device: Any = None,
    ) -> None:
        self._store(locals())

    def fit(self, times: Any, marks: Any = None, end: Any = None, *, start: Any = None) -> Self:
        """Fit the events in [start, end), by default from the first to the last.

        `times` are numbers or dates, in any order. Several realisations are lists of `times` and of
        `marks`, with one `start` and `end` or a list of each. Events before `start` serve as history.
        """
        self._events, self._clock, self.marks_ = read_events(times, marks, start, end)
        n_marks, self.n_events_ = len(self.marks_), sum(int(events.counted.sum()) for events in self._events)
        if self.n_events_ < MIN_EVENTS:
            raise ValueError(
                f"Too few events: {self.n_events_} lie in the window, and {MIN_EVENTS} are needed."
            )
        edges = self._edges_in_bins()
        self.blocks_, folded = edges * self._width, np.ndim(self.lam) or self.lam == "cv"
        bins = event_bins.collapse(self._events, n_marks, self._width, edges, self._rounded, merge=not folded)
        device = choose_device(self.device, times, bins.counts.size)
        counts = torch.from_numpy(bins.counts).to(device)
        source = torch.arange((len(edges) - 1) * n_marks, device=device) % n_marks
        own, automatic = source == source[:n_marks, None], self.threshold == "auto"
        names = [""] if n_marks == 1 else [f"{mark} " for mark in self.marks_]
        self._fit_terms(
            Rows((counts[1:].flatten(0, 1).T,), Tensor.double),
            counts[0].squeeze(0).double() / self._width,
            [f"{name}lag {low:.4g} to {high:.4g}" for low, high in pairwise(self.blocks_) for name in names],
            targets=self.marks_ if n_marks > 1 else None,
            own=own,
            # A burst can hide a mark's own kernel from a penalised fit, so that kernel enters unpenalised.
            always_kept=own.squeeze(0) if automatic and self.bin_width is None else None,
            revise=partial(whole_kernels, n_marks, self.keep is None) if automatic else None,
            frequency=as_tensor(bins.frequency, device),
            positive=source >= 0,
            positive_intercept=True,
        )
        self.baseline_ = np.atleast_1d(self.intercept_).clip(
            LEAST_IMMIGRANTS / (bins.frequency.sum() * self._width)
        )
        self.branching_matrix_ = self._masses().sum(0)
        self.kernel_support_ = ((self.coef_ > 0) * self.blocks_[1:, None, None]).max(0)
        self.spectral_radius_ = network.spectral_radius(self.branching_matrix_[None])
        self._intensity = Intensity(self.baseline_, self.blocks_, self.coef_)
        self._warn_if_unstable()
        return self

    def kernel(self, t: Any) -> np.ndarray:
        """The kernels at lags `t`, in the unit of `blocks_` or as durations: (*t.shape, target, source)."""
        check_is_fitted(self)
        lags = np.asarray(t)
        if lags.dtype.kind not in "iuf":
            lags = np.reshape([self._clock.length(lag, "t") for lag in lags.ravel()], lags.shape)
        return self._intensity.kernel(lags.astype(float))

    def kernels(self, alpha: float = 0.05, method: str = "double") -> pd.DataFrame:
        """Each fitted step: its source, target, `start` and `end` lags, and its height with an interval."""
        check_is_fitted(self)
        target, block, source = np.nonzero(self.coef_.transpose(1, 0, 2))
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        ends |= {"start": self.blocks_[block], "end": self.blocks_[block + 1]}
        weights = np.eye(len(self.terms_))
        rows = target * len(weights) + block * len(self.marks_) + source
        return pd.DataFrame(ends).join(
            self._combined(weights, alpha, method).iloc[rows].reset_index(drop=True)
        )

    def edges(self, alpha: float = 0.05, fdr: float | None = None, method: str = "double") -> pd.DataFrame:
        """The selected kernels: source, target, `support` (τ), and the integral with interval and p-value.

        With `fdr`, only those that pass Benjamini–Hochberg at that rate among all pairs of marks.
        """
        check_is_fitted(self)
        target, source = np.nonzero(self.branching_matrix_)
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        table = pd.DataFrame(ends).assign(support=self.kernel_support_[target, source])
        sums = self._sums(alpha, method).iloc[target * (len(self.marks_) + 1) + source]
        table = table.join(sums.reset_index(drop=True))
        return network.with_false_discoveries_controlled(table, self.branching_matrix_.size, fdr)

    def intensity(self, at: Any, times: Any = None, marks: Any = None) -> pd.Series | pd.DataFrame:
        """The rate of each mark at the times `at`, given the earlier events: by default, the fitted ones."""
        check_is_fitted(self)
        events = self._events if times is None else self._read(times, marks, None, None)
        if len(events) > 1:
            raise ValueError("The intensity belongs to one realisation; pass its times and marks.")
        points = self._clock.read(at, "at")
        return self._labelled(self._intensity.at(points, events[0]), points)

    def score(self, times: Any, marks: Any = None, *, start: Any = None, end: Any = None) -> float:
        """The log-likelihood per event in [start, end), given all earlier events."""
        total, count = 0.0, 0
        for events in self._read(times, marks, start, end):
            rates = self._intensity.at(events.times[events.counted], events)
            total += np.log(np.take_along_axis(rates, events.marks[events.counted, None], 1)).sum()
            total -= np.diff(
                self._intensity.integral(np.array([events.start, events.end]), events), axis=0
            ).sum()
            count += len(rates)
        if not count:
            raise ValueError("No event lies between start and end.")
        return float(total / count)

    def forecast(
        self,
        steps: int,
        level: float = 0.95,
        *,
        dt: Any = None,
        n_paths: int = N_PATHS,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """The number of events in each of the next `steps` periods of length `dt`, by default `max_lag`.

        Rows are labelled by each period's end. With several realisations, the last is continued.
        """
        check_is_fitted(self)
        require_level(level)
        require_room(steps, n_paths, len(self.marks_))
        length = self._clock.length(self.max_lag if dt is None else dt, "dt")
        draws = self._draw(steps * length, n_paths, random_state)
        cell = (draws.paths * steps + (draws.times / length).long().clamp_max(steps - 1)) * len(self.marks_)
        counts = (cell + draws.marks).bincount(minlength=n_paths * steps * len(self.marks_))
        counts = counts.view(n_paths, steps, -1).double()
        ends = self._events[-1].end + length * np.arange(1, steps + 1)
        return with_intervals(counts, self._labelled(counts.mean(0).numpy(), ends), level)

    def simulate(self, horizon: Any, *, random_state: int | None = None) -> pd.DataFrame:
        """The `time` and `mark` of each event of one path that continues the data for `horizon`."""
        check_is_fitted(self)
        draws = self._draw(self._clock.length(horizon, "horizon"), 1, random_state)
        draws = draws.only(draws.times.argsort())
        times = self._clock.labels(self._events[-1].end + draws.times.numpy())
        return pd.DataFrame({"time": times, "mark": self.marks_[draws.marks.numpy()]})

    def diagnostics(self, lags: int = DEFAULT_LAGS, random_state: int | None = 0) -> Diagnostics:
        """Time rescaling: the integrated intensity between a mark's events is exponential if the fit holds.

        Each event is placed at random in its bin, by `random_state`, so that rounded times pass too.
        """
        check_is_fitted(self)
        rng, waits = np.random.default_rng(random_state), []
        for events in self._events:
            times, marks = events.times[events.counted], events.marks[events.counted]
            integral = self._intensity.integral(times - self._width * rng.random(len(times)), events)
            waits.append(
                [np.diff(np.sort(integral[marks == mark, mark])) for mark in range(len(self.marks_))]
            )
        columns = (pd.Series(-np.expm1(-np.concatenate(parts))) for parts in zip(*waits, strict=True))
        uniform = pd.concat(columns, axis=1, keys=self.marks_)
        return diagnose(uniform.clip(1e-12, 1 - 1e-12).apply(stats.norm.ppf), uniform, lags)

    def _edges_in_bins(self) -> np.ndarray:
        """Set the bins' width, and return the blocks' edges as whole numbers of bins."""
        max_lag = self._clock.length(self.max_lag, "max_lag")
        unit = event_bins.resolution(self._events, max_lag) if self.bin_width is None else None
        self._rounded, self._width = unit is not None, unit or max_lag / event_bins.FINE_BINS
        cause = "the resolution of the times"
        if self.bin_width is not None:
            self._width, cause = self._clock.length(self.bin_width, "bin_width"), "bin_width"
        n_bins = int(max_lag / self._width + 1e-6)
        if not n_bins:
            raise ValueError(f"max_lag, {max_lag:g}, is shorter than {cause}, {self._width:g}.")
        if self.blocks is not None:
            edges = np.array(
                [0.0, *(self._clock.length(edge, "blocks") for edge in self.blocks if edge), max_lag]
            )
            if edges.max() > max_lag:
                raise ValueError(f"blocks must end at max_lag, {max_lag:g}; got {edges.max():g}.")
        elif self.bin_width is None:
            edges = event_bins.halving_edges(self._events, max_lag)
        elif n_bins * len(self.marks_) > MAX_TERMS:
            raise ValueError(
                f"bin_width gives {n_bins * len(self.marks_):,} terms; the limit is {MAX_TERMS:,}."
            )
        else:
            return np.arange(n_bins + 1)
        return np.unique((edges / self._width + 1e-6).astype(np.int64))

    def _masses(self) -> np.ndarray:
        return self.coef_ * np.diff(self.blocks_)[:, None, None]

    def _read(self, times: Any, marks: Any, start: Any, end: Any) -> list[Events]:
        check_is_fitted(self)
        return read_events(times, marks, start, end, (self._clock, self.marks_))[0]

    def _labelled(self, values: np.ndarray, times: np.ndarray) -> pd.Series | pd.DataFrame:
        table = pd.DataFrame(values, self._clock.labels(times), self.marks_)
        return table if table.shape[1] > 1 else table.iloc[:, 0].rename(None)

    def _draw(self, horizon: float, n_paths: int, random_state: int | None) -> Draws:
        last = self._events[-1]
        recent = last.times >= last.end - self.blocks_[-1]
        past = torch.from_numpy(last.times[recent] - last.end), torch.from_numpy(last.marks[recent])
        baseline, mass, blocks = map(torch.from_numpy, (self.baseline_, self._masses(), self.blocks_))
        return continued(*past, baseline, mass, blocks, horizon, n_paths, seeded(random_state))

    def _sums(self, alpha: float, method: str) -> pd.DataFrame:
        """For each target, a row for each source's integral and a last row for the baseline."""
        n_marks = len(self.marks_)
        weights = np.zeros((n_marks + 1, len(self.terms_)))
        weights[:-1, :-1], weights[-1, -1] = np.kron(np.diff(self.blocks_), np.eye(n_marks)), 1.0
        return self._combined(weights, alpha, method)

    def _combined(self, weights: np.ndarray, alpha: float, method: str) -> pd.DataFrame:
        """As in a summary: the second step's estimates, with intervals by `method`."""
        table = self.linear_combination(weights, alpha, "paper")
        if method != "paper":
            intervals = ["lower", "upper", "p_value"]
            table[intervals] = self.linear_combination(weights, alpha, method)[intervals]
        return table

    def _reported(self, alpha: float, method: str) -> pd.DataFrame:
        sources = pd.Index(["branching ratio"] if len(self.marks_) == 1 else self.marks_).append(
            pd.Index(["baseline"])
        )
        index = sources if self._targets is None else pd.MultiIndex.from_product([self.marks_, sources])
        table = self._sums(alpha, method).set_axis(index)
        table.insert(
            0, "support", np.pad(self.kernel_support_, ((0, 0), (0, 1)), constant_values=np.nan).ravel()
        )
        return table[table["estimate"] > 0]

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(self.marks_), -1, len(self.marks_)).transpose(1, 0, 2)

    def _facts(self) -> dict[str, object]:
        return {
            "Events": f"{self.n_events_:,}",
            **({"Unit of time": "day"} if self._clock.in_days else {}),
            "Blocks": f"{len(self.coef_)}, ending at lags {self.blocks_[1]:.4g} to {self.blocks_[-1]:.4g}",
            "Spectral radius": f"{self.spectral_radius_:.4g}",
        }

    def _selection(self) -> str:
        return f"{np.count_nonzero(self.branching_matrix_):,} of {self.branching_matrix_.size:,} kernels"

    def _notes(self) -> list[str]:
        tied = sum(int((np.diff(events.times) == 0).sum()) for events in self._events)
        ties = f"Events that share their time with another, and so are not excited by it: {tied:,}."
        rows = "Each row is a source's kernel on a target: the lag at which it ends, and its integral."
        return [*([rows] if len(self.marks_) > 1 else []), *([ties] if tied else [])]

    def _instability(self) -> list[str]:
        note = (
            f"The fit is not stationary: its spectral radius is {self.spectral_radius_:.4g}. Look for a "
            "trend in the rate, or for events that were recorded more than once."
        )
        return [note] if self.spectral_radius_ >= 1 else []
