import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.optimize import curve_fit

import torchsparse_ts as ts
from experiments import designs


@pytest.fixture
def data(generator):
    """The mean depends on column 0 and the variance on column 0 or 4."""
    X, noise = designs.normal((3000, 6), generator), designs.normal((3000,), generator)
    return X, lambda variance: 2 * X[:, 0] + variance.sqrt() * noise


def squared_residuals(X, y):
    return sm.OLS(y.numpy(), sm.add_constant(X[:, 0].numpy())).fit().resid ** 2


def test_quadratic_recovers_the_negative_binomial_law(generator):
    counts = ts.simulate.inar([0.5], 2.0, 40_000, size=4.0, generator=generator)
    h = ts.two_step(*ts.lagged(counts, 2)).h
    mean = designs.vector([3.0, 6.0, 10.0], generator)
    torch.testing.assert_close(h[0] + h[1] * mean + h[2] * mean**2, mean + mean**2 / 4, rtol=0.08, atol=0)


def test_sparse_finds_a_driver_outside_the_support_and_equals_a_gamma_model(data):
    X, respond = data
    y = respond(X[:, 4].exp())
    fit = ts.two_step(X, y)
    gamma = sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(squared_residuals(X, y), sm.add_constant(X[:, 4].numpy(), prepend=False), gamma).fit()
    assert fit.h.nonzero().flatten().tolist() == [4, 6]
    np.testing.assert_allclose(fit.h[[4, 6]], expected.params, atol=1e-5)


def test_sparse_is_constant_when_nothing_drives_the_variance(data):
    X, respond = data
    assert ts.two_step(X, respond(torch.ones(3000))).variance.std() < 1e-12


def test_linear_is_least_squares_on_the_support_and_is_floored(data):
    X, respond = data
    y = respond((2 * X[:, 0]).exp().clamp_max(20))
    fit, squares = ts.two_step(X, y, variance="linear"), squared_residuals(X, y)
    expected = sm.OLS(squares, sm.add_constant(X[:, 0].numpy(), prepend=False)).fit()
    assert expected.fittedvalues.min() < 0
    np.testing.assert_allclose(fit.h[[0, 6]], expected.params)
    np.testing.assert_allclose(fit.variance, expected.fittedvalues.clip(0.1 * squares.mean()))


def test_a_users_function_is_fitted_by_least_squares(data):
    X, respond = data
    y = respond(torch.exp(0.5 + 0.7 * X[:, 4]))
    fit = ts.two_step(
        X, y, variance=lambda y, h: torch.exp(h["a"] + h["b"] * y[:, 4]), h_init={"a": 0, "b": 0}
    )
    expected, _ = curve_fit(
        lambda x, a, b: np.exp(a + b * x), X[:, 4].numpy(), squared_residuals(X, y), ftol=1e-14
    )
    np.testing.assert_allclose(fit.h, expected, rtol=1e-5)


def test_kernel_is_a_leave_one_out_average(data):
    X, respond = data
    truth = 0.5 + X[:, 0] ** 2
    y = respond(truth)
    x = (X[:, 0] / X[:, 0].std(correction=0)).numpy()
    kernel = np.exp(-(np.subtract.outer(x, x) ** 2) / (2 * 0.3**2)) * (1 - np.eye(3000))
    given = ts.two_step(X, y, variance=ts.KernelVariance(0.3))
    np.testing.assert_allclose(given.variance, kernel @ squared_residuals(X, y) / kernel.sum(1), rtol=1e-6)
    chosen = ts.two_step(X, y, variance="kernel")
    assert chosen.h < 1
    assert (chosen.variance / truth - 1).abs().median() < 0.15


def test_self_weights_enter_the_score(data):
    X, respond = data
    y = respond(torch.ones(3000))
    fit = ts.two_step(X, y, variance="constant", self_weight=lambda y: 1 / (1 + y[:, 0] ** 2))
    expected = sm.WLS(
        y.numpy(), sm.add_constant(X[:, 0].numpy(), prepend=False), 1 / (1 + X[:, 0].numpy() ** 2)
    )
    np.testing.assert_allclose(fit.theta[fit.active], expected.fit().params)


def test_default_self_weights_disarm_a_wild_feature(data):
    X, respond = data
    y = respond(torch.ones(3000))
    X[0, 0] = 1e3
    assert float(ts.two_step(X, y, keep=[0], self_weight=True).coef[0]) == pytest.approx(2, abs=0.1)
    assert ts.two_step(X, y, keep=[0], variance="constant").coef[0] < 0.1
