"""Each simulator against its known moments."""

import numpy as np
import pytest
import torch
from scipy import linalg

import torchsparse_ts as ts


@pytest.mark.parametrize(
    ("thinning", "offspring_variance"), [("poisson", 0.5), ("binomial", 0.25), ("negative_binomial", 0.75)]
)
def test_inar(thinning, offspring_variance, generator):
    x = ts.simulate.inar([0.5], 2.0, 2, thinning=thinning, batch=(40_000,), burn_in=30, generator=generator)
    assert float(x.mean()) == pytest.approx(4, rel=0.02)
    assert float(x.var()) == pytest.approx((4 * offspring_variance + 2) / 0.75, rel=0.03)
    assert float(x.T.corrcoef()[0, 1]) == pytest.approx(0.5, abs=0.02)


def test_multivariate_inar(generator):
    coef = np.array([[[0.3, 0.0], [0.4, 0.2]], [[0.0, 0.2], [0.0, 0.0]]])
    x = ts.simulate.inar(coef, [1.0, 0.5], 1, batch=(20_000,), burn_in=60, generator=generator)
    np.testing.assert_allclose(
        x.mean((0, 1)), np.linalg.solve(np.eye(2) - coef.sum(0), [1.0, 0.5]), rtol=0.02
    )


def test_autoregression_with_state_dependent_noise(generator):
    x = ts.simulate.autoregression(
        lambda lags, theta: lags @ theta,
        [0, 0.5],
        2,
        3,
        noise=lambda lags: (1 + 0.1 * lags[:, 0] ** 2).sqrt(),
        batch=(40_000,),
        burn_in=40,
        generator=generator,
    )
    np.testing.assert_allclose(x.T.cov()[0], np.array([1, 0, 0.5]) / 0.65, atol=0.04)


def test_hawkes(generator):
    branching, baseline = np.array([[0.3, 0.0], [0.4, 0.2]]), np.array([1.0, 0.5])
    times, marks = ts.simulate.hawkes(
        baseline, branching, 200.0, decay=5.0, batch=(2000,), generator=generator
    )
    counts = torch.stack([(marks == mark).sum(-1) for mark in (0, 1)]).double()
    inverse = np.linalg.inv(np.eye(2) - branching)
    np.testing.assert_allclose(counts.mean(1) / 200, inverse @ baseline, rtol=0.01)
    np.testing.assert_allclose(
        counts.cov() / 200, inverse @ np.diag(inverse @ baseline) @ inverse.T, rtol=0.15
    )
    assert not (times.diff() < 0).any()


def test_ornstein_uhlenbeck_is_exact_for_long_steps(generator):
    coef, noise = np.array([[-1.0, 2.0], [0.0, -0.5]]), np.array([[1.0, 0.5], [0.5, 2.0]])
    y = ts.simulate.ornstein_uhlenbeck(
        coef, 2, 1.5, mean=[3, 0], covariance=noise, batch=(200_000,), generator=generator
    )
    stationary = linalg.solve_continuous_lyapunov(coef, -noise)
    covariance = y.flatten(1).T.cov().numpy()
    np.testing.assert_allclose(
        covariance[2:], np.hstack([linalg.expm(1.5 * coef) @ stationary, stationary]), rtol=0.03
    )
    np.testing.assert_allclose(y.mean((0, 1)), [3, 0], atol=0.03)


def test_euler_maruyama_gives_geometric_brownian_motion(generator):
    x = ts.simulate.euler_maruyama(
        lambda x, _: 0.2 * x, 1.0, 11, 0.1, noise=lambda x, _: 0.3 * x, batch=(40_000,), generator=generator
    )
    np.testing.assert_allclose([x[:, -1].mean(), x[:, -1].log().std()], [np.exp(0.2), 0.3], rtol=0.015)


SIMULATORS = [
    lambda g: ts.simulate.inar([0.5], 1.0, 5, size=2.0, burn_in=3, generator=g),
    lambda g: ts.simulate.autoregression(lambda y, theta: y @ theta, [0.5], 1, 5, burn_in=3, generator=g),
    lambda g: ts.simulate.hawkes(1.0, [0.5], 9.0, blocks=[0, 1], generator=g)[0],
    lambda g: ts.simulate.ornstein_uhlenbeck(-1.0, 5, 0.1, generator=g),
    lambda g: ts.simulate.euler_maruyama(lambda x, _: -x, 0.0, 5, 0.1, generator=g),
]


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_seeded(simulate):
    assert torch.equal(*(simulate(torch.Generator("cpu").manual_seed(3)) for _ in range(2)))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: ts.simulate.inar([3.0], 1.0, 10), ValueError, "exploded"),
        (lambda: ts.simulate.inar([0.5], 1.0, 10**13), ValueError, "at most"),
        (lambda: ts.simulate.inar([0.5], 1.0, 10**7, batch=(10**6,)), MemoryError, "GB"),
        (lambda: ts.simulate.hawkes(1.0, 2.0, 100.0, max_events=10_000), ValueError, "not stationary"),
        (lambda: ts.simulate.ornstein_uhlenbeck(1.0, 5, 0.1), ValueError, "pass start"),
    ],
)
def test_endless_simulations_are_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
