"""The result of checking a model's residuals."""

from dataclasses import dataclass

import pandas as pd

from torchsparse_ts.report.summary import Summary

NOTES = (
    "A small ljung_box_p says that the residuals are autocorrelated: a lag or a season is missing. A small "
    "uniform_p (Kolmogorov–Smirnov) says that the data do not follow the predicted law.",
)


@dataclass(frozen=True, repr=False, eq=False)
class Diagnostics:
    """`tests` has a row for each series; `autocorrelation` and `uniform` have a column for each."""

    tests: pd.DataFrame
    autocorrelation: pd.DataFrame
    uniform: pd.DataFrame

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

    def _summary(self) -> Summary:
        return Summary("Residual diagnostics", {"Lags tested": len(self.autocorrelation)}, self.tests, NOTES)
