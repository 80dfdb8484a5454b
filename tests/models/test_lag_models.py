import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.vector_ar.var_model import forecast as var_forecast

import torchsparse_ts as ts
from experiments import designs

MODELS = [ts.INAR, ts.Autoregression]


@pytest.fixture
def counts(generator):
    values = ts.simulate.inar([0, 0, 0, 0.4, 0.3], 2.0, 700, generator=generator)
    return pd.Series(values.numpy(), pd.date_range("2020-01-01", periods=700), name="cases")


@pytest.fixture
def panel(generator):
    values = ts.simulate.inar(designs.network(4, generator)[None], 0.5, 2000, generator=generator)
    return pd.DataFrame(values.numpy(), pd.date_range("2020-01-01", periods=2000), list("wxyz"))


def test_births_have_weekly_and_yearly_lags(solver):
    model = ts.INAR(371, solver=solver).fit(ts.datasets.load_births())
    assert {7, 364} <= set(np.flatnonzero(model.coef_) + 1)
    assert (model.coef_ >= 0).all()


def test_sunspots_equal_statsmodels_on_the_selected_lags(solver):
    sunspots = ts.datasets.load_sunspots()
    assert (np.flatnonzero(ts.Autoregression(12, solver=solver).fit(sunspots).coef_) + 1).tolist() == [
        1,
        2,
        9,
    ]
    model = ts.Autoregression(12, variance="constant", solver=solver).fit(sunspots)
    reference = AutoReg(sunspots.to_numpy(), (np.flatnonzero(model.coef_) + 1).tolist(), hold_back=12).fit()
    np.testing.assert_allclose([model.intercept_, *model.coef_[model.support_]], reference.params)
    np.testing.assert_allclose(model.predict(sunspots).iloc[12:], reference.fittedvalues)
    np.testing.assert_allclose(model.forecast(10, combine=False)["mean"], reference.forecast(10))
    assert model.forecast(2).index.tolist() == [2009, 2010]


@pytest.mark.parametrize("kind", MODELS)
def test_lags_are_named_from_one(kind, counts, solver):
    model = kind(8, solver=solver).fit(counts)
    assert list(model.summary().table.index) == ["lag 4", "lag 5", "intercept"]
    assert model.predict(counts).isna().sum() == 8
    assert list(model.conf_int().index) == [*(f"lag {lag}" for lag in range(1, 9)), "intercept"]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("case", ["independent", "large lam", "zeros"])
def test_every_method_works_on_an_intercept_alone(kind, case, counts, rng):
    data = {"independent": counts * 0 + rng.poisson(3, 700), "large lam": counts, "zeros": 0 * counts[:25]}[
        case
    ]
    model = kind(6, lam=1e6 if case == "large lam" else "auto").fit(data)
    assert not model.coef_.any()
    assert "0 of 6" in repr(model.summary())
    assert model.edges().empty
    assert len(model.conf_int()) == 7
    assert len(model.diagnostics().tests) == 1
    forecast = model.forecast(3, combine=False)
    np.testing.assert_allclose(forecast["mean"], max(data[6:].mean(), 0.5 / len(data[6:])))
    assert forecast.index[0] == data.index[-1] + pd.Timedelta("1D")
    assert (forecast["upper"] > 1).all() == (case != "zeros")


@pytest.mark.parametrize("kind", MODELS)
def test_a_gap_removes_only_the_rows_that_touch_it(kind, counts):
    blank, absent = counts.mask(counts.index == counts.index[300]), counts.drop(counts.index[300])
    first, second = (kind(6, variance="constant").fit(data) for data in (blank, absent))
    lags = pd.DataFrame({lag: blank.shift(lag) for lag in (0, 4, 5)}).iloc[6:].dropna()
    expected = np.linalg.lstsq(lags[[4, 5]].assign(one=1.0), lags[0])[0]
    for model in (first, second):
        np.testing.assert_allclose([*model.coef_[3:5], model.intercept_], expected)
        assert model.summary().facts["Rows lost to gaps"] == "3"


