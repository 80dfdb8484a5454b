"""Fit a mean in the lags of each series, as `INAR` and `Autoregression` do."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from torchsparse_ts.blocks.background import Background
from torchsparse_ts.blocks.covariates import affordable_lags
from torchsparse_ts.blocks.features import Blocks
from torchsparse_ts.blocks.lags import lag_design
from torchsparse_ts.blocks.linear_lags import LinearLags
from torchsparse_ts.blocks.own_past import OwnPast
from torchsparse_ts.blocks.run_levels import within_runs
from torchsparse_ts.blocks.user_block import UserBlock
from torchsparse_ts.core.family import Counts, family_of
from torchsparse_ts.core.run import Run
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.estimation.laws.recursion import Recursion
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import Engine, continuing, fitted, one_progress_bar
from torchsparse_ts.fitting.search import Search, calendar_of
from torchsparse_ts.forecast.lags import ApartProcess, LagProcess
from torchsparse_ts.forecast.laws import RecursiveProcess
from torchsparse_ts.linalg.checks import require_positive_integers
from torchsparse_ts.results.lags import LagResult


@dataclass(frozen=True, eq=False)
class LagFitter:
    """How a lag model is fitted. Its terms are the lags or their `basis`, and the user's `blocks`.

    For `counts`, no lag is negative, and paths follow their law. `links` (target, source) marks the
    links that are allowed, if not all are. Series that are `apart` have only their own past.
    """

    max_lag: int
    counts: bool
    options: Options
    basis: Any = None
    blocks: tuple[UserBlock, ...] = ()
    links: Tensor | None = None
    apart: bool = False

    def __post_init__(self) -> None:
        require_positive_integers(max_lag=self.max_lag)

    @one_progress_bar()
    def result(self, given: Runs, search: Search) -> LagResult:
        """The fit to the `given` data, with the recording errors and the background that `search` finds."""
        if self.options.loss is not None:
            return self._under_loss(given, search)
        # A user's drift takes its features by position, so it gets no more of them.
        wanted = 0 if callable(self.options.drift) else self.max_lag
        lags = affordable_lags(wanted, len(given.values), given.model.exog.shape[1])
        data = search.cleaned(given, self.options.device, covariate_lags=lags)
        if not self._searches_unweighted:
            process, plain = search.fitted(self._after, data, self.options)
            if isinstance(plain, RecursiveProcess) and search.in_time and not search.as_written:
                raise ValueError(
                    "No background can be added to a law or a state. Name your terms, as in "
                    "deterministic=['trend', 12]: the drift then gets them as its last features."
                )
            return LagResult(data, process, plain, calendar_of(data))
        unweighted = replace(self, options=replace(self.options, variance="constant"))

        def fit(run: Run, background: Background, earlier: LagProcess | None) -> LagProcess:
            return (self if earlier else unweighted)._after(run, background, earlier)

        process, plain = search.fitted(fit, data, self.options)
        if process is plain:
            process = plain = fit(data.run, Background(), plain)
        return LagResult(data, process, plain, calendar_of(data))

    def _under_loss(self, given: Runs, search: Search) -> LagResult:
        """The fit of the user's loss, with the background that least squares finds."""
        found = replace(self, options=replace(self.options, loss=None)).result(given, search)
        process = self.process(found.fitted_run(found.process), found.process.background)
        plain = process if found.plain is found.process else self.process(found.data.run, Background())
        return replace(found, process=process, plain=plain)

    @property
    def _searches_unweighted(self) -> bool:
        """Whether the search ignores the variance, which is costly to select. `INAR` needs its weights."""
        options = self.options
        return (
            options.is_automatic and options.variance == "auto" and options.drift is None and not self.counts
        )

    def _after(self, run: Run, background: Background, earlier: LagProcess | None) -> LagProcess:
        """The fit with this `background`, going on from an `earlier` one that differs only in some terms."""
        is_plain = self.options.is_automatic and self.options.drift is None
        if earlier is None or not is_plain or earlier.background.run_levels != background.run_levels:
            return self.process(run, background)
        return self.process(run, background, continuing(earlier.fit))

    def process(self, run: Run, background: Background, engine: Engine = fitted) -> LagProcess:
        """The fit to a `run` that holds the columns of the `background`."""
        is_batch = self.apart and len(run.series) > 1
        lags = LinearLags(self.counts)
        blocks = (
            OwnPast.in_run(run, lags)
            if is_batch
            else Blocks.of(run, lags, self.basis, background.loadings, *self.blocks)
        )
        design = lag_design(blocks, run, self.max_lag, self.options, self.links)
        if background.run_levels:
            blocks, design = within_runs(blocks, design, run, self.max_lag)
        family = Counts() if self.counts else family_of(design.response, design.drift)
        fit = engine(design, family, self.options)
        # A drift that is made for counts or for 0/1 data brings their law with it.
        has_law = self.counts or (fit.family.discrete and design.drift.saturates)
        kind = RecursiveProcess if isinstance(design.drift, Recursion) else LagProcess
        return (ApartProcess if is_batch else kind)(
            fit.by_output(), self.max_lag, background, blocks, has_law
        )
