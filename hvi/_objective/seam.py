"""Stage P on its own: draws of zeta go in, and their cotangent comes back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from hvi._data.batch import Sites
from hvi._devices.place import BY_DRAW
from hvi._model.host import HostCall
from hvi._objective.loss import ZETA_AXES, Loss, Objective, Weights, Zeta, stage_P
from hvi._problem.model import Given


def process_gradient(
    objective: Objective, given: Given, zeta: Zeta, sites: Sites, weights: Weights, y: Any
) -> tuple[Loss, Zeta, Any]:
    """Stage P's loss, and the cotangents of `zeta` and of a host model's result `y`."""

    def loss(zeta: Zeta, y: Any) -> tuple[Any, Loss]:
        found = stage_P(objective, given, zeta, sites, weights, y)
        return found.total, found

    (zeta_bar, y_bar), found = jax.grad(loss, (0, 1), has_aux=True)(zeta, y)
    return found, objective.places.P.pin(zeta_bar, ZETA_AXES), y_bar


def host_result(objective: Objective, given: Given, zeta: Zeta, x: Any) -> Any:
    """A host model's result on stage P's devices; None for a JAX model."""
    if not objective.model.on_host:
        return None
    return objective.places.P.put(HostCall(objective.model, *zeta, x, given).y, BY_DRAW)


def through_host(
    objective: Objective, given: Given, zeta: Zeta, x: Any, rest: Callable[[Any], Any]
) -> tuple[Any, Zeta]:
    """Run a host model on this thread, then `rest(y)`, and add the model's cotangent."""
    call = HostCall(objective.model, *zeta, x, given)
    loss, zeta_bar, y_bar = rest(objective.places.P.put(call.y, BY_DRAW))
    direct = jax.device_get(zeta_bar)
    return loss, Zeta(*(a + b for a, b in zip(direct, call.pull_back(y_bar), strict=True)))


@functools.lru_cache(maxsize=64)
def _compiled(objective: Objective) -> Any:
    return jax.jit(functools.partial(process_gradient, objective))


def cotangent(
    objective: Objective, given: Given, zeta: Zeta, sites: Sites, weights: Weights
) -> tuple[Loss, Zeta]:
    """Stage P's loss and the cotangent of `zeta`, for a JAX model or a host model."""
    rest = functools.partial(_compiled(objective), given, zeta, sites, weights)
    if objective.model.on_host:
        return through_host(objective, given, zeta, sites.x, rest)
    return rest(None)[:2]


def poisoned(zeta_bar: Zeta, loss: Any) -> Zeta:
    """Make the cotangent NaN if the loss is not finite, so that the loss need not cross."""
    return zeta_bar._replace(M=jnp.where(jnp.isfinite(loss), zeta_bar.M, jnp.nan))
