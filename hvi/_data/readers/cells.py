"""Turning a table's cells into numbers, dates and levels.

Nothing is guessed: where a column can be read in two ways, the message asks for an option.
"""

import datetime as dt
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from numpy.typing import DTypeLike

from hvi._data.codes import DEFAULT_CODE, MissingCodes
from hvi._data.readers.date_texts import (
    DATE,
    PLAIN_LAYOUTS,
    full_years,
    layouts_for,
    named_date,
    number_layout,
    parse_dates,
    parse_formatted,
)
from hvi._data.readers.layout import Table
from hvi._data.readers.spellings import doubt_levels, fold
from hvi._data.zones import in_utc
from hvi._errors import DataWarning, require_choice, warn

PerRow: TypeAlias = Shaped[np.ndarray, " row"]  # numbers, dates or texts
Numbers: TypeAlias = Float[np.ndarray, " row"]

_PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_SPELLED = {"true": 1.0, "false": 0.0}
_SPELLED |= {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} '])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}
# Full-width forms, and the typographic minus, dash, apostrophe and spaces.
_ASCII = {0xFF01 + i: 0x21 + i for i in range(94)} | {0x2212: 0x2D, 0x2013: 0x2D, 0x2019: 0x27}
_ASCII |= dict.fromkeys((0xA0, 0x2009, 0x202F), 0x20)

_DEFAULT_NA = ("NA", "N/A", "#N/A", "n.a.", "<NA>", "NaN", "NaT", "null", DEFAULT_CODE)


class Readings(NamedTuple):
    """What a text means with a decimal point and with a decimal comma. None: not a number."""

    point: float | None
    comma: float | None


def readings(text: str) -> Readings:
    """Both readings of `text`."""
    if not text.isascii():
        text = text.translate(_ASCII)
    if (value := _SPELLED.get(text.lower())) is not None:
        return Readings(value, value)
    return Readings(_read(text, "."), _read(text, ","))


