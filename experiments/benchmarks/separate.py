"""Many separate series: `links=False` beside a loop and statsforecast's AutoETS, and how its cost grows."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import torchsparse_ts as ts
from experiments import common
from experiments.benchmarks.memory import cost_of
from experiments.scoreboard.trials import installed

MONTHS, YEAR = 84, 12


def many_series(count: int, seed: int = 0) -> pd.DataFrame:
    """Seven years of monthly counts, of which a third have a season and a third a trend."""
    rng = np.random.default_rng(seed)
    time = np.arange(MONTHS)[:, None]
    has_season, has_trend = rng.random((2, count)) < 1 / 3
    season = 0.2 * has_season * np.cos(2 * np.pi * (time / YEAR + rng.random(count)))
    trend = has_trend * rng.normal(0, 0.005, count) * time
    noise = lfilter([0.08], [1, -0.6], rng.normal(size=(MONTHS, count)), axis=0)
    counts = rng.poisson(np.exp(rng.normal(4, 1, count) + season + trend + noise))
    return pd.DataFrame(counts.astype(float), pd.date_range("2000-01-01", periods=MONTHS, freq="MS"))


def fit_and_forecast(table: pd.DataFrame, device: Any = None) -> pd.DataFrame:
    """The next year of each column, from its own past."""
    return ts.Autoregression(YEAR, links=False, device=device).fit(table).forecast(YEAR)


def in_a_loop(table: pd.DataFrame) -> pd.DataFrame:
    forecasts = {name: ts.Autoregression(YEAR).fit(table[name]).forecast(YEAR) for name in table}
    return pd.concat(forecasts).swaplevel()


def auto_ets(table: pd.DataFrame) -> pd.DataFrame:
    """statsforecast's AutoETS, on bare arrays, which spares it the handling of tables."""
    from statsforecast.models import AutoETS

    times = pd.date_range(table.index[-1], periods=YEAR + 1, freq="MS")[1:]
    forecasts = {
        name: pd.DataFrame(
            AutoETS(season_length=YEAR).forecast(table[name].to_numpy(float), YEAR, level=[95]), times
        )
        for name in table
    }
    return pd.concat(forecasts).swaplevel().rename(columns={"lo-95": "lower", "hi-95": "upper"})


def judged(method: Callable[[pd.DataFrame], pd.DataFrame], table: pd.DataFrame) -> dict[str, float]:
    """The time of forecasting the last year from the rows before, after a warm-up, and the errors."""
    past, actual = table[:-YEAR], table[-YEAR:].stack()
    method(past.iloc[:, :2])
    seconds, found = common.timed(lambda: method(past))
    found = found.loc[actual.index]
    errors = (found["mean"] - actual).abs().groupby(level=1).mean() / past.diff(YEAR).abs().mean()
    return {
        "seconds": seconds,
        "MASE": errors.mean(),
        "coverage": actual.between(found["lower"], found["upper"]).mean(),
    }


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--file", type=Path, help="a CSV of months and series; by default, simulated ones")
    options.add_argument("--count", type=int, default=767, help="of simulated series to compare on")
    options.add_argument("--series", type=int, nargs="*", default=[1000, 10_000, 100_000])
    args = options.parse_args(argv)
    table = (
        pd.read_csv(args.file, index_col=0, parse_dates=True)
        if args.file
        else many_series(args.count, args.seed)
    )
    methods = {"links=False": fit_and_forecast, "a loop": in_a_loop}
    if installed("statsforecast"):
        methods["AutoETS"] = auto_ets
    with common.one_thread(), warnings.catch_warnings(action="ignore", category=ts.NonStationaryWarning):
        found = pd.DataFrame({name: judged(method, table) for name, method in methods.items()}).T
        common.report(found.assign(ratio=found["seconds"] / found["seconds"].iloc[0]), "separate", args)
    costs = {
        count: cost_of(fit_and_forecast, many_series(count, args.seed), args.device) for count in args.series
    }
    if costs:
        common.report(pd.DataFrame(costs).T.rename_axis("series"), "separate-scaling", args)


if __name__ == "__main__":
    main()
