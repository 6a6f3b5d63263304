"""Networks inside the process model, and `g_t`, in a fit by messages.

Their weights are too many for factors. They take steps of an optimiser, along the mean gradient at
the draws of some sites' visits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from hvi._data.batch import Batch, Inner
from hvi._devices.placement import Place, fetch, host
from hvi._jax.programs import Programs, program
from hvi._problem.model import Model
from hvi._types import Array, Arrays, PyTree, Scalar

Weights: TypeAlias = dict[str, Any]  # by network, an array or `Shifted`
# A short memory of the gradients' size, since they fall by orders of magnitude as a network learns.
_ADAM = optax.adam(optax.linear_schedule(0.001, 0.02, transition_steps=20), b2=0.99)


class Training(NamedTuple):
    """Each network's weights, and all that their optimiser remembers."""

    weights: Weights
    state: PyTree


class InnerOptimiser(Protocol):
    def start(self, weights: Weights) -> Training: ...

    def stepped(self, training: Training, gradient: Weights, left: float) -> Training:
        """One step, at the share `left` of the full learning rate."""


def _adam_step(training: Training, gradient: Weights, left: Array) -> Training:
    with jax.numpy_dtype_promotion("standard"):
        change, state = _ADAM.update(gradient, training.state)
    weights = jax.tree.map(lambda w, c: (w + left * c).astype(w.dtype), training.weights, change)
    return Training(weights, state)


@dataclass(frozen=True)
class DefaultOptimiser:
    """Adam with a warm-up, on the host."""

    programs: Programs

    def start(self, weights: Weights) -> Training:
        return Training(weights, fetch(_ADAM.init(host().put(weights))))

    def stepped(self, training: Training, gradient: Weights, left: float) -> Training:
        dtype = next(iter(training.weights.values())).dtype
        arguments = training, jax.tree.map(lambda a: a.astype(dtype), gradient), dtype.type(left)
        return fetch(self.programs.jit(_adam_step)(*host().put(arguments)))


@program()
def _inner(model: Model, weights: Arrays, batch: Batch) -> Inner | None:
    return model.inner(weights, batch)


@program()
def _pulled_back(model: Model, weights: Arrays, batch: Batch, slopes: Inner) -> Arrays:
    def of(weights: Arrays) -> tuple[Inner | None, Scalar]:
        inner = model.inner(weights, batch)
        if inner is None or model.varying is None:
            return inner, jnp.zeros((), model.dtype)
        return inner, jnp.sum(batch.weight * model.varying.neg_log_level_prior(inner.drift))

    return jax.vjp(of, weights)[1]((slopes, jnp.ones((), model.dtype)))[0]


@dataclass(frozen=True)
class InnerNetworks:
    """Runs these networks' part of stage M at `place`."""

    model: Model
    place: Place

    def at(self, weights: Weights, batch: Batch) -> Inner | None:
        return _inner(self.model, *self.place.put((weights, batch)))

    def pull_back(self, weights: Weights, batch: Batch | None, slopes: Inner | None) -> Weights:
        """The gradient in the weights of a drift's prior, and of what has these slopes."""
        return jax.device_get(_pulled_back(self.model, *self.place.put((weights, batch, slopes))))

    def with_prior(self, weights: Weights, gradient: Weights, scale: float) -> Weights:
        """`scale` times the gradient, plus that of minus the log prior."""
        return {
            one.key: scale * gradient[one.key].astype(float) + one.precision * weights[one.key]
            for one in self.model.inner_networks
        }
