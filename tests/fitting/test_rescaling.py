"""`log=True` and `holidays=` fit another series, and answer in the data's units."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.signal import lfilter

import torchsparse_ts as ts
from torchsparse_ts.data.holidays import holiday_days

DAYS = pd.date_range("2015-01-01", "2021-12-31")
FAIR = DAYS[(DAYS.month == 5) & (DAYS.day_of_week == 2) & (DAYS.day <= 7)]
FEAST = DAYS[(DAYS.month == 1) & (DAYS.day == 12)]
OWN = {"fair": list(FAIR), "feast": list(FEAST), "idle": list(FAIR + pd.Timedelta(days=100))}
LAST = "2020-12-31"


def memory(rng, n=None, size=1.0):
    return size * lfilter([1], [1, -0.7], rng.normal(size=n or len(DAYS)))


@pytest.fixture
def sales(rng):
    """The fair doubles them, and the day before it adds a third. The feast is like a day of the weekend."""
    usual = np.where((DAYS.day_of_week >= 5) | DAYS.isin(FEAST), 0.5, 1.0)
    ratio = usual * (1 + DAYS.isin(FAIR) + DAYS.isin(FAIR - pd.Timedelta(days=1)) / 3)
    return pd.Series(1000 * ratio * np.exp(memory(rng, size=0.02)), DAYS, name="sales")


def test_log_is_the_fit_of_the_logarithm_in_the_data_s_units(rng):
    x = pd.Series(np.exp(memory(rng, 500, 0.4)))
    model = ts.Autoregression(3, log=True, variance="constant").fit(x)
    plain = ts.Autoregression(3, variance="constant").fit(np.log(x))
    np.testing.assert_allclose(model.coef_, plain.coef_)
    assert "logarithms" in repr(model.summary())

    noise = (plain.residuals() / plain.residuals(standardised=True)).iloc[0]
    law = stats.lognorm(noise, scale=np.exp(plain.predict(np.log(x))))
    np.testing.assert_allclose(model.predict(x), law.mean())
    np.testing.assert_allclose(model.log_likelihood(x), law.logpdf(x))

    paths = model.forecast_paths(5, combine=False)
    np.testing.assert_allclose(paths, np.exp(plain.forecast_paths(5, combine=False)))
    np.testing.assert_allclose(model.forecast(5, combine=False)["mean"], paths.mean(axis=1), rtol=0.04)


def test_log_forecasts_do_not_depend_on_the_unit(rng):
    x = 1.3 * np.exp(memory(rng, 300, 0.04))
    assert x.min() > 1
    large, small = (ts.Autoregression(3, log=True).fit(x * unit).forecast(9) / unit for unit in (1, 0.01))
    pd.testing.assert_frame_equal(large, small, rtol=0.005)


def test_log_takes_a_scenario_and_survives_codes_and_closed_days(rng):
    shared = memory(rng, 400, 0.2)
    table = pd.DataFrame({name: 50 * np.exp(shared + memory(rng, 400, 0.05)) for name in "ab"}, DAYS[:400])
    table.iloc[100, 0] = -9999
    table.loc[table.index.day_of_week == 6, "b"] = 0
    model = ts.Autoregression(2, log=True).fit(table)
    usual = model.forecast(3)["mean"].unstack()
    high = model.forecast(3, given={"a": [1.5 * usual["a"].iloc[0]]})["mean"].unstack()
    assert high.iloc[0, 0] == 1.5 * usual.iloc[0, 0]
    assert 1.3 < high.iloc[0, 1] / usual.iloc[0, 1] < 1.6
    assert usual["b"][usual.index.day_of_week == 6].tolist() == [0]
    with pytest.raises(ValueError, match="given must be positive"):
        model.forecast(3, given={"a": [0.0]})


@pytest.mark.parametrize("value", [0.0, -1.0])
def test_a_value_with_no_logarithm_gets_the_remedy(rng, value):
    x = pd.Series(np.exp(memory(rng, 200)), name="rain")
    with pytest.raises(ValueError, match=rf"{value} in column 'rain', row 50: .*INAR; or add a constant"):
        ts.Autoregression(2, log=True).fit(x.mask(x.index == 50, value))


def test_log_lets_a_covariate_scale_a_growing_series(rng):
    days = DAYS[: 4 * 365 + 60]
    exog = pd.DataFrame({"holiday": days.day_of_year.isin([1, 45, 100, 150, 185, 250, 330])}, days)
    mean = (200 + 0.4 * np.arange(len(days))) * np.where(days.day_of_week >= 5, 0.8, 1)
    mean = mean * np.where(exog["holiday"], 0.4, 1)
    x = pd.Series(mean + rng.normal(size=len(days)), days)
    forecast = ts.Autoregression(7, log=True).fit(x[:-25], exog[:-25]).forecast(25, exog=exog)
    assert exog["holiday"][-25:].any()
    np.testing.assert_allclose(forecast["mean"], mean[-25:], rtol=0.1)


@pytest.mark.parametrize("log", [False, True])
def test_holidays_are_selected_listed_and_forecast_and_leave_the_next_days_alone(sales, log):
    model = ts.Autoregression(8, holidays=OWN, log=log).fit(sales[:LAST])
    found = model.background_.query("kind == 'holiday'").set_index("time")["size"]
    assert found[["fair", "fair -1"]].tolist() == pytest.approx([2, 4 / 3], rel=0.04)
    assert len(found.drop(["fair", "fair -1", "feast"])) <= 1
    assert f"fair, {found['fair']:.3g} times the usual" in repr(model.summary())

    missed = (model.predict(sales) / sales - 1).abs()
    for later in range(9):
        assert missed[FAIR + pd.Timedelta(days=later)].mean() < 0.04
    assert missed[FEAST[1:]].max() < 0.08  # whether it falls on a working day or a weekend

    forecast = model.forecast(130)
    dates = [FEAST[-1], FAIR[-1]]
    np.testing.assert_allclose(forecast["mean"][dates], sales[dates], rtol=0.1)
    assert sales[dates].between(forecast["lower"][dates], forecast["upper"][dates]).all()
    assert model.decompose()["background"][FAIR[0]] == pytest.approx(2000, rel=0.1)


def test_a_series_that_can_be_negative_gets_differences(rng):
    x = pd.Series(memory(rng) + 8 * DAYS.isin(FAIR), DAYS)
    model = ts.Autoregression(3, holidays=list(FAIR.strftime("%Y-%m-%d"))).fit(x)
    assert model.background_.set_index("time")["size"].to_dict() == {"holiday": pytest.approx(8, abs=1)}
    np.testing.assert_allclose(model.coef_, [0.7, 0, 0], atol=0.04)


def test_a_random_walk_gets_hardly_any_holiday(rng):
    walks = pd.DataFrame(rng.normal(size=(len(DAYS), 8)).cumsum(0), DAYS)
    found = ts.Autoregression(1, holidays=OWN).fit(walks).background_.query("kind == 'holiday'")
    assert found["series"].map(len).sum() <= 4  # of 168 terms


@pytest.mark.parametrize("shared", [False, True])
def test_holidays_scale_the_whole_mean_of_counts_and_may_close_a_shop(rng, shared):
    rate = np.array([20, 60, 200]) * np.exp(memory(rng, size=0.1))[:, None]
    ratio = np.where(DAYS.isin(FAIR), 0.25, 1) * ~DAYS.isin(FEAST)
    counts = pd.DataFrame(rng.poisson(rate * ratio[:, None]), DAYS)
    model = ts.INAR(3, holidays=OWN, shared=shared).fit(counts[:LAST])
    found = model.background_.query("kind == 'holiday'").set_index("time")["size"]
    assert found[["fair", "feast"]].tolist() == pytest.approx([0.25, 0], abs=0.06)
    assert model.outliers_.empty
    paths = model.forecast_paths(130, n_paths=300)
    assert (paths % 1 == 0).all(axis=None)
    np.testing.assert_allclose(paths.loc[FAIR[-1]].mean(axis=1), [5, 15, 50], rtol=0.3)
    assert (paths.loc[FEAST[-1]].mean(axis=1) < 1).all()
    assert (model.log_likelihood(counts).dropna() <= 0).all(axis=None)


def test_hourly_runs_with_gaps_follow_the_wall_clock(rng):
    hours = pd.date_range("2021-01-01", "2021-06-30 23:00", freq="h", tz="Europe/Berlin")
    dates = pd.date_range("2021-01-20", periods=20, freq="11D")
    is_holiday = hours.tz_localize(None).normalize().isin(dates)
    daily = 100 + 30 * np.sin(2 * np.pi * hours.hour.to_numpy() / 24)
    runs = {
        name: pd.DataFrame(daily * np.exp(memory(rng, len(hours), 0.02) - is_holiday), hours) for name in "ab"
    }
    runs["a"].iloc[rng.integers(len(hours), size=100)] = np.nan
    model = ts.Autoregression(3, holidays=dates).fit(runs)
    mean = model.forecast(24 * 11, n_paths=50)["mean"]["b"].resample("D").mean()
    np.testing.assert_allclose(mean, np.where(mean.index.day == 4, 100 / np.e, 100), rtol=0.08)


def test_they_are_saved_and_backtested(sales, tmp_path):
    model = ts.Autoregression(7, holidays=OWN, log=True).fit(sales[:LAST])
    model.save(tmp_path / "model.npz")
    loaded = ts.load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(loaded.forecast(20), model.forecast(20))
    pd.testing.assert_frame_equal(loaded.background_, model.background_)

    known = sales[:"2021-05-12"]
    errors = [
        ts.backtest(each, known, train=len(known) - 14, n_paths=100).table.iloc[0]
        for each in (model, ts.Autoregression(7))
    ]
    assert max(errors[0]["model"], errors[0]["sparse"]) < 25 < errors[1]["model"]  # The noise is 20.


def test_the_holidays_of_a_country_cut_the_errors_of_births_to_a_third(tmp_path):
    holidays = pytest.importorskip("holidays")
    births = ts.datasets.load_births()["2006":]
    dates = pd.DatetimeIndex(list(holidays.US(years=[2013, 2014])))
    plain, model, region = (
        ts.Autoregression(14, holidays=code).fit(births[:"2012"]) for code in (None, "US", holidays.US())
    )
    before, after = ((each.predict(births) - births)[dates].abs().mean() for each in (plain, model))
    assert after < before / 3
    assert "Thanksgiving" in repr(model.summary())
    region.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model.npz").forecast(3), model.forecast(3))
    bavaria, berlin = (holiday_days(code, births.index) for code in ("DE-BY", "DE-BE"))
    assert [
        any(np.datetime64("2010-01-06").astype(int) in own for own in each.values())
        for each in (bavaria, berlin)
    ] == [True, False]
    with pytest.raises(ValueError, match="code such as 'US' or 'DE-BY'"):
        ts.Autoregression(2, holidays="Atlantis").fit(births)


@pytest.mark.parametrize(
    ("change", "holidays", "message"),
    [
        (lambda x: x.to_numpy(), OWN, "needs the date of each row"),
        (lambda x: x.resample("W").sum(), OWN, "a day apart or less"),
        (lambda x: x > 900, OWN, "of 0 and 1"),
        (lambda x: x, ["1999-01-01"], "None of the holidays"),
        (lambda x: x, ["Easter"], "a list of dates"),
        (lambda x: x, [], "no date"),
        (lambda x: x, True, "a list of dates"),
    ],
)
def test_holidays_that_cannot_be_fitted_are_refused(sales, change, holidays, message):
    with pytest.raises(ValueError, match=message):
        ts.Autoregression(2, holidays=holidays).fit(change(sales))


def test_a_heat_wave_on_a_holiday_is_credited_to_the_heat(rng):
    days = pd.date_range("2020", periods=400)
    heat = pd.Series(rng.exponential(1, 400), days, name="heat")
    heat["2020-07-04"] = 12
    demand = np.exp(5 + 0.03 * heat + rng.normal(0, 0.01, 400)).rename("demand")
    demand["2020-03-02"] *= 0.8
    model = ts.Autoregression(2, holidays={"hot": ["2020-07-04"], "quiet": ["2020-03-02"]}, log=True)
    found = model.fit(demand, heat).background_.query("kind == 'holiday'")
    assert found["size"].tolist() == pytest.approx([0.8], abs=0.03)
    assert model.exog_coef_[0] == pytest.approx(0.03, abs=0.002)
