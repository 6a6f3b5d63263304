"""What a fit knows about its data's layout, and matching new data to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from hvi._data.arrays import SiteArray, streams_of
from hvi._data.batch import site_sample
from hvi._data.bulk import Bulk
from hvi._data.readers.spellings import fold
from hvi._data.site_data import SiteData
from hvi._errors import DataWarning, listing, warn
from hvi._jax.arrays import namespace

_SITES_PER_READ = 65_536
_SITES_FOR_BULK = 4096
_SINGLE_ROUNDING, _DOUBLE_ROUNDING, _FEW_VALUES = 1e-6, 1e-12, 8


@dataclass(frozen=True)
class Schema:
    """The covariates, categories and drivers of the training data.

    Attributes:
        drivers: The number of axes of each driver at one site.
        streams: The names of the observation streams, or None where `y_o` is one array.
        y_unc: Each stream's `y_unc`, where that is one number for all observations.
    """

    n_covariate: int
    covariates: tuple[str, ...] | None
    categories: dict[str, tuple[str, ...]]
    drivers: dict[str, int]
    date_origins: dict[str, str]
    streams: tuple[str, ...] | None
    y_unc: dict[str, float] = field(default_factory=dict)

    def match(self, data: SiteData) -> SiteData:
        """Put the covariates and drivers of in-memory `data` in the training data's layout."""
        xP = self.drivers_of(data)
        matched = object.__new__(SiteData)
        vars(matched).update(
            vars(data),
            xM=self.covariates_of(data),
            xP=xP,
            covariates=self.covariates,
            categories=self.categories,
            date_origins=self.date_origins,
        )
        return matched

    def drivers_of(self, data: SiteData) -> dict[str, SiteArray]:
        """Those of in-memory `data` that the model reads, with the training data's date origins."""
        absent = [name for name in self.drivers if name not in data.xP]
        if absent:
            raise ValueError(f"The data lack the driver(s) {listing(absent)}. Add them to xP.")
        return {name: self._driver(name, data) for name in self.drivers}

    def _driver(self, name: str, data: SiteData) -> SiteArray:
        values = data.xP[name]
        if values.ndim - 1 != self.drivers[name]:
            raise ValueError(
                f"Driver {name!r} has shape {values.shape}, but had {self.drivers[name] + 1} "
                "axes in the training data. Give it the same axes, with sites first."
            )
        ours, theirs = self.date_origins.get(name), data.date_origins.get(name)
        if ours and theirs and ours != theirs:
            return values + (np.datetime64(theirs) - np.datetime64(ours)) / np.timedelta64(1, "D")
        if theirs and not ours:
            raise ValueError(
                f"Driver {name!r} holds dates, but held plain numbers in the training data. "
                "Convert it to those numbers, or refit with dates."
            )
        return values

    def for_network(self, data: SiteData) -> SiteData:
        """`data` for work that does not run the process model: stand-ins replace the drivers."""
        return without_series(data, {k: np.zeros((1,) * (1 + n)) for k, n in self.drivers.items()})

    def covariates_of(self, data: SiteData) -> Any:
        """Those of in-memory `data`, in the training data's columns."""
        if self.n_covariate == 0:
            return None
        if self.covariates is None or data.covariates in (None, self.covariates):
            if data.n_covariate != self.n_covariate:
                names = f" ({listing(self.covariates)})" if self.covariates else ""
                raise ValueError(
                    f"The data have {data.n_covariate} covariate(s), but the network takes "
                    f"{self.n_covariate}{names}. Give xM as (site, covariate)."
                )
            return data.xM
        assert data.covariates is not None
        xp = namespace(data.xM)
        columns = {name: data.xM[:, j] for j, name in enumerate(data.covariates)}
        for name, levels in self.categories.items():
            given = data.categories.get(name, ())
            present: dict[str, Any] = {}
            for level, fitted in zip(given, spelt_as(levels, given), strict=True):
                present[fitted] = present.get(fitted, 0) + columns[f"{name}={level}"]
            if new := [k for k in present if k not in levels and (present[k] > 0).any()]:
                raise ValueError(
                    f"Covariate {name!r} has the level(s) {listing(new)}, which the training "
                    f"sites did not. Recode them as one of {listing(levels)}, or refit with them."
                )
            if not present and name in columns:
                if xp is not np or not np.isnan(columns[name]).all():
                    raise ValueError(
                        f"Covariate {name!r} is a number here, but had the levels "
                        f"{listing(levels)} in the training data. Pass categorical=[{name!r}]."
                    )
                present = {"": columns[name]}  # missing at every site, so it has no levels
            if present:
                zeros = 0 * next(iter(present.values()))  # keeps NaN where the level is missing
                columns |= {f"{name}={k}": present.get(k, zeros) for k in levels}
        if absent := [name for name in self.covariates if name not in columns]:
            raise ValueError(
                f"The data lack the covariate(s) {listing(absent)}; they have "
                f"{listing(data.covariates)}. Add or rename the columns."
            )
        return xp.stack([columns[name] for name in self.covariates], axis=1)


