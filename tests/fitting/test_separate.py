"""With `links=False`, a batch of series gets the answers of a loop over its columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.base import clone

import torchsparse_ts as ts
from torchsparse_ts.fitting import separate

TIMES = pd.date_range("2005-01-01", periods=156, freq="MS", name="month")


@pytest.fixture
def table(rng):
    """Series with each kind of background, with a late start, an early end, and errors in one row."""
    time = np.arange(len(TIMES))
    noise = lfilter([1], [1, -0.5], rng.normal(size=(10, len(time))))
    backgrounds = {
        "plain": 0,
        "season": 4 * np.sin(2 * np.pi * time / 12),
        "two harmonics": 4 * np.sin(2 * np.pi * time / 12) + 3 * np.cos(4 * np.pi * time / 12),
        "other period": 5 * np.sin(2 * np.pi * time / 7.3),
        "trend": 0.15 * time,
        "jump": 25 * (time >= 70),
        "late": 4 * np.sin(2 * np.pi * time / 12),
        "early": 0,
        "error": 60 * (time == 90),
        "error too": 60 * (time == 90),
    }
    table = pd.DataFrame(
        {name: 30 + each + own for (name, each), own in zip(backgrounds.items(), noise, strict=True)}, TIMES
    )
    table.loc[:"2008", "late"] = table.loc["2017-08":, "early"] = np.nan
    return table


@pytest.fixture(params=["one batch", "several"])
def batches(request, monkeypatch):
    if request.param == "several":
        monkeypatch.setattr(separate, "MOST_SERIES", 4)


def loop(model, table, exog=None):
    return {name: clone(model).set_params(links=True).fit(table[name], exog) for name in table}


def assert_as_in_a_loop(model, table, exog=None):
    model.fit(table, exog)
    means, intervals = model.predict(table, exog), model.conf_int()
    for number, (name, alone) in enumerate(loop(model, table, exog).items()):
        coef = model.coef_[number] if getattr(model, "basis", None) else model.coef_[:, number]
        np.testing.assert_allclose(coef, alone.coef_, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(model.exog_coef_[number], alone.exog_coef_, 1e-4, 1e-5)
        np.testing.assert_allclose(intervals.loc[name], alone.conf_int(), 1e-4, 1e-4, err_msg=name)
        np.testing.assert_allclose(means[name], alone.predict(table[name], exog), atol=1e-4)
        found = model.background_[model.background_["series"] == (name,)]
        assert sorted(found["kind"]) == sorted(alone.background_["kind"])
        np.testing.assert_allclose(sorted(found["size"]), sorted(alone.background_["size"]), rtol=1e-5)
        assert (model.outliers_["series"] == name).sum() == len(alone.outliers_)


def test_each_series_has_its_own_lags_background_and_errors(table, batches):
    model = ts.Autoregression(3, links=False)
    assert_as_in_a_loop(model, table)
    found = model.background_.explode("series").set_index("series")
    assert found.loc[["season", "late", "trend", "jump"], "kind"].tolist() == [
        "season",
        "season",
        "trend",
        "shift",
    ]
    assert found.loc["other period", "period"] == pytest.approx(7.3, abs=0.05)
    assert "plain" not in found.index
    assert model.outliers_["series"].tolist() == ["error", "error too"]
    assert "10, each fitted on its own past" in str(model.summary())


@pytest.mark.parametrize(
    "settings",
    [
        {"log": True},
        {"deterministic": ["trend", 12], "keep": "lag 2", "cov_type": "hac"},
        {"lam": "cv"},
        {"variance": "kernel", "self_weight": True},
        {"basis": ts.Polynomial(2)},
        {"drift": "exponential"},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_other_settings_give_the_loop_s_answers(table, settings):
    assert_as_in_a_loop(ts.Autoregression(2, links=False, **settings), table[["plain", "season", "early"]])


def test_counts_with_covariates(rng):
    exog = pd.DataFrame({"price": rng.random(len(TIMES)), "kind": rng.choice(["a", "b"], len(TIMES))}, TIMES)
    rates = 5 + np.outer(exog["price"], [0, 20, 0]) + np.outer(TIMES.month == 12, [0, 0, 20])
    assert_as_in_a_loop(ts.INAR(3, links=False), pd.DataFrame(rng.poisson(rates), TIMES, list("abc")), exog)


def test_runs_get_levels_only_in_the_series_that_differ(rng):
    runs = [pd.DataFrame(rng.normal([4 * run, 0], size=(40, 2)), columns=["a", "b"]) for run in range(4)]
    model = ts.Autoregression(2, links=False).fit(runs)
    assert model.background_["series"].tolist() == [("a",)]
    alone = ts.Autoregression(2).fit([run["a"] for run in runs])
    np.testing.assert_allclose(model.forecast(3).xs("a", level="series"), alone.forecast(3))


def test_forecasts_and_diagnostics_are_those_of_the_loop(table, batches):
    model = ts.Autoregression(3, links=False).fit(table)
    sparse, combined = model.forecast(6, combine=False), model.forecast(6)
    assert combined.index.tolist()[:2] == [(pd.Timestamp("2018"), name) for name in ("plain", "season")]
    assert model.forecast_weights_.index.equals(table.columns)
    assert model.simulate(4).columns.equals(table.columns)
    densities = model.log_likelihood(table)
    for name, alone in loop(model, table).items():
        own = alone.forecast(6, combine=False)
        np.testing.assert_allclose(sparse.xs(name, level=1)["mean"], own["mean"], atol=1e-5)
        # Bands are drawn at random, and the combination's weights are pooled.
        np.testing.assert_allclose(sparse.xs(name, level=1), own, atol=1)
        np.testing.assert_allclose(combined.xs(name, level=1)["mean"], alone.forecast(6)["mean"], atol=1)
        np.testing.assert_allclose(model.residuals(True)[name], alone.residuals(True), atol=1e-4)
        np.testing.assert_allclose(densities[name], alone.log_likelihood(table[name]), atol=1e-3)
        pd.testing.assert_frame_equal(model.decompose(name), alone.decompose())
    assert model.diagnostics().autocorrelation.shape[1] == table.shape[1]
    assert model.wald_test({"lag 1": 1}).index.equals(table.columns)


@pytest.mark.parametrize("combine", [True, False])
def test_a_given_cell_moves_only_its_own_series(rng, batches, combine):
    table = pd.DataFrame(lfilter([1], [1, -0.8], rng.normal(size=(156, 1)) + rng.normal(0, 0.1, (156, 6)), 0))
    model = ts.Autoregression(3, links=False).fit(table)
    change = model.forecast(2, given={4: [5.0]}, combine=combine) - model.forecast(2, combine=combine)
    change = change["mean"].unstack()
    assert change.iloc[1, 4] > 1
    np.testing.assert_allclose(change.drop(columns=4), 0, atol=1e-9)
    # Their errors still go together, also from one batch to the next, so that a total has an honest band.
    assert model.forecast_paths(1, random_state=None, combine=combine).T.corr().min(axis=None) > 0.9


def test_it_is_saved_continued_and_backtested(table, batches, tmp_path):
    model = ts.Autoregression(3, links=False).fit(table[:-6])
    model.save(tmp_path / "model")
    for other in ts.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_frame_equal(other.forecast(3, history=table), model.forecast(3, history=table))
        pd.testing.assert_frame_equal(other.summary().table, model.summary().table)
        pd.testing.assert_frame_equal(other.background_, model.background_)
    found = ts.backtest(model, table, train=150).forecasts["sparse"].droplevel("origin").unstack()
    np.testing.assert_allclose(found["trend"], model.predict(table)["trend"][-6:])


def test_questions_about_links_are_refused(table):
    model = ts.Autoregression(2, links=False).fit(table.iloc[:, :2])
    for question in model.granger, model.graph, model.edges, lambda: model.impulse_response("plain", 2):
        with pytest.raises(ValueError, match="links=False has no links"):
            question()
