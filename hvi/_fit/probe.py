"""Questions about stage P that its compiled code answers, before any large array exists."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import numpy as np

from hvi._data.batch import Prepared
from hvi._devices.memory import require_room
from hvi._devices.place import Place, Places
from hvi._objective.loss import Objective, Weights, Zeta
from hvi._objective.particles import Particles
from hvi._objective.seam import process_gradient
from hvi._problem.model import Given
from hvi._problem.problem import HybridProblem

# A step with fewer draws, and observations under this share of memory, is not worth compiling
# twice to learn its size.
_MANY_DRAWS, _SMALL_SHARE = 50_000, 1 / 200


@functools.lru_cache(maxsize=32)
def _lowered(objective: Objective, structure: Any, shapes: tuple[Any, ...]) -> Any:
    arrays = [jax.ShapeDtypeStruct(*a, sharding=objective.places.P.whole) for a in shapes]
    stage = jax.jit(functools.partial(process_gradient, objective))
    return stage.lower(*jax.tree.unflatten(structure, arrays), None)


def _stage_P(
    prob: HybridProblem, objective: Objective, sample: Prepared, n_particle: int, n_site: int
) -> Any:
    """Stage P and its gradient for one device, lowered for sites like those in `sample`."""
    pars, place = prob.model.pars, objective.places.P
    one = Place((place.devices[place.local[0]],))

    def like(*shape: int, dtype: Any = prob.model.dtype) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    arrays, structure = jax.tree.flatten(
        (
            Given(prob.built.fixed, sample.shared),
            Zeta(like(len(pars.P), n_particle), like(len(pars.M), n_particle, n_site)),
            jax.tree.map(lambda a: like(*a.shape[1:], n_site, dtype=a.dtype), sample.sites),
            Weights(like(n_particle), like(n_site)),
        )
    )
    alone = dataclasses.replace(objective, places=Places(one, one))
    return _lowered(alone, structure, tuple((a.shape, a.dtype) for a in arrays))


def may_raise(prob: HybridProblem, objective: Objective) -> bool:
    """Whether stage P can raise on one device of a mesh, and so must be guarded there.

    `equinox.error_if` raises through a callback. Diffrax's loop counts even with `throw=False`,
    because `shard_map` cannot differentiate it.
    """
    if prob.train_data is None:
        return True
    sample = prob.prepare(prob.train_data.load(slice(2)))
    code = _stage_P(prob, objective, sample, 2, 2).as_text(debug_info=True)
    return re.search(r"custom_call @\w*callback|checkpointed-bwd", code) is not None


def require_step_room(
    prob: HybridProblem, particles: Particles, sample: Prepared, width: int
) -> None:
    """Refuse a step of `width` sites, like those in `sample`, that cannot fit in memory."""
    objective, model = particles.objective, prob.model
    place = objective.places.P
    n_particle, n_site = particles.width // place.parts("particles"), width // place.parts("sites")
    free = place.memory() // place.sharing
    n_obs = sum(math.prod(a.shape[1:]) for a in sample.sites.y.values())
    draw_bytes = n_particle * n_site * np.dtype(model.dtype).itemsize
    needed = draw_bytes * (2 * len(model.pars.M) + n_obs)  # zeta, its cotangent, and y
    large = n_particle * n_site >= _MANY_DRAWS or needed > _SMALL_SHARE * free
    if large and needed <= free and not model.on_host:
        found = _stage_P(prob, objective, sample, n_particle, n_site).compile().memory_analysis()
        if found is not None:
            needed = found.temp_size_in_bytes + 2 * found.output_size_in_bytes
    share = free / max(needed, 1) / 2  # leaves room for the network and the data
    chunk = int(share * particles.width)
    if chunk >= 1:
        remedy = f"Pass n_MC_chunk={chunk} to the solver, which gives the same gradient, or lower "
        remedy += "the problem's n_batch."
    else:
        remedy = f"Use n_batch={max(int(share * particles.width * width), 1)} or less"
        remedy += ", with n_MC_chunk=1." if particles.width > 1 else "."
    require_room(
        f"A step with {particles.width:,} particle(s) and {width:,} site(s) at once",
        needed * place.sharing,
        free * place.sharing,
        remedy,
    )
