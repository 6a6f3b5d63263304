"""The domain of a fit: what its training data were like, so that new data can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from hvi._data.arrays import streams_of
from hvi._data.batch import site_sample
from hvi._data.bulk import Bulk
from hvi._data.comparing import site_blocks
from hvi._data.dates import UNEVEN
from hvi._data.schema import Schema, covariate_blocks, without_series
from hvi._data.site_data import SiteData

_REGULAR = 0.75  # the share of a regular series' steps that are its usual one; the rest are gaps
SECONDS_PER_DAY = 86_400
_SITES_FOR_COVARIANCE = 1024
_PAIRS_OF_DEVIATIONS = 64  # which give a correlation to about 0.1


class Magnitude(NamedTuple):
    """The size of a driver's values, apart from those that are zero or missing.

    Attributes:
        count: The number of values.
        sum_of_logs: Over the values, of the log of the root mean square at the value's site.
        greatest: The greatest size.
    """

    count: int = 0  # type: ignore[assignment]
    sum_of_logs: float = 0.0
    greatest: float = 0.0

    @property
    def typical(self) -> float:
        """The geometric mean of the sites' root mean squares, which a few wild sites do not set."""
        return math.exp(self.sum_of_logs / self.count) if self.count else 0.0

    def joined(self, values: Float[np.ndarray, "site ..."]) -> Magnitude:
        sizes = np.abs(values, dtype=np.float64).reshape(len(values), -1)
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        sizes = sizes[sizes.any(axis=1)]
        counts = np.count_nonzero(sizes, axis=1)
        root_mean_squares = np.linalg.norm(sizes, axis=1) / np.sqrt(counts)
        return Magnitude(
            self.count + int(counts.sum()),
            self.sum_of_logs + float(counts @ np.log(root_mean_squares)),
            max(self.greatest, float(sizes.max(initial=0))),
        )


class Series(NamedTuple):
    """What some sites' drivers are like.

    Attributes:
        magnitudes: By driver, apart from dates.
        steps: Each site's usual time step in seconds. NaN where it has no regular dates.
    """

    magnitudes: dict[str, Magnitude]
    steps: Float[np.ndarray, " site"]


@dataclass(frozen=True, eq=False)
class Domain:
    """It holds no observation, so a fit that is saved without its data can keep it.

    Attributes:
        n_site: The number of sites that it describes.
        ranges: Each covariate's least and greatest value.
        magnitudes: Those of the drivers.
        steps: The shortest and the longest time step in seconds, if most sites have a regular one.
        deviations: Made-up ones of the covariates from their means, which vary as the real ones do.
    """

    n_site: int
    ranges: Float[np.ndarray, "2 covariate"]
    magnitudes: dict[str, Magnitude] = field(default_factory=dict)
    steps: tuple[float, float] | None = None
    deviations: Float[np.ndarray, "row covariate"] | None = None


def _deviations(schema: Schema, data: SiteData) -> Float[np.ndarray, "row covariate"]:
    """Normal draws with the covariates' covariance, as random sums of some sites' deviations."""
    if not schema.n_covariate:
        return np.zeros((0, 0))
    by_id = np.argsort(data.site_ids, kind="stable")[
        site_sample(data.n_site, _SITES_FOR_COVARIANCE)
    ]
    some = without_series(data).load(by_id)
    x = np.asarray(schema.covariates_of(some), np.float64)
    known = ~np.isnan(x) & Bulk.of(x).holds(x)
    count = np.maximum(known.sum(axis=0), 1)
    x = np.where(known, x - np.sum(x, axis=0, where=known) / count, 0)
    half = np.random.default_rng(0).standard_normal((_PAIRS_OF_DEVIATIONS, len(x))) @ x
    drawn_sd = np.sqrt(np.mean(half**2, axis=0))
    half *= np.sqrt(np.sum(x**2, axis=0) / count) / np.where(drawn_sd > 0, drawn_sd, 1)
    return np.vstack([half, -half])


