"""Five more drifts from the literature. They played no part in the design of the method."""

import numpy as np
import torch
from torch import Tensor

from experiments.drift_designs import BURN_IN, Parameters, Rng, Shaped, mean_of, sparse


def blowflies_drift(x: Tensor, p: Parameters) -> Tensor:
    """Gurney, Blythe and Nisbet (1980): survivors, and births after an unknown delay."""
    return p["survival"] * x[:, 0] + (x * torch.exp(-x / p["capacity"])) @ p["births"]


def blowflies(rng: Rng) -> Shaped:
    amplitudes = {"births": sparse(12, {6: 6.5})}
    truth = amplitudes | {"survival": 0.7, "capacity": 400.0}
    rows = [np.full(12, 500.0)]
    for _ in range(500 + BURN_IN):
        rows.append(np.append(rng.poisson(mean_of(blowflies_drift, rows[-1][None], truth)[0]), rows[-1][:-1]))
    X = np.array(rows[BURN_IN:-1])
    y = np.array(rows[BURN_IN + 1 :])[:, 0]
    starts = {"survival": 0.0, "capacity": 1.0}
    return Shaped(blowflies_drift, X, y, mean_of(blowflies_drift, X, truth), amplitudes, starts)


def midas_drift(x: Tensor, p: Parameters) -> Tensor:
    """Ghysels, Sinko and Valkanov (2007): 12 fast lags of 8 series, with exponential Almon weights."""
    lag = torch.arange(12, dtype=x.dtype, device=x.device)
    weights = torch.softmax(p["rise"] * lag - p["fall"] * lag**2, 0)
    return x.unflatten(1, (8, 12)) @ weights @ p["effect"]


def midas(rng: Rng) -> Shaped:
    X = rng.normal(size=(400, 96))
    amplitudes = {"effect": sparse(8, {0: 1.5, 4: -1.0})}
    mean = mean_of(midas_drift, X, amplitudes | {"rise": 0.7, "fall": 0.1})
    return Shaped(midas_drift, X, rng.normal(mean, 0.5), mean, amplitudes, {"rise": 1.0, "fall": 1.0})


def ces_drift(x: Tensor, p: Parameters) -> Tensor:
    """Arrow, Chenery, Minhas and Solow (1961): output with a constant elasticity of substitution."""
    return (x[:, 0] ** p["power"] + x[:, 1:] ** p["power"] @ p["share"]) ** (1 / p["power"])


def ces(rng: Rng) -> Shaped:
    X = rng.lognormal(0, 0.7, (400, 11))
    amplitudes = {"share": sparse(10, {0: 0.6, 3: 0.3})}
    mean = mean_of(ces_drift, X, amplitudes | {"power": 0.5})
    return Shaped(
        ces_drift, X, rng.normal(mean, 0.3), mean, amplitudes, {"power": 1.0}, bounds={"share": (0, None)}
    )


def competition_drift(x: Tensor, p: Parameters) -> Tensor:
    """Leslie and Gower (1958): the first species grows less where it, or a competitor, is common."""
    return p["growth"] * x[:, 0] / (1 + x @ p["competition"])


def competition(rng: Rng) -> Shaped:
    X = rng.lognormal(3, 0.6, (400, 12))
    amplitudes = {"competition": sparse(12, {0: 0.05, 2: 0.03, 7: 0.02})}
    mean = mean_of(competition_drift, X, amplitudes | {"growth": 4.0})
    return Shaped(competition_drift, X, mean * rng.normal(1, 0.1, 400), mean, amplitudes, {"growth": 1.0})


def respiration_drift(x: Tensor, p: Parameters) -> Tensor:
    """Lloyd and Taylor (1994): soil respiration at the kelvins in column 0. Covariates move its base."""
    warmth = 1 / (283.15 - 227.13) - 1 / (x[:, 0] - 227.13)
    return (p["base"] + x[:, 1:] @ p["effect"]) * torch.exp(p["activation"] * warmth)


def respiration(rng: Rng) -> Shaped:
    X = np.column_stack([rng.uniform(270, 303, 400), rng.normal(size=(400, 15))])
    amplitudes = {"effect": sparse(15, {1: 0.3, 8: -0.2})}
    mean = mean_of(respiration_drift, X, amplitudes | {"base": 2.0, "activation": 308.56})
    return Shaped(
        respiration_drift, X, rng.normal(mean, 0.5), mean, amplitudes, {"base": 0.0, "activation": 1.0}
    )


FURTHER = {design.__name__: design for design in (blowflies, midas, ces, competition, respiration)}
