"""Work along the first axis of zeta: unrolled for a few coordinates, on whole arrays for more.

Unrolled, the coordinates are a list, and their arithmetic fuses into few kernels. But each then
adds to the program, and triangular algebra adds their square. Either form can be given to these
functions, which choose by the count alone. Axes after the coordinates' broadcast from the right.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._types import Array, Coordinates

_MOST_UNROLLED = 5


def are_few(coordinates: Sized) -> bool:
    """An empty array is never unrolled, since a list would lose its further axes."""
    if not len(coordinates):
        return isinstance(coordinates, Sequence)
    return len(coordinates) <= _MOST_UNROLLED


def joined(values: Coordinates) -> Float[Array, "par ..."]:
    """The coordinates as one array."""
    if not isinstance(values, Sequence):
        return jnp.asarray(values)
    shape = jnp.broadcast_shapes(*map(jnp.shape, values))
    return jnp.stack([jnp.broadcast_to(value, shape) for value in values])


def apart(values: Float[Array, "par ..."]) -> Coordinates:
    """An array's coordinates. A few are sliced once, so that their gradient is joined once."""
    return list(values) if are_few(values) else values


def each(
    fn: Callable[..., Array], *values: Coordinates, numbers: Sequence[Sequence[float]] = ()
) -> Coordinates:
    """`fn` of each coordinate's `values`, and then of its `numbers`, which take their dtype."""
    if are_few(values[0]):
        return [fn(*(v[j] for v in (*values, *numbers))) for j in range(len(values[0]))]
    arrays = [joined(v) for v in values]
    return jax.vmap(fn)(*arrays, *(np.array(v, arrays[0].dtype) for v in numbers))


def total(values: Coordinates) -> Any:
    """The sum over the coordinates."""
    return sum(values) if are_few(values) else jnp.sum(joined(values), axis=0)


def chosen(values: Coordinates, positions: Sequence[int]) -> Coordinates:
    """The coordinates at these positions."""
    if are_few(positions):
        return [values[k] for k in positions]
    return joined(values)[np.array(positions)]


def product(matrix: Float[Array, "row par ..."], x: Coordinates) -> Float[Array, "row ..."]:
    """`matrix @ x`, at each entry of the further axes."""
    return jnp.einsum("jk...,k...->j...", matrix, joined(x), precision="highest")


@jax.custom_jvp
def unit_triangle_inverse(below: Float[Array, "par par ..."]) -> Float[Array, "par par ..."]:
    """inv(I + below), where `below` is zero on and above its diagonal.

    It is a loop of whole-array steps. LAPACK would take the sites one at a time.
    """

    def eliminate(j: Array, inverse: Array) -> Array:
        column = jax.lax.dynamic_index_in_dim(below, j, 1, allow_negative_indices=False)
        row = jax.lax.dynamic_index_in_dim(inverse, j, 0, allow_negative_indices=False)
        return inverse - column * row

    eye = np.eye(len(below), dtype=below.dtype).reshape(below.shape[:2] + (1,) * (below.ndim - 2))
    return jax.lax.fori_loop(0, len(below) - 1, eliminate, jnp.broadcast_to(eye, below.shape))


@unit_triangle_inverse.defjvp
def _inverse_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = unit_triangle_inverse(*primals)
    return inverse, -product(inverse, product(*tangents, inverse))
