"""Gradients in which zero times anything is zero.

A term that is masked out of a loss gets a zero cotangent. JAX still multiplies that by the term's
slope, which on a padded row can be infinite or NaN, and so spoils the whole gradient. The same
goes for `sqrt(k * t)` at t = 0, and for a count of 0 at a rate of 0. In each, one factor of the
chain rule is exactly zero, and so is the true contribution.

Only the backward pass is changed. A value that is not finite stays so, as does an infinite slope
that does reach the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from hvi._jax.jaxpr import Equation, Program, bind, called, replay, scan_parts
from hvi._types import Array, PyTree, Scalar


def _product(eqn: Equation, values: list[Array], linear: list[bool]) -> Array:
    """A `mul` or `div` of a cotangent."""
    if any(isinstance(atom, core.Literal) for atom in eqn.invars):
        return bind(eqn, values)
    a, b = values
    zero = (a == 0) | (b == 0) if eqn.primitive.name == "mul" else a == 0
    return jnp.where(zero, 0, bind(eqn, values))


def _sum_of_products(eqn: Equation, values: list[Array], linear: list[bool]) -> Array:
    """A value that is not finite, and meets a cotangent that is not zero, has spoilt the loss."""
    pairs = zip(values, linear, strict=True)
    return bind(eqn, [a if own else jnp.where(jnp.isfinite(a), a, 0) for a, own in pairs])


def _call(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    return _backward(called(eqn), values, linear)


def _guarded(program: Program, linear: Sequence[bool]) -> Program:
    return jax.make_jaxpr(lambda *args: _backward(program, args, linear))(*program.in_avals)


def _checkpoint(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    inner = _guarded(called(eqn), linear)
    return bind(eqn, values, **({} if inner.consts else {"jaxpr": inner.jaxpr}))


def _scan(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    carry = scan_parts(eqn)[1]
    linear[carry] = [True] * len(linear[carry])
    return bind(eqn, values, jaxpr=_guarded(eqn.params["jaxpr"], linear))


def _cond(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    branches = tuple(_guarded(branch, linear[1:]) for branch in eqn.params["branches"])
    return bind(eqn, values, branches=branches)


_RULES: dict[str, Callable[[Equation, list[Array], list[bool]], Any]] = {
    "mul": _product,
    "div": _product,
    "dot_general": _sum_of_products,
    "conv_general_dilated": _sum_of_products,
    "jit": _call,
    "remat2": _checkpoint,
    "scan": _scan,
    "cond": _cond,
}


def _backward(program: Program, args: Sequence[Array], linear: Sequence[bool]) -> list[Array]:
    """Run a backward pass. `linear` says which of its arguments are cotangents."""
    cotangents = {var for var, own in zip(program.jaxpr.invars, linear, strict=True) if own}

    def apply(eqn: Equation, values: list[Array]) -> Any:
        own = [not isinstance(atom, core.Literal) and atom in cotangents for atom in eqn.invars]
        if any(own):
            cotangents.update(eqn.outvars)
            if rule := _RULES.get(eqn.primitive.name):
                return rule(eqn, values, own)
        return bind(eqn, values)

    return replay(program, args, apply)


def with_strong_zeros(fn: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """`fn(varied, rest)` with such a gradient in `varied`, and none in `rest`."""

    def forward(varied: PyTree, rest: PyTree) -> tuple[PyTree, Callable[[Scalar], PyTree]]:
        return jax.vjp(lambda varied: fn(varied, rest), varied)

    def backward(pull_back: Callable[[PyTree], PyTree], bar: PyTree) -> tuple[PyTree, None]:
        program, shapes = jax.make_jaxpr(lambda p, b: p(b)[0], return_shape=True)(pull_back, bar)
        saved, bars = jax.tree.leaves(pull_back), jax.tree.leaves(bar)
        linear = [False] * len(saved) + [True] * len(bars)
        with jax.numpy_rank_promotion("allow"):
            slopes = _backward(program, saved + bars, linear)
        return jax.tree.unflatten(jax.tree.structure(shapes), slopes), None

    guarded = jax.custom_vjp(fn)
    guarded.defvjp(forward, backward)
    return guarded


@jax.custom_vjp
def defined_at_zero(y: Array) -> Array:
    """`y`, where an entry that is exactly 0 takes a cotangent of NaN as none.

    A density's slope can be 0 / 0 there, as Poisson's is. A model that gives exactly 0 at drawn
    parameters does so near them too, so that slope does not count.
    """
    return y


defined_at_zero.defvjp(
    lambda y: (y, y), lambda y, bar: (jnp.where((y == 0) & jnp.isnan(bar), 0, bar),)
)
