import math

import numpy as np
import pytest
import torch

import torchsparse_ts as ts
from experiments import designs


def saturating(y, theta):
    return torch.tanh(y[:, :2] @ theta[:2]) * theta[2] + y[:, 2] * theta[3].exp()


def differences(function, theta, step=1e-5):
    steps = step * torch.eye(len(theta), dtype=theta.dtype)
    return torch.stack([(function(theta + move) - function(theta - move)) / (2 * step) for move in steps], -1)


@pytest.fixture
def data(generator):
    return (
        designs.normal((40, 3), generator),
        designs.normal((40,), generator),
        designs.normal((4,), generator),
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_score_and_jacobian_match_finite_differences(data, weighted):
    X, y, theta = data
    variance = 0.5 + X[:, 0] ** 2 if weighted else None
    score = ts.Score(saturating, X, y)

    def half_mean_square(point):
        return ((y - saturating(X, point)) ** 2 / (1 if variance is None else variance)).mean() / 2

    torch.testing.assert_close(score(theta, variance), -differences(half_mean_square, theta))
    torch.testing.assert_close(
        score.jacobian(theta, variance), differences(lambda t: score(t, variance), theta)
    )


@pytest.mark.parametrize(
    ("drift", "link"), [(None, lambda x: x), ("exponential", torch.exp), ("logistic", torch.sigmoid)]
)
def test_ready_drifts_have_the_quasi_likelihood_score(data, drift, link):
    X, y, theta = data[0], data[1].sigmoid(), data[2][:3]
    score = ts.Score(drift, X, y)
    torch.testing.assert_close(score(theta), X.T @ (y - link(X @ theta)) / 40)
    torch.testing.assert_close(score.jacobian(theta), differences(score, theta))


def test_leading_dimensions_broadcast(generator):
    X, y, theta = (designs.normal(shape, generator) for shape in [(2, 1, 20, 3), (3, 20), (3, 4)])
    score = ts.Score(saturating, X, y)
    for i, j in np.ndindex(2, 3):
        alone = ts.Score(saturating, X[i, 0], y[j])
        torch.testing.assert_close(score(theta)[i, j], alone(theta[j]))
        torch.testing.assert_close(score.jacobian(theta)[i, j], alone.jacobian(theta[j]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_works_where_it_is_switched_off(data, mode):
    X, y, theta = data
    expected = ts.Score(saturating, X, y).jacobian(theta)
    with mode():
        torch.testing.assert_close(ts.Score(saturating, X + 0, y + 0).jacobian(theta + 0), expected)


def test_lagged_is_a_view_in_time_order():
    x = torch.arange(12.0).view(2, 6)
    features, response = ts.lagged(x, 2)
    assert features[1].tolist() == [[6, 7], [7, 8], [8, 9], [9, 10]]
    assert response[1].tolist() == [8, 9, 10, 11]
    assert features.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("drift", "cause"),
    [
        (lambda y, t: y[:, 0] * t[0].item() + y[:, 1] * t[1], "torch operations"),
        (lambda y, t: y[:, 0] * math.exp(t[0]) + y[:, 1] * t[1], "torch operations"),
        (lambda y, t: y @ torch.tensor([t[0], t[1], t[2]]), "torch operations"),
        (lambda y, t: y @ t.detach(), "torch operations"),
        (lambda y, t: y @ t if y[0, 0] > 0 else y @ -t, "torch.where|mixes rows"),
        (lambda y, t: (y - y.mean(0)) @ t, "mixes rows"),
        (lambda y, t: (y @ t).cumsum(0), "mixes rows"),
        (lambda y, t: (y @ t).unsqueeze(1), "shape"),
        (lambda y, t: (y @ t).sum(), "shape"),
        (lambda y, t: (y @ t).log(), "NaN or infinite"),
        (lambda y, t: (y @ t).abs().sqrt(), "gradient is NaN"),
        (lambda y, t: (y @ t) ** 2, "gradient is zero.*theta_init"),
        (lambda y, t: y @ t[:3] + t[3], "theta_init sets their number"),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_faulty_drift_is_caught_and_explained(data, drift, cause):
    with pytest.raises(ValueError, match=f"(?s){cause}"):
        ts.two_step(data[0], data[1], drift)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_a_sound_drift_passes_in_any_units(data, unit):
    assert ts.two_step(data[0] * unit, data[1], lambda y, t: torch.tanh(y @ t)).converged