def domain_of(schema: Schema, data: SiteData) -> Domain:
    """That of training data. All sites are read."""
    low, high = np.full((2, schema.n_covariate), np.nan)
    for _, x in covariates_by_block(schema, data):
        low = np.fmin(low, np.fmin.reduce(x))
        high = np.fmax(high, np.fmax.reduce(x))
    magnitudes, steps = series_of(data, np.arange(data.n_site))
    regular = steps[~np.isnan(steps)]
    limits = None
    if 2 * len(regular) > len(steps):
        limits = float(regular.min()), float(regular.max())
    return Domain(data.n_site, np.stack([low, high]), magnitudes, limits, _deviations(schema, data))


def covariates_by_block(
    schema: Schema, data: SiteData
) -> Iterator[tuple[slice, Float[np.ndarray, "site covariate"]]]:
    """In the training data's columns."""
    for part, some in covariate_blocks(data) if schema.n_covariate else ():
        yield part, np.asarray(schema.covariates_of(some), np.float64)


def covariate_checksums(schema: Schema, data: SiteData) -> UInt8[np.ndarray, " site"]:
    """One byte a site: enough to notice other covariates, and too little to give them away."""
    checksums = np.zeros(data.n_site, np.uint8)
    for part, x in covariates_by_block(schema, data):
        # Single precision, so that it does not matter how the covariates were stored.
        bits = (np.nan_to_num(x).astype(np.float32) + 0).view(np.uint32).astype(np.int64)
        checksums[part] = bits @ np.arange(1, schema.n_covariate + 1) % 251  # the largest prime
    return checksums


def series_of(data: SiteData, positions: Int[np.ndarray, " site"]) -> Series:
    """That of the sites at these positions, which are read a block at a time."""
    magnitudes = {name: Magnitude() for name in data.xP if name not in data.date_origins}
    steps = np.full(len(positions), np.nan)
    for part in site_blocks(data, len(positions)) if data.xP else ():
        some = data.load(positions[part])
        for name, magnitude in magnitudes.items():
            magnitudes[name] = magnitude.joined(np.asarray(some.xP[name]))
        seconds = _seconds_of(some)
        if seconds is not None:
            steps[part] = usual_steps(seconds)
    return Series(magnitudes, steps)


def in_seconds(dates: np.ndarray) -> Float[np.ndarray, "site obs"]:
    """Dates (obs,) or (site, obs), with NaN for a missing one."""
    return (np.atleast_2d(dates).astype("M8[ms]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _seconds_of(data: SiteData) -> Float[np.ndarray, "site obs"] | None:
    """The dates of the drivers' rows, if there are any."""
    lengths = {a.shape[1] for a in data.xP.values() if a.ndim > 1}
    labels = streams_of(data.obs_labels).values()
    dated = [in_seconds(a) for a in labels if a.dtype.kind == "M" and a.shape[-1] in lengths]
    days = (np.asarray(data.xP[name], np.float64) for name in data.date_origins)
    dated += [SECONDS_PER_DAY * a for a in days if a.ndim == 2]
    return max(dated, key=lambda a: a.shape[1], default=None)


def median_steps(steps: Float[np.ndarray, "site step"]) -> Float[np.ndarray, " site"]:
    """The upper median of each site's that are not NaN."""
    middle = np.sum(~np.isnan(steps), axis=1, keepdims=True) // 2
    return np.take_along_axis(np.sort(steps, axis=1), middle, axis=1)[:, 0]


def usual_steps(seconds: Float[np.ndarray, "site obs"]) -> Float[np.ndarray, " site"]:
    """Each site's median time step; NaN where its dates are too few, or not regular."""
    steps = np.diff(seconds, axis=1, append=np.nan)
    count = np.sum(~np.isnan(steps), axis=1)
    median = median_steps(steps)[:, None]
    usual = (steps < UNEVEN * median) & (UNEVEN * steps > median)
    return np.where(usual.sum(axis=1) >= _REGULAR * count, median[:, 0], np.nan)
