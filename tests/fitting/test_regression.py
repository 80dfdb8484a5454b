"""`TwoStepRegressor` on rows that are, or only look like, a time series."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments.two_step import spurious
from torchsparse_ts.estimation.serial_errors import may_wander


@pytest.mark.parametrize("design", ["AR(0.8)", "random walks"])
def test_unrelated_series_are_seldom_related(design, generator):
    results = spurious.regression(20, generator, design)
    assert results["any false term"].mean() <= 0.2 < 0.6 <= results["with hc3"].mean()
    assert results["coverage"].mean() >= 0.9


@pytest.mark.parametrize("error_persistence", [0.0, 0.5, 1.0])
def test_true_terms_of_random_walks_stay_and_predictions_are_in_levels(error_persistence, rng):
    X = 50 + rng.normal(size=(300, 20)).cumsum(0)
    y = 7 + X[:, 3] - X[:, 5] + lfilter([1], [1, -error_persistence], rng.normal(size=300))
    model = ts.TwoStepRegressor().fit(X, y)
    np.testing.assert_allclose(model.coef_[[3, 5]], [1, -1], atol=0.2)
    np.testing.assert_allclose(model.predict(X), model.intercept_ + X @ model.coef_)
    assert np.mean(y - model.predict(X)) == pytest.approx(0, abs=0.05)
    assert ("subtracted" in model.summary().facts.get("Rows", "")) == (error_persistence == 1)


@pytest.mark.parametrize("direction", [0, 1, -1])
def test_independent_rows_lose_nothing_even_if_sorted(direction, rng):
    X = rng.normal(size=(300, 20))
    y = 0.4 * X[:, 0] + rng.normal(size=300)
    order = np.argsort(direction * y, stable=True)
    found, expected = (ts.TwoStepRegressor(cov_type=kind).fit(X[order], y[order]) for kind in ("auto", "hc3"))
    assert found.support_[0]
    assert found.summary().table.equals(expected.summary().table)


def test_a_forecast_of_many_steps_ahead_is_not_differenced(rng):
    series = lfilter([1], [1, -0.9], rng.normal(size=3006))
    model = ts.TwoStepRegressor().fit(series[:-6, None], series[6:])
    assert model.summary().facts["Standard errors"] == "sandwich (HAC)"
    assert model.coef_[0] == pytest.approx(0.9**6, abs=0.1)


def test_a_given_cov_type_is_taken_literally(rng):
    walks = rng.normal(size=(300, 3)).cumsum(0)
    for kind in ("hc3", "hac"):
        model = ts.TwoStepRegressor(cov_type=kind, keep=[0, 1], variance="constant").fit(
            walks[:, 1:], walks[:, 0]
        )
        np.testing.assert_allclose(
            model.coef_, sm.OLS(walks[:, 0], sm.add_constant(walks[:, 1:])).fit().params[1:]
        )
    with pytest.raises(ValueError, match="'auto', 'hc3', 'hac'"):
        ts.TwoStepRegressor(cov_type="robust").fit(walks, walks[:, 0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("rho", [0.5, 0.8, 0.85, 0.9, 0.95, 1.0])
def test_wandering_is_statsmodels_augmented_dickey_fuller_test(rho, rng):
    series = lfilter([1], [1, -rho], rng.normal(size=400))
    assert may_wander(series, 0, 1) == (sm.tsa.adfuller(series, 7, autolag=None)[1] > 0.01)
