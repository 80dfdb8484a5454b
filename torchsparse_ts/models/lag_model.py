"""What `INAR` and `Autoregression` share: a mean in the lags, fitted by series or for all at once."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.blocks.season import Periodic
from torchsparse_ts.blocks.shared_lags import Sharing
from torchsparse_ts.blocks.user_block import user_blocks
from torchsparse_ts.core.family import Gaussian
from torchsparse_ts.data.network import allowed_links, flat_covariates
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.engine import fitted
from torchsparse_ts.fitting.lags import LagFitter
from torchsparse_ts.fitting.rescaling import RescalingSearch
from torchsparse_ts.fitting.search import Search
from torchsparse_ts.fitting.separate import separate_result
from torchsparse_ts.fitting.shared import shared_result, sharing_of
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.forecast.responses import (
    has_plenty_of_rows,
    projections,
    responses_on_all_columns,
    variance_shares,
)
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import require_few_steps, require_positive_integers
from torchsparse_ts.models.series import SeriesModel
from torchsparse_ts.report.edges import graph_table, require_fdr
from torchsparse_ts.results.lags import LagResult
from torchsparse_ts.results.series import NO_EXPOSURE, Request
from torchsparse_ts.storage.fits import Stored
from torchsparse_ts.storage.series import restored_lags, restored_separate, restored_shared, stored_lags


@dataclass(eq=False, repr=False)
class LagModel(SeriesModel[LagResult]):
    """An estimator whose mean is a function of the last `max_lag` rows."""

    _counts: ClassVar[bool] = False

    max_lag: int
    _: KW_ONLY
    blocks: Any = None
    holidays: Any = None
    links: Any = True
    shared: bool = False
    neighbours: Any = None
    cov_type: str = "hc3"

    def predict(
        self, X: Any, exog: Any = None, *, exposure: Any = None, combine: bool = False
    ) -> pd.Series | pd.DataFrame | np.ndarray:
        """One-step-ahead means, row for row with `X`; NaN where the history that they need is missing.

        They are the sparse model's, or with `combine` those of the predictor that `forecast` uses.
        """
        return self._fitted().predicted(X, Request(exog, exposure, combine=combine))

    def log_likelihood(
        self, X: Any, exog: Any = None, *, exposure: Any = None, combine: bool = False
    ) -> pd.Series | pd.DataFrame | np.ndarray:
        """The log density of each value given the past, shaped like `predict`. For counts, a log probability.

        The law is negative binomial for counts, Bernoulli for the logistic drift on 0/1 data, and else
        normal.
        """
        return self._fitted().predicted(X, Request(exog, exposure, combine=combine), densities=True)

    @property
    @with_autograd
    def forecast_weights_(self) -> pd.Series | pd.DataFrame:
        """The share of each member in the combined predictor; for a panel, a row for each series."""
        table = pd.concat(
            pd.DataFrame(each.combined(each.process).member_weights, each.series) for each in self._batches()
        )
        return table if len(table) > 1 else table.iloc[0].rename(None)

    def graph(self, fdr: float = 0.05) -> pd.DataFrame:
        """What drives what: links with a lag, straight or bent, and links that act within one step.

        Parameters
        ----------
        fdr : float
            The false discovery rate, by Benjamini–Hochberg, among the links of each kind.

        Returns
        -------
        DataFrame
            A row for each ordered pair: `source`, `target`, its `kind` ("lagged", "same time" or "both"), the
            z `statistic`, `p_value` and `significant`. A link within a step is listed in its likelier
            direction, and `directed` is False where the data cannot tell.
        """
        result = self._linked()
        require_fdr(fdr)
        if len(result.series) < 2:
            raise ValueError("A graph needs a panel of at least two series.")
        return graph_table(result.series, *result.graph(), fdr, result.allowed_links)

    def effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """With `shared=True`, the effect of each covariate that differs by series, as an intervention does.

        It is a difference in differences: each series against its own level, and against the others at the
        same time. For counts it is the logarithm of a rate ratio. Errors are clustered by series. The columns
        are `estimate`, `stderr`, `lower`, `upper` and `p_value`.
        """
        return self._linked().effects(alpha)

    def impulse_response(
        self, shock: Any, steps: int, alpha: float = 0.05, *, cumulative: bool = False
    ) -> pd.DataFrame:
        """How each series responds to a surprise of one unit in `shock`, 0 to `steps` later.

        `shock` names a series or a covariate. With `cumulative`, each response is the sum up to its step.
        The shock is generalised: other series move with it at step 0 as they usually do, as if it came first
        in a Cholesky order. Each response is a local projection, with an interval at level 1 − `alpha`.
        The columns are `step`, `response`, `estimate`, `lower` and `upper`.
        """
        result = self._linked()
        series = result.series
        names = [*series, *result.data.given.model.exog.columns]
        if shock not in names:
            raise ValueError(
                f"shock must name a series or a covariate, such as {series[0]!r}; got {shock!r}."
            )
        require_positive_integers(steps=steps)
        options = Options(variance="constant", solver=result.fit.solver)
        design = projections(
            result.process, result.fitted_run(result.process), names.index(shock), steps, cumulative, options
        )
        if has_plenty_of_rows(design):
            found = responses_on_all_columns(design)
        else:
            found = fitted(design, Gaussian(), options).estimates([0])
        columns = dict(
            zip(("estimate", "lower", "upper"), (found.estimate, *found.conf_int(alpha)), strict=True)
        )
        table = pd.MultiIndex.from_product([range(steps + 1), series], names=["step", "response"]).to_frame(
            index=False
        )
        table = table.assign(**{name: values.numpy()[:, 0] for name, values in columns.items()})
        table.attrs["shock"] = str(shock)
        table.attrs["identification"] = (
            f"A surprise of one unit in {shock}, with which the others move as usual"
        )
        return table

    def connectedness(self, steps: int) -> pd.DataFrame:
        """The share of each target's forecast error variance, `steps` ahead, that each source's shocks make.

        Shocks are generalised, so the order of the series does not matter, and each row is scaled to sum to 1
        (Diebold and Yilmaz, 2012). The VAR behind it has the seasons, and every lag shrunk towards the
        sparse fit.
        """
        result = self._linked()
        series = result.series
        process = result.process if result.process.background.of_kind(Periodic) else result.plain
        require_positive_integers(steps=steps)
        require_few_steps(steps)
        if len(series) < 2 or not is_plain(process.fit):
            raise ValueError("connectedness needs a panel, and a mean that is linear in its lags.")
        shares = np.asarray(variance_shares(process, result.fitted_run(process), steps))
        table = pd.DataFrame(shares, series.rename("target"), series.rename("source"))
        table.attrs["identification"] = "Generalised shocks, with rows scaled to sum to 1"
        return table

    @property
    def _limits_links(self) -> bool:
        return not (isinstance(self.links, bool | np.bool_) and self.links)

    def _search(self) -> Search:
        """The search for errors and a background, on the scale that `log` and `holidays` ask for."""
        search = super()._search()
        log = _flag(getattr(self, "log", False), "log")
        if log or self.holidays is not None:
            search = RescalingSearch(**vars(search), log=log, holidays=self.holidays)
        # A factor's lags hold every series, and would bring back the links that were ruled out.
        if self._limits_links and search.n_factors:
            raise ValueError("Factors link all series, so links needs factors='auto' or None.")
        return replace(search, factors=False) if self._limits_links else search

    def _fitter(self, data: Runs, x: Any = None) -> LagFitter:
        """The fit that the settings ask for, on the device of `x` if that is a tensor."""
        basis = getattr(self, "basis", None)
        fitter = LagFitter(self.max_lag, self._counts, self._options(x), basis, user_blocks(self.blocks))
        if not self._limits_links:
            return fitter
        if self.shared or callable(fitter.options.drift):
            raise ValueError(
                "links needs a fit for each series, with no drift of your own and no shared=True."
            )
        if isinstance(self.links, bool | np.bool_):
            return replace(fitter, apart=True)
        return replace(fitter, links=torch.from_numpy(allowed_links(self.links, data.values.columns)))

    def _read(self, x: Any, exog: Any, dt: Any = None) -> Runs:
        name = "counts" if self._counts else "x"
        if self.shared and exog is not None:
            exog = flat_covariates(exog, Runs.of(x, None, name, counts=self._counts).values.columns)
        return Runs.of(x, exog, name, counts=self._counts)

    def _fit(self, x: Any, exog: Any, exposure: Any) -> Self:
        """Fit each series on its own, or all at once if the coefficients are `shared`."""
        _flag(self.shared, "shared")
        data = self._read(x, exog)
        fitter = self._fitter(data, x)
        search = self._search()
        if self.shared:
            _require_shareable(fitter)
            return self._adopt_searched(
                shared_result(self._sharing(data), data, exposure, search, fitter.options), search
            )
        if exposure is not None:
            raise ValueError(NO_EXPOSURE)
        if self.neighbours is not None:
            raise ValueError("neighbours needs shared=True.")
        if fitter.apart and data.values.shape[1] > 1:
            return self._adopt_with_warnings(cast(LagResult, separate_result(fitter, data, search)))
        return self._adopt_searched(fitter.result(data, search), search)

    def _sharing(self, data: Runs) -> Sharing:
        return sharing_of(self.max_lag, self.neighbours, data, self._counts)

    def _stored_result(self, result: LagResult) -> Stored:
        return stored_lags(result)

    def _restored_result(self, stored: Stored) -> LagResult:
        if self.shared:
            return restored_shared(stored, self._sharing, self._options())
        restore = restored_separate if "batches" in stored else restored_lags
        return cast(LagResult, restore(stored, self._fitter, self._counts))


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def _require_shareable(fitter: LagFitter) -> None:
    """Refuse the settings that `shared=True` cannot honour."""
    if fitter.blocks or any(
        each is not None for each in (fitter.options.drift, fitter.options.loss, fitter.basis)
    ):
        raise ValueError(
            "shared=True is linear in the lags. To share another mean, write a drift that returns all series."
        )
    for name, default in {"variance": "auto", "self_weight": False}.items():
        value = getattr(fitter.options, name)
        if not (np.isscalar(value) and value == default):
            raise ValueError(f"shared=True has a variance and weights of its own; leave {name} as it is.")
