"""The time of each table, as a multiple of the fit's, on one thread."""

import copy
from pathlib import Path

import pandas as pd

import torchsparse_ts as ts
from experiments import common, designs

TABLES = ("summary", "edges", "granger", "conf_int")


def timings(model: ts.INAR | ts.Autoregression, data: object) -> dict[str, float]:
    seconds, row = common.timed(lambda: model.fit(data), 2)[0], {}
    copy.deepcopy(model).granger()  # so that no timing pays for first use
    for name in TABLES:
        table = getattr(copy.deepcopy(model), name)
        row[name], row[f"{name} again"] = (common.timed(table)[0] / seconds for _ in range(2))
    return {"fit, seconds": seconds} | row


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--series", type=int, default=200, help="in the network; a multiple of 4")
    options.add_argument("--fred", type=Path, help="FRED-MD, made stationary, as a CSV file")
    args = options.parse_args(argv)
    generator = common.generator(args)
    counts = ts.simulate.inar(designs.network(args.series, generator)[None], 0.5, 1001, generator=generator)
    with common.one_thread():
        rows = {"network": timings(ts.INAR(1), counts)}
        if args.fred:
            panel = pd.read_csv(args.fred, index_col=0).loc["1960-03":"2019-12-31"].dropna(axis=1)
            rows["FRED-MD"] = timings(ts.Autoregression(4), (panel - panel.mean()) / panel.std())
    common.report(pd.DataFrame(rows).round(3), "tables", args)


if __name__ == "__main__":
    main()
