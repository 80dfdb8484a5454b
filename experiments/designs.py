"""The simulation designs that the studies share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts

CASE_LAGS = (0.3, 0.2, 0.2, 0.2)
DISPERSED_LAGS = (0.3, 0.2, 0.15, 0.15)
CASE_BLOCK = ((0.3, 0.2, 0.2, 0.2), (0.2, 0.3, 0.2, 0.2), (0.0, 0.2, 0.3, 0.2), (0.0, 0.0, 0.2, 0.3))


@dataclass(frozen=True)
class Sample:
    """Replications of one design: features (R, n, p), response (R, n), and the truth behind them."""

    features: Tensor
    response: Tensor
    coef: Tensor
    variance: Tensor
    counts: bool = False


Design = Callable[..., Sample]


def vector(values: object, generator: Generator) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=generator.device)


def normal(shape: tuple[int, ...], generator: Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device=generator.device)


def correlated_columns(shape: tuple[int, ...], rho: float, generator: Generator) -> Tensor:
    """Standard normal columns with correlation rho^|i − j|."""
    columns = normal((shape[-1], *shape[:-1]), generator)
    for j in range(1, len(columns)):
        columns[j] = rho * columns[j - 1] + (1 - rho**2) ** 0.5 * columns[j]
    return columns.movedim(0, -1).contiguous()


def sparse(p: int, entries: dict[int, float], generator: Generator) -> Tensor:
    return vector([entries.get(j, 0.0) for j in range(p)], generator)


def count_series(
    replications: int,
    generator: Generator,
    *,
    p: int,
    n: int = 1000,
    lags: tuple[float, ...] = CASE_LAGS,
    intercept: float = 0.5,
    size: float | None = None,
) -> Sample:
    coef = sparse(p, dict(enumerate(lags)), generator)
    counts = ts.simulate.inar(coef, intercept, n + p, size=size, batch=(replications,), generator=generator)
    windows, response = ts.lagged(counts, p)
    features = windows.flip(-1)
    mean = intercept + features @ coef
    return Sample(features, response, coef, mean + mean**2 / size if size else mean, counts=True)


def network(p: int, generator: Generator) -> Tensor:
    """The coefficient matrix of Cases 3 and 4."""
    return torch.block_diag(*[vector(CASE_BLOCK, generator)] * (p // 4))


def network_row(replications: int, generator: Generator, *, p: int, n: int = 1000) -> Sample:
    matrix = network(p, generator)
    counts = ts.simulate.inar(matrix[None], 0.5, n + 1, batch=(replications,), generator=generator)
    features = counts[:, :-1]
    return Sample(features, counts[:, 1:, 0], matrix[0], 0.5 + features @ matrix[0], counts=True)


def ou_matrix(series: int = 20) -> np.ndarray:
    """Each series reverts at rate 1.5, and is pulled by the next and by the fifth after it."""
    own, signs = np.eye(series), (-1.0) ** np.arange(series)[:, None]
    return -1.5 * own + 0.6 * signs * np.roll(own, 1, 1) - 0.6 * np.roll(own, 5, 1)


def heteroskedastic(replications: int, generator: Generator, *, n: int, p: int, rho: float) -> Sample:
    features = correlated_columns((replications, n, p), rho, generator)
    coef = sparse(p, {0: 1, 3: -1, 6: 1, 9: 0.75, 12: -0.75}, generator)
    sd = torch.exp(0.5 * features[..., 0] - 0.25)
    return Sample(features, features @ coef + sd * normal(sd.shape, generator), coef, sd**2)


def noise(replications: int, generator: Generator, *, law: str, p: int, lags: bool, n: int = 1000) -> Sample:
    """Independent data, as `p` lags of one series or as the first lag of `p` series."""
    shape = (replications, n + p) if lags else (replications, n + 1, p)
    data = normal(shape, generator)
    if law == "t3":
        data /= (sum(normal(shape, generator) ** 2 for _ in range(3)) / 3) ** 0.5
    elif law != "gaussian":
        data = torch.poisson(torch.full_like(data, float(law.removeprefix("poisson"))), generator)
    features, response = ts.lagged(data, p) if lags else (data[:, :-1], data[:, 1:, 0])
    variance = torch.ones_like(response)
    return Sample(features, response, sparse(p, {}, generator), variance, counts=law.startswith("poisson"))


DESIGNS: dict[str, Design] = {
    "case1": partial(count_series, p=10),
    "case2": partial(count_series, p=20),
    "case3": partial(network_row, p=100),
    "case4": partial(network_row, p=200),
    "hetero": partial(heteroskedastic, n=100, p=200, rho=0.5),
    "collinear": partial(heteroskedastic, n=200, p=400, rho=0.9),
    "overdispersed": partial(count_series, p=20, n=2000, lags=DISPERSED_LAGS, intercept=1.0, size=2.0),
    "weak": partial(count_series, p=20, lags=(0.4, 0.065, 0.065, 0.065)),
}
NOISE: dict[str, Design] = {
    f"{law}-{'lags' if lags else 'panel'}": partial(noise, law=law, p=20 if lags else 100, lags=lags)
    for law in ("gaussian", "t3", "poisson3", "poisson0.05")
    for lags in (True, False)
}
