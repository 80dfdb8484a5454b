"""Links hold on real dynamics, and `graph()` finds those that bend or act within a step."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.scoreboard import unrelated
from experiments.two_step.combination import full_shares

pytestmark = pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")


def found(graph):
    return graph.query("significant")[["source", "target", "kind", "directed"]].to_numpy().tolist()


def test_unrelated_stretches_of_births_are_not_linked(rng):
    births = ts.datasets.load_births().to_numpy(float)[:, None]
    scores = pd.DataFrame(unrelated.judged(unrelated.panel_of(births, 730, rng)) for _ in range(2)).mean()
    assert scores["size"] < 0.1
    assert scores["false links"] <= 1
    assert scores["power"] > 0.8


def test_a_graph_has_bent_and_same_time_links(rng):
    x = rng.laplace(size=(800, 4))
    x[1:, 1] += 0.8 * np.abs(x[:-1, 0])
    x[:, 2] += 0.7 * x[:, 3]
    graph = ts.Autoregression(2).fit(x).graph(0.01)
    assert found(graph) == [[0, 1, "lagged", True], [3, 2, "same time", True]]
    assert len(graph) == 12
    assert len(ts.plot.network(graph, Figure().subplots()).texts) == 2 + 4


def test_a_normal_pair_with_no_lags_has_no_direction(rng):
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 1000)
    assert [row[2:] for row in found(ts.Autoregression(1).fit(x).graph())] == [["same time", False]]


@pytest.mark.parametrize("kind", ["factor", "volatility", "tails"])
def test_no_graph_is_invented(kind, rng):
    def panel():
        noise = rng.standard_t(3, (500, 12)) if kind == "tails" else rng.normal(size=(500, 12))
        if kind == "factor":
            noise += rng.normal(size=(500, 1)) * rng.uniform(0.5, 1.5, 12)
        if kind == "volatility":
            noise *= np.exp(lfilter([0.25], [1, -0.95], rng.normal(size=(500, 1)), axis=0))
        return lfilter([1], [1, -0.4], noise, axis=0)

    assert sum(len(found(ts.Autoregression(1).fit(panel()).graph())) for _ in range(4)) <= 2


@pytest.mark.parametrize("shared", [False, True])
def test_counts_in_runs_with_gaps_have_a_graph(shared, rng):
    counts = rng.poisson(5, (4, 150, 3)).astype(float)
    counts[:, 1:, 1] += rng.poisson(0.6 * counts[:, :-1, 0])
    counts[rng.random(counts.shape) < 0.02] = np.nan
    assert found(ts.INAR(2, shared=shared).fit(counts).graph(0.01)) == [[0, 1, "lagged", True]]


@pytest.mark.parametrize("digits", [1, 12])
def test_twins_are_named_and_their_link_is_kept(digits, rng):
    a = lfilter([1], [1, -0.6], rng.normal(size=500))
    panel = pd.DataFrame(
        {"a": a, "f": (1.8 * a + 32).round(digits), "b": np.roll(a, 1) + rng.normal(size=500)}
    )
    model = ts.Autoregression(2).fit(panel)
    assert "'a' and 'f'" in model.summary().facts["Twins"]
    for table in (model.granger(0.01).query("significant"), model.edges().query("source != target")):
        assert set(table["target"]) == {"b"}


def test_estimates_beside_a_factor_are_of_the_size_of_the_coefficients(rng):
    common = lfilter([1], [1, -0.98], rng.normal(size=(3000, 1)), axis=0)
    model = ts.Autoregression(3).fit(
        common + 0.3 * lfilter([1], [1, -0.8], rng.normal(size=(3000, 12)), axis=0)
    )
    assert "factor" in model.background_["kind"].tolist()
    assert model.conf_int().abs().drop("intercept", level="term").max(axis=None) < 2


def test_connectedness_keeps_a_crisis(outside_data):
    table = outside_data("volatilities_daily.csv")
    shares = ts.Autoregression(4).fit(table).connectedness(10).to_numpy()
    assert np.trace(shares) / 4 == pytest.approx(np.trace(full_shares(table.to_numpy(), 4, 10)) / 4, abs=0.02)


def test_a_negative_position_has_one_meaning(rng):
    model = ts.Autoregression(3, keep=-2).fit(rng.normal(size=200))
    assert model.support_.tolist() == [False, False, True]
    assert model.conf_int(terms=-2).index.tolist() == ["lag 3"]


def test_splines_bend_and_are_saved(rng, tmp_path):
    x = rng.normal(size=(600, 2))
    x[1:, 1] += np.abs(x[:-1, 0])
    model = ts.Autoregression(2, basis=ts.Splines(1)).fit(x)
    assert model.summary().table.loc[1, "coef"].iloc[:2].tolist() == pytest.approx([-1, 2], abs=0.3)
    assert model.granger(0.01)["significant"].tolist() == [True, False]
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ts.load(tmp_path / "model").predict(x[50:]), model.predict(x[50:]))


def test_the_order_of_the_columns_plays_no_part(rng):
    mixing = np.linalg.inv(np.eye(7) - np.tril(rng.uniform(size=(7, 7)) < 0.35, -1) * 0.6)
    panel = pd.DataFrame(rng.standard_t(10, (300, 7)) @ mixing.T)
    graphs = (ts.Autoregression(1).fit(table).graph() for table in (panel, panel.iloc[:, ::-1]))
    first, second = (each.query("significant and directed")[["source", "target"]] for each in graphs)
    assert len(first) > 0
    assert set(map(tuple, first.to_numpy())) == set(map(tuple, second.to_numpy()))
