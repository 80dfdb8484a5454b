"""Tables of other libraries, and files as they come, give the result of plain pandas or a clear error."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from scipy.signal import lfilter

import torchsparse_ts as ts

WITHOUT_INDEX = {
    "polars": pl.from_pandas,
    "lazy": lambda table: pl.from_pandas(table).lazy(),
    "arrow": pa.table,
}


@pytest.fixture
def panel(rng):
    days = pd.date_range("2021-01-01", periods=150, name="day")
    return pd.DataFrame(lfilter([1], [1, -0.6], rng.normal(size=(150, 3)), axis=0), days, ["a", "b", "c"])


def assert_same_forecast(data, panel):
    found, expected = (ts.Autoregression(2).fit(each).forecast(3, n_paths=20) for each in (data, panel))
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("library", WITHOUT_INDEX)
@pytest.mark.parametrize("dates", [False, True])
def test_one_column_of_dates_is_the_time(panel, library, dates):
    table = panel.reset_index()
    table["day"] = table["day"].dt.date if dates else table["day"]
    assert_same_forecast(WITHOUT_INDEX[library](table[::-1].reset_index(drop=True)), panel)


@pytest.mark.parametrize("library", WITHOUT_INDEX)
def test_columns_keep_their_names(panel, library):
    convert, X = WITHOUT_INDEX[library], panel[["a", "b"]].reset_index(drop=True)
    for model in (
        ts.TwoStepRegressor().fit(convert(X), pl.Series(X["a"] + panel["c"].to_numpy())),
        ts.SparsePCA().fit(convert(X)),
    ):
        assert model.feature_names_in_.tolist() == ["a", "b"]
        answer = getattr(model, "predict", None) or model.transform
        np.testing.assert_array_equal(answer(convert(X)), answer(X))
        with pytest.raises(ValueError, match="out of order"):
            answer(convert(X[["b", "a"]]))


def test_runs_covariates_and_events_from_polars(panel, rng):
    x, exog = (pl.from_pandas(panel[names].reset_index()) for names in (["a"], ["b", "c"]))
    model = ts.Autoregression(1, keep="b").fit([x[:70], x[70:]], exog)
    expected = ts.Autoregression(1, keep="b").fit([panel[["a"]][:70], panel[["a"]][70:]], panel[["b", "c"]])
    np.testing.assert_allclose(model.predict(x, exog), expected.predict(panel[["a"]], panel[["b", "c"]]))
    log = pd.DataFrame(
        {"time": panel.index[0] + pd.to_timedelta(rng.uniform(0, 9, 200), "D"), "kind": ["x", "y"] * 100}
    )
    fits = [
        ts.Hawkes("1h").fit(each["time"], each["kind"]) for each in (log, pl.from_pandas(log), pa.table(log))
    ]
    assert len({repr(fit.summary()) for fit in fits}) == 1


@pytest.mark.parametrize("dtype", ["timestamp[us][pyarrow]", "date32[pyarrow]"])
def test_dates_backed_by_arrow(panel, dtype):
    assert_same_forecast(
        panel.convert_dtypes(dtype_backend="pyarrow").set_axis(panel.index.astype(dtype)), panel
    )


@pytest.mark.parametrize("dtype", ["int64[pyarrow]", "Int64"])
def test_years_of_a_nullable_type(panel, dtype):
    years = pd.Index(np.arange(1850, 2000))
    assert_same_forecast(panel.set_axis(years.astype(dtype)), panel.set_axis(years))


def test_xarray(panel):
    array = xr.DataArray(panel.rename_axis(columns="site"))
    for data in (array, array.T, array.to_dataset("site")):
        assert_same_forecast(data, panel)
    runs = xr.concat([array, -array], pd.Index(["up", "down"], name="run"))
    assert_same_forecast(runs, {"up": panel, "down": -panel})


def test_days_in_a_zone_with_summer_time_survive_a_file(panel):
    text = panel.tz_localize("Europe/Berlin").to_csv()
    assert_same_forecast(pd.read_csv(io.StringIO(text), index_col=0), panel)


@pytest.mark.parametrize("index_col", [None, 0])
@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"sep": " "}, r"sep=r'\\s\+'"),
        ({"sep": ";"}, r"sep=';'\."),
        ({"sep": ";", "decimal": ","}, "sep=';' and decimal=','"),
    ],
)
def test_a_file_that_was_not_split_names_its_separator(panel, layout, cause, index_col):
    if "decimal" in layout and index_col == 0:
        panel = panel[["a"]]  # With more columns, pandas itself refuses.
    table = pd.read_csv(io.StringIO(panel.to_csv(**layout)), index_col=index_col)
    for fit in (
        ts.Autoregression(1).fit,
        ts.SparsePCA().fit,
        lambda X: ts.TwoStepRegressor().fit(X, panel["a"]),
    ):
        with pytest.raises(ValueError, match=cause):
            fit(table)


def test_quoted_decimal_commas_are_named(panel):
    with pytest.raises(ValueError, match="decimal=','"):
        ts.Autoregression(1).fit(pd.read_csv(io.StringIO(panel.to_csv(decimal=",")), index_col=0))


def test_series_in_the_last_level_are_not_read_as_time(panel):
    with pytest.raises(ValueError, match=r"'a', 'b', 'c'.*unstack"):
        ts.Autoregression(1).fit(panel.set_axis(range(1850, 2000)).stack())


def test_a_list_of_equal_vectors_is_ambiguous_and_nested_lists_are_rows(panel):
    with pytest.raises(ValueError, match=r"np\.array\(x\)\..*\[:, :, None\]"):
        ts.Autoregression(1).fit(list(panel.to_numpy()))
    assert_same_forecast(panel.to_numpy().tolist(), panel.to_numpy())


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_extreme_units_are_refused(panel, unit):
    for fit in (
        ts.Autoregression(1).fit,
        ts.SparsePCA().fit,
        lambda X: ts.TwoStepRegressor().fit(X, panel["a"]),
    ):
        with pytest.raises(ValueError, match=r"'a' of . has values of size .*Rescale"):
            fit(panel * unit)
    panel.iloc[9, 0] = 1e99
    assert ts.Autoregression(1).fit(panel).outliers_["value"].tolist() == [1e99]


def test_a_record_batch_is_read_like_a_table(panel):
    table = pa.Table.from_pandas(panel.rename_axis("day").reset_index())
    found, expected = (ts.Autoregression(2).fit(each) for each in (table.to_batches()[0], table))
    assert found.coef_.shape == (2, panel.shape[1], panel.shape[1])
    pd.testing.assert_frame_equal(found.forecast(2), expected.forecast(2))


def test_a_map_over_time_is_no_set_of_runs(rng):
    axes = {"time": pd.date_range("2020", periods=60), "lat": [10, 20], "lon": [1, 2, 3]}
    field = xr.DataArray(rng.normal(size=(60, 2, 3)), axes)
    with pytest.raises(ValueError, match=r"\.stack\(series=\['lat', 'lon'\]\)"):
        ts.Autoregression(1).fit(field)
    model = ts.Autoregression(1).fit(field.stack(series=["lat", "lon"]))
    assert model.coef_.shape == (1, 6, 6)
    assert len(model.forecast(2)) == 12
