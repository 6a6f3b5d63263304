"""Rewriting float32 powers in a traced function as `exp(y log x)`.

A CPU takes powers one number at a time, and twice for the gradient, which is often most of a
process model's cost. The rewritten power runs on vectors. Its relative error is about
`1e-7 |y log x|`, so only the loss uses it; predictions and float64 keep the exact one.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hvi._jax.jaxpr import Equation, Program, bind, replay
from hvi._jax.loops.iteration import is_iteration


def quick_power(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x ** y`. At x = 0 an infinite slope in x counts as 0."""
    x, y = jnp.broadcast_arrays(x, y)
    log = jnp.log(jnp.where(x == 0, 1, jnp.abs(x)))
    product = y * log  # NaN for inf ** 0 and 1 ** inf, which are 1
    size = jnp.exp(jnp.where(jnp.isnan(product) & ((y == 0) | (log == 0)), 0, product))
    whole, even = jnp.floor(y) == y, 2 * jnp.floor(0.5 * y) == y
    negative = jnp.where(x == -np.inf, 1, np.float32(np.nan))
    signed = size * jnp.where((x >= 0) | even, 1, jnp.where(whole, -1, negative))
    pole = jnp.where(y < 0, np.float32(np.inf), np.float32(np.nan))
    at_zero = jnp.where(y > 0, jnp.where(y == 1, x, 0), jnp.where(y == 0, 1, pole))
    return jnp.where(x == 0, at_zero, signed)


def _is_slow_power(eqn: Equation) -> bool:
    return eqn.primitive.name == "pow" and all(v.aval.dtype == np.float32 for v in eqn.invars)


def _exact_power(eqn: Equation) -> Callable[[jax.Array], jax.Array] | None:
    """The quick form of a square root or a whole power."""
    exponent = float(atom.val) if isinstance(atom := eqn.invars[1], core.Literal) else math.nan
    if exponent % 1 == 0:
        return lambda x: jax.lax.integer_pow(x, int(exponent))
    return {0.5: jnp.sqrt, -0.5: jax.lax.rsqrt}.get(exponent)


def _inner_programs(eqn: Equation) -> dict[str, Program]:
    """Those that are rewritten too, by the names of their settings."""
    if is_iteration(eqn):
        return {"body_jaxpr": eqn.params["body_jaxpr"]}
    return {"jaxpr": eqn.params["jaxpr"]} if eqn.primitive.name in ("jit", "scan") else {}


def _has_slow_power(program: Program) -> bool:
    return any(
        _is_slow_power(eqn) or any(map(_has_slow_power, _inner_programs(eqn).values()))
        for eqn in program.eqns
    )


def with_quick_powers(program: Program, in_loop: bool = False) -> Program:
    """A closed jaxpr that computes the same as `program`."""
    if not _has_slow_power(program):
        return program
    # A loop would store the power's many parts for its gradient; making them again is quicker.
    power = jax.checkpoint(quick_power, prevent_cse=False) if in_loop else quick_power

    def apply(eqn: Equation, values: list[Any]) -> Any:
        if _is_slow_power(eqn):
            x, y = (jnp.asarray(a, np.float32) for a in values)
            return exact(x) if (exact := _exact_power(eqn)) else power(x, y)
        repeats = in_loop or eqn.primitive.name == "scan"
        inner = {k: with_quick_powers(one, repeats) for k, one in _inner_programs(eqn).items()}
        return bind(eqn, values, **inner)

    return jax.make_jaxpr(lambda *args: replay(program, args, apply))(*program.in_avals)
