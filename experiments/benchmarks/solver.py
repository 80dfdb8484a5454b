"""Time `dantzig_path` beside HiGHS, both on one thread. Every answer must be certified and agree."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks import highs
from experiments.benchmarks.problems import standardised

# The full programme has 2p² entries; beyond this size it is many times slower than generation.
MAX_FULL_PROGRAMME = 1000
AGREEMENT = 1e-6


def lags(generator: Generator, replications: int) -> tuple[Tensor, Tensor, float]:
    sample = designs.DESIGNS["case2"](replications, generator)
    return sample.features, sample.response, 0.005


def network(generator: Generator, replications: int, rows: int = 200) -> tuple[Tensor, Tensor, float]:
    counts = ts.simulate.inar(designs.network(200, generator)[None], 0.5, 1001, generator=generator)
    return counts[:-1], counts[1:, : min(rows, replications)].T, 0.05


def wide(
    generator: Generator, replications: int, n: int, p: int, depth: float
) -> tuple[Tensor, Tensor, float]:
    X = designs.correlated_columns((n, p), 0.5, generator)
    chosen = torch.randperm(p, generator=generator, device=X.device)[:10]
    sizes = torch.linspace(0.5, 1.5, 10, dtype=X.dtype, device=X.device)
    y = X[:, chosen] @ (sizes * designs.normal((10,), generator).sign()) + designs.normal((n,), generator)
    return X, y[None], depth


WORKLOADS: dict[str, Callable[[Generator, int], tuple[Tensor, Tensor, float]]] = {
    "lags": lags,
    "network": network,
    "single": partial(network, rows=1),
    "wide": partial(wide, n=500, p=5000, depth=0.04),
    "huge": partial(wide, n=1000, p=50_000, depth=0.05),
}


def peer(solve: Callable[..., np.ndarray], X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> np.ndarray:
    if X.ndim == 3:
        return np.array([solve(x, *rest, x.T @ x / len(x)) for x, *rest in zip(X, y, lams, strict=True)])
    gram = X.T @ X / len(X) if X.shape[1] <= MAX_FULL_PROGRAMME else None
    return np.array([solve(X, *rest, gram) for rest in zip(y, lams, strict=True)])


def prepared(name: str, seed: int, args: argparse.Namespace) -> tuple[partial[ts.Solution], int]:
    """Our call on the workload, and how often to time it."""
    generator = torch.Generator(args.device).manual_seed(seed)
    X, y, lams = standardised(*WORKLOADS[name](generator, args.replications))
    repeats = args.repeats * (5 if name == "single" else 1)
    return partial(ts.dantzig_path, X, y, lams, method=args.method), repeats


def race(ours: partial[ts.Solution], repeats: int) -> dict[str, float]:
    """Our time and that of the peer's fastest use: each is tried once, and the best repeated."""
    seconds, path = common.timed(ours, repeats)
    if not path.converged.all():
        raise RuntimeError(f"{int((~path.converged).sum())} problems have no certificate.")
    X, y, lams = (part.cpu().numpy() for part in ours.args)
    uses = [highs.generated_path, highs.full_path][: 1 + (X.shape[-1] <= MAX_FULL_PROGRAMME)]
    tried = {}
    for use, settings in product(uses, (highs.TUNED, {})):
        call = partial(peer, partial(use, settings=settings), X, y, lams)
        tried[call], theta = common.timed(call)
        np.testing.assert_allclose(path.theta.abs().sum(-1).cpu(), np.abs(theta).sum(-1), rtol=AGREEMENT)
    best = min(tried, key=tried.__getitem__)
    peer_seconds = min([tried[best], *(common.timed(best)[0] for _ in range(repeats - 1))])
    return {
        "seconds": seconds,
        "HiGHS": peer_seconds,
        "speed-up": peer_seconds / seconds,
        "median iterations": float(path.n_iter.median()),
    }


def measure(name: str, args: argparse.Namespace) -> pd.Series:
    """Medians over the draws, and the range of the speed-up."""
    rows = []
    for seed in range(args.seed, args.seed + args.draws):
        ours, repeats = prepared(name, seed, args)
        ours()  # so that neither timing pays for first use
        on_all = common.timed(ours, repeats)[0]
        with common.one_thread():
            rows.append(race(ours, repeats) | {"on all threads": on_all})
    draws = pd.DataFrame(rows)
    return pd.Series({**draws.median(), "least": draws["speed-up"].min(), "most": draws["speed-up"].max()})


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options.add_argument("--method", choices=["auto", "admm", "pivot"], default="auto")
    options.add_argument("--repeats", type=int, default=3, help="of each timing; the shortest counts")
    options.add_argument(
        "--draws", type=int, default=1, help="of each workload's data, from successive seeds"
    )
    args = options.parse_args(argv)
    common.report(pd.DataFrame({name: measure(name, args) for name in args.workloads}).T, "solver", args)


if __name__ == "__main__":
    main()
