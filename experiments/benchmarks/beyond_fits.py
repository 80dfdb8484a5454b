"""Forecasts and responses on real tables and on many runs; the gain from threads; and the simulators."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import torchsparse_ts as ts
from experiments import common
from experiments.scoreboard import workloads
from experiments.scoreboard.trials import Plan
from experiments.two_step.background import filtered

STEPS = 12
REPEATS = 3  # of the timings that compare threads; the shortest counts
SIMULATED_ROWS = 10**5
THREADED, SHOCKED = ("fred", "retail"), "fred"
SIMULATORS: dict[str, Callable[[int], object]] = {
    "inar": partial(ts.simulate.inar, [0.3, 0.2, 0.2, 0.2], 0.5),
    "autoregression": partial(ts.simulate.autoregression, lambda lags, theta: lags @ theta, [0.5, 0.2], 2),
    "ornstein_uhlenbeck": partial(ts.simulate.ornstein_uhlenbeck, -1.0, dt=0.1),
    "euler_maruyama": partial(ts.simulate.euler_maruyama, lambda x, _: -x, 0.0, dt=0.1),
}


def many_runs(rng: np.random.Generator) -> list[pd.Series]:
    """500 runs of 50 rows, each at its own level."""
    return [pd.Series(2 * rng.normal() + run) for run in filtered([0.5, -0.2], (50, 500), rng).T]


def measured(name: str, table: Any, max_lag: int) -> dict[str, float]:
    def tested() -> pd.DataFrame:
        return ts.Autoregression(max_lag).fit(table).granger()

    row = {}
    with common.one_thread():
        row["fit"], model = common.timed(partial(ts.Autoregression(max_lag).fit, table))
        row["forecast"], _ = common.timed(partial(model.forecast, STEPS))
        if name == SHOCKED:
            row["impulse_response"], _ = common.timed(
                partial(model.impulse_response, table.columns[0], STEPS)
            )
        if name in THREADED:
            row["with granger"], _ = common.timed(tested, REPEATS)
    if name in THREADED:
        row["the same on all threads"], _ = common.timed(tested, REPEATS)
    return row


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("folder", type=Path, metavar="FOLDER", help="the scoreboard's data sets")
    args = options.parse_args(argv)
    runs = many_runs(np.random.default_rng(args.seed))
    tables = [*workloads.tables(Plan(args.folder, args.seed, False)), ("500 runs", runs, 3)]
    with warnings.catch_warnings(action="ignore"):
        measured(SHOCKED, ts.datasets.load_macro(), 4)  # to load the compiled code
        rows = {name: measured(name, table, max_lag) for name, table, max_lag in tables}
    common.report(pd.DataFrame(rows).T.round(2), "beyond_fits", args)
    with common.one_thread():
        SIMULATORS["inar"](1)
        seconds = {name: common.timed(partial(draw, SIMULATED_ROWS))[0] for name, draw in SIMULATORS.items()}
    common.report(pd.DataFrame({"seconds": seconds}).round(3), "simulators", args)


if __name__ == "__main__":
    main()
