"""Stage P on its own: draws of zeta go in, and their cotangent comes back.

On a mesh, a process model that raises an error on one device never reaches the sum over devices,
and the others would wait there for ever. So it is guarded: it runs in a program with no such sum,
and the sum follows once all have finished.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from hvi._data.batch import BATCH_AXES, INNER_AXES, Batch, Inner
from hvi._devices.hosts import Hosts
from hvi._devices.placement import BY_DRAW, BY_PARTICLE, Place, Places
from hvi._jax.jaxpr import calls_python
from hvi._jax.programs import program
from hvi._model.parameters import ZETA_AXES, Zeta
from hvi._model.process import Ahead, Crossing
from hvi._objective.loss import Loss, Objective, ParticleWeights, process_gradient
from hvi._objective.tiles import is_tiled, tiled_gradient
from hvi._types import Array

T = TypeVar("T")


def run_ahead(objective: Objective, zeta: Zeta, batch: Callable[[], Batch]) -> Ahead:
    """What the process model does outside compiled code, with its result on stage P's devices."""
    ahead = objective.model.run_ahead(zeta, batch)
    return ahead if ahead.y is None else ahead._replace(y=objective.places.P.put(ahead.y, BY_DRAW))


def cotangent(
    objective: Objective, zeta: Zeta, batch: Batch, weights: ParticleWeights
) -> tuple[Loss, Crossing]:
    """Stage P's loss and its slopes, for any process model at any place."""
    if objective.places.P.split and objective.model.process.traceable:
        shares = awaited(objective, lambda: _shares(objective, zeta, batch, weights))
        return _summed(objective.places.P, *shares)
    if is_tiled(objective, batch, math.prod(zeta.M.shape[1:])):
        return tiled_gradient(objective, zeta, batch, weights)
    y, pull_back = run_ahead(objective, zeta, lambda: batch)
    compiled = objective.programs.jit(process_gradient, objective)
    loss, slopes = compiled(zeta, batch, weights, y)
    return loss, pull_back(slopes)


def awaited(objective: Objective, compute: Callable[[], T]) -> T:
    """`compute()`. On a mesh it is awaited, so that one device's error is raised here."""
    if objective.places.P.split is None:
        return compute()
    with Hosts.of(objective.places).together():
        return jax.block_until_ready(compute())


def on_one_device(objective: Objective) -> Objective:
    one = objective.places.P.one
    return dataclasses.replace(objective, places=Places(one, one))


@program()
def _share(
    objective: Objective, zeta: Zeta, batch: Batch, weights: ParticleWeights
) -> tuple[Loss, Crossing]:
    """One device's part of the loss and of the cotangent, all ending in (particle, site)."""
    # Every share of the sites comes with the globals' priors, which must count once in all.
    n = objective.places.P.parts("sites")
    batch = batch._replace(weight=batch.weight * n)
    loss, (zeta_bar, inner, _) = process_gradient(
        on_one_device(objective), zeta, batch, weights / n, None
    )
    sums = jax.tree.map(lambda a: a[None, None], loss._replace(each=None))
    if inner is not None:
        networks = jax.tree.map(lambda a: a[..., None, None], inner.networks)
        inner = Inner(networks, jax.tree.map(lambda a: a[:, None], inner.drift))
    return sums._replace(each=loss.each), Crossing(Zeta(zeta_bar.P[..., None], zeta_bar.M), inner)


def _shares(
    objective: Objective, zeta: Zeta, batch: Batch, weights: ParticleWeights
) -> tuple[Loss, Crossing]:
    """All devices' parts. Each runs its own program: Diffrax has no gradient in `shard_map`."""
    place = objective.places.P
    placed = place.put((zeta, batch, weights), (ZETA_AXES, BATCH_AXES, BY_PARTICLE))
    arrays, structure = jax.tree.flatten(placed)
    shards = [{shard.device: shard.data for shard in a.addressable_shards} for a in arrays]
    shares = [
        _share(objective, *jax.tree.unflatten(structure, [a[place.devices[k]] for a in shards]))
        for k in place.local
    ]

    def joined(sharding: jax.sharding.Sharding, *parts: jax.Array) -> Array:
        *lead, n_particle, n_site = parts[0].shape
        shape = *lead, n_particle * place.parts("particles"), n_site * place.parts("sites")
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    return jax.tree.map(joined, place.shardings(BY_DRAW, shares[0]), *jax.block_until_ready(shares))


@functools.partial(jax.jit, static_argnums=0)
def _summed(place: Place, loss: Loss, slopes: Crossing) -> tuple[Loss, Crossing]:
    zeta_bar, inner = slopes.zeta._replace(P=slopes.zeta.P.sum(axis=-1)), slopes.inner
    if inner is not None:
        networks = jax.tree.map(lambda a: a.sum(axis=(-2, -1)), inner.networks)
        inner = place.pin(
            Inner(networks, jax.tree.map(lambda a: a.sum(axis=1), inner.drift)), INNER_AXES
        )
    sums = place.pin(jax.tree.map(jnp.sum, loss._replace(each=None)))
    return sums._replace(each=loss.each), Crossing(place.pin(zeta_bar, ZETA_AXES), inner)


def trace_gradient(objective: Objective, sample: Batch, n_particle: int, n_site: int) -> Any:
    """`process_gradient`, traced for sites like those of `sample`, which has sites first."""
    pars, dtype, whole = objective.model.pars, objective.model.dtype, objective.places.P.whole

    def like(*shape: int, dtype: str = dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=whole)

    zeta = Zeta(like(len(pars.P), n_particle), like(len(pars.M), n_particle, n_site))
    batch = sample.for_P.map(lambda a: like(*a.shape[1:], n_site, dtype=a.dtype))
    compiled = objective.programs.jit(process_gradient, objective)
    return compiled.trace(zeta, batch._replace(weight=like(n_site)), like(n_particle), None)


def needs_guard(objective: Objective, sample: Batch) -> bool:
    """Whether stage P must not run inside a program that spans its mesh.

    `equinox.error_if` raises through a callback. Diffrax's loop counts even with `throw=False`,
    because `shard_map` cannot differentiate it.
    """
    place = objective.places.P
    if place.split is None or not objective.model.process.traceable:
        return False
    try:
        traced = trace_gradient(objective, sample, 2 * len(place.devices), 2 * len(place.devices))
    except Exception:  # an error that is not the mesh's comes again when each device runs alone
        return True
    return calls_python(traced.jaxpr)
