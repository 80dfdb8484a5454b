"""The simulation designs of the sparse PCA studies. Each draws one panel and its true leading vector."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import stats
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments.designs import correlated_columns, normal, vector

Design = Callable[[Generator], tuple[Tensor, Tensor]]


def three_peak(p: int) -> np.ndarray:
    grid = np.arange(1, p + 1) / p
    peaks = ((0.7, 1500, 3000), (0.5, 1200, 900), (0.5, 600, 160))
    return np.sum([weight * stats.beta.pdf(grid, a, b) for weight, a, b in peaks], axis=0)


def block(size: int, p: int) -> np.ndarray:
    """Equal loadings in the middle, where no tie-break by position can find them."""
    return np.roll(np.arange(p) < size, p // 2).astype(float)


def autoregressive(n: int, p: int, rho: float, generator: Generator) -> Tensor:
    """Independent unit-variance AR(1) columns, (n, p)."""
    return correlated_columns((p, n), rho, generator).T


def paper_var(
    generator: Generator, *, leading: np.ndarray, nu: float, n: int = 256, innovations: str = "gaussian"
) -> tuple[Tensor, Tensor]:
    truth = vector(leading / np.linalg.norm(leading), generator)
    return ts.simulate.spiked_var(truth, nu, n, innovations=innovations, generator=generator), truth


def one_factor(
    generator: Generator, *, leading: np.ndarray, strength: float, n: int = 256, rho: float = 0
) -> tuple[Tensor, Tensor]:
    """√strength fₜ v + eₜ, where f and every column of e are AR(rho)."""
    truth = vector(leading / np.linalg.norm(leading), generator)
    factor = strength**0.5 * autoregressive(n, 1, rho, generator)
    return factor * truth + autoregressive(n, len(truth), rho, generator), truth


def dense_factor(generator: Generator, *, p: int, strength: float, n: int = 256) -> tuple[Tensor, Tensor]:
    """Gaussian loadings: none is zero and many are small, which is the worst case for a penalty."""
    return one_factor(generator, leading=normal((p,), generator).cpu().numpy(), strength=strength, n=n)


def sectors(generator: Generator) -> tuple[Tensor, Tensor]:
    """750 × 60 with t₅ tails: a factor on all columns, and three on eight each, whose loadings follow."""

    def student(*shape: int) -> Tensor:
        return normal(shape, generator) / normal((5, *shape), generator).square().mean(0).sqrt()

    members = vector(np.arange(60) // 8 == np.arange(3)[:, None], generator)
    broad = 0.7 + 0.6 * torch.special.ndtr(normal((60,), generator))
    return student(750, 1) * broad + 0.8 * student(750, 3) @ members + student(750, 60), members / 8**0.5


def sine(estimate: np.ndarray, truth: Tensor) -> float:
    """The sine of the angle to a unit vector; 1 for an all-zero estimate."""
    cosine = estimate @ truth.cpu().numpy() / (np.linalg.norm(estimate) or 1)
    return float(np.sqrt(max(0, 1 - cosine**2)))


DESIGNS: dict[str, Design] = {
    "peak": partial(paper_var, leading=three_peak(512), nu=0.95),
    "block": partial(paper_var, leading=block(10, 512), nu=0.85),
    "block-weibull": partial(paper_var, leading=block(10, 512), nu=0.85, innovations="weibull"),
    "serial-noise": partial(one_factor, leading=block(20, 512), strength=8, rho=0.6),
    "wide-spike": partial(paper_var, leading=block(20, 5000), nu=0.95, n=200),
    "dense-strong": partial(dense_factor, p=512, strength=50),
    "dense-moderate": partial(dense_factor, p=512, strength=20),
    "dense-weak": partial(dense_factor, p=512, strength=8),
    "five-dense": partial(dense_factor, p=5, strength=2, n=100),
    "five-var": partial(paper_var, leading=block(2, 5), nu=0.85),
}
