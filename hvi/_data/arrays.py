"""Turning what users pass to `SiteData` into checked arrays with sites first."""

import datetime as dt
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Shaped
from numpy.typing import ArrayLike

from hvi._data.lazy import LazyRows, Positions, converted, is_on_disk
from hvi._data.zones import in_utc
from hvi._errors import listing
from hvi._jax.arrays import namespace
from hvi._types import Array, Indices, PyTree

SINGLE = "y"  # the stream's name where y_o is one array
# Near the present, so that float32 days stay finer than a minute and a half from 1956 to 2043.
DEFAULT_ORIGIN = "2000-01-01"
_MISSING = ("NoneType", "NAType", "MaskedConstant")

SiteArray: TypeAlias = Shaped[Array | LazyRows, "site ..."]
SiteMatrix: TypeAlias = Shaped[Array | LazyRows, "site column"]
Streams: TypeAlias = SiteArray | Mapping[str, SiteArray] | None
StreamsLike: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | None  # before they are checked
Ids: TypeAlias = Shaped[np.ndarray, " site"]
Origin: TypeAlias = str | dt.date | np.datetime64 | None


def is_frame(value: object) -> bool:
    """Whether `value` is a DataFrame, of any library."""
    return hasattr(type(value), "columns")


def with_names(xM: ArrayLike | None) -> tuple[Any, tuple[str, ...] | None]:
    """Covariates, and the names of their columns if they are a DataFrame."""
    if not is_frame(xM):
        return xM, None
    from hvi._data.readers.frames import as_pandas

    frame = as_pandas(xM)
    return frame, tuple(map(str, frame.columns))


def _meant(name: str, value: Any, keep_integers: bool = False) -> Any:
    """`value` as its own library means it: unpacked, and with NaN where it is masked."""
    if isinstance(value, np.ma.MaskedArray):
        missing, numeric = np.ma.getmaskarray(value), value.dtype.kind in "biuf"
        return np.where(missing, np.nan, value.data.astype(float if numeric else object))
    if is_frame(value):
        return with_names(value)[0]
    library = type(value).__module__.partition(".")[0]
    if library in ("xarray", "netCDF4", "h5netcdf", "h5py", "zarr") and hasattr(value, "shape"):
        from hvi._data.readers.netcdf import values_of

        return values_of(library, name, value, keep_integers)
    return value


def as_array(name: str, value: Any, keep_integers: bool = False) -> Any:
    """A read-only numeric copy of `value`. Traced and on-disk arrays are left where they are.

    A file's integers become floats so that they can be missing, unless `keep_integers` is set.
    """
    value = _meant(name, value, keep_integers)
    if isinstance(value, LazyRows | jax.core.Tracer):
        return value
    if isinstance(value, list | tuple):
        kinds = {type(leaf): leaf for leaf in jax.tree.leaves(value)}
        if any(kind is not np.ndarray and not np.isscalar(a) for kind, a in kinds.items()):
            value = jax.tree.map(partial(_meant, name), value)
        if namespace(*kinds.values()) is jnp:
            return jnp.asarray(value)
    if is_on_disk(value) and value.shape and value.shape[0] > 1:
        return LazyRows(value)
    try:
        array = np.array(value)
        if array.dtype.kind == "O":
            missing = [type(x).__name__ in _MISSING for x in array.flat]
            array = np.where(np.reshape(missing, array.shape), np.nan, array).astype(float)
        elif array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        numeric = array.dtype.kind in "biuf"
    except (TypeError, ValueError):
        numeric = False
    if not numeric:
        raise ValueError(
            f"{name} is not a rectangular array of numbers. Pad ragged sites with NaN, or use "
            "SiteData.from_tables, which also converts text categories and dates."
        )
    array.flags.writeable = False
    return array


def streams_of(value: PyTree) -> dict[str, Any]:
    """Observations, or anything shaped like them, as a dict of streams."""
    if value is None:
        return {}
    return dict(value) if isinstance(value, Mapping) else {SINGLE: value}


