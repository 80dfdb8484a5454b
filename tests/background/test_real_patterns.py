"""What recurs or lasts is data, a calendar cycle is one thing, and a covariate's lags are candidates."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsparse_ts as ts

DAYS = pd.date_range("2021-01-04", periods=1096)
SUNDAY = DAYS.day_of_week == 6


def ar(rho, n, rng):
    return lfilter([1], [1, -rho], rng.normal(size=n + 100))[100:]


@pytest.mark.parametrize("form", ["dated", "array", "covariate", "counts"])
def test_a_shop_that_closes_on_sundays_sells_nothing_then(form, rng, tmp_path):
    sales = pd.Series(rng.normal(1000, 20, len(DAYS)).round() * ~SUNDAY, DAYS)
    exog = pd.DataFrame({"closed": SUNDAY}, DAYS) if form == "covariate" else None
    model = (ts.INAR if form == "counts" else ts.Autoregression)(3)
    model.fit(sales.to_numpy() if form == "array" else sales, exog).save(tmp_path / "model")
    future = None if exog is None else np.arange(7) == 2
    # Some members of the combination follow the last days, by a part of the noise of 20.
    for combine, tolerance in ((False, 6), (True, 15)):
        table = ts.load(tmp_path / "model").forecast(7, exog=future, combine=combine).to_numpy()
        assert table[2].tolist() == [0, 0, 0]
        np.testing.assert_allclose(np.delete(table[:, 0], 2), 1000, atol=tolerance)
    assert model.outliers_.empty
    assert model.background_[["kind", "period", "size"]].to_numpy().tolist() == [["closure", 7, 1]]
    assert ts.SparsePCA().fit(np.column_stack([sales, sales + rng.normal(size=len(sales))])).outliers_.empty


def test_closed_days_do_not_hide_the_lags(rng):
    sales = pd.Series((200 + 20 * ar(0.6, len(DAYS), rng)) * ~SUNDAY, DAYS)
    model = ts.Autoregression(3).fit(sales)
    assert model.coef_[0] == pytest.approx(0.6, abs=0.08)
    assert (model.predict(sales)[SUNDAY] == 0).all()
    assert np.isfinite(model.log_likelihood(sales)[3:]).all()
    assert "for 1 step in every week" in repr(model.summary())


def test_zeros_that_a_covariate_explains_or_that_last_are_data(rng):
    sales, closed = rng.normal(1000, 20, 400), rng.random(400) < 0.15
    model = ts.Autoregression(2).fit(sales * ~closed, closed)
    assert model.forecast(2, exog=[True, False])["mean"].tolist() == pytest.approx([0, 1000], abs=10)
    model = ts.Autoregression(2).fit(sales * (np.arange(400) < 370))
    assert model.outliers_.empty
    assert abs(model.forecast(3)["mean"]).max() < 50


def test_a_jump_in_the_last_row_widens_the_band(rng):
    walk, counts = rng.normal(size=300).cumsum(), np.append(rng.poisson(8, 300), 90)
    for model, x in ((ts.Autoregression(2), np.append(walk, walk[-1] + 15)), (ts.INAR(2), counts)):
        _, lower, upper = model.fit(x).forecast(1).iloc[0]
        assert lower < x[-10:-1].mean() + 1
        assert upper > x[-1] - 2


def test_a_code_is_one_in_every_column_and_in_new_rows(rng):
    panel = pd.DataFrame({"near": 25 + ar(0.8, 400, rng), "wide": rng.gamma(2, 60, 400)})
    gaps = rng.random(400) < 0.05
    model = ts.Autoregression(1).fit(panel.mask(np.column_stack([gaps, gaps]), -200))
    np.testing.assert_array_equal(
        model.coef_, ts.Autoregression(1).fit(panel.mask(np.column_stack([gaps, gaps]))).coef_
    )
    for code in (-200, -9999):
        new, blank = (panel.mask(panel == panel.iloc[-1], value) for value in (code, np.nan))
        pd.testing.assert_frame_equal(model.forecast(2, history=new), model.forecast(2, history=blank))
    spoilt = panel["near"].mask(panel.index == 390, -9999)
    assert ts.backtest(ts.Autoregression(1), spoilt, train=380, n_paths=20).table.loc[1, "model"] < 2


def test_counts_are_cleaned_alike_if_they_are_off_by_a_trifle(rng):
    for _ in range(8):
        counts = np.where(np.arange(200) == 90, 20, rng.poisson(3, 200))
        assert len({len(ts.Autoregression(1).fit(counts + shift).outliers_) for shift in (0, 1e-6)}) == 1


def test_a_shock_that_all_series_share_hides_no_lag(rng):
    panel = np.column_stack([ar(0.5, 228, rng) for _ in range(6)])
    panel[183] -= rng.uniform(10, 25, 6)
    panel[184] += rng.uniform(5, 12, 6)
    model = ts.Autoregression(2).fit(panel)
    assert (model.support_[0] == np.eye(6)).all()


def test_a_pay_day_is_no_lag_and_no_link(rng, tmp_path):
    panel = pd.DataFrame(
        {day: 100 + 5 * ar(0.5, len(DAYS), rng) + 60 * (DAYS.day == day) for day in (1, 3)}, DAYS
    )
    model = ts.Autoregression(35).fit(panel)
    assert np.argwhere(model.support_).tolist() == [[0, 0, 0], [0, 1, 1]]
    assert "(a month)" in repr(model.summary())
    assert len(model.background_) == 1
    model.save(tmp_path / "model")
    means = ts.load(tmp_path / "model").forecast(70)["mean"]
    np.testing.assert_allclose(means.unstack().loc[["2024-02-01", "2024-03-01"], 1], 160, atol=5)


def test_the_hours_of_a_week_are_one_line(rng):
    hours = pd.date_range("2022", periods=168 * 20, freq="h")
    profile = 3 * rng.normal(size=168)
    model = ts.Autoregression(3).fit(pd.Series(np.tile(profile, 20) + ar(0.5, len(hours), rng), hours))
    assert set(model.background_["period"]) <= {24, 168}
    assert model.residuals().std() < 1.1


def test_slow_noise_is_no_season(rng):
    found = [
        ts.Autoregression(4).fit(0.18 * ar(0.98, 2771, rng) + 0.75 * rng.normal(size=2771)).background_
        for _ in range(15)
    ]
    assert not any("season" in table["kind"].tolist() for table in found)


def test_rows_of_unknown_time_are_warned_of(rng):
    x = np.sin(2 * np.pi * np.arange(300) / 12) + rng.normal(0, 0.5, 300)
    with pytest.warns(UserWarning, match="no known time"):
        ts.Autoregression(1).fit(x).predict(x[100:])


def test_a_promotion_leaves_the_lag_its_size_and_has_a_response(rng):
    promotion = pd.Series(rng.random(1000) < 0.2, name="promotion")
    x = 50 + ar(0.9, 1000, rng) + 10 * promotion.rename("sales")
    model = ts.Autoregression(3).fit(x, promotion)
    assert model.coef_[0] == pytest.approx(0.9, abs=0.04)
    assert model.exog_coef_ == pytest.approx([10], abs=0.2)
    assert model.summary().table.loc["promotion lag 1", "coef"] == pytest.approx(-9, abs=0.5)
    lift = model.forecast(3, exog=[1, 0, 0])["mean"] - model.forecast(3, exog=[0, 0, 0])["mean"]
    np.testing.assert_allclose(lift, [10, 0, 0], atol=0.5)
    for cumulative, truth in ((False, [10, 0, 0]), (True, [10, 10, 10])):
        table = model.impulse_response("promotion", 2, alpha=0.01, cumulative=cumulative)
        assert ((table["lower"] < truth) & (table["upper"] > truth)).all()


def test_a_code_that_recurs_each_night_is_a_gap(rng):
    hours = pd.date_range("2020", periods=1000, freq="h")
    sensors = pd.DataFrame(rng.normal([100, 20], [30, 3], (1000, 2)), hours, ["gas", "heat"])
    sensors.loc[hours.hour == 3, "gas"] = -200
    sensors.iloc[500:510] = -200
    model = ts.Autoregression(2).fit(sensors)
    assert model.background_.empty
    assert model.forecast(24)["mean"].min() > 0


@pytest.mark.parametrize("seed", range(4))
def test_a_peak_near_the_year_is_the_year(seed):
    days = pd.date_range("2012", periods=1500)
    x = np.sin(2 * np.pi * np.arange(1500) / 358) + 0.5 * np.random.default_rng(seed).normal(size=1500)
    assert ts.Autoregression(2).fit(pd.Series(x, days)).background_["period"].tolist() == [365.25]
