"""A user's CSV of dated rows, or an error that names the line and the option that settles it."""

import argparse
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd


def add_options(options: argparse.ArgumentParser) -> None:
    layout = options.add_argument_group("the file, which is UTF-8 with a header")
    layout.add_argument("--date-format", default="ISO8601", help="such as %%d/%%m/%%Y")
    layout.add_argument("--sep", default=",", help="what separates the columns")
    layout.add_argument("--decimal", default=".", choices=(".", ","))
    layout.add_argument("--missing", nargs="+", help="codes that mark a missing value")
    layout.add_argument("--skip-rows", type=int, default=0, help="lines above the header")


def read(
    path: Path, args: argparse.Namespace, columns: list[str] | None = None, text: Collection[str] = ()
) -> pd.DataFrame:
    """The chosen columns, or all, by line. The first holds dates; the others, unless `text`, numbers."""
    layout = {"sep": args.sep, "skiprows": args.skip_rows, "skip_blank_lines": False, "index_col": False}
    try:
        # pandas only warns when it drops the cells that have no column.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            cells = pd.read_csv(path, dtype=str, na_values=args.missing, **layout).rename(columns=str.strip)
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"lines and header differ in length; see --sep and --skip-rows ({str(error).strip()})"
        ) from None
    cells.index += args.skip_rows + 2
    cells = (
        cells.apply(lambda column: column.str.strip())
        .replace("", None)
        .dropna(how="all")
        .dropna(axis=1, how="all")
    )
    if cells.shape[1] < 2 or not {*(columns or ()), *text} <= set(cells.columns):
        wanted = columns or ["a date", *(text or ["values"])]
        raise ValueError(
            f"expected {wanted}, found the columns {list(cells.columns)}; see --sep and --skip-rows"
        )
    table = cells[columns or cells.columns].copy()
    date, *others = table.columns
    table[date] = pd.to_datetime(cells[date], format=args.date_format, errors="coerce")
    refuse(
        cells[date], table[date].isna(), f"is not a date in the format {args.date_format}; set --date-format"
    )
    for name in (name for name in others if name not in text):
        digits = cells[name].str.translate(str.maketrans(args.decimal + ".", "." + args.decimal))
        table[name] = pd.to_numeric(digits, errors="coerce")
        refuse(
            cells[name],
            ~np.isfinite(table[name]) & digits.notna(),
            f"in {name!r} is not a number; see --decimal and --missing",
        )
    return table


def by_date(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_index(table.columns[0]).sort_index()


def refuse(cells: pd.Series, bad: pd.Series, cause: str) -> None:
    if bad.any():
        raise ValueError(f"line {bad.idxmax()}: {str(cells[bad.idxmax()])!r} {cause}")


@contextmanager
def blamed(source: object) -> Iterator[None]:
    """End the script with one line that names the file, in place of a traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise SystemExit(f"{source}: {error}") from None
