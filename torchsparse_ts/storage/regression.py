"""The stored fit of a regression."""

from dataclasses import replace

import pandas as pd

from torchsparse_ts.estimation.options import Options
from torchsparse_ts.fitting.regression import Sample, column_terms, fit_rows
from torchsparse_ts.results.regression import RegressionResult
from torchsparse_ts.storage.fits import Stored, recalling, stored_fit


def stored_regression(result: RegressionResult) -> Stored:
    """The rows as they were fitted, which may be differences."""
    design = result.fit.design
    return {
        "X": design.features.read().numpy(),
        "y": design.response.numpy(),
        "weights": design.precision.numpy() if result.is_weighted else None,
        "clusters": None if design.clusters is None else design.clusters.numpy(),
        "columns": result.columns,
        "levels": result.levels,
        "rows": result.rows,
        "fit": stored_fit(result.fit),
    }


def restored_regression(stored: Stored, options: Options) -> RegressionResult:
    """The result that `stored_regression` stored."""
    terms = column_terms(pd.DataFrame(stored["X"], columns=stored["columns"]), stored["levels"])
    sample = Sample(stored["X"], stored["y"], stored.get("weights"), stored.get("clusters"))
    is_weighted = sample.weights is not None
    if is_weighted:  # The stored weights hold any self-weights.
        options = replace(options, self_weight=False)
    fit = fit_rows(terms, sample, options, recalling(stored["fit"]))
    return RegressionResult(fit, stored["columns"], stored["levels"], stored["rows"], is_weighted)
