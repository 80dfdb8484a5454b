"""`save` and `load`."""

import io
import json
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import torchsparse_ts as ts
from tests.estimators import fitted
from tests.storage.saved_cases import CASES, FIRST_CASES, FUNCTIONS, answers, covariates, predictions, ring

pytestmark = pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
FORMAT_1, FORMAT_2 = (Path(__file__).parent / folder for folder in ("format_1", "format_2"))
STORED = [
    pytest.param(folder, name, id=f"{folder.name}-{name}")
    for folder, cases in ((FORMAT_1, FIRST_CASES), (FORMAT_2, CASES))
    for name in cases
]


def forecast(model):
    exog = None if isinstance(model, ts.Hawkes) else covariates(model, range(2))
    return model.forecast(2, exog=exog, n_paths=20)


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_model_is_the_saved_one(name, rng, tmp_path, monkeypatch):
    model = CASES[name](rng)
    model.save(tmp_path / "model")
    monkeypatch.setattr("torchsparse_ts.fitting.engine.fit_design", None)
    loaded = ts.load(tmp_path / "model", **FUNCTIONS.get(name, {}))
    assert (repr(loaded), repr(loaded.summary())) == (repr(model), repr(model.summary()))
    for kind, table in answers(model).items():
        pd.testing.assert_frame_equal(
            answers(loaded)[kind], table, rtol=1e-12, atol=0
        )  # BLAS rounds by alignment
    assert vars(loaded).keys() == vars(model).keys()
    if hasattr(model, "forecast"):
        pd.testing.assert_frame_equal(forecast(loaded), forecast(model), check_exact=True)
    loaded.save(tmp_path / "again")
    assert repr(ts.load(tmp_path / "again", **FUNCTIONS.get(name, {})).summary()) == repr(model.summary())


@pytest.mark.parametrize(("folder", "name"), STORED)
def test_stored_files_open(folder, name):
    model = ts.load(folder / f"{name}.npz", **FUNCTIONS.get(name, {}))
    for kind, table in answers(model).items():
        if kind == "summary":  # The refits behind its other columns may improve.
            table = table.filter(["coef", "variance"])
            if isinstance(model, ts.Hawkes):  # The levels of its pinned rows have no names.
                table = table.rename_axis([None] * table.index.nlevels)
        found = pd.read_csv(io.StringIO(table.to_csv()))
        expected = pd.read_csv(
            io.StringIO(json.loads((folder / "answers.json").read_text("utf-8"))[name][kind])
        )
        if kind == "background":  # The pinned sizes are medians, which for an even number no series has.
            is_even = np.array([len(series) % 2 == 0 for series in table["series"]], bool)
            found = found[expected.columns].assign(size=found["size"].mask(is_even, expected["size"]))
        pd.testing.assert_frame_equal(found, expected[found.columns], rtol=1e-6, atol=1e-9)
    if hasattr(model, "forecast"):
        assert np.isfinite(forecast(model)).all(axis=None)


@pytest.mark.parametrize(("folder", "name"), STORED)
def test_stored_files_predict_as_they_did(folder, name):
    model = ts.load(folder / f"{name}.npz", **FUNCTIONS.get(name, {}))
    with np.load(folder / "predictions.npz") as pinned:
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


@pytest.mark.parametrize(("folder", "name"), STORED)
def test_loading_follows_no_rule_that_may_change(folder, name, tmp_path, monkeypatch):
    """A stored file, and the same model saved again, open with every rule of a fit out of reach."""
    functions = FUNCTIONS.get(name, {})
    expected = ts.load(folder / f"{name}.npz", **functions)
    expected.save(tmp_path / "again")
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        for rule in ("data.series.clock_of", "core.run._filled", "blocks.increments.Increments.of"):
            patch.setattr(f"torchsparse_ts.{rule}", None)
        patch.setattr("torchsparse_ts.core.family.LEAST_DISPERSION", 1e9)
        patch.setattr("torchsparse_ts.core.family.Counts.least_mean", None)
        patch.setattr("torchsparse_ts.estimation.shared_fit.PRIOR_COUNT", 50.0)
        patch.setattr("torchsparse_ts.blocks.deterministic.SMOOTH_HARMONICS", 1)
        loaded = [ts.load(path, **functions) for path in (folder / f"{name}.npz", tmp_path / "again")]
    for model in loaded:
        for kind, values in predictions(expected).items():
            np.testing.assert_array_equal(predictions(model)[kind], values, err_msg=kind)


def test_loading_raises_no_warning_that_it_would_have_to_silence(tmp_path, monkeypatch):
    ts.Autoregression(1, deterministic=None).fit(1.05 ** np.arange(99)).save(tmp_path / "model")
    with warnings.catch_warnings(action="error"), monkeypatch.context() as patch:
        patch.setattr("torchsparse_ts.models.base.warn", None)
        assert ts.load(tmp_path / "model").spectral_radius_ > 1


def test_saving_keeps_the_mode_follows_a_link_and_names_the_path(tmp_path):
    target, link = tmp_path / "model", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    fitted("inar").save(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert repr(ts.load(target)) == repr(fitted("inar"))
    with pytest.raises(FileNotFoundError, match=r"absent.model'$"):
        fitted("inar").save(tmp_path / "absent" / "model")
    with pytest.raises(OSError, match="not a regular file"):
        fitted("inar").save(tmp_path)


def test_bad_files_are_named(tmp_path):
    fitted("inar").save(path := tmp_path / "my model.npz")
    whole, middle = path.read_bytes(), path.stat().st_size // 2
    for content in (b"", b"a,b\n1,2\n", whole[:middle], whole[:middle] + b"\1" * 64 + whole[middle + 64 :]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"my model\.npz is damaged"):
            ts.load(path)
    np.savez(path, **{"model.json": np.frombuffer(b'{"format": 3}', np.uint8)})
    with pytest.raises(ValueError, match=r"my model\.npz has format 3"):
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


@pytest.mark.parametrize(
    "as_keep", [np.array, list, pd.Index, lambda names: names[0], lambda names: names.astype("T")]
)
def test_terms_may_be_kept_by_numpys_strings(as_keep, rng, tmp_path):
    X = pd.DataFrame(rng.normal(size=(50, 3)), columns=list("uvw"))
    model = ts.TwoStepRegressor(keep=as_keep(np.array(["v", "w"]))).fit(X, rng.normal(size=50))
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model").summary().table, model.summary().table)
    assert model.support_[1]
