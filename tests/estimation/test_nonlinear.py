import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy.optimize import least_squares, minimize

import torchsparse_ts as ts
from experiments import designs
from experiments.two_step import nonlinear


def sample(name, generator, replications=3):
    study = nonlinear.STUDIES[name]
    X = designs.correlated_columns((replications, 300, 30), 0.5, generator)
    truth = designs.sparse(max(30, max(study.truth) + 1), study.truth, generator)
    return study.drift, X, study.draw(study.drift(X.flatten(0, 1), truth).view(-1, 300), generator), truth


@pytest.mark.parametrize("name", nonlinear.STUDIES)
def test_first_step_is_feasible_and_the_refit_is_least_squares(name, solver, generator):
    drift, X, y, truth = sample(name, generator)
    fit = ts.two_step(X, y, drift, torch.zeros_like(truth), variance="constant", solver=solver)
    assert fit.converged.all()
    assert (nonlinear.violation(fit, drift, X, y) <= 1e-6).all()
    support = fit.support[0]
    assert support[truth != 0].all()

    def residual(values):
        return (
            y[0] - drift(X[0], torch.zeros_like(truth).masked_scatter(support, torch.from_numpy(values)))
        ).numpy()

    expected = least_squares(residual, truth[support].numpy(), ftol=1e-14, xtol=1e-14).x
    np.testing.assert_allclose(fit.coef[0, support], expected, rtol=1e-4)


def test_first_step_has_the_least_norm_that_a_general_solver_finds(generator):
    X = designs.correlated_columns((200, 4), 0.8, generator)
    y = torch.tanh(X[:, 0] - X[:, 1]) + 0.2 * designs.normal((200,), generator)

    def drift(features, theta):
        return torch.tanh(features @ theta)

    fit, score = ts.two_step(X, y, drift, lam=0.02), ts.Score(drift, X, y)
    bound, scale = fit.lam.numpy(), fit.lam.numpy() / 0.02

    def slack(parts):
        value = score(torch.from_numpy(parts[:4] - parts[4:])).numpy()
        return np.concatenate([bound - value, bound + value])

    best = minimize(
        lambda parts: np.tile(scale, 2) @ parts,
        np.array([1.0, 0, 0, 0, 0, 1, 0, 0]),
        bounds=[(0, None)] * 8,
        constraints={"type": "ineq", "fun": slack},
        tol=1e-12,
    )
    np.testing.assert_allclose(fit.dantzig_coef, best.x[:4] - best.x[4:], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "drift", "family"),
    [("exp", "exponential", sm.families.Poisson()), ("logistic", "logistic", sm.families.Binomial())],
)
def test_ready_drifts_equal_statsmodels_glm(name, drift, family, generator):
    _, X, y, _ = sample(name, generator, 1)
    fit = ts.two_step(X[0], y[0], drift, variance="constant")
    expected = sm.GLM(
        y[0].numpy(), sm.add_constant(X[0][:, fit.support].numpy(), prepend=False), family
    ).fit()
    np.testing.assert_allclose(fit.theta[fit.active], expected.params, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"lam": 0.1, "threshold": 0.05}, {"lam": "cv"}])
def test_a_linear_function_equals_the_built_in_drift(options, solver, generator):
    counts = designs.DESIGNS["case1"](1, generator)
    X, y = counts.features[0], counts.response[0]
    built_in = ts.two_step(X, y, solver=solver, **options)
    own = ts.two_step(
        X, y, lambda y, t: y @ t[:-1] + t[-1], torch.zeros(11), keep=[10], solver=solver, **options
    )
    for name in ("theta", "theta_stderr", "dantzig_theta"):
        torch.testing.assert_close(getattr(own, name), getattr(built_in, name), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(own.conf_int(), built_in.conf_int(terms=range(11)), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "options", [{"drift": "exponential"}, {"drift": nonlinear.exponential, "theta_init": [0] * 11}]
)
def test_counts_in_the_thousands_with_an_exponential_mean(options, generator):
    X = designs.normal((200, 10), generator)
    fit = ts.two_step(X, torch.poisson(1000 * torch.exp(0.3 * X[:, 2]), generator), **options)
    assert fit.converged
    torch.testing.assert_close(
        fit.theta, designs.sparse(11, {2: 0.3, 10: np.log(1000)}, generator), atol=0.01, rtol=0
    )


def test_a_square_is_fitted_from_a_start_away_from_zero(generator):
    X = designs.normal((400, 10), generator)
    y = (X[:, 0] + X[:, 1]) ** 2 + 0.3 * designs.normal((400,), generator)
    fit = ts.two_step(X, y, lambda y, theta: (y @ theta) ** 2, torch.full((10,), 0.1))
    assert fit.converged
    torch.testing.assert_close(fit.coef.abs(), designs.sparse(10, {0: 1, 1: 1}, generator), atol=0.02, rtol=0)


def test_separable_classes_are_not_reported_as_converged(generator):
    X = designs.normal((100, 4), generator)
    assert not ts.two_step(X, (X[:, 0] > 0).double(), "logistic", keep=[0]).converged


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fits_work_where_autograd_is_switched_off(mode, generator):
    drift, X, y, _ = sample("tanh", generator, 1)
    expected = ts.two_step(X, y, drift)
    with mode():
        one = torch.ones(30, dtype=torch.float64)
        fit = ts.two_step(X + 0, y + 0, lambda y, theta: drift(y, theta * one))
        torch.testing.assert_close(fit.coef, expected.coef)
        torch.testing.assert_close(fit.conf_int(terms=[0]), expected.conf_int(terms=[0]))
