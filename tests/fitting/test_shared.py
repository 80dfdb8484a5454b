"""Coefficients that all series share."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize, stats
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.two_step.districts import LINKS, NEIGHBOURS, SERIES, SHARED, WEEKS, network
from torchsparse_ts.estimation.variances.power_law import PowerLaw
from torchsparse_ts.linalg.draws import negative_binomial_quantile

NAMES, TIMES = [f"d{j}" for j in range(SERIES)], pd.date_range("2010-01-03", periods=WEEKS, freq="W")
W = pd.DataFrame(NEIGHBOURS, NAMES, NAMES)
CLOSED = pd.DataFrame(1.0 * (np.arange(WEEKS)[:, None] > 100 + 5 * np.arange(SERIES)), TIMES, NAMES)


@pytest.fixture(scope="module")
def case():
    counts, exposure = network(np.random.default_rng(0), -0.5 * CLOSED.to_numpy())
    counts, exposure = pd.DataFrame(counts, TIMES, NAMES), pd.Series(exposure, NAMES)
    model = ts.INAR(2, shared=True, neighbours=W).fit(counts, {"closed": CLOSED}, exposure=exposure)
    return model, counts, exposure


def test_shared_coefficients_links_and_an_intervention_are_recovered(case):
    model = case[0]
    np.testing.assert_allclose(model.shared_coef_[list(SHARED)], list(SHARED.values()), atol=0.05)
    assert model.exog_coef_ == pytest.approx([-0.5], abs=0.1)
    np.testing.assert_array_equal(model.support_[0], LINKS)
    assert set(model.edges()["source"]) == set(model.granger().nsmallest(5, "p_value")["source"])
    assert model.background_["kind"].tolist() == ["season"]
    assert model.summary().table.loc["(all)"].index.equals(model.shared_coef_.index)
    assert model.conf_int(terms=["closed", "d3 lag 1"]).shape == (1 + SERIES, 2)


def test_a_background_that_vanished_without_its_season_comes_back(rng):
    counts, season = np.zeros((WEEKS, SERIES)), np.cos(2 * np.pi * np.arange(WEEKS) / 52)
    for now in range(1, WEEKS):
        mean = 2.5 * np.exp(season[now] - 0.7 * CLOSED.to_numpy()[now]) + 0.6 * counts[now - 1]
        counts[now] = rng.negative_binomial(5, 5 / (5 + mean))
    model = ts.INAR(2, shared=True).fit(pd.DataFrame(counts, TIMES, NAMES), {"closed": CLOSED})
    assert model.exog_coef_ == pytest.approx([-0.7], abs=0.15)


def epidemics(amplitude, rng):
    """Six years of rare cases that spread, whose imports and growth vary by week in all districts alike."""
    counts, season = np.zeros((312, 60)), np.cos(2 * np.pi * np.arange(312) / 52)
    for now in range(1, 312):
        spread = (0.45 * counts[now - 1] + 0.4 * counts[now - 1].mean()) * rng.gamma(8, 1 / 8)
        mean = 0.001 * np.exp(amplitude * season[now]) * rng.gamma(0.5, 2) + spread
        counts[now] = rng.negative_binomial(1, 1 / (1 + mean))
    return counts


@pytest.mark.parametrize(("amplitude", "periods"), [(0, []), (4, [52])])
def test_the_season_of_an_epidemic_is_found_if_it_has_one(amplitude, periods, rng):
    model = ts.INAR(1, shared=True).fit(epidemics(amplitude, rng))
    assert model.background_["period"].tolist() == pytest.approx(periods, abs=52 / 12)  # half a cycle in six


def test_a_wrong_exposure_does_not_pass_for_a_lag(rng):
    counts = rng.poisson(np.where(np.arange(SERIES) < 2, 12, 3), (WEEKS, SERIES))
    row = (
        ts.INAR(1, shared=True)
        .fit(counts, exposure=np.ones(SERIES))
        .summary()
        .table.loc["(all)", "own lag 1"]
    )
    assert abs(row["estimate"]) < 3 * row["stderr"] < 0.03


def test_predictions_and_densities_follow_the_formula(case):
    _, counts, exposure = case
    model = ts.INAR(1, shared=True, neighbours=W, deterministic=None).fit(counts, exposure=exposure)
    (own, near, total, level), past = model.shared_coef_, counts.to_numpy()[:-1]
    first = (
        own * np.eye(SERIES) + near * NEIGHBOURS / 2 + total * (exposure / exposure.sum()).to_numpy()[:, None]
    )
    mean = past @ (first + model.coef_[0]).T + np.exp(level) * exposure.to_numpy()
    np.testing.assert_allclose(model.predict(counts)[1:], mean)
    np.testing.assert_allclose(model.residuals(), counts[1:] - mean, atol=1e-10)
    size = mean ** (2 - model.h_[1]) / model.h_[0]
    expected = stats.nbinom.logpmf(counts[1:], size, size / (size + mean))
    np.testing.assert_allclose(model.log_likelihood(counts)[1:], expected)
    assert model.spectral_radius_ == pytest.approx(np.abs(np.linalg.eigvals(first + model.coef_[0])).max())


def test_labels_are_matched_in_any_order_and_form(case):
    model, counts, exposure = case
    lists = {name: W.columns[W.loc[name] > 0] for name in NAMES}
    wide = pd.concat({"closed": CLOSED.iloc[::-1, ::-1]}, axis=1)
    for neighbours, sizes in [(W.iloc[::-1], exposure[::-1].to_frame()), (lists, dict(exposure))]:
        other = ts.INAR(2, shared=True, neighbours=neighbours).fit(counts, wide, exposure=sizes)
        pd.testing.assert_series_equal(other.shared_coef_, model.shared_coef_)


def test_exposure_may_vary_in_time(rng):
    exposure = pd.DataFrame(rng.uniform(1, 9, (8, 5)), TIMES[::50], NAMES[:5])
    counts = pd.DataFrame(rng.poisson(2 * exposure.reindex(TIMES, method="ffill")), TIMES, NAMES[:5])
    model = ts.INAR(1, shared=True).fit(counts, exposure=exposure)
    assert np.exp(model.shared_coef_["log background"]) == pytest.approx(2, rel=0.1)
    np.testing.assert_allclose(model.forecast(1)["mean"], 2 * exposure.iloc[-1], rtol=0.1)
    later = model.forecast(2, exposure=np.full((2, 5), 50.0))["mean"]
    np.testing.assert_allclose(later, 100, rtol=0.1)
    with pytest.raises(ValueError, match="these rows have no time"):
        model.predict(counts.to_numpy()[100:])


def test_other_series_share_too_with_a_level_each(rng):
    x, common = np.zeros((60, 200)), rng.normal(size=60)
    for now in range(1, 60):
        x[now] = 0.5 * x[now - 1] + 0.2 * np.roll(x[now - 1], 1) + common[now] + rng.normal(size=200)
    x[rng.random(x.shape) < 0.01] = np.nan
    levels, near = 10 * rng.normal(size=200), np.roll(np.eye(200), -1, 1)
    model = ts.Autoregression(1, shared=True, neighbours=near, deterministic=[12]).fit(x + levels)
    np.testing.assert_allclose(model.shared_coef_[:2], [0.5, 0.2], atol=0.025)
    assert np.corrcoef(model.forecast(30, n_paths=20)["mean"].loc[89], levels)[0, 1] > 0.99
    # The common shock makes the mean's coefficient as uncertain as one series of 60 rows would.
    assert model.summary().table.loc[("(all)", "mean lag 1"), "stderr"] > 0.07


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"neighbours": W}, {}, "needs shared=True"),
        ({}, {"exposure": np.ones(SERIES)}, "needs INAR"),
        ({"shared": True, "neighbours": W.iloc[1:, 1:]}, {}, "nothing for the series 'd0'"),
        ({"shared": True, "neighbours": -W}, {}, "must not be negative"),
        ({"shared": True}, {"exposure": np.zeros(SERIES)}, "must be positive"),
        ({"shared": True}, {"exposure": np.ones(3)}, "is for 3 series"),
        ({"shared": True}, {"exposure": 1 + CLOSED[5:]}, "indexed like the data"),
    ],
)
def test_bad_input_is_named(options, data, message, case):
    with pytest.raises(ValueError, match=message):
        ts.INAR(1, **options).fit(case[1], **data)


def test_the_background_alone_is_a_poisson_regression(rng):
    exog = pd.Series(rng.normal(size=600), name="z")
    counts = rng.poisson(np.exp(0.8 * exog.to_numpy())[:, None] * [1, 2, 3])
    model = ts.INAR(1, shared=True).fit(counts, exog, exposure=[1, 2, 3])
    peer = sm.Poisson(
        counts[1:].ravel(), sm.add_constant(exog[1:].repeat(3).to_numpy()), exposure=[1, 2, 3] * 599
    ).fit(disp=0)
    np.testing.assert_allclose(model.shared_coef_[["log background", "z"]], peer.params, atol=0.03)


def test_the_power_law_is_the_likeliest(rng):
    mean = rng.uniform(0.1, 20, 3000)
    counts = rng.negative_binomial(size := mean**0.6 / 2, size / (size + mean))

    def loss(h):
        size = mean ** (2 - h[1]) / h[0]
        return -stats.nbinom.logpmf(counts, size, size / (size + mean)).sum()

    found = PowerLaw.best(*(torch.tensor(part, dtype=torch.float64) for part in (counts, mean, mean * 0 + 1)))
    np.testing.assert_allclose(found, optimize.minimize(loss, [2, 1.4], method="Nelder-Mead").x, rtol=2e-3)


def test_count_quantiles(rng):
    share, mean, size = rng.random(2000), np.exp(rng.uniform(-5, 7, 2000)), np.exp(rng.uniform(-1, 9, 2000))
    found = negative_binomial_quantile(*map(torch.from_numpy, (share, mean, size)))
    expected = stats.nbinom.ppf(share, size, size / (size + mean))
    np.testing.assert_allclose(found, expected, atol=2, rtol=0.02)
    np.testing.assert_array_equal(found[mean < 10], expected[mean < 10])


def test_numbers_are_labels_too(rng):
    sizes = pd.Series([1.0, 10.0, 100.0])
    counts = pd.DataFrame(rng.poisson(sizes, (120, 3)))
    model = ts.INAR(1, shared=True).fit(counts[[2, 0, 1]], exposure=sizes)
    other = ts.INAR(1, shared=True).fit(counts, exposure=sizes[::-1])
    for each in (model, other):
        np.testing.assert_allclose(each.shared_coef_, 0, atol=0.15)


@pytest.mark.parametrize("times", [TIMES, TIMES.to_period("W"), TIMES.tz_localize("Europe/Berlin")])
def test_yearly_exposure_serves_any_kind_of_dates(times, rng):
    years = pd.period_range("2009", "2018", freq="Y")
    exposure = pd.DataFrame(np.outer(np.arange(1, 11), [1, 2, 3]), years, NAMES[:3])
    counts = pd.DataFrame(rng.poisson(2 * exposure.to_numpy()[TIMES.year - 2009]), times, NAMES[:3])
    model = ts.INAR(1, shared=True).fit(counts, exposure=exposure)
    assert np.exp(model.shared_coef_["log background"]) == pytest.approx(2, rel=0.15)


def test_no_cases_forecast_none():
    assert ts.INAR(2, shared=True).fit(np.zeros((120, 6), dtype=int)).forecast(1)["mean"].max().max() < 0.01


@pytest.mark.parametrize("kind", [ts.Autoregression, ts.INAR])
def test_levels_of_runs_do_not_pass_for_a_shared_lag(kind, rng, tmp_path):
    levels, runs = rng.uniform(2, 20, (20, 3)), np.zeros((20, 130, 3))
    for now in range(1, 130):
        runs[:, now] = rng.poisson(levels + 0.3 * runs[:, now - 1])
    model = kind(1, shared=True).fit(runs := runs[:, 30:])
    assert model.background_["kind"].tolist() == ["run levels"]
    assert model.shared_coef_["own lag 1"] == pytest.approx(0.3, abs=0.06)
    np.testing.assert_allclose(np.nanmean(model.predict(runs), 1), levels / 0.7, rtol=0.2)
    np.testing.assert_allclose(
        model.forecast(6)["mean"].to_numpy().reshape(20, 6, 3)[:, -1], levels / 0.7, rtol=0.25
    )
    model.save(tmp_path / "model")
    np.testing.assert_allclose(ts.load(tmp_path / "model").predict(runs), model.predict(runs))
    assert np.isfinite(model.predict(runs[0, 5:])[1:]).all()


def test_shared_coefficients_can_be_combined_and_tested(case):
    model = case[0]
    one = model.linear_combination({"own lag 1": 1})
    np.testing.assert_allclose(one[["lower", "upper"]], model.conf_int(terms="own lag 1"))
    both = model.linear_combination({"own lag 1": 1, "own lag 2": 1}).iloc[0]
    assert both["lower"] < 0.4 < both["upper"]
    test = model.wald_test({"own lag 1": 1, "own lag 2": 1}, 0.4)
    assert test["statistic"] == pytest.approx(((both["estimate"] - 0.4) / both["stderr"]) ** 2)


def test_shared_errors_follow_cov_type_and_other_weights_are_refused(rng):
    slow = np.convolve(rng.normal(size=429), np.ones(30), "valid")
    x = rng.normal(size=(400, 20)) * 3 + np.convolve(rng.normal(size=429), np.ones(30), "valid")[:, None]
    widths = [
        ts.Autoregression(1, shared=True, deterministic=None, cov_type=kind)
        .fit(x, slow)
        .conf_int(terms="exog0")
        for kind in ("hc3", "hac")
    ]
    assert not np.allclose(*widths, rtol=1e-3)
    for option in ({"variance": "kernel"}, {"self_weight": True}):
        with pytest.raises(ValueError, match=f"leave {next(iter(option))} as it is"):
            ts.Autoregression(1, shared=True, **option).fit(x)


def test_a_panel_of_zeros_gives_no_errors():
    model = ts.INAR(2, shared=True).fit(np.zeros((60, 5), int))
    assert model.conf_int(terms="log background").isna().all(axis=None)
    with pytest.raises(ValueError, match="alpha must be between"):
        model.conf_int("log background")


@pytest.mark.parametrize("seed", range(12))
def test_a_leap_of_every_series_leaves_the_own_lag(seed):
    noise = np.random.default_rng(seed).normal(size=(400, 5))
    panel = lfilter([1], [1, -0.4], noise, axis=0) + 30 * (np.arange(400) > 200)[:, None]
    assert ts.Autoregression(2, shared=True).fit(panel).shared_coef_.iloc[0] == pytest.approx(0.4, abs=0.12)


@pytest.mark.parametrize("level", [0.0, 3.5])
def test_a_long_constant_panel_has_no_background(level):
    model = ts.Autoregression(2, shared=True).fit(np.full((400, 5), level))
    assert model.background_.empty
    np.testing.assert_allclose(model.forecast(2)["mean"], level, atol=1e-4)  # A count's mean stays above 0.


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_common_covariate_scales_the_whole_mean_or_the_background_as_the_data_say(is_whole, rng, tmp_path):
    days = pd.date_range("2020-01-01", periods=600)
    strike = pd.DataFrame({"strike": rng.random(600) < 0.08}, days)
    counts = np.full((600, 6), 50.0)
    for now, ratio in enumerate(np.where(strike["strike"], 0.25, 1)):
        spread = 0.5 * counts[now - 1] + 0.3 * counts[now - 1, 3] * (np.arange(6) == 0)
        counts[now] = rng.poisson(25 * ratio + spread * (ratio if is_whole else 1))
    counts = pd.DataFrame(counts, days)
    model = ts.INAR(1, shared=True).fit(counts, strike, exposure=np.ones(6))
    assert np.exp(model.exog_coef_) == pytest.approx([0.25], abs=0.02 if is_whole else 0.1)
    assert ("Rate ratio of strike" in model.summary().facts) == is_whole
    assert model.coef_[0, 0, 3] == pytest.approx(0.3, abs=0.04)

    usual, struck = (model.forecast(1, exog=[[each]], combine=False)["mean"] for each in (0, 1))
    assert np.allclose(struck / usual, np.exp(model.exog_coef_)) == is_whole
    model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(
        ts.load(tmp_path / "model.npz").predict(counts, strike), model.predict(counts, strike)
    )
