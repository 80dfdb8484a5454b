"""The exact likelihood, and what rests on it: varying baselines, sizes, signs and tests of whole kernels."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import torchsparse_ts as ts
from experiments.two_step import events
from torchsparse_ts.estimation.events.record import Record


def test_sums_and_their_integral_are_the_bins_written_out(rng):
    bins, marks, weights = np.sort(rng.integers(0, 200, 90)), rng.integers(0, 2, 90), rng.uniform(0.5, 2, 90)
    record = Record(bins, marks, weights, np.array([[20, 90], [95, 200]]), np.array([0, 1, 3, 8, 16]), 0.1, 2)
    lags = (at := rng.permutation(np.r_[20:90, 95:200]))[:, None] - bins
    inside = (lags[:, None] > record.edges[:-1, None]) & (lags[:, None] <= record.edges[1:, None])
    expected = inside @ (weights[:, None] * np.eye(2)[marks])
    np.testing.assert_allclose(record.sums(at), expected, atol=1e-5)
    np.testing.assert_allclose(record.exposure, 0.1 * expected.sum(0))


def test_the_fit_maximises_the_likelihood_and_its_errors_invert_the_curvature(generator):
    times = ts.simulate.hawkes(0.5, [0.3, 0.3], 600.0, blocks=[0, 1, 3], generator=generator)[0].numpy()
    model = ts.Hawkes(3, blocks=[1], keep="own", deterministic=None).fit(times, end=600, start=0)
    lags, left = times[:, None] - times, 600 - times
    rows = np.column_stack(
        [((lags > 0) & (lags <= 1)).sum(1), ((lags > 1) & (lags <= 3)).sum(1), 0 * times + 1]
    )
    totals = np.array([left.clip(0, 1).sum(), (left - 1).clip(0, 2).sum(), 600])
    best = optimize.root(lambda theta: (1 / (rows @ theta)) @ rows - totals, [0.3, 0.15, 0.5]).x
    np.testing.assert_allclose([*model.coef_.ravel(), *model.baseline_], best, rtol=1e-3)
    information = (rows.T / (rows @ best) ** 2) @ rows
    errors = np.sqrt(np.linalg.inv(information).diagonal())
    np.testing.assert_allclose(model.conf_int().diff(axis=1)["upper"] / 3.92, errors, rtol=2e-3)


def test_links_are_tested_by_whole_kernels(rng):
    model = ts.Hawkes(8).fit(*events.ring(6, 6000, rng))
    tests, truth = model.granger(), events.ring_matrix(6)
    true = truth[tests["target"], tests["source"]] > 0
    assert tests["significant"].tolist() == true.tolist()
    assert stats.kstest(tests["p_value"][~true], "uniform", alternative="greater").pvalue > 0.01
    np.testing.assert_allclose(model.branching_matrix_, truth, atol=0.12)
    assert ((model.dantzig_coef_.any(0)) >= (truth == 0.25)).all()
    assert ts.Hawkes(8, bin_width=1.0).fit(*events.ring(3, 3000, rng)).granger()["significant"].sum() == 3


@pytest.mark.parametrize("design", ["daily", "office", "drifting"])
def test_a_varying_rate_is_no_excitation(design, rng):
    assert events.STUDIES[design](rng)["ratio"] < 0.05


def test_opening_hours_follow_the_local_clock_into_forecasts(rng):
    days = events.thinned(*events.STUDIES["office"].args[:3], rng)
    times = (pd.Timestamp("2021-03-01") + pd.to_timedelta(days, unit="D")).tz_localize("Europe/London")
    model = ts.Hawkes("1h").fit(times, end=pd.Timestamp("2021-04-30", tz="Europe/London"))
    assert model.background_["period"].tolist() == [1]
    assert model.baseline_.item() == pytest.approx(100, rel=0.06)
    np.testing.assert_allclose(model.forecast(6, dt="4h")["mean"], [0, 0, 12.5, 16.7, 4.2, 0], atol=1.5)
    assert model.diagnostics().tests["uniform_p"].item() > 0.01
    assert len(model.kernels()) == len(model.edges()) == 0


def test_coal_disasters_declined():
    model = ts.Hawkes(10).fit(ts.datasets.load_coal())
    (shift,) = model.background_.itertuples()
    assert 1885 < shift.time < 1895
    assert model.branching_matrix_.item() < 0.2
    assert model.forecast(1, dt=10)["mean"].item() == pytest.approx(9.3, abs=1.5)


def test_covariates_and_named_seasons(rng):
    exog = pd.Series(rng.integers(2, size=300), np.arange(300.0), name="sale")
    times = events.thinned(
        lambda t: 6 + 4 * exog.to_numpy()[t.astype(int)] + 3 * np.cos(2 * np.pi * t / 2), 13, 300, rng
    )
    model = ts.Hawkes(0.1, deterministic=[(2, 1)]).fit(times, exog=exog, start=0, end=300)
    np.testing.assert_allclose(model.exog_coef_, [4, 3, 0], atol=0.7)
    assert model.summary().table.index[0] == "sale"
    off, on = (model.forecast(1, dt=10, exog=pd.Series([value], [300.0]))["mean"].item() for value in (0, 1))
    assert on - off == pytest.approx(10 * model.exog_coef_[0], rel=0.05)
    with pytest.raises(ValueError, match="exog starts at 5"):
        ts.Hawkes(0.1).fit(times, exog=exog[5.0:])
    with pytest.raises(ValueError, match="need the default fit"):
        ts.Hawkes(0.1, bin_width=0.05).fit(times, exog=exog)


def test_larger_events_trigger_more(rng):
    times, sizes = events.sized(rng)
    model = ts.Hawkes(8).fit(times, sizes=sizes, end=1500)
    lower, upper = model.summary().table.loc["size effect", ["lower", "upper"]]
    assert 0.5 < lower < 1 < upper < 1.5
    gain = model.score(times, sizes=sizes, end=1500) - ts.Hawkes(8).fit(times, end=1500).score(
        times, end=1500
    )
    assert 2 * gain * model.n_events_ > 10  # the likelihood ratio
    other = ts.Hawkes(8).fit(times, sizes=100 + 10 * sizes, end=1500)
    assert 10 * other.size_effect_ == pytest.approx(model.size_effect_)
    path = model.simulate(20_000, random_state=0)
    assert ts.Hawkes(8).fit(path["time"], sizes=path["size"]).size_effect_ == pytest.approx(
        model.size_effect_, abs=0.1
    )
    with pytest.raises(ValueError, match="pass sizes"):
        model.score(times)
    with pytest.warns(UserWarning, match="sizes="):
        ts.Hawkes(8).fit(times, sizes.clip(0, 0.3).round(1))


def test_inhibition(rng):
    data = events.inhibited(rng)
    model = ts.Hawkes(8, signed=True).fit(*data)
    assert model.edges()[["source", "target"]].to_numpy().tolist() == [[0, 1]]
    assert model.edges()["upper"].item() < 0
    assert not ts.Hawkes(8).fit(*data).coef_.any()
    path = model.simulate(6000, random_state=0)
    again = ts.Hawkes(8, signed=True).fit(path["time"], path["mark"])
    np.testing.assert_allclose(again.branching_matrix_, model.branching_matrix_, atol=0.1)
    np.testing.assert_allclose(model.forecast(1, dt=40, n_paths=300)["mean"], 20, rtol=0.08)


def test_a_rate_that_is_silenced_is_never_negative(rng):
    times = (0.5 + rng.exponential(1, 1500)).cumsum()
    model, grid = ts.Hawkes(2, signed=True).fit(times), np.linspace(100, 200, 50_001)
    rates = model.intensity(grid)
    assert 0 < rates.min() < 0.01
    assert rates.median() == pytest.approx(1, abs=0.15)
    inside = times[(times >= 100) & (times < 200)]
    expected = (np.log(model.intensity(inside)).sum() - integrate.trapezoid(rates, grid)) / len(inside)
    assert model.score(times, start=100, end=200) == pytest.approx(expected, abs=0.005)


@pytest.mark.filterwarnings("error")
def test_rounded_times_give_both_ends(rng):
    found = events.rounded(rng)
    assert found["ratio"] == pytest.approx(0.3, abs=0.1)
    assert found["with the excess"] == pytest.approx(0.6, abs=0.08)


def test_excitation_beyond_the_longest_lag_is_noted(generator):
    times = ts.simulate.hawkes(0.5, 0.6, 3000.0, generator=generator)[0]
    assert ["beyond max_lag" in "".join(ts.Hawkes(lag).fit(times).summary().notes) for lag in (0.5, 8)] == [
        True,
        False,
    ]


def test_a_text_covariate_and_forecasts_by_the_day(rng):
    days = pd.date_range("2011-01-01", periods=200)
    weather = pd.Series(rng.choice(["dry", "wet"], 200, p=[0.7, 0.3]), days, name="weather")
    times = days.repeat(rng.poisson(np.where(weather == "wet", 15, 5)))
    times += pd.to_timedelta(rng.uniform(size=len(times)), "D")
    model = ts.Hawkes("1D").fit(times, exog=weather, end="2011-07-20")
    assert model.exog_coef_.item() == pytest.approx(10, rel=0.15)
    ahead = model.forecast(2, dt="1D", exog=pd.Series("wet", [pd.Timestamp("2011-07-20")], name="weather"))
    assert ahead.index.tolist() == [pd.Timestamp("2011-07-21"), pd.Timestamp("2011-07-22")]
    np.testing.assert_allclose(ahead["mean"], 15, rtol=0.15)
    with pytest.raises(ValueError, match="Months and years vary"):
        model.forecast(2, dt="1MS")


def test_a_short_history_and_lags_of_zero(generator):
    start, days = pd.Timestamp("2020-01-01"), ts.simulate.hawkes(0.5, 0.6, 1000.0, generator=generator)[0]
    model = ts.Hawkes("4D", blocks=["0D", "1D"]).fit(start + pd.to_timedelta(days.numpy(), unit="D"))
    heights = model.kernel(pd.to_timedelta([0, 0.5], unit="D")).ravel()
    rates = [model.intensity(["2020-01-01 12:00"], pd.DatetimeIndex(past)).item() for past in ([], [start])]
    np.testing.assert_allclose(rates, model.baseline_ + np.array([0, heights[1]]))


@pytest.mark.parametrize("signed", [False, True])
def test_input_that_all_marks_share_is_no_network(signed, rng, tmp_path):
    times, marks = events.common_input(rng)
    model = ts.Hawkes(8, signed=signed).fit(times, marks)
    assert model.background_["kind"].tolist() == ["common input"]
    links = model.edges().query("source != target")
    assert len(links) <= 4
    assert links.set_index(["source", "target"]).loc[(0, 1), "estimate"] == pytest.approx(0.3, abs=0.1)
    assert model.granger()["significant"].sum() <= 6
    np.testing.assert_array_equal(model.kernel(model.blocks_[1:]), model.coef_)
    # At the likelihood's maximum, the intensity integrates to each mark's count.
    mean = model.intensity(np.linspace(0, 8000, 200_000)).mean()
    np.testing.assert_allclose(8000 * mean, np.bincount(marks), rtol=0.01)
    model.save(tmp_path / "model")
    assert repr(ts.load(tmp_path / "model").summary()) == repr(model.summary())


def test_many_marks_with_no_common_input_keep_their_baselines(rng):
    model = ts.Hawkes(8).fit(*events.ring(12, 10_000, rng))
    assert model.background_.empty
    assert model.baseline_.mean() == pytest.approx(0.2, abs=0.02)
    assert model.spectral_radius_ == pytest.approx(0.55, abs=0.04)
