"""The operations on single numbers that a GPU kernel has, and others in terms of those.

Only values are needed of these formulas, since a step is differentiated before it is taken apart.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._jax.powers import quick_power

# Those that Mosaic lowers under every supported version of JAX, with the meaning that XLA gives.
NATIVE = frozenset({
    "abs", "add", "and", "atan2", "convert_element_type", "cos", "div", "eq", "erf", "exp", "exp2",
    "ge", "gt", "le", "log", "logistic", "lt", "max", "min", "mul", "neg", "not", "or",
    "round", "rsqrt", "select_n", "sin", "sub", "tanh", "xor",
})  # fmt: skip
_NEAR_ZERO = 0.5  # within it, adding 1 to a number or taking 1 from it would lose digits


def _same(x: jax.Array, **_: Any) -> jax.Array:
    return x


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_pow(x, y // 2)
    return half * half * x if y % 2 else half * half


def _floor(x: jax.Array) -> jax.Array:
    nearest = jnp.round(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _expm1(x: jax.Array, **_: Any) -> jax.Array:
    """`exp(x) - 1 = tanh(x / 2) (exp(x) + 1)`"""
    exp = jnp.exp(x)
    return jnp.where(jnp.abs(x) < _NEAR_ZERO, jnp.tanh(x / 2) * (exp + 1), exp - 1)


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    """One step of Newton's method on `expm1(y) = x` restores the digits."""
    y = jnp.log(1 + x)
    return jnp.where(jnp.abs(x) < _NEAR_ZERO, y - (jnp.expm1(y) - x) / (1 + x), y)


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    """With the sign of x, and its rounding error."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x - jax.lax.div(x, y) * y
    size = jnp.abs(x)
    period = jnp.abs(y)
    left = jnp.where(size < period, size, size - jnp.floor(size / period) * period)
    left = jnp.where(left < 0, left + period, left)  # the quotient was rounded up
    return jnp.where(x < 0, -left, left)


def _cosine_of_asin(x: jax.Array) -> jax.Array:
    return jnp.sqrt((1 - x) * (1 + x))


def converted_flag(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """A conversion from or to booleans, which Mosaic does not have."""
    if x.dtype == dtype:
        return x
    if x.dtype == np.bool_:
        return jax.lax.select(x, jnp.ones(x.shape, dtype), jnp.zeros(x.shape, dtype))
    return x != 0


# Each takes the operands and the settings of the operation that it stands for.
FORMULAS: dict[str, Callable[..., jax.Array]] = {
    "acos": lambda x, **_: jnp.arctan2(_cosine_of_asin(x), x),
    "add_any": lambda x, y: x + y,
    "asin": lambda x, **_: jnp.arctan2(x, _cosine_of_asin(x)),
    "atan": lambda x, **_: jnp.arctan2(x, jnp.ones_like(x)),
    "ceil": lambda x: -jnp.floor(-x),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "copy": _same,
    "cosh": lambda x, **_: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "expm1": _expm1,
    "floor": _floor,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": _log1p,
    "log2": lambda x, **_: jnp.log(x) / float(np.log(2)),
    "name": _same,
    "ne": lambda x, y: ~(x == y),  # true for NaN
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "pow": lambda x, y: quick_power(x, y.astype(x.dtype)),
    "rem": _remainder,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),  # NaN for NaN
    "sinh": lambda x, **_: (jnp.expm1(x) - jnp.expm1(-x)) / 2,
    "sqrt": lambda x, **_: 1 / jax.lax.rsqrt(x),
    "square": lambda x: x * x,
    "stop_gradient": _same,
    "tan": lambda x, **_: jnp.sin(x) / jnp.cos(x),
}
