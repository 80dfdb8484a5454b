"""From the figures of single trials to the scoreboard, and to the difference between two runs."""

import numpy as np
import pandas as pd
from scipy import stats

from experiments.scoreboard.trials import OURS

ROW = ["part", "case", "figure"]
OVERALL = "(all)"
# These figures are ratios or have units, so cases are averaged in logarithms.
GEOMETRIC = ("seconds", "MASE", "interval score", "error / baseline")
NOISE = 2.0  # standard errors


def scoreboard(trials: pd.DataFrame) -> pd.DataFrame:
    """A column of means for each method, and the standard error of ours."""
    by_method = trials.groupby([*ROW, "method"], sort=False)["value"]
    rows = pd.MultiIndex.from_frame(trials[ROW].drop_duplicates())
    table = by_method.mean().unstack().reindex(index=rows, columns=trials["method"].unique())
    table = _with_overall(table)
    table.insert(1, "s.e.", by_method.sem().xs(OURS, level="method"))
    nothing_unfinished = (table.index.get_level_values("figure") == "unfinished") & ~(table > 0).any(axis=1)
    return table[~nothing_unfinished].rename_axis(columns=None)


def comparison(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """Our figures in the trials that both runs have. Trials are paired, so one seed gives the least noise."""
    ours = [
        trials[trials["method"] == OURS].set_index([*ROW, "number"])["value"] for trials in (before, after)
    ]
    pairs = pd.concat(ours, axis=1, keys=["before", "after"], join="inner")
    table = _with_overall(pairs.groupby(ROW, sort=False).mean())
    table["change"] = table["after"] - table["before"]
    table["s.e."] = (pairs["after"] - pairs["before"]).groupby(ROW).sem()
    table["beyond noise"] = np.where(table["change"].abs() > NOISE * table["s.e."], "yes", "")
    return table[(table[["before", "after"]] != 0).any(axis=1)]


def overall_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.xs(OVERALL, level="case", drop_level=False).dropna(axis=1, how="all")


def _with_overall(table: pd.DataFrame) -> pd.DataFrame:
    """Each part ends with the average of its cases. A method that lacks a case has none."""
    pieces = []
    for part, cases in table.groupby("part", sort=False):
        cases = cases.loc[:, cases.index.unique("case"), :]
        overall = {
            (part, OVERALL, figure): (stats.gmean if figure in GEOMETRIC else np.mean)(rows.to_numpy(), 0)
            for figure, rows in cases.groupby("figure", sort=False)
            if len(rows) > 1
        }
        pieces.append(cases)
        if overall:
            index = pd.MultiIndex.from_tuples(overall, names=ROW)
            pieces.append(pd.DataFrame(list(overall.values()), index, table.columns))
    return pd.concat(pieces)
