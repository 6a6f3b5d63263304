"""Checking and shaping each argument of `SiteData`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hvi._data.arrays import as_array, fit_uncertainty, namespace, streams_of
from hvi._data.dates import as_origin
from hvi._data.lazy import LazyRows, converted
from hvi._errors import listing


def per_stream(value: Any, fn: Callable[[str, Any], Any]) -> Any:
    """Apply `fn(suffix for messages, array)` to one array or to each stream of a dict."""
    if isinstance(value, Mapping):
        return {name: fn(f"[{name!r}]", a) for name, a in value.items()}
    return None if value is None else fn("", value)


def as_matrix(name: str, value: Any, layout: str) -> Any:
    """A 2-D array with sites first. One value a site becomes a column."""
    array = as_array(name, value)
    if array.ndim == 1:
        return (np.asarray(array) if isinstance(array, LazyRows) else array)[:, None]
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}. Reshape it to {layout}.")
    return array


def covariate_names(names: Sequence[str] | None, xM: Any) -> tuple[str, ...] | None:
    """One distinct name for each column of `xM`, or None."""
    if names is None:
        return None
    found = (names,) if isinstance(names, str) else tuple(str(name) for name in names)
    if len(set(found)) != len(found) or len(found) != (0 if xM is None else xM.shape[1]):
        raise ValueError(f"Give one distinct name per column of xM, not {listing(found)}.")
    return found


def checked_labels(labels: Any, y_o: Any, n_site: int) -> Any:
    """Labels of the obs axis: a dict by stream if `y_o` is one, and else as given."""

    def checked(suffix: str, value: Any) -> Any:
        array = value if isinstance(value, LazyRows) else np.array(value)
        if array.ndim not in (1, 2) or (array.ndim == 2 and array.shape[0] != n_site):
            raise ValueError(f"obs_labels{suffix} must be (obs,) or (site, obs): {array.shape}.")
        return array

    found = per_stream(labels, checked)
    if isinstance(y_o, dict) and found is not None and not isinstance(found, dict):
        found = dict.fromkeys(y_o, found)
    if y_o is not None and (unknown := [k for k in streams_of(found) if k not in streams_of(y_o)]):
        raise ValueError(f"obs_labels names {listing(unknown)}, which y_o does not have.")
    for name, y in streams_of(y_o).items():
        if name in streams_of(found) and streams_of(found)[name].shape[-1] != y.shape[1]:
            raise ValueError(f"Give one obs label for each of the {y.shape[1]} observations.")
    return found


def log_variance(sd: Any) -> Any:
    """The default likelihood's `y_unc` for a standard deviation."""
    if isinstance(sd, LazyRows):
        return converted(sd, log_variance, np.log(np.ones(1, sd.dtype)).dtype)
    with np.errstate(all="ignore"):
        if isinstance(sd, np.ndarray) and sd.strides[0] == 0:
            return np.broadcast_to(2 * np.log(sd[:1]), sd.shape)
        return 2 * namespace(sd).log(sd)


def _by_site(name: str, value: Any, n_site: int) -> Any:
    array = as_array(name, value)
    if array.ndim < 2:
        array = np.asarray(array) if isinstance(array, LazyRows) else array
        array = array.reshape((-1, 1) if array.size == n_site else (1, -1))
    if array.shape[0] not in (1, n_site):
        raise ValueError(f"{name} has shape {array.shape}. Give it one row, or one per site.")
    if isinstance(array, LazyRows):
        return array
    return namespace(array).broadcast_to(array, (n_site, *array.shape[1:]))


def uncertainty(y_o: Any, y_sd: Any, y_unc: Any, n_site: int) -> tuple[Any, Any]:
    """`y_sd` and `y_unc`, each shaped like the observations where it can be."""
    if y_sd is not None and y_unc is not None:
        raise ValueError("Give y_sd or y_unc, not both: y_unc is derived from y_sd.")
    name, given = ("y_unc", y_unc) if y_sd is None else ("y_sd", y_sd)
    if given is None:
        return None, None
    if name == "y_sd" and np.isscalar(given) and not as_array(name, given) > 0:
        raise ValueError(f"y_sd must be positive, got {given!s}. Give a standard deviation.")
    shaped: Any
    if y_o is None:
        # Without observations the length of the obs axis is known only once f has run.
        shaped = per_stream(given, lambda suffix, a: _by_site(name + suffix, a, n_site))
    elif isinstance(y_o, dict):
        by_stream = given if isinstance(given, Mapping) else dict.fromkeys(y_o, given)
        if unknown := [k for k in by_stream if k not in y_o]:
            raise ValueError(f"{name} names {listing(unknown)}; the streams are {listing(y_o)}.")
        shaped = {
            k: fit_uncertainty(f"{name}[{k!r}]", a, y_o[k], name == "y_unc")
            for k, a in by_stream.items()
        }
    elif isinstance(given, Mapping):
        raise ValueError(f"{name} is a dict but y_o is one array. Make both dicts, or neither.")
    else:
        shaped = fit_uncertainty(name, given, y_o, name == "y_unc")
    if name == "y_unc":
        return None, shaped
    return shaped, per_stream(shaped, lambda _, sd: log_variance(sd))


def compact(_: str, array: Any) -> Any:
    """Undo the broadcasting of a `y_sd` or `y_unc`, so that it can fit other observations."""
    if not isinstance(array, np.ndarray):
        return array
    return array[tuple(slice(None if step else 1) for step in array.strides[:2])]


def checked_categories(categories: Any, covariates: Any) -> dict[str, tuple[str, ...]]:
    """Each categorical covariate's levels, all of which must have a column."""
    found = {name: tuple(map(str, levels)) for name, levels in (categories or {}).items()}
    columns = [f"{name}={level}" for name, levels in found.items() for level in levels]
    if absent := [column for column in columns if column not in (covariates or ())]:
        raise ValueError(f"categories needs the 0/1 column(s) {listing(absent)} in covariates.")
    return found


def checked_origins(origins: Any, drivers: Mapping[str, Any]) -> dict[str, str]:
    """Each date driver's origin as ISO text."""
    if absent := [name for name in origins or {} if name not in drivers]:
        raise ValueError(f"date_origins names {listing(absent)}; the drivers are {list(drivers)}.")
    return {name: as_origin(origin) for name, origin in (origins or {}).items()}
