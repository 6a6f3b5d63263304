"""From long tables to the arguments of `SiteData`: joining them by site, and padding."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from hvi._data.arrays import Ids
from hvi._data.readers.cells import Column, Dialect, Numbers, PerRow, columns_of
from hvi._data.readers.files import Table, TableSource, fold, read_table
from hvi._data.readers.variables import (
    PerSite,
    Request,
    as_days,
    check_resolution,
    encode,
    is_missing,
    named,
)
from hvi._errors import DataWarning, listing, require_choice, warn

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0+)?", re.ASCII)
_SPACED = re.compile(r"[1-9]\d{0,2}([ '\u2019\xa0\u2009\u202f]\d{3})+", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]000", re.ASCII)
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average):?")

_Codes: TypeAlias = Int[np.ndarray, " row"]  # the position of each row's site among the ids


def _site_codes(column: Column) -> tuple[_Codes, list[str]]:
    """Each row's site, and the ids as text in the order in which they first appear."""
    codes, distinct = pd.factorize(column.texts())
    ids = distinct.tolist()
    if "" in ids:
        column.refuse(
            np.argmax(codes == ids.index("")),
            "the site id is empty. Give every row its id, or remove the row if it is not data.",
        )
    whole = [_WHOLE.fullmatch(re.sub(r"\D", "", t) if _SPACED.fullmatch(t) else t) for t in ids]
    # After 999, 1.000 is a thousand and not site 1 again.
    doubtful = any(map(_THOUSANDS.fullmatch, ids)) and not all(m and m[2] for m in whole)
    if doubtful or not all(whole):
        return codes, ids
    merged, distinct = pd.factorize(np.array([match[1] for match in whole if match], object))
    return merged[codes], distinct.tolist()


def _typed_ids(ids: list[str]) -> Ids:
    """Ids as ints if every one is written as an int, and as text otherwise."""
    clean = all((match := _WHOLE.fullmatch(text)) and not match[2] for text in ids)
    return np.array([int(text) for text in ids] if clean else ids)


def _doubt_ids(column: Column, codes: _Codes, ids: list[str]) -> None:
    """Point out ids that may be no sites, where no sites table confirms them."""
    if _SUMMARY.fullmatch(fold(ids[-1])) and (codes == codes[-1]).sum() == 1 < len(ids):
        column.refuse(
            np.argmax(codes == len(ids) - 1),
            f"{ids[-1]!r} looks like a summary row. Remove it, or list it in a sites table.",
        )
    seen: dict[str, str] = {}
    for i, text in enumerate(ids):
        if text.casefold() in column.dialect.na_texts:
            doubt = "is read as a site, not as a missing id"
        elif _ROUNDED.fullmatch(text):
            doubt = "is read as one site, but a spreadsheet may have rounded several ids to it"
        elif re.search("[\x00-\x1f]", text):
            doubt = "is read as a site, control characters included"
        elif (first := seen.setdefault(fold(text), text)) != text:
            doubt = f"is read as another site than {first!r}"
        else:
            continue
        warn(
            f"{column.where(np.argmax(codes == i))}: {text!r} {doubt}. Correct it if it is not.",
            DataWarning,
        )
        return


