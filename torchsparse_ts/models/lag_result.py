"""How `INAR` and `Autoregression` prepare their data, and what they report of a fitted process."""

from dataclasses import dataclass, replace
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
from torchsparse_ts.models.base import fitted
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
        return data.results(data.fits(model, lags, options, counts), SeriesResult, {})
    fits, others = shared_fits(model, data.cleaned, data.run, exposure, options, counts)
    return data.results(fits, SharedResult, **others)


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
        run, table = as_run(data, deterministic), data.values
        values, row, column, expected = run.values.numpy(), *np.zeros((2, 0), dtype=int), np.zeros(0)
        if is_auto(outliers, "outliers"):
            exog = run.covariates[:, torch.from_numpy(run.covariate_terms.group == Group.EXOG)].numpy()
            counts = ~((values < 0) | (values > np.floor(values))).any(0)
            guesses = recording_errors(values, exog, run.age.numpy(), counts)
            row, column = np.nonzero(wrong := ~np.isnan(guesses))
            expected = guesses[row, column]
        times = table.index[row].set_names([*table.index.names[:-1], "time"]).to_frame(index=False)
        errors = times.assign(series=table.columns[column], value=values[row, column], expected=expected)
        if not len(errors):
            return cls(data, deterministic, data, run, errors)
        cleaned = data.without(wrong)
        return cls(data, deterministic, cleaned, as_run(cleaned, deterministic), errors)

    def fits(self, model: Any, lags: Lags, options: Options, counts: bool) -> SeriesFit:
        """For `counts`, no lag is negative, and paths follow their law."""

        def fit(run: Run, background: Background) -> LagProcess:
            own = replace(lags, loadings=background.loadings)
            design = own.design(run, options, positive=counts)
            design, levels = RunLevels.absorbed(design, run, lags.max_lag, background.run_levels)
            family = Counts() if counts else family_of(design.response, design.drift)
            # A drift that is made for counts or for 0/1 data brings their law with it.
            has_law = counts or (family.discrete and design.drift.lower == 0)
            return LagProcess(
                fitted(design, family, options).by_output(), own.max_lag, background, levels, own, has_law
            )

        return SeriesFit.of(fit, self.cleaned, self.run, model, options)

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
