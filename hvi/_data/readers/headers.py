"""Finding a table's header row, and the named columns in it."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hvi._errors import listing

HEADER_ROWS = 200  # how far down the header is looked for


@dataclass(frozen=True)
class Table:
    """The wanted columns of one table, as found.

    Attributes:
        label: What messages call the table.
        columns: The cells of each wanted column that the table has.
        rows: What messages call each row: a line number, or a DataFrame's index.
    """

    label: str
    header: Sequence[str]
    columns: dict[str, pd.Series]
    rows: Any
    separator: str | None = None


def fold(name: Any) -> str:
    """A name without the differences of case, spacing and Unicode form."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(re.sub("[_\ufeff\u200b]", " ", text).split())


def find_columns(header: Sequence[str], names: Sequence[str], where: str) -> dict[str, int]:
    """Where each name is. An exact match wins, so that columns T and t stay apart."""
    found = {}
    for name in names:
        hits = [j for j, cell in enumerate(header) if cell == name] or [
            j for j, cell in enumerate(header) if cell not in names and fold(cell) == fold(name)
        ]
        if len(hits) > 1:
            raise ValueError(
                f"{where}: columns {listing(j + 1 for j in hits)} are all called {name!r}. "
                "Rename or remove all but one."
            )
        if hits:
            found[name] = hits[0]
    return found


def texts_of(row: Sequence[Any]) -> list[str]:
    """A row's cells as trimmed text."""
    return ["" if cell is None else str(cell).strip() for cell in row]


def count_names(row: Sequence[Any], names: Sequence[str]) -> int:
    """How many of `names` a row holds."""
    return len({fold(cell) for cell in texts_of(row)} & {fold(name) for name in names})


def find_header(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> int:
    """The first row with the site column and another wanted one, or else the likeliest row."""

    def rank(i: int) -> tuple[int, ...]:
        has_site, count = count_names(rows[i], names[:1]), count_names(rows[i], names)
        if has_site and count > 1:
            return (2,)
        return (min(count, 1), count, sum(map(bool, texts_of(rows[i]))))

    return max(range(len(rows)), key=rank)
