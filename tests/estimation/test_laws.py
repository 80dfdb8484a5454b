"""Drifts that return a law or carry a state, against plain loops, scipy and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize, stats
from torch import distributions as D

import torchsparse_ts as ts
from experiments.law_designs import DESIGNS
from torchsparse_ts.linalg.recursion import linear_recursion

START = {"w": 0.1, "a": 0.1, "b": 0.5}


def garch(y, theta, variance):
    variance = theta["w"] + theta["a"] * y[:, 0] ** 2 + theta["b"] * variance
    return D.Normal(0.0, variance.sqrt()), variance


def returns(n, seed=0):
    x, variance = np.random.default_rng(seed).normal(size=n), 1.0
    for t in range(1, n):
        variance = 0.1 + 0.2 * x[t - 1] ** 2 + 0.7 * variance
        x[t] *= variance**0.5
    return x


def variances_by_loop(x, w, a, b):
    """Of x[1:], and of the next value."""
    found = [1.0]
    for value in x:
        found.append(found[-1] if np.isnan(value) else w + a * value**2 + b * found[-1])
    return np.array(found[1:])


def fit_garch(x, **settings):
    return ts.Autoregression(1, garch, START, state_init=1.0, **settings).fit(x)


@pytest.fixture(scope="module")
def fitted():
    x = returns(1500)
    return x, fit_garch(x)


@pytest.mark.parametrize(("n", "size"), [(1, 1), (2, 2), (37, 1), (64, 3)])
def test_a_linear_recursion_is_the_loop(n, size):
    torch.manual_seed(0)
    factors, inputs = torch.randn(2, n, size, size).double() / 2, torch.randn(2, n, size, 4).double()
    state, expected = torch.zeros(2, size, 4).double(), []
    for t in range(n):
        expected.append(state := factors[:, t] @ state + inputs[:, t])
    assert torch.allclose(linear_recursion(factors, inputs), torch.stack(expected, 1))


def test_garch_reaches_the_maximum_of_a_plain_likelihood(fitted):
    x, model = fitted

    def densities(theta):
        return stats.norm.logpdf(x[1:], 0, variances_by_loop(x[:-1], *theta) ** 0.5)

    best = optimize.minimize(lambda theta: -densities(theta).sum(), [0.1, 0.2, 0.7], method="Nelder-Mead").x
    assert (np.abs(model.coef_ - best) < 0.02 * model.stderr_).all()
    assert np.allclose(model.log_likelihood(x)[1:], densities(model.coef_))
    assert np.allclose(model.states_, variances_by_loop(x[:-1], *model.coef_))
    assert list(model.params_) == list(START)
    scores = sm.tools.numdiff.approx_fprime(model.coef_, densities, centered=True)
    assert np.allclose(model.stderr_, np.diag(np.linalg.inv(scores.T @ scores)) ** 0.5, rtol=0.2)


def test_forecasts_continue_the_state(fitted):
    x, model = fitted
    w, a, b = model.coef_
    history = np.append(x[:300], 6.0)
    paths = model.forecast_paths(4, history=history, n_paths=40_000)
    expected = [variances_by_loop(history, w, a, b)[-1]]
    for _ in range(3):
        expected.append(w + (a + b) * expected[-1])
    assert np.allclose(paths.var(axis=1), expected, rtol=0.05)
    assert not model.forecast(2)["mean"].any()
    assert model.simulate(5, random_state=0).equals(model.simulate(5, random_state=0))


def test_diagnostics_and_backtests_use_the_law(fitted):
    x, model = fitted
    assert model.diagnostics().tests["uniform_p"].item() > 0.01
    assert abs(model.residuals(standardised=True).var() - 1) < 0.05
    assert "Normal law" in str(model.summary())
    held_out = ts.backtest(model, x, steps=2, train=1400)
    variances = variances_by_loop(x[:-1], *fit_garch(x[:1400]).coef_)[-100:]
    log_score = -stats.norm.logpdf(x[-100:], 0, variances**0.5).mean()
    assert held_out.table.loc[1, "log score"] == pytest.approx(log_score)
    assert np.corrcoef(held_out.forecasts.groupby("origin")["upper"].first(), variances**0.5)[0, 1] > 0.95


def test_runs_restart_the_state_and_gaps_carry_it_on():
    runs = [returns(500, 1), returns(400, 2)]
    runs[1][100:103] = np.nan
    model = fit_garch([pd.Series(run) for run in runs])
    expected = np.concatenate([variances_by_loop(run[:-1], *model.coef_) for run in runs])
    assert np.allclose(model.states_, expected)
    paths = model.forecast_paths(1, n_paths=40_000)
    assert np.allclose(
        paths.var(axis=1), [variances_by_loop(run, *model.coef_)[-1] for run in runs], rtol=0.04
    )


def test_a_saved_law_opens_with_its_drift_and_no_other(fitted, tmp_path):
    _, model = fitted
    model.save(tmp_path / "model")
    loaded = ts.load(tmp_path / "model", drift=garch)
    pd.testing.assert_frame_equal(loaded.forecast(3), model.forecast(3))
    pd.testing.assert_frame_equal(loaded.conf_int(), model.conf_int())
    with pytest.raises(ValueError, match="not the one that was fitted"):
        ts.load(tmp_path / "model", drift=lambda y, theta, state: garch(2 * y, theta, state))


def test_bounds_hold():
    assert fit_garch(returns(800), bounds={"b": (0, 0.55)}).params_["b"] == 0.55


def test_a_batch_is_its_fits_one_by_one():
    features, response = ts.lagged(torch.tensor(np.stack([returns(600, seed) for seed in range(3)])), 1)
    settings = {"state_init": 1.0, "keep": list(START)}
    batch = ts.two_step(features, response, garch, START, **settings)
    for number in range(3):
        one = ts.two_step(features[number], response[number], garch, START, **settings)
        assert ((batch.coef[number] - one.coef).abs() < 0.02 * one.stderr).all()
        assert torch.allclose(batch.stderr[number], one.stderr, rtol=0.1)
    assert batch.states.shape == (3, 599, 1)


@pytest.mark.parametrize("name", DESIGNS)
def test_selection_is_exact_from_a_naive_start(name):
    design = DESIGNS[name]
    x, exog = design.simulated(0)
    model = ts.Autoregression(
        design.lags, design.drift, design.theta_init(), keep=list(design.start), state_init=design.state_init
    ).fit(x, exog)
    assert np.nansum(model.log_likelihood(x, exog)) == pytest.approx(
        design.log_likelihood(x, exog, model.params_)
    )
    assert np.nansum(model.log_likelihood(x, exog)) > design.log_likelihood(x, exog, design.truth)
    for effect in design.effects:
        assert torch.equal(model.params_[effect] != 0, design.truth[effect] != 0)


def test_an_outlier_among_the_lags_does_not_hide_that_lag():
    design = DESIGNS["student"]
    x, exog = design.simulated(4)
    assert x.abs().max() > 70
    model = ts.Autoregression(10, design.drift, design.theta_init(), keep=list(design.start)).fit(x, exog)
    assert abs(model.params_["on_mean"][0] - 0.5) < 0.06


def test_a_poisson_law_is_statsmodels_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = rng.poisson(np.exp(0.5 + 0.4 * X[:, 1]))
    model = ts.TwoStepRegressor(lambda x, theta: D.Poisson((theta[0] + x @ theta[1:]).exp()), np.zeros(5))
    model.fit(X, y)
    expected = sm.Poisson(y, sm.add_constant(X[:, 1])).fit(disp=0, cov_type="HC0")
    assert model.support_.tolist() == [True, False, True, False, False]
    assert np.allclose(model.coef_[[0, 2]], expected.params, atol=1e-3)
    assert np.allclose(model.stderr_[[0, 2]], expected.bse, rtol=0.05)
    assert np.allclose(model.predict(X), expected.predict(), rtol=1e-2)


class Logistic(D.Distribution):
    """A law of one's own, with nothing but the two methods."""

    def __init__(self, centre, width):
        self.centre, self.width = centre, width
        super().__init__(validate_args=False)

    def log_prob(self, value):
        z = (value - self.centre) / self.width
        return -z - 2 * torch.nn.functional.softplus(-z) - self.width.log()

    def sample(self, sample_shape=()):
        return self.centre + self.width * torch.rand_like(self.centre).logit()


