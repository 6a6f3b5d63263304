"""One Dataset from a path or from a file for each site, with the columns of a sites table."""

import os
from collections.abc import Collection, Hashable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from hvi._data.dates import UNEVEN, doubt_dates, shown
from hvi._data.readers.cells import Column, Dialect, columns_of
from hvi._data.readers.ids import group_labels, site_codes, site_rows, typed_ids
from hvi._data.readers.layout import Table
from hvi._data.readers.netcdf import decoded, open_dataset
from hvi._data.readers.paths import ids_from_names, several
from hvi._data.readers.sources import SitesTable, listed_ids, naming_skiprows
from hvi._data.readers.tidying import tidied
from hvi._data.readers.variables import GroupColumn, Request
from hvi._errors import DataWarning, listing, warn
from hvi._files import PathLike

_JOINED = "The files are paired by date, with NaN where one lacks a date."

DatasetSource: TypeAlias = xr.Dataset | PathLike | Sequence[xr.Dataset | PathLike]


def assemble(
    source: DatasetSource,
    sites: SitesTable,
    site: str,
    request: Request,
    dialect: Dialect,
    lazy: bool,
) -> xr.Dataset:
    """The Dataset that holds all that `request` names."""
    per_site, sds = request.per_site, request.sds.values()
    wanted = [*per_site, *request.drivers.values(), *(sd for sd in sds if isinstance(sd, str))]
    table = sites.read(site, wanted, per_site)
    if (sources := several(source)) is None:
        dataset = opened(source)
        dataset = tidied(dataset, _site_dims(dataset, site), request)
    elif lazy:
        raise ValueError(
            "lazy=True takes one dataset. Read the files in groups, and store them with "
            "hvi.write_sites."
        )
    else:
        names = {site, *wanted, *request.streams.values(), request.obs_labels}
        dataset = _concatenate(sources, site, names, request, listed_ids(table, site, dialect))
    if site not in (*dataset.dims, *dataset.variables) or dataset[site].ndim != 1:
        raise ValueError(
            f"site={site!r} must name the dimension of sites, or ids along it. The dataset's "
            f"dimensions are {listing(dataset.dims)}; for a raster, name two of them. For "
            "files that hold one site each, pass a list of them."
        )
    if table is None:
        return dataset
    if absent := [k for k in wanted if k not in table.columns and k not in dataset.variables]:
        raise ValueError(
            f"There is no {absent[0]!r}: the dataset has {listing(dataset.variables, 30)}, and "
            f"{table.label} has {listing(table.header, 30)}. Name one of these."
        )
    with naming_skiprows(table, sites.reading, dialect):
        return _join(dataset, columns_of(table, site, dialect), sites, site, request)


def opened(source: object) -> xr.Dataset:
    """A Dataset, or the one at a path."""
    if isinstance(source, str | os.PathLike):
        return open_dataset(source)
    if not isinstance(source, xr.Dataset):
        raise TypeError(f"Pass an xarray Dataset or a path, not {type(source).__name__}.")
    return source


def _site_dims(dataset: xr.Dataset, site: str) -> list[Hashable]:
    return [site, *(dataset.variables[site].dims if site in dataset.variables else ())]


def _load(source: object, site: str, names: Collection[str | None], request: Request) -> xr.Dataset:
    """The variables `names` and their coordinates, decoded by this file's own attributes."""
    whole = opened(source)
    part = whole[[name for name in whole.variables if name in names]]
    part = tidied(part, _site_dims(part, site), request)
    variables = {k: decoded(k, v) for k, v in part.variables.items() if k not in part.dims}
    part = xr.Dataset(variables, {k: part.variables[k] for k in part.dims if k in part.variables})
    if whole is not source:
        whole.close()
    if site in whole.attrs and site not in (*part.variables, *part.dims):
        part[site] = whole.attrs[site]
    return part


