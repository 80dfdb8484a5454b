"""What the diffusions share: a drift, fitted to the rate of change over each step."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from torchsparse_ts.data.runs import Runs
from torchsparse_ts.estimation.coarse_steps import is_too_fast
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import one_progress_bar
from torchsparse_ts.fitting.paths import PathFitter
from torchsparse_ts.fitting.search import calendar_of
from torchsparse_ts.models.series import SeriesModel
from torchsparse_ts.results.paths import PathResult
from torchsparse_ts.results.series import Request
from torchsparse_ts.results.warning import warn
from torchsparse_ts.storage.fits import Stored
from torchsparse_ts.storage.series import restored_path, stored_path


@dataclass(eq=False, repr=False, kw_only=True)
class PathModel(SeriesModel[PathResult]):
    """An estimator of a diffusion's drift."""

    _result_kind: ClassVar[type[PathResult]] = PathResult
    _input_name: ClassVar[str] = "x"

    scheme: str = "trapezoid"

    def predict(self, X: Any, exog: Any = None, dt: Any = None) -> pd.Series | pd.DataFrame | np.ndarray:
        """Where the drift takes each row's predecessor, row for row with `X`; NaN after a gap."""
        return self._fitted().predicted(X, Request(exog, dt=dt))

    def log_likelihood(
        self, X: Any, exog: Any = None, dt: Any = None
    ) -> pd.Series | pd.DataFrame | np.ndarray:
        """The normal log density of each value given the row before, shaped like `predict`."""
        return self._fitted().predicted(X, Request(exog, dt=dt), densities=True)

    def _fitter(self, options: Options) -> PathFitter:
        return PathFitter(None, self.scheme, options)

    def _read(self, x: Any, exog: Any, dt: Any = None) -> Runs:
        return Runs.of(x, exog, self._input_name, free=dt is None or np.iterable(dt))

    @one_progress_bar()
    def _fit(self, x: Any, exog: Any, dt: Any) -> Self:
        fitter = self._fitter(self._options(x))
        search = self._search()
        data = search.cleaned(self._read(x, exog, dt), self.device, dt, closures=False)
        process, plain = search.fitted(lambda run, found, _: fitter.process(run, found), data, fitter.options)
        if is_too_fast(process.rates.numpy(), process.increments.usual_step):
            warn(
                "Consecutive rows of a series are all but independent, so its rate is only known to be "
                "at least about the fitted one. Observe it more often, or fit an Autoregression.",
                UserWarning,
            )
        result = self._result_kind(data, process, plain, calendar_of(data), timed=dt is None)
        return self._adopt_searched(result, search)

    def _stored_result(self, result: PathResult) -> Stored:
        return stored_path(result)

    def _restored_result(self, stored: Stored) -> PathResult:
        return restored_path(stored, self._fitter(self._options()), self._result_kind)