def count_sites(
    per_site: Mapping[str, SiteArray], drivers: Mapping[str, SiteArray], n_ids: int | None
) -> int:
    """The number of sites that all arrays agree on. A driver may have one row for all."""
    shapes = {name: a.shape for name, a in per_site.items()}
    shapes |= {f"xP[{name!r}]": a.shape for name, a in drivers.items() if a.shape[0] != 1}
    if n_ids is not None:
        shapes["site_ids"] = (n_ids,)
    lengths = {shape[0] for shape in shapes.values()}
    if lengths == {0}:
        raise ValueError("The data have no sites. Give at least one.")
    if len(lengths) <= 1:
        return max(lengths, default=1)
    if any(all(n in (s[0], s[-1]) for s in shapes.values()) for n in _last_axes(shapes)):
        remedy = "Some seem to have sites last, as in Julia: transpose those (.T)."
    else:
        remedy = "Give each one row per site. A driver shared by all sites takes one row: x[None]."
    described = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    raise ValueError(
        f"Arrays must have sites first, but their first axes differ: {described}. {remedy}"
    )


def _last_axes(shapes: Mapping[str, tuple[int, ...]]) -> set[int]:
    """Lengths that could be the number of sites, if some arrays were transposed."""
    flat = {s[0] for s in shapes.values() if len(s) == 1}
    last = {s[-1] for s in shapes.values() if len(s) > 1}
    return {n for n in last if not flat or all(n >= s[0] for s in shapes.values())}


def _broadcast_to_stream(name: str, value: ArrayLike, y: SiteMatrix, free_form: bool) -> SiteArray:
    """Broadcast a `y_sd` or `y_unc` to its stream. `free_form` allows any sites-first shape."""
    array = as_array(name, value)
    n_site, n_obs = y.shape
    if array.shape == y.shape:
        return array
    if isinstance(array, LazyRows) and array.ndim <= 2:
        array = np.asarray(array)
    if array.ndim == 1 and array.shape[0] == n_site > 1:
        if n_site == n_obs:
            raise ValueError(
                f"{name} has {n_site} values, which could be one per site or one per observation. "
                f"Pass {name}[:, None] for the first, or {name}[None, :] for the second."
            )
        array = array[:, None]
    if array.ndim <= 2 and all(
        have in (1, want) for have, want in zip(array.shape[::-1], y.shape[::-1], strict=False)
    ):
        return namespace(array).broadcast_to(array, y.shape)
    if array.shape == y.shape[::-1]:
        raise ValueError(f"{name} {array.shape} has sites last, as in Julia: transpose it (.T).")
    if free_form and array.ndim > 1 and array.shape[0] == n_site:
        return array
    if free_form and array.ndim > 1 and array.shape[0] == 1:
        return namespace(array).broadcast_to(array, (n_site, *array.shape[1:]))
    raise ValueError(
        f"{name} has shape {array.shape}, which does not fit the observations {y.shape}. "
        "Give a number, one value per site, or one per observation."
    )


def refuse_sites(
    bad: Bool[Array, "site ..."] | np.bool_, ids: Ids, cause: str, remedy: str
) -> None:
    """Raise if the sites-first mask `bad` is set anywhere, naming the sites and a position."""
    if not isinstance(bad, np.ndarray) or not bad.any():
        return
    sites = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
    first = f" (first at position {int(np.argwhere(bad[sites[0]])[0, 0])})" if bad.ndim > 1 else ""
    where = f"site(s) {listing(ids[sites].tolist())}" if len(bad) == len(ids) else "every site"
    raise ValueError(f"{cause} at {where}{first}. {remedy}")


