"""From an xarray Dataset to the arguments of `SiteData`."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Shaped

from hvi._data.arrays import Ids, SiteArray
from hvi._data.codes import MissingCodes
from hvi._data.dates import as_ticks, date_order, doubt_dates, doubt_positions, time_driver
from hvi._data.lazy import LazyRows, first_sites
from hvi._data.readers.axes import DateAxis, Move, pair_by_date
from hvi._data.readers.cells import as_text, as_texts
from hvi._data.readers.netcdf import Validity, unpacked, without_codes
from hvi._data.readers.spellings import doubt_levels
from hvi._data.readers.variables import (
    GroupColumn,
    PerSite,
    Request,
    encode,
    is_missing,
    with_days,
)
from hvi._errors import listing

CELLS = " x "  # joins the names of a raster's two dimensions to that of its cells


@dataclass(frozen=True, eq=False)
class _Variable:
    """A variable that xarray reads on demand, as a source for `LazyRows`."""

    variable: xr.Variable
    site: str

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self.variable.sizes
        return (sizes[self.site], *(n for dim, n in sizes.items() if dim != self.site))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.variable.dtype)

    @property
    def chunks(self) -> tuple[int, ...] | None:
        if self.variable.chunks:
            return (self.variable.chunksizes[self.site][0],)
        rows = self.variable.encoding.get("preferred_chunks", {}).get(self.site)
        return (rows,) if isinstance(rows, int) else None

    def __getitem__(self, rows: slice) -> np.ndarray:
        # Transposing first would make xarray index the file element by element.
        values = self.variable.isel({self.site: rows}).values
        return np.moveaxis(values, self.variable.dims.index(self.site), 0)


class _Reader:
    """Gives a dataset's variables with sites first, and on the dates that `moves` say."""

    def __init__(self, dataset: xr.Dataset, site: str, codes: MissingCodes, lazy: bool) -> None:
        self.codes = codes
        self.dataset, self.dim, self.lazy = dataset, str(dataset[site].dims[0]), lazy
        ids = dataset[site].values
        self.ids = as_texts(ids).astype(str) if ids.dtype.kind in "OS" else ids
        self.axes = {*dataset.dims, *self.dim.split(CELLS)}
        self.rows: np.ndarray | None = None
        self.moves: dict[Hashable, Move] = {}  # by the dimension that is left

    @property
    def kept_ids(self) -> Ids:
        return self.ids if self.rows is None else self.ids[self.rows]

    def variable(self, name: Hashable) -> xr.Variable:
        if name not in self.dataset.variables:
            raise ValueError(
                f"The dataset has no variable {name!r}. Choose among "
                f"{listing(self.dataset.variables, 30)}."
            )
        return self.dataset.variables[name]

    def other_dims(self, name: Hashable) -> list[Hashable]:
        return [dim for dim in self.variable(name).dims if dim != self.dim]

    def array(self, name: Hashable, lazy: bool = True, keep_integers: bool = False) -> Any:
        """A variable for the kept sites. One without the site dimension gets one shared row."""
        values = self.stored(name, lazy, keep_integers)
        if name in self.axes:  # a place or a time, of which -99 is one like any other
            return values

        def where(i: int) -> str:
            if self.dim not in self.variable(name).dims:
                return f"Variable {name!r}"
            site = self.kept_ids[[i // values[0].size]].tolist()
            return f"Variable {name!r}, site {listing(site)}"

        return without_codes(name, values, self.codes, keep_integers, where)

    def stored(self, name: Hashable, lazy: bool = True, keep_integers: bool = False) -> Any:
        """The same, in which only what the variable's attributes declare is missing."""
        variable = unpacked(self.variable(name))
        validity = Validity(name, variable)
        if self.dim not in variable.dims:
            return validity.mask(variable.values[None])
        source = _Variable(variable, self.dim)
        if lazy and self.lazy and variable.dtype.kind in "biufMm" and len(self.ids) > 1:
            return validity.lazily(LazyRows(source, self.rows), keep_integers)
        return validity.mask(source[:] if self.rows is None else source[:][self.rows])

    def moved(self, values: SiteArray, dims: Sequence[Hashable]) -> Any:
        """`values`, whose axes after the first are `dims`, on the dates that they are used on."""
        for axis, dim in enumerate(dims, 1):
            if dim in self.moves:
                values = self.moves[dim].apply(values, axis)
        return values

    def dates(self, dim: Hashable, preferred: Sequence[Hashable]) -> tuple[Hashable, Any] | None:
        """The variable that dates a dimension, and its dates (site, obs), if there is one."""
        on_dim = [k for k in (*preferred, dim, *self.dataset.coords) if k in self.dataset.variables]
        dated = {}
        for name in (k for k in dict.fromkeys(on_dim) if self.other_dims(k) == [dim]):
            variable = self.variable(name)
            if " since " in str(variable.attrs.get("units")) and variable.ndim == 1:
                with suppress(ValueError):  # units that xarray has no dates for, such as months
                    raw = xr.Dataset({"dates": variable.to_base_variable()})
                    variable = xr.decode_cf(raw).variables["dates"]
            if variable.dtype.kind in "MOU":
                dates = variable.values[None] if variable.ndim == 1 else self.array(name)
                if as_ticks((dates := first_sites(dates))[:1, :1]) is not None:
                    dated[name] = dates
        for name in (*preferred[:1], dim):
            if name in dated:
                return name, dated[name]
        found = time_driver({str(k): a for k, a in dated.items() if a.dtype.kind == "M"})
        return None if found is None else (found, dated[found])

    def covariate(self, name: str, variable: str, along: Sequence[Hashable]) -> dict[str, PerSite]:
        """The columns that one variable gives. It must be constant on the dimensions `along`."""
        dims = self.other_dims(variable)
        if self.dim not in self.variable(variable).dims or len(dims) > 1:
            raise ValueError(
                f"Covariate {variable!r} has the dimensions {self.variable(variable).dims}. "
                f"Give it {self.dim!r} and one other at the most."
            )
        values = _plain(self.array(variable, lazy=False))
        if not dims:
            return {name: values}
        if dims[0] not in along:
            return dict(zip(self.column_names(name, dims[0]), values.T, strict=True))
        cause = f"Covariate {variable!r} varies along {dims[0]!r}"
        return {name: self._constant(values, cause, "Average it, or list it in drivers.")}

    def per_site(self, argument: str, variable: Hashable) -> PerSite:
        """A group or a coordinate, which must be constant along any other dimension."""
        title, dims = f"{variable!r} in {argument}", self.other_dims(variable)
        if self.dim not in self.variable(variable).dims:
            raise ValueError(f"{title} lacks the dimension {self.dim!r}. Give each site a value.")
        read = self.stored if argument == "groups" else self.array  # any number can name a group
        values = _plain(read(variable, lazy=False))
        cause = f"{title} varies along {listing(dims)}"
        return self._constant(values.reshape(len(values), -1), cause, "Give each site one value.")

    def _constant(self, values: Shaped[np.ndarray, "site obs"], cause: str, remedy: str) -> PerSite:
        gaps = is_missing(values)
        first = values[np.arange(len(values)), gaps.argmin(axis=1)]
        if (varies := (~gaps & (values != first[:, None])).any(axis=1)).any():
            sites = listing(self.kept_ids[varies].tolist())
            raise ValueError(f"{cause} at site(s) {sites}. {remedy}")
        return first

    def column_names(self, name: str, dim: Hashable) -> list[str]:
        labels = self.dataset[dim].values
        if labels.dtype.kind in "OSUT":
            return [as_text(label) for label in labels]
        return [f"{name}[{label}]" for label in labels]


_NUMBERS = ("floating", "integer", "mixed-integer-float", "boolean")


def _plain(values: np.ndarray) -> np.ndarray:
    """Objects as the numbers or the texts that they are."""
    if values.dtype.kind == "O" and pd.api.types.infer_dtype(values.ravel()) in _NUMBERS:
        values = np.where(pd.isna(values), np.nan, values).astype(float)
    return as_texts(values) if values.dtype.kind in "OSUT" else values


def _date_axes(reader: _Reader, request: Request) -> dict[Hashable, DateAxis]:
    """The axes of dates that all sites share. The dates of every axis in use are checked."""
    series = [*request.drivers.values(), *request.streams.values()]
    series += [sd for sd in request.sds.values() if isinstance(sd, str)]
    axes, by_name = {}, {}
    for dim in dict.fromkeys(dim for name in series for dim in reader.other_dims(name)):
        if found := reader.dates(dim, [request.obs_labels, *request.drivers.values()]):
            name, dates = found
            is_shared = reader.variable(name).ndim == 1
            order = date_order(f"Variable {name!r}", dates, reader.kept_ids) if is_shared else None
            if order is not None:
                reader.dataset = reader.dataset.isel({dim: order[0]})
                dates = dates[:, order[0]]
            by_name[str(name)] = dates
            doubt_dates(f"Variable {name!r}", dates, reader.kept_ids)
            if is_shared and as_ticks(dates) is not None:
                axes[dim] = DateAxis(dim, str(name), dates[0])
    if len(axes) < len(by_name) and not {*by_name} <= {*request.drivers.values()}:
        doubt_positions(by_name)  # sites with dates of their own have no axis to be moved to
    return axes


def read_dataset(
    dataset: xr.Dataset, site: str, request: Request, codes: MissingCodes, lazy: bool
) -> dict[str, Any]:
    """The arguments of `SiteData` for a dataset. `SiteData.from_xarray` has the options."""
    drivers = request.drivers
    streams = request.streams
    obs_labels = request.obs_labels
    reader = _Reader(dataset, site, codes, lazy)
    for variable in streams.values():
        if reader.dim not in reader.variable(variable).dims or len(reader.other_dims(variable)) > 1:
            raise ValueError(
                f"{variable!r} has the dimensions {reader.variable(variable).dims}. Observations "
                f"need {reader.dim!r} and one other at the most; split them into streams."
            )
    along = [dim for v in (*streams.values(), *drivers.values()) for dim in reader.other_dims(v)]
    arguments = _covariates(reader, request, along)
    arguments |= _places(reader, request)
    axes = _date_axes(reader, request)
    forced, observed = ({k: reader.other_dims(k) for k in v.values()} for v in (drivers, streams))
    reader.moves = pair_by_date(forced, observed, axes)

    xP = {}
    for name, variable in drivers.items():
        values = reader.array(variable, keep_integers=True)
        if values.dtype.kind not in "biufMm":
            raise ValueError(
                f"Driver {variable!r} holds neither numbers nor standard dates. Convert it; "
                'for a model calendar, dataset.convert_calendar("standard") does that.'
            )
        xP[name] = reader.moved(values, reader.other_dims(variable))
    arguments |= with_days(xP, request.origin)

    y_o = {k: reader.array(v, bool(reader.other_dims(v))) for k, v in streams.items()}
    y_o = {k: reader.moved(y, reader.other_dims(streams[k])) for k, y in y_o.items()}
    y_sd = {
        name: _sd(reader, value, streams.get(name), axes) for name, value in request.sds.items()
    }
    labels = {k: _labels(reader, obs_labels, reader.other_dims(v)) for k, v in streams.items()}
    labels = {name: array for name, array in labels.items() if array is not None}
    labels = request.shaped(labels)
    if not streams and obs_labels is not None:
        labels = _labels(reader, obs_labels, reader.other_dims(obs_labels))
    elif not streams and len(axes) == 1:  # so that a forecast has its dates
        labels = _labels(reader, next(iter(axes.values())).name, list(axes))
    elif obs_labels is not None and not any(d in along for d in reader.other_dims(obs_labels)):
        raise ValueError(f"obs_labels={obs_labels!r} must lie along the observations' dimension.")

    return arguments | {
        "y_o": request.shaped(y_o),
        "y_sd": request.shaped(y_sd),
        "obs_labels": labels,
        "site_ids": reader.kept_ids,
        "impute": request.impute,
    }


def _covariates(reader: _Reader, request: Request, along: Sequence[Hashable]) -> dict[str, Any]:
    """The covariate arguments. Dropped sites are taken out of `reader`."""
    covariates, categorical = request.covariates, request.categorical
    keeps_all = request.missing_covariates == "error"
    if reader.lazy and len(covariates) == 1 and not categorical and keeps_all:
        ((name, variable),) = covariates.items()
        dims, xM = reader.other_dims(variable), reader.array(variable)
        matrix = len(dims) == 1 and dims[0] not in along
        if matrix and isinstance(xM, LazyRows) and xM.dtype.kind in "biuf":
            return {"xM": xM, "covariates": reader.column_names(name, dims[0])}
    columns: dict[str, np.ndarray] = {}
    for name, variable in covariates.items():
        for column, values in reader.covariate(name, variable, along).items():
            if column in columns:
                raise ValueError(f"Two covariates are called {column!r}. Rename one.")
            declared = {name, variable} & {*categorical}
            if values.dtype.kind == "O" and not declared:
                doubt_levels(f"Variable {variable!r}", name, pd.unique(values))
            columns[column] = as_texts(values) if declared else values
    keep = request.sites_to_keep(columns, reader.ids)
    reader.rows = None if keep.all() else np.flatnonzero(keep)
    return encode({name: values[keep] for name, values in columns.items()})


def _places(reader: _Reader, request: Request) -> dict[str, Any]:
    """The `groups` and `coords` of the sites that stay."""
    groups = {}
    for name, variable in request.groups.items():
        listed = GroupColumn(variable) in reader.dataset.variables
        labels = reader.per_site("groups", GroupColumn(variable) if listed else variable)
        if labels.dtype.kind == "O":
            doubt_levels(f"Variable {variable!r}", None, pd.unique(labels))
        groups[name] = labels
    coords = {name: reader.per_site("coords", v) for name, v in request.coords.items()}
    return {"groups": groups, "coords": coords}


def _sd(
    reader: _Reader, sd: str | float, observed: str | None, axes: dict[Hashable, DateAxis]
) -> float | SiteArray:
    if not isinstance(sd, str):
        return sd
    if not (dims := reader.other_dims(sd)):
        return reader.array(sd, lazy=False)[:, None]
    values, wanted = reader.array(sd), dims if observed is None else reader.other_dims(observed)
    if dims != wanted:
        own, target = (axes.get(d[0]) if len(d) == 1 else None for d in (dims, wanted))
        if target and target.dim in reader.moves:
            target = reader.moves[target.dim].target
        if not own or not target or (positions := own.positions(target)) is None:
            raise ValueError(
                f"sd={sd!r} has a dimension that {observed!r} lacks: {listing(dims)}. Put both on "
                "one dimension, or on dimensions with the same dates."
            )
        return Move(target, positions).apply(values, 1)
    return reader.moved(values, dims)


def _labels(reader: _Reader, name: Hashable | None, dims: Sequence[Hashable]) -> Any:
    """The variable `name` if it lies along a stream's dimension, or else that one's coordinate."""
    if not dims:
        return None
    if dims[0] in reader.moves:
        target = reader.moves[dims[0]].target
        name, dims = target.name, [target.dim]
    if name is None or reader.other_dims(name) != dims:
        if dims[0] not in reader.dataset.variables:
            return None
        name = dims[0]
    values = reader.array(name, keep_integers=True)
    values = as_texts(values).astype(str) if values.dtype.kind in "OST" else values
    return values if reader.dim in reader.variable(name).dims else values[0]
