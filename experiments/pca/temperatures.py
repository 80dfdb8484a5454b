"""The sparse PCA paper's real example: on which days does the temperature vary most from year to year?

Years are rows and the 365 days are columns, each with a linear trend removed. The data are Clemson's,
or those of any CSV with a date and a temperature on each line.
"""

import argparse
import calendar
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import torchsparse_ts as ts
from experiments import common, files
from experiments.pca.paper_table import paper_penalties

DAYS = pd.date_range("2001-01-01", "2001-12-31")  # Any year without 29 February.
MIN_DAYS = 330  # A year may lack one month; more filling would visibly shrink its variation.
MIN_YEARS = 3  # A line passes through two.
# No weather lies this many interquartile ranges from the median, but codes such as −9999 do.
MAX_SPREADS = 20


def read_daily(args: argparse.Namespace) -> pd.Series:
    table = files.read(args.csv, args, args.columns)
    if table.shape[1] != 2:
        raise ValueError(
            f"expected a date and a value, found the columns {list(table.columns)}; see --columns"
        )
    days, values = table.iloc[:, 0].dt.date, table.iloc[:, 1]
    files.refuse(days, days.duplicated(), "repeats an earlier day")
    spread = values.quantile(0.75) - values.quantile(0.25)
    absurd = (values - values.median()).abs() > MAX_SPREADS * spread
    files.refuse(values, absurd, "is far from all other values; if it marks a gap, pass it as --missing")
    return files.by_date(table).iloc[:, 0]


def by_year(daily: pd.Series, years: tuple[int, int]) -> pd.DataFrame:
    """Years × 365 days. Years with long gaps are dropped, and other gaps take that day's mean."""
    daily = daily.set_axis([daily.index.year, daily.index.strftime("%m-%d")])
    table = daily.unstack().reindex(columns=DAYS.strftime("%m-%d")).sort_index().loc[years[0] : years[1]]
    kept = table[table.count(axis=1) >= MIN_DAYS]
    if len(kept) < MIN_YEARS:
        raise ValueError(f"{MIN_YEARS} years with {MIN_DAYS} days or more are needed, found {len(kept)}")
    dropped, filled = len(table) - len(kept), kept.isna().sum().sum()
    print(f"{len(kept)} years, {kept.index[0]}–{kept.index[-1]}: {dropped} dropped, {filled} days filled")
    return kept.fillna(kept.mean())


def fit_all(table: pd.DataFrame, args: argparse.Namespace) -> dict[str, ts.SparsePCA]:
    settings: dict[str, dict] = {"l0": {"penalty": "l0"}, "l1": {}, "PCA": {"lam": 0, "clip": None}}
    for penalty, lam in paper_penalties(*table.shape).items():
        settings[f"{penalty}, paper's λ"] = {"penalty": penalty, "lam": lam, "radius": np.inf, "clip": None}
    return {
        name: ts.SparsePCA(detrend=True, device=args.device, **chosen).fit(table)
        for name, chosen in settings.items()
    }


def describe(model: ts.SparsePCA) -> dict[str, float | bool]:
    """The size of the component, and the percentage of its squared loadings in each month."""
    months = (100 * model.loadings().iloc[:, 0] ** 2).groupby(DAYS.month).sum()
    return {
        "days": int(np.count_nonzero(model.components_)),
        "variance %": round(100 * model.explained_variance_ratio_[0], 1),
        "detected": bool(model.detected_[0]),
        **{calendar.month_abbr[month]: round(share) for month, share in months.items()},
    }


def plot_data(table: pd.DataFrame) -> Figure:
    """The paper's Figure 2."""
    time = np.vander(table.index - np.mean(table.index), 2)
    residuals = table - time @ np.linalg.lstsq(time, table)[0]
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(residuals.loc[:, "04-20":"04-30"], linewidth=0.5)
    left.set(title="20–30 April, detrended", xlabel="year", ylabel="degrees")
    eigenvalues = np.linalg.svdvals(residuals) ** 2 / len(table)
    right.plot(np.arange(len(eigenvalues)) + 1, eigenvalues, ".")
    right.set(title="Eigenvalues of the covariance", xlabel="rank")
    return figure


def plot_loadings(models: dict[str, ts.SparsePCA]) -> Figure:
    """The paper's Figure 3."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    for axes, name in zip(figure.subplots(3, sharex=True, sharey=True), ("l0", "l1", "PCA"), strict=True):
        loadings = models[name].components_[0]
        axes.bar(DAYS.day_of_year, loadings, width=1)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set_title(f"{name}: {np.count_nonzero(loadings)} days", loc="left", fontsize="medium")
        axes.set_xticks(DAYS.day_of_year[DAYS.day == 1], calendar.month_abbr[1:])
        axes.set(xlim=(0, len(DAYS) + 1), ylabel="loading")
    return figure


def parser() -> argparse.ArgumentParser:
    options = common.parser(__doc__, replications=1)
    options.add_argument("csv", nargs="?", type=Path, help="by default the Clemson sample")
    options.add_argument("--years", nargs=2, type=int, default=(1, 9999), metavar=("FIRST", "LAST"))
    options.add_argument("--columns", nargs=2, metavar=("DATE", "VALUE"), help="if there are more than two")
    files.add_options(options)
    return options


def main(argv: list[str] | None = None) -> None:
    args = parser().parse_args(argv)
    with files.blamed(args.csv or "Clemson"):
        table = by_year(read_daily(args) if args.csv else ts.datasets.load_temperatures(), args.years)
        models = fit_all(table, args)
    rows = {name: describe(model) for name, model in models.items()}
    common.report(pd.DataFrame.from_dict(rows, orient="index"), "temperatures", args, plot_loadings(models))
    plot_data(table).savefig(args.out / "temperatures_data.png")


if __name__ == "__main__":
    main()
