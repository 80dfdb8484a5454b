"""Drifts that a user writes, from naive starts.

A fit is good if its mean squared error is within 5% of the truth's. It is silently bad if that is over 10%
above the truth's, and yet the fit converged with no warning.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

import torchsparse_ts as ts
from experiments import drift_designs as designs
from experiments.further_drifts import FURTHER
from experiments.scoreboard.trials import Figures, Plan, Trial
from experiments.two_step.coupled import f1

Rng = np.random.Generator
GOOD, BAD = 1.05, 1.10
QUICK_RUNS, FULL_RUNS = 3, 40
QUICK_SYSTEMS, FULL_SYSTEMS = 1, 10
SHAPED = designs.SHAPED | FURTHER
STARTS = ("zeros", "ones", "random")


def shaped(name: str, start: str, rng: Rng) -> Figures:
    design = SHAPED[name](rng)
    model = ts.TwoStepRegressor(
        design.drift, design.start(start, rng), keep=list(design.shapes), bounds=design.bounds
    )
    with warnings.catch_warnings(record=True, action="always") as warned:
        model.fit(design.features, design.response)
    error = np.square(design.response - model.predict(design.features)).mean()
    ratio = error / np.square(design.response - design.mean).mean()
    truth = np.concatenate([*design.amplitudes.values()])
    figures = {"good": ratio <= GOOD, "silently bad": not ratio <= BAD and model.converged_ and not warned}
    if design.selects:
        figures["exact selection"] = (model.support_[: len(truth)] == (truth != 0)).all()
        lower, upper = model.conf_int(terms=np.flatnonzero(truth)).to_numpy().T
        figures["coverage"] = ((lower <= truth[truth != 0]) & (truth[truth != 0] <= upper)).mean()
    return figures


def sunspots() -> Figures:
    start = {"a": np.zeros(12), "b": np.zeros(12), "slope": 1.0, "threshold": 0.0}
    model = ts.Autoregression(11, designs.sunspot_lstar, start, keep=["slope", "threshold"])
    return {"MSE": (model.fit(ts.datasets.load_sunspots()).residuals() ** 2).mean()}


def neural(rng: Rng) -> Figures:
    (X, y), (new_X, new_y) = designs.neural(rng), designs.neural(rng)
    torch.manual_seed(int(rng.integers(2**31)))
    model = ts.TwoStepRegressor(nn.Sequential(nn.Linear(20, 6), nn.Tanh(), nn.Linear(6, 1))).fit(X, y)
    return {
        "exact selection": (model.inputs_ == (np.arange(20) < 4)).all(),
        "test MSE": np.square(new_y - model.predict(new_X)).mean(),
    }


def tanh_net(nodes: int, rng: Rng) -> Figures:
    path, weights = designs.tanh_net(nodes, rng)
    model = ts.Diffusion(designs.tanh_net_drift, {"W": np.zeros_like(weights)}).fit(
        path, dt=designs.TANH_STEP
    )
    return {"F1": f1(model.support_, weights.ravel() != 0)}


def ricker(rng: Rng) -> Figures:
    path, weights = designs.ricker(rng)
    start = {"W": np.zeros_like(weights), "r": np.zeros(len(weights))}
    model = ts.Autoregression(1, designs.ricker_drift, start, keep="r").fit(path)
    return {"F1": f1(model.support_[: weights.size], weights.ravel() != 0)}


def lorenz63(noise: float, coupled: bool, rng: Rng) -> Figures:
    path, truth = designs.lorenz63(noise, rng)
    if coupled:
        model = ts.Diffusion(designs.quadratic_drift, {"A": np.zeros_like(truth)})
    else:
        model = ts.Diffusion(basis=designs.QUADRATIC)
    coef = model.fit(path, dt=designs.LORENZ_STEP).coef_.reshape(truth.shape)
    return {
        "F1": f1(coef != 0, truth != 0),
        "relative error": np.linalg.norm(coef - truth) / np.linalg.norm(truth),
    }


def trials(plan: Plan) -> Iterator[Trial]:
    for name in SHAPED:
        for start in STARTS:
            for number in range(FULL_RUNS if plan.full else QUICK_RUNS):
                work = partial(shaped, name, start, plan.rng(name, number))
                yield Trial(f"{name}, from {start}", work, number, forfeit={"good": 0, "silently bad": 0})
    yield Trial("sunspots-lstar", sunspots)
    systems: dict[str, Callable[[Rng], Figures]] = {"neural": neural, "ricker": ricker}
    systems |= {f"tanh-net, {nodes} nodes": partial(tanh_net, nodes) for nodes in (20, 50)}
    for noise in (0.0, 0.001, 0.05):
        systems[f"lorenz63, basis, noise {noise:g}"] = partial(lorenz63, noise, False)
        systems[f"lorenz63, coupled, noise {noise:g}"] = partial(lorenz63, noise, True)
    for name, system in systems.items():
        for number in range(FULL_SYSTEMS if plan.full else QUICK_SYSTEMS):
            yield Trial(name, partial(system, plan.rng(name, number)), number)
