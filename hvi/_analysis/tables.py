"""Small tables of numbers, as text and as HTML. Users' labels stay plain text in both."""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """`rows` are a label and then one number per column."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def cells(self) -> list[list[str]]:
        body = [[_one_line(row[0]), *map(_number, row[1:])] for row in self.rows]
        return [["", *map(_one_line, self.columns)], *body]


def _one_line(label: Any) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))


def _number(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if math.isnan(value) else f"{value:.4g}"


def as_text(heading: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    lines = [heading]
    for table in tables:
        cells = table.cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines += ["", table.title] if table.title else []
        for label, *numbers in cells:
            padded = (cell.rjust(width) for cell, width in zip(numbers, widths, strict=True))
            lines.append("  ".join(["", label.ljust(first), *padded]))
    return "\n".join([*lines, *([""] if notes else []), *notes])


def as_html(heading: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    parts = [tagged("p", [heading])]
    for table in tables:
        head, *body = table.cells()
        rows = "".join(f"<tr>{tagged('th', row[:1])}{tagged('td', row[1:])}</tr>" for row in body)
        caption = tagged("caption", [table.title] if table.title else [])
        parts.append(
            f"<table>{caption}<thead><tr>{tagged('th', head)}</tr></thead>"
            f"<tbody>{rows}</tbody></table>"
        )
    # The classes keep notebooks from reading a label with two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}{tagged("p", notes)}</div>'
