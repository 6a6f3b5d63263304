"""The network, linearised at its fitted weights: `g(x_i) + J_i delta`.

Under site effects `delta` has a posterior. This says which weights it covers, their prior, and J.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jaxtyping import Float

from hvi._guide.latents import Owner
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._types import Array, PyTree

# Their covariance is one dense matrix, whose factoring takes the cube of their number.
_MOST_WEIGHTS = 1536
# The output layer matters most, so it may be larger.
_MOST_IN_ONE_ARRAY = 4096


def weight_precisions(guide: Owner, weights: PyTree, prior_sd: float) -> list[float]:
    """The prior precision of each array of weights."""
    fan_ins = (guide.g.network.fan_in(w.shape) for w in jax.tree.leaves(weights))
    return [prior_sd**-2 * max(fan_in, 1) for fan_in in fan_ins]


def uncertain_arrays(n_M: int, weights: PyTree) -> tuple[int, ...]:
    """Which arrays of weights get a distribution: the output layer, then others while they fit."""
    if not n_M:
        return ()
    shapes = [w.shape for w in jax.tree.leaves(weights)]
    chosen, size = [], 0
    for k in sorted(range(len(shapes)), key=lambda k: (n_M not in shapes[k], -k)):
        limit = _MOST_IN_ONE_ARRAY if n_M in shapes[k] else _MOST_WEIGHTS
        if size + math.prod(shapes[k]) <= limit:
            chosen.append(k)
            size += math.prod(shapes[k])
    return tuple(sorted(chosen))


def jacobians(
    guide: Owner, index: tuple[int, ...], values: Values, xM: Float[Array, "covariate site"]
) -> Float[Array, "site par weight"]:
    """J, for the arrays of weights at `index`."""
    leaves, structure = jax.tree.flatten(values.weights)

    def means(varied: dict[int, Array], x: Array) -> Array:
        weights = jax.tree.unflatten(structure, [varied.get(k, w) for k, w in enumerate(leaves)])
        return guide.means(values._replace(weights=weights), x[:, None])[:, 0]

    with full_precision():
        slopes = jax.vmap(jax.jacrev(means), (None, 1))({k: leaves[k] for k in index}, xM)
    shape = xM.shape[1], len(guide.pars.M), -1
    return jnp.concatenate([slopes[k].reshape(shape) for k in index], axis=2)
