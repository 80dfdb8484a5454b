"""The scoreboard, and the references behind its figures."""

import time

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.api import VAR
from statsmodels.tsa.ar_model import AutoReg

import torchsparse_ts as ts
from experiments import drift_designs
from experiments.scoreboard import competitions, graphs, one_step, tables, trials, unrelated
from experiments.scoreboard.__main__ import main


def test_a_run_prints_one_table_and_can_be_compared(tmp_path, capsys, rng):
    (tmp_path / "graphs").mkdir()
    x = rng.normal(size=(1, 300, 3))
    x[0, 1:, 2] += x[0, :-1, 0]
    np.savez(tmp_path / "graphs" / "tiny.npz", lags=1, x_a=x, g_a=np.eye(3, k=-2, dtype=bool))
    out = str(tmp_path / "out")
    main(
        [
            str(tmp_path),
            "--parts",
            "graphs",
            "one-step",
            "--cases",
            "tiny",
            "sun",
            "--no-peers",
            "--jobs",
            "1",
            "--out",
            out,
        ]
    )
    table = pd.read_csv(f"{out}/scoreboard.csv", index_col=[0, 1, 2])["ours"]
    assert table["graphs", "tiny", "AUROC"] == 1
    assert 0.8 < table["one-step", "sunspots", "error / baseline"] < 1.1
    capsys.readouterr()
    main(["--compare", out, out])
    assert "AUROC" in (shown := capsys.readouterr().out)
    assert "yes" not in shown


def test_a_trial_past_its_cap_or_with_an_error_forfeits():
    for work in (lambda: time.sleep(30), lambda: 1 / 0):
        assert trials.attempt(trials.Trial("x", work, forfeit={"good": 0}), 0.05) == {
            "good": 0,
            "unfinished": 1,
        }


def test_a_comparison_pairs_its_trials(rng):
    before = pd.DataFrame({"part": "p", "case": "c", "method": "ours", "number": range(30), "figure": "F1"})
    before["value"] = rng.normal(size=30)
    after = before.assign(value=before["value"] + rng.normal(0.1, 0.01, 30))
    assert tables.comparison(before, after)["beyond noise"].tolist() == ["yes"]


def test_the_baseline_and_the_var_are_statsmodels(rng):
    values = ts.datasets.load_sunspots().to_numpy()
    errors = AutoReg(values[:247], 12).fit().apply(values).resid[-62:]
    assert one_step.baseline(values[:, None], 12, 247) == pytest.approx(np.sqrt(np.mean(errors**2)))
    x = rng.normal(size=(200, 3))
    expected = VAR(x).fit(2).test_causality(2, 0).test_statistic
    assert graphs.var_f_tests(x[None], 2)[0][2, 0] == pytest.approx(expected)


def test_the_scores_of_a_contest():
    contest = competitions.Contest("yearly", np.array([0.0, 2, 4]), np.array([6.0, 9]))
    scores = competitions.judged(lambda _: np.array([[6.0, 7], [5, 6], [7, 8]]), contest)
    assert scores == pytest.approx({"MASE": 0.5, "coverage": 0.5, "interval score": (2 + 42) / 2 / 2})


def test_planted_links_are_found_in_white_noise(rng):
    scores = unrelated.judged(unrelated.panel_of(rng.normal(size=(6000, 1)), 500, rng))
    assert scores["power"] == 1
    assert scores["false links"] <= 1


@pytest.mark.parametrize("name", ["lstar", "expar", "hill", "sir"])
def test_a_designs_mean_leaves_only_noise(name, rng):
    design = drift_designs.SHAPED[name](rng)
    assert abs(np.corrcoef(design.mean, design.response - design.mean)[0, 1]) < 0.15