def as_ids(site_ids: ArrayLike) -> Ids:
    """Site ids as an array of distinct numbers or texts."""
    if isinstance(site_ids, jax.core.Tracer):
        raise TypeError("site_ids cannot be traced. Leave them out inside jit, or pass constants.")
    if np.ma.is_masked(site_ids):
        position = np.ma.getmaskarray(np.ma.asarray(site_ids)).argmax()
        raise ValueError(f"site_ids is masked at position {position}. Give it an id.")
    ids = np.array(site_ids)
    if ids.dtype.kind == "O":
        ids = np.array(ids.tolist())
        ids = ids.astype(str) if ids.dtype.kind == "O" else ids
    if ids.ndim != 1:
        raise ValueError(f"site_ids must hold one id per site, but has shape {ids.shape}.")
    if ids.dtype.kind == "f" and np.isnan(ids).any():
        raise ValueError(f"site_ids is NaN at position {np.isnan(ids).argmax()}. Give it an id.")
    ordered = np.sort(ids)
    if (same := ordered[1:] == ordered[:-1]).any():
        repeated = listing(np.unique(ordered[1:][same]).tolist())
        raise ValueError(f"site_ids repeats {repeated}. Give each site its own id.")
    ids.flags.writeable = False
    return ids


def as_positions(name: str, indices: Indices, n_site: int) -> Positions:
    """Positions, from a slice, a mask, or one or more ints."""
    index = indices if isinstance(indices, slice) else np.atleast_1d(np.asarray(indices))
    if isinstance(index, np.ndarray) and index.size:
        if index.ndim != 1 or index.dtype.kind not in "biu":
            raise ValueError(
                f"{name} must be positions, a mask or a slice. To pick by id, pass "
                "np.isin(data.site_ids, ids)."
            )
        if index.dtype.kind == "b":
            fits = len(index) == n_site
        else:
            fits = -n_site <= int(index.min()) and int(index.max()) < n_site
        if not fits:
            raise ValueError(f"{name} does not fit {n_site} sites. Use 0 to {n_site - 1}.")
    if isinstance(index, slice):
        positions = np.arange(*index.indices(n_site))
    else:
        positions = np.flatnonzero(index) if index.dtype.kind == "b" else index.astype(np.int64)
    if not len(positions):
        raise ValueError(f"{name} selects no site. Select at least one.")
    return positions % n_site


def per_stream(value: PyTree, fn: Callable[[str, Any], Any]) -> PyTree:
    """Apply `fn(suffix for messages, array)` to one array or to each stream of a dict."""
    if isinstance(value, Mapping):
        return {name: fn(f"[{name!r}]", a) for name, a in value.items()}
    return None if value is None else fn("", value)


def as_matrix(name: str, value: ArrayLike, layout: str) -> SiteMatrix:
    """A 2-D array with sites first. One value a site becomes a column."""
    array = as_array(name, value)
    if array.ndim == 1:
        return (np.asarray(array) if isinstance(array, LazyRows) else array)[:, None]
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}. Reshape it to {layout}.")
    return array


def covariate_names(names: Sequence[str] | None, xM: SiteMatrix | None) -> tuple[str, ...] | None:
    """One distinct name for each column of `xM`, or None."""
    if names is None:
        return None
    columns = (names,) if isinstance(names, str) else tuple(str(name) for name in names)
    if len(set(columns)) != len(columns) or len(columns) != (0 if xM is None else xM.shape[1]):
        raise ValueError(f"Give one distinct name per column of xM, not {listing(columns)}.")
    return columns


def _labels(value: Any) -> Shaped[np.ndarray, "*shape"]:
    """A copy of labels, with NaT, "" or NaN for the masked ones."""
    nested = isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value))
    labels = np.ma.stack(value) if nested else value
    if not np.ma.is_masked(labels):
        return np.array(value)
    blanks: dict[str, Any] = {
        "M": np.datetime64("NaT", "D"),
        "m": np.timedelta64("NaT", "D"),
        "U": "",
    }
    return np.where(labels.mask, blanks.get(labels.dtype.kind, np.nan), labels.data)


