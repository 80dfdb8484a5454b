"""Each row of a table comes from one refit, and Granger tests from one for each pair."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.two_step import granger
from tests.estimators import COUNTS, fitted
from torchsparse_ts.estimation import design_fit as fit_module
from torchsparse_ts.report.edges import discoveries


@pytest.mark.parametrize("name", ["regressor", "autoregression", "inar", "hawkes", "diffusion"])
def test_a_row_agrees_with_itself(name):
    model = fitted(name)
    tables = [model.summary().table]
    tables += (
        [model.edges(), model.kernels()] if name == "hawkes" else [model.edges()] if name == "inar" else []
    )
    for table in tables:
        assert list(table.columns[-6:]) == ["coef", "estimate", "stderr", "lower", "upper", "p_value"]
        bounds = stats.norm.interval(0.95, table["estimate"], table["stderr"])
        np.testing.assert_allclose(table[["lower", "upper"]].T, bounds)
        np.testing.assert_allclose(
            table["p_value"], 2 * stats.norm.sf(abs(table["estimate"] / table["stderr"]))
        )


def test_the_summary_says_when_omitted_terms_matter(rng):
    common = rng.normal(size=(4000, 1))
    X = common + 0.5 * rng.normal(size=(4000, 12))
    y = X[:, 0] + 0.05 * X[:, 1:].sum(1) + rng.normal(size=4000)
    short, whole = (ts.TwoStepRegressor(threshold=size, lam=0.0).fit(X, y).summary() for size in (0.5, 0.0))
    row = short.table.loc["x0"]
    assert row["lower"] < 1 < row["upper"] < row["coef"]
    assert ["matter jointly" in " ".join(summary.notes) for summary in (short, whole)] == [True, False]


def test_edges_control_false_discoveries_unless_told_not_to(rng):
    model = ts.Autoregression(1, lam=0.05, threshold=0.0).fit(rng.normal(size=(200, 8)))
    assert len(model.edges(fdr=None)) == model.support_.sum() > 10
    assert model.edges().empty
    ax = ts.plot.network(model)
    assert ax.get_legend().get_title().get_text() == "No link passes its test"
    assert len(ax.texts) == 8


@pytest.mark.parametrize("seed", range(5))
def test_discoveries_are_those_of_benjamini_and_hochberg(seed):
    p_values = np.random.default_rng(seed).random(40) ** 3
    expected = stats.false_discovery_control(np.append(p_values, np.ones(10)))[:40] <= 0.1
    np.testing.assert_array_equal(discoveries(pd.Series(p_values), 50, 0.1), expected)


def test_granger_finds_links_that_are_too_spread_out_to_be_selected(generator):
    path, links = granger.spread(20, 500, False, generator)
    model = ts.Autoregression(4).fit(path)
    tests = model.granger()
    true = links[tests["target"], tests["source"]]
    assert (tests["p_value"][true] < 0.05).sum() > model.support_.any(0)[links].sum()
    assert tests["significant"][~true].sum() <= 2


def test_an_interaction_counts_for_both_its_series(rng):
    panel = pd.DataFrame(rng.normal(size=(600, 4)), columns=list("abcd"))
    panel["c"] += 0.6 * (panel["a"] * panel["b"]).shift(1, fill_value=0.0)
    tests = ts.Autoregression(1, basis=ts.Polynomial(2, interactions=True)).fit(panel).granger(fdr=0.01)
    assert tests.query("significant")[["source", "target"]].to_numpy().tolist() == [["a", "c"], ["b", "c"]]


@pytest.mark.parametrize("model", [ts.OrnsteinUhlenbeck(), ts.Diffusion(basis=ts.Polynomial(2))])
def test_granger_for_diffusions(model, generator):
    path = ts.simulate.ornstein_uhlenbeck(
        [[-1, 0, 0], [1, -1, 0], [0, 0, -1]], 2000, 0.1, generator=generator
    )
    tests = model.fit(path, dt=0.1).granger(fdr=0.01)
    assert tests.query("significant")[["source", "target"]].to_numpy().tolist() == [[0, 1]]


def test_rare_counts_and_constant_series_give_no_discoveries(rng):
    counts = np.c_[rng.poisson(0.02, size=(400, 12)), np.zeros(400)]
    tests = ts.INAR(2).fit(counts).granger()
    assert not tests["significant"].any()
    assert tests.query("source == 12 or target == 12")["p_value"].isna().all()


def test_granger_names_what_it_cannot_test():
    with pytest.raises(ValueError, match="at least two series"):
        ts.INAR(1).fit(COUNTS["a"]).granger()
    with pytest.raises(ValueError, match="no one series"):
        ts.Autoregression(1, lambda y, theta: theta[0] * y[:, 0], [0.0]).fit(COUNTS).granger()
    with pytest.raises(ValueError, match="fdr must be"):
        fitted("inar").granger(fdr=5)


def test_a_table_is_computed_once(monkeypatch):
    model = fitted("inar")
    first = model.edges(), model.granger()
    monkeypatch.setattr(fit_module, "refit_each_group", None)
    monkeypatch.setattr(fit_module, "on_all_columns", None)
    assert first[0].equals(model.edges())
    assert first[1].equals(model.granger())
    assert len(model.summary(alpha=0.1).table) == len(first[0]) + 2


def test_own_lags_are_not_lost_to_stand_ins(generator):
    assert granger.own_lags(40, generator)["own lags kept"].mean() >= 9.5


def test_a_random_walk_has_no_mean_and_nor_has_what_it_drives(rng):
    shocks = rng.normal(size=(1000, 3))
    walk = shocks[:, 0].cumsum()
    panel = np.c_[
        walk, lfilter([1], [1, -0.8], np.c_[0.2 * np.roll(walk, 1), 0 * walk] + shocks[:, 1:], axis=0)
    ][1:]
    model = ts.OrnsteinUhlenbeck().fit(panel)
    assert np.isnan(model.mean_).tolist() == [True, True, False]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_rate_of_a_random_walk_is_judged_by_dickey_and_fullers_law(rng):
    walk = rng.normal(size=500).cumsum()
    row = ts.OrnsteinUhlenbeck().fit(walk).summary().table.iloc[0]
    below = sm.tsa.adfuller(walk, 0, autolag=None)[1]
    assert row["p_value"] == pytest.approx(2 * min(below, 1 - below), abs=0.1)
    assert row["lower"] < row["estimate"] < 0 < row["upper"]
