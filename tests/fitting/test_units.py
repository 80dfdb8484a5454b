"""Answers that must not depend on the data's unit, and sizes that are in it."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsparse_ts as ts


@pytest.fixture
def riders(rng):
    """Whole numbers with a week, a common factor and noise that grows with both."""
    week = np.resize([0.3, 0.3, 0.3, 0.3, 0.3, -0.7, -0.8], 700)[:, None]
    common = lfilter([0.05], [1, -0.9], rng.normal(size=(700, 1)), axis=0)
    mean = 300 * np.arange(1, 12) * np.exp(week + common + 0.05 * rng.normal(size=(700, 11)))
    return pd.DataFrame(rng.poisson(mean), pd.date_range("2020-01-06", periods=700), list("abcdefghijk"))


def test_whole_numbers_are_fitted_like_the_same_in_thousands(riders):
    whole, scaled = (ts.Autoregression(3).fit(table) for table in (riders, riders / 1000))
    assert whole.summary().facts["Response"] != scaled.summary().facts["Response"]
    np.testing.assert_allclose(whole.coef_, scaled.coef_, atol=1e-9)
    pd.testing.assert_frame_equal(whole.granger(), scaled.granger())
    pd.testing.assert_frame_equal(whole.graph(), scaled.graph())
    X, y = riders.iloc[:, 1:], riders["a"]
    whole, scaled = (ts.TwoStepRegressor().fit(X, response) for response in (y, y / 1000))
    np.testing.assert_allclose(whole.conf_int(), 1000 * scaled.conf_int(), atol=1e-8)


def test_a_season_beside_a_factor_has_the_size_that_one_named_series_shows(riders):
    model = ts.Autoregression(3).fit(riders)
    found = model.background_.set_index("kind")
    assert "factor" in found.index
    size, name = found.loc["season", ["size", "measured_in"]]
    assert name == "f"
    assert size == pytest.approx(np.ptp(riders[name].groupby(riders.index.day_of_week).mean()), rel=0.01)
    assert "in 'f'" in model.summary().facts["Season"]


def test_a_shared_season_is_no_connectedness(rng):
    month = np.arange(480) % 12
    panel = pd.DataFrame(rng.normal(size=(480, 6)) + 4 * rng.normal(size=12)[month, None])
    shares = ts.Autoregression(2).fit(panel.set_axis(pd.date_range("1980", periods=480, freq="MS")))
    dummies = ts.Autoregression(2, deterministic=None).fit(panel - panel.groupby(month).transform("mean"))
    np.testing.assert_allclose(shares.connectedness(12), dummies.connectedness(12), atol=0.02)
    assert np.trace(shares.connectedness(12)) > 0.9 * 6
