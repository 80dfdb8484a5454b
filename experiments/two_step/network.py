"""The whole network of Case 4: the share of true edges found, and of reported edges that are false."""

from typing import Any

import pandas as pd
from torch import Generator, Tensor

import torchsparse_ts as ts
from experiments import common, designs


def study(size: int, generator: Generator, series: int) -> dict[str, Any]:
    matrix = designs.network(series, generator)
    truth = matrix.cpu().numpy() != 0

    def run(counts: Tensor) -> dict[str, float]:
        found = ts.INAR(1).fit(counts).support_[0]
        return {"found": found[truth].mean(), "false": 1 - truth[found].mean()}

    return common.stacked(
        map(run, ts.simulate.inar(matrix[None], 0.5, 1001, batch=(size,), generator=generator))
    )


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=20)
    options.add_argument("--series", type=int, default=200, help="a multiple of 4")
    args = options.parse_args(argv)
    results = pd.DataFrame(common.replicate(study, "network", args, 5, series=args.series))
    common.report(results.agg(["mean", "min", "max"]).round(4), "network", args)


if __name__ == "__main__":
    main()
