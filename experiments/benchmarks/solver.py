"""Time `dantzig_path` beside HiGHS, both on one thread. Every answer must be certified and agree."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks import highs

N_LAMBDAS = 20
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


def standardised(X: Tensor, y: Tensor, depth: float) -> tuple[Tensor, Tensor, Tensor]:
    """Standardised columns, centred responses, and for each a grid of λ down to `depth` times λmax."""
    X = X - X.mean(-2, keepdim=True)
    X = (X / X.square().mean(-2, keepdim=True).sqrt()).contiguous()
    y = (y - y.mean(-1, keepdim=True)).contiguous()
    largest = (y.unsqueeze(-2) @ X).abs().amax(-1) / y.shape[-1]
    return X, y, largest * torch.as_tensor(np.geomspace(0.95, depth, N_LAMBDAS), device=X.device)


def peer(solve: Callable[..., np.ndarray], X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> np.ndarray:
    if X.ndim == 3:
        return np.array([solve(x, *rest, x.T @ x / len(x)) for x, *rest in zip(X, y, lams, strict=True)])
    gram = X.T @ X / len(X) if X.shape[1] <= MAX_FULL_PROGRAMME else None
    return np.array([solve(X, *rest, gram) for rest in zip(y, lams, strict=True)])


def prepared(name: str, args: argparse.Namespace) -> tuple[partial[ts.Solution], int]:
    """Our call on the workload, and how often to time it."""
    X, y, lams = standardised(*WORKLOADS[name](common.generator(args), args.replications))
    return partial(ts.dantzig_path, X, y, lams, method=args.method), args.repeats * (
        5 if name == "single" else 1
    )


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    ours, repeats = prepared(name, args)
    (X, y, lams), (seconds, path) = ours.args, common.timed(ours, repeats)
    if not path.converged.all():
        raise RuntimeError(f"{name}: {int((~path.converged).sum())} problems have no certificate.")
    row = {
        "seconds": seconds,
        "median iterations": float(path.n_iter.median()),
    }
    arrays = [part.cpu().numpy() for part in (X, y, lams)]
    uses = [highs.generated_path, highs.full_path][: 1 + (X.shape[-1] <= MAX_FULL_PROGRAMME)]
    for label, settings in {"tuned": highs.TUNED, "default": {}}.items():
        times = []
        for use in uses:
            time, theta = common.timed(partial(peer, partial(use, settings=settings), *arrays), repeats)
            np.testing.assert_allclose(path.theta.abs().sum(-1).cpu(), np.abs(theta).sum(-1), rtol=AGREEMENT)
            times.append(time)
        row |= {f"HiGHS {label}": min(times), f"over {label}": min(times) / seconds}
    return row


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options.add_argument("--method", choices=["auto", "admm", "pivot"], default="auto")
    options.add_argument("--repeats", type=int, default=3, help="of each timing; the shortest counts")
    args = options.parse_args(argv)
    on_all = [common.timed(*prepared(name, args))[0] for name in args.workloads]
    with common.one_thread():
        table = pd.DataFrame({name: measure(name, args) for name in args.workloads}).T
    common.report(table.assign(**{"on all threads": on_all}), "solver", args)


if __name__ == "__main__":
    main()
