"""Coupled systems: vector drifts, selection on Lorenz-96, noisy measurements, and a neural drift."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import torchsparse_ts as ts
from experiments import common, designs

Rng = np.random.Generator
LORENZ, BURN_IN = (1.0, 1.0, 8.0), 10.0
SUBSTEP = 0.001


def lorenz_drift(x: Any, theta: Any) -> Any:
    index = np.arange(x.shape[-1])
    return (
        theta[0] * (x[..., np.roll(index, -1)] - x[..., index - 2]) * x[..., index - 1]
        - theta[1] * x
        + theta[2]
    )


def lorenz_path(series: int, force: float, n: int, dt: float, noise: float, rng: Rng) -> np.ndarray:
    """By Heun's method, with `noise` as the diffusion coefficient."""
    drift, every = partial(lorenz_drift, theta=(1, 1, force)), round(dt / SUBSTEP)
    x, path = force + rng.normal(size=series), []
    for shocks in noise * SUBSTEP**0.5 * rng.normal(size=(n + round(BURN_IN / dt), every, series)):
        for shock in shocks:
            slope = drift(x)
            x = x + shock + SUBSTEP * (slope + drift(x + SUBSTEP * slope + shock)) / 2
        path.append(x)
    return np.array(path[-n:])


def observed_lorenz(force: float, n: int, rng: Rng) -> np.ndarray:
    return lorenz_path(20, force, n, 0.05, 0.0, rng) + 0.1 * rng.normal(size=(n, 20))


def f1(found: np.ndarray, truth: np.ndarray) -> float:
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def lorenz_sde(dt: float, rng: Rng) -> dict[str, float]:
    model = ts.Diffusion(lorenz_drift, [0.5, 0.5, 0.5]).fit(lorenz_path(10, 8, 3000, dt, 1.0, rng), dt=dt)
    lower, upper = model.conf_int().to_numpy().T
    covered = (lower <= LORENZ) & (upper >= LORENZ)
    return {f"{name} / truth": each for name, each in zip("abF", model.coef_ / LORENZ, strict=True)} | {
        f"{name} covered": each for name, each in zip("abF", covered, strict=True)
    }


def lorenz_terms(force: float, n: int, rng: Rng) -> dict[str, float]:
    model = ts.Diffusion(basis=ts.Polynomial(2, interactions=True)).fit(
        observed_lorenz(force, n, rng), dt=0.05
    )

    def product(first: int, second: int) -> str:
        return " × ".join(f"x{each}" for each in sorted([first % 20, second % 20]))

    true = [[f"x{i}", product(i + 1, i - 1), product(i - 2, i - 1)] for i in range(20)]
    return {"F1": f1(model.support_, np.array([np.isin(model.terms_[:-1], own) for own in true]))}


class Kuramoto(nn.Module):
    def __init__(self, series: int) -> None:
        super().__init__()
        self.omega, self.A = nn.Parameter(torch.zeros(series)), nn.Parameter(torch.zeros(series, series))

    def forward(self, x: Tensor) -> Tensor:
        return self.omega + (self.A * torch.sin(x.unsqueeze(-2) - x.unsqueeze(-1))).sum(-1)


def kuramoto(rng: Rng) -> dict[str, float]:
    truth = Kuramoto(10).double().requires_grad_(False)
    truth.omega.copy_(torch.linspace(-3, 3, 10))
    truth.A.copy_(0.6 * torch.eye(10).roll(1, 1) + 0.4 * torch.eye(10).roll(3, 1))
    seed = common.torch_generator(rng)
    path = ts.simulate.euler_maruyama(lambda x, _: truth(x), np.zeros(10), 10_000, 0.05, generator=seed)
    seconds, model = common.timed(lambda: ts.Diffusion(Kuramoto(10), keep="omega").fit(path, dt=0.05))
    return {"F1": f1(model.support_[10:], truth.A.flatten().numpy() != 0), "seconds": seconds}


def noisy_ou(noise: float, rng: Rng) -> dict[str, float]:
    seed = common.torch_generator(rng)
    path = ts.simulate.ornstein_uhlenbeck(designs.vector([[-0.5]], seed), 2000, 0.1, generator=seed).numpy()
    model = ts.OrnsteinUhlenbeck().fit(path + noise * rng.normal(size=path.shape), 0.1)
    lower, upper = model.conf_int().iloc[0]
    return {
        "rate": -model.coef_.item(),
        "covered": lower <= -0.5 <= upper,
        "width": upper - lower,
        "noise found": "Measurement noise" in model.summary().facts,
    }


def neural(rng: Rng) -> dict[str, float]:
    """The error of the drift on a double well, over that of the best constant."""
    seed = common.torch_generator(rng)
    path = ts.simulate.euler_maruyama(lambda x, _: x - x**3, 1.0, 10_000, 0.05, substeps=3, generator=seed)
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**31)))
        network = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    with warnings.catch_warnings(action="ignore"):
        model = ts.Diffusion(network, keep=["2.weight", "2.bias"]).fit(path, dt=0.05)
    x = path.numpy()
    drift = (model.predict(x, dt=1e-4)[1:] - x[:-1]) / 1e-4
    error = np.std(drift - (x - x**3)[:-1]) / np.std(x - x**3)
    return {
        "error": error,
        "converged": model.converged_,
        "fits": error < 0.4,
        "silently wrong": model.converged_ and error >= 0.4,
    }


STUDIES: dict[str, Any] = {
    **{f"lorenz-sde{dt}": partial(lorenz_sde, dt) for dt in (0.01, 0.05)},
    **{f"lorenz{force}-{n}": partial(lorenz_terms, force, n) for force in (10, 40) for n in (250, 1000)},
    "kuramoto": kuramoto,
    "noisy-ou": partial(noisy_ou, 0.3),
    "clean-ou": partial(noisy_ou, 0.0),
    "neural": neural,
}


def main(argv: list[str] | None = None) -> None:
    common.tabulate_studies(STUDIES, "coupled", __doc__, 100, argv)


if __name__ == "__main__":
    main()
