"""Putting the chunks of a prediction together, with no second copy of the whole."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import Axes, Place, fetch
from hvi._predict.outputs import Outputs

_ALIGNMENT = 64  # a CPU device takes over such an array as it is


def by_site(found: Outputs) -> Outputs:
    """The results that have a site axis."""
    return found._replace(theta_P=None)


def result_axes(place: Place, n_lead: int, n_site: int) -> Axes:
    """How (lead, site, ...) lies: split if that comes out even and this process sees it all."""
    even = n_lead % place.parts("particles") == 0 and n_site % place.parts("sites") == 0
    return Axes(particles=0, sites=1) if even and not place.spans_hosts else Axes()


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def joined_on_host(
    parts: Iterable[tuple[slice, Outputs]], place: Place, n_lead: int, n_site: int
) -> Outputs:
    """Collect padded chunks in main memory, and move the whole to `place`."""
    whole: Any = None
    for part, found in parts:
        found = fetch(found)
        if whole is None:
            theta_P = found.theta_P[:n_lead]
            whole = jax.tree.map(
                lambda a: _aligned((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(found)
            )
        for into, a in zip(jax.tree.leaves(whole), jax.tree.leaves(by_site(found)), strict=True):
            into[:, part] = a[:n_lead, : part.stop - part.start]
    return place.put(whole, result_axes(place, n_lead, n_site))._replace(theta_P=place.put(theta_P))


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _begun(found: Outputs, n_lead: int, n_site: int) -> Outputs:
    empty = jax.tree.map(
        lambda a: jnp.zeros((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(found)
    )
    return empty._replace(theta_P=found.theta_P[:n_lead])


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _written(whole: Outputs, found: Outputs, start: Any, count: int) -> Outputs:
    def write(into: Any, a: Any) -> Any:
        return jax.lax.dynamic_update_slice_in_dim(into, a[: len(into), :count], start, axis=1)

    return jax.tree.map(write, by_site(whole), by_site(found))._replace(theta_P=whole.theta_P)


def joined(
    parts: Iterable[tuple[slice, Outputs]], place: Place, n_lead: int, n_site: int
) -> Outputs:
    """The chunks' results for all sites, without padding, at `place`."""
    parts = iter(parts)
    part, found = next(parts)
    if found.theta_M.shape[:2] == (n_lead, part.stop) == (n_lead, n_site) and not place.spans_hosts:
        next(parts, None)  # lets the source finish
        return found
    parts = itertools.chain([(part, found)], parts)
    if place.split is not None:  # a slice of a split axis would be copied to every device
        return joined_on_host(parts, place, n_lead, n_site)
    whole = _begun(found, n_lead, n_site)
    for part, found in parts:
        start, count = np.int32(part.start), part.stop - part.start
        whole = _written(jax.block_until_ready(whole), found, start, count)
    return whole
