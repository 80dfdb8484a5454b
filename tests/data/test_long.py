"""Long tables, rows of zeros that were left out, and stamps that stray from their grid."""

import numpy as np
import pandas as pd
import pytest

import torchsparse_ts as ts

DAYS = pd.date_range("2020-01-01", periods=60, name="date")
NAMES = {"time": "date", "series": "store", "values": "sales"}


@pytest.fixture
def wide(rng):
    return pd.DataFrame(rng.normal(size=(60, 3)), DAYS, pd.Index(list("abc"), name="store"))


@pytest.fixture
def long(wide):
    return wide.stack().rename("sales").reset_index().sample(frac=1, random_state=0)


def in_polars(table):
    return pytest.importorskip("polars").from_pandas(table.assign(date=table["date"].dt.date))


FORMS = {
    "pandas": lambda table: table,
    "text": lambda table: table.assign(date=table["date"].dt.strftime("%d.%m.%Y")),
    "categories": lambda table: table.astype({"store": "category"}),
    "dated": lambda table: table.set_index("date"),
    "polars": in_polars,
    "arrow": lambda table: in_polars(table).to_arrow(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_long_table_gets_the_call_that_makes_it_wide(long, wide, form):
    table = FORMS[form](long)
    with pytest.raises(ValueError, match=r"from_long\(x, time='date', series='store', values='sales'\)"):
        ts.Autoregression(2).fit(table)
    found = ts.from_long(table, **NAMES)
    np.testing.assert_array_equal(found, wide)
    assert (found.index == DAYS).all()
    assert list(found) == list("abc")
    assert ts.Autoregression(2).fit(found).forecast(1).index[0] == (pd.Timestamp("2020-03-01"), "a")


def test_a_table_indexed_by_series_and_date_says_how_it_was_read(long, wide):
    stacked = long.set_index(["store", "date"])
    summary = ts.Autoregression(2).fit(stacked).summary()
    assert (summary.facts["Runs"], summary.facts["Series"]) == ("3", "1")
    assert "ts.from_long" in repr(summary)
    np.testing.assert_array_equal(ts.from_long(stacked["sales"], **NAMES), wide)
    with pytest.raises(ValueError, match=r"ts\.from_long"):
        ts.Autoregression(2).fit(stacked.swaplevel())


def test_empty_rows_and_stray_spaces_change_nothing(long, wide):
    typed = long.assign(store=long["store"].mask(long.index == 3, " a ")).reindex([*long.index, 999])
    np.testing.assert_array_equal(ts.from_long(typed, **NAMES), wide)


def test_runs_and_several_values(long, wide):
    long = long.assign(price=2 * long["sales"])
    both = pd.concat({"north": long, "south": long[long["date"] > "2020-01-10"]}, names=["region", None])
    found = ts.from_long(both, "date", "store", ["sales", "price"], run="region", absent=0)
    np.testing.assert_array_equal(found.loc["south", "price"], 2 * wide[10:])
    model = ts.Autoregression(1, shared=True).fit(found["sales"], found[["price"]].shift(5, fill_value=0))
    assert model.n_obs_.tolist() == [59 + 49] * 3

    by_store = ts.from_long(long, "date", None, ["sales", "price"], run="store")
    assert list(by_store) == ["sales", "price"]
    np.testing.assert_array_equal(by_store.loc["b", "sales"], wide["b"])
    assert ts.from_long(both, "date", ["region", "store"], "sales").shape == (60, 6)


def test_absent_fills_missing_rows_and_times_but_no_written_gap(long):
    long = long[(long["date"] != DAYS[5]) & ~((long["date"] == DAYS[9]) & (long["store"] == "a"))].copy()
    long.loc[(long["date"] == DAYS[20]) & (long["store"] == "b"), "sales"] = np.nan
    filled = ts.from_long(long, **NAMES, absent=0)
    assert np.argwhere(filled == 0).tolist() == [[5, 0], [5, 1], [5, 2], [9, 0]]
    assert np.argwhere(filled.isna()).tolist() == [[20, 1]]
    assert ts.from_long(long, **NAMES, absent=np.nan).isna().sum(axis=None).sum() == 5


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        (lambda t: pd.concat([t, t.loc[[4]]]), {}, "more than one row for date 2020-01-02, store b"),
        (lambda t: t, {"series": "shop"}, "no column 'shop'; it has 'date'"),
        (lambda t: t, {"values": "store"}, "different columns"),
        (lambda t: t.assign(store=t["store"].mask(t.index == 3)), {}, "has no 'store'"),
        (lambda t: t.assign(sales="1,512.6"), {}, "thousands=','"),
        (lambda t: pd.DataFrame({"date;store;sales": ["2020-01-01;a;1"]}), {}, "sep=';'"),
        (lambda t: t.assign(sales="many"), {}, "only real numbers"),
        (lambda t: t.assign(date=t["date"].dt.day_name()), {}, "not an unambiguous date"),
        (lambda t: t, {"absent": "zero"}, "absent must be a number"),
    ],
)
def test_a_faulty_long_table_is_refused_with_its_fault(long, change, names, message):
    with pytest.raises(ValueError, match=message):
        ts.from_long(change(long), **NAMES | names)


