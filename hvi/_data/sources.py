"""The ways to make `SiteData` from files, tables and datasets."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from hvi._data.stores.store import open_store
from hvi._files import PathLike

Names = str | Sequence[str] | Mapping[str, str] | None
Noise = str | float | Mapping[str, str | float] | None


class Sources:
    """The alternative constructors of `SiteData`. They import pandas and xarray when called."""

    @classmethod
    def from_tables(
        cls,
        observations: Any,
        sites: Any = None,
        *,
        site: str,
        covariates: Names,
        drivers: Names,
        observed: Names,
        sd: Noise = None,
        obs_labels: str | None = None,
        categorical: str | Sequence[str] = (),
        missing_covariates: str = "error",
        impute: bool = False,
        unlisted_sites: str = "error",
        unobserved_sites: str = "drop",
        date_origin: Any = None,
        date_format: str | Mapping[str, str] | None = None,
        decimal: str | None = None,
        na_values: Any = (),
        keep_default_na: bool = True,
        encoding: str | None = None,
        sheet: str | None = None,
        sites_sheet: str | None = None,
        max_padding_bytes: float = 1e9,
    ) -> Self:
        """Read long tables, with one row for each site and time.

        Sites come in the order in which they first appear among the observations. Rows keep
        their order, also those without an observation, and shorter sites are padded with NaN.
        Wherever several columns are named, a dict `{name: column}` renames them.

        Args:
            observations: A DataFrame, or the path of a delimited text or xlsx file.
            sites: Likewise, a table with one row a site.
            site: The column of site ids, in both tables.
            covariates: Columns of either table that are constant within a site, or None.
            drivers: Columns of the observations, (site, obs), or of the sites table, (site,).
            observed: A column, a list or dict of columns for streams, or None.
            sd: The observations' standard deviation: a column, a number, or a dict by stream.
            obs_labels: A column that labels the obs axis.
            categorical: Covariates whose values are levels even if they look like numbers.
            missing_covariates: "error", or "drop" to leave such sites out with a warning.
            impute: Keep sites with missing covariates; they get the training sites' mean.
            unlisted_sites: For sites that the sites table lacks: "error", or "drop" and warn.
            unobserved_sites: For sites that the observations lack: "drop" and warn, or "error".
            date_origin: Date drivers count days from this date. The default is 2000-01-01.
            date_format: A `strptime` format, or "excel" for a spreadsheet's day numbers. In a
                dict by column, "number" says that a column holds no dates.
            decimal: "." or ",", where the table itself leaves the decimal mark in doubt.
            na_values: More texts or numbers that mean missing.
            keep_default_na: Whether NA, n/a, NaN, null, -9999 and the like mean missing.
            encoding: The text files' encoding, if it is not UTF-8, UTF-16 or cp1252.
            sheet: The observations' worksheet, where several would fit.
            sites_sheet: Likewise for the sites table.
            max_padding_bytes: The most memory that padding may take.
        """
        from hvi._data.readers.dialect import make_dialect
        from hvi._data.readers.tables import TableRequest, read_tables

        request = TableRequest(
            site=str(site),
            covariates=covariates,
            drivers=drivers,
            observed=observed,
            sd=sd,
            obs_labels=obs_labels,
            categorical=categorical,
            missing_covariates=missing_covariates,
            impute=impute,
            unlisted_sites=unlisted_sites,
            unobserved_sites=unobserved_sites,
            date_origin=date_origin,
            dialect=make_dialect(decimal, date_format, na_values, keep_default_na),
            encoding=encoding,
            sheets=(sheet, sites_sheet),
            max_padding_bytes=max_padding_bytes,
        )
        return cls(**read_tables(observations, sites, request))

    @classmethod
    def from_xarray(
        cls,
        dataset: Any,
        *,
        site: str = "site",
        covariates: Names,
        drivers: Names,
        observed: Names,
        sd: Noise = None,
        obs_labels: str | None = None,
        categorical: str | Sequence[str] = (),
        missing_covariates: str = "error",
        impute: bool = False,
        date_origin: Any = None,
        lazy: bool = False,
    ) -> Self:
        """Read an xarray Dataset. Arguments not listed here work as in `from_tables`.

        Args:
            dataset: A Dataset, or the path of a NetCDF file or Zarr store.
            site: The dimension of sites, or a variable of ids along it. It may be any axis.
            covariates: Variables along `site`. A second dimension gives one covariate for each
                of its labels, unless drivers or observations have it too.
            drivers: Variables or coordinates. One without `site` is shared by all sites.
            observed: A variable, a list or dict of them for streams, or None.
            obs_labels: The default is the coordinate of each stream's own dimension.
            lazy: Leave drivers and observations in the dataset, and read them as needed.
                Covariates stay there too if they are one numeric (site, covariate) variable.
        """
        from hvi._data.readers.datasets import read_dataset

        arguments = read_dataset(
            dataset,
            site=site,
            covariates=covariates,
            drivers=drivers,
            observed=observed,
            sd=sd,
            obs_labels=obs_labels,
            categorical=categorical,
            missing_covariates=missing_covariates,
            impute=impute,
            date_origin=date_origin,
            lazy=lazy,
        )
        return cls(**arguments)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open what `write` or `write_sites` wrote. Sites are read from disk as needed."""
        return cls(**open_store(path))