def spelt_as(fitted: Iterable[str], given: Iterable[str]) -> list[str]:
    """The `given` levels, as the fitted ones that differ from them only in case and spacing."""
    spellings: dict[str, list[str]] = {}
    for level in fitted:
        spellings.setdefault(fold(level), []).append(level)

    def matched(level: str) -> str:
        alike = spellings.get(fold(level), [])
        return alike[0] if len(alike) == 1 else level

    return [matched(level) for level in given]


def without_series(data: SiteData, xP: dict[str, np.ndarray] | None = None) -> SiteData:
    """With these drivers and no observations. Unlike `replace`, this copies and checks nothing."""
    bare = object.__new__(SiteData)
    vars(bare).update(vars(data), xP=xP or {}, date_origins={})
    vars(bare).update(dict.fromkeys(("y_o", "y_sd", "y_unc", "obs_labels")))
    return bare


def covariate_blocks(data: SiteData) -> Iterator[tuple[slice, SiteData]]:
    """Some sites at a time, in memory and without their drivers and observations."""
    bare = without_series(data)
    for start in range(0, data.n_site, _SITES_PER_READ):
        part = slice(start, start + _SITES_PER_READ)
        yield part, bare.load(part)


def schema_of(data: SiteData) -> Schema:
    """Describe training data."""
    constant = {}
    for name, unc in streams_of(data.y_unc).items():
        if isinstance(unc, np.ndarray) and unc.ndim == 2:
            values = unc[:1] if unc.strides[0] == 0 else unc
            values = values[np.isfinite(values)]
            if values.size and (values == values[0]).all():
                constant[name] = float(values[0])
    return Schema(
        n_covariate=data.n_covariate,
        covariates=data.covariates,
        categories=data.categories,
        drivers={name: a.ndim - 1 for name, a in data.xP.items()},
        date_origins=data.date_origins,
        streams=tuple(data.y_o) if isinstance(data.y_o, dict) else None,
        y_unc=constant,
    )


def covariate_moments(
    data: SiteData,
) -> tuple[Float[np.ndarray, " covariate"], Float[np.ndarray, " covariate"]]:
    """Each covariate's mean and sd. A 0/1 category, or a constant up to rounding, gets sd 1.

    Wild values are left out, with a warning. One would squeeze all others into a single point.
    """
    if data.xM is None:
        return np.zeros(0), np.ones(0)
    only = without_series(data).replace(impute=True)
    count, mean, squares = np.zeros((3, data.n_covariate))
    bulk = Bulk.of(only.load(site_sample(data.n_site, _SITES_FOR_BULK)).xM)
    wild: dict[int, list[object]] = {}
    for _, some in covariate_blocks(only):
        x = some.xM.astype(np.float64)
        outside = ~bulk.holds(x)
        for j in np.flatnonzero(outside.any(axis=0)).tolist():
            wild.setdefault(j, []).extend(some.site_ids[outside[:, j]].tolist())
        x[outside] = np.nan
        n = (~np.isnan(x)).sum(axis=0)
        centre = np.nansum(x, axis=0) / np.maximum(n, 1)
        centre += np.nansum(x - centre, axis=0) / np.maximum(n, 1)  # undoes the sum's rounding
        share = n / np.maximum(count + n, 1)
        squares += np.nansum((x - centre) ** 2, axis=0) + (centre - mean) ** 2 * count * share
        mean += (centre - mean) * share
        count += n
    if not count.all():
        empty = [data.covariates[j] if data.covariates else j for j in np.flatnonzero(count == 0)]
        raise ValueError(f"Covariate(s) {listing(empty)} are missing at every site. Remove them.")
    for j, ids in wild.items():
        name = data.covariates[j] if data.covariates else f"xM[{j}]"
        warn(
            f"At the site(s) {listing(ids)} the covariate {name!r} lies far from all its other "
            "values. Check its unit there, and codes for missing values. If it spans orders of "
            "magnitude, give its logarithm.",
            DataWarning,
        )
    sd = np.sqrt(np.maximum(squares, 0) / count)
    levels = {f"{name}={k}" for name, ks in data.categories.items() for k in ks}
    unscaled = np.array([name in levels for name in data.covariates or [None] * len(sd)], bool)
    for j in np.flatnonzero(sd <= _SINGLE_ROUNDING * np.abs(mean)).tolist():
        # Precise values far from zero, such as coordinates, differ in many ways; roundings in few.
        few = len(np.unique(only.load(slice(_SITES_PER_READ)).xM[:, j])) <= _FEW_VALUES
        unscaled[j] |= (few and sd[j] < 1) or sd[j] <= _DOUBLE_ROUNDING * abs(mean[j])
    return mean, np.where(unscaled, 1.0, sd)
