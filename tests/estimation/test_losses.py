"""Losses of the user's own, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

import torchsparse_ts as ts


def unequal_variances(seed, n=800, p=10):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 2, size=(n, p))
    return X, 1000 + 2 * X[:, 0] + (1 + X[:, 1]) * rng.normal(size=n)


@pytest.mark.parametrize("q", [0.05, 0.5, 0.95])
def test_a_quantile_is_statsmodels_fit(q):
    X, y = unequal_variances(0, p=3)
    model = ts.TwoStepRegressor(loss=ts.Quantile(q), keep=[0, 1, 2]).fit(X, y)
    expected = sm.QuantReg(y, sm.add_constant(X, prepend=False)).fit(q, max_iter=5000)
    assert (np.abs(np.append(model.coef_, model.intercept_) - expected.params) < 0.05 * expected.bse).all()
    assert np.allclose(model.stderr_, expected.bse[:3], rtol=0.35)


@pytest.mark.parametrize(("q", "expected"), [(0.1, [0, 1]), (0.5, [0]), (0.9, [0, 1])])
def test_a_column_that_moves_the_spread_is_selected_in_the_tails(q, expected):
    model = ts.TwoStepRegressor(loss=ts.Quantile(q)).fit(*unequal_variances(1, n=2000))
    assert np.flatnonzero(model.support_).tolist() == expected


def test_a_huber_loss_is_statsmodels_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 20))
    y = X[:, 3] + rng.standard_cauchy(500)
    model = ts.TwoStepRegressor(loss=torch.nn.HuberLoss(reduction="none", delta=1.345)).fit(X, y)
    expected = sm.RLM(y, sm.add_constant(X[:, 3])).fit(start_scale=1.0, update_scale=False)
    assert np.flatnonzero(model.support_).tolist() == [3]
    assert np.allclose([model.intercept_, model.coef_[3]], expected.params, atol=2e-3)
    assert model.stderr_[3] == pytest.approx(expected.bse[1], rel=0.15)


def test_a_loss_serves_a_ready_link_and_a_drift_of_ones_own():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = rng.gamma(2.0, np.exp(1 + 0.5 * X[:, 2]) / 2)
    expected = sm.GLM(y, sm.add_constant(X[:, 2]), sm.families.Gamma(sm.families.links.Log())).fit().params

    def gamma(response, mean):
        return response / mean + mean.log()

    ready = ts.TwoStepRegressor("exponential", loss=gamma).fit(X, y)
    own = ts.TwoStepRegressor(lambda x, t: (t[0] + x @ t[1:]).exp(), np.zeros(5), loss=gamma).fit(X, y)
    assert np.allclose([ready.intercept_, *ready.coef_], [expected[0], 0, 0, expected[1], 0], atol=1e-3)
    assert np.allclose(own.coef_, [expected[0], 0, 0, expected[1], 0], atol=1e-3)


def test_a_quantile_of_a_series_has_its_season_and_its_forecast(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=900)
    for t in range(1, 900):
        x[t] += 0.5 * x[t - 1]
    x = pd.Series(x + 3 * (np.arange(900) % 7 == 5), pd.date_range("2020", periods=900))
    model = ts.Autoregression(3, loss=ts.Quantile(0.9)).fit(x)
    assert model.support_.tolist() == [True, False, False]
    assert model.background_["period"].tolist() == [7]
    assert abs((x < model.predict(x)).mean() - 0.9) < 0.015
    # The band's upper end is the fitted quantile.
    following = x.reindex(pd.date_range("2020", periods=901))
    upper = model.forecast(1, level=0.8, n_paths=20_000)["upper"].item()
    assert upper == pytest.approx(model.predict(following).iloc[-1], abs=0.06)
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(ts.load(tmp_path / "model").conf_int(), model.conf_int())


def test_cross_validation_uses_the_loss():
    model = ts.TwoStepRegressor(loss=ts.Quantile(0.9), lam="cv").fit(*unequal_variances(2, n=2000))
    assert np.allclose(model.coef_[:2], [2, 1.28], atol=0.4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (torch.nn.L1Loss(), "a value for each row"),
        (lambda response, prediction: (response - prediction).round(), "no slope"),
    ],
)
def test_mistakes_are_named(loss, message):
    with pytest.raises(ValueError, match=message):
        ts.TwoStepRegressor(loss=loss).fit(*unequal_variances(0))
    with pytest.raises(ValueError, match="between 0 and 1"):
        ts.Quantile(95)
