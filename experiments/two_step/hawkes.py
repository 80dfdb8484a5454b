"""Hawkes processes: the branching ratio, the kernel's support τ, and a network of ten marks."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Generator

import torchsparse_ts as ts
from experiments import common

BASELINE, MAX_LAG = 0.5, 8.0
KERNELS: dict[str, dict[str, Any]] = {
    "exponential": {"branching": 0.6},
    "flat to 1": {"branching": [0.6], "blocks": [0.0, 1.0]},
    "flat to 3": {"branching": [0.6], "blocks": [0.0, 3.0]},
    "none": {"branching": 0.0},
}
# Kernel, length of the record, unit of time, bin width.
ROWS = [
    ("exponential", 1000, 1, None),
    ("exponential", 1000, 86400, None),
    ("exponential", 1000, 1, 0.25),
    ("none", 1000, 1, None),
    ("flat to 1", 1000, 1, None),
    ("flat to 3", 1000, 1, None),
    ("flat to 3", 4000, 1, 0.25),
]
MARKS = 10


def one_mark(
    size: int, generator: Generator, kernel: str, end: float, unit: float, bin_width: float | None
) -> dict[str, Any]:
    truth = np.sum(KERNELS[kernel]["branching"])

    def run() -> dict[str, float]:
        times, _ = ts.simulate.hawkes(BASELINE, end=end, generator=generator, **KERNELS[kernel])
        model = ts.Hawkes(MAX_LAG * unit, bin_width=bin_width).fit(times * unit, end=end * unit)
        lower, upper = model.linear_combination(np.diff(model.blocks_)).loc[0, ["lower", "upper"]]
        ratio, support = model.branching_matrix_.item(), model.kernel_support_.item() / unit
        return {"ratio": ratio, "covered": lower <= truth <= upper, "τ": support}

    return common.stacked(run() for _ in range(size))


def network(size: int, generator: Generator, events: int) -> dict[str, Any]:
    """Each mark excites itself and two others."""
    branching = sum(
        weight * np.roll(np.eye(MARKS), shift, 1) for shift, weight in {0: 0.3, 1: 0.2, 4: 0.1}.items()
    )
    truth, baseline = np.asarray(branching) > 0, 0.2

    def run() -> dict[str, float]:
        times, marks = ts.simulate.hawkes(
            baseline, branching, events * 0.4 / baseline / MARKS, generator=generator
        )
        found = ts.Hawkes(MAX_LAG).fit(times, marks).branching_matrix_ > 0
        hits = (found & truth).sum()
        return {
            "found": hits / truth.sum(),
            "false edges": found.sum() - hits,
            "F1": 2 * hits / (found.sum() + truth.sum()),
        }

    return common.stacked(run() for _ in range(size))


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=200)
    options.add_argument("--events", type=int, default=50_000, help="in the network")
    options.add_argument("--networks", type=int, default=3)
    args = options.parse_args(argv)
    rows = []
    for kernel, end, unit, width in ROWS:
        results = common.replicate(
            one_mark, "hawkes", args, 20, kernel=kernel, end=end, unit=unit, bin_width=width
        )
        support = results.pop("τ").numpy()
        quantiles = {
            f"τ {share:.0%}": np.quantile(support, share, method="nearest") for share in (0.1, 0.5, 0.9)
        }
        rows.append(
            common.means(results) | {"ratio s.e.": common.standard_error(results["ratio"])} | quantiles
        )
    index = pd.MultiIndex.from_tuples(ROWS, names=["kernel", "T", "unit", "bin width"])
    common.report(pd.DataFrame(rows, index).round(3), "hawkes", args)
    results = common.replicate(network, "hawkes_network", args, 1, args.networks, events=args.events)
    common.report(pd.DataFrame(results).rename_axis("run").round(3), "hawkes_network", args)


if __name__ == "__main__":
    main()