def checked_labels(labels: StreamsLike, y_o: Streams, n_site: int) -> Streams:
    """Labels of the obs axis: a dict by stream if `y_o` is one, and else as given."""

    def checked(suffix: str, value: ArrayLike) -> SiteArray:
        array = value if isinstance(value, LazyRows) else _labels(value)
        if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[0] != n_site):
            raise ValueError(f"obs_labels{suffix} must be (obs,) or (site, obs): {array.shape}.")
        return array

    arrays = per_stream(labels, checked)
    if isinstance(y_o, dict) and arrays is not None and not isinstance(arrays, dict):
        arrays = dict.fromkeys(y_o, arrays)
    if y_o is not None and (unknown := [k for k in streams_of(arrays) if k not in streams_of(y_o)]):
        raise ValueError(f"obs_labels names {listing(unknown)}, which y_o does not have.")
    for name, y in streams_of(y_o).items():
        if name in streams_of(arrays) and streams_of(arrays)[name].shape[-1] != y.shape[1]:
            raise ValueError(f"Give one obs label for each of the {y.shape[1]} observations.")
    return arrays


def log_variance(sd: SiteArray) -> Any:
    """The default likelihood's `y_unc` for a standard deviation."""
    if isinstance(sd, LazyRows):
        return converted(sd, log_variance, np.log(np.ones(1, sd.dtype)).dtype)
    with np.errstate(all="ignore"):
        if isinstance(sd, np.ndarray) and sd.strides[0] == 0:
            return np.broadcast_to(2 * np.log(sd[:1]), sd.shape)
        return 2 * namespace(sd).log(sd)


def _by_site(name: str, value: ArrayLike, n_site: int) -> SiteArray:
    array = as_array(name, value)
    if array.ndim < 2:
        array = np.asarray(array) if isinstance(array, LazyRows) else array
        array = array.reshape((-1, 1) if array.size == n_site else (1, -1))
    if array.shape[0] not in (1, n_site):
        raise ValueError(f"{name} has shape {array.shape}. Give it one row, or one per site.")
    if isinstance(array, LazyRows):
        return array
    return namespace(array).broadcast_to(array, (n_site, *array.shape[1:]))


def uncertainty(
    y_o: Streams, y_sd: StreamsLike, y_unc: StreamsLike, n_site: int
) -> tuple[Streams, Streams]:
    """`y_sd` and `y_unc`, each shaped like the observations where it can be."""
    if y_sd is not None and y_unc is not None:
        raise ValueError("Give y_sd or y_unc, not both: y_unc is derived from y_sd.")
    name, noise = ("y_unc", y_unc) if y_sd is None else ("y_sd", y_sd)
    if noise is None:
        return None, None
    if name == "y_sd" and np.isscalar(noise) and not as_array(name, noise) > 0:
        raise ValueError(f"y_sd must be positive, got {noise!s}. Give a standard deviation.")
    shaped: Streams
    if y_o is None:
        # Without observations the length of the obs axis is known only once f has run.
        shaped = per_stream(noise, lambda suffix, a: _by_site(name + suffix, a, n_site))
    elif isinstance(y_o, Mapping):
        by_stream = noise if isinstance(noise, Mapping) else dict.fromkeys(y_o, noise)
        if unknown := [k for k in by_stream if k not in y_o]:
            raise ValueError(f"{name} names {listing(unknown)}; the streams are {listing(y_o)}.")
        shaped = {
            k: _broadcast_to_stream(f"{name}[{k!r}]", a, y_o[k], name == "y_unc")
            for k, a in by_stream.items()
        }
    elif isinstance(noise, Mapping):
        raise ValueError(f"{name} is a dict but y_o is one array. Make both dicts, or neither.")
    else:
        shaped = _broadcast_to_stream(name, noise, y_o, name == "y_unc")
    if name == "y_unc":
        return None, shaped
    return shaped, per_stream(shaped, lambda _, sd: log_variance(sd))


def compact(_: str, array: SiteArray) -> SiteArray:
    """Undo the broadcasting of a `y_sd` or `y_unc`, so that it can fit other observations."""
    if not isinstance(array, np.ndarray):
        return array
    return array[tuple(slice(None if step else 1) for step in array.strides[:2])]


