"""Hidden factors make no links, real edges stay, and the settings `factors` and `links` reach every table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.hidden_factors import DESIGNS, judged, simulated
from torchsparse_ts.estimation.linearised import Linearised
from torchsparse_ts.links.factors import HiddenFactors


def pairs(table):
    return set(map(tuple, table.query("significant")[["source", "target"]].to_numpy()))


@pytest.mark.parametrize("design", ["10 of 13", "7 of 7", "5 of 20", "slow"])
def test_one_factor_makes_no_links(design, rng):
    x, truth = simulated(rng, **DESIGNS[design])
    model = ts.Autoregression(2).fit(x)
    figures = judged(model, truth)
    assert figures["graph", "false"] <= 1
    assert figures["granger", "false"] <= 1
    assert model.summary().facts["Hidden factors"].startswith("1 ")


@pytest.mark.parametrize("design", ["chain", "star"])
def test_a_tree_of_edges_is_no_factor(design, rng):
    x, truth = simulated(rng, **DESIGNS[design])
    model = ts.Autoregression(2).fit(x)
    assert judged(model, truth)["graph", "true"] == truth.sum()
    assert "Hidden factors" not in model.summary().facts


def test_the_scores_follow_the_factors_in_any_units(rng):
    factors = rng.normal(size=(2, 2000))
    loadings = np.repeat(np.eye(2), 6, 0)
    surprises = (loadings @ factors + rng.normal(size=(12, 2000))) * 10 ** rng.uniform(-3, 3, (12, 1))
    found = HiddenFactors.of(torch.from_numpy(surprises))
    assert found.shares.tolist() == [1, 1]
    unexplained = np.linalg.lstsq((found.weights.numpy() @ surprises).T, factors.T)[1] / 2000
    np.testing.assert_allclose(unexplained, 1 / 7, atol=0.02)  # the least that six noisy measures can leave


def test_a_panel_of_more_series_than_rows_shows_its_factor_and_noise_shows_none(rng):
    noise = rng.normal(size=(150, 100))
    assert len(HiddenFactors.of(torch.from_numpy(noise)).shares) == 0
    assert len(HiddenFactors.of(torch.from_numpy(noise + rng.normal(size=100))).shares) == 1


def test_a_ridge_has_its_closed_form(rng):
    X, y, ridge = rng.normal(size=(3, 50)), rng.normal(size=50), np.array([0, 0.5, 3])
    columns, response = torch.from_numpy(X), torch.from_numpy(y)
    ones = torch.ones_like(response)
    model = Linearised.of(columns, response, ones)
    fit = Linearised(model.slopes, response, ones, ones, ridge=torch.from_numpy(ridge)).regress()
    np.testing.assert_allclose(fit.coef, np.linalg.solve(X @ X.T * (1 + np.diag(ridge)), X @ y))


@pytest.mark.parametrize("count", [None, 2])
def test_a_number_of_factors_is_fitted_tested_and_saved(count, rng, tmp_path):
    x, _ = simulated(rng, **DESIGNS["slow"])
    model = ts.Autoregression(2, factors=count).fit(x)
    assert (model.background_["kind"] == "factor").sum() == (count or 0)
    assert model.summary().facts.get("Hidden factors", "0")[0] == str(count or 0)
    assert (len(pairs(model.granger())) > 3) == (count is None)
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model").granger(), model.granger())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factors": 3}, "at most 2"),
        ({"factors": -1}, "a number of factors"),
        ({"factors": 1, "links": False}, "Factors link all series"),
    ],
)
def test_impossible_factors_are_refused(settings, message, rng):
    with pytest.raises(ValueError, match=message):
        ts.Autoregression(1, **settings).fit(rng.normal(size=(100, 4)))


def test_a_forbidden_link_is_in_no_table(rng, tmp_path):
    x = rng.laplace(size=(600, 3))
    x[:, 2] += 0.7 * x[:, 1]
    x[1:, 1:] += 0.5 * x[:-1, :1]
    table = pd.DataFrame(x, columns=list("abc"))
    ts.Autoregression(2, links={"b": ["a", "c"]}).fit(table).save(tmp_path / "model")
    model = ts.load(tmp_path / "model")
    assert not model.coef_[:, 2, :2].any()
    for listing in model.granger(), model.graph(), model.edges(fdr=None).query("source != target"):
        assert set(listing["target"]) == {"b"}
    assert pairs(model.graph()) == {("a", "b"), ("c", "b")}


def test_a_total_is_the_effect_of_its_parts(rng):
    table = pd.DataFrame(lfilter([1], [1, -0.5], rng.normal(size=(600, 3)), axis=0), columns=list("abc"))
    graph = ts.Autoregression(2).fit(table.assign(total=table.sum(axis=1))).graph(0.01)
    assert pairs(graph) == {(part, "total") for part in "abc"}


def test_a_link_into_rare_alarms_is_found(rng):
    x = lfilter([1], [1, -0.6], rng.normal(size=600))
    alarm = rng.random(600) < 1 / (1 + np.exp(3 - 1.2 * np.roll(x, 1)))
    plain = sm.OLS(alarm[1:] * 1.0, sm.add_constant(np.c_[x, alarm][:-1])).fit(cov_type="HC3")
    found = ts.Autoregression(1).fit(np.c_[x, alarm]).granger()["statistic"][0]
    assert found > plain.tvalues[1] ** 2 / 4