def _site_rows(
    observed: Column, codes: _Codes, ids: list[str], listed: Column, unlisted: str, unseen: str
) -> Int[np.ndarray, " site"]:
    """Each observed site's row in the sites table, or -1 where it has none and is dropped."""
    listed_codes, listed_ids = _site_codes(listed)
    if len(listed_ids) < len(listed_codes):
        row = np.argmax(listed_codes != np.arange(len(listed_codes)))
        listed.refuse(
            row,
            f"site {listed_ids[listed_codes[row]]!r} is also in row "
            f"{listed.table.rows[listed_codes[row]]}. Keep one row for each site.",
        )
    rows = np.asarray(pd.Index(listed_ids).get_indexer(pd.Index(ids)))
    unused = np.setdiff1d(np.arange(len(listed_ids)), rows)
    if len(absent := np.flatnonzero(rows < 0)):
        cause = (
            f"{observed.where(np.argmax(codes == absent[0]))}: site(s) "
            f"{listing(ids[i] for i in absent)} have no row in {listed.table.label}."
        )
        if unlisted == "error" or len(absent) == len(ids):
            spare = f" Its unused ids are {listing(listed_ids[i] for i in unused)}."
            raise ValueError(
                f"{cause}{spare if len(unused) else ''} Correct the ids, add the rows, or pass "
                'unlisted_sites="drop".'
            )
        warn(f"{cause} They are left out.", DataWarning)
    if len(unused):
        cause = (
            f"{listed.where(unused[0])}: site(s) {listing(listed_ids[i] for i in unused)} have no "
            f"rows in {observed.table.label}."
        )
        if unseen == "error":
            raise ValueError(f'{cause} Add their rows, or pass unobserved_sites="drop".')
        warn(f"{cause} They are left out.", DataWarning)
    return rows


def _one_per_site(column: Column, values: PerRow, codes: _Codes, ids: list[str]) -> PerSite:
    """Each site's value of a column that is constant within sites, apart from empty cells."""
    first = np.unique(codes, return_index=True)[1]
    filled = np.flatnonzero(~is_missing(values))
    sites, at = np.unique(codes[filled], return_index=True)
    first[sites] = filled[at]
    if len(differing := filled[values[filled] != values[first][codes[filled]]]):
        row, site = differing[0], codes[differing[0]]
        column.refuse(
            row,
            f"the covariate is {values[row]} here but {values[first[site]]} in row "
            f"{column.table.rows[first[site]]}, both at site {ids[site]!r}. A covariate has one "
            "value a site: correct it, or list the column in drivers.",
        )
    return values[first]


@dataclass(frozen=True)
class _Grid:
    """Lays rows out as (site, obs). `codes` gives each row's site, and `keep` masks the sites."""

    codes: _Codes
    keep: Bool[np.ndarray, " site"]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes)[self.keep]

    @cached_property
    def _order(self) -> np.ndarray:
        order = np.argsort(self.codes, kind="stable")
        return order[self.keep[self.codes[order]]]

    def check_size(self, label: str, ids: Ids, cell_bytes: int, limit: float) -> None:
        """Refuse padding of more than `limit` bytes."""
        longest = int(self.counts.max())
        padding = (longest * len(self.counts) - int(self.counts.sum())) * cell_bytes
        if padding > limit:
            raise ValueError(
                f"Site {listing([ids[self.counts.argmax()].item()])} in {label} has {longest:,} "
                f"rows, and the median site {np.median(self.counts):,.0f}. Padding all "
                f"{len(self.counts):,} sites to that length takes {padding / 1e9:.3g} GB, past the "
                f"limit of {limit / 1e9:.3g} GB. Thin or split the longest sites, or raise "
                "max_padding_bytes."
            )

    def pad(self, values: PerRow) -> Shaped[np.ndarray, "site obs"]:
        """One value a row as (site, obs), padded with NaN, NaT or ""."""
        filled = np.arange(self.counts.max()) < self.counts[:, None]
        blank = {"U": "", "M": "NaT", "m": "NaT"}.get(values.dtype.kind, np.nan)
        padded = np.full(filled.shape, np.array(blank, values.dtype))
        padded[filled] = values[self._order]
        return padded


