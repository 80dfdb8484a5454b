"""A fit keeps its own copy of the user's table."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts
from torchsparse_ts.data.tables import as_tensor


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("columns", [1, 3])
def test_a_tensor_shares_no_memory_with_its_table(rng, columns, order):
    values = np.asarray(rng.normal(size=(20, columns)), order=order)
    assert not np.shares_memory(as_tensor(pd.DataFrame(values, copy=False)).numpy(), values)


def test_editing_the_data_after_a_fit_changes_no_forecast():
    sunspots = ts.datasets.load_sunspots().astype(float)
    expected = ts.Autoregression(3).fit(sunspots.copy()).forecast(3, combine=False)["mean"]
    model = ts.Autoregression(3).fit(sunspots)
    sunspots.iloc[-3:] = 0.0
    np.testing.assert_allclose(model.forecast(3, combine=False)["mean"], expected)