def _concatenate(
    sources: Sequence[object],
    site: str,
    names: Collection[str | None],
    request: Request,
    listed: Sequence[str],
) -> xr.Dataset:
    """Files side by side, on all the dates that any of them has."""
    parts = [_load(source, site, names, request) for source in sources]
    labels = [
        f"dataset {i}" if isinstance(s, xr.Dataset) else f"'{s}'" for i, s in enumerate(sources)
    ]
    for name in names:
        has = [name in part.variables for part in parts]
        if any(has) and not all(has):
            raise ValueError(
                f"There is no variable {name!r} in {labels[has.index(False)]}, as there is in "
                f"{labels[has.index(True)]}. Give all files the same variables."
            )
    if site not in parts[0].variables and all(part.sizes.get(site, 1) == 1 for part in parts):
        ids = typed_ids(ids_from_names(sources, site, listed))
        parts = [
            part.assign_coords({site: [name] if site in part.dims else name})
            for part, name in zip(parts, ids, strict=True)
        ]
    parts = [p if p[site].ndim else p.set_coords(site).expand_dims(site) for p in parts]
    try:
        whole = xr.concat(parts, parts[0][site].dims[0], data_vars="all", join="outer")
    except ValueError as error:
        for label, part in zip(labels, parts, strict=True):
            for dim, index in part.indexes.items():
                if not index.is_unique:
                    raise ValueError(
                        f"{label} has repeated values of {dim!r}, such as "
                        f"{index[index.duplicated()][0]}, so it cannot be paired with the other "
                        f"files. Remove them, as drop_duplicates({dim!r}) does."
                    ) from None
        raise ValueError(
            f"The files do not fit together ({error}). Give each dimension a coordinate."
        ) from None
    for label, part in zip(labels, parts, strict=True):
        for dim, index in part.indexes.items():
            if not index.equals(whole.indexes[dim]) and dim not in part[site].dims:
                doubt_dates(f"{dim!r} in {label}", index.values, part[site].values, _JOINED)
                _doubt_interleaved(f"{dim!r} in {label}", index, whole.indexes[dim])
    return whole


def _doubt_interleaved(what: str, own: pd.Index, joined: pd.Index) -> None:
    """Point out a regular series between whose rows the other files put theirs."""
    if own.dtype.kind not in "Mmiuf" or len(own) < 3:
        return
    own = own.sort_values()
    steps = np.diff(own.to_numpy())
    is_regular = np.quantile(steps / steps.min(), 0.75) < UNEVEN
    if is_regular and np.mean(np.diff(joined.get_indexer(own)) > 1) > 0.25:
        between = joined[(joined > own[0]) & ~joined.isin(own)][0]
        warn(
            f"{what} has other dates than the other files, such as {shown(own[0])} beside their "
            f"{shown(between)}. {_JOINED} To avoid those gaps, round or resample the dates alike.",
            DataWarning,
        )


def _join(
    dataset: xr.Dataset, columns: dict[str, Column], sites: SitesTable, site: str, request: Request
) -> xr.Dataset:
    """`dataset` with a variable for each of the sites table's `columns`, matched by id."""
    listed, dim = columns[site], dataset[site].dims[0]
    ids = pd.Series(dataset[site].values.tolist(), dtype=object)
    table = Table("the dataset", [site], {site: ids}, np.arange(len(ids)))
    own = Column(table, site, listed.dialect, [])
    codes, texts = site_codes(own)
    rows = site_rows(own, codes, texts, listed, sites.unlisted, sites.unobserved)[codes]
    if (rows < 0).any():
        numbered = dataset.assign_coords({site: dataset[site]})  # ids that are mere positions
        dataset, rows = numbered.isel({dim: rows >= 0}), rows[rows >= 0]
    declared = {request.covariates.get(name, name) for name in request.categorical}
    grouping = [name for name in request.groups.values() if name in columns]
    added: dict[Hashable, xr.Variable] = {
        GroupColumn(name): xr.Variable([dim], group_labels(columns[name])[rows])
        for name in grouping
    }
    others = {*request.drivers.values(), *request.sds.values(), *request.coords.values()}
    for name, column in columns.items():
        is_covariate = name in request.covariates.values()
        if name == site or not (is_covariate or name in others):
            continue
        values = (column.covariate(name in declared) if is_covariate else column.quantities())[rows]
        wins = name in request.per_site
        if name in dataset.variables and not dataset.variables[name].equals(
            xr.Variable([dim], values)
        ):
            used = listed.table.label if wins else "the dataset"
            warn(
                f"{name!r} differs between the dataset and {listed.table.label}. That of {used} "
                "is used; rename one of the two to choose.",
                DataWarning,
            )
        if wins or name not in dataset.variables:
            added[name] = xr.Variable([dim], values)
    return dataset.assign(added)
