"""Finding the header and the named columns of delimited text, a workbook or a DataFrame."""

import csv
import gzip
import io
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import charset_normalizer
import numpy as np
import pandas as pd
from narwhals.typing import IntoFrame

from hvi._data.arrays import is_frame
from hvi._data.readers.frames import as_pandas
from hvi._data.readers.spellings import fold
from hvi._errors import listing, require_count
from hvi._files import PathLike

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


_HEADER_ROWS = 200  # how far down the header is looked for
# Tables of codes and symbols pass charset_normalizer's default limit on "mess", 0.2. UTF-16 that
# is read a byte at a time scores 4.
_MOST_MESS = 3.0
_CODECS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file",
    b"PAR1": "a Parquet file",
    b"\x89HDF": "a NetCDF or HDF5 file",
    b"CDF\x01": "a NetCDF file",
    b"CDF\x02": "a NetCDF file",
    b"SQLite format": "a database",
    b"%PDF": "a PDF file",
}
_FIELD_WIDTH = re.compile(r"\d+[sdn]", re.IGNORECASE)  # USGS RDB
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[-\d.,:/ ]*")
_UNIT = re.compile(r"\[.*\]|\(.*\)")  # EddyPro, and many others

TableSource: TypeAlias = IntoFrame | PathLike | io.IOBase
SkipRows: TypeAlias = int | Collection[int] | None
_Row: TypeAlias = tuple[int, Sequence[Any]]  # a row's number and its cells


@dataclass(frozen=True)
class Reading:
    """How one table's files are read.

    Attributes:
        role: "observations" or "sites".
        skiprows: As in pandas: a number of lines at the top, or line numbers counted from 0.
        needs_site: Whether the table is of no use without a column of site ids.
    """

    role: str
    encoding: str | None
    sheet: str | None
    skiprows: SkipRows
    needs_site: bool = True

    @property
    def option(self) -> str:
        """What `skiprows` is called for this table."""
        return "sites_skiprows" if self.role == "sites" else "skiprows"

    @cached_property
    def skipped(self) -> Collection[int]:
        """The numbers of the rows to skip, counted from 1."""
        if isinstance(self.skiprows, Collection):
            return {require_count(self.option, line, 0) + 1 for line in self.skiprows}
        return range(1, require_count(self.option, self.skiprows or 0, 0) + 1)

    def hint(self, numbers: Iterable[int]) -> str:
        """A sentence that says how to skip these rows too."""
        rows = [int(number) for number in numbers]
        lines = sorted(number - 1 for number in {*self.skipped, *rows})
        return f" To skip units or notes in row(s) {listing(rows)}, pass {self.option}={lines}."


@dataclass(frozen=True)
class Table:
    """The wanted columns of one table, as found.

    Attributes:
        label: What messages call the table.
        columns: The cells of each wanted column that the table has.
        rows: What messages call each row: a line number, or a DataFrame's index.
        whole_row: Gives all cells of the row at a position, also those that are not wanted.
        parts: The tables that were stacked to give this one.
    """

    label: str
    header: Sequence[str]
    columns: dict[str, pd.Series]
    rows: np.ndarray
    whole_row: Callable[[int], Sequence[object]] = lambda _: ()
    separator: str | None = None
    parts: Sequence["Table"] = ()
    in_file: bool = True

    def _locate(self, row: int | np.integer) -> tuple["Table", int]:
        for part in self.parts:
            if row < len(part.rows):
                return part, int(row)
            row -= len(part.rows)
        return self, int(row)

    def where(self, row: int | np.integer) -> str:
        """The file and row at position `row`."""
        table, row = self._locate(row)
        return f"{table.label}, row {table.rows[row]}"

    def cells_of(self, row: int) -> dict[str, str]:
        """The row at a position, without the unnamed column in which some programs count rows."""
        table, row = self._locate(row)
        cells = zip(table.header, _texts_of(table.whole_row(row)), strict=False)
        return {name: cell for name, cell in cells if name not in ("", "Unnamed: 0")}


