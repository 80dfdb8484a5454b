"""Each script on the two-step estimator, at a tiny size."""

import argparse
import sys
import time
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from statsmodels.tsa.ar_model import ar_select_order

import torchsparse_ts as ts
from experiments import ablation, common, messy_data, rates, real_data
from experiments.benchmarks import drifts, fits, scaling, separate, solver, tables
from experiments.benchmarks import hawkes as hawkes_speed
from experiments.two_step import (
    background,
    combination,
    coupled,
    diffusions,
    districts,
    efficiency,
    events,
    forecasts,
    granger,
    hawkes,
    network,
    nonlinear,
    paper_tables,
    real_logs,
    spurious,
)
from experiments.two_step.royston import royston

TINY = ("--replications", 2)
PAUSE = 0.05


def slowed(function):
    return lambda *arguments, **options: time.sleep(PAUSE) or function(*arguments, **options)


def test_efficiency(run):
    row = run(efficiency, "efficiency", *TINY).loc["overdispersed"]
    assert row["weighted"] < row["unweighted"]


def test_nonlinear(run):
    assert (run(nonlinear, "nonlinear", *TINY)["feasible"] == 1).all()


def test_paper_tables(run, tmp_path):
    table = run(paper_tables, "paper_tables", *TINY, "--cases", 1)
    assert table["method"].tolist() == ["printed", "recipe", "default", "LassoCV", "BIC"] * 2
    assert (table["final ℓ2"] < 0.2).all()
    assert (tmp_path / "paper_tables.png").exists()


def test_order_by_bic_is_statsmodels(generator):
    x = ts.simulate.inar([0.3, 0.2, 0.1], 1.0, 600, generator=generator)
    features, response = ts.lagged(x, 8)
    expected = ar_select_order(x.numpy(), 8).ar_lags
    assert (paper_tables.order_by_bic(features.flip(-1), response).nonzero()[:, 0] + 1).tolist() == expected


def test_royston_holds_its_level_and_sees_skewness(rng):
    mixing = np.linalg.cholesky(0.5 + 0.5 * np.eye(4)).T
    assert 0.02 < np.mean([royston(rng.normal(size=(100, 4)) @ mixing) < 0.05 for _ in range(400)]) < 0.09
    assert royston(rng.exponential(size=(100, 4))) < 1e-6


def test_rates(run):
    table = run(rates, "rates", *TINY, "--rows", 4000, "--columns")
    assert table.loc[4000, "first step"] < table.loc[1000, "first step"]


def test_network(run):
    assert run(network, "network", *TINY, "--series", 8).loc["min", "found"] > 0.9


def test_hawkes(run):
    ratios = run(hawkes, "hawkes", "--replications", 1, "--events", 500)["ratio"]
    assert ratios.iloc[0] == ratios.iloc[1] == pytest.approx(0.6, abs=0.15)


def test_diffusions(run):
    table = run(diffusions, "ou", "--replications", 1, "--well-rows", 500)
    assert table["z mean"].iloc[-1] > 2 > abs(table["z mean"].iloc[-2])


def test_forecasts(run):
    assert (run(forecasts, "forecasts", "--replications", 1)["1 step"] >= 0.7).all()


def test_real_data(run, tmp_path, generator):
    counts = ts.simulate.inar([0.5], 20.0, 150, generator=generator).long().numpy()
    table = pd.DataFrame({"cases": counts}, pd.date_range("2020-01-06", periods=150, freq="7D", name="date"))
    table.to_csv(path := tmp_path / "campylobacter_weekly.csv")
    errors = run(real_data, "real_data", "--no-births", "--data", tmp_path)
    assert errors["last value"].iloc[1] == pytest.approx(np.sqrt(np.mean(np.diff(counts)[-30:] ** 2)))
    table.to_csv(path, sep=";")
    with pytest.raises(SystemExit, match="--sep"):
        real_data.main(["--no-births", "--data", str(tmp_path)])


def test_the_solver_benchmark_times_both_sides_and_refuses_answers_that_differ(run, monkeypatch):
    options = *TINY, "--workloads", "lags", "--repeats", 1
    monkeypatch.setattr(ts, "dantzig_path", slowed(ts.dantzig_path))
    row = run(solver, "solver", *options).loc["lags"]
    assert row["seconds"] >= PAUSE
    assert row["HiGHS"] > 0
    peer = solver.peer
    monkeypatch.setattr(solver, "peer", lambda *arguments: 1.001 * peer(*arguments))
    with pytest.raises(AssertionError, match="Not equal"):
        run(solver, "solver", *options)


