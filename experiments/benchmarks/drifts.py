"""Drifts of one's own beside other tools, on one thread: Adam with an ℓ1 penalty, and PySINDy's weak form.

Adam's penalty and threshold are the best of a small grid in hindsight, and only that one run is timed. Then a
batch of nonlinear fits is timed against a loop, and `granger()` is tried on a network's inputs.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import torchsparse_ts as ts
from experiments import common
from experiments import drift_designs as designs
from experiments.two_step.coupled import f1

PENALTIES = (1e-4, 1e-3, 1e-2)
THRESHOLDS = (0.02, 0.05, 0.1, 0.3)
ADAM_STEPS, ADAM_RATE = 300, 0.05
BATCH = 20
Row = dict[str, Any]


def adam(drift: Callable, start: dict[str, np.ndarray], x: Tensor, y: Tensor, penalty: float) -> np.ndarray:
    parameters = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    optimiser = torch.optim.Adam(parameters.values(), ADAM_RATE)
    for _ in range(ADAM_STEPS):
        optimiser.zero_grad()
        loss = (y - drift(x, parameters)).square().mean(0).sum() / 2 + penalty * parameters["W"].abs().sum()
        loss.backward()
        optimiser.step()
    return parameters["W"].detach().numpy()


def beside_adam(model: Any, fit: Callable[[], Any], x: np.ndarray, y: np.ndarray, truth: np.ndarray) -> Row:
    seconds, _ = common.timed(fit, 1)
    row = {"seconds": seconds, "F1": f1(model.support_[: truth.size], truth.ravel() != 0)}
    runs = [
        common.timed(
            partial(adam, model.drift, model.theta_init, torch.tensor(x), torch.tensor(y), penalty), 1
        )
        for penalty in PENALTIES
    ]
    score, seconds = max(
        (f1(abs(found) > cut, truth != 0), took) for took, found in runs for cut in THRESHOLDS
    )
    return row | {"peer": "Adam", "peer's seconds": seconds, "peer's F1": score}


def tanh_net(nodes: int, rng: np.random.Generator) -> Row:
    path, truth = designs.tanh_net(nodes, rng)
    model = ts.Diffusion(designs.tanh_net_drift, {"W": np.zeros_like(truth)})
    rates = np.diff(path, axis=0) / designs.TANH_STEP
    return beside_adam(model, partial(model.fit, path, dt=designs.TANH_STEP), path[:-1], rates, truth)


def ricker(rng: np.random.Generator) -> Row:
    path, truth = designs.ricker(rng)
    start = {"W": np.zeros_like(truth), "r": np.zeros(len(truth))}
    model = ts.Autoregression(1, designs.ricker_drift, start, keep="r")
    return beside_adam(model, partial(model.fit, path), path[:-1], path[1:], truth)


def lorenz63(noise: float, rng: np.random.Generator) -> Row:
    path, truth = designs.lorenz63(noise, rng)
    model = ts.Diffusion(basis=designs.QUADRATIC)
    seconds, _ = common.timed(partial(model.fit, path, dt=designs.LORENZ_STEP), 1)
    row = {"seconds": seconds, "F1": f1(model.support_, truth != 0)}
    if not importlib.util.find_spec("pysindy"):
        return row
    seconds, coef = common.timed(partial(weak_sindy, path), 1)
    return row | {"peer": "PySINDy", "peer's seconds": seconds, "peer's F1": f1(coef != 0, truth != 0)}


def weak_sindy(path: np.ndarray) -> np.ndarray:
    import pysindy

    times = designs.LORENZ_STEP * np.arange(len(path))
    terms = pysindy.PolynomialLibrary(2, include_bias=False)
    library = pysindy.WeakPDELibrary(function_library=terms, spatiotemporal_grid=times)
    return pysindy.SINDy(feature_library=library).fit(path, t=designs.LORENZ_STEP).coefficients()


def batch_and_loop(count: int, rng: np.random.Generator) -> Row:
    drawn = [designs.expar(rng) for _ in range(count)]
    X = torch.tensor(np.stack([each.features for each in drawn]))
    y = torch.tensor(np.stack([each.response for each in drawn]))
    fit = partial(ts.two_step, drift=drawn[0].drift, theta_init=drawn[0].start("zeros", rng), keep="decay")
    together, _ = common.timed(partial(fit, X, y), 1)
    in_turn, _ = common.timed(lambda: [fit(*problem) for problem in zip(X, y, strict=True)], 1)
    return {"seconds": together, "peer": "a loop", "peer's seconds": in_turn}


def network_granger(rng: np.random.Generator) -> Row:
    """Five AR(0.4) series, of which the last follows the size of the first."""
    x = np.zeros((500, 5))
    for now, shock in enumerate(rng.normal(size=(499, 5)), 1):
        x[now] = 0.4 * x[now - 1] + shock
        x[now, -1] += np.abs(x[now - 1, 0])
    torch.manual_seed(int(rng.integers(2**31)))
    model = ts.Autoregression(1, nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)))
    seconds, tests = common.timed(lambda: model.fit(x).granger(), 1)
    is_link = (tests["source"] == 0) & (tests["target"] == 4)
    rejects = tests["p_value"] < 0.05
    return {"seconds": seconds, "size": rejects[~is_link].mean(), "power": rejects[is_link].mean()}


def main(argv: list[str] | None = None) -> None:
    cases: dict[str, Callable[[np.random.Generator], Row]] = {
        "tanh-net-20": partial(tanh_net, 20),
        "tanh-net-50": partial(tanh_net, 50),
        "ricker": ricker,
        "lorenz63": partial(lorenz63, 0.05),
        "batch": partial(batch_and_loop, BATCH),
        "network-granger": network_granger,
    }
    options = common.parser(__doc__, replications=3)
    options.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    args = options.parse_args(argv)
    rng = np.random.default_rng(args.seed)
    with common.one_thread():
        ricker(rng)  # torch loads its compiler on the first call
        rows = [{"case": name} | cases[name](rng) for name in args.cases for _ in range(args.replications)]
    table = (
        pd.DataFrame(rows)
        .groupby("case", sort=False)
        .agg(lambda own: own.iloc[0] if own.name == "peer" else own.mean())
    )
    common.report(table.round(3), "drifts", args)


if __name__ == "__main__":
    main()