@pytest.mark.parametrize("kind", MODELS)
def test_rows_are_sorted_by_date_and_duplicates_are_named(kind, counts):
    model = kind(6).fit(counts)
    for same in (counts[::-1], counts.set_axis(counts.index.strftime("%Y-%m-%d"))[::-1]):
        np.testing.assert_array_equal(kind(6).fit(same).coef_, model.coef_)
    pd.testing.assert_series_equal(model.predict(counts[::-1]), model.predict(counts)[::-1])
    with pytest.raises(ValueError, match="more than one row for '2020-01-03"):
        kind(6).fit(pd.concat([counts, counts[2:3]]))
    with pytest.raises(ValueError, match="not an unambiguous date"):
        kind(6).fit(counts.set_axis(counts.index.strftime("%d/%m/%y")))


@pytest.mark.parametrize(
    ("index", "following"),
    [
        (pd.bdate_range(end="2021-01-01", periods=702).delete([10, 400]), "2021-01-04"),
        (pd.DatetimeIndex(list(pd.date_range(end="2020-12-31", periods=700, freq="ME"))), "2021-01-31"),
        (pd.period_range(end="2020Q4", periods=700, freq="Q"), "2021Q1"),
        (pd.Index(range(1321, 2021)), "2021"),
    ],
)
def test_forecasts_continue_the_index(counts, index, following):
    model = ts.INAR(6).fit(counts.set_axis(index))
    assert model.n_obs_ == 694
    assert str(model.forecast(1).index[0]).startswith(following)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(-1, "whole numbers"), (0.5, "whole numbers"), (np.inf, "infinity"), ("n/a", "real numbers")],
)
def test_a_bad_cell_is_named(panel, value, cause):
    panel = panel.astype(object)
    panel.iloc[5, 1] = value
    with pytest.raises(ValueError, match=f"column 'x', row 2020-01-06.*{cause}"):
        ts.INAR(1).fit(panel)


def test_a_date_column_among_the_series_is_named(panel):
    with pytest.raises(ValueError, match="column 'index', row 0"):
        ts.Autoregression(1).fit(panel.reset_index())


def test_a_panel_is_a_named_network(panel, solver):
    model = ts.INAR(2, solver=solver).fit(panel)
    np.testing.assert_allclose(model.coef_, [designs.CASE_BLOCK, np.zeros((4, 4))], atol=0.07)
    edges = model.edges(fdr=0.05).set_index(["source", "target", "lag"])
    assert len(edges) == 13
    assert edges.loc[("w", "x", 1), "coef"] == model.coef_[0, 1, 0]
    assert model.spectral_radius_ == pytest.approx(np.abs(np.linalg.eigvals(model.coef_[0])).max())
    intervals = model.conf_int(method="paper").iloc[: model.coef_.size]
    np.testing.assert_allclose(intervals.mean(axis=1), model.coef_.ravel(), atol=1e-12)
    expected = var_forecast(panel.to_numpy(), model.coef_, model.intercept_[None], 5, np.ones((5, 1)))
    np.testing.assert_allclose(model.forecast(5, combine=False)["mean"].unstack(), expected)


def test_an_all_zero_series_changes_nothing_else(panel):
    model = ts.INAR(1).fit(panel.assign(silent=0))
    np.testing.assert_allclose(model.coef_[:, :4, :4], ts.INAR(1).fit(panel).coef_)
    assert (model.forecast(2).xs("silent", level="series") < 1e-3).all(axis=None)


def test_own_lags_can_be_kept(rng):
    model = ts.Autoregression(2, keep="own").fit(rng.normal(size=(200, 3)))
    np.testing.assert_array_equal(model.support_, [np.eye(3)] * 2)


def test_a_missing_response_costs_only_its_own_target(panel):
    panel.iloc[-1, 0] = np.nan
    model = ts.INAR(1).fit(panel)
    assert model.n_obs_.tolist() == [1998, 1999, 1999, 1999]
    assert np.isfinite(model.forecast(2)).all(axis=None)