def transformed_logistic(centre, width):
    uniform = D.Uniform(torch.zeros_like(centre), 1.0)
    return D.TransformedDistribution(uniform, [D.SigmoidTransform().inv, D.AffineTransform(centre, width)])


@pytest.mark.parametrize("law", [Logistic, transformed_logistic])
def test_a_law_with_no_formula_for_its_mean(law):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    y = 2 * X[:, 0] + 0.5 * rng.logistic(size=500)
    model = ts.TwoStepRegressor(lambda x, theta: law(x @ theta[:3], theta[3]), [0, 0, 0, 1.0]).fit(X, y)
    best = optimize.minimize(lambda t: -stats.logistic.logpdf(y, t[0] * X[:, 0], t[1]).sum(), [2, 0.5]).x
    assert np.allclose(model.coef_, [best[0], 0, 0, best[1]], atol=1e-3)
    assert np.abs(model.predict(X) - best[0] * X[:, 0]).max() < 0.15


def test_each_series_of_a_panel_gets_its_own_law():
    x = np.random.default_rng(0).normal(size=(600, 2))
    x[1:, 1] *= np.exp(0.5 * x[:-1, 0])
    start = {"level": 0.0, "scale": np.zeros(2)}
    model = ts.Autoregression(1, lambda y, t: D.Normal(0.0, (t["level"] + y @ t["scale"]).exp()), start)
    model.fit(pd.DataFrame(x, columns=["a", "b"]))
    assert np.allclose(model.params_["scale"], [[0, 0], [0.5, 0]], atol=0.07)
    history = pd.DataFrame({"a": [0.0, 2.0], "b": 0.0})
    assert np.allclose(model.forecast_paths(1, history=history).std(axis=1), [1, np.e], rtol=0.2)
    assert model.log_likelihood(x)[1:].shape == (599, 2)


