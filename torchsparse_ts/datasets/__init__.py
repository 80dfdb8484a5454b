"""Small real samples that ship with the package."""

from importlib.resources import files

import pandas as pd

__all__ = ["load_births", "load_cholera", "load_coal", "load_macro", "load_sunspots", "load_temperatures"]


def load_births() -> pd.Series:
    """Daily births in the United States, 2000–14. Source: US Social Security Administration."""
    return _read("births.csv", parse_dates=True)["births"].asfreq("D")


def load_cholera() -> pd.DataFrame:
    """Daily cholera and diarrhoea deaths in England, 1849. Source: General Register Office (Farr, 1852)."""
    return _read("cholera.csv", parse_dates=True).asfreq("D")


def load_coal() -> pd.Series:
    """The dates, in years, of British coal-mining disasters, 1851–1962. Source: Jarrett (1979)."""
    return _read("coal.csv").reset_index()["year"]


def load_macro() -> pd.DataFrame:
    """Twelve quarterly US series, 1959–2009, under the names that statsmodels gives them.

    Source: Federal Reserve Bank of St. Louis and US Bureau of Labor Statistics.
    """
    table = _read("macro.csv")
    return table.set_axis(pd.PeriodIndex(table.index, freq="Q"))


def load_sunspots() -> pd.Series:
    """Yearly sunspot numbers, 1700–2008, indexed by year. Source: NOAA National Geophysical Data Center."""
    return _read("sunspots.csv")["sunspots"]


def load_temperatures() -> pd.Series:
    """Daily mean temperature in °C at Clemson, South Carolina, 1930–2020, with NaN on missing days.

    The mean of each day's low and high, to 0.1 °C; one impossible low (−72 °F) counts as missing.
    Source: NOAA GHCN-Daily, station USC00381770, as collected in the R package stevedata.
    """
    # A row per year and a column per day takes a third of the space of a date on every line.
    cells = _read("temperatures.csv").rename(index=str).stack().dropna()
    dates = pd.to_datetime(cells.index.map("-".join)).rename("date")
    return pd.Series(cells.to_numpy(), index=dates, name="temperature").asfreq("D")


def _read(name: str, parse_dates: bool = False) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file, index_col=0, parse_dates=parse_dates)
