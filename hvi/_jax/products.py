"""Products of small matrices, in the forms that a CPU runs fastest.

A product's gradient multiplies by transposes. On a CPU, XLA hands those to a library, whose call
takes several times as long as a small product. A plain product it compiles in place. And within a
time step, it works through a product one lane at a time.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Float

from hvi._jax.jaxpr import Equation
from hvi._types import Array

_SMALL = 2**14  # multiplications
_SMALL_AT_A_LANE = 256  # multiplications; XLA is quicker with a layer of 32 by 32


@jax.custom_jvp
def _small(w: Float[Array, "out in"], x: Float[Array, "in site"]) -> Float[jax.Array, "out site"]:
    return jnp.matmul(w, x)


@_small.defjvp
def _(at: tuple[Array, Array], change: tuple[Array, Array]) -> tuple[jax.Array, jax.Array]:
    w_T, x_T = (jax.lax.optimization_barrier(a.T) for a in at)  # or XLA folds them back in
    by_w = jax.lax.dot_general(change[0], x_T, (((1,), (1,)), ((), ())))
    by_x = jax.lax.dot_general(change[1], w_T, (((0,), (0,)), ((), ()))).T
    return _small(*at), by_w + by_x


def matmul(w: Float[Array, "out in"], x: Float[Array, " in *site"]) -> Float[Array, " out *site"]:
    is_small = x.ndim == 2 and w.size * x.shape[1] <= _SMALL and w.dtype == x.dtype
    return _small(w, x) if is_small else jnp.matmul(w, x)


def _as_stacked(a: Array, summed: tuple[int, ...], paired: tuple[int, ...]) -> Array:
    """An operand of a product as (term, pair, other, a, b)."""
    others = [k for k in range(a.ndim - 2) if k not in (*summed, *paired)]
    groups = summed, paired, others
    sizes = [math.prod(a.shape[k] for k in group) for group in groups]
    return a.transpose(*summed, *paired, *others, -2, -1).reshape(*sizes, *a.shape[-2:])


def on_lanes(eqn: Equation, left: Array, right: Array) -> Array | None:
    """A `dot_general` of arrays with two trailing axes of lanes, if it is small."""
    summed, paired = eqn.params["dimension_numbers"]
    result = eqn.outvars[0].aval
    n_term = math.prod(left.shape[k] for k in summed[0])
    is_small = n_term * result.size <= _SMALL_AT_A_LANE
    if not (is_small and left.dtype == right.dtype == result.dtype != bool):
        return None
    left = _as_stacked(left, summed[0], paired[0])
    right = _as_stacked(right, summed[1], paired[1])
    total = jnp.sum(left[:, :, :, None] * right[:, :, None], axis=0, dtype=result.dtype)
    return total.reshape(*result.shape, *total.shape[-2:])
