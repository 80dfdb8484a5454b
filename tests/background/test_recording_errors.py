"""Missing cells, and cells that were recorded wrongly."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments import messy_data


@pytest.fixture
def series(rng):
    return pd.Series(
        lfilter([1], [1, -0.5, 0, -0.3], rng.normal(size=500)), pd.date_range("2020-01-01", periods=500)
    )


def test_each_target_is_least_squares_on_the_rows_that_its_own_terms_leave(rng):
    clean = messy_data.panel(400, rng)
    panel = pd.DataFrame(clean).mask(rng.random(clean.shape) < 0.05)
    model = ts.Autoregression(4, variance="constant").fit(panel)
    assert (model.support_ != (messy_data.COEF != 0)).sum() <= 2
    for target in range(20):
        lags, sources = np.nonzero(model.support_[:, target])
        terms = [panel[source].shift(lag + 1) for lag, source in zip(lags, sources, strict=True)]
        rows = pd.concat([panel[target], *terms], axis=1)[4:].dropna().to_numpy()
        expected = np.linalg.lstsq(np.c_[rows[:, 1:], np.ones(len(rows))], rows[:, 0])[0]
        np.testing.assert_allclose([*model.coef_[lags, target, sources], model.intercept_[target]], expected)
        assert model.n_obs_[target] == len(rows)


@pytest.mark.parametrize("model", [ts.Autoregression(2), ts.OrnsteinUhlenbeck()])
@pytest.mark.parametrize("absent", [slice(None, 360), slice(40, None), slice(None, None, 3)])
def test_a_late_ended_or_patchy_series_costs_the_others_nothing(model, absent, rng):
    panel = pd.DataFrame(lfilter([1], [1, -0.7], rng.normal(size=(400, 4)), axis=0), columns=list("abcd"))
    panel["d"] = 52_900 + 100 * panel["d"]
    panel.iloc[absent, 3] = np.nan
    rows, expected = model.fit(panel[list("abc")]).n_obs_, model.forecast(2, n_paths=20_000)
    forecast = model.fit(panel).forecast(2, n_paths=20_000)
    np.testing.assert_array_equal(model.n_obs_[:3], rows)
    np.testing.assert_allclose(forecast.loc[expected.index], expected, atol=0.3)
    own = forecast.xs("d", level=-1)
    assert (own["upper"] - own["lower"]).between(200, 800).all()
    assert own["mean"].between(52_500, 53_300).all()
    assert "'d'" in model.summary().facts["Rows used"]


def test_a_forecast_after_gaps_draws_them(series):
    model = ts.Autoregression(5).fit(series.mask(series.index >= series.index[-2]))
    later = model.forecast(3, history=series[:-2], combine=False).iloc[2:]
    pd.testing.assert_series_equal(model.forecast(1, combine=False)["mean"], later["mean"], check_freq=False)


def test_raw_fred_md_keeps_its_rows(outside_data):
    panel = outside_data("fred_md.csv")[["INDPRO", "ACOGNO", "UMCSENTx", "ANDENOx", "UNRATE"]]
    assert ts.Autoregression(4).fit(panel).n_obs_[0] >= 0.9 * len(panel)


@pytest.mark.parametrize("row", [0, 1, 250, 498, 499])
@pytest.mark.parametrize("wrong", [30.0, -9999.0])
def test_an_error_is_listed_and_treated_as_missing(row, wrong, series):
    messy = series.mask(series.index == series.index[row], wrong)
    given = messy.copy()
    model, expected = (ts.Autoregression(10).fit(data) for data in (messy, messy.mask(messy == wrong)))
    assert model.outliers_[["time", "value"]].to_numpy().tolist() == [[series.index[row], wrong]]
    assert model.outliers_["expected"].item() == pytest.approx(series.iloc[row], abs=4)
    assert model.summary().facts["Recording errors"].startswith("1 ")
    np.testing.assert_array_equal(model.coef_, expected.coef_)
    # A last value of 30 may be real, so its band is wider.
    alike = ["mean"] if (row, wrong) == (499, 30.0) else ["mean", "lower", "upper"]
    pd.testing.assert_frame_equal(model.forecast(2)[alike], expected.forecast(2)[alike])
    pd.testing.assert_series_equal(messy, given)
    assert ts.Autoregression(10, outliers=None).fit(messy).outliers_.empty


def test_a_code_is_removed_wherever_it_stands_and_runs_are_named(series):
    messy = series.mask(np.isin(np.arange(500), [7, 100, 101, 102, 300, 420]), -9999)
    errors = ts.Autoregression(5).fit({"a": messy[:250].to_frame(), "b": messy[250:].to_frame()}).outliers_
    assert errors["run"].tolist() == list("aaaabb")


def test_a_tripled_count(generator):
    counts = ts.simulate.inar([0.5, 0, 0.3], 20.0, 500, generator=generator)
    counts[200] *= 3
    model = ts.INAR(10).fit(counts)
    assert np.flatnonzero(model.coef_).tolist() == [0, 2]
    assert model.outliers_["expected"].item() == pytest.approx(float(counts[200]) / 3, rel=0.3)


@pytest.mark.parametrize("seed", range(5))
def test_a_shock_that_is_carried_forward_stays(seed):
    shocks = np.random.default_rng(seed).normal(size=500)
    shocks[200] += 20
    for lags in ([0.5, 0, 0.3], [1.2, -0.5], [1.0]):
        assert (
            ts.Autoregression(5, keep=[0])
            .fit(lfilter([1], np.append(1, np.negative(lags)), shocks))
            .outliers_.empty
        )


def test_spikes_stay_if_they_recur_are_shared_or_are_explained(series):
    once, often = (pd.Series(np.arange(500) % every == 30, series.index) for every in (500, 50))
    model = ts.Autoregression(5)
    assert len(model.fit(series + 20 * once).outliers_) == 1
    assert model.fit(series + 20 * often).outliers_.empty
    assert model.fit(series + 20 * once, once).outliers_.empty
    assert model.fit(
        pd.concat([series + 20 * once, series.iloc[::-1].set_axis(series.index) - 20 * once], axis=1)
    ).outliers_.empty
    assert model.fit(ts.datasets.load_births()).outliers_.empty


@pytest.mark.parametrize("wrong", [np.nan, 25.0, -9999.0])
def test_sparse_pca_keeps_its_component(wrong, generator):
    leading = (torch.arange(100) < 5).double()
    clean = ts.simulate.spiked_var(leading, 0.9, 200, generator=generator).numpy()
    messy = clean.copy()
    messy[17, 50] = messy[40, 2] = wrong
    model, expected = ts.SparsePCA().fit(messy), ts.SparsePCA().fit(clean)
    assert model.components_[0] @ expected.components_[0] > 0.98
    assert len(model.outliers_) == 2 * (wrong < 0)


def test_sparse_pca_scores_a_row_by_its_known_cells(generator):
    X = ts.simulate.spiked_var((torch.arange(30) < 5).double(), 0.9, 200, generator=generator).numpy()
    model = ts.SparsePCA(detrend=True).fit(np.where(np.eye(200, 30) > 0, np.nan, X))
    rows = model.inverse_transform(np.arange(200.0)[:, None])
    rows[:, :2] = np.nan
    np.testing.assert_allclose(model.transform(rows)[:, 0], np.arange(200), atol=1e-9)
    assert model.summary().facts["Missing cells"] == "30"


@pytest.mark.parametrize("model", [ts.OrnsteinUhlenbeck(), ts.Diffusion()])
def test_a_diffusion_treats_a_code_as_a_gap(model, generator):
    path = ts.simulate.ornstein_uhlenbeck([[-0.5]], 600, 0.2, generator=generator).numpy()
    path[300] = np.nan
    expected = model.fit(path, dt=0.2).coef_
    np.testing.assert_array_equal(model.fit(np.nan_to_num(path, nan=-9999), dt=0.2).coef_, expected)
    assert model.outliers_["time"].tolist() == [300]


@pytest.mark.parametrize("code", [1e7, 99999999.0, 1e12])
def test_a_covariates_code_in_rows_with_no_response_changes_nothing(rng, code):
    z = rng.normal(size=2000)
    x = lfilter([1], [1, -0.5], rng.normal(size=(2000, 2)) + 0.5 * z[:, None], axis=0)
    x[1900:] = np.nan
    coded = np.where(np.isnan(x[:, 0]), code, z)
    found, expected = (ts.Autoregression(20).fit(x, exog) for exog in (coded, z))
    assert np.abs(expected.exog_coef_).max() > 0.4
    np.testing.assert_allclose(found.exog_coef_, expected.exog_coef_, rtol=1e-6)
    np.testing.assert_allclose(found.coef_, expected.coef_, rtol=1e-6)
    np.testing.assert_allclose(found.granger()["statistic"], expected.granger()["statistic"], rtol=1e-4)


def test_a_seasonal_dip_that_grows_with_the_series_stays(rng):
    quarter = np.arange(80)
    earnings = np.exp(0.04 * quarter + 0.01 * rng.normal(size=80)) * (1 - quarter / 250 * (quarter % 4 == 3))
    for length in range(72, 81):
        table = pd.Series(earnings[:length], pd.date_range("1960", periods=length, freq="QS"))
        assert ts.Autoregression(5).fit(table).outliers_.empty


def test_a_yearly_dip_in_daily_data_stays(rng):
    days = pd.date_range("2019-03-01", periods=1000)
    sales = pd.Series(100 + lfilter([1], [1, -0.6], rng.normal(size=1000)), days)
    assert ts.Autoregression(7).fit(sales - 30 * ((days.month == 12) & (days.day == 25))).outliers_.empty
    assert len(ts.Autoregression(7).fit(sales - 30 * (days == "2020-12-25")).outliers_) == 1


def test_the_last_value_of_a_hyperinflation_stays_and_is_forecast_from():
    prices = np.exp(
        np.r_[0.05 * np.arange(70), 3.5 + 0.9 * np.arange(10)] + 0.01 * np.sin(np.arange(80) ** 2)
    )
    model = ts.Autoregression(2).fit(prices)
    assert model.outliers_.empty
    assert model.forecast(1)["mean"].item() > 0.7 * prices[-1]


def test_a_doubtful_spike_has_no_weight_but_stays(series):
    series.iloc[230:] += 9
    series.iloc[250] += 14
    model = ts.Autoregression(5, deterministic=None).fit(series)
    assert model.outliers_.empty
    assert model.summary().facts["Spikes"].startswith("1 ")
    assert np.isnan(model.residuals().loc[series.index[250]])
    assert model.decompose()["value"].iloc[250] == series.iloc[250]
