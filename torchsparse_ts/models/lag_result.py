"""How `INAR` and `Autoregression` prepare their data, and what they report of a fitted process."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.data.network import flat_covariates
from torchsparse_ts.data.runs import Runs
from torchsparse_ts.design.background.parts import Background
from torchsparse_ts.design.lags import Lags
from torchsparse_ts.design.recording_errors import recording_errors
from torchsparse_ts.design.run import Run
from torchsparse_ts.design.run_levels import RunLevels
from torchsparse_ts.estimation.family import Counts, family_of
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.estimation.terms import Group
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.models.base import Engine, fitted
from torchsparse_ts.models.series_fit import SeriesFit, is_auto
from torchsparse_ts.models.series_result import NO_EXPOSURE, SeriesResult, as_run
from torchsparse_ts.models.shared import SharedResult, shared_fits


def lag_results(model: Any, x: Any, exog: Any, exposure: Any, lags: Lags, counts: bool) -> dict[str, Any]:
    """What the `model` adopts."""
    options = model._options(x)
    if not isinstance(model.shared, bool | np.bool_):
        raise ValueError(f"shared must be True or False; got {model.shared!r}.")
    if model.shared:
        exog = exog if exog is None else flat_covariates(exog, model._read(x, None).values.columns)
    elif exposure is not None or model.neighbours is not None:
        raise ValueError(NO_EXPOSURE if exposure is not None else "neighbours needs shared=True.")
    data = Prepared.of(model._read(x, exog), model.deterministic, model.outliers)
    if not model.shared:
        fits = SeriesFit.of(
            partial(lag_process, lags, options, counts), data.cleaned, data.run, model, options
        )
        return data.results(fits, SeriesResult, {})
    fits, others = shared_fits(model, data.cleaned, data.run, exposure, options, counts)
    return data.results(fits, SharedResult, **others)


def lag_process(
    lags: Lags, options: Options, counts: bool, run: Run, background: Background, engine: Engine = fitted
) -> LagProcess:
    """For `counts`, no lag is negative, and paths follow their law."""
    lags = replace(lags, loadings=background.loadings)
    design = lags.design(run, options, positive=counts)
    design, levels = RunLevels.absorbed(design, run, lags.max_lag, background.run_levels)
    family = Counts() if counts else family_of(design.response, design.drift)
    # A drift that is made for counts or for 0/1 data brings their law with it.
    has_law = counts or (family.discrete and design.drift.lower == 0)
    return LagProcess(
        engine(design, family, options).by_output(), lags.max_lag, background, levels, lags, has_law
    )


@dataclass(frozen=True, eq=False)
class Prepared:
    """The `data` as given, and without the cells that `errors` lists: as a table and as a `run`."""

    data: Runs
    deterministic: Any
    cleaned: Runs
    run: Run
    errors: pd.DataFrame

    @classmethod
    def of(cls, data: Runs, deterministic: Any, outliers: Any) -> "Prepared":
        run, guesses = as_run(data, deterministic), np.zeros((0, 0))
        if is_auto(outliers, "outliers"):
            values = run.values.numpy()
            exog = run.covariates[:, torch.from_numpy(run.covariate_terms.group == Group.EXOG)].numpy()
            counts = ~((values < 0) | (values > np.floor(values))).any(0)
            guesses = recording_errors(values, exog, run.age.numpy(), counts)
        row, column = np.nonzero(~np.isnan(guesses))
        return cls.without(data, deterministic, row, column, guesses[row, column], run)

    @classmethod
    def without(
        cls,
        data: Runs,
        deterministic: Any,
        row: np.ndarray,
        column: np.ndarray,
        expected: np.ndarray,
        run: Run | None = None,
    ) -> "Prepared":
        """Without these cells. The `run` of all the data may be known."""
        table, wrong = data.values, np.zeros(data.values.shape, dtype=bool)
        times = table.index[row].set_names([*table.index.names[:-1], "time"]).to_frame(index=False)
        errors = times.assign(
            series=table.columns[column], value=table.to_numpy()[row, column], expected=expected
        )
        wrong[row, column] = True
        cleaned = data.without(wrong) if len(row) else data
        return cls(
            data,
            deterministic,
            cleaned,
            run if run and not len(row) else as_run(cleaned, deterministic),
            errors,
        )

    def results(
        self, fits: SeriesFit, kind: type[SeriesResult], facts: dict[str, object], **others: Any
    ) -> dict[str, Any]:
        process = fits.process
        assert isinstance(process, LagProcess)
        radius = process.spectral_radius
        if len(self.errors):
            facts["Recording errors"] = f"{len(self.errors):,} left out, and listed in outliers_"
        facts |= {"Response": process.fit.family.name}
        facts |= {} if np.isnan(radius) else {"Spectral radius": f"{radius:.6g}"}
        note = (
            f"The fit is not stationary: its spectral radius is {radius:.6g}. Intervals "
            "may not hold and forecasts may grow without bound. Try deterministic='trend' or differences."
        )
        others |= {"instability": note if radius >= 1 else "", "cleaned": self.cleaned}
        result = kind.of(self.data, self.run, self.deterministic, fits, facts, **others)
        return {"result": result, "spectral_radius_": radius, "outliers_": self.errors}
