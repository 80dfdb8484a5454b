"""What the models of a series or a panel share: forecasts, residuals and tables of links."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar, cast

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.core.terms import Group
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.data.tables import position_of
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.fitting.search import Search, factor_count
from torchsparse_ts.forecast.paths import N_PATHS
from torchsparse_ts.models.base import TwoStepModel
from torchsparse_ts.report.diagnostics import DEFAULT_LAGS, Diagnostics, diagnose
from torchsparse_ts.report.edges import pair_tests, with_false_discoveries_controlled
from torchsparse_ts.report.forecast import as_columns, require_level, with_intervals
from torchsparse_ts.results.separate import SeparateResult
from torchsparse_ts.results.series import Request, SeriesResult
from torchsparse_ts.storage.fits import Stored

AnyResult = TypeVar("AnyResult", bound=SeriesResult)


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesModel(TwoStepModel[AnyResult]):
    """An estimator of rows in time, which looks for a background and can forecast."""

    deterministic: Any = "auto"
    factors: str | int | None = "auto"
    outliers: str | None = "auto"
    h_init: Any = None
    self_weight: Any = False

    def _read(self, x: Any, exog: Any, dt: Any = None) -> Runs:
        """The user's input, checked and timed."""
        raise NotImplementedError

    def _search(self) -> Search:
        return Search.of(
            self.deterministic, self.factors, self.outliers, callable(getattr(self, "drift", None))
        )

    def _adopt_searched(self, result: AnyResult, search: Search) -> Self:
        result = replace(result, n_factors=search.n_factors)
        return self._adopt_with_warnings(result.as_written() if search.as_written else result)

    def _batches(self) -> list[AnyResult]:
        """The results that together hold all series. Only `links=False` gives more than one."""
        result = self._fitted()
        return cast(list[AnyResult], result.batches) if isinstance(result, SeparateResult) else [result]

    def _linked(self) -> AnyResult:
        """The result, for a question about the links between series."""
        if isinstance(result := self._fitted(), SeparateResult):
            raise ValueError("A fit with links=False has no links between series. Its lags are in summary().")
        return result

    def _stored(self) -> Stored:
        result = self._fitted()
        return self._stored_result(result.searched or result) | {"as written": result.searched is not None}

    def _restore(self, stored: Stored) -> Self:
        result = self._restored_result(stored)
        if isinstance(result, SeriesResult):
            result = replace(result, n_factors=factor_count(self.factors))
        return self._adopt(result.as_written() if stored.get("as written") else result)

    def _stored_result(self, result: Any) -> Stored:
        raise NotImplementedError

    def _restored_result(self, stored: Stored) -> AnyResult:
        raise NotImplementedError

    def forecast(
        self,
        steps: Any,
        level: Any = 0.95,
        *,
        combine: bool | None = None,
        exog: Any = None,
        exposure: Any = None,
        history: Any = None,
        given: Any = None,
        n_paths: int = N_PATHS,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """The mean and a prediction interval for each of the next `steps` times.

        Parameters
        ----------
        steps : int or pandas.Index
            How many, or the times themselves, which may skip holidays or, for a diffusion, be uneven.
        level : float or list of floats
            The interval's probability. Its ends are quantiles of simulated paths.
        combine : bool, optional
            Average the sparse model with dense ones, and take the band from that average's past errors.
            Otherwise, and for diffusions, the paths are the fitted model's own. By default it is true, unless
            the drift is one of your own.
        exog : array (steps, covariates), optional
            The future covariates, needed if the fit had any.
        exposure : optional
            As in `INAR.fit`, for the future. By default the last one stays.
        history : optional
            Data like those fitted, to continue instead of them. The model is not refitted.
        given : table, optional
            Future cells that are known or assumed, by time and series, with NaN or no entry for the others.
            The forecast is conditional on them, as for a nowcast or a scenario.
        n_paths : int
        random_state : int, optional
            The default makes forecasts repeatable; None draws afresh.

        Returns
        -------
        DataFrame
            Columns `mean`, `lower` and `upper`, indexed by any run, the time, and for a panel the series.
            A list of levels gives `lower_80`, `upper_80` and so on.
        """
        require_level(level)
        request = Request(exog, exposure, combine=self._fitted().combines(combine), given=given)
        return self._fitted().drawn(
            steps, n_paths, request, history, random_state, partial(with_intervals, level=level)
        )

    def forecast_paths(
        self,
        steps: Any,
        *,
        combine: bool | None = None,
        exog: Any = None,
        exposure: Any = None,
        history: Any = None,
        given: Any = None,
        n_paths: int = N_PATHS,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """The paths behind `forecast`, with its rows and a column for each, for totals and the like."""
        request = Request(exog, exposure, combine=self._fitted().combines(combine), given=given)
        return self._fitted().drawn(steps, n_paths, request, history, random_state, as_columns)

    def simulate(
        self, steps: Any, *, exog: Any = None, random_state: int | None = None
    ) -> pd.DataFrame | pd.Series:
        """One path of the fitted model that continues the data, labelled like them. See `forecast`."""

        def as_drawn(paths: torch.Tensor, labelled: Any) -> Any:
            labelled.iloc[:] = paths[0].reshape(labelled.shape).numpy()
            return labelled

        return self._fitted().drawn(steps, 1, Request(exog), None, random_state, as_drawn)

    def residuals(self, standardised: bool = False) -> pd.Series | pd.DataFrame:
        """The response minus its fitted mean, optionally over its fitted standard deviation. NaN in gaps."""
        table = self._by_time(lambda fit: fit.residuals(standardised))
        return table[self._batches()[0].has_history].squeeze(axis=1)

    def diagnostics(self, lags: int = DEFAULT_LAGS, random_state: int | None = 0) -> Diagnostics:
        """Autocorrelations of the standardised residuals, and the probability integral transform.

        For counts the transform is randomised, by `random_state`, so that it is uniform under the model.
        """
        jitter = np.random.default_rng(random_state).random
        shocks = self._by_time(lambda fit: fit.residuals(standardised=True))
        uniform = self._by_time(lambda fit: fit.uniform(torch.from_numpy(jitter(fit.response.shape))))
        shocks, uniform = shocks.reset_index(drop=True), uniform.reset_index(drop=True)
        return diagnose(shocks, uniform.mask(shocks.isna()), lags)

    def _by_time(self, of_rows: Callable[[DesignFit], torch.Tensor]) -> pd.DataFrame:
        """A table of what `of_rows` gives for each fitted row of each series."""
        return pd.concat([each.by_time(of_rows(each.process.fit)) for each in self._batches()], axis=1)

    def decompose(self, series: Any = None) -> pd.DataFrame:
        """Each fitted `value` of one `series`, beside its `background`: its level with no links and no noise.

        That is the least-squares fit of the values on what `background_` lists for the series, and on any
        deterministic terms that you named.
        """
        places = {name: (each, place) for each in self._batches() for place, name in enumerate(each.series)}
        result, number = list(places.values())[position_of(series, pd.Index(places), "panel")]
        values = result.data.given.values.iloc[:, number]
        return pd.DataFrame({"value": values, "background": result.background.levels(number)})

    def edges(self, alpha: float = 0.05, fdr: float | None = 0.05, method: str = "double") -> pd.DataFrame:
        """The selected links as rows of source, target and any lag, with the columns of `summary().table`.

        Only those are listed that pass Benjamini–Hochberg at the rate `fdr` among all candidate edges. None
        lists every one. `alpha` and `method` are as in `conf_int`.
        """
        result = self._linked()
        terms = result.terms
        series = result.series
        if Group.LINK not in terms.group:
            raise ValueError("With a basis or a drift of your own a term is not one edge; see granger().")
        target, term = np.nonzero(result.listed)
        ends = {"source": series[terms.source[term]], "target": series[target]}
        table = pd.DataFrame(ends | ({"lag": terms.lag[term]} if terms.lag.any() else {}))
        table = table.join(result.selected(alpha, method).reset_index(drop=True))[
            terms.group[term] == Group.LINK
        ]
        # The table cannot tell a series from its twin, though a link from one of the two may be certain.
        from_twin = result.twins[terms.source[term][table.index]].any(1)
        checked = np.maximum(
            table["p_value"].mask(from_twin, 0.0), result.link_p_values[target, term][table.index]
        )
        return with_false_discoveries_controlled(table, series, terms.n_main, fdr, checked)

    def granger(self, fdr: float = 0.05) -> pd.DataFrame:
        """Whether each series helps to predict each other one, given the past of all the rest.

        All of the source's lags and basis terms are tested together, whether or not they were selected.

        Parameters
        ----------
        fdr : float
            The false discovery rate, by Benjamini–Hochberg, among the pairs that are marked `significant`.

        Returns
        -------
        DataFrame
            A row for each ordered pair: `source`, `target`, the F `statistic`, `p_value` and `significant`.
            They are NaN for a constant series, and for a source that selected terms determine.
        """
        result = self._linked()
        series = result.series
        if len(series) < 2:
            raise ValueError(
                "A Granger test needs a panel of at least two series; for a covariate, see wald_test."
            )
        if not any(result.terms.sources):
            raise ValueError(
                "The parameters of your drift belong to no one series; test them with wald_test."
            )
        return pair_tests(series, *result.pair_tests, fdr, result.allowed_links)