def checked_categories(
    categories: Mapping[str, Sequence[str]] | None, covariates: Sequence[str] | None
) -> dict[str, tuple[str, ...]]:
    """Each categorical covariate's levels, all of which must have a column."""
    checked = {name: tuple(map(str, levels)) for name, levels in (categories or {}).items()}
    columns = [f"{name}={level}" for name, levels in checked.items() for level in levels]
    if absent := [column for column in columns if column not in (covariates or ())]:
        raise ValueError(f"categories needs the 0/1 column(s) {listing(absent)} in covariates.")
    return checked


def by_name(argument: str, value: Mapping[str, ArrayLike] | None, example: str) -> dict[str, Any]:
    """A dict of arrays, or the columns of a DataFrame."""
    if is_frame(value):
        value = dict(with_names(cast(ArrayLike, value))[0].items())
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{argument} must map names to one value a site, such as {example}.")
    return {str(name): array for name, array in (value or {}).items()}


def one_per_site(name: str, values: np.ndarray, n_site: int) -> Shaped[np.ndarray, " site"]:
    """`values`, made read-only, if they are (site,)."""
    if values.shape != (n_site,):
        raise ValueError(
            f"{name} has shape {values.shape}. Give one value for each of the {n_site} sites."
        )
    values.flags.writeable = False
    return values


def checked_groups(groups: Mapping[str, ArrayLike] | None, n_site: int) -> dict[str, np.ndarray]:
    """Each grouping's labels as texts (site,), with "" for a site that is in no group."""
    checked = {}
    for name, value in by_name("groups", groups, '{"region": labels}').items():
        from hvi._data.readers.cells import as_texts  # which loads pandas

        # As objects, or a gap would become the label "nan", and round whole numbers beside it.
        labels: np.ma.MaskedArray = np.ma.array(
            value, None if isinstance(value, np.ndarray) else object
        )
        texts = np.where(np.ma.getmaskarray(labels), "", as_texts(labels.data))
        checked[name] = one_per_site(f"groups[{name!r}]", texts.astype(str), n_site)
    return checked


def group_numbers(labels: Shaped[np.ndarray, " site"]) -> Int[np.ndarray, " site"]:
    """Each site's group, counted from 0 without gaps. A site that is in no group is alone."""
    codes = np.unique(labels, return_inverse=True)[1]
    codes = np.where(labels == "", -1 - np.arange(len(labels)), codes)
    return np.unique(codes, return_inverse=True)[1]


def checked_origins(
    origins: Mapping[str, str] | None, drivers: Mapping[str, SiteArray]
) -> dict[str, str]:
    """Each date driver's origin as ISO text."""
    if absent := [name for name in origins or {} if name not in drivers]:
        raise ValueError(f"date_origins names {listing(absent)}; the drivers are {list(drivers)}.")
    return {name: as_origin(origin) for name, origin in (origins or {}).items()}


def as_origin(origin: Origin) -> str:
    """A `date_origin` as ISO text."""
    try:
        moment = dt.datetime.fromisoformat(str(DEFAULT_ORIGIN if origin is None else origin))
    except ValueError:
        raise ValueError(
            f"date_origin must be an ISO date such as '2020-01-31', got {origin!r}."
        ) from None
    return in_utc(moment).isoformat().removesuffix("T00:00:00")


def lookup(known: Ids, asked: Ids) -> tuple[Int[np.ndarray, " site"], Bool[np.ndarray, " site"]]:
    """Where each id that is asked for lies among the known ones, and whether it is there."""
    if (known.dtype.kind in "iuf") != (asked.dtype.kind in "iuf"):
        known, asked = known.astype(str), asked.astype(str)
    order = np.argsort(known)
    at = order[np.minimum(np.searchsorted(known, asked, sorter=order), len(known) - 1)]
    return at, known[at] == asked
