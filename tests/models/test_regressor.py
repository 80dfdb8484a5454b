import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torchsparse_ts as ts


@pytest.fixture
def data(rng):
    X = pd.DataFrame(rng.normal(size=(200, 8)), columns=list("abcdefgh"))
    return X, 1 + 2 * X["a"] - X["d"] + rng.normal(size=200)


# Weights are precisions, as in weighted least squares. As counts, a population would shrink every interval.
NOT_COUNTS = {"check_sample_weight_equivalence_on_dense_data": "A weight is no number of repeated rows."}


@parametrize_with_checks([ts.TwoStepRegressor()], expected_failed_checks=lambda _: NOT_COUNTS)
def test_follows_scikit_learn(estimator, check):
    check(estimator)


def test_works_in_a_pipeline_and_a_grid_search(data, solver):
    pipeline = make_pipeline(StandardScaler(), ts.TwoStepRegressor(solver=solver))
    search = GridSearchCV(pipeline, {"twostepregressor__lam": [100.0, "auto"]}, cv=3).fit(*data)
    assert search.best_params_ == {"twostepregressor__lam": "auto"}


def test_the_papers_results_are_least_squares_on_the_support(data, solver):
    X, y = data
    model = ts.TwoStepRegressor(variance="constant", solver=solver).fit(X, y)
    reference = sm.OLS(y, X[["a", "d"]].assign(intercept=1.0)).fit(cov_type="HC3")
    table = model.summary(method="paper").table
    assert list(table.index) == ["a", "d", "intercept"]
    np.testing.assert_allclose(table[["lower", "upper"]], reference.conf_int())
    np.testing.assert_allclose(model.predict(X), reference.fittedvalues)
    test = model.wald_test([{"a": 1}, {"d": 1}], value=[2, -1], method="paper")
    assert test["statistic"] == pytest.approx(reference.wald_test("a = 2, d = -1", scalar=True).statistic)
    total = model.linear_combination({"a": 1, "d": 2}, method="paper")
    assert total["stderr"].item() == pytest.approx(reference.t_test("a + 2 * d").sd.item())


def test_columns_with_a_large_mean_keep_their_intercept(rng, solver):
    X = 10 + rng.normal(size=(2000, 5))
    model = ts.TwoStepRegressor(solver=solver).fit(X, 1 + 2 * X[:, 0] + 0.1 * rng.normal(size=2000))
    assert model.intercept_ == pytest.approx(1, abs=0.1)


def test_a_constant_column_changes_nothing(data, solver):
    X, y = data
    plain, padded = (ts.TwoStepRegressor(solver=solver).fit(table, y) for table in (X, X.assign(z=3.0)))
    np.testing.assert_allclose(padded.coef_, [*plain.coef_, 0])


def test_dependent_columns_give_a_certified_fit(data, solver):
    X, y = data
    X = X.assign(copy=X["a"], total=X["a"] + X["d"])
    model = ts.TwoStepRegressor(solver=solver).fit(X, y)
    assert model.converged_
    assert np.isfinite(model.summary().table).all(axis=None)
    assert np.std(y - model.predict(X)) < 1.1


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_only_rescale_the_coefficients(data, unit, solver):
    X, y = data
    plain = ts.TwoStepRegressor(solver=solver).fit(X, y)
    units = np.where(X.columns == "a", unit, 1.0)
    np.testing.assert_allclose(
        ts.TwoStepRegressor(solver=solver).fit(X * units, y).coef_ * units, plain.coef_
    )
    np.testing.assert_allclose(ts.TwoStepRegressor(solver=solver).fit(X, y * unit).coef_ / unit, plain.coef_)


def test_small_coefficients_survive_beside_large_ones(rng, solver):
    X = rng.normal(size=(200, 10))
    y = 1e3 * X[:, 0] + 1e-3 * X[:, 1] + 1e-4 * rng.normal(size=200)
    assert np.flatnonzero(ts.TwoStepRegressor(solver=solver).fit(X, y).coef_).tolist() == [0, 1]


