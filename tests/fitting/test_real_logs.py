"""Event logs and district counts as they come."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import torchsparse_ts as ts


def test_busy_and_quiet_realisations_are_no_excitation(rng, tmp_path):
    runs = [
        np.sort(rng.uniform(0, 100, 1 + rng.poisson(100 * rate))) for rate in rng.lognormal(-0.5, 0.7, 60)
    ]
    model = ts.Hawkes(5).fit(runs, start=0, end=100)
    assert model.branching_matrix_.item() < 0.1
    assert model.background_["kind"].tolist() == ["run levels"]
    assert model.baseline_.item() == pytest.approx(sum(map(len, runs)) / 6000, rel=0.1)
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model").summary().table, model.summary().table)


def test_realisations_that_are_alike_keep_one_level(generator):
    runs = ts.simulate.hawkes(1.0, 0.5, 100, decay=8.0, batch=(30,), generator=generator)[0]
    model = ts.Hawkes(1).fit(runs, start=0, end=100)
    assert model.background_.empty
    assert model.branching_matrix_.item() == pytest.approx(0.5, abs=0.06)


def test_an_outage_is_listed_and_is_no_excitation(rng):
    times = np.sort(rng.uniform(0, 1000, 5000))
    assert ts.Hawkes(5).fit(times).background_.empty
    model = ts.Hawkes(5).fit(times[(times < 400) | (times > 430)])
    assert model.branching_matrix_.item() < 0.1
    kind, time, size = model.background_.loc[0, ["kind", "time", "size"]]
    assert (kind, time, size) == ("outage", pytest.approx(400, abs=1), pytest.approx(30, abs=1.5))


def test_stamps_in_whole_seconds_cost_no_more_cells(rng):
    days = rng.uniform(0, 2000, 30_000)
    days = days[rng.random(len(days)) < (1 + np.sin(2 * np.pi * days) ** 9) / 2]
    model = ts.Hawkes("6h").fit(pd.Timestamp("2020") + pd.to_timedelta(days, "D").floor("s"))
    assert model.background_["period"].tolist() == [1]
    assert len(model._result.fit.problem.cells.time) < 500_000


def test_short_realisations_need_their_window(rng):
    runs = [np.sort(rng.uniform(0, 20, 6)) for _ in range(50)]
    with pytest.raises(ValueError, match="Pass start and end"):
        ts.Hawkes(1).fit(runs)


def test_marks_that_differ_in_spelling_are_named(rng):
    marks = rng.choice([" return ", "RETURN", "sale"], 300)
    with pytest.warns(UserWarning, match="' return ', 'RETURN' differ only"):
        ts.Hawkes(1).fit(rng.uniform(0, 300, 300), marks)


def test_a_rare_mark_gets_no_wild_estimate(rng):
    times = np.append(rng.uniform(0, 1000, 2000), [100.0, 100.02, 100.3, 700.0])
    model = ts.Hawkes(1).fit(times, ["common"] * 2000 + ["rare"] * 4)
    intervals = model.conf_int()
    assert (intervals.sum(axis=1) / 2).abs().max() < 1e3
    assert model.edges().query("source != target").empty


def test_a_change_in_all_series_does_not_land_on_a_covariate_of_some(rng):
    after = np.arange(60)[:, None] >= 40
    treated = pd.DataFrame(1.0 * after * (np.arange(30) < 8))
    counts = pd.DataFrame(rng.poisson(40 * np.exp(-0.7 * after - 0.3 * treated)))
    model = ts.INAR(1, shared=True, deterministic=None).fit(counts, {"treated": treated})
    row = model.summary().table.loc[("(all)", "treated")]
    assert row["estimate"] == pytest.approx(-0.3, abs=3 * row["stderr"])
    assert row["stderr"] < 0.06


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_shift_leaves_the_shared_lags_alone(seed):
    x = lfilter([1], [1, -0.5], np.random.default_rng(seed).normal(size=(200, 10)), axis=0)
    x[120:] += 6
    assert ts.Autoregression(2, shared=True).fit(x).spectral_radius_ == pytest.approx(0.5, abs=0.15)


def test_an_exposure_may_lack_what_the_counts_lack(rng):
    counts, exposure = pd.DataFrame(rng.poisson(5.0, (50, 4))), pd.DataFrame(np.ones((50, 4)))
    counts.iloc[:10, 0] = np.nan
    whole = ts.INAR(1, shared=True).fit(counts, exposure=exposure)
    exposure.iloc[:10, 0] = [0, np.nan] * 5
    lacking = ts.INAR(1, shared=True).fit(counts, exposure=exposure)
    pd.testing.assert_series_equal(lacking.shared_coef_, whole.shared_coef_)
    exposure.iloc[20, 1] = 0
    with pytest.raises(ValueError, match="wherever there is a count"):
        ts.INAR(1, shared=True).fit(counts, exposure=exposure)


def test_the_outage_of_one_mark_is_listed_and_is_no_excitation(rng, tmp_path):
    times = rng.uniform(0, 1000, 9000)
    marks = rng.integers(3, size=9000)
    kept = (marks != 1) | (times < 400) | (times > 430)
    model = ts.Hawkes(5).fit(times[kept], marks[kept])
    assert model.branching_matrix_.max() < 0.1
    kind, time, size, series = model.background_.loc[0, ["kind", "time", "size", "series"]]
    assert (kind, time, size, series) == ("outage", pytest.approx(400, abs=2), pytest.approx(30, abs=3), (1,))
    model.save(tmp_path / "model")
    assert ts.load(tmp_path / "model").summary().facts["Outage"] == model.summary().facts["Outage"]


def test_a_timetable_is_refused_with_its_remedy(rng):
    minutes = np.sort(rng.choice(np.arange(360, 1380), 60, replace=False))
    due = pd.Timestamp("2020") + pd.to_timedelta((1440 * np.arange(100)[:, None] + minutes).ravel(), "min")
    with pytest.raises(ValueError, match=r"timetable.*Round"):
        ts.Hawkes("1h").fit(due + pd.to_timedelta(rng.exponential(20, len(due)), "s"))


def test_the_effect_of_an_intervention_is_that_of_two_way_least_squares(rng):
    treated = 1.0 * np.outer(np.arange(40) >= 25, np.arange(12) < 5)
    x = lfilter([1], [1, -0.6], rng.normal(size=(40, 12)), axis=0) + rng.normal(size=(40, 1)) + treated
    found = ts.Autoregression(1, shared=True).fit(pd.DataFrame(x), {"dose": pd.DataFrame(treated)}).effects()
    levels = np.c_[np.eye(39).repeat(12, 0), np.tile(np.eye(12)[:, 1:], (39, 1))]
    clusters = {"groups": np.tile(np.arange(12), 39), "use_correction": False}
    peer = sm.OLS(x[1:].ravel(), np.c_[treated[1:].ravel(), levels]).fit("pinv", "cluster", clusters)
    assert found.loc["dose", "estimate"] == pytest.approx(peer.params[0])
    assert 1 < found.loc["dose", "stderr"] / peer.bse[0] < 1.3


def test_a_rate_ratio_is_found_through_a_common_decline(rng):
    treated = pd.DataFrame(1.0 * np.outer(np.arange(60) >= 40, np.arange(30) < 8))
    counts = pd.DataFrame(rng.poisson(40 * np.exp(-np.arange(60)[:, None] / 40 - 0.7 * treated)))
    model = ts.INAR(1, shared=True).fit(counts, {"treated": treated})
    assert model.effects().loc["treated", "estimate"] == pytest.approx(-0.7, abs=0.1)
    assert "Rate ratio of treated" in model.summary().facts
