"""Small real samples that ship with the package."""

from importlib.resources import files

import pandas as pd

__all__ = ["load_births", "load_sunspots"]


def load_births() -> pd.Series:
    """Daily births in the United States, 2000–14. Source: US Social Security Administration."""
    return _read("births.csv", parse_dates=True).asfreq("D")


def load_sunspots() -> pd.Series:
    """Yearly sunspot numbers, 1700–2008, indexed by year. Source: NOAA National Geophysical Data Center."""
    return _read("sunspots.csv", parse_dates=False)


def _read(name: str, parse_dates: bool) -> pd.Series:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file, index_col=0, parse_dates=parse_dates).iloc[:, 0]
