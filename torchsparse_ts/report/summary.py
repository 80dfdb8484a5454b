"""A fit's report, readable in a terminal and in a notebook."""

import html
import textwrap
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import pandas as pd

# What fits on a screen: the characters of a line, the rows of a table, and the characters of a row's labels.
LINE, MAX_ROWS, LABELS = 100, 20, 64
LEAST_P_VALUE = 0.001
LEVELS = ["intercept", "baseline"]  # the terms of least interest, which a full screen or plot leaves out


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A title, facts about the fit, a table of results and notes on how to read it.

    It prints on one screen, so a long table is cut. `table` is a DataFrame with every row and digit.
    """

    title: str
    facts: dict[str, object]
    table: pd.DataFrame
    notes: tuple[str, ...] = ()
    _: KW_ONLY
    headings: dict[str, str] = field(default_factory=dict)  # printed above the names of columns
    priority: Any = None  # A long table shows the rows in which this is least; by default, its first rows.

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0) + 2
        facts = "\n".join(
            textwrap.fill(str(value), LINE, initial_indent=label.ljust(width), subsequent_indent=" " * width)
            for label, value in self.facts.items()
        )
        shown, notes = self._shown()
        table = "" if shown.empty else shown.to_string(index_names=shown.index.name != "term")
        paragraphs = "\n".join(textwrap.fill(note, LINE) for note in notes)
        return "\n\n".join(part for part in (self.title, facts, table, paragraphs) if part)

    def _repr_html_(self) -> str:
        """The same report as HTML, for a notebook."""
        facts = pd.Series(self.facts, dtype=str).to_frame().to_html(header=False)
        shown, notes = self._shown()
        table = "" if shown.empty else shown.to_html(index_names=shown.index.name != "term")
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        # The two classes stop MathJax 2 and 3 from typesetting a name that holds dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<h4>{html.escape(self.title)}</h4>{facts}{table}{paragraphs}</div>"
        )

    def _shown(self) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """The rows that are printed, as text; and the notes, after one that says if rows were left out."""
        rank = pd.Series(self.priority, range(len(self.table)), float).rank(
            method="first", na_option="bottom"
        )
        shown = self.table[rank.to_numpy() <= MAX_ROWS]
        cells = {name: shown[name].map(partial(_cell, column=name)) for name in shown}
        shown = pd.DataFrame(cells, shown.index)
        shown = shown.rename(lambda label: _shortened(str(label), LABELS // shown.index.nlevels))
        if self.headings:
            shown.columns = pd.MultiIndex.from_tuples((self.headings.get(name, ""), name) for name in shown)
        if len(shown) == len(self.table):
            return shown, self.notes
        which = "first" if self.priority is None else "most significant"
        return shown, (
            f"These are the {which} {len(shown)} of the {len(rank):,} rows in .table.",
            *self.notes,
        )


def _cell(value: Any, column: str) -> str:
    """A value as text: a number to three digits, or a p-value to three decimals."""
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return "–"
    if column == "p_value" or column.endswith("_p"):
        return f"<{LEAST_P_VALUE}" if value < LEAST_P_VALUE else f"{value:.3f}"
    return f"{value:,.0f}" if 1e2 <= abs(value) < 1e9 else f"{value:#.3g}"


def _shortened(label: str, length: int) -> str:
    """The label without its middle if it is too long, since its end often says which lag it is."""
    return label if len(label) <= length else f"{label[: length // 2 - 1]}…{label[-length // 2 :]}"