def test_mostly_zero_counts_get_whole_non_negative_bounds(generator, rng):
    counts = ts.simulate.inar([0.5], 0.03, 800, generator=generator).numpy()
    exog = rng.normal(size=800)
    model = ts.INAR(5, deterministic="trend").fit(counts, exog)
    forecast = model.forecast(6, exog=np.zeros(6))
    assert (forecast >= 0).all(axis=None)
    assert (forecast[["lower", "upper"]] % 1 == 0).all(axis=None)
    assert np.nanmin(model.predict(counts, exog)) >= 0


def test_over_dispersed_counts_are_covered_and_pass_their_diagnostics(generator):
    counts = ts.simulate.inar([0.5], 10.0, 1500, size=3.0, generator=generator)
    assert 0.92 <= ts.backtest(ts.INAR(3), counts).table.loc[1, "coverage"] <= 0.985
    assert ts.INAR(3).fit(counts).diagnostics().tests.loc[0, "uniform_p"] > 0.01
    assert ts.INAR(3, lam=1e6).fit(counts).diagnostics().tests.loc[0, "ljung_box_p"] < 1e-6


def test_covariates_and_seasons_enter_forecasts(rng):
    dates = pd.date_range("2020-01-01", periods=410)
    exog = pd.DataFrame(rng.normal(size=(410, 2)), dates, ["rain", "idle"])
    signal = 2 * exog["rain"] + 3 * (dates.day_of_week == 0) + 0.01 * np.arange(410)
    model = ts.Autoregression(3, deterministic=["trend", 7]).fit(
        signal[:400] + 0.1 * rng.normal(size=400), exog
    )
    np.testing.assert_allclose(model.exog_coef_[:2], [2, 0], atol=0.03)
    np.testing.assert_allclose(model.forecast(10, exog=exog[400:])["mean"], signal[400:], atol=0.1)
    with pytest.raises(ValueError, match="next 10 values of 'rain', 'idle'"):
        model.forecast(10)
    with pytest.raises(ValueError, match="no value for '2021-02-14"):
        model.forecast(11, exog=exog)


def test_a_trend_is_not_stationary_and_its_simulation_ends(rng):
    with pytest.warns(ts.NonStationaryWarning, match="spectral radius"):
        model = ts.INAR(2).fit(rng.poisson(5 * 1.05 ** np.arange(150)))
    assert "not stationary" in repr(model.summary())
    with pytest.raises(ValueError, match="explode"):
        model.simulate(1000, random_state=0)


def threshold_drift(lags, theta):
    return torch.cat([lags.clamp_min(0), lags.clamp_max(0)], 1) @ theta


def test_a_nonlinear_drift_is_recovered(generator, solver):
    truth = np.array([0.6, 0, 0, -0.5, 0, 0.3])
    x = ts.simulate.autoregression(threshold_drift, truth, 3, 2000, generator=generator)
    model = ts.Autoregression(3, threshold_drift, np.zeros(6), solver=solver).fit(x)
    np.testing.assert_array_equal(model.support_, truth != 0)
    np.testing.assert_allclose(model.coef_, truth, atol=0.1)
    expected = threshold_drift(x[-3:].flip(0)[None], torch.from_numpy(model.coef_)).item()
    assert model.forecast(1, combine=False)["mean"].item() == pytest.approx(expected)


def test_a_polynomial_basis_names_its_terms(rng):
    x = np.full(1500, 0.3)
    for t in range(1, len(x)):
        x[t] = 3.5 * x[t - 1] * (1 - x[t - 1]) + 0.02 * rng.uniform(-1, 1)
    table = ts.Autoregression(2, basis=ts.Polynomial(2)).fit(x).summary().table
    np.testing.assert_allclose(table.loc[["lag 1", "(lag 1)^2"], "estimate"], [3.5, -3.5], atol=0.1)


@pytest.mark.filterwarnings("ignore::torchsparse_ts.NonStationaryWarning")
def test_flu_admissions_are_predicted_better_than_by_the_last_value(outside_data):
    flu = outside_data("flu_admissions_weekly.csv")
    means = flu.apply(lambda state: ts.Autoregression(4).fit(state[:184]).predict(state))
    assert means.min(axis=None) >= 0
    assert np.nanmean((means - flu)[184:] ** 2) < 0.9 * np.nanmean(flu.diff()[184:] ** 2)


