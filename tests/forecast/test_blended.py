"""Forecasts many steps ahead, and the smoother behind them."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from statsmodels.tsa.holtwinters import ExponentialSmoothing

import torchsparse_ts as ts
from torchsparse_ts.forecast.smoothing import FixedCycles, Smoother


def width(forecast):
    return (forecast["upper"] - forecast["lower"]).iloc[-1]


def growing(rng, n=144):
    time = np.arange(n)
    values = 100 * np.exp(0.01 * time + 0.2 * np.sin(np.pi * time / 6) + 0.03 * rng.normal(size=n))
    return pd.Series(values, pd.date_range("2000", periods=n, freq="MS"))


def test_the_smoother_is_holt_winters(rng):
    x = np.cumsum(rng.normal(size=400)) + np.tile([3.0, -1, 0, -2], 100)
    run = ts.Autoregression(1).fit(x)._result.data.run
    rates = torch.tensor([[0.5], [0.3], [0.0], [1.0]]).double()
    smoother = Smoother(*rates, torch.zeros(4, 1).double(), FixedCycles.of([], run))
    found = smoother.states(run).ahead(torch.full((3,), 399), torch.arange(400.0, 403))
    peer = ExponentialSmoothing(x, seasonal="add", seasonal_periods=4)
    expected = peer.fit(smoothing_level=0.5, smoothing_seasonal=0.3).forecast(3)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("max_lag", [2, 8])
def test_a_line_goes_on(max_lag, rng):
    last = ts.Autoregression(max_lag).fit(np.arange(1, 101) + rng.normal(size=100)).forecast(30).iloc[-1]
    assert last["mean"] == pytest.approx(130, abs=1.5)
    assert last["lower"] < 130 < last["upper"] < last["lower"] + 12


@pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
def test_a_spurt_is_not_carried_far(rng):
    x = np.r_[100 + rng.normal(size=10), 100 + 1.6 ** np.arange(4, 10)]
    model = ts.Autoregression(2).fit(x)
    assert model.forecast(8, combine=False)["mean"].iloc[-1] > 10 * x[-1]
    assert model.forecast(8)["mean"].iloc[-1] < 2 * x[-1]


def test_steady_growth_needs_no_warning(rng):
    x = growing(rng)
    with warnings.catch_warnings(action="error"):
        forecast = ts.Autoregression(13).fit(x[:-12]).forecast(12)
    np.testing.assert_allclose(forecast["mean"], x[-12:], rtol=0.12)


def test_bands_follow_the_present_noise(rng):
    shocks = rng.normal(size=400)
    shocks[100:160] *= 10
    x = lfilter([1], [1, -0.5], shocks)
    model = ts.Autoregression(3).fit(x)
    assert width(model.forecast(1)) == pytest.approx(3.92, rel=0.3)
    assert width(model.forecast(1, history=x[:160])) > 5 * 3.92


def test_a_running_total_has_the_band_of_its_increments(rng):
    forecast = ts.Autoregression(3).fit(np.cumsum(5 + rng.normal(size=200))).forecast(25)
    assert 0.9 < width(forecast) / (3.92 * 25**0.5) < 1.5


@pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
@pytest.mark.parametrize("cycle", [[1, 2, 3, 4], [5, 9, 2], [3.5, 1, 7, 7, 0, 0, 2]])
def test_an_exact_cycle_repeats(cycle):
    forecast = ts.Autoregression(2).fit(np.tile(cycle, 20)).forecast(3 * len(cycle))
    np.testing.assert_allclose(forecast["mean"], np.tile(cycle, 3), atol=0.05)


def test_a_model_that_has_forecast_can_be_pickled(rng):
    model = ts.Autoregression(2).fit(rng.normal(size=(100, 2)))
    expected = model.forecast(3)
    assert pickle.loads(pickle.dumps(model)).forecast(3).equals(expected)


def test_paths_predictions_and_forecasts_of_counts_agree(rng):
    x = pd.Series(rng.poisson(np.exp(1 + 0.1 * np.cumsum(rng.normal(size=200)))))
    model = ts.INAR(2).fit(x[:-1])
    forecast, paths = model.forecast(12)["mean"], model.forecast_paths(12, n_paths=4000)
    assert forecast.iloc[0] == pytest.approx(model.predict(x, combine=True).iloc[-1])
    np.testing.assert_allclose(paths.mean(axis=1), forecast, rtol=0.03)
    assert (paths % 1 == 0).all(axis=None)
    assert model.forecast_weights_.sum() == pytest.approx(1)
    assert model.forecast_weights_["smoothing"] > 0


def test_a_spurt_that_only_the_dense_members_see_is_not_carried_far():
    """A yearly series of the M3 competition, in thousands."""
    x = np.array([2.03, 2.09, 2.07, 1.98, 2.47, 2.82, 3.02, 2.73, 2.51, 5.83, 4.47, 7.21, 15.59, 25.05])
    assert ts.Autoregression(2).fit(x).forecast(6)["mean"].max() < 3 * x.max()
