"""Tables from one regression on all columns, and the passage to double selection."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

import torchsparse_ts as ts
from torchsparse_ts.estimation.infer import full_regression


def holds(table, truth):
    return (table["lower"].to_numpy() <= truth) & (truth <= table["upper"].to_numpy())


@pytest.mark.parametrize(("n", "p"), [(30, 3), (100, 20), (2000, 100)])
def test_with_a_constant_variance_and_no_lags_the_table_is_statsmodels_hc3(n, p, rng):
    X = 5 + rng.normal(size=(n, p)) @ rng.normal(size=(p, p))
    y = X[:, 0] + rng.normal(size=n) * (1 + rng.random(n))
    model = ts.TwoStepRegressor(variance="constant", cov_type="hc3").fit(X, y)
    expected = sm.OLS(y, sm.add_constant(X, prepend=False)).fit(cov_type="HC3")
    np.testing.assert_allclose(model.conf_int(), expected.conf_int(), rtol=1e-6, atol=1e-8)
    weights = rng.normal(size=(2, p + 1))
    assert model.wald_test(weights)["statistic"] == pytest.approx(
        expected.wald_test(weights, scalar=True).statistic, rel=1e-6
    )


@pytest.mark.parametrize("variance", ["constant", "quadratic"])
@pytest.mark.parametrize("cache", [2**18, 64])
def test_a_panel_equals_weighted_least_squares_plus_the_hat_matrixs_correction(
    variance, cache, rng, monkeypatch
):
    monkeypatch.setattr(full_regression, "working_numbers", lambda _: cache)
    x = rng.poisson(np.exp(2 + lfilter([0.4], [1, -0.7], rng.normal(size=(401, 3)), axis=0))).astype(float)
    model = ts.Autoregression(1, variance=variance, deterministic=None, outliers=None).fit(x)
    fit = model._result.fit
    found = fit.estimates(range(4))
    X = sm.add_constant(x[:-1], prepend=False)
    lag = np.subtract.outer(np.arange(400), np.arange(400))
    for target, weights in enumerate(1 / (fit.variance**fit.power).numpy()):
        plain = sm.WLS(x[1:, target], X, weights).fit(cov_type="HC3")
        pull = plain.model.pinv_wexog
        past = (plain.model.wexog @ pull) * ((lag >= 1) & (lag <= 20))
        np.testing.assert_allclose(found.estimate[target], plain.params + pull @ past @ plain.wresid)
        np.testing.assert_allclose(found.stderr[target], plain.bse)


def test_a_nearly_redundant_column_gets_a_wide_interval_and_is_named(rng):
    covered, named = [], []
    for _ in range(40):
        X = rng.normal(size=(200, 8))
        X[:, 2] = X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=200)
        model = ts.TwoStepRegressor().fit(X, X[:, 0] - X[:, 1] + rng.normal(size=200))
        covered.append(holds(model.conf_int()[:3], [1, -1, 0]))
        note = model.summary().notes[-1]
        named.append("can hardly tell" in note and all(name in note for name in ("x0", "x1", "x2")))
    assert np.mean(covered) > 0.87
    assert all(named)


def linear(x, theta):
    return x @ theta["A"].T + theta["b"]


@pytest.mark.parametrize(
    ("d", "n", "own_drift", "least"),
    [(40, 2000, False, 0.92), (40, 2000, True, 0.92), (100, 1000, False, 0.8)],
)
def test_the_rates_of_many_persistent_series_are_covered(d, n, own_drift, least, generator):
    A = 0.5 * torch.eye(d).roll(1, 1) - torch.eye(d)
    start = {"A": torch.zeros(d, d), "b": torch.zeros(d)}
    model = ts.Diffusion(linear, start) if own_drift else ts.OrnsteinUhlenbeck()
    covered = []
    for _ in range(200 // d):
        path = ts.simulate.ornstein_uhlenbeck(A, n, 0.1, generator=generator)
        covered.append(holds(model.fit(path, dt=0.1).conf_int()[: d * d : d + 1], -1.0))
    assert np.mean(covered) >= least


def test_no_added_row_makes_an_interval_jump(rng):
    """From 60 rows to 150, a table of 24 columns passes from double selection to the whole regression."""
    X = rng.normal(size=(150, 24)) + rng.normal(size=(150, 1))
    y = 2 * X[:, 0] + rng.normal(size=150)
    fits = [ts.two_step(X[:n], y[:n], variance="constant") for n in range(60, 150)]
    shares = np.array([float(fit._share) for fit in fits])
    assert (shares[0], shares[-1]) == (0, 1)
    assert np.diff(shares).max() < 0.04
    errors = np.array([fit.estimates().stderr.mean() for fit in fits])
    assert np.abs(np.diff(np.log(errors))).max() < 0.15


def test_each_target_keeps_the_twin_that_it_fitted(rng):
    a = lfilter([1], [1, -0.6], rng.normal(size=300))
    model = ts.Autoregression(1, keep="own", variance="constant")
    table = model.fit(pd.DataFrame({"a": a, "b": 2 * a})).summary().table
    own = table.loc[[("a", "a lag 1"), ("b", "b lag 1")]]
    assert holds(own, 0.6).all()


@pytest.mark.parametrize(("drift", "end"), [("logistic", 1), ("logistic", 0), ("exponential", 0)])
@pytest.mark.parametrize("flagged", [100, 20])
def test_a_flag_that_separates_is_selected_and_has_one_bound(drift, end, flagged, rng):
    X = np.c_[rng.normal(size=(1500, 5)), np.arange(1500) < flagged]
    odds = np.exp(0.5 * X[:, 0])
    y = rng.poisson(odds) if drift == "exponential" else rng.binomial(1, odds / (1 + odds))
    y[:flagged] = end
    model = ts.TwoStepRegressor(drift).fit(X, y)
    assert np.flatnonzero(model.support_).tolist() == [0, 5]
    np.testing.assert_allclose(model.predict(X[:flagged]), end, atol=1e-3)
    sign = 2 * end - 1
    for method in ("double", "paper"):
        near, far = np.sort(sign * model.conf_int(terms=["x5"], method=method).to_numpy()[0])
        assert far == np.inf
        # At the finite bound, the flagged rows would all lie at their end in about one sample in forty.
        rate = np.exp(model.intercept_ + model.coef_[0] * X[:flagged, 0] + sign * near)
        chance = np.exp(-rate) if drift == "exponential" else np.where(end, rate, 1) / (1 + rate)
        assert 0.01 < chance.prod() < 0.06
    assert model.p_values(terms=["x5"]).item() < 1e-3
    assert "one bound" in " ".join(model.summary().notes)
    assert ts.plot.coefficients(model).get_xlim()[1] < np.inf


@pytest.mark.parametrize("columns", [1, 60])
def test_a_rare_flag_with_no_effect_is_seldom_significant(columns, rng):
    rejected = []
    for _ in range(25):
        X = np.c_[rng.normal(size=(200, columns)), np.arange(200) < 5]
        model = ts.TwoStepRegressor("logistic").fit(X, rng.logistic(size=200) < X[:, 0] - 2.5)
        rejected.append(model.p_values(terms=[columns]).item() < 0.05)
    assert np.mean(rejected) < 0.15


def test_a_logistic_table_is_the_maximum_likelihoods_also_for_terms_that_were_not_selected(rng):
    X = rng.normal(size=(300, 3))
    y = 1.0 * (rng.logistic(size=300) < X @ [2, -1, 0])
    model = ts.TwoStepRegressor("logistic", lam=10.0).fit(X, y)
    assert not model.support_.any()
    expected = sm.GLM(y, sm.add_constant(X, prepend=False), sm.families.Binomial()).fit()
    np.testing.assert_allclose(model.conf_int().mean(axis=1), expected.params, atol=0.01)


@pytest.mark.parametrize("drift", ["exponential", "logistic"])
def test_a_category_whose_commonest_level_has_only_zeros_stays(drift, rng):
    X = pd.DataFrame({"group": rng.choice(list("abc"), 200, p=[0.5, 0.25, 0.25])})
    counts = rng.poisson(3, 200) * (X["group"] != "a")
    y = counts if drift == "exponential" else 1.0 * (counts > 2)
    model = ts.TwoStepRegressor(drift).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y.groupby(X["group"]).transform("mean"), atol=1e-3)
    assert model.conf_int()["upper"].iloc[0] == np.inf
    assert model.linear_combination([1, 0]).isna().all(axis=None)


def test_classes_that_a_plane_separates_get_a_warning_and_no_interval(rng):
    X = rng.normal(size=(60, 2))
    with pytest.warns(ConvergenceWarning):
        model = ts.TwoStepRegressor("logistic", keep=[0, 1]).fit(X, X.sum(1) > 0)
    assert model.conf_int().isna().all(axis=None)
