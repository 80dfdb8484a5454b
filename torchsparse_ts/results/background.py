"""What a fit found beside its links, in the data's own terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from torchsparse_ts.blocks.background import Background, columns_at
from torchsparse_ts.blocks.factors import described_factor
from torchsparse_ts.blocks.findings import Finding, TimeScale
from torchsparse_ts.blocks.holidays import Holidays, described_holiday
from torchsparse_ts.blocks.run_levels import described_levels
from torchsparse_ts.blocks.time_block import TimeBlock
from torchsparse_ts.core.run import Run
from torchsparse_ts.core.terms import Group
from torchsparse_ts.core.within_runs import run_means
from torchsparse_ts.data.holidays import wall_hours
from torchsparse_ts.data.tables import listed
from torchsparse_ts.estimation.linearised import DEPENDENT
from torchsparse_ts.results.cleaned import Layout

COLUMNS = ["kind", "period", "harmonics", "time", "size", "series", "measured_in"]
MAX_LINES = 6  # of one kind, in a summary
# Each thing that was found, with the series that have it.
Findings = list[tuple[Finding, pd.Index]]


class Piece(NamedTuple):
    """The `columns` (T, m) of one finding, and a mask of the `series` with it. A factor has no block."""

    block: TimeBlock | None
    columns: np.ndarray
    series: np.ndarray


@dataclass(frozen=True, eq=False)
class SeriesBackground:
    """The `background` that was fitted to `run`, whose rows and columns `table` labels."""

    background: Background
    run: Run
    table: pd.DataFrame
    layout: Layout
    calendar: dict[float, str]

    @cached_property
    def pieces(self) -> list[Piece]:
        """The factors, and then the blocks of time. Blocks of one kind and subject make one piece."""
        background = self.background
        merged: dict[tuple[str, float], Piece] = {}
        for block, series in background.parts.items():
            columns = np.column_stack(columns_at([block], self.run.position.numpy()))
            key = block.described(0.0, self._scale).kind, block.subject
            first = merged.get(key, Piece(block, columns[:, :0], series))
            named = first.block if first.block and first.block.shortest_wave < block.shortest_wave else block
            merged[key] = Piece(named, np.hstack([first.columns, columns]), first.series | series)
        factors = [
            Piece(None, (self.run.filled().values @ weights).numpy()[:, None], (weights != 0).numpy())
            for weights in (() if background.loadings is None else background.loadings.T)
        ]
        return [piece for piece in [*factors, *(merged[key] for key in sorted(merged))] if piece.series.any()]

    def regressed(
        self, alike: list[int], with_factors: bool = True
    ) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The series' levels (T, series) without their links, and each piece's coefficients.

        They come from least squares on the pieces, for series that are `alike` in their pieces and their
        gaps. The model's own coefficients would say what is added at a step, before the lags pass it on.
        """
        values = self.run.values.numpy()[:, alike]
        known = ~np.isnan(values[:, 0])
        own = {
            number: piece.columns
            for number, piece in enumerate(self.pieces)
            if piece.series[alike[0]] and (with_factors or piece.block)
        }
        named = self.run.covariates.numpy()[:, self.run.covariate_terms.group == Group.DETERMINISTIC]
        whole = np.vstack([np.nan_to_num(part.T) for part in (values, *own.values(), named)])
        runs = self.run.run_index * self.background.run_levels
        means = run_means(torch.from_numpy(whole), torch.from_numpy(known).double(), runs).numpy()
        whole -= means if means.shape[1] == 1 else means[:, runs]
        responses, columns = np.split(whole, [len(alike)])
        # Normal equations, on columns of unit length, since a wide panel has thousands of these fits.
        rows = columns * known
        gram = rows @ rows.T
        unit = 1 / np.sqrt(gram.diagonal()[:, None]).clip(1e-150)
        coef = unit * np.linalg.lstsq(gram * unit * unit.T, unit * (rows @ responses.T), DEPENDENT)[0]
        ends = np.cumsum([piece.shape[1] for piece in own.values()], dtype=int)
        levels = means[: len(alike), runs].T + columns.T @ coef
        return levels, dict(zip(own, np.split(coef, ends), strict=False))

    def _alike(self) -> list[list[int]]:
        """The series that have any piece, in groups with the same pieces and the same gaps."""
        groups: dict[bytes, list[int]] = {}
        patterns = np.vstack([*(piece.series for piece in self.pieces), self.run.values.isnan().numpy()]).T
        for series, pattern in enumerate(patterns):
            if pattern[: len(self.pieces)].any():
                groups.setdefault(pattern.tobytes(), []).append(series)
        return list(groups.values())

    @cached_property
    def findings(self) -> Findings:
        """All that was found, with the series that have it. Each size is in the unit of one of those."""
        names = self.table.columns
        sizes: list[dict[int, float]] = [{} for _ in self.pieces]
        for alike in self._alike():
            # A factor holds the seasons and trends of its series, so theirs are measured without it.
            coefs = self.regressed(alike, with_factors=False)[1]
            if self.background.n_factors:
                coefs = self.regressed(alike)[1] | coefs
            for number, coef in coefs.items():
                sizes[number] |= zip(alike, self._sizes(self.pieces[number], coef, alike), strict=True)
        found = [
            (self._of_middle_series(own, partial(self._described, piece)), names[piece.series])
            for piece, own in zip(self.pieces, sizes, strict=True)
        ]
        closures = self.layout.closures
        for shape in dict.fromkeys((each.period, len(each.slots)) for each in closures):
            similar = [each for each in closures if (each.period, len(each.slots)) == shape]
            closure = similar[0].described(self.run.position.numpy(), self._scale)
            found.append((closure, names[[each.series for each in similar]]))
        if self.background.run_levels:
            spreads = self.table.groupby(self.run.run_index.numpy()).mean().std()
            found.append((self._of_middle_series(dict(enumerate(spreads)), described_levels), names))
        if self.layout.scale and self.layout.scale.holidays:
            found += self._holidays(self.layout.scale.holidays)
        return found

    def by_series(self) -> Findings:
        """The `findings` of series that were fitted apart. Each has its own seasons, trend and shifts."""
        found = replace(self, background=Background()).findings
        for series in range(self.table.shape[1]):
            if own := self.background.of_target(series):
                run = replace(self.run, values=self.run.values[:, series, None])
                table = self.table.iloc[:, series : series + 1]
                found += SeriesBackground(own, run, table, Layout([]), self.calendar).findings
        return found

    def _holidays(self, holidays: Holidays) -> Findings:
        """The holidays and neighbouring days that have an effect, the strongest first."""
        effects = holidays.mean_effects(wall_hours(self.table.index))
        usual = self.table.mean().to_numpy()
        affected = holidays.applied(usual, effects)
        sizes = np.divide(affected, usual, out=affected - usual, where=holidays.is_ratio)
        strength = np.nan_to_num(
            np.abs(affected - usual) / self.table.std().where(lambda each: each > 0).to_numpy()
        )
        found = []
        for term in np.argsort(-strength.sum(1), stable=True)[: effects.any(1).sum()]:
            own = np.flatnonzero(effects[term])
            series = own[np.argsort(sizes[term, own])[(len(own) - 1) // 2]]
            finding = described_holiday(holidays.names[term], sizes[term, series], holidays.is_ratio[series])
            found.append((replace(finding, measured_in=self.table.columns[series]), self.table.columns[own]))
        return found

    def levels(self, series: int) -> np.ndarray:
        """The level of one `series` without its links and its noise, in the data's units."""
        own = {part: having for part, having in self.background.parts.items() if having[series]}
        levels = replace(self, background=replace(self.background, parts=own)).regressed([series])[0]
        if self.layout.scale is None:
            return levels[:, 0]
        return self.layout.scale.back(np.broadcast_to(levels, self.table.shape), self.table.index)[:, series]

    def _of_middle_series(self, sizes: dict[int, float], described: Callable[[float], Finding]) -> Finding:
        """The finding with the median of the series' `sizes`, and the name of the series that has it."""
        series = sorted(sizes, key=sizes.__getitem__)[(len(sizes) - 1) // 2]
        return replace(described(float(sizes[series])), measured_in=self.table.columns[series])

    @property
    def _scale(self) -> TimeScale:
        def label(position: float) -> Any:
            return self.table.index.get_level_values(-1)[(self.run.position.numpy() == position).argmax()]

        return TimeScale(label, self.calendar)

    def _sizes(self, piece: Piece, coef: np.ndarray, alike: list[int]) -> list[float]:
        if piece.block is None:
            variances = np.nanvar(self.run.values.numpy()[:, alike], 0)
            return list(piece.columns.var() * coef[0] ** 2 / variances)
        return [piece.block.size(piece.columns, own) for own in coef.T]

    def _described(self, piece: Piece, size: float) -> Finding:
        return described_factor(size) if piece.block is None else piece.block.described(size, self._scale)


def background_table(findings: Findings) -> pd.DataFrame:
    rows = [
        {name: value for name, value in vars(finding).items() if value is not None}
        | {"series": tuple(series)}
        for finding, series in findings
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def background_facts(findings: Findings, n_series: int) -> dict[str, object]:
    """The summary's lines: one for each finding, or of a kind with many, for the widest spread."""
    facts: dict[str, object] = {}
    for kind in dict.fromkeys(finding.kind for finding, _ in findings):
        alike = [each for each in findings if each[0].kind == kind]
        widest = np.argsort([-len(series) for _, series in alike], stable=True)[:MAX_LINES]
        for number, position in enumerate(sorted(widest), 1):
            finding, series = alike[position]
            title = f"{kind.capitalize()} {number}" if len(alike) > 1 else kind.capitalize()
            facts[title] = finding.line + _where(series, finding.measured_in, n_series)
        if len(alike) > MAX_LINES:
            facts[f"Other {kind}s"] = f"{len(alike) - MAX_LINES:,}, listed in background_"
    return facts


def _where(series: pd.Index, measured_in: Any, n_series: int) -> str:
    if n_series == 1:
        return ""
    some = "all" if len(series) == n_series else f"{len(series):,} of"
    found = listed(series) if len(series) <= 2 else f"{some} {n_series:,} series"
    if measured_in is None or len(series) == 1:
        return f", in {found}"
    return f" in '{measured_in}'; found in {found}"