def test_large_counts_with_an_exponential_mean(rng, solver):
    X = rng.normal(size=(300, 6))
    model = ts.TwoStepRegressor("exponential", solver=solver).fit(
        X, rng.poisson(1000 * np.exp(0.3 * X[:, 2]))
    )
    np.testing.assert_allclose(model.coef_, [0, 0, 0.3, 0, 0, 0], atol=0.01)


@pytest.mark.parametrize("lam", [[0.1], [0.01, 1.0, 0.1], "cv"])
def test_any_grid_of_lambdas_works(data, lam, solver):
    assert np.flatnonzero(ts.TwoStepRegressor(lam=lam, solver=solver).fit(*data).coef_).tolist() == [0, 3]


def test_more_terms_than_rows(rng, solver):
    X = rng.normal(size=(60, 600))
    model = ts.TwoStepRegressor(solver=solver).fit(X, 3 * X[:, 7] + rng.normal(size=60))
    assert np.flatnonzero(model.coef_).tolist() == [7]
    with pytest.raises(ValueError, match="Too few rows"):
        ts.TwoStepRegressor().fit(X[:3], X[:3, 0])


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype("Int64"),
        lambda X: X.astype("float32"),
        lambda X: X.to_numpy().tolist(),
        lambda X: X.to_numpy()[::-1].copy()[::-1],
        lambda X: torch.tensor(X.to_numpy(), requires_grad=True),
    ],
)
def test_any_container_gives_the_same_fit(data, convert):
    X, y = (100 * data[0]).round(), data[1]
    np.testing.assert_allclose(
        ts.TwoStepRegressor().fit(convert(X), y).coef_, ts.TwoStepRegressor().fit(X, y).coef_
    )


def test_changed_columns_are_named(data):
    X, y = data
    model = ts.TwoStepRegressor().fit(X, y)
    with pytest.raises(ValueError, match=r"out of order: 'b', 'a'"):
        model.predict(X[list("bacdefgh")])
    with pytest.raises(ValueError, match="missing: 'a'; unseen: 'z'"):
        model.predict(X.rename(columns={"a": "z"}))


def test_a_modules_parameter_names_reach_the_summary(data, solver):
    module = torch.nn.Linear(8, 1)
    before = module.weight.detach().clone()
    model = ts.TwoStepRegressor(module, keep="bias", solver=solver).fit(*data)
    assert list(model.summary().table.index) == ["weight[0, 0]", "weight[0, 3]", "bias"]
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_dict_of_parameters_fits_with_autograd_switched_off(data, mode):
    def drift(y, parameters):
        return y @ parameters["slope"] + parameters["level"]

    with mode():
        model = ts.TwoStepRegressor(drift, {"slope": np.zeros(8), "level": 0.0}, keep="level").fit(*data)
        assert list(model.summary().table.index) == ["slope[0]", "slope[3]", "level"]


def test_names_stay_text_in_a_notebook(data):
    X, y = data
    page = ts.TwoStepRegressor().fit(X.rename(columns={"a": "<b>x</b>"}), y).summary()._repr_html_()
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page


def test_a_response_in_another_order_is_refused(data):
    with pytest.raises(ValueError, match="different orders"):
        ts.TwoStepRegressor().fit(data[0], data[1][::-1])


def test_an_integer_label_comes_before_a_position(data):
    model = ts.TwoStepRegressor(keep=[1]).fit(data[0].set_axis(range(7, -1, -1), axis=1), data[1])
    assert np.flatnonzero(model.support_).tolist() == [0, 3, 6]


def test_a_fit_that_collapses_to_a_blind_point_says_so(rng):
    X = rng.normal(size=(400, 6))

    def twins(y, theta):
        return theta[0] * torch.tanh(y @ theta[2:8]) + theta[1] * torch.tanh(y @ theta[8:])

    start = np.array([1, 1, *[0.3] * 6, *[0.31] * 6])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = ts.TwoStepRegressor(twins, start).fit(X, y := 3 * np.tanh(X[:, 0]) + rng.normal(size=400))
    assert model.converged_ == (model.score(X, y) > 0.5) == (not caught)