def _find_columns(header: Sequence[str], names: Sequence[str], where: str) -> dict[str, int]:
    """Where each name is. An exact match wins, so that columns T and t stay apart."""
    positions = {}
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
            positions[name] = hits[0]
    return positions


def _texts_of(row: Sequence[object]) -> list[str]:
    """A row's cells as trimmed text."""
    return ["" if cell is None else str(cell).strip() for cell in row]


def _count_names(row: Sequence[object], names: Sequence[str]) -> int:
    """How many of `names` a row holds."""
    return len({fold(cell) for cell in _texts_of(row)} & {fold(name) for name in names})


def _find_header(rows: Sequence[Sequence[object]], names: Sequence[str]) -> int:
    """The first row with the site column and another wanted one, or else the likeliest row."""

    def rank(i: int) -> tuple[int, ...]:
        has_site, count = _count_names(rows[i], names[:1]), _count_names(rows[i], names)
        if has_site and count > 1:
            return (2,)
        return (min(count, 1), count, sum(map(bool, _texts_of(rows[i]))))

    return max(range(len(rows)), key=rank)


def read_table(
    source: TableSource, reading: Reading, names: Sequence[str], typical: Sequence[str]
) -> Table:
    """Read whichever of `names` exist, the site column first. `typical` ones pick a worksheet."""
    names = list(dict.fromkeys(names))
    if is_frame(source):
        if reading.skipped:
            raise ValueError(f"{reading.option} is for files. Drop the DataFrame's rows instead.")
        return _from_frame(as_pandas(source), f"the {reading.role} table", names)
    label, content = _content(source, reading.role)
    if isinstance(content, bytes) and content.startswith(b"PK\x03\x04"):
        return _from_workbook(content, label, names, typical, reading)
    text = content if isinstance(content, str) else _decode(content, label, reading.encoding)
    return _from_text(text, label, names, reading)


def checked(table: Table, site: str) -> Table:
    """`table`, which must have the column `site` and some rows."""
    if site not in table.columns:
        raise ValueError(
            f"There is no column {site!r} in {table.label}, whose columns seem to be "
            f"{listing(table.header, 30)}. Pass the column of site ids as site=. For files that "
            "are named after their sites, pass a list of them."
        )
    if not len(table.rows):
        raise ValueError(f"There are no rows below the header in {table.label}. Add the data.")
    return table


def _data_rows(
    rows: Iterable[_Row], header: Sequence[str], top: Sequence[object]
) -> Iterator[_Row]:
    """`rows` without repeats of the header, and without the units or widths that follow one."""
    # A Campbell logger's file names its format in the first cell, and has two such rows.
    is_toa5 = _texts_of(top[:1]) == ["TOA5"]
    last = max((j for j, name in enumerate(header) if name), default=0)
    names, below = [fold(name) for name in header[: last + 1]], 0
    for item in rows:
        row = item[1]
        if len(row) > last and row[last] == header[last]:
            if [fold(cell) for cell in _texts_of(row[: last + 1])] == names:
                below = 0
                continue
        elif below < 2:
            if is_toa5:
                # The second row is blank, and so not here, if no column is an aggregate.
                describes = not any(map(_NUMBER_OR_DATE.fullmatch, _texts_of(row)))
            else:
                cells = [cell for cell in _texts_of(row) if cell.strip("-")]
                forms = (_FIELD_WIDTH, _UNIT) if len(cells) > 1 else ()
                describes = any(all(map(form.fullmatch, cells)) for form in forms)
            below = below + 1 if describes else 2
            if describes:
                continue
        yield item


def _content(source: TableSource, role: str) -> tuple[str, bytes | str]:
    if isinstance(source, io.IOBase):
        return f"the {role} table", source.read()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{role} must be a path or a DataFrame, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}. Check the path of the {role}.")
    label, content = f"'{path}'", path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{label} is a damaged gzip file ({error}). Copy it again.") from error
    return label, content


