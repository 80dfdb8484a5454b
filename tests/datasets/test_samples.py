import pandas as pd
import pytest

from torchsparse_ts import datasets


def test_temperatures_are_daily_degrees_celsius_with_few_gaps():
    daily = datasets.load_temperatures()
    assert daily.index.equals(pd.date_range("1930-01-01", "2020-12-31"))
    assert daily.isna().mean() < 0.005
    # The source gives a low of 28.94 °F and a high of 66.92 °F.
    assert daily["1930-01-01"] == pytest.approx(((28.94 + 66.92) / 2 - 32) / 1.8, abs=0.051)
    monthly = daily.groupby(daily.index.month).mean()
    assert (monthly.idxmin(), monthly.idxmax()) == (1, 7)


def test_births_are_daily_and_fewest_at_weekends():
    births = datasets.load_births()
    assert births.index.equals(pd.date_range("2000-01-01", "2014-12-31"))
    assert set(births.groupby(births.index.day_name()).mean().nsmallest(2).index) == {"Saturday", "Sunday"}


def test_sunspots_are_yearly_and_peak_in_1957():
    sunspots = datasets.load_sunspots()
    assert list(sunspots.index) == list(range(1700, 2009))
    assert sunspots.idxmax() == 1957


def test_the_small_samples_are_whole():
    assert datasets.load_cholera().sum().to_dict() == {"cholera": 53_293, "diarrhoea": 18_887}
    assert len(datasets.load_coal()) == 191
    assert datasets.load_macro().loc["1959Q1":"2009Q3"].shape == (203, 12)
