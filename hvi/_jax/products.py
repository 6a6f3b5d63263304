"""Products of small matrices, whose gradients are plain products too.

A product's gradient multiplies by transposes. On a CPU, XLA hands those to a library, whose call
takes several times as long as a small product. A plain product it compiles in place.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from hvi._types import Array

_SMALL = 2**14  # multiplications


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
