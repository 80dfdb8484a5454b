"""Times and covariates as people write them."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import torchsparse_ts as ts

WEEKS = pd.period_range("2018-01-01", periods=300, freq="W")
ISO = WEEKS.to_timestamp().isocalendar()
MONTHS, QUARTERS = (pd.period_range("1990-01", periods=300, freq=kind) for kind in "MQ")
DAYS = pd.date_range("2019-06-01", periods=300)


@pytest.fixture
def series(rng):
    return pd.Series(lfilter([1], [1, -0.6], rng.normal(size=300)))


@pytest.mark.parametrize(
    ("labels", "times"),
    [
        ((100 * ISO["year"] + ISO["week"]).to_numpy(int), WEEKS),
        ([f"{year}-W{week:02}" for year, week, _ in ISO.to_numpy()], WEEKS),
        (MONTHS.strftime("%Y%m").astype(int), MONTHS),
        (MONTHS.strftime("%YM%m"), MONTHS),
        (QUARTERS.astype(str), QUARTERS),
        (DAYS.strftime("%Y%m%d").astype(int), DAYS),
        (DAYS.strftime("%Y%m%d").astype(float), DAYS),
        *((DAYS.strftime(form), DAYS) for form in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d %b %Y")),
        (
            pd.date_range("2020-01-01 09:00", periods=300, freq="min").strftime("%H:%M"),
            pd.timedelta_range("9h", periods=300, freq="min"),
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_written_times_give_the_calendars_result(labels, times, order, series):
    found, expected = (ts.Autoregression(5).fit(series.set_axis(index)[::order]) for index in (labels, times))
    assert found.n_obs_ == 295
    np.testing.assert_allclose(found.coef_, ts.Autoregression(5).fit(series).coef_)
    assert found.forecast(2).index.equals(expected.forecast(2).index)


def test_dates_that_can_be_read_in_two_ways_are_asked_about(series):
    with pytest.raises(ValueError, match="%d/%m/%Y and %m/%d/%Y both fit"):
        ts.Autoregression(2).fit(series.set_axis(MONTHS.strftime("01/%m/%Y")))


def test_a_week_that_iso_lacks_is_named(series):
    weeks = [100 * year + week for year in (2013, 2014, 2015) for week in range(1, 53 + (year == 2014))]
    with pytest.raises(ValueError, match="201453, which is no ISO week"):
        ts.Autoregression(2).fit(series[: len(weeks)].set_axis(weeks))


def test_events_with_days_as_numbers(rng):
    days = pd.Timestamp("2001-01-01") + pd.to_timedelta(np.sort(rng.integers(4000, size=1500)), "D")
    codes = days.strftime("%Y%m%d").astype(int)
    assert ts.Hawkes("30D").fit(codes, end=20110101).spectral_radius_ < 0.1
    with pytest.raises(ValueError, match="needs a unit"):
        ts.Hawkes(30).fit(codes)


def test_event_times_as_nested_lists(generator):
    parts = [ts.simulate.hawkes(0.5, 0.6, end, generator=generator)[0].numpy() for end in (200.0, 300.0)]
    nested = [part.tolist() for part in parts]
    np.testing.assert_array_equal(ts.Hawkes(8).fit(nested).coef_, ts.Hawkes(8).fit(parts).coef_)


def test_a_daily_season_follows_the_local_clock(rng):
    hours = pd.date_range("2021-03-01", periods=24 * 60, freq="h", tz="Europe/London")
    load = pd.Series(10 * np.cos(2 * np.pi * hours.hour / 24) + 0.1 * rng.normal(size=len(hours)), hours)
    model = ts.Autoregression(1, deterministic=[24])
    assert model.fit(load).residuals().std() < 0.11
    forecast = model.fit(load[: 24 * 26]).forecast(72)
    np.testing.assert_allclose(forecast["mean"], load[forecast.index], atol=0.5)
    with pytest.raises(ValueError, match="tz_convert"):
        model.fit(load.set_axis(hours.astype(str)))


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_bars_continue_in_the_hours_of_trading(zone, series):
    days = pd.bdate_range("2021-02-25", periods=23).delete(7)
    bars = (
        days.repeat(14) + np.tile(pd.timedelta_range("09:30:00", "16:00:00", freq="30min"), 22)
    ).tz_localize(zone)
    data = pd.Series(np.resize(series, len(bars)), bars)
    model = ts.Autoregression(1).fit(data.drop(bars[100])[:-1])
    assert model.n_obs_ == len(bars) - 4
    assert model.forecast(3).index.strftime("%a %H:%M").tolist() == ["Mon 16:00", "Tue 09:30", "Tue 10:00"]
    assert model.forecast(2, history=data[:"2021-03-26"]).index[0].strftime("%a %H:%M") == "Mon 09:30"


def test_old_years_a_converted_zone_and_a_skipped_midnight(series):
    years = pd.to_datetime([f"{year}-01-01" for year in range(1850, 2000)])
    assert ts.Autoregression(1).fit(series[:150].set_axis(years)).forecast(1).index[0].year == 2000
    converted = pd.date_range("2020-01-01", periods=300, tz="UTC").tz_convert("Europe/Berlin")
    assert ts.Autoregression(1).fit(series.set_axis(converted)).n_obs_ == 299
    days = pd.date_range(end="2018-11-02", periods=200, tz="America/Sao_Paulo")
    assert ts.Autoregression(1).fit(series[:200].set_axis(days)).forecast(3).index.day.tolist() == [3, 4, 5]


@pytest.mark.parametrize("model", [ts.SparsePCA(), ts.Autoregression(1), ts.OrnsteinUhlenbeck()])
def test_files_that_were_read_wrongly_are_named(model, rng):
    table = pd.DataFrame(rng.normal(size=(50, 4)), columns=list("abcd"))
    with pytest.raises(ValueError, match="is no time"):
        model.fit(pd.read_csv(io.StringIO(table.to_csv(index=False)), index_col=0))
    for index_col in (0, None):
        with pytest.raises(ValueError, match="sep=';'"):
            model.fit(pd.read_csv(io.StringIO(table.to_csv(sep=";")), index_col=index_col))


@pytest.mark.parametrize("kind", ["text", "category", "codes"])
def test_a_categorical_covariate_has_a_term_for_each_level(kind, series, rng):
    codes, idle = rng.choice(4, (2, 300), p=[0.4, 0.2, 0.2, 0.2])
    names = np.arange(4) if kind == "codes" else np.array(list("wxyz"))
    exog = pd.DataFrame({"shift": names[codes], "idle": names[idle], "flag": idle == 1})
    exog = exog if kind == "text" else exog.astype({"shift": "category", "idle": "category"})
    y = series + np.array([0, 3.0, 0, -3.0])[codes]
    terms = [f"shift[{name}]" for name in names[1:]]
    model = ts.Autoregression(1).fit(y, exog.drop(columns="flag"))
    for fitted in (model, ts.TwoStepRegressor().fit(exog, y)):
        table = fitted.summary().table
        np.testing.assert_allclose(table.loc[terms, "estimate"], [3, 0, -3], atol=0.6)
        assert not table.index.str.startswith("idle").any()
    future = exog.drop(columns="flag")[:2].assign(shift=names[[1, 3]]).reset_index(drop=True)
    assert model.forecast(2, exog=future)["mean"].diff().iloc[1] < -4
    with pytest.raises(ValueError, match="did not see"):
        model.forecast(2, exog=future.assign(shift="new"))


def test_covariates_that_match_only_some_rows_are_counted(series):
    with pytest.raises(ValueError, match="no row for 120 of the series' 300 times"):
        ts.Autoregression(1).fit(series, series.set_axis(series.index + 120))
    assert ts.Autoregression(1).fit(series, series.shift(2).dropna()).n_obs_ >= 298


def test_every_hundredth_row_number_is_no_month(series):
    model = ts.Autoregression(2).fit(series[:150].set_axis(200_001 + 100 * np.arange(150)))
    assert model.forecast(1).index.tolist() == [215_001]


@pytest.mark.parametrize(("first", "step"), [("1950", "MS"), ("1850", "YS"), ("1700", "QS"), ("1680", "YS")])
def test_long_records_in_nanoseconds(first, step, rng, tmp_path):
    dates = pd.date_range(first, "2020", freq=step, unit="us")
    values = rng.normal(size=len(dates))
    coarse, fine = (
        ts.Autoregression(2).fit(pd.Series(values, pd.DatetimeIndex(dates.as_unit(unit), freq=None)))
        for unit in ("us", "ns")
    )
    fine.save(tmp_path / "model")
    for model in (fine, ts.load(tmp_path / "model")):
        np.testing.assert_array_equal(model.forecast(3), coarse.forecast(3))
        assert list(model.forecast(3).index) == list(coarse.forecast(3).index)


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 makes its ranges in nanoseconds")
def test_years_before_nanoseconds_begin(rng):
    years = pd.DatetimeIndex(np.arange("1500", "1600", dtype="datetime64[Y]").astype("datetime64[s]"))
    assert ts.Autoregression(1).fit(pd.Series(rng.normal(size=100), years)).forecast(1).index[0].year == 1600


@pytest.mark.parametrize("form", ["%Y %b", "%Y %B", "%B %Y", "%b-%Y", "%Y-%b"])
def test_months_by_name(form, rng):
    months = pd.date_range("1960", periods=40, freq="MS")
    forecast = ts.Autoregression(1).fit(pd.Series(rng.normal(size=40), months.strftime(form))).forecast(1)
    assert forecast.index[0] == pd.Timestamp("1963-05")
