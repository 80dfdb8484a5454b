"""The stored fit of a regression."""

import pandas as pd

from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.regression import column_terms, fit_rows
from torchsparse_ts.results.regression import RegressionResult
from torchsparse_ts.storage.fits import Stored, recalling, stored_fit


def stored_regression(result: RegressionResult) -> Stored:
    """The rows as they were fitted, which may be differences."""
    design = result.fit.design
    return {
        "X": design.features.read().numpy(),
        "y": design.response.numpy(),
        "columns": result.columns,
        "levels": result.levels,
        "rows": result.rows,
        "fit": stored_fit(result.fit),
    }


def restored_regression(stored: Stored, options: Options) -> RegressionResult:
    terms = column_terms(pd.DataFrame(stored["X"], columns=stored["columns"]), stored["levels"])
    fit = fit_rows(terms, stored["X"], stored["y"], options, recalling(stored["fit"]))
    return RegressionResult(fit, stored["columns"], stored["levels"], stored["rows"])
