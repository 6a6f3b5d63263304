"""Turning what users pass into checked arrays with sites first."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.lazy import LazyRows, is_on_disk
from hvi._errors import listing

SINGLE = "y"  # the stream's name where y_o is one array


def as_array(name: str, value: Any) -> Any:
    """A read-only numeric copy of `value`. Traced and on-disk arrays are left where they are."""
    if isinstance(value, LazyRows | jax.core.Tracer):
        return value
    if isinstance(value, list | tuple) and _holds_tracer(value):
        return jnp.asarray(value)
    if is_on_disk(value) and value.shape and value.shape[0] > 1:
        return LazyRows(value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.array(value)
        if array.dtype.kind == "O":
            missing = [x is None or type(x).__name__ == "NAType" for x in array.flat]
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


def _holds_tracer(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def streams_of(value: Any) -> dict[str, Any]:
    """Observations, or anything shaped like them, as a dict of streams."""
    if value is None:
        return {}
    return dict(value) if isinstance(value, Mapping) else {SINGLE: value}


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any array is being traced, and NumPy otherwise."""
    return jnp if any(isinstance(a, jax.core.Tracer) for a in arrays) else np


def count_sites(per_site: Mapping[str, Any], drivers: Mapping[str, Any], n_ids: int | None) -> int:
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


def fit_uncertainty(name: str, value: Any, y: Any, free_form: bool) -> Any:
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


def refuse_sites(bad: Any, ids: np.ndarray, cause: str, remedy: str) -> None:
    """Raise if the sites-first mask `bad` is set anywhere, naming the sites and a position."""
    if not isinstance(bad, np.ndarray) or not bad.any():
        return
    sites = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
    first = f" (first at position {int(np.argwhere(bad[sites[0]])[0, 0])})" if bad.ndim > 1 else ""
    where = f"site(s) {listing(ids[sites].tolist())}" if len(bad) == len(ids) else "every site"
    raise ValueError(f"{cause} at {where}{first}. {remedy}")


def as_ids(site_ids: Any) -> np.ndarray:
    """Site ids as an array of distinct numbers or texts."""
    if isinstance(site_ids, jax.core.Tracer):
        raise TypeError("site_ids cannot be traced. Leave them out inside jit, or pass constants.")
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


def as_positions(name: str, indices: Any, n_site: int) -> np.ndarray:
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
        found = np.arange(*index.indices(n_site))
    else:
        found = np.flatnonzero(index) if index.dtype.kind == "b" else index.astype(np.int64)
    if not len(found):
        raise ValueError(f"{name} selects no site. Select at least one.")
    return found % n_site
