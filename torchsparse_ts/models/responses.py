"""Impulse responses and connectedness, for the models of lags."""

from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.estimation.family import Gaussian
from torchsparse_ts.estimation.options import Options
from torchsparse_ts.forecast.paths import is_plain
from torchsparse_ts.forecast.responses import projections, variance_shares
from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.checks import require_few_steps, require_positive_integers
from torchsparse_ts.models.base import TwoStepModel, fitted


@with_autograd
def impulse_response(self: TwoStepModel, shock: Any, steps: int, alpha: float = 0.05) -> pd.DataFrame:
    """How each series responds to a surprise of one unit in the series `shock`, 0 to `steps` later.

    The shock is generalised: other series move with it at step 0 as they usually do, as if it came first in a
    Cholesky order. Each response is a local projection, with its own selected controls and a double-selection
    interval at level 1 − `alpha`. The columns are `step`, `response`, `estimate`, `lower` and `upper`.
    """
    result = self._fitted()
    series = result.data.values.columns
    if shock not in series:
        raise ValueError(f"shock must name a series, such as {series[0]!r}; got {shock!r}.")
    require_positive_integers(steps=steps)
    options = Options(variance="constant", solver=result.fit.solver)
    design = projections(
        result.process, result.fitted_run(result.process), series.get_loc(shock), steps, options
    )
    found = fitted(design, Gaussian(), options).estimates([0])
    columns = dict(zip(("estimate", "lower", "upper"), (found.estimate, *found.conf_int(alpha)), strict=True))
    table = pd.MultiIndex.from_product([range(steps + 1), series], names=["step", "response"]).to_frame(
        index=False
    )
    table = table.assign(**{name: values.numpy()[:, 0] for name, values in columns.items()})
    table.attrs["identification"] = f"A surprise of one unit in {shock}, with which the others move as usual"
    return table


@with_autograd
def connectedness(self: TwoStepModel, steps: int) -> pd.DataFrame:
    """The share of each target's forecast error variance, `steps` ahead, that each source's shocks make.

    Shocks are generalised, so the order of the series does not matter, and each row is scaled to sum to 1
    (Diebold and Yilmaz, 2012). The VAR behind it has every lag, shrunk towards the sparse fit.
    """
    result = self._fitted()
    series, process = result.data.values.columns, result.process
    require_positive_integers(steps=steps)
    require_few_steps(steps)
    if len(series) < 2 or not is_plain(process.fit):
        raise ValueError("connectedness needs a panel, and a mean that is linear in its lags.")
    shares = np.asarray(variance_shares(process, result.fitted_run(process), steps))
    table = pd.DataFrame(shares, series.rename("target"), series.rename("source"))
    table.attrs["identification"] = "Generalised shocks, with rows scaled to sum to 1"
    return table