def _from_frame(frame: pd.DataFrame, label: str, names: Sequence[str]) -> Table:
    levels = [n for n in frame.index.names if n is not None and n not in frame.columns]
    flat = frame.reset_index(levels) if levels else frame
    header = _texts_of(list(flat.columns))
    columns = {name: flat.iloc[:, j] for name, j in _find_columns(header, names, label).items()}
    filled = flat.notna().any(axis=1).to_numpy()
    if len(columns) > 1 and all(cells.dtype.kind == "O" for cells in columns.values()):
        repeats = [cells.isin([cells.name]) for cells in columns.values()]  # of the header
        filled = filled & ~np.all(repeats, axis=0)
    rows = np.arange(len(frame)) if levels else frame.index.to_numpy()
    columns = {name: cells[filled] for name, cells in columns.items()}

    kept = np.flatnonzero(filled)
    return Table(
        label, header, columns, rows[kept], lambda i: list(flat.iloc[kept[i]]), in_file=False
    )


def _decode(content: bytes, label: str, encoding: str | None) -> str:
    """A file's text, in `encoding` or in the one that its bytes show."""
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise ValueError(f"{label} is {kind}. Save it as CSV or xlsx, or pass a DataFrame.")
    if not encoding:
        matches = charset_normalizer.from_bytes(content, cp_isolation=_CODECS, threshold=_MOST_MESS)
        tables = [m.encoding for m in matches if m.bom or re.search("[\r\n]", str(m))]
        # On a short table the library's own ranking can put a wrong reading first.
        encoding = min(tables, key=lambda e: (e != "utf_8", e != "cp1252"), default="utf-8")
        if encoding == "cp1252" and not content.decode("utf-8", "ignore").isascii():
            encoding = "utf-8"  # a file that mixes the two is refused
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        row = content[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise ValueError(
            f"{label}, row {row}: the text is not valid {encoding}. Save the file as UTF-8, or "
            "name its encoding with encoding=."
        ) from None


def _from_text(text: str, label: str, names: Sequence[str], reading: Reading) -> Table:
    """Read the columns `names` of delimited text. The first is the site column."""
    text = text.removeprefix("\ufeff").replace("\0", "").removesuffix("\x1a")
    if skipped := reading.skipped:  # they are emptied, so that the others keep their numbers
        lines = enumerate(io.StringIO(text, newline=None), 1)
        text = "".join("\n" if number in skipped else line for number, line in lines)
    if not text.strip():
        raise ValueError(f"{label} is empty. Export the table again.")
    guesses = []
    for by_line, separator in product((False, True), ",;\t|"):
        if rows := _first_rows(text, separator, by_line):
            cells, line = rows[_find_header([cells for cells, _ in rows], names)]
            guesses.append((_count_names(cells, names), len(cells), separator, cells, line, rows))
    if not guesses:
        raise ValueError(f"{label} is not a table. Save it as CSV or xlsx.")
    _, _, separator, cells, line, rows = max(guesses, key=lambda guess: guess[:2])
    header = _texts_of(cells)
    positions = _find_columns(header, names, f"{label}, row {line}")
    if not positions or (names[0] not in positions and reading.needs_site):
        return Table(label, header, {}, np.zeros(0, int))
    columns: dict[str, list[str]] = {name: [] for name in positions}
    numbers, widths, spills = [], [], []
    for number, row in _data_rows(_body(text, separator, line, label), header, rows[0][0]):
        numbers.append(number)
        widths.append(len(row))
        spills.append(len(row) > len(header) and any(_texts_of(row[len(header) :])))
        for name, j in positions.items():
            columns[name].append(row[j] if j < len(row) else "")
    _check_widths(label, header, numbers, widths, spills, reading)
    series = {name: pd.Series(cells, dtype=object) for name, cells in columns.items()}
    starts = np.array(numbers)

    def whole_row(i: int) -> list[str]:
        return next(_body(text, separator, int(starts[i]) - 1, label))[1]

    return Table(label, header, series, starts, whole_row, separator)


def _first_rows(text: str, separator: str, by_line: bool) -> list[tuple[list[str], int]]:
    """Rows with their last lines. `by_line` keeps a title's lone quote from hiding the header."""
    lines = list(islice(io.StringIO(text[:2_000_000], newline=None), _HEADER_ROWS))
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
    label: str,
    header: Sequence[str],
    numbers: list[int],
    widths: list[int],
    spills: list[bool],
    reading: Reading,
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
        if number in numbers[:2]:
            remedy += reading.hint([number])
        raise ValueError(
            f"{label}, row {number}: it has {width} cell(s), but the header has {named}. {remedy}"
        )


def _from_workbook(
    content: bytes, label: str, names: Sequence[str], typical: Sequence[str], reading: Reading
) -> Table:
    """Read the columns `names` from the chosen sheet, or the one with most `typical` ones."""
    try:
        with warnings.catch_warnings(), closing(_open_workbook(content, values=True)) as book:
            warnings.filterwarnings("ignore", module="openpyxl")  # styles and extensions it skips
            sheet, above, header = _choose_sheet(book, label, names, typical, reading)
            return _from_sheet(
                content,
                book[sheet],
                f"{label}, sheet {sheet!r}",
                above,
                header,
                names,
                reading.skipped,
            )
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
        raise ValueError(
            f"{label} is not a readable xlsx workbook ({error}). Save it again as xlsx or CSV."
        ) from error


def _open_workbook(content: bytes, values: bool) -> "Workbook":
    import openpyxl

    return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=values)


