"""Real data: fit once on the first four fifths, and predict each later row from the observed history.

Births and sunspots ship with the package. With --data, the files of that folder that are named below are
used too. Each has dates in its first column.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import torchsparse_ts as ts
from experiments import common, files

QUAKE_DAYS = (0, 12554, 15693)  # from midnight before the first event: the fit, then the held-out window


def without_empty_rows(yields: pd.DataFrame) -> pd.DataFrame:
    """In basis points. The file has one row that is blank and one that is all zero."""
    yields = yields.dropna()
    return 100 * yields[yields.any(axis=1)]


# The model, the columns if not all, and how to prepare them.
FILES: dict[str, tuple[Any, list[str] | None, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    "campylobacter_weekly": (ts.INAR(60), ["date", "cases"], pd.DataFrame),
    "flu_admissions_weekly": (ts.INAR(1), None, pd.DataFrame),
    "treasury_yields_daily": (
        ts.OrnsteinUhlenbeck(),
        ["date", "3m", "6m", "1y", "2y", "3y", "5y", "7y", "10y"],
        without_empty_rows,
    ),
}


def errors(model: Any, data: Any, device: Any) -> pd.Series:
    result = ts.backtest(model.set_params(device=device), data)
    return result.table.loc[1].drop(["width", "n"])


def earthquakes(table: pd.DataFrame) -> pd.DataFrame:
    times = table["time"]
    start, split, end = (times.min().normalize() + pd.Timedelta(days=days) for days in QUAKE_DAYS)
    model = ts.Hawkes("30D").fit(times, table["zone"], end=split, start=start)
    row = {"log-likelihood per event": model.score(times, table["zone"], start=split, end=end)}
    return pd.DataFrame(
        [row | {"spectral radius": model.spectral_radius_, "edges": len(model.edges())}], ["Iran"]
    )


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--data", type=Path, help=f"a folder with any of {[*FILES, 'quakes_iran']}, as .csv")
    options.add_argument("--no-births", action="store_true", help="they take a minute")
    files.add_options(options)
    args = options.parse_args(argv)
    warnings.simplefilter("ignore", ts.NonStationaryWarning)
    rows = {"sunspots": errors(ts.Autoregression(12), ts.datasets.load_sunspots(), args.device)}
    for model in () if args.no_births else (ts.INAR(371), ts.Autoregression(371)):
        rows[f"births, {type(model).__name__}"] = errors(model, ts.datasets.load_births(), args.device)
    paths = [args.data / f"{name}.csv" for name in (*FILES, "quakes_iran")] if args.data else []
    if paths and not any(path.exists() for path in paths):
        options.exit(1, f"{args.data} holds none of {[path.name for path in paths]}.\n")
    for path in filter(Path.exists, paths):
        with files.blamed(path):
            if path.stem in FILES:
                model, columns, prepare = FILES[path.stem]
                rows[path.stem] = errors(
                    model, prepare(files.by_date(files.read(path, args, columns))), args.device
                )
            else:
                common.report(
                    earthquakes(files.read(path, args, ["time", "zone"], text=["zone"])), "earthquakes", args
                )
    common.report(pd.DataFrame(rows).T, "real_data", args)


if __name__ == "__main__":
    main()
