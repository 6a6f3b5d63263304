"""Operations along a long first axis, in forms whose gradients a CPU runs on vectors.

The gradient of a slice is a padded array, and XLA adds several of those one number at a time. A
convolution with a filter for each draw is slower still. Arrays have two trailing axes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from hvi._jax.jaxpr import Equation
from hvi._types import Array

_LONG, _MOST_TAPS = 48, 64


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _rows(a: Array, start: int, stop: int, length: int) -> Array:
    return a[start:stop]


def _spread(start: int, stop: int, length: int, _: None, bar: Array) -> tuple[Array]:
    source = np.arange(length, dtype=np.int32) - start
    inside = ((source >= 0) & (source < len(bar))).reshape(-1, *[1] * (bar.ndim - 1))
    taken = jnp.asarray(bar).at[source.clip(0, len(bar) - 1)].get(mode="promise_in_bounds")
    return (jnp.where(inside, taken, 0),)


_rows.defvjp(lambda a, start, stop, length: (a[start:stop], None), _spread)


def rows(a: Array, start: int, stop: int) -> Array:
    """`a[start:stop]`."""
    return _rows(a, start, stop, len(a)) if jnp.issubdtype(a.dtype, np.floating) else a[start:stop]


def sliced(eqn: Equation, a: Array) -> Array | None:
    """The result of a `slice`, if that takes many consecutive rows of numbers."""
    own, result = eqn.invars[0].aval, eqn.outvars[0].aval
    whole_rows = own.ndim and own.shape[1:] == result.shape[1:]
    if not whole_rows or result.shape[0] < _LONG or max(eqn.params["strides"] or [1]) > 1:
        return None
    return rows(a, eqn.params["start_indices"][0], eqn.params["limit_indices"][0])


def convolved(eqn: Equation, series: Array, taps: Array) -> Array | None:
    """The result of a convolution, if that is of one series with a short filter."""
    shapes, p = [var.aval.shape for var in eqn.invars], eqn.params
    steps = *p["window_strides"], *p["lhs_dilation"], *p["rhs_dilation"]
    usual = all(tuple(spec) == (0, 1, 2) for spec in p["dimension_numbers"])
    if not (usual and max(steps) == 1 and all(shape[:2] == (1, 1) for shape in shapes)):
        return None
    if (n_tap := shapes[1][2]) > _MOST_TAPS or series.dtype != eqn.outvars[0].aval.dtype:
        return None
    widths = (p["padding"][0][0], p["padding"][0][1], 0), (0, 0, 0), (0, 0, 0)
    padded, n_row = (
        jax.lax.pad(series[0, 0], series.dtype.type(0), widths),
        eqn.outvars[0].aval.shape[2],
    )
    terms = (taps[0, 0, k : k + 1] * rows(padded, k, k + n_row) for k in range(n_tap))
    return functools.reduce(jnp.add, terms)[None, None]
