"""Putting the chunks of a prediction together, with no second copy of the whole."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.placement import Axes, Place, fetch
from hvi._predict.outputs import Results
from hvi._types import Array, Count

_ALIGNMENT = 64  # a CPU device takes over such an array as it is


def by_site(results: Results) -> Results:
    """The results that have a site axis."""
    return results._replace(theta_P=None)


def result_axes(place: Place, n_lead: int, n_site: int) -> Axes:
    """How (lead, site, ...) lies: split if that comes out even and this process sees it all."""
    even = n_lead % place.parts("particles") == 0 and n_site % place.parts("sites") == 0
    return Axes(particles=0, sites=1) if even and not place.spans_hosts else Axes()


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def joined_on_host(
    parts: Iterable[tuple[slice, Results]], place: Place, n_lead: int, n_site: int
) -> Results:
    """Collect padded chunks in main memory, and move the whole to `place`."""
    whole: Any = None
    for part, results in parts:
        results = fetch(results)
        if whole is None:
            theta_P = results.theta_P[:n_lead]
            whole = jax.tree.map(
                lambda a: _aligned((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(results)
            )
        for into, a in zip(jax.tree.leaves(whole), jax.tree.leaves(by_site(results)), strict=True):
            into[:, part] = a[:n_lead, : part.stop - part.start]
    return place.put(whole, result_axes(place, n_lead, n_site))._replace(theta_P=place.put(theta_P))


@functools.partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _begun(results: Results, n_lead: int, n_site: int) -> Results:
    empty = jax.tree.map(
        lambda a: jnp.zeros((n_lead, n_site, *a.shape[2:]), a.dtype), by_site(results)
    )
    return empty._replace(theta_P=results.theta_P[:n_lead])


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _written(whole: Results, results: Results, start: Count, count: int) -> Results:
    def write(into: Array, a: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(into, a[: len(into), :count], start, axis=1)

    return jax.tree.map(write, by_site(whole), by_site(results))._replace(theta_P=whole.theta_P)


def joined(
    parts: Iterable[tuple[slice, Results]], place: Place, n_lead: int, n_site: int
) -> Results:
    """The chunks' results for all sites, without padding, at `place`."""
    parts = iter(parts)
    part, results = next(parts)
    if (
        results.theta_M.shape[:2] == (n_lead, part.stop) == (n_lead, n_site)
        and not place.spans_hosts
    ):
        next(parts, None)  # lets the source finish
        return results
    parts = itertools.chain([(part, results)], parts)
    if place.split is not None:  # a slice of a split axis would be copied to every device
        return joined_on_host(parts, place, n_lead, n_site)
    whole = _begun(results, n_lead, n_site)
    for part, results in parts:
        start, count = np.int32(part.start), part.stop - part.start
        whole = _written(jax.block_until_ready(whole), results, start, count)
    return whole