class _Joined:
    """The observations and the sites table, matched by site id."""

    def __init__(
        self,
        long: Table,
        short: Table | None,
        wanted: Sequence[str],
        site: str,
        dialect: Dialect,
        unmatched: tuple[str, str],
    ) -> None:
        tables = [long] if short is None else [long, short]
        for name in wanted:
            if not any(name in table.columns for table in tables):
                _refuse_absent(name, tables)
        self.long = columns_of(long, site, dialect)
        self.short = {} if short is None else columns_of(short, site, dialect)
        self.codes, self.ids = _site_codes(self.long[site])
        if short is None:
            _doubt_ids(self.long[site], self.codes, self.ids)
            self.rows = np.unique(self.codes, return_index=True)[1]
        else:
            self.rows = _site_rows(
                self.long[site], self.codes, self.ids, self.short[site], *unmatched
            )

    def by_row(self, name: str, parse: Callable[[Column], PerRow]) -> PerRow:
        """A value for each observation row, from the sites table if the column is only there."""
        if name not in self.long:
            return parse(self.short[name])[self.rows[self.codes]]
        self._compare(name, parse, self.long[name])
        return parse(self.long[name])

    def by_site(self, name: str, parse: Callable[[Column], PerRow]) -> PerSite:
        """A value for each site, from the observations if the column is only there."""
        if name not in self.short:
            return _one_per_site(self.long[name], parse(self.long[name]), self.codes, self.ids)
        self._compare(name, parse, self.short[name])
        return parse(self.short[name])[self.rows]

    def _compare(self, name: str, parse: Callable[[Column], PerRow], used: Column) -> None:
        """Warn if both tables have the column, with different values."""
        if name not in self.long or name not in self.short:
            return
        ours, theirs = parse(self.long[name]), parse(self.short[name])[self.rows[self.codes]]
        differ = ~is_missing(ours) & ~is_missing(theirs) & (self.rows[self.codes] >= 0)
        if ours.dtype.kind == theirs.dtype.kind:
            differ &= ours != theirs
        if differ.any():
            row = differ.argmax()
            warn(
                f"{self.long[name].where(row)}: the value is {ours[row]}, but "
                f"{self.short[name].table.label} has {theirs[row]} for that site. The column of "
                f"{used.table.label} is used; rename one of the two to choose.",
                DataWarning,
            )

    def where(self, name: str, row: int) -> str:
        """The cell that gave observation row `row` its value."""
        if name in self.long:
            return self.long[name].where(row)
        return self.short[name].where(self.rows[self.codes[row]])

    def where_site(self, name: str, site: int) -> str:
        """The cell that gave a site its covariate."""
        if name in self.short:
            return self.short[name].where(self.rows[site])
        return self.long[name].where(np.argmax(self.codes == site))


def _refuse_absent(name: str, tables: Sequence[Table]) -> None:
    has = "; ".join(f"{t.label} has {listing(filter(None, t.header), 30)}" for t in tables)
    close = get_close_matches(name, [cell for table in tables for cell in table.header], 1)
    remedy = f"Did you mean {close[0]!r}?" if close else "Name one of these, or add the column."
    raise ValueError(f"There is no column {name!r}: {has}. {remedy}")


def _covariates(joined: _Joined, request: Request) -> tuple[dict[str, Any], np.ndarray]:
    """The covariate arguments of `SiteData`, and a mask of the sites that stay."""
    declared = {request.covariates.get(name, name) for name in request.categorical}
    listed = np.flatnonzero(joined.rows >= 0)
    columns, where = {}, ""
    for name, column in request.covariates.items():
        values = joined.by_site(column, lambda c: c.covariate(c.name in declared))[listed]
        if not where and (gap := is_missing(values)).any():
            where = f" (first in {joined.where_site(column, listed[gap.argmax()])})"
        columns[name] = values
    ids = _typed_ids(joined.ids)[listed]
    complete = request.sites_to_keep(columns, ids, where)
    keep = np.zeros(len(joined.ids), bool)
    keep[listed[complete]] = True
    return encode({name: values[complete] for name, values in columns.items()}), keep


