"""A user's drift fits from a naive start, within its bounds, or as a network."""

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares, nnls
from torch import nn

import torchsparse_ts as ts
from experiments import drift_designs as designs
from experiments.further_drifts import blowflies
from experiments.scoreboard import drifts
from torchsparse_ts.estimation.means import structure
from torchsparse_ts.estimation.separable import Separation


@pytest.mark.parametrize(("name", "start"), [("lstar", "ones"), ("hill", "zeros"), ("mixture", "random")])
def test_a_naive_start_reaches_the_truths_error(name, start, rng):
    assert drifts.shaped(name, start, rng)["good"]


def test_starts_are_on_the_scale_of_the_data():
    assert drifts.sunspots()["MSE"] < 175


def test_bounded_weights_are_non_negative_least_squares(rng):
    X = rng.normal(size=(200, 4))
    y = X @ [1, -1, 0.5, -0.2] + rng.normal(size=200)
    model = ts.TwoStepRegressor(
        designs.weighted_sum, {"weight": np.zeros(4)}, keep="weight", variance="constant"
    )
    np.testing.assert_allclose(
        model.set_params(bounds={"weight": (0, None)}).fit(X, y).coef_, nnls(X, y)[0], atol=1e-6
    )


def test_a_curved_drift_stops_at_its_bound_as_scipy_does(rng):
    def drift(x, theta):
        return theta[0] * x[:, 0] / (theta[1] + x[:, 0])

    X = rng.uniform(0, 10, (300, 1))
    y = drift(X, [2, 3]) + rng.normal(0, 0.1, 300)
    expected = least_squares(lambda theta: y - drift(X, theta), [1, 1], bounds=([-9, 0.5], [9, 2])).x
    fit = ts.two_step(X, y, drift, [1.0, 1.0], bounds={1: (0.5, 2)}, variance="constant")
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-5)
    assert fit.converged


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": {"weight": (1, 2)}}, r"weight\[0\] starts outside"),
        ({"bounds": {"weight": (0, 0)}}, "must be below"),
        ({"bounds": {"weight": 0}}, "must be a pair"),
        ({"bounds": {"K": (0, 1)}}, "bounds names 'K'"),
        ({"bounds": [(0, 1)]}, "must be a dict"),
        ({"select": "inputs", "lam": 0.1}, "its own λ"),
        ({"select": "weights"}, "select must be"),
    ],
)
def test_bad_options_are_named(options, cause, rng):
    with pytest.raises(ValueError, match=cause):
        ts.TwoStepRegressor(designs.weighted_sum, {"weight": np.zeros(2)}, **options).fit(
            rng.normal(size=(50, 2)), rng.normal(size=50)
        )


def test_only_the_product_of_two_parameters_is_identified(rng):
    X = rng.normal(size=(200, 2))
    model = ts.TwoStepRegressor(
        lambda x, t: t[0] * t[1] * x[:, 0] + t[2] * x[:, 1], [1.0, 1.0, 0.0], keep=[0, 1]
    )
    table = model.fit(X, X.sum(1) + rng.normal(size=200)).summary().table
    assert table["lower"].isna().tolist() == [True, True, False]


def test_a_network_finds_its_inputs(rng):
    scores = drifts.neural(rng)
    assert scores["exact selection"]
    assert scores["test MSE"] < 0.15


def test_each_series_of_a_panel_gets_its_own_network(rng):
    panel = rng.normal(size=(400, 3))
    panel[1:, 2] += 2 * np.abs(panel[:-1, 0])
    torch.manual_seed(0)
    model = ts.Autoregression(1, nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))).fit(panel)
    assert np.argwhere(model.inputs_).tolist() == [[2, 0]]
    assert model.granger(0.01).query("significant")[["source", "target"]].to_numpy().tolist() == [[0, 2]]


def test_a_separable_drift_equals_its_dense_fit(rng, monkeypatch):
    path, weights = designs.tanh_net(4, rng)
    model = ts.Diffusion(designs.tanh_net_drift, {"W": 0 * weights}, variance="constant")
    separate = model.fit(path, dt=0.1).summary().table
    assert Separation.of(model._result.fit.design)
    assert (model.support_ == (weights.ravel() != 0)).all()
    monkeypatch.setattr(Separation, "of", lambda _: None)
    dense = model.fit(path, dt=0.1).summary().table
    np.testing.assert_allclose(separate["coef"], dense["coef"], rtol=1e-4)
    np.testing.assert_allclose(separate["stderr"], dense["stderr"], rtol=0.1)


def test_a_shared_parameter_is_not_separable():
    rows, theta = torch.ones(3, 2).double(), torch.zeros(3).double()
    assert structure.output_of_each(lambda x, t: x * t[:2], rows, theta).tolist() == [0, 1, -1]
    assert structure.output_of_each(lambda x, t: x * t[:2] + t[2], rows, theta) is None


def test_a_drift_gets_a_background_and_keeps_its_features_and_theta(rng, tmp_path):
    def drift(lags, theta):
        assert lags.shape[1] == len(theta) == 3
        return torch.tanh(lags @ theta)

    x = np.zeros(500)
    for t in range(1, 500):
        x[t] = np.tanh(0.8 * x[t - 1]) + np.sin(2 * np.pi * t / 25) + rng.normal(0, 0.5)
    model = ts.Autoregression(3, drift, deterministic="search").fit(x)
    assert model.background_["period"].tolist() == [25]
    assert model.inputs_.tolist() == model.support_.tolist() == [True, False, False]
    assert np.nanstd(model.predict(x) - x) < 0.53
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ts.load(tmp_path / "model", drift=drift).forecast(3), model.forecast(3))


def test_a_term_that_vanishes_at_the_start_is_found(rng):
    design = blowflies(rng)
    model = ts.TwoStepRegressor(design.drift, design.start("zeros", rng), keep=list(design.shapes))
    model.fit(design.features, design.response)
    assert np.flatnonzero(model.support_[:12]).tolist() == [6]
    assert model.coef_[-1] == pytest.approx(400, rel=0.05)
