"""Stage P on a mesh, for a process model that can raise an error on one device.

A device that fails never reaches the sum over devices, and the others would wait there for ever.
So the model runs in a program with no such sum, and the sum follows once all have finished.
"""

import dataclasses
import functools
from typing import Any

import jax

from hvi._data.batch import Sites
from hvi._devices.hosts import Team
from hvi._devices.place import BY_DRAW, BY_SITE, WHOLE, Axes, Place
from hvi._objective.loss import ZETA_AXES, Loss, Objective, Weights, Zeta
from hvi._objective.seam import process_gradient
from hvi._problem.model import Given

_AXES = WHOLE, ZETA_AXES, BY_SITE, Weights(Axes(particles=-1), BY_SITE)


@functools.partial(jax.jit, static_argnums=0)
def _share(
    objective: Objective, given: Given, zeta: Zeta, sites: Sites, weights: Weights
) -> tuple[Loss, Zeta]:
    """One device's part of the loss and of the cotangent, all ending in (particle, site)."""
    place, n = objective.places.P, objective.places.P.parts("sites")
    places = dataclasses.replace(objective.places, P=Place(place.devices[:1]))
    # Every share of the sites comes with the globals' priors, which must count once in all.
    weights = Weights(weights.particle / n, weights.site * n)
    alone = dataclasses.replace(objective, places=places)
    loss, zeta_bar, _ = process_gradient(alone, given, zeta, sites, weights, None)
    return jax.tree.map(lambda a: a[None, None], loss), Zeta(zeta_bar.P[..., None], zeta_bar.M)


def _shares(objective: Objective, *args: Any) -> tuple[Loss, Zeta]:
    """All devices' parts. Each runs its own program: Diffrax has no gradient in `shard_map`."""
    place = objective.places.P
    arrays, structure = jax.tree.flatten(place.put(args, _AXES))
    held = [{shard.device: shard.data for shard in a.addressable_shards} for a in arrays]
    found = [
        _share(objective, *jax.tree.unflatten(structure, [a[place.devices[k]] for a in held]))
        for k in place.local
    ]

    def joined(sharding: Any, *parts: Any) -> Any:
        *lead, n_particle, n_site = parts[0].shape
        shape = *lead, n_particle * place.parts("particles"), n_site * place.parts("sites")
        return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

    return jax.tree.map(joined, place.shardings(BY_DRAW, found[0]), *jax.block_until_ready(found))


@functools.partial(jax.jit, static_argnums=0)
def _summed(place: Place, loss: Loss, zeta_bar: Zeta) -> tuple[Loss, Zeta]:
    zeta_bar = zeta_bar._replace(P=zeta_bar.P.sum(axis=-1))
    return place.pin(jax.tree.map(lambda a: a.sum(), loss)), place.pin(zeta_bar, ZETA_AXES)


def finished(objective: Objective, compute: Any, *args: Any) -> Any:
    """`compute(*args)`. On a mesh it is awaited, so that one device's error is raised here."""
    if objective.places.P.split is None:
        return compute(*args)
    with Team.of(objective.places).together():
        return jax.block_until_ready(compute(*args))


def guarded_cotangent(
    objective: Objective, given: Given, zeta: Zeta, sites: Sites, weights: Weights
) -> tuple[Loss, Zeta]:
    """Stage P's loss and the cotangent of `zeta`, or the error of any device."""
    shares = finished(objective, _shares, objective, given, zeta, sites, weights)
    return _summed(objective.places.P, *shares)