def test_the_fit_benchmark_gives_the_peer_every_target(run, monkeypatch):
    shapes = []
    monkeypatch.setattr(fits.LassoCV, "fit", lambda _, X, y: shapes.append(X.shape))
    assert len(run(fits, "fits", *TINY, "--series", 4, "--repeats", 1)) == 5
    assert shapes == [(1000, 4)] * 16


def test_granger(run):
    table = run(granger, "granger", *TINY)
    assert table.loc["spread", "size"] < 0.1 < 0.7 < table.loc["spread", "VAR power"]
    assert np.isnan(table.loc["wide", "VAR power"])


def test_the_full_var_is_least_squares(generator):
    path = granger.spread(20, 200, False, generator)[0][:, :3]
    lags = np.hstack([path[4 - lag : -lag] for lag in range(1, 5)])
    expected = sm.OLS(path[4:, 1], sm.add_constant(lags)).fit().f_test(np.eye(13)[1::3]).pvalue
    assert granger.full_var(path)[1, 0] == pytest.approx(expected)


def test_spurious(run):
    table = run(spurious, "spurious", *TINY)
    assert table.loc["cointegrated", "true terms found"] == table.loc["random walks", "with hc3"] == 1


def test_messy_data(run):
    table = run(messy_data, "messy_data", *TINY)
    assert table.loc["5% missing, F1", "messy"] > 0.9
    assert table.loc["one error, panel", "cells removed"] == 1


def test_background(run):
    table = run(background, "background", *TINY, "--designs", "season4", "walk")
    assert table.loc["season4", "false terms without"] > 5 > table.loc["season4", "false terms"]
    assert table.loc["walk", "any background"] == 0


def test_coupled_systems_districts_and_combinations(run):
    row = run(coupled, "coupled", "--replications", 1, "--designs", "lorenz-sde0.01").iloc[0]
    np.testing.assert_allclose(row.filter(like="truth"), 1, atol=0.05)
    assert run(districts, "districts", *TINY).loc["ring", "F1"] > 0.7
    assert run(combination, "combination", *TINY, "--designs", "responses").loc["responses", "step 1"] > 0.8


def test_events_and_their_benchmark(run):
    assert run(events, "events", *TINY, "--designs", "weak").loc["weak", "found"] > 0.85
    table = run(hawkes_speed, "hawkes_speed", "--replications", 1, "--marks", 3, "--events", 1000)
    assert table["F1"].iloc[0] == 1


def test_drift_benchmark(run):
    table = run(drifts, "drifts", "--replications", 1, "--cases", "ricker")
    assert table.loc["ricker", ["F1", "peer's F1"]].min() > 0.7


def test_stretches_of_a_poisson_log_are_unrelated(rng):
    assert real_logs.size_on_stretches(np.sort(rng.uniform(0, 700, 5000)), 1.0, rng) < 0.15


@pytest.mark.parametrize("rule", ablation.RULES)
def test_each_rule_of_the_ablation_is_switched_off_by_another_value(rule):
    name, replacement = ablation.RULES[rule]
    assert resolve_name(f"torchsparse_ts.{name}") != replacement


def test_table_benchmark(run):
    assert set(tables.TABLES) < set(run(tables, "tables", "--series", 4).index)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_scaling_benchmark(run):
    assert 0 < run(scaling, "scaling", "--work", "steps", "--sizes", 20_000)["extra GB"].item() < 1


def test_a_users_text_stays_text_in_saved_tables(tmp_path):
    table = pd.DataFrame({"name": ["=1+1", "<b>a|b</b>"], "value": [-1.0, 2.0]})
    common.report(table, "text", argparse.Namespace(out=tmp_path, device=torch.device("cpu"), seed=0))
    assert "'=1+1,-1.0" in (tmp_path / "text.csv").read_text()
    assert r"&lt;b&gt;a\|b" in (tmp_path / "text.md").read_text()


def test_separate_series_are_forecast_as_well_as_by_a_loop(run):
    table = run(separate, "separate", "--count", 12, "--series")
    assert table.loc["links=False", "MASE"] < 1.05 * table.loc["a loop", "MASE"]
