"""What `INAR` and `Autoregression` report of a fitted process."""

from typing import Any

import numpy as np

from torchsparse_ts.data.series import SeriesData
from torchsparse_ts.forecast.lags import LagProcess
from torchsparse_ts.models.series_result import SeriesResult


def lag_result(data: SeriesData, deterministic: Any, process: LagProcess) -> dict[str, Any]:
    radius = process.spectral_radius()
    facts: dict[str, object] = {"Response": process.fit.family.name}
    facts |= {} if np.isnan(radius) else {"Spectral radius": f"{radius:.6g}"}
    note = (
        f"The fit is not stationary: its spectral radius is {radius:.6g}. Intervals "
        "may not hold and forecasts may grow without bound. Try deterministic='trend' or differences."
    )
    result = SeriesResult.of(data, deterministic, process, facts, instability=note if radius >= 1 else "")
    return {"result": result, "spectral_radius_": radius}
