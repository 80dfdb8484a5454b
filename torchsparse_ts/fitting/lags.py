"""Fit a mean in the lags of each series, as `INAR` and `Autoregression` do."""

from dataclasses import dataclass, replace

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.run_levels import RunLevels
from torchsparse_ts.estimation.family import Counts, family_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import Engine, fitted
from torchsparse_ts.fitting.search import Search, calendar_of
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.results.lags import LagResult


@dataclass(frozen=True, eq=False)
class LagFitter:
    """For `counts`, no lag is negative, and paths follow their law."""

    lags: Lags
    counts: bool
    options: Options

    def result(self, given: Runs, search: Search) -> LagResult:
        data = search.cleaned(given)
        process, plain = search.fitted(self.process, data, self.options)
        return LagResult(data, process, plain, calendar_of(data))

    def process(self, run: Run, background: Background, engine: Engine = fitted) -> LagProcess:
        """The fit to a `run` that holds the columns of the `background`."""
        lags = replace(self.lags, loadings=background.loadings)
        design = lags.design(run, self.options, positive=self.counts)
        design, levels = RunLevels.absorbed(design, run, lags.max_lag, background.run_levels)
        family = Counts() if self.counts else family_of(design.response, design.drift)
        fit = engine(design, family, self.options)
        # A drift that is made for counts or for 0/1 data brings their law with it.
        has_law = self.counts or (fit.family.discrete and design.drift.lower == 0)
        return LagProcess(fit.by_output(), lags.max_lag, background, levels, lags, has_law)
