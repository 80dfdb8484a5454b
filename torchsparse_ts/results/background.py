"""What a fit found beside its links, in the data's own terms."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torchsparse_ts.data.tables import listed
from torchsparse_ts.design.background.cycle import Cycle
from torchsparse_ts.design.background.parts import Part, Season, Shift
from torchsparse_ts.design.closed_slots import ClosedSlots
from torchsparse_ts.design.run import Run
from torchsparse_ts.estimation.terms import Group
from torchsparse_ts.forecast.paths import Process

COLUMNS = ["kind", "period", "harmonics", "time", "size", "series"]
MOST_DAYS_IN_HOURS = 4
MAX_LINES = 6  # of one kind, in a summary


@dataclass(frozen=True, eq=False)
class SeriesBackground:
    """The background of a `process` that was fitted to `run`, whose rows and columns `table` labels."""

    process: Process
    run: Run
    table: pd.DataFrame
    closures: list[ClosedSlots]

    @cached_property
    def pieces(self) -> list[tuple[dict[str, Any], np.ndarray, np.ndarray]]:
        """For each thing found: what it is, its columns (T, m), and a mask of the series that have it."""
        found, run, position = self.process.background, self.run, self.run.position.numpy()
        merged: dict[Any, Any] = {}
        for part, series in zip(found.parts, self.process.having_parts(), strict=True):
            columns = np.column_stack(list(part.columns(position).values()))
            # A cycle is one thing, whatever mix of waves and slots draws it.
            key = part.period if isinstance(part, Season | Cycle) else part
            named, earlier, having = merged.get(key, ({}, columns[:, :0], series))
            merged[key] = self._named(part) | named, np.hstack([earlier, columns]), series | having
        pieces = list(merged.values())
        for weights in () if found.loadings is None else found.loadings.T:
            scores = (run.filled().values @ weights).numpy()[:, None]
            pieces.append(({"kind": "factor"}, scores, (weights != 0).numpy()))
        pieces = [piece for piece in pieces if piece[2].any()]
        return sorted(pieces, key=lambda piece: (piece[0]["kind"], piece[0].get("order", 0)))

    def regressed(self, series: int) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """A series' level apart from its links, by least squares on the data; and each piece's coefficients.

        The model's own coefficients say what is added at a step, before the lags pass it on.
        """
        values, home = self.run.values[:, series].numpy(), self.run.home.numpy()
        own = {number: piece[1] for number, piece in enumerate(self.pieces) if piece[2][series]}
        given = self.run.covariates.numpy()[:, self.run.covariate_terms.group == Group.DETERMINISTIC]
        whole = np.column_stack([values, *own.values(), given])
        known, runs = ~np.isnan(values), home * self.process.background.run_levels
        sums = np.column_stack([np.bincount(runs, np.where(known, column, 0.0)) for column in whole.T])
        means = (sums / np.bincount(runs, known).clip(1)[:, None])[runs]
        within = whole - means
        coef = np.linalg.lstsq(within[known, 1:], within[known, 0])[0]
        ends = np.cumsum([columns.shape[1] for columns in own.values()], dtype=int)
        return means[:, 0] + within[:, 1:] @ coef, dict(zip(own, np.split(coef, ends), strict=False))

    @cached_property
    def found(self) -> pd.DataFrame:
        """`size` is the median over the series of a row's: see `_size`."""
        names, sizes = self.table.columns, [list[float]() for _ in self.pieces]
        for series in np.flatnonzero(np.any([piece[2] for piece in self.pieces], 0)).tolist():
            for number, coef in self.regressed(series)[1].items():
                sizes[number].append(
                    _size(*self.pieces[number][:2], coef, self.table.iloc[:, series].to_numpy())
                )
        rows = [
            named | {"size": np.median(own), "series": tuple(names[mask])}
            for (named, _, mask), own in zip(self.pieces, sizes, strict=True)
        ]
        for period, count in dict.fromkeys((each.period, len(each.slots)) for each in self.closures):
            alike = [each for each in self.closures if (each.period, len(each.slots)) == (period, count)]
            first = self.table.index.get_level_values(-1)[alike[0].covers(self.run.position.numpy()).argmax()]
            having = tuple(names[[each.series for each in alike]])
            rows.append({"kind": "closure", "period": period, "time": first, "size": count, "series": having})
        if self.process.background.run_levels:
            spread = self.table.groupby(self.run.home.numpy()).mean().std().median()
            rows.append({"kind": "run levels", "size": spread, "series": tuple(names)})
        return pd.DataFrame(rows, columns=COLUMNS)

    def _named(self, part: Part) -> dict[str, Any]:
        if isinstance(part, Season):
            return {
                "kind": "season",
                "period": part.period,
                "harmonics": part.harmonics,
                "order": part.period,
            }
        if isinstance(part, Cycle):
            return {"kind": "season", "period": part.period, "order": part.period}
        if isinstance(part, Shift):
            row = int((self.run.position.numpy() == part.position).argmax())
            return {
                "kind": "shift",
                "time": self.table.index.get_level_values(-1)[row],
                "order": part.position,
            }
        return {"kind": "trend"}


def background_facts(
    found: pd.DataFrame, calendar: dict[float, str], total: int, unit: str = "steps"
) -> dict[str, object]:
    """A line for each row that was `found` in a panel of `total` series."""

    def line(row: Any) -> str:
        name = f" (a {calendar[row.period]})" if row.period in calendar else ""
        time = (
            f"{row.time:.6g}"
            if isinstance(row.time, float)
            else re.sub(r" 00:00:00$|(?<=:\d\d)\.\d+", "", str(row.time))
        )
        cycle = calendar.get(row.period, f"{row.period:.6g}")
        in_hours = unit == "days" and row.size < MOST_DAYS_IN_HOURS
        lasts = f"{24 * row.size:.3g} hours" if in_hours else f"{row.size:.3g} {unit}"
        text = {
            "season": f"every {row.period:.5g} {unit}{name}, {row.size:.3g} from trough to peak",
            "closure": f"for {lasts} in every {cycle}, first at {time}",
            "holiday": f"for {lasts} of open time, from {time} on",
            "shift": f"{row.size:+.3g} from {time} on",
            "trend": f"{row.size:+.3g} a {unit.replace('s ', ' ').removesuffix('s')}, damped in forecasts",
            "common input": f"a branching ratio of {row.size:.3g} from each other mark, beside the links",
            "factor": f"{row.size:.0%} of the variance",
            "run levels": f"with a standard deviation of {row.size:.3g}",
        }[row.kind]
        some = "all" if len(row.series) == total else f"{len(row.series):,} of"
        where = listed(row.series) if len(row.series) <= 2 else f"{some} {total:,} series"
        return text if total == 1 else f"{text}, in {where}"

    facts: dict[str, object] = {}
    for kind, rows in found.groupby("kind", sort=False):
        widest = rows["series"].map(len).nlargest(MAX_LINES).sort_index().index
        for number, row in enumerate(rows.loc[widest].itertuples(), 1):
            facts[f"{kind.capitalize()}{f' {number}' * (len(rows) > 1)}"] = line(row)
        if len(rows) > MAX_LINES:
            facts[f"Other {kind}s"] = f"{len(rows) - MAX_LINES:,}, listed in background_"
    return facts


def _size(named: dict[str, Any], columns: np.ndarray, coef: np.ndarray, values: np.ndarray) -> float:
    """A season's range, a factor's share of the variance, a shift's height, a trend's slope."""
    if named["kind"] == "season":
        return float(np.ptp(columns @ coef))
    return float((columns @ coef).var() / np.nanvar(values) if named["kind"] == "factor" else coef[0])
