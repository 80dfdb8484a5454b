"""What combining costs where the truth is sparse, bands for walks and totals, and responses to shocks."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from statsmodels.tsa.api import VAR

import torchsparse_ts as ts
from experiments import common, designs

Rng = np.random.Generator
FITTED, STEPS = 1000, 12


def cost(model: Any, path: np.ndarray) -> dict[str, float]:
    model.fit(path[:FITTED])
    sparse, combined = ((model.predict(path, combine=combine) - path)[FITTED:] for combine in (False, True))
    return {"error over the sparse model's": np.sqrt(np.square(combined).mean() / np.square(sparse).mean())}


def counts(max_lag: int, series: int, rng: Rng) -> dict[str, float]:
    seed = common.torch_generator(rng)
    coef = designs.CASE_LAGS if series == 1 else designs.network(series, seed)[None]
    return cost(ts.INAR(max_lag), ts.simulate.inar(coef, 0.5, 2 * FITTED, generator=seed).numpy())


def bent(lags: torch.Tensor, theta: torch.Tensor) -> torch.Tensor:
    return torch.sin(2 * lags) @ theta


def custom(rng: Rng) -> dict[str, float]:
    theta = torch.tensor([1.0, 0, 0.6, 0, 0], dtype=torch.float64)
    path = ts.simulate.autoregression(bent, theta, 5, 2 * FITTED, generator=common.torch_generator(rng))
    return cost(ts.Autoregression(5, bent), path.numpy())


def walk(max_lag: int, rng: Rng) -> dict[str, float]:
    path = rng.normal(size=124).cumsum()
    band = ts.Autoregression(max_lag).fit(path[:100]).forecast(24, n_paths=1000)
    covered = (band["lower"] <= path[100:]) & (band["upper"] >= path[100:])
    return {"covered at 1": covered.iloc[0], "covered at the end": covered.iloc[-1]}


def totals(rng: Rng) -> dict[str, float]:
    """Twenty count series whose rates share a gamma shock in each week."""
    panel = rng.poisson(8 * rng.gamma(10, 0.1, (410, 1)), (410, 20))
    paths = ts.INAR(2).fit(panel[:400]).forecast_paths(10, n_paths=500).groupby(level=0).sum()
    lower, upper = paths.quantile([0.025, 0.975], axis=1).to_numpy()
    return {"covered at the end": ((lower <= panel[400:].sum(1)) & (upper >= panel[400:].sum(1))).mean()}


def var(series: int, n: int, rng: Rng) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A VAR(1) with strong and weak links and correlated noise; its matrix; and its covariance."""
    own = np.eye(series)
    matrix = 0.6 * own + 0.25 * np.roll(own, 1, 0) + 0.06 * np.roll(own, 3, 0)
    covariance = 0.4 ** np.abs(np.subtract.outer(*[np.arange(series)] * 2))
    path = rng.multivariate_normal(np.zeros(series), covariance, n + 100)
    for now in range(1, len(path)):
        path[now] += matrix @ path[now - 1]
    return path[100:], matrix, covariance


def responses(rng: Rng) -> dict[str, float]:
    path, matrix, covariance = var(20, 500, rng)
    table = ts.Autoregression(2).fit(path).impulse_response(0, STEPS)
    truth = np.concatenate(
        [np.linalg.matrix_power(matrix, step) @ covariance[0] for step in range(STEPS + 1)]
    )
    covered = ((table["lower"] <= truth) & (table["upper"] >= truth)).to_numpy().reshape(STEPS + 1, -1)[1:]
    large = truth.reshape(STEPS + 1, -1)[1:] > 0.05
    return {f"step {step}": covered[step - 1].mean() for step in (1, 2, 4, 8, 12)} | {
        "above 0.05": covered[large].mean()
    }


def full_shares(path: np.ndarray, max_lag: int, steps: int) -> np.ndarray:
    fit = VAR(path).fit(max_lag)
    squares = np.square(fit.ma_rep(steps - 1) @ fit.sigma_u).sum(0) / fit.sigma_u.diagonal()
    return squares / squares.sum(1, keepdims=True)


def connectedness(rng: Rng) -> dict[str, float]:
    path = var(5, 300, rng)[0]
    shares = ts.Autoregression(2).fit(path).connectedness(10).to_numpy()
    return {"largest gap, points": 100 * np.abs(shares - full_shares(path, 2, 10)).max()}


STUDIES: dict[str, Any] = {
    "case2": partial(counts, 20, 1),
    "case4": partial(counts, 1, 200),
    "custom": custom,
    "walk1": partial(walk, 1),
    "walk10": partial(walk, 10),
    "totals": totals,
    "responses": responses,
    "connectedness": connectedness,
}


def main(argv: list[str] | None = None) -> None:
    warnings.simplefilter("ignore", ts.NonStationaryWarning)
    common.tabulate_studies(STUDIES, "combination", __doc__, 200, argv)


if __name__ == "__main__":
    main()
