"""From long tables to the arguments of `SiteData`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from hvi._data.covariates import (
    check_policy,
    encode,
    is_missing,
    named,
    sd_by_stream,
    sites_to_keep,
)
from hvi._data.dates import as_days, as_origin, check_resolution
from hvi._data.notices import warn
from hvi._data.readers.cells import Column, columns_of
from hvi._data.readers.dialect import Dialect
from hvi._data.readers.headers import Table
from hvi._data.readers.table_files import read_table
from hvi._data.readers.table_sites import (
    Grid,
    doubt_ids,
    one_per_site,
    site_codes,
    site_rows,
    typed_ids,
)
from hvi._errors import listing, require_choice


@dataclass(frozen=True)
class TableRequest:
    """The arguments of `SiteData.from_tables`, which describes them."""

    site: str
    covariates: Any
    drivers: Any
    observed: Any
    sd: Any
    obs_labels: str | None
    categorical: Any
    missing_covariates: str
    impute: bool
    unlisted_sites: str
    unobserved_sites: str
    date_origin: Any
    dialect: Dialect
    encoding: str | None
    sheets: tuple[str | None, str | None]
    max_padding_bytes: float


class _Joined:
    """The observations and the sites table, matched by site id."""

    def __init__(
        self, long: Table, short: Table | None, wanted: Sequence[str], request: TableRequest
    ) -> None:
        tables = [long] if short is None else [long, short]
        for name in wanted:
            if not any(name in table.columns for table in tables):
                _refuse_absent(name, tables)
        site = request.site
        self.long = columns_of(long, site, request.dialect)
        self.short = {} if short is None else columns_of(short, site, request.dialect)
        self.codes, self.ids = site_codes(self.long[site])
        if short is None:
            doubt_ids(self.long[site], self.codes, self.ids)
            self.rows = np.unique(self.codes, return_index=True)[1]
        else:
            policy = request.unlisted_sites, request.unobserved_sites
            self.rows = site_rows(self.long[site], self.codes, self.ids, self.short[site], *policy)

    def by_row(self, name: str, parse: Callable[[Column], np.ndarray]) -> np.ndarray:
        """A value for each observation row, from the sites table if the column is only there."""
        if name not in self.long:
            return parse(self.short[name])[self.rows[self.codes]]
        self._compare(name, parse, self.long[name])
        return parse(self.long[name])

    def by_site(self, name: str, parse: Callable[[Column], np.ndarray]) -> np.ndarray:
        """A value for each site, from the observations if the column is only there."""
        if name not in self.short:
            return one_per_site(self.long[name], parse(self.long[name]), self.codes, self.ids)
        self._compare(name, parse, self.short[name])
        return parse(self.short[name])[self.rows]

    def _compare(self, name: str, parse: Callable[[Column], np.ndarray], used: Column) -> None:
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
                f"{used.table.label} is used; rename one of the two to choose."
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


def _covariates(joined: _Joined, request: TableRequest) -> tuple[dict[str, Any], np.ndarray]:
    """The covariate arguments of `SiteData`, and a mask of the sites that stay."""
    covariates = named("covariates", request.covariates)
    declared = {covariates.get(name, name) for name in named("categorical", request.categorical)}
    listed = np.flatnonzero(joined.rows >= 0)
    columns, where = {}, ""
    for name, column in covariates.items():
        values = joined.by_site(column, lambda c: c.covariate(c.name in declared))[listed]
        if not where and (gap := is_missing(values)).any():
            where = f" (first in {joined.where_site(column, listed[gap.argmax()])})"
        columns[name] = values
    ids = typed_ids(joined.ids)[listed]
    complete = sites_to_keep(columns, ids, request.missing_covariates, request.impute, where)
    keep = np.zeros(len(joined.ids), bool)
    keep[listed[complete]] = True
    return encode({name: values[complete] for name, values in columns.items()}), keep


def read_tables(observations: Any, sites: Any, request: TableRequest) -> dict[str, Any]:
    """The arguments of `SiteData` for a pair of tables."""
    covariates, drivers = named("covariates", request.covariates), named("drivers", request.drivers)
    streams = named("observed", request.observed)
    sds = sd_by_stream(request.sd, streams)
    categorical = list(named("categorical", request.categorical))
    check_policy(request.missing_covariates, request.impute, categorical, covariates)
    require_choice("unlisted_sites", request.unlisted_sites, ("error", "drop"))
    require_choice("unobserved_sites", request.unobserved_sites, ("error", "drop"))
    origin = as_origin(request.date_origin)

    long_only = [*streams.values(), *named("obs_labels", request.obs_labels)]
    by_row = [*drivers.values(), *(sd for sd in sds.values() if isinstance(sd, str))]
    by_site = list(covariates.values())
    site, encoding, (sheet, sites_sheet) = request.site, request.encoding, request.sheets
    wanted = long_only + by_row + by_site
    formats = request.dialect.date_format
    if isinstance(formats, Mapping) and (
        unused := [name for name in formats if name not in wanted]
    ):
        raise ValueError(
            f"date_format names {listing(unused)}, but the columns in use are "
            f"{listing(dict.fromkeys(wanted), 30)}. Name one of these."
        )
    long = read_table(
        observations, "observations", site, wanted, long_only + by_row, encoding, sheet
    )
    for name in long_only:
        if name not in long.columns:
            _refuse_absent(name, [long])
    short = None
    if sites is not None:
        short = read_table(sites, "sites", site, by_row + by_site, by_site, encoding, sites_sheet)
    joined = _Joined(long, short, wanted, request)

    arguments, keep = _covariates(joined, request)
    ids, grid = typed_ids(joined.ids)[keep], Grid(joined.codes, keep)
    labels = None if request.obs_labels is None else joined.long[request.obs_labels].labels()
    n_padded = len(streams) + sum(column in long.columns for column in drivers.values())
    n_padded += 2 * sum(isinstance(sd, str) for sd in sds.values())  # y_sd and y_unc
    cell_bytes = 8 * n_padded + (0 if labels is None else labels.itemsize)
    grid.check_size(long.label, ids, cell_bytes, request.max_padding_bytes)

    arguments |= _drivers(joined, grid, drivers, origin)
    _check_format_applies(joined, request, arguments.get("categories", {}))
    y = {name: joined.long[column].numbers() for name, column in streams.items()}
    y_sd = {name: _sd(joined, grid, sd, y.get(name)) for name, sd in sds.items()}
    y_o = {name: grid.pad(values) for name, values in y.items()}
    if labels is not None:
        labels = grid.pad(labels)
        labels = labels[0] if (labels == labels[0]).all() else labels
    single = isinstance(request.observed, str) or not (streams or isinstance(request.sd, Mapping))
    if single:
        arguments.update(y_o=next(iter(y_o.values()), None), y_sd=next(iter(y_sd.values()), None))
    else:
        arguments.update(y_o=y_o or None, y_sd=y_sd or None)
    return arguments | {"site_ids": ids, "obs_labels": labels, "impute": request.impute}


def _check_format_applies(joined: _Joined, request: TableRequest, categories: Any) -> None:
    """Warn if one `date_format` is given for all dates, but no column is taken for dates."""
    if not isinstance(given := request.dialect.date_format, str) or given == "number":
        return
    covariates = named("covariates", request.covariates)
    texts = {request.site, *(covariates[name] for name in categories)}
    columns = [*joined.long.values(), *joined.short.values()]
    if not any(column.holds_dates() for column in columns if column.name not in texts):
        warn(f"No column is read as dates. Name it, as in date_format={ {'column': given} }.")


def _drivers(
    joined: _Joined, grid: Grid, drivers: Mapping[str, str], origin: str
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


def _sd(joined: _Joined, grid: Grid, sd: Any, y: np.ndarray | None) -> Any:
    if not isinstance(sd, str):
        return sd
    values = joined.by_row(sd, Column.numbers)
    bad = values <= 0 if y is None else ~np.isnan(y) & ~(values > 0)
    if (bad := bad & grid.keep[grid.codes]).any():
        row = int(bad.argmax())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        raise ValueError(
            f"{joined.where(sd, row)}: the standard deviation is {found}, but must be positive. "
            f"Correct it or empty the observation ({bad.sum():,} row(s) in all)."
        )
    return grid.pad(values)
