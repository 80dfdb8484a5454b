"""The GPU workloads: a large network beside the same machine's CPU, and Tables 1–4."""

import argparse
from functools import partial

import pandas as pd
import torch

import torchsparse_ts as ts
from experiments import common, designs
from experiments.benchmarks.problems import standardised
from experiments.two_step import paper_tables

DEPTH = 0.2  # of λmax: where the rows' true supports are found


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
    X, y, lams = standardised(counts[:-1], counts[1:].T, DEPTH)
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
    table.loc["Tables 1–4", "device seconds"] = tables_seconds(args)
    common.report(table, "gpu", args)


if __name__ == "__main__":
    main()
