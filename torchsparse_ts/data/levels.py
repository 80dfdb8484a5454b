"""Categorical and text covariates, as a column for each level but the commonest."""

from typing import Any

import pandas as pd

from torchsparse_ts.data.tables import listed

ROWS_PER_LEVEL = 5
Levels = dict[Any, pd.Index]


def levels_of(table: Any, name: str) -> Levels:
    """The levels of each categorical or text column, the commonest first.

    Text that is mostly numbers is a mistyped column of numbers, and has no levels.
    """
    if not isinstance(table, pd.Series | pd.DataFrame):
        return {}
    levels = {}
    for label, cells in pd.DataFrame(table).items():
        if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.PeriodDtype) or cells.isna().all():
            continue
        known = cells.dropna()
        numeric = known.astype(str).str.contains(r"^\s*[-+$€£]?[\d.,]+\s*%?$|^(?:True|False)$").mean() > 0.5
        if isinstance(cells.dtype, pd.CategoricalDtype) or not numeric:
            levels[label] = known.astype(object).value_counts().index
            if ROWS_PER_LEVEL * len(levels[label]) > max(len(cells), 2 * ROWS_PER_LEVEL):
                raise ValueError(
                    f"{name} has {len(levels[label]):,} different values in the text column '{label}', "
                    "too many to be levels. Convert it to numbers, drop it, or make it the index."
                )
    return levels


def with_indicators(table: Any, levels: Levels, name: str) -> Any:
    """The `table` with an indicator for each of the `levels` but the first, in place of their column."""
    if not levels:
        return table
    if not isinstance(table, pd.Series | pd.DataFrame):
        raise ValueError(f"{name} has categories, so pass it as a DataFrame with {listed(list(levels))}.")
    table = pd.DataFrame(table)
    parts = []
    if isinstance(table.columns, pd.RangeIndex) and table.shape[1] == len(levels) == 1:
        table.columns = list(levels)
    for label, cells in table.items():
        if label not in levels:
            parts.append(cells.rename(str(label)))
            continue
        if len(unseen := pd.Index(cells.dropna().astype(object)).difference(levels[label], sort=False)):
            raise ValueError(f"{name} has {listed(unseen)} in column '{label}', which the fit did not see.")
        indicators = (cells.eq(level).astype(float).mask(cells.isna()) for level in levels[label][1:])
        parts += [each.rename(term) for each, term in zip(indicators, terms_of(label, levels), strict=True)]
    return pd.concat(parts, axis=1) if parts else table[[]]


def terms_of(label: Any, levels: Levels) -> list[str]:
    return [f"{label}[{level}]" for level in levels[label][1:]]


def categories_of(levels: Levels) -> list[list[str]]:
    return [terms_of(label, levels) for label in levels]
