"""Time and peak memory of default CPU fits as n, p, the batch and the number of events grow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks import solver
from experiments.benchmarks.memory import cost_of


def long_series(steps: int, generator: Generator) -> tuple[Tensor, ...]:
    noise = designs.normal((steps,), generator).cpu()
    return (torch.from_numpy(lfilter([1], [1, -0.3, -0.2, 0, 0, 0, 0, -0.2], noise)),)


def wide(p: int, generator: Generator, n: int = 1000) -> tuple[Tensor, ...]:
    X = designs.correlated_columns((n, p), 0.5, generator)
    return X, (X[:, 0] - X[:, 3] + X[:, 6]).tanh() + 0.5 * designs.normal((n,), generator)


def batch(replications: int, generator: Generator) -> tuple[Tensor, ...]:
    return (ts.simulate.inar(designs.CASE_LAGS, 0.5, 1020, batch=(replications,), generator=generator),)


def events(count: int, generator: Generator) -> tuple[Tensor, ...]:
    return (ts.simulate.hawkes(0.5, 0.6, 0.8 * count, generator=generator)[0],)


def panel(series: int, generator: Generator) -> tuple[Tensor, ...]:
    return (
        ts.simulate.inar(designs.network(4 * (series // 4), generator)[None], 0.5, 4001, generator=generator),
    )


def tanh(y: Tensor, theta: Tensor) -> Tensor:
    return torch.tanh(y @ theta)


def fit_batch(counts: np.ndarray) -> None:
    ts.two_step(*ts.lagged(torch.from_numpy(counts), 20), positive=True)


def tested(counts: np.ndarray) -> None:
    ts.INAR(1, device="cpu").fit(counts).granger()


def solve_path(X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> None:
    ts.dantzig_path(torch.from_numpy(X), torch.from_numpy(y), lams)


# How to make the data of a size, what to do with them, and the sizes.
WORK: dict[
    str, tuple[Callable[[int, Generator], tuple[Tensor, ...]], Callable[..., Any], tuple[int, ...]]
] = {
    "steps": (long_series, ts.Autoregression(100, device="cpu").fit, (10**5, 10**6, 10**7)),
    "columns": (wide, ts.TwoStepRegressor(device="cpu").fit, (2000, 20_000)),
    "batch": (batch, fit_batch, (500, 5000)),
    "events": (events, ts.Hawkes(8, device="cpu").fit, (10**5, 10**6, 10**7)),
    "series": (panel, tested, (200, 2000)),
    "nonlinear": (lambda p, g: wide(p, g, 10_000), ts.TwoStepRegressor(tanh, device="cpu").fit, (1000,)),
    "huge": (lambda p, g: solver.standardised(*solver.wide(g, 1, 1000, p, 0.05)), solve_path, (50_000,)),
}


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    options.add_argument("--sizes", nargs="+", type=int, help="in place of each kind's own")
    args = options.parse_args(argv)
    rows = {}
    for name in args.work:
        make, fit, sizes = WORK[name]
        for size in args.sizes or sizes:
            arrays = [part.cpu().numpy() for part in make(size, common.generator(args))]
            rows[name, size] = cost_of(fit, *arrays) | {"data GB": sum(part.nbytes for part in arrays) / 1e9}
    common.report(pd.DataFrame(rows).T.rename_axis(["work", "size"]).round(3), "scaling", args)


if __name__ == "__main__":
    main()
