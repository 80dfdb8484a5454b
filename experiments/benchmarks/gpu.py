"""The GPU workloads: a large network beside the same machine's CPU, ADMM's loop, and Tables 1–4."""

import argparse
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks import solver
from experiments.two_step import paper_tables

# The loop has no public name, and is timed apart from its checks.
from torchsparse_ts.solvers import admm
from torchsparse_ts.solvers.scaling import Scaled

DEPTH = 0.2  # of λmax: where the rows' true supports are found


def loop_rates(X: Tensor, y: Tensor, lam: Tensor) -> dict[str, float]:
    """GFLOP/s of a block of ADMM's iterations on the whole shared matrix, and of its products alone."""
    A, b = X.T @ X / len(X), y @ X / len(X)
    programme = Scaled(A, b, lam[:, None, None], torch.ones_like(b)).programme
    lifted, state = admm.prepare(programme)
    count, matrix = admm.CHECK_EVERY, programme.stack.matrices[0]
    work: dict[str, Callable[[], object]] = {
        "loop GFLOP/s": partial(admm.iterate, lifted, state, count),
        "GEMM GFLOP/s": lambda: sum((programme.b @ matrix).numel() for _ in range(2 * count)),
    }
    flops = 4 * count * len(b) * matrix.numel()
    rates = {name: 1e-9 * flops / common.timed(run, 2)[0] for name, run in work.items()}
    return rates | {"loop over GEMM": rates["loop GFLOP/s"] / rates["GEMM GFLOP/s"]}


def tables_seconds(args: argparse.Namespace) -> float:
    shared = {name: getattr(args, name) for name in ("device", "replications", "seed", "out")}
    argv = [f"--{name}={value}" for name, value in shared.items()]
    return common.timed(partial(paper_tables.main, argv))[0]


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=500)
    options.add_argument("--series", type=int, default=2000, help="a multiple of 4")
    options.add_argument("--steps", type=int, default=4000)
    args = options.parse_args(argv)
    generator = common.generator(args)
    counts = ts.simulate.inar(
        designs.network(args.series, generator)[None], 0.5, args.steps + 1, generator=generator
    )
    X, y, lams = solver.standardised(counts[:-1], counts[1:].T, DEPTH)
    seconds, path = common.timed(lambda: ts.dantzig_path(X, y, lams, method="admm"), 2)
    cpu_seconds, reference = common.timed(partial(ts.dantzig_path, X.cpu(), y.cpu(), lams.cpu()))
    torch.testing.assert_close(
        path.theta.abs().sum(-1).cpu(), reference.theta.abs().sum(-1), rtol=1e-5, atol=0
    )
    fits = [common.timed(partial(ts.INAR(1).fit, data))[0] for data in (counts, counts.cpu())]
    table = pd.DataFrame(
        {"device seconds": [seconds, fits[0]], "CPU seconds": [cpu_seconds, fits[1]]}, ["path", "fit"]
    )
    table["speed-up"] = table["CPU seconds"] / table["device seconds"]
    table.loc["path", ["median iterations", "unsolved"]] = (
        float(path.n_iter.median()),
        float((~path.converged).sum()),
    )
    for name, rate in loop_rates(X, y, lams[:, -1]).items():
        table.loc["path", name] = rate
    table.loc["Tables 1–4", "device seconds"] = tables_seconds(args)
    common.report(table, "gpu", args)


if __name__ == "__main__":
    main()
