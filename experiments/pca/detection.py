"""The share of runs in which a component is detected among independent columns."""

from collections.abc import Callable
from itertools import product

import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common
from experiments.designs import normal
from experiments.pca.designs import autoregressive


def student(n: int, p: int, generator: Generator) -> Tensor:
    return normal((n, p), generator) / normal((3, n, p), generator).square().mean(0).sqrt()


def unequal(n: int, p: int, generator: Generator) -> Tensor:
    """Log-normal standard deviations, so that the variances span two orders of magnitude."""
    return normal((n, p), generator) * (normal((p,), generator) / 2).exp()


def mixed_persistence(n: int, p: int, generator: Generator) -> Tensor:
    slow = max(2, p // 5)
    return torch.cat([autoregressive(n, slow, 0.9, generator), normal((n, p - slow), generator)], dim=1)


NOISES: dict[str, Callable[[int, int, Generator], Tensor]] = {
    "independent": lambda n, p, generator: normal((n, p), generator),
    "AR(0.9)": lambda n, p, generator: autoregressive(n, p, 0.9, generator),
    "t3": student,
    "unequal variances": unequal,
    "a fifth AR(0.9)": mixed_persistence,
    "random walks": lambda n, p, generator: normal((n, p), generator).cumsum(0),
    "standardised walks": lambda n, p, generator: (x := normal((n, p), generator).cumsum(0)) / x.std(0),
}


def study(size: int, generator: Generator, noise: str, shape: str) -> dict[str, list[bool]]:
    n, p = map(int, shape.split("x"))
    return {
        "detected": [
            bool(ts.SparsePCA().fit(NOISES[noise](n, p, generator)).detected_[0]) for _ in range(size)
        ]
    }


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=300)
    options.add_argument("--shapes", nargs="+", default=["256x512", "1000x50", "100x5", "30x100"])
    args = options.parse_args(argv)
    table = pd.DataFrame(index=list(NOISES), columns=args.shapes, dtype=float)
    for noise, shape in product(NOISES, args.shapes):
        results = common.replicate(study, "pca_detection", args, noise=noise, shape=shape)
        table.loc[noise, shape] = common.means(results)["detected"]
    common.report(table, "pca_detection", args)


if __name__ == "__main__":
    main()
