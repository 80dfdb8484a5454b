"""Hawkes processes with one mark or many (section 3.3)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from torchsparse_ts.data.events import read_events
from torchsparse_ts.data.times import given_times
from torchsparse_ts.design.event_bins import Events
from torchsparse_ts.design.event_blocks import Blocks
from torchsparse_ts.estimation.family import Gaussian
from torchsparse_ts.estimation.score import with_autograd
from torchsparse_ts.estimation.select.kernels import whole_kernels
from torchsparse_ts.forecast.paths import N_PATHS, require_room, seeded
from torchsparse_ts.models.base import TwoStepModel, fitted
from torchsparse_ts.models.hawkes_result import hawkes_result
from torchsparse_ts.report.diagnostics import DEFAULT_LAGS, Diagnostics, diagnose
from torchsparse_ts.report.edges import with_false_discoveries_controlled
from torchsparse_ts.report.forecast import require_level, with_intervals
from torchsparse_ts.report.summary import Summary


@dataclass(eq=False, repr=False)
class Hawkes(TwoStepModel):
    """Find which marks excite which, and for how long. Each kernel is a step function of the lag.

    Parameters
    ----------
    max_lag : float, or a duration such as "30D" if the times are dates
        The longest time for which an event may raise a rate.
    blocks : sequence of lags, optional
        The edges of the kernels' steps. By default they halve from `max_lag` down, as far as the data
        allow.
    bin_width : float or duration, optional
        Gives the paper's INAR approximation: counts in bins of this width, with a step for each bin.
    keep : names, positions or "own", optional
        Terms that are never penalised or dropped. "own" keeps every block of each mark's kernel on itself.
    lam : "auto", "cv", float or list of floats
        A number bounds the score of standardised columns. "cv" and a list choose by cross-validation.
    threshold : "auto" or float
        A number selects the first-step coefficients above it; with "auto", a kernel keeps all its blocks up
        to one beyond the last that is significant.
    variance : str, callable or KernelVariance
        The model of σ²: "auto", "constant", "mean", "quadratic", "linear", "sparse", "kernel".
    solver : {"auto", "admm", "pivot"}
        "auto" is ADMM for a large batch on a GPU, and else pivots, which run on the CPU.
    folds : int
        The number of consecutive blocks in cross-validation.
    device : str or torch.device, optional
        By default the input tensor's, else CUDA for large work, else the CPU.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (block, target, source)
        The second step, its sandwich error given the support, and the support. The coefficients are each
        kernel's height on each block.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and the bound that each of its scores meets.
    marks_ : Index
        In sorted order, which is that of the arrays.
    baseline_ : ndarray (marks,)
        Events per unit of time, which is a day if the times are dates.
    branching_matrix_, kernel_support_ : ndarray (target, source)
        Each kernel's integral, and the lag at which it ends (the paper's τ).
    spectral_radius_ : float
        Of the branching matrix; below 1 if the fit is stationary.
    blocks_ : ndarray (blocks + 1,)
        The lags at which blocks start and end.
    n_events_ : int
        The number of events in the window.
    intercept_ : float or ndarray (target,)
        The constant term.
    exog_coef_ : ndarray
        Empty, since this model has no separate covariates.
    variance_model_, h_ : str, ndarray
        The variance model that was used, and its parameters.
    terms_ : list of str
        The names that `keep`, `conf_int` and `linear_combination` take.
    n_obs_ : int or ndarray (target,)
        The number of bins used.
    converged_ : bool
        Whether both steps succeeded for every target.

    Examples
    --------
    >>> import torchsparse_ts as ts
    >>> import torch
    >>> times, _ = ts.simulate.hawkes(0.5, 0.6, 5000.0, generator=torch.Generator().manual_seed(0))
    >>> ts.Hawkes(max_lag=8).fit(times).branching_matrix_.round(1).tolist()
    [[0.6]]
    """

    max_lag: Any
    _: KW_ONLY
    blocks: Any = None
    bin_width: Any = None
    variance: Any = "mean"

    @with_autograd
    def fit(self, times: Any, marks: Any = None, end: Any = None, *, start: Any = None) -> Self:
        """Fit the events in [start, end), by default from the first to the last.

        `times` are numbers or dates, in any order. Several realisations are lists of `times` and of
        `marks`, with one `start` and `end` or a list of each. Events before `start` serve as history.
        """
        realisations, clock, labels = read_events(times, marks, start, end)
        events, max_lag = [Events(*part) for part in realisations], clock.length(self.max_lag, "max_lag")
        edges = (
            None if self.blocks is None else [clock.length(edge, "blocks") for edge in self.blocks if edge]
        )
        width = None if self.bin_width is None else clock.length(self.bin_width, "bin_width")
        blocks = Blocks.of(events, list(map(str, labels)), max_lag, edges, width)
        options = self._options(times, revise=whole_kernels if self.threshold == "auto" else None)
        design = blocks.design(events, options)
        fit = fitted(design, Gaussian(lower=0.0), options)
        return self._adopt(**hawkes_result(fit, events, clock, labels, blocks, max_lag))

    def summary(self, alpha: float = 0.05, method: str = "double") -> Summary:
        """Each selected kernel's integral, and the baselines, with intervals. Its `table` is a DataFrame."""
        result, ratios = self._fitted(), self.branching_matrix_
        sources = pd.Index(["branching ratio"] if ratios.size == 1 else self.marks_).append(
            pd.Index(["baseline"])
        )
        index = sources if ratios.size == 1 else pd.MultiIndex.from_product([self.marks_, sources])
        table = result.sums(alpha, method).set_axis(index)
        table.insert(
            0, "support", np.pad(self.kernel_support_, ((0, 0), (0, 1)), constant_values=np.nan).ravel()
        )
        selected = f"{np.count_nonzero(ratios):,} of {ratios.size:,} kernels"
        return result.summary(type(self).__name__, table[table["coef"] > 0], selected, alpha, method)

    def kernel(self, t: Any) -> np.ndarray:
        """The kernels at lags `t`, in the unit of `blocks_` or as durations: (*t.shape, target, source)."""
        result = self._fitted()
        lags = np.asarray(t)
        if lags.dtype.kind not in "iuf":
            lags = np.reshape([result.clock.length(lag, "t") for lag in lags.ravel()], lags.shape)
        return result.intensity.kernel(lags.astype(float))

    def kernels(self, alpha: float = 0.05, method: str = "double") -> pd.DataFrame:
        """Each fitted step: its source, target, `start` and `end` lags, and its height with an interval."""
        result = self._fitted()
        target, block, source = np.nonzero(self.coef_.transpose(1, 0, 2))
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        ends |= {"start": self.blocks_[block], "end": self.blocks_[block + 1]}
        weights = np.eye(len(self.terms_))
        rows = target * len(weights) + block * len(self.marks_) + source
        return pd.DataFrame(ends).join(
            result.combined(weights, alpha, method).iloc[rows].reset_index(drop=True)
        )

    def edges(self, alpha: float = 0.05, fdr: float | None = 0.05, method: str = "double") -> pd.DataFrame:
        """The selected kernels: source, target, `support` (τ), and the integral with interval and p-value.

        Only those are listed that pass Benjamini–Hochberg at the rate `fdr` among all pairs of marks. None
        lists every one.
        """
        result = self._fitted()
        target, source = np.nonzero(self.branching_matrix_)
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        table = pd.DataFrame(ends).assign(support=self.kernel_support_[target, source])
        sums = result.sums(alpha, method).iloc[target * (len(self.marks_) + 1) + source]
        table = table.join(sums.reset_index(drop=True))
        return with_false_discoveries_controlled(table, self.branching_matrix_.size, fdr)

    def intensity(self, at: Any, times: Any = None, marks: Any = None) -> pd.Series | pd.DataFrame:
        """The rate of each mark at the times `at`, given the earlier events: by default, the fitted ones."""
        result = self._fitted()
        events = result.events if times is None else result.read(times, marks)
        if len(events) > 1:
            raise ValueError("The intensity belongs to one realisation; pass its times and marks.")
        points = result.clock.elapsed(given_times(at, "at", result.clock.in_days), "at")
        return result.labelled(result.intensity.at(points, events[0]), points)

    def score(self, times: Any, marks: Any = None, *, start: Any = None, end: Any = None) -> float:
        """The log-likelihood per event in [start, end), given all earlier events."""
        result, total, count = self._fitted(), 0.0, 0
        for events in result.read(times, marks, start, end):
            rates = result.intensity.at(events.times[events.counted], events)
            total += np.log(np.take_along_axis(rates, events.marks[events.counted, None], 1)).sum()
            total -= np.diff(
                result.intensity.integral(np.array([events.start, events.end]), events), axis=0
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
        result = self._fitted()
        require_level(level)
        require_room(steps, n_paths, len(self.marks_))
        length = result.max_lag if dt is None else result.clock.length(dt, "dt")
        draws = result.intensity.draw(result.events[-1], steps * length, n_paths, seeded(random_state))
        cell = (draws.paths * steps + (draws.times / length).long().clamp_max(steps - 1)) * len(self.marks_)
        counts = (cell + draws.marks).bincount(minlength=n_paths * steps * len(self.marks_))
        counts = counts.view(n_paths, steps, -1).double()
        ends = result.events[-1].end + length * np.arange(1, steps + 1)
        return with_intervals(counts, result.labelled(counts.mean(0).numpy(), ends), level)

    def simulate(self, horizon: Any, *, random_state: int | None = None) -> pd.DataFrame:
        """The `time` and `mark` of each event of one path that continues the data for `horizon`."""
        result = self._fitted()
        draws = result.intensity.draw(
            result.events[-1], result.clock.length(horizon, "horizon"), 1, seeded(random_state)
        )
        draws = draws.only(draws.times.argsort())
        times = result.clock.labels(result.events[-1].end + draws.times.numpy())
        return pd.DataFrame({"time": times, "mark": self.marks_[draws.marks.numpy()]})

    def diagnostics(self, lags: int = DEFAULT_LAGS, random_state: int | None = 0) -> Diagnostics:
        """Time rescaling: the integrated intensity between a mark's events is exponential if the fit holds.

        Each event is placed at random in its bin, by `random_state`, so that rounded times pass too.
        """
        result = self._fitted()
        rng, waits = np.random.default_rng(random_state), []
        for events in result.events:
            times, marks = events.times[events.counted], events.marks[events.counted]
            integral = result.intensity.integral(times - result.blocks.width * rng.random(len(times)), events)
            waits.append(
                [np.diff(np.sort(integral[marks == mark, mark])) for mark in range(len(self.marks_))]
            )
        columns = (pd.Series(-np.expm1(-np.concatenate(parts))) for parts in zip(*waits, strict=True))
        uniform = pd.concat(columns, axis=1, keys=self.marks_)
        return diagnose(uniform.clip(1e-12, 1 - 1e-12).apply(stats.norm.ppf), uniform, lags)