def test_one_law_for_several_series():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 800)
    for t in range(1, 800):
        x[t, 1] += 0.5 * x[t - 1, 0]

    def drift(y, theta):
        covariance = torch.eye(2) + theta["rho"] * (1 - torch.eye(2))
        return D.MultivariateNormal(y @ theta["A"].T, covariance.double())

    table = pd.DataFrame(x, columns=["a", "b"])
    model = ts.Autoregression(1, drift, {"A": np.zeros((2, 2)), "rho": 0.1}).fit(table)
    assert np.allclose(model.coef_, [0, 0, 0.5, 0, 0.6], atol=0.06)
    rho = model.coef_[-1]
    law = stats.multivariate_normal([0, 0], [[1, rho], [rho, 1]])
    assert np.allclose(model.log_likelihood(table).sum(axis=1)[1:], law.logpdf(model.residuals()), atol=1e-5)
    assert abs(np.corrcoef(model.forecast_paths(1))[0, 1] - rho) < 0.05
    assert (model.diagnostics().tests["uniform_p"] > 0.01).all()
    assert list(model.predict(table)) == ["a", "b"]


def test_a_mean_with_a_state_is_the_moving_average():
    noise = np.random.default_rng(0).normal(size=801)
    x = noise[1:] + 0.6 * noise[:-1]

    def moving_average(y, theta, state):
        mean = theta[0] * (y[:, 0] - state["mean"]) + y[:, 1:] @ theta[1:]
        return mean, {"mean": mean}

    model = ts.Autoregression(4, moving_average, np.zeros(4), state_init={"mean": 0.0}).fit(x)
    expected = sm.tsa.ARIMA(x, order=(0, 0, 1), trend="n").fit()
    assert np.allclose(model.coef_, [expected.params[0], 0, 0, 0], atol=0.01)
    assert np.allclose(model.forecast(2, n_paths=20_000)["mean"], expected.forecast(2), atol=0.03)
    assert np.allclose(model.predict(x)[20:], expected.predict()[20:], atol=0.06)


def test_a_module_comes_back_fitted():
    class Heteroscedastic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 2)

        def forward(self, x):
            mean, log_scale = self.layer(x).unbind(1)
            return D.Normal(mean, log_scale.exp())

    torch.manual_seed(0)
    X = torch.randn(600, 3)
    y = X[:, 0] + (0.5 * X[:, 1]).exp() * torch.randn(600)
    module = Heteroscedastic()
    model = ts.TwoStepRegressor(module, select="parameters").fit(X, y)
    assert np.allclose(model.module_.layer.weight.detach(), [[1, 0, 0], [0, 0.5, 0]], atol=0.08)
    assert np.allclose(model.module_(X).mean.detach(), model.predict(X), atol=1e-5)
    assert module.layer.weight.all()


