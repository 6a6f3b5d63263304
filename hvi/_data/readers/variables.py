"""What the readers of tables and datasets share: names, covariates and days."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Shaped

from hvi._data.arrays import DEFAULT_ORIGIN, SINGLE, Ids, Origin, as_origin
from hvi._data.lazy import converted, first_sites
from hvi._data.rounding import rounding_loss
from hvi._errors import DataWarning, listing, require_choice, warn

_LEAP_CYCLE = 1461  # days. An origin that moves by these keeps each date's place in the year.
_MAX_LEVEL_CELLS = 250_000_000  # 2 GB of 0/1 columns

Names: TypeAlias = str | Sequence[str] | Mapping[str, str] | None
Noise: TypeAlias = str | float | Mapping[str, str | float] | None
PerSite: TypeAlias = Shaped[np.ndarray, " site"]  # numbers, dates or texts


class GroupColumn(NamedTuple):
    """The key of a table's labels in a dataset, where the same column may be a number too."""

    name: str


def is_missing(values: Shaped[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Where numbers, dates or texts are missing."""
    return values == "" if values.dtype.kind in "OU" else np.isnan(values)


def named(argument: str, value: Names) -> dict[str, str]:
    """One name, several, or a mapping from new names to names, as that mapping."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        if any(np.ndim(column) for column in value.values()):
            raise TypeError(f"{argument} takes names here, not values. Add those to the source.")
        return {name: str(column) for name, column in value.items()}
    names = [value] if isinstance(value, str) else [str(name) for name in value]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{argument} repeats {listing(repeated)}. Name each once.")
    return dict(zip(names, names, strict=True))


def _sd_by_stream(sd: Noise, streams: Mapping[str, str]) -> dict[str, str | float]:
    """The `sd` argument as a name or a number for each stream that has one."""
    if not isinstance(sd, Mapping):
        by_stream = {} if sd is None else dict.fromkeys(streams or [SINGLE], sd)
    elif streams and (unknown := [name for name in sd if name not in streams]):
        raise ValueError(f"sd names {listing(unknown)}, but the streams are {listing(streams)}.")
    else:
        by_stream = dict(sd)
    if any(np.ndim(value) or value is None for value in by_stream.values()):
        raise ValueError("sd must be a name, a number, or a dict of these by stream.")
    return by_stream


class Request:
    """The arguments that `from_tables` and `from_xarray` share, checked and as dicts by name."""

    def __init__(
        self,
        covariates: Names,
        drivers: Names,
        observed: Names,
        sd: Noise,
        obs_labels: str | None,
        categorical: Names,
        missing_covariates: str,
        impute: bool,
        date_origin: Origin,
        groups: Names,
        coords: Names,
    ) -> None:
        self.groups, self.coords = named("groups", groups), named("coords", coords)
        self.covariates, self.drivers = named("covariates", covariates), named("drivers", drivers)
        self.streams, self.obs_labels = named("observed", observed), obs_labels
        self.sds = _sd_by_stream(sd, self.streams)
        self.categorical = list(named("categorical", categorical))
        self.missing_covariates, self.impute = missing_covariates, impute
        self.origin = None if date_origin is None else as_origin(date_origin)
        self._single = isinstance(observed, str) or not (self.streams or isinstance(sd, Mapping))
        require_choice("missing_covariates", missing_covariates, ("error", "drop"))
        if impute and missing_covariates == "drop":
            raise ValueError('Pass impute=True or missing_covariates="drop", not both.')
        known = (*self.covariates, *self.covariates.values())
        if unknown := [name for name in self.categorical if name not in known]:
            raise ValueError(f"categorical names {listing(unknown)}. Add them to covariates too.")

    @property
    def per_site(self) -> list[str]:
        """The columns that have one value a site."""
        return [*self.covariates.values(), *self.groups.values(), *self.coords.values()]

    def shaped(self, by_stream: dict[str, Any]) -> Any:
        """One array where one stream was named, and otherwise the dict. None if it is empty."""
        return next(iter(by_stream.values()), None) if self._single else by_stream or None

    def sites_to_keep(
        self, columns: Mapping[str, PerSite], ids: Ids, where: str = ""
    ) -> Bool[np.ndarray, " site"]:
        """Apply the policy for missing covariates. `where` places the first gap."""
        gaps = {name: gap for name, a in columns.items() if (gap := is_missing(a)).any()}
        if self.impute or not gaps:
            return np.ones(len(ids), bool)
        keep = ~np.any(list(gaps.values()), axis=0)
        detail = "; ".join(f"{k!r} at {listing(ids[gap].tolist(), 5)}" for k, gap in gaps.items())
        cause = f"{(~keep).sum():,} of {len(ids):,} sites lack covariates{where}: {detail}."
        if not keep.any():
            raise ValueError(
                f"{cause} Fill them in, leave those covariates out, or pass impute=True."
            )
        if self.missing_covariates == "error":
            raise ValueError(
                f'{cause} Fill them in, or pass missing_covariates="drop" to leave those sites '
                "out, or impute=True to use the training sites' mean."
            )
        warn(f"{cause} These sites are left out.", DataWarning)
        return keep


def encode(columns: Mapping[str, PerSite]) -> dict[str, Any]:
    """`xM`, `covariates` and `categories`. Texts become one 0/1 column for each level."""
    if not columns:
        return {"xM": None}
    blocks, names, categories = [], [], {}
    for name, values in columns.items():
        if values.dtype.kind in "OU":
            values = values.astype(str)
            levels = np.unique(values[values != ""])
            if len(levels) * len(values) > _MAX_LEVEL_CELLS:
                raise ValueError(
                    f"Covariate {name!r} has {len(levels):,} levels at {len(values):,} sites, "
                    f"past the limit of {_MAX_LEVEL_CELLS:,} cells. Merge levels or leave it out."
                )
            if len(levels):
                categories[name] = tuple(levels.tolist())
                names += [f"{name}={level}" for level in categories[name]]
                blocks.append(np.where((values == "")[:, None], np.nan, values[:, None] == levels))
                continue
            values = np.full(len(values), np.nan)
        names.append(name)
        blocks.append(as_days(values, DEFAULT_ORIGIN) if values.dtype.kind in "Mm" else values)
    return {"xM": np.column_stack(blocks), "covariates": names, "categories": categories}


def as_days(values: Shaped[np.ndarray, "*shape"], origin: str) -> Float[np.ndarray, "*shape"]:
    """Dates as days since `origin`, and durations as days. NaT becomes NaN."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]") - np.datetime64(origin)
    return np.asarray(values / np.timedelta64(1, "D"))


def with_days(drivers: Mapping[str, Any], origin: str | None) -> dict[str, Any]:
    """`xP` and `date_origins`. Dates become days since `origin`, and durations days."""
    dated = {name: values for name, values in drivers.items() if values.dtype.kind == "M"}
    origin = origin or _origin_for([first_sites(values) for values in dated.values()])
    in_days = partial(as_days, origin=origin)
    xP = {
        name: converted(values, in_days, np.float64) if values.dtype.kind in "Mm" else values
        for name, values in drivers.items()
    }
    return {"xP": xP, "date_origins": dict.fromkeys(dated, origin)}


def _origin_for(drivers: Sequence[Shaped[np.ndarray, "site ..."]]) -> str:
    """The default origin, or one nearer the dates if float32 would spoil their steps."""

    def spoilt_by(origin: str) -> list[np.ndarray]:
        return [dates for dates in drivers if rounding_loss(as_days(dates, origin), np.float32)]

    spoilt = spoilt_by(DEFAULT_ORIGIN)
    if not spoilt:
        return DEFAULT_ORIGIN
    days = as_days(spoilt[0], DEFAULT_ORIGIN)
    middle = (np.nanmin(days) + np.nanmax(days)) / 2
    start = np.datetime64(DEFAULT_ORIGIN)
    leap_year = str(start + np.timedelta64(_LEAP_CYCLE * round(middle / _LEAP_CYCLE), "D"))
    midnight = str(start + np.timedelta64(int(np.floor(middle)), "D"))
    if not spoilt_by(leap_year) or spoilt_by(midnight):
        return leap_year
    warn(
        f"Date drivers count days from {midnight}, since float32 would spoil their short steps "
        f"from the start of a year. To confirm that, pass date_origin={midnight!r}.",
        DataWarning,
    )
    return midnight
