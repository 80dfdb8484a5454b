"""The combined forecast, its paths, and responses to shocks."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from statsmodels.tsa.api import VAR

import torchsparse_ts as ts
from experiments.two_step import combination
from experiments.two_step.background import filtered
from torchsparse_ts.report.forecast import ranked_probability_score


def test_weak_lags_help_and_nothing_of_the_fit_changes(rng):
    x = filtered([0.04] * 20, (4000,), rng)
    model = ts.Autoregression(20, deterministic=None).fit(x[:1000])
    table = model.summary().table
    sparse, combined = (np.std((model.predict(x, combine=combine) - x)[1000:]) for combine in (False, True))
    assert combined < 0.99 * sparse
    assert model.forecast_weights_.sum() == pytest.approx(1)
    assert model.forecast(1)["mean"].item() == pytest.approx(model.predict(x, combine=True)[1000])
    assert model.forecast(1, combine=False)["mean"].item() == pytest.approx(model.predict(x)[1000])
    pd.testing.assert_frame_equal(model.summary().table, table)


def test_a_true_sparse_model_takes_the_weight(rng):
    assert combination.counts(1, 8, rng)["error over the sparse model's"] < 1.01
    assert combination.custom(rng)["error over the sparse model's"] < 1.01


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_units_do_not_matter(scale, rng):
    panel = filtered([0.6], (200, 3), rng) + np.array([0, 50, 5])
    first, second = (
        ts.Autoregression(2).fit(x).forecast(2).to_numpy() for x in (panel, panel * [scale, scale, 1])
    )
    np.testing.assert_allclose(second / np.tile([scale, scale, 1], 2)[:, None], first, atol=1e-4)


def test_an_intervention_has_its_full_effect(rng):
    exog = 1.0 * (rng.random(400) < 0.1)
    model = ts.Autoregression(3).fit(rng.normal(size=(400, 3)) + 5 * exog[:, None], exog)
    off, on = (model.forecast(1, exog=[value])["mean"] for value in (0.0, 1.0))
    np.testing.assert_allclose(on - off, model.exog_coef_[:, 0], rtol=0.02)


def test_bands_allow_for_the_coefficients(rng):
    model = ts.Autoregression(2).fit(rng.normal(size=60).cumsum())
    sparse, combined = (model.forecast(24, combine=combine).iloc[-1] for combine in (False, True))
    assert combined["upper"] - combined["lower"] > 1.15 * (sparse["upper"] - sparse["lower"])
    assert np.isfinite(model.forecast(3000, n_paths=50)).all(axis=None)


def test_levels_and_paths(rng):
    panel = pd.DataFrame(
        rng.poisson(0.5 * rng.gamma(1, 1, (300, 1)), (300, 6)), pd.date_range("2020", periods=300)
    )
    for kind in (ts.INAR, ts.Autoregression):
        model = kind(2).fit(panel)
        table, paths = model.forecast(3, [0.5, 0.975]), model.forecast_paths(3)
        assert list(table) == ["mean", "lower_50", "upper_50", "lower_97.5", "upper_97.5"]
        np.testing.assert_array_equal(table.iloc[:, 1:3], model.forecast(3, 0.5).iloc[:, 1:])
        assert paths.index.equals(table.index)
        assert (paths >= 0).all(axis=None)
        assert (paths % 1 == 0).all(axis=None)
        assert paths.iloc[:6].sum().var() > 1.5 * paths.iloc[:6].var(axis=1).sum()
    assert len(ts.plot.forecast(table, panel, 0, Figure().subplots()).collections) == 2


def test_the_crps_of_a_normal_law(generator):
    paths, y = torch.randn(40_000, 1, 2, generator=generator).double(), np.array([0.3, -2])
    exact = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - np.pi**-0.5
    np.testing.assert_allclose(ranked_probability_score(paths, y), exact, atol=0.01)


def test_responses_and_shares_are_those_of_a_full_var(rng):
    path = pd.DataFrame(combination.var(4, 3000, rng)[0], columns=["$a_$", "b", "c", "d"])
    model, peer = ts.Autoregression(2).fit(path), VAR(path.to_numpy()).fit(2)
    table = model.impulse_response("$a_$", 5)
    expected = (peer.ma_rep(5) @ peer.sigma_u[0] / peer.sigma_u[0, 0]).ravel()
    assert list(table) == ["step", "response", "estimate", "lower", "upper"]
    np.testing.assert_allclose(table["estimate"], expected, atol=0.06)
    assert ((table["lower"] <= expected + 1e-9) & (table["upper"] >= expected - 1e-9)).mean() > 0.9
    shares = model.connectedness(10)
    np.testing.assert_allclose(shares, combination.full_shares(path.to_numpy(), 2, 10), atol=0.002)
    for plot, drawn in [(ts.plot.impulse_response, table), (ts.plot.connectedness, shares)]:
        ax = plot(drawn, ax=Figure().subplots())
        ax.figure.draw_without_rendering()
        assert ax.get_title() == ("$a_$" if drawn is table else drawn.attrs["identification"])
    with pytest.raises(ValueError, match="shock must name a series"):
        model.impulse_response("e", 5)
    with pytest.raises(ValueError, match="too short"):
        model.impulse_response("b", 10**9)


def test_a_constant_series_has_no_shocks(rng):
    panel = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"]).assign(c=3.0)
    model = ts.Autoregression(1).fit(panel)
    np.testing.assert_allclose(model.connectedness(3).loc["c"], [0, 0, 1], atol=1e-9)
    with pytest.raises(ValueError, match="c is constant"):
        model.impulse_response("c", 3)


@pytest.mark.parametrize("seed", range(5))
def test_the_band_after_a_record_high_does_not_explode_where_noise_follows_the_level(seed):
    rise = np.r_[np.zeros(110), np.linspace(0, 1.5, 10)]
    x = 2000 * np.exp(filtered([0.9], (120,), np.random.default_rng(seed)) / 8 + rise)
    if_the_rise_went_on = x[-1] * np.exp(18 * (rise[-1] - rise[-2]))
    assert ts.Autoregression(13).fit(x).forecast(18)["upper"].max() < 2 * if_the_rise_went_on


@pytest.mark.parametrize("gaps", [False, True])
def test_responses_on_all_columns_are_those_of_the_engine(gaps, rng, monkeypatch):
    path = combination.var(4, 1500, rng)[0]
    if gaps:
        path[rng.random(1500) < 0.2, 2] = np.nan
    model = ts.Autoregression(2).fit(path)
    direct = model.impulse_response(0, 3).query("step > 0")
    monkeypatch.setattr("torchsparse_ts.forecast.responses.ROWS_PER_COLUMN", np.inf)
    general = model.impulse_response(0, 3).query("step > 0")
    pd.testing.assert_frame_equal(direct, general, rtol=0, atol=0.01 if gaps else 1e-8)
