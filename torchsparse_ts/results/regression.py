"""What `TwoStepRegressor` reports of its fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.levels import Levels
from torchsparse_ts.data.tables import features_seen
from torchsparse_ts.estimation.design_fit import DesignFit
from torchsparse_ts.results.result import Facts, Result, rows_used


@dataclass(frozen=True, eq=False)
class RegressionResult(Result):
    """`columns` are a DataFrame's, with a term for each of `levels`. `rows` says how rows were taken."""

    regression: DesignFit
    columns: pd.Index | None
    levels: Levels
    rows: str | None
    is_weighted: bool

    @property
    def fit(self) -> DesignFit:
        return self.regression

    def facts(self) -> Facts:
        facts = {"Rows": self.rows, "Weights": self.is_weighted and "sample_weight"}
        return rows_used(self.fit) | {name: fact for name, fact in facts.items() if fact}

    def attributes(self) -> dict[str, Any]:
        table = pd.DataFrame(np.zeros((1, self.fit.design.features.n_columns)), columns=self.columns)
        return (
            super().attributes()
            | {"inputs_": self.fit.fitted.columns.numpy()}
            | features_seen(table, labelled=self.columns is not None)
        )
