"""Check a GPU's answers against those of the same machine's CPU, and time both.

It needs the library's own dependencies alone, and runs from a checkout that is not installed.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs, drift_designs
from experiments.benchmarks import separate
from experiments.benchmarks.problems import standardised
from experiments.pca.designs import block, paper_var

CPU = torch.device("cpu")
DEPTH = 0.2  # of λmax: where the rows' true supports are found
TOLERANCE = 1e-4  # of a figure's difference between the devices, relative to the largest figure
WARM_UP = 0.1  # of the size; enough for the routes that the full size takes
SEASON, STEPS = 52, 12
DAYS, COVARIATES = 1000, 10
# From data on the host to figures that both devices must give.
Work = Callable[[torch.device], Any]


def scaled(count: int, size: float, multiple: int = 1) -> int:
    return multiple * max(2, round(count * size / multiple))


def network_counts(series: int, steps: int, size: float, generator: Generator) -> Tensor:
    links = designs.network(scaled(series, size, 4), generator)
    return ts.simulate.inar(links[None], 0.5, max(scaled(steps, size), 200), generator=generator)


def path(size: float, generator: Generator) -> Work:
    counts = network_counts(2000, 4000, size, generator)
    X, y, lams = standardised(counts[:-1], counts[1:].T, DEPTH)

    def norms(device: torch.device) -> Tensor:
        solution = ts.dantzig_path(X.to(device), y.to(device), lams.to(device))
        return solution.theta.abs().sum(-1).where(solution.converged, torch.nan)

    return norms


def network(size: float, generator: Generator) -> Work:
    counts = network_counts(2000, 4000, size, generator)
    return lambda device: ts.INAR(1, device=device).fit(counts).granger()["p_value"]


def seasonal_panel(height: float, size: float, generator: Generator) -> Tensor:
    counts = network_counts(300, 2000, size, generator)
    wave = torch.sin(2 * torch.pi * torch.arange(len(counts)) / SEASON)
    return counts + height * wave[:, None] * designs.normal(counts.shape[1:], generator)


def seasonal_network(size: float, generator: Generator) -> Work:
    panel = seasonal_panel(2.0, size, generator)
    return lambda device: ts.Autoregression(1, device=device).fit(panel).granger()["p_value"]


def forecast(size: float, generator: Generator) -> Work:
    panel = seasonal_panel(2.0, size, generator)
    model = cache(lambda device: ts.Autoregression(1, device=device).fit(panel))
    return lambda device: model(device).forecast(STEPS)["upper"]


def drifts(size: float, generator: Generator) -> Work:
    rng = np.random.default_rng(generator.initial_seed())
    drawn = [drift_designs.expar(rng) for _ in range(scaled(200, size))]
    X = torch.tensor(np.stack([each.features for each in drawn]))
    y = torch.tensor(np.stack([each.response for each in drawn]))
    fit = partial(ts.two_step, drift=drawn[0].drift, theta_init=drawn[0].start("zeros", rng), keep="decay")
    return lambda device: fit(X.to(device), y.to(device)).coef


def garch_x(y: Tensor, theta: Tensor, variance: Tensor) -> tuple[torch.distributions.Normal, Tensor]:
    """GARCH(1, 1) in the last return `y[:, 0]`, times the exponential of a sparse sum of covariates."""
    variance = theta[0] + theta[1] * y[:, 0] ** 2 + theta[2] * variance
    return torch.distributions.Normal(0.0, variance.sqrt() * (y[:, 1:] @ theta[3:]).exp()), variance


def volatilities(size: float, generator: Generator) -> Work:
    count = scaled(1000, size)
    X = designs.normal((count, DAYS + 1, 1 + COVARIATES), generator)
    variance = X.new_ones(count)
    for day in range(1, DAYS + 1):
        variance = 0.2 + 0.15 * X[:, day - 1, 0] ** 2 + 0.6 * variance
        X[:, day, 0] *= variance.sqrt() * (0.3 * X[:, day - 1, 1]).exp()
    start = [0.3, 0.1, 0.5] + [0.0] * COVARIATES
    fit = partial(ts.two_step, drift=garch_x, theta_init=start, keep=[0, 1, 2], state_init=1.0)
    # Supports are compared, since a law's information comes from each device's own draws.
    return lambda device: fit(X[:, :-1].to(device), X[:, 1:, 0].to(device)).support.double()


def separate_series(size: float, generator: Generator) -> Work:
    table = separate.many_series(scaled(100_000, size**2), generator.initial_seed())
    return lambda device: separate.fit_and_forecast(table, device)["upper"]


def components(size: float, generator: Generator) -> Work:
    leading = block(20, max(scaled(50_000, size), 100))
    panel, _ = paper_var(generator, leading=leading, nu=0.95, n=max(scaled(2000, size), 100))
    return lambda device: ts.SparsePCA(device=device).fit(panel).components_


def paper_table(size: float, generator: Generator) -> Work:
    sample = designs.DESIGNS["case4"](scaled(500, size), generator)
    X, y = sample.features, sample.response
    return lambda device: ts.two_step(X.to(device), y.to(device), positive=True).coef


WORKLOADS: dict[str, Callable[[float, Generator], Work]] = {
    "path": path,
    "network": network,
    "seasonal-network": seasonal_network,
    "forecast": forecast,
    "drifts": drifts,
    "garch-x": volatilities,
    "separate": separate_series,
    "components": components,
    "paper-table": paper_table,
}


def compared(work: Work, device: torch.device) -> dict[str, float]:
    # A GPU compiles and reserves memory for each new size, so its first time is given apart.
    first, _ = common.timed(partial(work, device))
    seconds, found = common.timed(partial(work, device))
    cpu_seconds, expected = common.timed(partial(work, CPU))
    found, expected = (
        np.asarray(each.cpu() if torch.is_tensor(each) else each) for each in (found, expected)
    )
    agrees = np.abs(found - expected) <= TOLERANCE * np.nanmax(np.abs(expected))
    return {
        "first seconds": first,
        "device seconds": seconds,
        "CPU seconds": cpu_seconds,
        "speed-up": cpu_seconds / seconds,
        "share that agrees": agrees.mean(),
    }


def measured(name: str, args: argparse.Namespace) -> dict[str, float]:
    """After a small run, in which both devices load their code."""
    generator = torch.Generator().manual_seed(args.seed)
    small = WORKLOADS[name](WARM_UP * args.size, generator)
    for device in (args.device, CPU):
        small(device)
    row = compared(WORKLOADS[name](args.size, generator), args.device)
    print(f"{name}:", ", ".join(f"{figure} {value:.4g}" for figure, value in row.items()), flush=True)
    return row


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options.add_argument("--size", type=float, default=1.0, help="a factor on every workload's dimensions")
    args = options.parse_args(argv)
    common.report(pd.DataFrame({name: measured(name, args) for name in args.workloads}).T, "gpu", args)


if __name__ == "__main__":
    main()