def _sheet_rows(sheet: "ReadOnlyWorksheet", values_only: bool = True) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs record a size that leaves rows out
    return iter(sheet.iter_rows(values_only=values_only))


def _choose_sheet(
    book: "Workbook", label: str, names: Sequence[str], typical: Sequence[str], reading: Reading
) -> tuple[str, int, list[str]]:
    """The sheet's title, the header's row number, and the header."""
    titles, sheet = [worksheet.title for worksheet in book.worksheets], reading.sheet
    if sheet is not None and sheet not in titles:
        raise ValueError(f"{label} has no sheet {sheet!r}. Choose among {listing(titles)}.")
    ranks, headers = {}, {}
    for title in titles if sheet is None else [sheet]:
        if rows := list(islice(_sheet_rows(book[title]), _HEADER_ROWS)):
            rows = [() if n in reading.skipped else row for n, row in enumerate(rows, 1)]
            i = _find_header(rows, names)
            headers[title] = (title, i + 1, _texts_of(rows[i]))
            ranks[title] = (_count_names(rows[i], names[:1]), _count_names(rows[i], typical))
    if not ranks:
        raise ValueError(f"{label} is empty. Export the table again.")
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]][0]:
        raise ValueError(
            f"The sheets {listing(best)} of {label} fit equally well. Choose one with sheet=, "
            "or with sites_sheet= for the sites table."
        )
    return headers[best[0]]


def _from_sheet(
    content: bytes,
    sheet: "ReadOnlyWorksheet",
    label: str,
    above: int,
    header: list[str],
    names: Sequence[str],
    skipped: Collection[int],
) -> Table:
    positions = _find_columns(header, names, f"{label}, row {above}")
    rows: list[_Row] = []
    blanks: dict[int, list[str]] = {}
    for number, row in enumerate(islice(_sheet_rows(sheet, False), above, None), above + 1):
        if number in skipped:
            continue
        for name, j in positions.items():
            if j < len(row) and row[j].value is None and row[j].data_type != "str":
                blanks.setdefault(number, []).append(name)
        cells = [cell.value for cell in row]
        if any(_texts_of(cells)):
            rows.append((number, cells))
    if blanks:
        # A formula that was never calculated reads as an empty cell.
        with closing(_open_workbook(content, values=False)) as formulas:
            for number, row in enumerate(_sheet_rows(formulas[sheet.title]), 1):
                for name in blanks.get(number, ()):
                    if row[positions[name]] is not None:
                        raise ValueError(
                            f"{label}, row {number}, column {name!r}: the formula has no stored "
                            "result. Open the workbook in a spreadsheet program and save it."
                        )
    rows = list(_data_rows(rows, header, next(_sheet_rows(sheet), ())))
    series = {
        name: pd.Series([cells[j] if j < len(cells) else None for _, cells in rows], dtype=object)
        for name, j in positions.items()
    }
    return Table(label, header, series, np.array([n for n, _ in rows]), lambda i: rows[i][1])
