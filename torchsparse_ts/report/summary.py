"""A fit's report, readable in a terminal and in a notebook."""

import html
import textwrap
from dataclasses import dataclass

import pandas as pd

NOTE_WIDTH = 88
FOUR_DIGITS = "{:.4g}".format


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A title, facts about the fit, a table of results and notes on how to read it."""

    title: str
    facts: dict[str, object]
    table: pd.DataFrame
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        width = max(map(len, self.facts), default=0)
        facts = "\n".join(f"{label:<{width}}  {value}" for label, value in self.facts.items())
        table = "" if self.table.empty else self.table.to_string(float_format=FOUR_DIGITS, index_names=False)
        notes = "\n".join(textwrap.fill(note, NOTE_WIDTH) for note in self.notes)
        return "\n\n".join(part for part in (self.title, facts, table, notes) if part)

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts, dtype=str).to_frame().to_html(header=False)
        table = "" if self.table.empty else self.table.to_html(float_format=FOUR_DIGITS, index_names=False)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The two classes stop MathJax 2 and 3 from typesetting a name that holds dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<h4>{html.escape(self.title)}</h4>{facts}{table}{notes}</div>"
        )
