"""Forecasts many steps ahead, whose bands come from their own past errors."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsparse_ts as ts


def width(forecast):
    return (forecast["upper"] - forecast["lower"]).iloc[-1]


def growing(rng, n=144):
    time = np.arange(n)
    values = 100 * np.exp(0.01 * time + 0.2 * np.sin(np.pi * time / 6) + 0.03 * rng.normal(size=n))
    return pd.Series(values, pd.date_range("2000", periods=n, freq="MS"))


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


def test_sunspots_keep_their_cycle_and_are_never_negative():
    forecast = ts.Autoregression(12).fit(ts.datasets.load_sunspots()).forecast(15)
    assert (forecast["lower"] >= 0).all()
    assert (forecast["upper"] - forecast["lower"]).max() < 160
    assert forecast["mean"].iloc[:6].max() > 3 * forecast["mean"].iloc[6:11].min()


@pytest.mark.parametrize("shift", [1e6, 1e12])
def test_a_far_origin_costs_no_digits(shift, rng):
    x = lfilter([1], [1, -0.6], rng.normal(size=300))
    far, near = (ts.Autoregression(2).fit(x + origin).forecast(3) - origin for origin in (shift, 0))
    np.testing.assert_allclose(far, near, atol=0.05)


def test_a_flat_start_does_not_blow_up_the_band(rng):
    changes = np.r_[0.001 * rng.normal(size=120), 9 * rng.standard_t(5, size=500) / 1.3]
    assert width(ts.Autoregression(6).fit(200 + changes.cumsum()).forecast(12)) < 2 * 3.92 * 9 * 12**0.5


def test_one_sale_in_three_years_stays_on_its_scale():
    paths = ts.INAR(13).fit(np.r_[np.zeros(10), 5, np.zeros(28)]).forecast_paths(12)
    assert 0 < paths.max(axis=None) < 30


def test_lumpy_demand_has_the_upper_bound_of_a_lump(rng):
    demand = (rng.random((365, 20)) < 0.1) * (1 + rng.poisson(9, (365, 20)))
    forecast = ts.INAR(2).fit(demand).forecast(7)
    assert 9 < forecast["upper"].median() < 14
    assert not np.signbit(forecast["lower"]).any()


def test_a_disease_that_has_faded_is_forecast_near_its_recent_level(rng):
    outbreaks = np.exp(
        np.r_[np.full(40, 10.0), np.linspace(10, 3.5, 25), np.full(10, 3.5)] + rng.normal(size=75)
    )
    assert ts.INAR(3).fit(outbreaks.round()).forecast(3)["mean"].max() < 200


def test_a_running_total_of_counts(rng):
    widths = [width(ts.INAR(7).fit(rng.poisson(20, 300).cumsum()).forecast(30)) for _ in range(5)]
    assert 80 < np.median(widths) < 160


def test_a_rate_that_seldom_moves_may_still_move(rng):
    rates = 8 + 0.25 * (rng.choice([-1, 0, 1], (260, 20), p=[0.07, 0.86, 0.07])).cumsum(0)
    forecast = ts.Autoregression(1).fit(rates[:248]).forecast(12)
    assert (
        (forecast["lower"] <= rates[248:].ravel()) & (rates[248:].ravel() <= forecast["upper"])
    ).mean() > 0.88


def test_two_series_that_keep_together_do_so_in_the_paths(rng):
    level = 30 + 0.5 * rng.normal(size=(500, 1)).cumsum(0)
    paths = ts.Autoregression(2).fit(level + 0.07 * rng.normal(size=(500, 2))).forecast_paths(60)
    assert (paths.iloc[-1] - paths.iloc[-2]).std() < 0.1 * paths.iloc[-1].std()


def test_bounds_that_a_series_returns_to_hold(rng):
    days = pd.date_range("2020", periods=500)
    noise = lfilter([0.7], [1, -0.7], rng.normal(size=500))
    full = pd.Series(np.minimum(100, 88 + 10 * (days.day_of_week > 4) + 5 * noise), days)
    assert ts.Autoregression(7).fit(full).forecast_paths(7).max(axis=None) == 100
    model = ts.Autoregression(2).fit(1.0 * (noise > -1))
    paths = model.forecast_paths(10)
    assert paths.isin([0, 1]).all(axis=None)
    np.testing.assert_allclose(paths.mean(axis=1), model.forecast(10)["mean"], atol=0.03)


def test_a_line_falls_through_zero_and_a_decay_does_not(rng):
    line, decay = np.linspace(100, 5, 96) + rng.normal(size=96), 100 * np.exp(-np.arange(96) / 30)
    assert ts.Autoregression(2).fit(line).forecast(20)["mean"].iloc[-1] == pytest.approx(-15, abs=3)
    assert ts.Autoregression(2).fit(decay).forecast(60)["lower"].min() >= 0


def test_the_mean_does_not_depend_on_the_seed(rng):
    model = ts.Autoregression(2).fit(np.exp(0.3 * rng.normal(size=(200, 2)).cumsum(0)))
    means = [model.forecast(6, n_paths=20, random_state=seed)["mean"] for seed in (1, 2)]
    pd.testing.assert_series_equal(*means)


def test_paths_go_on_smoothly_beyond_the_records_reach(rng):
    paths = ts.Autoregression(1).fit(rng.normal(size=60).cumsum()).forecast_paths(80)
    assert np.corrcoef(paths.iloc[-2], paths.iloc[-1])[0, 1] > 0.6


def test_a_fading_rate_of_events_is_within_the_band(rng):
    times = -3 * np.log(rng.random(1200))
    lower, upper = ts.Hawkes(2).fit(times[times < 6], end=6).forecast(1, dt=18).iloc[0, 1:]
    assert lower < ((times >= 6) & (times < 24)).sum() < upper


def test_a_history_may_break_a_bound_that_the_fitted_rows_kept(rng):
    model = ts.Autoregression(1).fit(3 + lfilter([0.2], [1, -0.9], rng.normal(size=300)))
    history = np.array([1.0, 0.5, -2, -3])
    assert model.forecast(1, history=history)["upper"].item() < 0
    assert model.predict(history, combine=True)[-1] < 0


def test_runs_of_two_rows_share_the_size_of_their_noise(rng):
    forecast = ts.Autoregression(1).fit(rng.normal(size=(300, 2, 1))).forecast(1, n_paths=400)
    assert (forecast["upper"] - forecast["lower"]).between(2, 9).all()


def test_the_band_of_a_stationary_series_stops_growing(rng):
    forecast = (
        ts.Autoregression(2).fit(lfilter([1], [1, -0.9], rng.normal(size=(1000, 5)), axis=0)).forecast(200)
    )
    assert (forecast["upper"] - forecast["lower"]).max() < 2.5 * 3.92 / np.sqrt(1 - 0.81)


def test_the_mean_of_a_skewed_series_is_not_its_median(rng):
    level = lfilter([0.1], [1, -0.9], rng.normal(size=(400, 8)), axis=0)
    x = np.exp(level + 0.8 * rng.normal(size=(400, 8)))
    assert ts.Autoregression(3).fit(x).forecast(12)["mean"].mean() == pytest.approx(x.mean(), rel=0.12)


def test_a_band_stops_growing_far_beyond_a_short_track_record(rng):
    x = lfilter([1], [1, -0.9], rng.normal(size=(60, 8)), axis=0)
    forecast = ts.Autoregression(2).fit(x).forecast(300, n_paths=500)
    width = (forecast["upper"] - forecast["lower"]).groupby(level=0).mean()
    assert width.iloc[-1] < 1.3 * width.iloc[100]


@pytest.mark.filterwarnings("error::torchsparse_ts.NonStationaryWarning")
def test_a_root_just_above_one_is_no_explosion(rng):
    walks = (0.3 + rng.normal(size=(300, 8))).cumsum(0)
    assert ts.Autoregression(1, deterministic=None).fit(walks).spectral_radius_ > 1
