"""Small tables of numbers, as text and as HTML. Users' labels stay plain text in both."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd


class Table(NamedTuple):
    """`rows` are a label and then one number, or one text, per column."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def frame(self) -> pd.DataFrame:
        """The cells as text, each number to four digits of its own."""
        import pandas as pd

        cells = [[_number(value) for value in row[1:]] for row in self.rows]
        labels = [_one_line(row[0]) for row in self.rows]
        return pd.DataFrame(cells, labels, [_one_line(name) for name in self.columns])


def _one_line(label: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))


def _number(value: float | str) -> str:
    if isinstance(value, str):
        return _one_line(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if math.isnan(value) else f"{value:.4g}"


def as_text(heading: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    lines = [heading]
    for table in tables:
        frame = table.frame()
        # pandas leaves one space between headings, too little where they hold spaces themselves.
        text = frame.to_string(col_space=[len(name) + 1 for name in frame.columns])
        lines += ["", table.title] if table.title else []
        lines.append(textwrap.indent(text, "  "))
    return "\n".join([*lines, *([""] if notes else []), *notes])


def as_html(heading: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    parts = [f"<p>{html.escape(heading)}</p>"]
    for table in tables:
        caption = f"<caption>{html.escape(table.title)}</caption>" if table.title else ""
        parts.append(table.frame().to_html(border=0).replace("<thead>", f"{caption}<thead>", 1))
    parts += [f"<p>{html.escape(note)}</p>" for note in notes]
    # The classes keep notebooks from reading a label with two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
