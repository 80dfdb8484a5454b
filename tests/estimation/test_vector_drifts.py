"""Drifts that return a vector, and what else coupled systems need."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats

import torchsparse_ts as ts
from experiments import designs
from experiments.two_step.coupled import Kuramoto, lorenz_terms, neural
from tests.estimators import CASES, fitted


def ring(x, theta):
    return theta[0] * x + theta[1] * x.roll(1, -1) + theta[2] * x.roll(2, -1)


@pytest.fixture
def data(generator):
    X = designs.normal((300, 4), generator) + designs.normal((300, 1), generator)
    return X, ring(X, [0.5, -0.3, 0.0]) + designs.normal((300, 1), generator) + 0.3 * designs.normal(
        (300, 4), generator
    )


def test_a_vector_drift_is_stacked_least_squares_with_clustered_errors(data):
    X, y = data
    fit = ts.two_step(X, y, ring, [0.0] * 3, keep=[0, 1, 2], variance="constant")
    columns = np.stack([X.roll(shift, -1).numpy().ravel() for shift in range(3)], 1)
    weights = np.tile(1 / fit.h.numpy(), 300)
    peer = sm.WLS(y.numpy().ravel(), columns, weights).fit(
        cov_type="cluster", cov_kwds={"groups": np.arange(1200) // 4}
    )
    np.testing.assert_allclose(fit.coef, peer.params)
    np.testing.assert_allclose(fit.stderr, peer.bse, rtol=0.03)
    assert not np.allclose(fit.stderr, sm.OLS(y.numpy().ravel(), columns).fit().bse, rtol=0.2)


@pytest.mark.parametrize("options", [{}, {"lam": "cv", "threshold": 0.1}, {"cov_type": "hac"}])
def test_batches_of_vector_fits_select(options, data):
    X, y = data
    fit = ts.two_step(X, torch.stack([y, 2 * y]), ring, [0.0] * 3, **options)
    assert fit.support.tolist() == [[True, True, False]] * 2
    torch.testing.assert_close(
        fit.coef[1], 2 * ts.two_step(X, y, ring, [0.0] * 3, **options).coef, rtol=1e-4, atol=0
    )
    assert (fit.conf_int()[0] < fit.conf_int()[1]).all()


def test_the_score_of_a_vector_drift(data):
    (X, y), theta = data, torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    score, variance = ts.Score(ring, X, y), torch.tensor([1.0, 2, 3, 4], dtype=torch.float64)

    def loss(point):
        return ((y - ring(X, point)).square() / variance).mean() / 2

    torch.testing.assert_close(score(theta, variance), -torch.func.grad(loss)(theta))
    torch.testing.assert_close(
        score.jacobian(theta, variance), -torch.autograd.functional.hessian(loss, theta)
    )


def test_an_autoregression_shares_theta_and_not_its_variances(rng):
    x, scale = torch.zeros(800, 4).double(), np.array([1, 1, 2, 3])
    for now in range(1, 800):
        x[now] = ring(x[now - 1], [0.5, 0.3, 0]) + torch.from_numpy(scale * rng.normal(size=4))
    x[100, 1] = torch.nan
    model = ts.Autoregression(1, ring, [0.0] * 3).fit(x.numpy())
    assert model.coef_ == pytest.approx([0.5, 0.3, 0], abs=0.03)
    np.testing.assert_allclose(model.predict(x.numpy())[200:], ring(x[199:-1], model.coef_))
    np.testing.assert_allclose(model.residuals().std(), scale, rtol=0.1)
    band = model.forecast(1, combine=False)
    np.testing.assert_allclose((band["upper"] - band["lower"]) / 3.92, scale, rtol=0.15)
    assert model.summary().table.index.tolist() == ["theta[0]", "theta[1]"]
    with pytest.raises(ValueError, match="returns 2 values a row, but there are 4 series"):
        ts.Autoregression(1, lambda y, theta: ring(y, theta)[:, :2], [0.0] * 3).fit(x.numpy())


def test_a_module_of_oscillators_names_its_terms(generator):
    truth = Kuramoto(3).double().requires_grad_(False)
    truth.omega.copy_(torch.tensor([-2.0, 0.5, 2.0]))
    truth.A[0, 1] = 1.0
    path = ts.simulate.euler_maruyama(
        lambda x, _: truth(x), np.zeros(3), 3000, 0.05, substeps=2, generator=generator
    )
    model = ts.Diffusion(Kuramoto(3), keep="omega").fit(path, dt=0.05)
    assert model.summary().table.index.tolist() == ["omega[0]", "omega[1]", "omega[2]", "A[0, 1]"]
    np.testing.assert_allclose(model.noise_covariance_, np.eye(3), atol=0.08)
    assert model.forecast(2, n_paths=10).shape == (6, 3)


def test_eulers_bias_lets_no_term_in(rng):
    assert lorenz_terms(10, 400, rng)["F1"] > 0.99


def test_measurement_noise_is_not_fast_reversion(rng, generator):
    path = ts.simulate.ornstein_uhlenbeck(
        designs.vector([[-0.5]], generator), 20_000, 0.1, generator=generator
    )
    model = ts.OrnsteinUhlenbeck().fit(path.numpy() + 0.3 * rng.normal(size=path.shape), 0.1)
    assert model.coef_.item() == pytest.approx(-0.5, abs=0.08)
    assert model.noise_covariance_.item() == pytest.approx(1, rel=0.1)
    band = model.forecast(80).iloc[[0, -1]]
    np.testing.assert_allclose((band["upper"] - band["lower"]) / 3.92, np.sqrt([0.27, 1.09]), rtol=0.12)
    assert "Measurement noise" not in ts.OrnsteinUhlenbeck().fit(path, 0.1).summary().facts


def test_a_network_fits_a_double_well_with_or_without_a_frozen_layer(generator):
    path = ts.simulate.euler_maruyama(lambda x, _: x - x**3, 1.0, 3000, 0.1, substeps=2, generator=generator)
    network = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    torch.nn.utils.vector_to_parameters(
        torch.tensor([1, 1, 1, -1.5, 0, 1.5, 0.1, 0.1, 0.1, 0]), network.parameters()
    )
    states = np.array([-1.5, -0.5, 0.5, 1.5, 0])
    for trainable in (True, False):
        network[0].requires_grad_(trainable)
        model = ts.Diffusion(network, keep=["2.weight", "2.bias"]).fit(path, dt=0.1)
        assert np.sign(model.predict(states, dt=0.01)[1:] - states[:-1]).tolist() == [1, -1, 1, -1]


def test_a_network_does_not_run_off_to_where_its_score_vanishes():
    # On this path, Newton's steps lead to weights of 1e90, at which tanh has no slope.
    assert neural(np.random.default_rng(64))["error"] < 1


def test_a_basis_may_name_its_terms():
    def basis(lags):
        return {"last": lags[:, 0], "change": lags[:, 0] - lags[:, 1]}

    model = ts.Autoregression(2, basis=basis).fit(sunspots := ts.datasets.load_sunspots())
    assert model.terms_ == ["last", "change", "intercept"]
    np.testing.assert_allclose(model.predict(sunspots), ts.Autoregression(2).fit(sunspots).predict(sunspots))


def test_log_likelihoods(rng):
    x = rng.normal(size=300).cumsum() + rng.normal(size=300)
    model = ts.Autoregression(2, variance="constant").fit(x)
    np.testing.assert_allclose(model.log_likelihood(x), stats.norm.logpdf(x, model.predict(x), model.h_**0.5))
    path, decay = CASES["ou"][1][0], np.exp(-0.2)
    exact = stats.norm.logpdf(path[1:], decay * path[:-1], np.sqrt((1 - decay**2) / 2))
    assert np.nanmean(fitted("ou").log_likelihood(path)) == pytest.approx(exact.mean(), abs=0.01)


@pytest.mark.parametrize("shared", [False, True])
def test_a_coupled_drift_gets_a_season_where_it_has_one(shared, rng, tmp_path):
    def drift(x, theta):
        return torch.tanh(x) * theta

    season = np.outer(2 * np.sin(2 * np.pi * np.arange(624) / 12), [1, 0, 0])
    x = np.zeros((600, 3))
    for now in range(1, 600):
        x[now] = 0.6 * np.tanh(x[now - 1]) + season[now] + rng.normal(size=3)
    model = ts.Autoregression(1, drift, np.zeros(1 if shared else 3), deterministic="search").fit(x)
    assert model.background_[["kind", "period", "series"]].to_numpy().tolist() == [["season", 12, (0,)]]
    np.testing.assert_allclose(model.coef_, 0.6, atol=0.2)
    forecast = model.forecast(24)["mean"].unstack()
    assert np.corrcoef(forecast[0], season[600:, 0])[0, 1] > 0.9
    model.save(tmp_path / "model")
    np.testing.assert_allclose(ts.load(tmp_path / "model", drift=drift).residuals(), model.residuals())


@pytest.mark.parametrize("seed", range(4))
def test_edges_that_share_a_doubtful_shape_are_kept(seed):
    """An edge's t is small while the saturation K is in doubt, though its likelihood ratio is large."""
    rng = np.random.default_rng(seed)
    pairs = np.argwhere(~np.eye(12, dtype=bool))
    target, source = pairs[rng.choice(len(pairs), 60, replace=False)].T
    into = np.eye(12)[target]
    w = np.zeros(60)
    w[rng.choice(60, 10, replace=False)] = rng.uniform(6, 9, 10)
    base = rng.uniform(1, 3, 12)
    x = np.zeros((700, 12))
    for t in range(1, 700):
        x[t] = rng.poisson(base + 0.3 * x[t - 1] + (w * x[t - 1, source] / (6 + x[t - 1, source])) @ into)

    def drift(x, theta):
        edges = theta["w"] * x[:, source] / (theta["K"] + x[:, source])
        return theta["base"] + theta["own"] * x + edges @ torch.from_numpy(into)

    start = {"base": np.ones(12), "own": 0.0, "K": 1.0, "w": np.zeros(60)}
    model = ts.Autoregression(1, drift, start, keep=["base", "own", "K"]).fit(x[100:])
    found = np.asarray(model.params_["w"]) != 0
    assert found[w > 0].sum() >= 8
    assert not found[w == 0].any()
