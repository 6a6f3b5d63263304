"""Turning a table's cells into numbers, dates, levels and site ids."""

import datetime as dt
import numbers
import re
import unicodedata
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from hvi._data.dates import in_utc, looks_like_date, parse_date, parse_formatted
from hvi._data.notices import doubt_codes, warn
from hvi._data.readers.date_numbers import named_date, number_layout
from hvi._data.readers.dialect import Dialect
from hvi._data.readers.headers import Table, fold
from hvi._data.readers.numerals import (
    Readings,
    may_be_grouped,
    plain_numbers,
    readings,
    starts_like_number,
)


def as_text(cell: Any) -> str:
    """A cell as text, the same whether a file stored it as text or as a number."""
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    text = cell.decode("utf-8", "replace") if isinstance(cell, bytes) else str(cell)
    return text.strip() if text.isascii() else _tidy(text)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", text)).strip()


def columns_of(table: Table, site: str, dialect: Dialect) -> dict[str, "Column"]:
    """The table's columns, which settle each other's decimal mark."""
    others: list[Column] = []
    columns = {name: Column(table, name, dialect, others) for name in table.columns}
    others.extend(column for name, column in columns.items() if name != site)
    return columns


class Column:
    """One column. Text is parsed once for each distinct cell."""

    def __init__(self, table: Table, name: str, dialect: Dialect, peers: list["Column"]) -> None:
        self.table, self.name, self.dialect, self.peers = table, name, dialect, peers
        self.cells = table.columns[name]
        self.kind = self.cells.dtype.kind

    def refuse(self, row: Any, cause: str) -> NoReturn:
        """Raise about the cell at position `row`."""
        raise ValueError(f"{self.where(row)}: {cause}")

    def where(self, row: Any) -> str:
        """The file, row and column of the cell at position `row`."""
        return f"{self.table.label}, row {self.table.rows[row]}, column {self.name!r}"

    def _refuse_cell(self, i: int, cause: str) -> NoReturn:
        codes, cells = self._distinct
        self.refuse(np.argmax(codes == i), f"{as_text(cells[i])!r} {cause}")

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[Any]]:
        codes, found = pd.factorize(self.cells)
        cells = [as_text(cell) if isinstance(cell, str) else cell for cell in found.tolist()]
        return np.where(codes < 0, len(cells), codes), [*cells, ""]

    @cached_property
    def _present(self) -> dict[int, Any]:
        """The distinct cells that do not mean missing, by code."""
        na = self.dialect.na_texts
        return {i: c for i, c in enumerate(self._distinct[1]) if as_text(c).casefold() not in na}

    @cached_property
    def _readings(self) -> dict[int, Readings]:
        return {
            i: Readings(float(c), float(c)) if isinstance(c, numbers.Real) else readings(str(c))
            for i, c in self._present.items()
        }

    def _spread(self, found: Mapping[int, Any], missing: Any, dtype: Any) -> np.ndarray:
        codes, cells = self._distinct
        return np.array([found.get(i, missing) for i in range(len(cells))], dtype)[codes]

    @cached_property
    def _evidence(self) -> dict[str, list[int]]:
        """The distinct cells that are numbers with one decimal mark only."""
        found = {} if self.kind in "biufMm" else self._readings
        point = [i for i, r in found.items() if r.comma is None and r.point is not None]
        comma = [i for i, r in found.items() if r.point is None and r.comma is not None]
        return {mark: cells for mark, cells in ((".", point), (",", comma)) if cells}

    def _decimal_mark(self) -> str | None:
        if self.dialect.decimal:
            return self.dialect.decimal
        if len(self._evidence) == 2:
            rare = min(self._evidence.values(), key=lambda cells: (len(cells), -cells[0]))
            self._refuse_cell(rare[0], "has another decimal mark than the rest. Use one mark.")
        marks = set(self._evidence) or {mark for peer in self.peers for mark in peer._evidence}
        if not marks and self.table.separator != ";":
            texts = map(as_text, self._present.values())
            return "." if self.table.separator == "," or not may_be_grouped(texts) else None
        return marks.pop() if len(marks) == 1 else None

    def _groups_thousands(self, mark: str) -> bool:
        """Whether some cell of the table shows beyond doubt that thousands are separated."""
        other = "," if mark == "." else "."
        return any(
            other in str(p._present[i]) for p in self.peers for i in p._evidence.get(mark, ())
        )

    @cached_property
    def _plain(self) -> np.ndarray | None:
        """The column's numbers, where they can be had without a look at each distinct cell."""
        if self.kind in "biuf":
            return np.asarray(self.cells.to_numpy(dtype=np.float64, na_value=np.nan))
        if self.table.separator is None or self.dialect.decimal == ",":
            return None
        na = self.dialect.na_texts
        return plain_numbers(["" if text.lower() in na else text for text in self.cells.tolist()])

    def numbers(self) -> np.ndarray:
        """The column as float64, with NaN where it is missing."""
        if self._plain is not None:
            values = self._plain.copy()
        else:
            values = self._spread(self._parse_numbers(), np.nan, np.float64)
        values[np.isin(values, self.dialect.na_numbers)] = np.nan
        if (infinite := np.isinf(values)).any():
            self.refuse(infinite.argmax(), "the value is infinite. Correct it or leave it empty.")
        doubt_codes(values, self.where, "pass na_values=[{}]")
        return values

    def _parse_numbers(self) -> dict[int, float]:
        mark, values = self._decimal_mark(), {}
        grouped = bool(self.dialect.decimal or (mark and self._groups_thousands(mark)))
        for i, (point, comma) in self._readings.items():
            twofold = point is not None and comma is not None and point != comma
            if twofold and (mark is None or not (grouped or mark in fold(self._present[i]))):
                remedy = 'Pass decimal="." or decimal=",".'
                self._refuse_cell(i, f"may be {point:g} or {comma:g}. {remedy}")
            value = comma if mark == "," else point
            if value is None:
                given = f" with decimal={mark!r}" if self.dialect.decimal else ""
                self._refuse_cell(
                    i,
                    f"is not a number{given}. Correct it, remove the row if it holds units or "
                    "notes, or list it in na_values= if it means missing.",
                )
            values[i] = value
        return values

    @cached_property
    def _date_format(self) -> str | None:
        """The format for this column: one given for it by name, or for all dates."""
        given = self.dialect.date_format
        if isinstance(given, Mapping):
            return given.get(self.name)
        if given is None or self.kind in "Mm":
            return None
        texts = [as_text(cell) for cell in self._present.values()]
        if any(r.point is None and r.comma is None for r in self._readings.values()):
            fits = any(looks_like_date(text) or parse_formatted(text, given) for text in texts)
        elif named_date(self.name):
            fits = any(parse_formatted(text, given) for text in texts)
        else:
            fits = number_layout(self.name, self.numbers()) == given
        return given if fits else None

    def holds_dates(self) -> bool:
        """Whether the column is read as dates."""
        if self.kind in "Mm" or self._date_format is not None:
            return self._date_format != "number"
        if self._plain is not None:
            return False
        cells = self._present.values()
        dated = sum(isinstance(c, dt.date) or looks_like_date(str(c)) for c in cells)
        return dated > 0 and 2 * dated >= len(cells)

    def _dates(self) -> np.ndarray:
        if self.kind in "Mm":
            zoned = isinstance(self.cells.dtype, pd.DatetimeTZDtype)
            cells = self.cells.dt.tz_convert(None) if zoned else self.cells
            return np.asarray(cells.to_numpy(), dtype=f"{self.kind}8[us]")
        day_first, month_first = (
            {i: self._date(cell, order) for i, cell in self._present.items()}
            for order in (True, False)
        )
        found = min(day_first, month_first, key=lambda dates: list(dates.values()).count(None))
        moments = {i: moment for i, moment in found.items() if moment is not None}
        for i in found:
            if i not in moments:
                self._refuse_cell(
                    i,
                    "is not a date like the others, with a four-digit year. Correct it, or "
                    'describe the dates, as in date_format="%d/%m/%y".',
                )
        if None not in day_first.values() and None not in month_first.values():
            for i in (i for i in found if day_first[i] != month_first[i]):
                self._refuse_cell(
                    i,
                    f"may be {day_first[i]:%Y-%m-%d} or {month_first[i]:%Y-%m-%d}. Say which, as "
                    'in date_format="%d/%m/%Y" or date_format="%m/%d/%Y".',
                )
        local = [i for i, moment in moments.items() if moment.tzinfo is None]
        if 0 < len(local) < len(moments):
            self._refuse_cell(local[0], "has no time zone, but other dates have. Add it.")
        return self._spread({i: in_utc(m) for i, m in moments.items()}, None, "datetime64[us]")

    def _date(self, cell: Any, day_first: bool) -> dt.datetime | None:
        if isinstance(cell, dt.datetime):
            return cell
        if isinstance(cell, dt.date):
            return dt.datetime.combine(cell, dt.time())
        text = as_text(cell)
        if self._date_format is None:
            return parse_date(text, day_first)
        iso = re.match(r"\d{4}-", text)
        return parse_formatted(text, self._date_format) or (parse_date(text, True) if iso else None)

    def quantities(self) -> np.ndarray:
        """The column as dates if it holds them, and as numbers otherwise."""
        if self.holds_dates():
            return self._dates()
        values = self.numbers()
        if self._date_format is None and (layout := number_layout(self.name, values)):
            row = np.isnan(values).argmin()
            doubt = (
                f"{as_text(values[row])} looks like a date stored as a number. Pass "
                f"date_format={ {self.name: layout} } to read dates, or "
                f"date_format={ {self.name: 'number'} } to keep the numbers."
            )
            if named_date(self.name):
                self.refuse(row, doubt)
            warn(f"{self.where(row)}: {doubt}")
        return values

    def texts(self) -> np.ndarray:
        """Each cell as text, and "" only where it is empty."""
        return self._spread(dict(enumerate(map(as_text, self._distinct[1]))), "", object)

    def levels(self) -> np.ndarray:
        """Each cell as text, and "" where it is missing."""
        na = self.dialect.na_numbers
        found = {i: as_text(c) for i, c in self._present.items() if self._readings[i][0] not in na}
        return self._spread(found, "", object)

    def _numeric_share(self) -> float:
        if self._plain is not None or not self._present:
            return 1.0
        return sum(r != (None, None) for r in self._readings.values()) / len(self._present)

    def labels(self) -> np.ndarray:
        """Dates or numbers if the whole column is, and texts otherwise."""
        if self.holds_dates() or self._numeric_share() == 1:
            return self.quantities()
        return self.levels().astype(str)

    def covariate(self, categorical: bool) -> np.ndarray:
        """Numbers or dates, or else the levels of a column that is categorical beyond doubt."""
        if categorical or isinstance(self.cells.dtype, pd.CategoricalDtype):
            return self.levels()
        if self.holds_dates() or self._numeric_share() == 1:
            return self.quantities()
        remedy = f"Correct it, or pass categorical=[{self.name!r}] if these are categories."
        na = self.dialect.na_numbers
        texts = {i: str(c) for i, c in self._present.items() if self._readings[i][0] not in na}
        words = [i for i in texts if self._readings[i] == (None, None)]
        suspects = words if len(words) < len(texts) else []
        suspects = suspects or [i for i in words if starts_like_number(texts[i])]
        suspects = suspects or [i for i in words if re.fullmatch(r"#[A-Z/0]+[!?]|\W+", texts[i])]
        if suspects:
            self._refuse_cell(suspects[0], f"is not a number. {remedy}")
        return self._one_spelling(texts)

    def _one_spelling(self, texts: Mapping[int, str]) -> np.ndarray:
        """Levels, with those that differ in case, spacing or a final stop in the commonest form."""
        counts, found = np.bincount(self._distinct[0]), {}
        usual: dict[str, str] = {}
        for i in sorted(texts, key=lambda i: (-counts[i], texts[i])):
            found[i] = usual.setdefault(fold(texts[i]).rstrip("."), texts[i])
        if changed := [i for i in texts if found[i] != texts[i]]:
            i = changed[0]
            warn(
                f"{self.where(np.argmax(self._distinct[0] == i))}: {texts[i]!r} is read as "
                f"{found[i]!r} ({len(changed)} spelling(s) in all). To keep such levels apart, "
                f"pass categorical=[{self.name!r}]."
            )
        return self._spread(found, "", object)
