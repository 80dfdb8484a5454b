"""Real data: fit once on the first four fifths, and predict each later row from the observed history.

Births and sunspots ship with the package. With --data, the files of that folder that are named below are
used too. Each is UTF-8, with a header and with ISO dates in its first column.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import torchsparse_ts as ts
from experiments import common

QUAKE_DAYS = (0, 12554, 15693)  # from midnight before the first event: the fit, then the held-out window


def read(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, index_col=0)
    if table.columns.empty:
        raise ValueError(f"it has one column, {table.index.name!r}; separate the columns with commas")
    return table.loc[table.index.notna() | table.notna().any(axis=1)]


def basis_points(yields: pd.DataFrame) -> pd.DataFrame:
    """The maturities that were always quoted, without the rows that are empty or all zero."""
    yields = yields[["3m", "6m", "1y", "2y", "3y", "5y", "7y", "10y"]].dropna().apply(pd.to_numeric)
    return 100 * yields[yields.any(axis=1)]


FILES: dict[str, tuple[Any, Callable[[pd.DataFrame], Any]]] = {
    "campylobacter_weekly": (ts.INAR(60), lambda table: table["cases"]),
    "flu_admissions_weekly": (ts.INAR(1), lambda table: table),
    "treasury_yields_daily": (ts.OrnsteinUhlenbeck(), basis_points),
}


def errors(model: Any, data: Any, device: Any) -> pd.Series:
    result = ts.backtest(model.set_params(device=device), data)
    return result.table.loc[1].drop(["width", "n"])


def earthquakes(table: pd.DataFrame) -> pd.DataFrame:
    times = pd.to_datetime(table.index, format="ISO8601")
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
    args = options.parse_args(argv)
    warnings.simplefilter("ignore", ts.NonStationaryWarning)
    rows = {"sunspots": errors(ts.Autoregression(12), ts.datasets.load_sunspots(), args.device)}
    for model in () if args.no_births else (ts.INAR(371), ts.Autoregression(371)):
        rows[f"births, {type(model).__name__}"] = errors(model, ts.datasets.load_births(), args.device)
    paths = [args.data / f"{name}.csv" for name in (*FILES, "quakes_iran")] if args.data else []
    if paths and not any(path.exists() for path in paths):
        options.exit(1, f"{args.data} holds none of {[path.name for path in paths]}.\n")
    for path in filter(Path.exists, paths):
        try:
            if path.stem in FILES:
                model, prepare = FILES[path.stem]
                rows[path.stem] = errors(model, prepare(read(path)), args.device)
            else:
                common.report(earthquakes(read(path)), "earthquakes", args)
        except (ValueError, KeyError) as error:
            options.exit(1, f"{path}: {'it has no column ' * isinstance(error, KeyError)}{error}\n")
    common.report(pd.DataFrame(rows).T, "real_data", args)


if __name__ == "__main__":
    main()