def read_tables(
    observations: TableSource,
    sites: TableSource | None,
    site: str,
    request: Request,
    dialect: Dialect,
    unmatched: tuple[str, str],
    encoding: str | None,
    sheets: tuple[str | None, str | None],
    max_padding_bytes: float,
) -> dict[str, Any]:
    """The arguments of `SiteData` for a pair of tables. `SiteData.from_tables` has the options."""
    drivers, streams, sds = request.drivers, request.streams, request.sds
    require_choice("unlisted_sites", unmatched[0], ("error", "drop"))
    require_choice("unobserved_sites", unmatched[1], ("error", "drop"))

    long_only = [*streams.values(), *named("obs_labels", request.obs_labels)]
    by_row = [*drivers.values(), *(sd for sd in sds.values() if isinstance(sd, str))]
    by_site = list(request.covariates.values())
    wanted = long_only + by_row + by_site
    formats = dialect.date_format
    if isinstance(formats, Mapping) and (unused := [k for k in formats if k not in wanted]):
        raise ValueError(
            f"date_format names {listing(unused)}, but the columns in use are "
            f"{listing(dict.fromkeys(wanted), 30)}. Name one of these."
        )
    long = read_table(
        observations, "observations", site, wanted, long_only + by_row, encoding, sheets[0]
    )
    for name in long_only:
        if name not in long.columns:
            _refuse_absent(name, [long])
    short = None
    if sites is not None:
        short = read_table(sites, "sites", site, by_row + by_site, by_site, encoding, sheets[1])
    joined = _Joined(long, short, wanted, site, dialect, unmatched)

    arguments, keep = _covariates(joined, request)
    ids, grid = _typed_ids(joined.ids)[keep], _Grid(joined.codes, keep)
    labels = None if request.obs_labels is None else joined.long[request.obs_labels].labels()
    n_padded = len(streams) + sum(column in long.columns for column in drivers.values())
    n_padded += 2 * sum(isinstance(sd, str) for sd in sds.values())  # y_sd and y_unc
    cell_bytes = 8 * n_padded + (0 if labels is None else labels.itemsize)
    grid.check_size(long.label, ids, cell_bytes, max_padding_bytes)

    arguments |= _drivers(joined, grid, drivers, request.origin)
    if isinstance(formats, str) and formats != "number":
        texts = {site, *(request.covariates[name] for name in arguments.get("categories", {}))}
        columns = [*joined.long.values(), *joined.short.values()]
        if not any(column.holds_dates() for column in columns if column.name not in texts):
            remedy = f"Name it, as in date_format={ {'column': formats} }."
            warn(f"No column is read as dates. {remedy}", DataWarning)
    y = {name: joined.long[column].numbers() for name, column in streams.items()}
    y_sd = {name: _sd(joined, grid, sd, y.get(name)) for name, sd in sds.items()}
    y_o = {name: grid.pad(values) for name, values in y.items()}
    if labels is not None:
        labels = grid.pad(labels)
        labels = labels[0] if (labels == labels[0]).all() else labels
    arguments |= {"y_o": request.shaped(y_o), "y_sd": request.shaped(y_sd)}
    return arguments | {"site_ids": ids, "obs_labels": labels, "impute": request.impute}


def _drivers(
    joined: _Joined, grid: _Grid, drivers: Mapping[str, str], origin: str
) -> dict[str, Any]:
    xP, origins = {}, {}
    for name, column in drivers.items():
        if column in joined.long:
            values = grid.pad(joined.by_row(column, Column.quantities))
        else:
            values = joined.by_site(column, Column.quantities)[grid.keep]
        xP[name] = as_days(values, origin) if values.dtype.kind in "Mm" else values
        if values.dtype.kind == "M":
            origins[name] = origin
            check_resolution(name, xP[name])
    return {"xP": xP, "date_origins": origins}


def _sd(
    joined: _Joined, grid: _Grid, sd: str | float, y: Numbers | None
) -> float | Float[np.ndarray, "site obs"]:
    if not isinstance(sd, str):
        return sd
    values = joined.by_row(sd, Column.numbers)
    bad = values <= 0 if y is None else ~np.isnan(y) & ~(values > 0)
    if (bad := bad & grid.keep[grid.codes]).any():
        row = int(bad.argmax())
        shown = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        raise ValueError(
            f"{joined.where(sd, row)}: the standard deviation is {shown}, but must be positive. "
            f"Correct it or empty the observation ({bad.sum():,} row(s) in all)."
        )
    return grid.pad(values)
