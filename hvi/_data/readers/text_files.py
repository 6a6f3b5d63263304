"""Reading delimited text, whatever its encoding and separator."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, product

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

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file",
    b"PAR1": "a Parquet file",
    b"\x89HDF": "a NetCDF or HDF5 file",
    b"CDF\x01": "a NetCDF file",
    b"CDF\x02": "a NetCDF file",
    b"SQLite format": "a database",
    b"%PDF": "a PDF file",
}


def decode(content: bytes, label: str, encoding: str | None) -> str:
    """A file's text, in `encoding` or in the one that its bytes show."""
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise ValueError(f"{label} is {kind}. Save it as CSV or xlsx, or pass a DataFrame.")
    encoding = encoding or next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if encoding is None:
        start = content[:2000]
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 4:
            encoding = "utf-16-be" if even > odd else "utf-16-le"
        else:
            # Text in a Windows code page holds a valid UTF-8 sequence only by rare accident.
            encoding = "cp1252" if content.decode("utf-8", "ignore").isascii() else "utf-8"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        row = content[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise ValueError(
            f"{label}, row {row}: the text is not valid {encoding}. Save the file as UTF-8, or "
            "name its encoding with encoding=."
        ) from None


def from_text(text: str, label: str, names: Sequence[str]) -> Table:
    """Read the columns `names` of delimited text. The first is the site column."""
    text = text.removeprefix("\ufeff").replace("\0", "").removesuffix("\x1a")
    if not text.strip():
        raise ValueError(f"{label} is empty. Export the table again.")
    guesses = []
    for by_line, separator in product((False, True), ",;\t|"):
        if rows := _first_rows(text, separator, by_line):
            cells, line = rows[find_header([cells for cells, _ in rows], names)]
            guesses.append((count_names(cells, names), len(cells), separator, cells, line))
    if not guesses:
        raise ValueError(f"{label} is not a table. Save it as CSV or xlsx.")
    _, _, separator, cells, line = max(guesses, key=lambda guess: guess[:2])
    header = texts_of(cells)
    positions = find_columns(header, names, f"{label}, row {line}")
    if names[0] not in positions:
        return Table(label, header, {}, [])
    columns: dict[str, list[str]] = {name: [] for name in positions}
    numbers, widths, spills = [], [], []
    for number, row in _body(text, separator, line, label):
        numbers.append(number)
        widths.append(len(row))
        spills.append(len(row) > len(header) and any(texts_of(row[len(header) :])))
        for name, j in positions.items():
            columns[name].append(row[j] if j < len(row) else "")
    _check_widths(label, header, numbers, widths, spills)
    series = {name: pd.Series(cells, dtype=object) for name, cells in columns.items()}
    return Table(label, header, series, np.array(numbers), separator)


def _first_rows(text: str, separator: str, by_line: bool) -> list[tuple[list[str], int]]:
    """Rows with their last lines. `by_line` keeps a title's lone quote from hiding the header."""
    lines = list(islice(io.StringIO(text[:2_000_000], newline=None), HEADER_ROWS))
    rows = []
    for above, part in enumerate([[line] for line in lines] if by_line else [lines]):
        reader = csv.reader(part, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # a fault below the header is reported when the body is read
            for row in reader:
                rows.append((row, above + reader.line_num))
    return rows


def _body(text: str, separator: str, skip: int, label: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty after line `skip`, each with the line that it starts on."""
    lines = islice(io.StringIO(text, newline=None), skip, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = skip + 1
    try:
        for row in reader:
            several_lines = skip + reader.line_num > number
            if several_lines and any(_holds_rows(row, j, separator) for j in range(len(row))):
                raise csv.Error("it encloses whole rows")
            if "".join(row).strip():
                yield number, row
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{label}, row {number}: a quotation mark is unclosed or misplaced ({error}). "
            "Put quotes round the whole cell, and double those inside it."
        ) from None


def _holds_rows(row: Sequence[str], j: int, separator: str) -> bool:
    """Whether cell `j` has just the separators of the rows that two stray quotes would enclose."""
    counts = [line.count(separator) for line in row[j].split("\n")]
    return (
        len(counts) > 1
        and len(row) > 1
        and counts == [len(row) - 1 - j, *[len(row) - 1] * (len(counts) - 2), j]
    )


def _check_widths(
    label: str, header: Sequence[str], numbers: list[int], widths: list[int], spills: list[bool]
) -> None:
    """Refuse rows whose cells may have slipped into other columns."""
    named = max(j + 1 for j, name in enumerate(header) if name)
    usual = Counter(widths).most_common(1)[0][0] if widths else named
    for number, width, spill in zip(numbers, widths, spills, strict=True):
        if spill or width > max(usual, len(header)):
            remedy = "Quote cells that hold the separator, such as numbers with a decimal comma."
        elif width < named:
            remedy = f"Complete it from column {header[width]!r} on, or remove it if it is a note."
        else:
            continue
        raise ValueError(
            f"{label}, row {number}: it has {width} cell(s), but the header has {named}. {remedy}"
        )