def test_counts_whose_zeros_were_left_out_are_asked_about(rng):
    counts = pd.Series(
        rng.poisson(0.7, 730), pd.date_range("2020-01-01", periods=730, name="date"), name="sales"
    )
    sold = counts[counts > 0]
    for model in (ts.INAR(3), ts.Autoregression(3)):
        with pytest.raises(ValueError, match="absent=0"):
            model.fit(sold)
    with pytest.raises(ValueError, match="absent=0"):
        ts.from_long(sold, "date", None, "sales")
    for absent, mean in {0: 0.7, np.nan: 1.4}.items():
        table = ts.from_long(sold, "date", None, "sales", absent=absent)
        assert ts.INAR(3).fit(table).forecast(1)["mean"].mean() == pytest.approx(mean, rel=0.25)
    # Large counts have no zero to lose.
    assert ts.INAR(3).fit(sold + 20).converged_


@pytest.mark.parametrize(
    ("start", "step", "jitter", "zone"),
    [
        ("2021-03-01 10:00", "min", "1s", None),
        ("2021-03-01 10:00:30", "90s", "2s", None),
        ("2021-03-27 22:00", "10min", "5s", "Europe/Berlin"),
        ("2021-01-01 06:00", "D", "20min", "Europe/Berlin"),
    ],
)
def test_stamps_that_stray_a_little_lie_on_their_grid(rng, start, step, jitter, zone):
    grid = pd.date_range(start, periods=300, freq=step, tz=zone)
    stamps = grid + pd.Index(rng.integers(-1, 2, 300)) * pd.Timedelta(jitter)
    kept = np.delete(np.arange(300), [40, 41, 200])
    z = rng.normal(size=300)
    x = 2 * z + rng.normal(size=300)
    exact, strayed = (
        ts.Autoregression(2).fit(pd.Series(x, times).iloc[kept], pd.Series(z, times))
        for times in (grid, stamps)
    )
    pd.testing.assert_frame_equal(*(each.forecast(2, exog=[[0], [1]]) for each in (exact, strayed)))
    predicted = strayed.predict(pd.Series(x, stamps)[100:], pd.Series(z, stamps))
    assert predicted.index.equals(stamps[100:])
    np.testing.assert_allclose(predicted, exact.predict(pd.Series(x, grid)[100:], pd.Series(z, grid)))


def test_stamps_that_stray_far_are_uneven(rng):
    stamps = pd.Timestamp("2021-03-01") + pd.to_timedelta(60 * np.arange(200) + rng.uniform(0, 25, 200), "s")
    with pytest.raises(ValueError, match="not evenly spaced"):
        ts.Autoregression(2).fit(pd.Series(rng.normal(size=200), stamps))
