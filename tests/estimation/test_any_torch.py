"""Whatever plain autograd can differentiate fits, and so do parameters that no gradient can find."""

import numpy as np
import pytest
import torch
from torch import nn

import torchsparse_ts as ts

SINGLE = torch.eye(4, dtype=torch.float32)


def added_in_place(x, theta):
    out = x[:, 0] * 0
    for j in range(4):
        out += x[:, j] * theta[j]
    return out


def assigned(x, theta):
    out = torch.zeros(len(x), 4)
    for j in range(4):
        out[:, j] = x[:, j] * theta[j]
    return out.sum(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, weights):
        return 2 * weights


def force(x, theta):
    place = x.detach().requires_grad_()
    potential = (place.square() @ theta).sum() / 2
    return torch.autograd.grad(potential, place, create_graph=True)[0].sum(1)


@pytest.mark.parametrize(
    "drift",
    [
        added_in_place,
        assigned,
        force,
        lambda x, theta: x.float() @ theta.float(),
        lambda x, theta: x @ SINGLE @ theta,
        lambda x, theta: Doubled.apply(x @ theta) / 2,
    ],
)
def test_each_way_to_write_a_linear_mean_gives_the_same_fit(drift, rng):
    X = rng.normal(size=(300, 4))
    y = X @ [2, 0, -1, 0] + rng.normal(size=300)
    plain = ts.TwoStepRegressor(lambda x, theta: x @ theta).fit(X, y)
    model = ts.TwoStepRegressor(drift).fit(X, y)
    np.testing.assert_allclose(model.coef_, plain.coef_, rtol=1e-6)
    np.testing.assert_allclose(model.conf_int(), plain.conf_int(), rtol=1e-6)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(1, 1, batch_first=True)
        self.out = nn.Linear(1, 1)

    def forward(self, x):
        return self.out(self.layer(x.unsqueeze(-1))[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(1, 2)
        self.layer = nn.MultiheadAttention(2, 1, batch_first=True)
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        tokens = self.embed(x.unsqueeze(-1))
        return self.out((tokens + self.layer(tokens, tokens, tokens)[0]).flatten(1))


@pytest.mark.parametrize("network", [Gated, Attending])
def test_torchs_own_layers_fit(network, rng):
    X = rng.normal(size=(100, 2))
    mean = np.tanh(X[:, 1])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = ts.TwoStepRegressor(network()).fit(X, mean + 0.1 * rng.normal(size=100))
    assert model.score(X, mean) > 0.9


def test_a_period_is_found_from_a_start_that_is_several_cycles_out(rng):
    time = np.arange(600)
    y = np.sin(2 * np.pi * time / 23.7) + rng.normal(size=600)
    for t in time[1:]:
        y[t] += 0.5 * y[t - 1]

    def cycle(x, theta):
        return x[:, :15] @ theta["lags"] + theta["size"] * torch.sin(
            2 * torch.pi * x[:, 15] / theta["period"]
        )

    start = {"lags": np.zeros(15), "size": 1.0, "period": 20.0}
    model = ts.Autoregression(15, cycle, start, keep="period").fit(y, exog=time)
    assert model.params_["period"] == pytest.approx(23.7, abs=0.1)


def test_a_threshold_is_where_a_search_by_least_squares_finds_it_and_has_no_interval(rng):
    X = rng.normal(size=(400, 2))
    y = np.where(X[:, 1] > 0.5, X[:, 0], -X[:, 0]) + 0.5 * rng.normal(size=400)

    def regimes(x, theta):
        return x[:, 0] * torch.where(x[:, 1] > theta["at"], theta["above"], theta["below"])

    def error(at):
        columns = X[:, :1] * np.column_stack([X[:, 1] > at, X[:, 1] <= at])
        return np.linalg.lstsq(columns, y)[1].sum()

    model = ts.TwoStepRegressor(regimes, {"at": -1.0, "above": 0.0, "below": 0.0}).fit(X, y)
    assert error(float(model.params_["at"])) == pytest.approx(min(map(error, np.sort(X[:, 1])[40:-40])))
    assert model.conf_int().isna().all(axis=1).tolist() == [True, False, False]


def test_a_recurrent_network_selects_whole_series(rng):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.news = nn.Linear(6, 2)
            self.memory = nn.Linear(2, 2, bias=False)
            self.out = nn.Linear(2, 1)

        def forward(self, lags):
            older, newer = (self.news(lags[:, 6 * k : 6 * k + 6]) for k in (1, 0))
            return self.out(torch.tanh(newer + self.memory(torch.tanh(older))))

    panel = rng.normal(size=(400, 6))
    panel[2:, 0] += 1.5 * np.tanh(panel[1:-1, 1]) + 0.8 * panel[:-2, 3]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = ts.Autoregression(2, Recurrent()).fit(panel)
    assert np.flatnonzero(model.params_["news.weight"][0].any(0)).tolist() == [1, 3]
    assert np.flatnonzero(np.asarray(model.inputs_)[0]).tolist() == [1, 3, 7, 9]
