"""Reading a table from an xlsx workbook."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from hvi._data.readers.headers import (
    HEADER_ROWS,
    Table,
    count_names,
    find_columns,
    find_header,
    texts_of,
)
from hvi._errors import listing


def from_workbook(
    content: bytes, label: str, names: Sequence[str], typical: Sequence[str], sheet: str | None
) -> Table:
    """Read the columns `names` from `sheet`, or from the sheet with most `typical` columns."""
    try:
        with warnings.catch_warnings(), closing(_load(content, values=True)) as book:
            warnings.filterwarnings("ignore", module="openpyxl")  # styles and extensions it skips
            sheet, above, header = _choose(book, label, names, typical, sheet)
            return _read(content, book[sheet], f"{label}, sheet {sheet!r}", above, header, names)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            f"{label} is not a readable xlsx workbook ({error}). Save it again as xlsx or CSV."
        ) from error


def _load(content: bytes, values: bool) -> Any:
    import openpyxl

    return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)


def _rows(sheet: Any, values_only: bool = True) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs record a size that leaves rows out
    return iter(sheet.iter_rows(values_only=values_only))


def _choose(
    book: Any, label: str, names: Sequence[str], typical: Sequence[str], sheet: str | None
) -> tuple[str, int, list[str]]:
    """The sheet's title, the header's row number, and the header."""
    titles = [found.title for found in book.worksheets]
    if sheet is not None and sheet not in titles:
        raise ValueError(f"{label} has no sheet {sheet!r}. Choose among {listing(titles)}.")
    ranks, headers = {}, {}
    for title in titles if sheet is None else [sheet]:
        if rows := list(islice(_rows(book[title]), HEADER_ROWS)):
            i = find_header(rows, names)
            headers[title] = (title, i + 1, texts_of(rows[i]))
            ranks[title] = (count_names(rows[i], names[:1]), count_names(rows[i], typical))
    if not ranks:
        raise ValueError(f"{label} is empty. Export the table again.")
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]][0]:
        raise ValueError(
            f"The sheets {listing(best)} of {label} fit equally well. Choose one with sheet=, "
            "or with sites_sheet= for the sites table."
        )
    return headers[best[0]]


def _read(
    content: bytes, sheet: Any, label: str, above: int, header: list[str], names: Sequence[str]
) -> Table:
    positions = find_columns(header, names, f"{label}, row {above}")
    columns: dict[str, list[Any]] = {name: [] for name in positions}
    numbers = []
    blanks: dict[int, list[str]] = {}
    for number, row in enumerate(islice(_rows(sheet, False), above, None), above + 1):
        for name, j in positions.items():
            if j < len(row) and row[j].value is None and row[j].data_type != "str":
                blanks.setdefault(number, []).append(name)
        cells = [cell.value for cell in row]
        if any(texts_of(cells)):
            numbers.append(number)
            for name, j in positions.items():
                columns[name].append(cells[j] if j < len(cells) else None)
    if blanks:
        # A formula that was never calculated reads as an empty cell.
        with closing(_load(content, values=False)) as formulas:
            for number, row in enumerate(_rows(formulas[sheet.title]), 1):
                for name in blanks.get(number, ()):
                    if row[positions[name]] is not None:
                        raise ValueError(
                            f"{label}, row {number}, column {name!r}: the formula has no stored "
                            "result. Open the workbook in a spreadsheet program and save it."
                        )
    series = {name: pd.Series(cells, dtype=object) for name, cells in columns.items()}
    return Table(label, header, series, np.array(numbers))
