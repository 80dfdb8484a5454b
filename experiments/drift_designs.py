"""Nonlinear drifts from the literature, with data that they generate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

import torchsparse_ts as ts
from experiments import common, designs

Rng = np.random.Generator
Parameters = dict[str, Tensor]
BURN_IN = 200
TANH_STEP, LORENZ_STEP = 0.1, 0.01
QUADRATIC = ts.Polynomial(2, interactions=True)


@dataclass(frozen=True)
class Shaped:
    """A drift with sparse `amplitudes`, given at their true values, and `shapes`, given at their start.

    It `selects` if an amplitude of zero takes its term out of the mean.
    """

    drift: Callable[[Tensor, Parameters], Tensor]
    features: np.ndarray
    response: np.ndarray
    mean: np.ndarray
    amplitudes: dict[str, np.ndarray]
    shapes: dict[str, Any]
    selects: bool = True
    bounds: dict[str, tuple[float, None]] | None = None

    def start(self, kind: str, rng: Rng) -> dict[str, Any]:
        """Amplitudes at "zeros"; everything at "ones"; or "random", with noise on the zeros."""
        start = {name: np.zeros_like(value) for name, value in self.amplitudes.items()} | self.shapes
        if kind == "ones":
            return {name: np.ones(np.shape(value)) for name, value in start.items()}
        spread = 0.1 if kind == "random" else 0.0
        noise = {name: spread * rng.normal(size=np.shape(value)) for name, value in start.items()}
        noise |= {name: np.abs(noise[name]) for name in self.bounds or ()}
        return {name: np.where(value == 0, noise[name], value) for name, value in start.items()}


def sparse(length: int, entries: dict[int, float]) -> np.ndarray:
    return np.array([entries.get(j, 0.0) for j in range(length)], dtype=float)


def mean_of(drift: Callable[[Tensor, Parameters], Tensor], rows: Any, truth: dict[str, Any]) -> np.ndarray:
    parameters = {name: torch.tensor(value, dtype=torch.float64) for name, value in truth.items()}
    return drift(torch.tensor(rows), parameters).numpy()


def _autoregression(drift: Any, amplitudes: Any, shapes: Any, starts: Any, sd: float, rng: Rng) -> Shaped:
    """1,000 rows of 8 lags, from lag 1 up."""
    rows, values = [np.zeros(8)], []
    for shock in sd * rng.normal(size=1000 + BURN_IN):
        values.append(mean_of(drift, rows[-1][None], amplitudes | shapes)[0] + shock)
        rows.append(np.append(values[-1], rows[-1][:-1]))
    features, response = np.array(rows[BURN_IN:-1]), np.array(values[BURN_IN:])
    return Shaped(
        drift, features, response, mean_of(drift, features, amplitudes | shapes), amplitudes, starts
    )


def lstar_drift(x: Tensor, p: Parameters) -> Tensor:
    return x @ p["a"] + torch.sigmoid(p["slope"] * (x[:, 0] - p["threshold"])) * (x @ p["b"])


def lstar(rng: Rng) -> Shaped:
    amplitudes = {"a": sparse(8, {0: 0.8, 1: -0.4}), "b": sparse(8, {0: -0.9, 1: 0.7})}
    shapes, starts = {"slope": 4.0, "threshold": 0.5}, {"slope": 1.0, "threshold": 0.0}
    return _autoregression(lstar_drift, amplitudes, shapes, starts, 1.0, rng)


def sunspot_lstar(x: Tensor, p: Parameters) -> Tensor:
    """With an intercept in each regime, and the transition on lag 2."""
    low, high = (p[name][0] + x @ p[name][1:] for name in "ab")
    return low + torch.sigmoid(p["slope"] * (x[:, 1] - p["threshold"])) * high


def expar_drift(x: Tensor, p: Parameters) -> Tensor:
    return x @ p["a"] + torch.exp(-p["decay"] * x[:, 0] ** 2) * (x @ p["b"])


def expar(rng: Rng) -> Shaped:
    amplitudes = {"a": sparse(8, {0: 0.5, 1: -0.3}), "b": sparse(8, {0: 0.9, 1: -0.5})}
    return _autoregression(expar_drift, amplitudes, {"decay": 2.0}, {"decay": 1.0}, 0.5, rng)


def hill_drift(x: Tensor, p: Parameters) -> Tensor:
    return p["base"] + (x ** p["h"] / (p["K"] ** p["h"] + x ** p["h"])) @ p["V"]


def hill(rng: Rng) -> Shaped:
    X, amplitudes = rng.lognormal(0, 0.8, (500, 10)), {"V": sparse(10, {0: 2, 1: -1.5, 2: 1})}
    mean = mean_of(hill_drift, X, amplitudes | {"base": 0.5, "K": [0.5, 2] + [1] * 8, "h": 2})
    starts = {"base": 0.0, "K": np.ones(10), "h": 1.0}
    return Shaped(hill_drift, X, rng.normal(mean, 0.2), mean, amplitudes, starts)


def sir_drift(x: Tensor, p: Parameters) -> Tensor:
    """The features are the susceptible, the infected, and the covariates."""
    return p["contact"] * x[:, 0] / 1e5 * (x[:, 1] + 1) ** p["mixing"] * torch.exp(x[:, 2:] @ p["effect"])


def sir(rng: Rng) -> Shaped:
    amplitudes = {"effect": sparse(20, {0: 0.15, 5: -0.1})}
    truth = amplitudes | {"contact": 10.0, "mixing": 0.9}
    susceptible, infected, rows, cases = 15_000.0, 100.0, [], []
    for covariates in rng.normal(size=(500, 20)):
        rows.append([susceptible, infected, *covariates])
        infected = float(rng.poisson(mean_of(sir_drift, np.array(rows[-1:]), truth)[0]))
        susceptible += 100 - infected
        cases.append(infected)
    X = np.array(rows)
    return Shaped(
        sir_drift,
        X,
        np.array(cases),
        mean_of(sir_drift, X, truth),
        amplitudes,
        {"contact": 1.0, "mixing": 1.0},
    )


def index_drift(x: Tensor, p: Parameters) -> Tensor:
    """The first input has weight 1, which fixes the scale of the index."""
    index = x[:, 0] + x[:, 1:] @ p["weight"]
    knots = torch.linspace(-4, 4, 5, dtype=x.dtype, device=x.device)
    return torch.tanh(p["slope"] * (index[:, None] - knots)) @ p["height"]


def index(rng: Rng) -> Shaped:
    X, weight = rng.normal(size=(500, 30)), sparse(29, {2: -0.8, 7: 0.6})
    u = X[:, 0] + X[:, 1:] @ weight
    mean, starts = np.sin(u) + 0.3 * u, {"height": np.zeros(5), "slope": 1.0}
    return Shaped(index_drift, X, rng.normal(mean, 0.3), mean, {"weight": weight}, starts)


def mixture_drift(x: Tensor, p: Parameters) -> Tensor:
    return x @ torch.exp(p["log_weight"])


def mixture(rng: Rng) -> Shaped:
    X, weight = rng.normal(size=(500, 15)), sparse(15, {0: 0.5, 1: 0.3, 2: 0.2})
    response = rng.normal(X @ weight, 0.3)
    return Shaped(mixture_drift, X, response, X @ weight, {"log_weight": np.zeros(15)}, {}, selects=False)


def weighted_sum(x: Tensor, p: Parameters) -> Tensor:
    return x @ p["weight"]


def bounded_mixture(rng: Rng) -> Shaped:
    weights = {"weight": sparse(15, {0: 0.5, 1: 0.3, 2: 0.2})}
    return replace(
        mixture(rng), drift=weighted_sum, amplitudes=weights, selects=True, bounds={"weight": (0, None)}
    )


SHAPED = {
    "bounded mixture": bounded_mixture,
    "lstar": lstar,
    "expar": expar,
    "hill": hill,
    "sir": sir,
    "index": index,
    "mixture": mixture,
}


def neural(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    X = designs.correlated_columns((1000, 20), 0.5, common.torch_generator(rng)).numpy()
    return X, rng.normal(np.sin(1.5 * X[:, 0]) + 0.7 * X[:, 1] * X[:, 2] + np.tanh(2 * X[:, 3]), 0.3)


def _two_parents(nodes: int, least: float, most: float, rng: Rng) -> np.ndarray:
    weights = np.zeros((nodes, nodes))
    for node, row in enumerate(weights):
        parents = (node + rng.choice(np.arange(1, nodes), 2, replace=False)) % nodes
        row[parents] = rng.uniform(least, most, 2) * rng.choice([-1, 1], 2)
    return weights


def tanh_net_drift(x: Tensor, p: Parameters) -> Tensor:
    return -x + torch.tanh(x @ p["W"].T)


def tanh_net(nodes: int, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """A path, and W."""
    weights, substeps = _two_parents(nodes, 1, 2, rng), 10
    x, step, path = np.zeros(nodes), TANH_STEP / substeps, []
    for shock in rng.normal(0, 0.7 * step**0.5, ((2000 + BURN_IN) * substeps, nodes)):
        x = x + step * (np.tanh(weights @ x) - x) + shock
        path.append(x)
    return np.array(path[BURN_IN * substeps :: substeps]), weights


def ricker_drift(x: Tensor, p: Parameters) -> Tensor:
    return x * torch.exp(p["r"] + x @ p["W"].T)


def ricker(rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """A path of 30 species, whose growth rates put the equilibrium at 1; and W."""
    weights = _two_parents(30, 0.15, 0.3, rng) - np.eye(30)
    path = [np.ones(30)]
    for shock in rng.normal(0, 0.2, (500 + BURN_IN, 30)):
        path.append(path[-1] * np.exp(weights @ (path[-1] - 1) + shock))
    return np.array(path[-500:]), weights


def quadratic_drift(x: Tensor, p: Parameters) -> Tensor:
    return QUADRATIC(x) @ p["A"].T


def lorenz63(noise: float, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """A path measured with `noise` times each series' spread, and its coefficients on `QUADRATIC`."""
    # The terms are x, y, z, xx, xy, xz, yy, yz and zz.
    rows = {0: -10, 1: 10}, {0: 28, 1: -1, 5: -1}, {2: -8 / 3, 4: 1}
    truth = np.array([sparse(9, row) for row in rows])  # type: ignore[arg-type]
    times, upper = LORENZ_STEP * np.arange(2000), np.triu_indices(3)

    def slope(_: float, x: np.ndarray) -> np.ndarray:
        return truth @ np.append(x, np.outer(x, x)[upper])

    path = solve_ivp(slope, times[[0, -1]], [-8, 8, 27], "DOP853", times, rtol=1e-10, atol=1e-10).y.T
    return path + noise * path.std(0) * rng.normal(size=path.shape), truth
