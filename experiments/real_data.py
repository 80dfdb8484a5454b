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

# From midnight before the first event: the fit, then the held-out window.
QUAKE_DAYS = {"quakes_iran": (0, 12554, 15693), "quakes_japan": (0, 23952, 29941)}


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


def earthquakes(table: pd.DataFrame, days: tuple[int, ...]) -> pd.DataFrame:
    times, rows = table["time"], {}
    start, split, end = (times.min().normalize() + pd.Timedelta(days=each) for each in days)
    for name, sizes in {"times alone": None, "with magnitudes": table["mag"]}.items():
        model = ts.Hawkes("30D").fit(times, table["zone"], sizes=sizes, end=split, start=start)
        rows[name] = {
            "log-likelihood per event": model.score(times, table["zone"], sizes=sizes, start=split, end=end),
            "spectral radius": model.spectral_radius_,
            "edges": len(model.edges()),
        }
    return pd.DataFrame(rows).T


def main(argv: list[str] | None = None) -> None:
    options = common.parser(__doc__, replications=1)
    options.add_argument("--data", type=Path, help=f"a folder with any of {[*FILES, *QUAKE_DAYS]}, as .csv")
    options.add_argument("--no-births", action="store_true", help="they take a minute")
    files.add_options(options)
    args = options.parse_args(argv)
    warnings.simplefilter("ignore", ts.NonStationaryWarning)
    rows = {"sunspots": errors(ts.Autoregression(12), ts.datasets.load_sunspots(), args.device)}
    for model in () if args.no_births else (ts.INAR(371), ts.Autoregression(371)):
        rows[f"births, {type(model).__name__}"] = errors(model, ts.datasets.load_births(), args.device)
    paths = [args.data / f"{name}.csv" for name in (*FILES, *QUAKE_DAYS)] if args.data else []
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
                table = files.read(path, args, ["time", "zone", "mag"], text=["zone"])
                common.report(earthquakes(table, QUAKE_DAYS[path.stem]), path.stem, args)
    common.report(pd.DataFrame(rows).T, "real_data", args)


if __name__ == "__main__":
    main()
