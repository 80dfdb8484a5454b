"""`save` and `load`."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import torchsparse_ts as ts
from tests.estimators import fitted
from tests.storage.saved_cases import CASES, FUNCTIONS, answers, predictions, ring
from torchsparse_ts.data.plain import plain, restored

pytestmark = pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
FORMAT_1 = Path(__file__).parent / "format_1"


def forecast(model):
    exog = pd.DataFrame({"kind": ["x", "z"], "dose": 1.0}) if "dose" in model.terms_ else None
    return model.forecast(2, exog=exog, n_paths=20)


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_model_is_the_saved_one(name, rng, tmp_path, monkeypatch):
    model = CASES[name](rng)
    model.save(tmp_path / "model")
    monkeypatch.setattr("torchsparse_ts.models.base.fit_design", None)
    loaded = ts.load(tmp_path / "model", **FUNCTIONS.get(name, {}))
    assert (repr(loaded), repr(loaded.summary())) == (repr(model), repr(model.summary()))
    for kind, table in answers(model).items():
        pd.testing.assert_frame_equal(answers(loaded)[kind], table, check_exact=True)
    assert vars(loaded).keys() == vars(model).keys()
    if hasattr(model, "forecast"):
        pd.testing.assert_frame_equal(forecast(loaded), forecast(model), check_exact=True)
    loaded.save(tmp_path / "again")
    assert repr(ts.load(tmp_path / "again", **FUNCTIONS.get(name, {})).summary()) == repr(model.summary())


@pytest.mark.parametrize("name", CASES)
def test_files_of_format_1_open(name):
    model = ts.load(FORMAT_1 / f"{name}.npz", **FUNCTIONS.get(name, {}))
    for kind, table in answers(model).items():
        if kind == "summary":  # The refits behind its other columns may improve.
            table = table.filter(["coef", "variance"])
        found = pd.read_csv(io.StringIO(table.to_csv()))
        expected = pd.read_csv(
            io.StringIO(json.loads((FORMAT_1 / "answers.json").read_text("utf-8"))[name][kind])
        )
        pd.testing.assert_frame_equal(found, expected[found.columns], rtol=1e-6, atol=1e-9)
    if hasattr(model, "forecast"):
        assert np.isfinite(forecast(model)).all(axis=None)


@pytest.mark.parametrize("name", CASES)
def test_files_of_format_1_predict_as_they_did(name):
    model = ts.load(FORMAT_1 / f"{name}.npz", **FUNCTIONS.get(name, {}))
    with np.load(FORMAT_1 / "predictions.npz") as pinned:
        for kind, found in predictions(model).items():
            expected = pinned[f"{name}: {kind}"]
            if kind == "forecast times":
                assert list(found) == list(expected)
            else:
                np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, err_msg=kind)


def test_rows_of_unknown_time_and_later_settings(rng, tmp_path):
    x = rng.normal(size=300) + 3 * (np.arange(300) > 150)
    model = ts.Autoregression(3).fit(x).set_params(max_lag=9)
    model.save(tmp_path / "model")
    loaded = ts.load(tmp_path / "model")
    assert loaded.max_lag == 3
    for rows in (x, x[200:]):
        np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows))


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=3, freq="W-TUE", tz="dateutil/Asia/Tokyo", unit="s"),
        pd.date_range("2020-01-15", periods=3, freq=pd.DateOffset(months=2)),
        pd.bdate_range("2020", periods=3, freq="C", weekmask="Sun Mon", holidays=["2020-01-06"]),
        pd.DatetimeIndex(["2020-01-01 10:00+05:30"]),
        pd.timedelta_range(0, periods=3, freq="15min"),
        pd.period_range("2020Q1", periods=3, freq="Q-MAR"),
        pd.MultiIndex.from_product([["a"], [1, 2]], names=["x", None]),
        pd.Index([("a", 1), 2.5, None, True], tupleize_cols=False),
        pd.CategoricalIndex(["b", "a"], ["b", "a", "c"], ordered=True),
    ],
)
def test_labels_survive(index):
    arrays = {}
    found = restored(json.loads(json.dumps(plain(index, arrays))), arrays)
    assert list(map(str, found)) == list(map(str, index))
    assert (found.names, getattr(found, "freq", None)) == (index.names, getattr(index, "freq", None))
    assert all(array.dtype.kind != "O" for array in arrays.values())


def test_bad_files_are_named(tmp_path):
    fitted("inar").save(path := tmp_path / "my model.npz")
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    for content in (b"", b"a,b\n1,2\n", whole[:middle], whole[:middle] + b"\1" * 64 + whole[middle + 64 :]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"my model\.npz is damaged"):
            ts.load(path)
    np.savez(path, **{"model.json": np.frombuffer(b'{"format": 2}', np.uint8)})
    with pytest.raises(ValueError, match=r"my model\.npz has format 2"):
        ts.load(path)


def test_a_failed_save_leaves_the_last_file_whole(tmp_path, monkeypatch):
    fitted("inar").save(path := tmp_path / "model")
    before = path.read_bytes()

    def full(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left")

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        fitted("ou").save(path)
    with pytest.raises(NotFittedError):
        ts.INAR(1).save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(path).namelist())


def test_a_drift_must_be_passed_again_and_be_the_same():
    with pytest.raises(ValueError, match=r"load\(path, drift=\.\.\.\)"):
        ts.load(FORMAT_1 / "vector.npz")
    with pytest.raises(ValueError, match="not the one that was fitted"):
        ts.load(FORMAT_1 / "vector.npz", drift=lambda x, theta: 2 * ring(x, theta))


def test_levels_may_be_intervals(rng, tmp_path):
    exog = pd.DataFrame({"dose": pd.cut(rng.random(100), 3)})
    model = ts.Autoregression(1).fit(x := rng.normal(size=100), exog)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ts.load(tmp_path / "model").predict(x, exog), model.predict(x, exog))
    marks = ts.Hawkes(1).fit(np.sort(rng.uniform(0, 100, 100)), exog["dose"])
    marks.save(tmp_path / "marks")
    pd.testing.assert_index_equal(ts.load(tmp_path / "marks").marks_, marks.marks_)