def test_the_law_of_a_step_finds_jumps():
    rng = np.random.default_rng(0)
    steps = rng.uniform(0.05, 0.15, 3000)
    x = np.zeros(3001)
    for t, dt in enumerate(steps):
        x[t + 1] = (
            x[t] - x[t] * dt + 0.5 * dt**0.5 * rng.normal() + (rng.random() < 0.5 * dt) * rng.normal(0, 2)
        )

    def step(y, theta, dt):
        chance = theta["rate"] * dt
        variance = theta["noise"] ** 2 * dt
        scales = torch.stack([variance, variance + theta["jump"] ** 2], 1).sqrt()
        mean = (theta["a"] * y[:, 0] + theta["b"] * y[:, 0] ** 2) * dt
        choice = D.Categorical(torch.stack([1 - chance, chance], 1))
        return D.MixtureSameFamily(choice, D.Normal(mean[:, None], scales))

    series = pd.Series(x, np.append(0, steps.cumsum()))
    model = ts.Diffusion(step, {"a": 0.0, "b": 0.0, "noise": 1.0, "rate": 1.0, "jump": 1.0}).fit(series)
    assert model.coef_[1] == 0
    assert (np.abs(model.coef_ - [-1, 0, 0.5, 0.5, 2]) <= 3 * model.stderr_).all()
    assert np.allclose(model.predict(series)[1:], x[:-1] * (1 + model.coef_[0] * steps))
    changes = model.forecast_paths(1, n_paths=20_000).iloc[0]
    assert stats.kurtosis(changes) > 10
    assert np.isfinite(model.log_likelihood(series)[1:]).all()
    with pytest.raises(ValueError, match=r"drift\(y, theta, dt\)"):
        ts.Diffusion(lambda y, theta: D.Normal(theta[0] * y[:, 0], 1.0)).fit(series)


@pytest.mark.parametrize(
    ("drift", "settings", "message"),
    [
        (lambda y, t: D.Poisson(t[0].exp() + 0 * y[:, 0]), {}, "rules out the value -2 in row 30"),
        (lambda y, t: D.Normal(0.0, t[0] + y[:, 0]), {}, "invalid in row 31"),
        (lambda y, t, s: (s, t[0] * 1e9 * s), {"state_init": 1.0}, "state explodes .* from row 35"),
        (lambda y, t, s: t[0] * s, {"state_init": 1.0}, "returns .a mean or a law, the new state"),
        (lambda y, t, s: (s, t[0] * y), {"state_init": 1.0}, r"state of shape \(2, 1\) for \(2,\)"),
        (lambda y, t: D.Normal(t[0] * y[:, 0], 1.0), {"loss": ts.Quantile(0.5)}, "leave loss out"),
        (lambda y, t: D.Normal(t[0] * y[:, 0], 1.0), {"variance": "sparse"}, "leave variance out"),
        (lambda y, t: D.Normal(t[0] * y[:, 0], 1.0), {"deterministic": "search"}, "No background"),
        (None, {"state_init": 1.0}, "state_init is for a drift of your own"),
    ],
)
def test_mistakes_are_named(drift, settings, message):
    x = np.random.default_rng(0).poisson(3, 100).astype(float)
    x[30] = -2
    with pytest.raises(ValueError, match=message):
        ts.Autoregression(1, drift, [1.0], **settings).fit(x)


def test_a_fit_leaves_torch_as_it_was():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    fit_garch(returns(300)).forecast(2)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match="scale"):
        D.Normal(0.0, -1.0)


def test_intervals_take_the_observed_hessian_where_that_makes_them_wider(rng):
    """The rate is not log-linear, so a gamma law's observed Hessian differs from its information."""
    x = rng.normal(size=4000)
    y = rng.exponential(0.2 + np.exp(-(x**2)))

    def waiting(x, theta):
        return D.Exponential(torch.exp(-theta[0] - theta[1] * x[:, 0]))

    model = ts.TwoStepRegressor(waiting, [0.0, 0.0], keep=[0, 1]).fit(x[:, None], y)
    peer = sm.GLM(y, sm.add_constant(x), sm.families.Gamma(sm.families.links.Log())).fit(cov_type="HC0")
    assert model.stderr_[1] < 0.7 * peer.bse[1]
    assert model.summary().table["stderr"].iloc[1] == pytest.approx(peer.bse[1], rel=0.05)
    assert model.linear_combination([0, 1])["stderr"].item() == pytest.approx(peer.bse[1], rel=0.05)
