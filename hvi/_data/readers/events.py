"""Tables in NONMEM's layout, where a row may record a dose in place of an observation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from hvi._data.dates import Dates
from hvi._data.readers.cells import Column, Dialect, Numbers, PerRow
from hvi._data.readers.files import Table
from hvi._data.readers.spellings import fold
from hvi._errors import DataWarning, warn

_MEANINGS = {"ADDL": "further doses", "SS": "a steady state", "RATE": "an infusion"}
_PARTS_OF_A_DOSE = {"amt", "ii", *map(fold, _MEANINGS)}
_DOSES = (1, 4)  # values of EVID


def event_columns(wanted: Sequence[str]) -> list[str]:
    """The columns to read besides the wanted ones."""
    known = set(map(fold, wanted))
    names = ["MDV", "EVID", "AMT", *(_MEANINGS if "amt" in known else ())]
    return [name for name in names if fold(name) not in known]


def _holds_codes(column: Column) -> bool:
    return (
        column.numeric_share() == 1 and 0 in (codes := column.numbers()) and not (codes > 4).any()
    )


class Events:
    """The rows of a table that are no observations. Other tables than NONMEM's have none."""

    def __init__(self, table: Table, dialect: Dialect) -> None:
        self.rows: Bool[np.ndarray, " row"] = np.zeros(len(table.rows), bool)
        dotted = replace(dialect, na_values=[*dialect.na_values, "."])
        columns = {fold(name): Column(table, name, dotted, []) for name in table.columns}
        names = {fold(name) for name in table.header} & {"mdv", "evid", "amt", "dv", "cmt"}
        flags = [columns[name] for name in ("mdv", "evid") if name in columns]
        if len(names) == 1:  # alone, the name may mean something else, such as an event's id
            flags = [column for column in flags if _holds_codes(column)]
        self._in_layout = bool(flags) or len(names) > 1
        self.dialect = dotted if self._in_layout else dialect
        for column in flags:
            self.rows |= column.numbers() > 0
        amounts = columns.get("amt") if "dv" in names and not flags else None
        self._doses = amounts.numbers() if amounts and amounts.numeric_share() == 1 else None
        self._columns = columns

    def driver(self, column: Column) -> PerRow:
        """A driver's values. As in NONMEM, an empty part of a dose is 0, unless it is the dose."""
        values, name = column.quantities(), fold(column.name)
        if not self._in_layout or name not in _PARTS_OF_A_DOSE or values.dtype.kind != "f":
            return values
        empty = np.isnan(values)
        if name == "amt" and "evid" in self._columns:
            empty &= ~np.isin(self._columns["evid"].numbers(), _DOSES)
        return np.where(empty, 0.0, values)

    def doubt_unread(self, drivers: Iterable[str]) -> None:
        """Point out what changes the meaning of `AMT`, and does not reach the model with it."""
        given = set(map(fold, drivers))
        for name, meaning in _MEANINGS.items() if "amt" in given else ():
            column = self._columns.get(fold(name))
            if column and fold(name) not in given and column.numeric_share() == 1:
                for row in np.flatnonzero(np.nan_to_num(column.numbers()))[:1]:
                    warn(
                        f"{column.where(row)}: this stands for {meaning}, but the model gets only "
                        f"the row's AMT. Add {column.name!r} to drivers=, and use it in the model.",
                        DataWarning,
                    )

    def observations(self, column: Column) -> Numbers:
        """The numbers of an observed column. What it holds in the events' rows is not read."""
        if self.rows.any() and fold(column.name) not in ("mdv", "evid"):
            cells = column.cells.mask(self.rows, np.nan if column.kind in "biuf" else "")
            table = replace(column.table, columns={column.name: cells})
            column = Column(table, column.name, column.dialect, column.peers)
        values = column.numbers()
        if self._doses is not None and not (dosed := self._doses > 0).all():
            for row in np.flatnonzero(dosed & (values == 0))[:1]:
                warn(
                    f"{column.where(row)}: 0 is read as an observation, though the row has a "
                    "dose. If it is none, empty the cell, or add a column MDV with 1 in such rows.",
                    DataWarning,
                )
        return values


def without_events(dates: Dates, is_event: Bool[np.ndarray, "site obs"]) -> Dates:
    """`dates` without those of events that share theirs with the row before or after."""
    same, shared = dates[:, 1:] == dates[:, :-1], np.zeros(dates.shape, bool)
    shared[:, 1:] = same
    shared[:, :-1] |= same & ~is_event[:, 1:]
    return np.where(shared & is_event, np.datetime64("NaT", "us"), dates)
