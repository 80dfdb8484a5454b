"""Hawkes processes with one mark or many (section 3.3)."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from torchsparse_ts.blocks.events.bins import Events
from torchsparse_ts.blocks.events.kernels import LagBlocks
from torchsparse_ts.data.events import doubt_about_marks, read_events, require_windows
from torchsparse_ts.data.tables import position_of
from torchsparse_ts.data.times import given_times
from torchsparse_ts.fitting.events import EventFitter, has_common_input
from torchsparse_ts.forecast.paths import N_PATHS, require_room
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.report.diagnostics import DEFAULT_LAGS, Diagnostics, diagnose
from torchsparse_ts.report.edges import pair_tests, with_false_discoveries_controlled
from torchsparse_ts.report.forecast import require_level, with_intervals
from torchsparse_ts.report.summary import Summary
from torchsparse_ts.results.event_log import EventLog
from torchsparse_ts.results.events import HawkesResult
from torchsparse_ts.results.warning import warn
from torchsparse_ts.storage.events import restored_events, stored_events
from torchsparse_ts.storage.fits import Stored


@dataclass(eq=False, repr=False)
class Hawkes(TwoStepModel[HawkesResult]):
    """Find which marks excite which, and for how long. Each kernel is a step function of the lag.

    Parameters
    ----------
    max_lag : float, or a duration such as "30D" if the times are dates
        The longest time for which an event may raise a rate.
    blocks : sequence of lags, optional
        The edges of the kernels' steps. By default they halve from `max_lag` down, as far as the data
        allow, and are finer where a kernel peaks after a delay.
    bin_width : float or duration, optional
        Gives the paper's INAR approximation: counts in bins of this width, with a step for each bin.
    deterministic : "auto", None or list
        By default the baseline has the cycles, trend and shifts that pass a test. Or just these: "trend", a
        period such as "1D", a pair (period, harmonics), or a list of them. None also ignores opening hours.
    factors : "auto" or None
        By default, among ten marks or more, one kernel from all other marks may stand for common input.
    signed : bool
        Allow kernels to be negative. The rate is then cut off at zero.
    keep : names, positions or "own", optional
        Terms that are never penalised or dropped. "own" keeps every block of each mark's kernel on itself.
    lam : "auto", "cv", float or list of floats
        Any but "auto" gives the paper's regression on narrow bins, which is much slower. So do a `threshold`
        and another `variance`. A number bounds the score of standardised columns.
    threshold : "auto" or float
        A number selects the first-step coefficients above it; with "auto", a kernel keeps all its blocks up
        to one beyond the last that is significant.
    variance : str or KernelVariance
        The model of σ²: "auto", "constant", "mean", "quadratic", "linear", "sparse", "kernel".
    solver : {"auto", "admm", "pivot"}
        "auto" is ADMM for a large batch on a GPU, and else pivots, which run on the CPU.
    folds : int
        The number of consecutive blocks in cross-validation.
    device : str or torch.device, optional
        By default the input tensor's, else the CPU. The paper's regression uses CUDA for large work.

    Attributes
    ----------
    coef_, stderr_, support_ : ndarray (block, target, source)
        Each kernel's height on each block, its error given the support, and the support. The error is from
        the inverse information, times any excess dispersion; for the paper's regression, a sandwich.
    dantzig_coef_, lam_ : ndarray, shaped like coef_
        The first step, and its bound: by default, on the score of each kernel's likeliest shape.
    marks_ : Index
        In sorted order, which is that of the arrays.
    baseline_ : ndarray (marks,)
        Events per unit of open time, on average. The unit is a day if the times are dates.
    background_ : DataFrame
        What the baseline was found to vary with, as for a series, with periods in units of time.
    size_effect_ : float
        α: an event of size m triggers in proportion to exp(α m). NaN without sizes, or without a kernel.
    branching_matrix_, kernel_support_ : ndarray (target, source)
        Each kernel's integral, and the lag at which it ends (the paper's τ).
    spectral_radius_ : float
        Below 1 if the fit is stationary. It is that of the branching matrix's positive part, with any common
        input, and without the lags that fall in closed hours.
    blocks_ : ndarray (blocks + 1,)
        The lags at which blocks start and end.
    n_events_ : int
        The number of events in the window.
    intercept_ : float or ndarray (target,)
        The mean baseline.
    exog_coef_ : ndarray
        What a unit of each of `exog`, then of the deterministic terms that you named, adds to the baseline.
    variance_model_, h_ : str, ndarray
        By default, h is the variance of the counts over their mean, which ties may raise above 1.
    terms_ : list of str
        The names that `keep`, `conf_int` and `linear_combination` take.
    n_obs_ : int or ndarray (target,)
        The number of events used; for the paper's regression, of bins.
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
    deterministic: Any = "auto"
    factors: str | None = "auto"
    signed: bool = False
    variance: Any = "mean"

    def fit(
        self,
        times: Any,
        marks: Any = None,
        end: Any = None,
        *,
        start: Any = None,
        sizes: Any = None,
        exog: Any = None,
    ) -> Self:
        """Fit the events in [start, end), by default from the first to the last.

        `times` are numbers or dates, in any order. Several realisations are lists of `times` and of
        `marks`, with one `start` and `end` or a list of each. Events before `start` serve as history.
        A dict of arrays, in place of `times` and `marks`, gives each mark's times by name.
        `sizes`, such as magnitudes, go with `times`. Each row of `exog` holds from the time in its index on.
        """
        realisations, clock, labels = read_events(times, marks, sizes, start, end)
        require_windows(realisations, start, end)
        if doubt := doubt_about_marks(labels):
            warn(doubt, UserWarning)
        events = [Events(*part) for part in realisations]
        max_lag = clock.length(self.max_lag, "max_lag")
        edges = (
            None
            if self.blocks is None
            else [clock.length(edge, "blocks", True) for edge in self.blocks if edge]
        )
        width = None if self.bin_width is None else clock.length(self.bin_width, "bin_width")
        blocks = LagBlocks.of(events, list(map(str, labels)), max_lag, edges, width)
        log = EventLog(events, clock, labels, blocks, max_lag, sized=sizes is not None)
        fitter = EventFitter(
            log, self.signed, has_common_input(self.factors, len(labels)), self._options(times)
        )
        return self._adopt_with_warnings(fitter.result(self.deterministic, exog, may_divide=edges is None))

    def _stored(self) -> Stored:
        return stored_events(self._fitted())

    def _restore(self, stored: Stored) -> Self:
        return self._adopt(restored_events(stored, self.signed, self._options()))

    def summary(self, alpha: float = 0.05, method: str = "double") -> Summary:
        """Each selected kernel's integral, and the baselines, with intervals. Its `table` is a DataFrame."""
        result = self._fitted()
        ratios = self.branching_matrix_
        others = [*self.terms_[result.terms.n_main : -1], "baseline"]
        sources = pd.Index(["branching ratio"] if ratios.size == 1 else self.marks_).append(pd.Index(others))
        index = sources if ratios.size == 1 else pd.MultiIndex.from_product([self.marks_, sources])
        table = result.sums(alpha, method).set_axis(index)
        support = np.pad(self.kernel_support_, ((0, 0), (0, len(others))), constant_values=np.nan)
        table.insert(0, "support", support.ravel())
        table = pd.concat([table[table["coef"] != 0], result.size_table(alpha)])
        table.index.names = ["target", "source"] if ratios.size > 1 else [None]
        selected = f"{np.count_nonzero(ratios):,} of {ratios.size:,} kernels"
        return result.summary(type(self).__name__, table, selected, alpha, method)

    def kernel(self, t: Any) -> np.ndarray:
        """The kernels at lags `t`, in the unit of `blocks_` or as durations: (*t.shape, target, source)."""
        result = self._fitted()
        lags = np.asarray(t)
        if lags.dtype.kind not in "iuf":
            lags = np.reshape([result.log.clock.length(lag, "t", True) for lag in lags.ravel()], lags.shape)
        return replace(result.intensity, heights=self.coef_).kernel(lags.astype(float))

    def kernels(self, alpha: float = 0.05, method: str = "double") -> pd.DataFrame:
        """Each fitted step: its source, target, `start` and `end` lags, and its height with an interval."""
        result = self._fitted()
        target, block, source = np.nonzero(self.coef_.transpose(1, 0, 2))
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        ends |= {"start": self.blocks_[block], "end": self.blocks_[block + 1]}
        weights = np.eye(len(result.terms))
        rows = target * len(weights) + block * len(self.marks_) + source
        steps = result.combined(weights, alpha, method).iloc[rows].reset_index(drop=True)
        table = pd.DataFrame(ends).join(steps)
        table.attrs["lag"] = "lag, in days" if result.log.clock.in_days else "lag"
        return table

    def decompose(self, series: Any = None) -> pd.DataFrame:
        """The rate of one mark's events, `value`, beside its baseline, `background`, in 200 equal spans."""
        result = self._fitted()
        return result.decomposed(position_of(series, result.log.marks, "marks"))

    def edges(self, alpha: float = 0.05, fdr: float | None = 0.05, method: str = "double") -> pd.DataFrame:
        """The selected kernels: source, target, `support` (τ), and the integral with interval and p-value.

        Only those are listed whose estimate has the sign of their `coef`, and passes Benjamini–Hochberg at
        the rate `fdr` among all pairs of marks. None lists every one.
        """
        result = self._fitted()
        target, source = np.nonzero(self.branching_matrix_)
        ends = {"source": self.marks_[source], "target": self.marks_[target]}
        table = pd.DataFrame(ends).assign(support=self.kernel_support_[target, source])
        sums = result.sums(alpha, method)
        table = table.join(
            sums.iloc[target * (len(sums) // len(self.marks_)) + source].reset_index(drop=True)
        )
        p_values = table["p_value"].where(table["estimate"] * table["coef"] > 0)
        return with_false_discoveries_controlled(table, self.marks_, len(self.marks_), fdr, p_values)

    def granger(self, fdr: float = 0.05) -> pd.DataFrame:
        """Whether each mark changes the rate of each other one, given the kernels that were selected.

        A row for each ordered pair: `source`, `target`, the `statistic`, its `p_value`, and whether that is
        `significant` at the false discovery rate `fdr`. The statistic is the z of the whole kernel in its
        likeliest shape, and for the paper's regression the F of its blocks.
        """
        result = self._fitted()
        if len(self.marks_) < 2:
            raise ValueError("A Granger test needs at least two marks.")
        return pair_tests(self.marks_, *result.pair_tests(), fdr)

    def intensity(
        self, at: Any, times: Any = None, marks: Any = None, *, sizes: Any = None, exog: Any = None
    ) -> pd.Series | pd.DataFrame:
        """The rate of each mark at the times `at`, given the earlier events: by default, the fitted ones."""
        result = self._fitted()
        events = result.log.events if times is None else result.log.like(times, marks, sizes, windowed=False)
        clock = result.log.clock
        if len(events) > 1:
            raise ValueError("The intensity belongs to one realisation; pass its times and marks.")
        points = clock.elapsed(given_times(at, "at", clock.in_days), "at")
        return result.labelled(result.given(exog).at(points, events[0]), points)

    def score(
        self,
        times: Any,
        marks: Any = None,
        *,
        start: Any = None,
        end: Any = None,
        sizes: Any = None,
        exog: Any = None,
    ) -> float:
        """The log-likelihood per event in [start, end), given all earlier events and their sizes."""
        result = self._fitted()
        total = 0.0
        count = 0
        intensity = result.given(exog)
        for events in result.log.like(times, marks, sizes, start, end):
            rates = intensity.at(events.times[events.counted], events)
            total += np.log(np.take_along_axis(rates, events.marks[events.counted, None], 1)).sum()
            total -= np.diff(intensity.integral(np.array([events.start, events.end]), events), axis=0).sum()
            count += len(rates)
        if not count:
            raise ValueError("No event lies between start and end.")
        return float(total / count)

    def forecast(
        self,
        steps: int,
        level: Any = 0.95,
        *,
        dt: Any = None,
        exog: Any = None,
        n_paths: int = N_PATHS,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """The number of events in each of the next `steps` periods of length `dt`, by default `max_lag`.

        Rows are labelled by each period's end. With several realisations, the last is continued. Sizes are
        drawn from those seen, and covariates keep their last values unless `exog` has later ones.
        """
        result = self._fitted()
        require_level(level)
        require_room(steps, n_paths, len(self.marks_))
        length = result.log.max_lag if dt is None else result.log.clock.length(dt, "dt")
        draws = result.future(steps * length, exog, random_state).with_trends_in_doubt(n_paths)
        cell = (draws.paths * steps + (draws.times / length).long().clamp_max(steps - 1)) * len(self.marks_)
        counts = (cell + draws.marks).bincount(minlength=n_paths * steps * len(self.marks_))
        counts = counts.view(n_paths, steps, -1).double()
        ends = result.log.events[-1].end + length * np.arange(1, steps + 1)
        return with_intervals(counts, result.labelled(counts.mean(0).numpy(), ends), level)

    def simulate(self, horizon: Any, *, exog: Any = None, random_state: int | None = None) -> pd.DataFrame:
        """The `time`, `mark` and any `size` of each event of a path that continues the data for `horizon`."""
        result = self._fitted()
        log = result.log
        future = result.future(log.clock.length(horizon, "horizon"), exog, random_state)
        draws = future.draws(1)
        width = log.blocks.width
        draws = draws.only(draws.times.argsort())
        passed = (draws.times // width + 0.5) * width if log.blocks.rounded else draws.times
        times = log.clock.labels(future.after.end + passed.numpy())
        table = pd.DataFrame({"time": times, "mark": self.marks_[draws.marks.numpy()]})
        return table.assign(size=draws.sizes.numpy()) if log.sized else table

    def diagnostics(self, lags: int = DEFAULT_LAGS, random_state: int | None = 0) -> Diagnostics:
        """Time rescaling: the integrated intensity between a mark's events is exponential if the fit holds.

        Each event is placed at random in its bin, by `random_state`, so that rounded times pass too.
        """
        result = self._fitted()
        rng = np.random.default_rng(random_state)
        waits = []
        for events in result.log.events:
            times = events.times[events.counted]
            marks = events.marks[events.counted]
            integral = result.intensity.integral(
                times - result.log.blocks.width * rng.random(len(times)), events
            )
            waits.append(
                [np.diff(np.sort(integral[marks == mark, mark])) for mark in range(len(self.marks_))]
            )
        columns = (pd.Series(-np.expm1(-np.concatenate(parts))) for parts in zip(*waits, strict=True))
        uniform = pd.concat(columns, axis=1, keys=self.marks_)
        return diagnose(uniform.clip(1e-12, 1 - 1e-12).apply(stats.norm.ppf), uniform, lags)
