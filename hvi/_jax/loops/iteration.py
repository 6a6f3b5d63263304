"""A loop that each lane leaves when it is done, and that keeps a program on its trailing axes.

A program with any other `while` loop is left to `vmap`, since a solver's gradient hangs on its
form. This one has no derivative, so it can be rewritten as freely as a scan.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Bool

from hvi._jax.jaxpr import Equation
from hvi._types import Array, PyTree

Carry = TypeVar("Carry")


@jax.jit
def _iteration_goes_on(is_done: Bool[Array, ""]) -> Bool[Array, ""]:
    """Its name marks the loop in a traced program."""
    return jnp.logical_not(is_done)


def iterate(body: Callable[[Carry], tuple[Bool[Array, ""], Carry]], first: Carry) -> Carry:
    """Repeat `is_done, carry = body(carry)` until it is done. The result has no derivative."""
    program, shapes = jax.make_jaxpr(body, return_shape=True)(first)
    constants = jax.lax.stop_gradient(program.consts)

    def trip(so_far: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(program.jaxpr, constants, *jax.tree.leaves(so_far[1]))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    start = jnp.asarray(False), jax.lax.stop_gradient(first)
    return jax.lax.while_loop(lambda so_far: _iteration_goes_on(so_far[0]), trip, start)[1]


def is_iteration(eqn: Equation) -> bool:
    """Whether it is the loop of `iterate`. Its carry then begins with the flag `is_done`."""
    if eqn.primitive.name != "while":
        return False
    names = [inner.params.get("name") for inner in eqn.params["cond_jaxpr"].eqns]
    return names == ["_iteration_goes_on"]


def iteration_parts(eqn: Equation) -> tuple[slice, slice]:
    """Which arguments of such a loop are its body's constants, and which its carry."""
    n_carry = len(eqn.outvars)
    return slice(-len(eqn.params["body_jaxpr"].in_avals), -n_carry), slice(-n_carry, None)
