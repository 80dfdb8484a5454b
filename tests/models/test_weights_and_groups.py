"""`sample_weight` and `groups`, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import torchsparse_ts as ts

FIRM = np.arange(400) // 10


def firms(rng, columns=6):
    """40 firms over 10 years, with a firm's effect in each column and in the noise."""
    X = rng.normal(size=(400, columns)) + rng.normal(size=(40, columns))[FIRM]
    return X, 1 + X[:, 0] + rng.normal(size=400) + rng.normal(size=40)[FIRM]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("clustered", [False, True])
def test_tables_are_those_of_statsmodels_and_are_saved(weighted, clustered, rng, tmp_path):
    X, y = firms(rng)
    weights = rng.uniform(1e3, 1e4, 400) if weighted else np.ones(400)
    names = pd.Series([f"firm {number}" for number in FIRM])
    model = ts.TwoStepRegressor(cov_type="hc3").fit(X, y, weights, names if clustered else None)
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": FIRM}} if clustered else {"cov_type": "HC3"}
    peer = sm.WLS(y, sm.add_constant(X, prepend=False), weights).fit(**errors, use_t=clustered)
    np.testing.assert_allclose(model.conf_int(), peer.conf_int())
    np.testing.assert_allclose(model.p_values(), peer.pvalues, atol=1e-12)
    both = np.eye(7)[[1, 2]]
    assert model.wald_test(both)["p_value"] == pytest.approx(peer.wald_test(both, scalar=True).pvalue)
    total = model.linear_combination(both.sum(0))[["lower", "upper"]]
    np.testing.assert_allclose(total, peer.t_test(both.sum(0)).conf_int())
    model.save(tmp_path / "model")
    loaded = ts.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.conf_int(), model.conf_int())
    assert str(loaded.summary()) == str(model.summary())


@pytest.mark.parametrize("drift", ["exponential", "logistic"])
def test_clustered_counts_and_choices_agree_with_a_generalised_linear_model(drift, rng):
    X, signal = firms(rng, 2)
    y = rng.poisson(np.exp(signal / 3)) if drift == "exponential" else signal > 1
    family = sm.families.Poisson() if drift == "exponential" else sm.families.Binomial()
    peer = sm.GLM(y, sm.add_constant(X, prepend=False), family)
    peer = peer.fit(cov_type="cluster", cov_kwds={"groups": FIRM})
    model = ts.TwoStepRegressor(drift, keep=[0, 1]).fit(X, y, groups=FIRM)
    np.testing.assert_allclose(model.coef_, peer.params[:2], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(model.stderr_, peer.bse[:2], rtol=1e-2)


@pytest.mark.parametrize("columns", [6, 200])
def test_clustered_intervals_cover_and_selection_is_not_fooled(columns, rng):
    truth = np.eye(columns)[0]
    models = [ts.TwoStepRegressor().fit(*firms(rng, columns), groups=FIRM) for _ in range(15)]
    bounds = np.array([model.conf_int(terms=range(6)) for model in models])
    assert ((bounds[..., 0] <= truth[:6]) & (truth[:6] <= bounds[..., 1])).mean() >= 0.88
    assert np.mean([(model.support_ != truth).sum() for model in models]) < 0.5


def test_weights_decide_what_is_selected_and_zero_leaves_a_row_out(rng):
    X = rng.normal(size=(300, 20))
    noise = np.where(np.arange(300) < 60, 0.1, 10)
    y = 0.2 * X[:, 3] + noise * rng.normal(size=300)
    weights = noise**-2.0
    y[-1], weights[-1] = 1e9, 0
    model = ts.TwoStepRegressor().fit(X, y, weights)
    assert np.flatnonzero(model.support_).tolist() == [3]
    assert model.n_obs_ == 299


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"sample_weight": -np.ones(400)}, "negative"),
        ({"sample_weight": np.ones(40)}, "each of the 400 rows"),
        ({"groups": np.zeros(400)}, "two different labels"),
        ({"groups": np.where(FIRM, FIRM, np.nan)}, "label in every row"),
    ],
)
def test_bad_weights_and_groups_are_named(given, cause, rng):
    with pytest.raises(ValueError, match=cause):
        ts.TwoStepRegressor().fit(*firms(rng), **given)
