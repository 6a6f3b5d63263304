"""The network's weights as a latent: a point, or the draws that a state holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._guide.latents import GLOBALS, Draw, Latent, Owner, Trace
from hvi._guide.site_effects import laplace
from hvi._guide.state import State
from hvi._jax.coordinates import joined
from hvi._types import Array, Arrays, PyTree

SHIFT = "drawn_shift"  # in `q`


@dataclass(frozen=True)
class NetworkWeights(Latent):
    """The network's weights, as a point under a normal prior."""

    prior_sd: float

    name = "g"

    def of_weights(self, guide: Owner, weights: PyTree) -> Any:
        """Minus their log prior, up to a constant."""
        precisions = laplace.weight_precisions(guide, weights, self.prior_sd)
        pairs = zip(jax.tree.leaves(weights), precisions, strict=True)
        return sum(0.5 * precision * jnp.sum(w * w) for w, precision in pairs)

    def neg_log_prior(self, trace: Trace) -> Any:
        return self.of_weights(trace.guide, trace.values.weights)

    def for_prediction(self, state: State) -> Latent:
        if state.draws is None:
            return self
        kind = _DrawnWeights if state.draws.linearised else _ExactWeights
        return kind(self.prior_sd, tuple(np.asarray(state.draws.index).tolist()))


def moved_weights(
    weights: PyTree, index: tuple[int, ...], shift: Float[Array, " weight"]
) -> PyTree:
    """`weights`, with the arrays at `index` moved."""
    arrays, structure = jax.tree.flatten(weights)
    ends = np.cumsum([arrays[k].size for k in index])
    for k, part in zip(index, jnp.split(shift, ends[:-1]), strict=False):
        arrays[k] = arrays[k] + part.reshape(arrays[k].shape)
    return jax.tree.unflatten(structure, arrays)


@dataclass(frozen=True)
class _DrawnWeights(NetworkWeights):
    """The globals and the weights at `index`, in the network as linearised at its fitted ones."""

    index: tuple[int, ...]

    def derived(self, state: State) -> Arrays:
        assert state.draws is not None
        return {SHIFT: np.asarray(state.draws.shift, state.q["mu_P"].dtype)}

    def draw(self, trace: Trace) -> Draw:
        mu_P = trace.values.mu_P
        of_globals, of_weights = jnp.split(trace.values.q[SHIFT], [len(mu_P)])
        trace.draws[GLOBALS] = mu_P[:, None] + of_globals
        return Draw(of_weights)

    def offset(self, trace: Trace) -> Array | None:
        if not self.index:
            return None
        J = laplace.jacobians(trace.guide, self.index, trace.values, trace.batch.xM)
        return jnp.einsum("sjw,wd->jds", J, trace.draws[self.name])


class _ExactWeights(_DrawnWeights):
    """The same in the network itself."""

    def offset(self, trace: Trace) -> Array:
        weights, frozen, _ = trace.values

        def of(shift: Array, zeta_P: Array) -> Array:
            both = moved_weights(weights, self.index, shift), weights
            new, old = (trace.guide.g(w, frozen, trace.batch.xM, zeta_P).mean for w in both)
            return joined(new) - joined(old)

        return jax.vmap(of, 1, 1)(trace.draws[self.name], trace.draws[GLOBALS])