def test_outbreaks_get_a_stationary_fit_and_keep_their_variance(rng):
    season = np.exp(-(((np.arange(208) % 52 - 20) / 4) ** 2) / 2)
    counts = rng.poisson((2 + 2000 * season) * rng.gamma(100, 0.01, 208))
    assert ts.INAR(1, variance="quadratic").fit(counts).spectral_radius_ > 1
    model = ts.INAR(1).fit(counts)
    sd = (model.residuals() / model.residuals(standardised=True)).to_numpy()
    expected = np.polyfit(counts[:-1], counts[1:], 1, w=sd**-0.5)
    np.testing.assert_allclose([model.coef_[0], model.intercept_], expected)
    assert model.spectral_radius_ < 1
    assert "flattened" in model.summary().facts["Weights"]
    quiet, peak = (model.forecast(1, history=counts[:end], random_state=0).iloc[0] for end in (50, 72))
    assert peak["upper"] - peak["lower"] > 3 * (quiet["upper"] - quiet["lower"])


def test_covariates_match_by_label_only_if_both_have_labels(rng):
    frame = pd.DataFrame({"z": rng.normal(size=200)}).assign(
        x=lambda t: 2 * t["z"] + 0.1 * rng.normal(size=200)
    )
    later = frame[5:]
    for x, exog in [
        (later["x"].to_numpy(), later[["z"]]),
        (later["x"], frame[["z"]]),
        (later["x"], later["z"].to_numpy()),
    ]:
        assert ts.Autoregression(2).fit(x, exog).exog_coef_.item() == pytest.approx(2, abs=0.05)
    with pytest.raises(ValueError, match="none of the times"):
        ts.Autoregression(2).fit(later["x"], later[["z"]].set_axis(later.index + 1000))


def test_a_trend_needs_the_fitted_clock(rng):
    x = pd.Series(rng.normal(size=200) + 0.1 * np.arange(200), range(1700, 1900))
    with pytest.raises(ValueError, match="each row's time"):
        ts.Autoregression(2, deterministic="trend").fit(x).predict(x.to_numpy())
    model = ts.Autoregression(2, deterministic="trend").fit(x.to_numpy()[:150])
    assert model.forecast(1, history=x.to_numpy())["mean"].item() == pytest.approx(20, abs=0.6)
    with pytest.raises(ValueError, match="each row's time"):
        model.forecast(1, history=x.to_numpy()[-50:])


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (pd.Index(np.delete(1900 + np.arange(701) / 12, 50).round(3)), 692),
        (pd.date_range("2020-01-01", periods=700, tz="UTC").tz_convert("Europe/Berlin").astype(str), 694),
        (
            pd.DatetimeIndex(
                list(pd.date_range("2020-01-01", periods=700, tz="UTC").tz_convert("Europe/Berlin"))
            ),
            694,
        ),
        (pd.bdate_range("2020-01-01", periods=700).to_period("D"), 694),
        (pd.DatetimeIndex(list(pd.bdate_range("2020-01-01", periods=700) - pd.Timedelta("1D"))), 694),
    ],
)
def test_regular_calendars_are_recognised(counts, index, rows):
    model = ts.INAR(6).fit(counts.set_axis(index))
    assert model.n_obs_ == rows
    assert len(model.forecast(2)) == 2


def test_columns_with_several_levels(panel):
    panel.columns = pd.MultiIndex.from_product([["a", "b"], [1, 2]])
    model = ts.INAR(1).fit(panel)
    assert model.edges()["source"].iloc[0] == ("a", 1)
    assert len(model.forecast(2)) == 8
    assert model.predict(panel).columns.equals(panel.columns)


def test_binary_series_get_binary_paths(rng):
    x = np.cumsum(rng.random(400) < 0.2) % 2
    assert set(ts.Autoregression(3, "logistic").fit(x).simulate(50, random_state=0)) == {0, 1}