def _read(text: str, mark: str) -> float | None:
    if grouped := _GROUPED[mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if mark == ",":
        if "." in text:
            return None
        text = text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else None


def plain_numbers(texts: list[str]) -> Numbers | None:
    """All of `texts` at once, if they are numbers that need a decimal point or have no mark.

    Empty texts give NaN. None means that the texts have to be read one by one.
    """
    joined = "\n".join(texts)
    if re.search(r"[^-+.0-9eE\n]", joined):
        return None
    if "." in joined and not re.search(r"\.(?!\d{3}$)|^-?0\.", joined, re.MULTILINE):
        return None
    try:
        return np.array([float(text or "nan") for text in texts])
    except ValueError:
        return None


def may_be_grouped(texts: Iterable[str]) -> bool:
    """Whether there are numbers like 1.200 and like 117. With three decimals that is 117.000."""
    cells = list(texts)
    padded = any(re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d\d0", text) for text in cells)
    return padded and any(re.fullmatch(r"[-+]?[1-9]\d{0,2}", text) for text in cells)


def starts_like_number(text: str) -> bool:
    """Whether `text` is a number with something attached, such as "12 kg", "<0.1" or "(3)"."""
    for character in text:
        if character.isdigit():
            return True
        if unicodedata.category(character).startswith("L"):
            break
    return False


@dataclass(frozen=True)
class Dialect:
    """How cells are written. The fields are arguments of `SiteData.from_tables`."""

    decimal: str | None
    date_format: str | Mapping[str, str] | None
    na_values: Sequence[object]
    keep_default_na: bool

    @cached_property
    def na_texts(self) -> set[str]:
        return {str(value).strip().casefold() for value in self.na_values} | {""}

    @cached_property
    def na_numbers(self) -> list[float]:
        values = [readings(str(value)).point for value in self.na_values]
        return [value for value in values if value is not None]

    @cached_property
    def codes(self) -> MissingCodes:
        return MissingCodes(self.na_numbers, finds_others=self.keep_default_na)


def make_dialect(
    decimal: str | None,
    date_format: str | Mapping[str, str] | None,
    na_values: Any,
    keep_default_na: bool,
) -> Dialect:
    """Check the options that say how cells are written."""
    require_choice("decimal", decimal, (None, ".", ","))
    extra = [na_values] if np.isscalar(na_values) else list(() if na_values is None else na_values)
    missing = [*(_DEFAULT_NA if keep_default_na else ()), *extra]
    return Dialect(decimal, date_format, missing, keep_default_na)


def as_text(cell: object) -> str:
    """A cell as text, the same whether a file stored it as text or as a number."""
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    text = cell.decode("utf-8", "replace") if isinstance(cell, bytes) else str(cell)
    return text.strip() if text.isascii() else _tidy(text)


def as_texts(values: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """Each value `as_text`, in an array of objects, with "" for those that are missing."""
    flat = values.ravel()
    codes, distinct = pd.factorize(flat if values.dtype.kind in "iu" else flat.astype(object))
    return np.array([*map(as_text, distinct), ""], object)[codes].reshape(values.shape)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", text)).strip()


def rows_of_words(table: Table, dialect: Dialect) -> int:
    """How many rows at the top, three at most, have mostly words where others have numbers."""
    words, quantities = np.zeros((2, 3), int)
    blank = {*dialect.na_texts, "."}
    for cells in table.columns.values():
        texts = ["" if pd.isna(cell) else as_text(cell) for cell in cells.iloc[:50]]
        is_word = {
            i: readings(text) == (None, None) and not DATE.match(text)
            for i, text in enumerate(texts)
            if text.casefold() not in blank
        }
        if not all(is_word.values()) and not any(is_word[i] for i in is_word if i >= 3):
            for i in is_word.keys() & range(3):
                (words if is_word[i] else quantities)[i] += 1
    return int(np.cumprod(words >= np.maximum(quantities, 1)).sum())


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

    def refuse(self, row: int | np.integer, cause: str) -> NoReturn:
        """Raise about the cell at position `row`."""
        raise ValueError(f"{self.where(row)}: {cause}")

    def where(self, row: int | np.integer) -> str:
        """The file, row and column of the cell at position `row`."""
        return f"{self.table.where(row)}, column {self.name!r}"

    def _refuse_cell(self, i: int, cause: str) -> NoReturn:
        codes, cells = self._distinct
        self.refuse(np.argmax(codes == i), f"{as_text(cells[i])!r} {cause}")

    @cached_property
    def _distinct(self) -> tuple[Int[np.ndarray, " row"], list[Any]]:
        codes, distinct = pd.factorize(self.cells)
        cells = [as_text(cell) if isinstance(cell, str) else cell for cell in distinct.tolist()]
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

    def _by_row(self, by_code: Mapping[int, object], missing: object, dtype: DTypeLike) -> PerRow:
        codes, cells = self._distinct
        return np.array([by_code.get(i, missing) for i in range(len(cells))], dtype)[codes]

    @cached_property
    def _evidence(self) -> dict[str, list[int]]:
        """The distinct cells that are numbers with one decimal mark only."""
        parsed = {} if self.kind in "biufMm" else self._readings
        point = [i for i, r in parsed.items() if r.comma is None and r.point is not None]
        comma = [i for i, r in parsed.items() if r.point is None and r.comma is not None]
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
    def _plain(self) -> Numbers | None:
        """The column's numbers, where they can be had without a look at each distinct cell."""
        if self.kind in "biuf":
            return np.asarray(self.cells.to_numpy(dtype=np.float64, na_value=np.nan))
        if self.table.separator is None or self.dialect.decimal == ",":
            return None
        na = self.dialect.na_texts
        return plain_numbers(["" if text.lower() in na else text for text in self.cells.tolist()])

    def numbers(self) -> Numbers:
        """The column as float64, with NaN where it is missing."""
        return self._numbers.copy()

    @cached_property
    def _numbers(self) -> Numbers:
        values = self._plain
        if values is None:
            values = self._by_row(self._parse_numbers(), np.nan, np.float64)
        values = self.dialect.codes.masked(values, self.where)
        if (infinite := np.isinf(values)).any():
            self.refuse(infinite.argmax(), "the value is infinite. Correct it or leave it empty.")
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
                option = f" with decimal={mark!r}" if self.dialect.decimal else ""
                self._refuse_cell(
                    i,
                    f"is not a number{option}. Correct it, remove the row if it holds units or "
                    "notes, or list it in na_values= if it means missing.",
                )
            values[i] = value
        return values

    @cached_property
    def _date_format(self) -> str | None:
        """The format that was given for this column, or that its name and numbers settle."""
        layout = self._given_format()
        if layout or self.kind in "Mm" or not named_date(self.name) or self.numeric_share() < 1:
            return layout
        layout = number_layout(self.name, self.numbers())
        return layout if layout in PLAIN_LAYOUTS else None

    def _given_format(self) -> str | None:
        """One that was given for this column by name, or for all dates."""
        layout = self.dialect.date_format
        if isinstance(layout, Mapping):
            return layout.get(self.name)
        if layout is None or self.kind in "Mm":
            return None
        texts = [as_text(cell) for cell in self._present.values()]
        if any(r.point is None and r.comma is None for r in self._readings.values()):
            fits = any(DATE.fullmatch(text) or parse_formatted(text, layout) for text in texts)
        elif named_date(self.name):
            fits = any(parse_formatted(text, layout) for text in texts)
        else:
            fits = number_layout(self.name, self.numbers()) == layout
        return layout if fits else None

    def holds_dates(self) -> bool:
        """Whether the column is read as dates."""
        if self.kind in "Mm" or self._date_format is not None:
            return self._date_format != "number"
        if self._plain is not None:
            return False
        cells = self._present.values()
        dated = sum(isinstance(c, dt.date) or bool(DATE.fullmatch(str(c))) for c in cells)
        return dated > 0 and 2 * dated >= len(cells)

    def _dates(self) -> PerRow:
        if self.kind in "Mm":
            zoned = isinstance(self.cells.dtype, pd.DatetimeTZDtype)
            cells = self.cells.dt.tz_convert(None) if zoned else self.cells
            return np.asarray(cells.to_numpy(), dtype=f"{self.kind}8[us]")
        day_first, month_first = self._moments(True), self._moments(False)
        likelier = min(day_first, month_first, key=lambda dates: list(dates.values()).count(None))
        moments = {i: moment for i, moment in likelier.items() if moment is not None}
        for i in likelier:
            if i not in moments:
                clock = " and an hour up to 24:00" if ":" in str(self._present[i]) else ""
                self._refuse_date(
                    i, f"is not a date like the others, with a four-digit year{clock}."
                )
        if None not in day_first.values() and None not in month_first.values():
            for i in (i for i in likelier if day_first[i] != month_first[i]):
                cause = f"may be {day_first[i]:%Y-%m-%d} or {month_first[i]:%Y-%m-%d}."
                self._refuse_date(i, cause)
        if "%y" in (self._date_format or ""):
            moments |= self._with_centuries(moments)
        local = [i for i, moment in moments.items() if moment.tzinfo is None]
        if 0 < len(local) < len(moments):
            self._refuse_cell(local[0], "has no time zone, but other dates have. Add it.")
        return self._by_row({i: in_utc(m) for i, m in moments.items()}, None, "datetime64[us]")

    def _refuse_date(self, i: int, cause: str) -> NoReturn:
        """Raise about a cell, with the formats that would read the whole column."""
        texts = [cell for cell in self._present.values() if isinstance(cell, str)]
        layouts = layouts_for(as_text(self._present[i]))
        fitting = [one for one in layouts if all(parse_formatted(text, one) for text in texts)]
        options = " or ".join(f'date_format="{layout}"' for layout in fitting)
        remedy = f"Pass {options}." if fitting else "Correct it, or give a format as date_format=."
        self._refuse_cell(i, f"{cause} {remedy}")

    def _with_centuries(self, moments: Mapping[int, dt.datetime]) -> dict[int, dt.datetime]:
        """The dates with years of two digits. `strptime` puts them all in 1969 to 2068."""
        layout = str(self._date_format)
        short = {i: m for i, m in moments.items() if parse_formatted(str(self._present[i]), layout)}
        if not short:
            return {}
        years = full_years(moment.year for moment in short.values())
        last = max(years.values())
        if last > dt.date.today().year or any(year != meant for year, meant in years.items()):
            warn(
                f"{self.table.label}, column {self.name!r}: the years of two digits are read as "
                f"{min(years.values())} to {last}. If that is wrong, write them with four.",
                DataWarning,
            )
        # An offset, since not every century's first year has a 29 February.
        return {
            i: (moment + pd.DateOffset(years=years[moment.year] - moment.year)).to_pydatetime()
            for i, moment in short.items()
        }

    def _moments(self, day_first: bool) -> dict[int, dt.datetime | None]:
        """Each distinct cell as a date, or None where it is not one."""
        texts, layout = {i: as_text(cell) for i, cell in self._present.items()}, self._date_format
        if layout is None:
            dates = parse_dates(texts.values(), day_first)
        else:  # ISO dates are beyond doubt, so they may stand among those of any format
            dates = parse_dates((t for t in texts.values() if re.match(r"\d{4}-", t)), True)
            dates |= {t: date for t in texts.values() if (date := parse_formatted(t, layout))}

        def moment(cell: object, text: str) -> dt.datetime | None:
            if not isinstance(cell, dt.date):
                return dates.get(text)
            return cell if isinstance(cell, dt.datetime) else dt.datetime.combine(cell, dt.time())

        return {i: moment(cell, texts[i]) for i, cell in self._present.items()}

    def quantities(self) -> PerRow:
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
            warn(f"{self.where(row)}: {doubt}", DataWarning)
        return values

    def texts(self) -> PerRow:
        """Each cell as text, and "" only where it is empty."""
        return self._by_row(dict(enumerate(map(as_text, self._distinct[1]))), "", object)

    def levels(self) -> PerRow:
        """Each cell as text, and "" where it is missing."""
        na = self.dialect.na_numbers
        levels = {i: as_text(c) for i, c in self._present.items() if self._readings[i][0] not in na}
        return self._by_row(levels, "", object)

    def numeric_share(self) -> float:
        """The share of numbers among the distinct cells that are not missing."""
        if self._plain is not None or not self._present:
            return 1.0
        return sum(r != (None, None) for r in self._readings.values()) / len(self._present)

    def labels(self) -> PerRow:
        """Dates or numbers if the whole column is, and texts otherwise."""
        if self.holds_dates() or self.numeric_share() == 1:
            return self.quantities()
        return self.levels().astype(str)

    def covariate(self, categorical: bool) -> PerRow:
        """Numbers or dates, or else the levels of a column that is categorical beyond doubt."""
        if categorical:
            levels = self.levels()
            if self._plain is not None:  # levels that are numbers have the codes of numbers
                levels[np.isnan(self.dialect.codes.masked(self._plain, self.where))] = ""
            return levels
        if isinstance(self.cells.dtype, pd.CategoricalDtype):
            self._doubt_levels(map(as_text, self._present.values()))
            return self.levels()
        if self.holds_dates() or self.numeric_share() == 1:
            return self.quantities()
        remedy = f"Correct it, or pass categorical=[{self.name!r}] if these are categories."
        na = self.dialect.na_numbers
        texts = {i: str(c) for i, c in self._present.items() if self._readings[i][0] not in na}
        non_numbers = [i for i in texts if self._readings[i] == (None, None)]
        suspects = non_numbers if len(non_numbers) < len(texts) else []
        suspects = suspects or [i for i in non_numbers if starts_like_number(texts[i])]
        suspects = suspects or [
            i for i in non_numbers if re.fullmatch(r"#[A-Z/0]+[!?]|\W+", texts[i])
        ]
        if suspects:
            self._refuse_cell(suspects[0], f"is not a number. {remedy}")
        return self._one_spelling(texts)

    def _one_spelling(self, texts: Mapping[int, str]) -> PerRow:
        """Levels, with those that differ in case, spacing or a final mark in the commonest form."""
        counts, levels = np.bincount(self._distinct[0]), {}
        usual: dict[str, str] = {}
        for i in sorted(texts, key=lambda i: (-counts[i], texts[i])):
            levels[i] = usual.setdefault(fold(texts[i]).rstrip(".,;: "), texts[i])
        if changed := [i for i in texts if levels[i] != texts[i]]:
            i = changed[0]
            warn(
                f"{self.where(np.argmax(self._distinct[0] == i))}: {texts[i]!r} is read as "
                f"{levels[i]!r} ({len(changed)} spelling(s) in all). To keep such levels apart, "
                f"pass categorical=[{self.name!r}].",
                DataWarning,
            )
        self._doubt_levels(usual.values())
        return self._by_row(levels, "", object)

    def _doubt_levels(self, levels: Iterable[str]) -> None:
        doubt_levels(f"{self.table.label}, column {self.name!r}", self.name, levels)
