"""Seasons, trends, shifts, levels of runs and factors are found, and are not mistaken for links."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.two_step.background import NONE, factor_panel, filtered, seasonal_counts

TIME = np.arange(600)


@pytest.fixture
def shifted(rng):
    return rng.normal(size=600) + 3.0 * (TIME >= 250)


def test_a_shared_season_makes_no_links(rng):
    counts = seasonal_counts(4, rng)
    model, plain = ts.INAR(2).fit(counts), ts.INAR(2, **NONE).fit(counts)
    assert plain.support_.sum() > 8
    assert not model.support_.any()
    assert not model.granger()["significant"].any()
    (season,) = model.background_.itertuples()
    assert (season.kind, season.period, len(season.series)) == ("season", 52, 4)
    assert season.size == pytest.approx(10, abs=0.7)
    assert model.exog_coef_.shape == (4, 0)
    assert model.terms_ == plain.terms_
    assert model.conf_int().index.equals(plain.conf_int().index)
    assert model.summary().table.index.unique("term").tolist() == ["intercept"]
    assert "every 52 steps" in model.summary().facts["Season"]
    expected = 10 + 5 * np.sin(2 * np.pi * np.arange(520, 572) / 52)
    np.testing.assert_allclose(
        model.forecast(52, n_paths=10, combine=False)["mean"].unstack().mean(axis=1), expected, atol=0.5
    )


@pytest.mark.parametrize("period", [2, 9.37, 31])
def test_a_period_need_not_be_whole(period, rng):
    x = filtered([0.5], (600,), rng) + 2 * np.cos(2 * np.pi * TIME / period)
    model = ts.Autoregression(3).fit(x)
    assert model.background_["period"].tolist() == pytest.approx([period], abs=0.02)
    assert model.support_.tolist() == [True, False, False]


@pytest.mark.parametrize(("freq", "period"), [("h", 24), ("B", 5), ("W", 365.25 / 7), ("MS", 12), ("QS", 4)])
def test_the_calendar_names_its_seasons(freq, period, rng):
    x = rng.normal(size=600) + np.cos(2 * np.pi * TIME / period)
    model = ts.Autoregression(1).fit(pd.Series(x, pd.date_range("1870", periods=600, freq=freq)))
    assert model.background_["period"].tolist() == pytest.approx([period], abs=1e-9)
    assert "(a " in model.summary().facts["Season"]


def test_a_shift_is_dated_and_its_level_goes_on(shifted):
    x = pd.Series(shifted, pd.date_range("2020", periods=600))
    model = ts.Autoregression(10).fit(x)
    (shift,) = model.background_.itertuples()
    assert abs(shift.time - x.index[250]) <= pd.Timedelta("2D")
    assert not model.support_.any()
    np.testing.assert_allclose(model.forecast(50, combine=False)["mean"], x[shift.time :].mean(), atol=1e-9)
    assert model.conf_int(terms=[-1]).index.tolist() == ["intercept"]
    assert model.linear_combination([0] * 10 + [1])["estimate"].item() == pytest.approx(3, abs=0.6)
    assert model.decompose()["background"].round(9).nunique() == 2
    assert len(ts.plot.background(model, ax=Figure().subplots()).lines) == 2


def test_each_series_may_shift_at_its_own_time(rng):
    starts = np.arange(60, 560, 25)
    model = ts.Autoregression(1, factors=None).fit(
        rng.normal(size=(600, 20)) + 3.0 * (TIME[:, None] >= starts)
    )
    found = model.background_.explode("series").sort_values("series")
    np.testing.assert_allclose(found["time"], starts, atol=4)
    assert not model.support_.any()


def test_a_trend_is_damped(rng):
    model = ts.Autoregression(2).fit(0.01 * TIME + rng.normal(size=600))
    assert model.background_[["kind", "size"]].to_numpy().tolist() == [
        ["trend", pytest.approx(0.01, abs=1e-3)]
    ]
    slopes = model.forecast(3000, n_paths=2, combine=False)["mean"].diff()
    assert slopes.iloc[1] == pytest.approx(0.01, abs=1e-3)
    assert 0 < slopes.iloc[-1] < 1e-3


@pytest.mark.filterwarnings("ignore:These rows have no known time")
def test_rows_of_unknown_time_get_the_plain_fit(shifted):
    model = ts.Autoregression(10).fit(shifted)
    plain = ts.Autoregression(10, variance="constant", **NONE).fit(shifted)
    for rows in (shifted[400:], pd.Series(shifted[400:])):
        np.testing.assert_allclose(model.predict(rows), plain.predict(rows))
        pd.testing.assert_frame_equal(model.forecast(2, history=rows), plain.forecast(2, history=rows))
    np.testing.assert_allclose(model.predict(pd.Series(shifted)[400:])[10:], model.predict(shifted)[410:])
    np.testing.assert_allclose(model.predict(shifted[:100])[10:], 0, atol=0.2)


def test_the_users_covariate_is_not_replaced(shifted):
    model = ts.Autoregression(3).fit(shifted, 1.0 * (TIME >= 250))
    assert model.background_.empty
    assert model.exog_coef_ == pytest.approx([3], abs=0.3)


@pytest.mark.parametrize(
    "options", [{"lam": 0.1}, {"lam": "cv"}, {"deterministic": [7]}, {"drift": lambda y, theta: y @ theta}]
)
def test_recipes_lists_and_drifts_stay_literal(options, shifted):
    model = ts.Autoregression(2, **options).fit(shifted)
    assert model.background_.empty
    np.testing.assert_array_equal(model.coef_, ts.Autoregression(2, **NONE | options).fit(shifted).coef_)


def test_a_factor_takes_the_place_of_false_links(rng):
    panel, links = factor_panel(rng)
    model = ts.Autoregression(2).fit(panel)
    assert model.background_["kind"].tolist() == ["factor"]
    assert model.support_[0][links].all()
    assert model.support_.sum() <= 6
    # The model is still a VAR, whose coefficients are its responses to each lag.
    histories = np.vstack([np.zeros(60), np.eye(60)]).reshape(61, 2, 30)[:, ::-1]
    means = model.predict(np.pad(histories, ((0, 0), (0, 1), (0, 0))))[:, -1]
    companion = np.vstack([(means[1:] - means[0]).T, np.eye(30, 60)])
    assert model.spectral_radius_ == pytest.approx(np.abs(np.linalg.eigvals(companion)).max())
    assert model.spectral_radius_ == pytest.approx(0.8, abs=0.07)
    assert ts.Autoregression(2).fit(panel[:, :9]).background_.empty


def test_levels_of_runs_do_not_bias_the_lag(rng):
    levels = 3 * rng.normal(size=600)
    runs = (filtered([0.5], (12, 600), rng) + levels).T[..., None]
    model = ts.Autoregression(1).fit(runs)
    assert model.background_["kind"].tolist() == ["run levels"]
    assert model.coef_ == pytest.approx([0.5], abs=0.07)  # dummies give 0.35, and no levels 0.94
    far = ts.Autoregression(1).fit(runs[:40]).forecast(20, n_paths=2)["mean"].xs(31, level=-1)
    assert np.corrcoef(far, levels[:40])[0, 1] > 0.95
    plain = ts.Autoregression(1, **NONE).fit(runs)
    np.testing.assert_allclose(model.predict(runs[:3] + 1), plain.predict(runs[:3] + 1))
    np.testing.assert_allclose(model.predict(runs[[5, 2]]), model.predict(runs)[[5, 2]])


@pytest.mark.parametrize("kind", [ts.OrnsteinUhlenbeck, ts.Diffusion])
def test_diffusions_have_a_background_too(kind, generator):
    path = (
        ts.simulate.ornstein_uhlenbeck(-torch.eye(1).double(), 2999, 0.2, generator=generator).numpy().ravel()
    )
    model = kind().fit(path + 2 * np.sin(2 * np.pi * np.arange(len(path)) / 100), dt=0.2)
    assert model.background_["period"].tolist() == [100]
    assert model.coef_.item() == pytest.approx(-1, abs=0.15)
    assert np.ptp(model.forecast(100, n_paths=100)["mean"]) == pytest.approx(4, abs=0.7)


def test_a_seasonal_count_mean_stays_positive(rng):
    counts = rng.poisson(np.exp(4 * np.sin(2 * np.pi * TIME / 50) - 1))
    for deterministic in ("auto", [(50, 1)]):
        assert np.nanmin(ts.INAR(1, deterministic=deterministic).fit(counts).predict(counts)) > 0


def test_sunspots_have_a_cycle_and_no_season():
    assert ts.Autoregression(12).fit(ts.datasets.load_sunspots()).background_.empty


def test_a_bad_choice_is_named(shifted):
    with pytest.raises(ValueError, match="factors must be 'auto', None or a number"):
        ts.Autoregression(1, factors="two").fit(shifted)


@pytest.mark.parametrize("size", [8, 30, 1000])
def test_a_leap_is_one_shift_and_leaves_the_lag_alone(size, rng, tmp_path):
    values = lfilter([1], [1, -0.5], rng.normal(size=(2, 600))).T + np.outer(TIME >= 250, [size, 0])
    for data in (values[:, 0], values):
        model = ts.Autoregression(2).fit(data)
        assert model.background_[["kind", "time"]].to_numpy().tolist() == [["shift", 250]]
        assert model.coef_.flat[0] == pytest.approx(0.5, abs=0.12)
    model.save(tmp_path / "leap.npz")
    np.testing.assert_allclose(ts.load(tmp_path / "leap.npz").stderr_, model.stderr_)


def test_new_rows_are_read_in_the_fitted_zone(rng):
    days = pd.date_range("2021-02-01", periods=140, tz="Europe/Berlin")
    daily = pd.Series(rng.normal(size=140) + 3 * (days.day_of_week == 5), days)
    model = ts.Autoregression(2).fit(daily)
    np.testing.assert_allclose(model.predict(daily.tz_convert("UTC")), model.predict(daily))
    with pytest.raises(ValueError, match="must be dates with a time zone"):
        model.predict(daily.tz_localize(None))


def test_a_model_with_a_background_can_be_pickled(rng):
    model = ts.Autoregression(2).fit(rng.normal(size=(300, 3)) + 3 * (np.arange(300) > 150)[:, None])
    tests = model.granger()
    assert "shift" in model.background_["kind"].tolist()
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).granger(), tests)
