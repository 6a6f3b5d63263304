"""Gradients in which zero times anything is zero.

A term that is masked out of a loss gets a zero cotangent. JAX still multiplies that by the term's
slope, which on a padded row can be infinite or NaN, and so spoils the whole gradient. The same
goes for `sqrt(k * t)` at t = 0, and for a count of 0 at a rate of 0. In each, one factor of the
chain rule is exactly zero, and so is the true contribution.

Only the backward pass is changed. A value that is not finite stays so, as does an infinite slope
that does reach the result.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hvi._jax.jaxpr import CALLS, Equation, Program, bind, called, replay, scan_parts
from hvi._types import Array, PyTree, Scalar


def _linear(atoms: Sequence[Any], cotangents: set[core.Var]) -> list[bool]:
    return [not isinstance(atom, core.Literal) and atom in cotangents for atom in atoms]


def _either(*flags: Sequence[bool]) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]


def _cotangents(program: Program, linear: Sequence[bool]) -> set[core.Var]:
    """The variables that hold cotangents, where `linear` says which arguments do.

    A backward pass may also repeat forward work, as Diffrax's does from its checkpoints. That must
    give what it gave before, even a NaN, or the solver would take other steps.
    """
    cotangents = set(itertools.compress(program.jaxpr.invars, linear))
    for eqn in program.eqns:
        own = _linear(eqn.invars, cotangents)
        if any(own):
            reached = itertools.compress(eqn.outvars, _results_of_equation(eqn, own))
            cotangents.update(var for var in reached if _is_inexact(var.aval))
    return cotangents


def _is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _results(program: Program, linear: Sequence[bool]) -> list[bool]:
    """Which results of a program are cotangents."""
    return _linear(program.jaxpr.outvars, _cotangents(program, linear))


def _results_of_equation(eqn: Equation, linear: list[bool]) -> list[bool]:
    name = eqn.primitive.name
    if name in CALLS:
        return _results(called(eqn), linear)
    if name == "cond":
        return _either(*(_results(branch, linear[1:]) for branch in eqn.params["branches"]))
    if name == "scan":
        inside, carry = _in_scan(eqn, linear)
        return inside[carry] + _results(eqn.params["jaxpr"], inside)[len(inside[carry]) :]
    if name == "while":
        inside, carry = _in_while(eqn, linear)
        return inside[carry]
    return [True] * len(eqn.outvars)


def _in_loop(body: Program, linear: Sequence[bool], carry: slice) -> list[bool]:
    """Which arguments of a loop's body are cotangents on any trip."""
    inside = list(linear)
    while True:
        before = inside[carry]
        inside[carry] = _either(before, _results(body, inside)[: len(before)])
        if inside[carry] == before:
            return inside


def _in_scan(eqn: Equation, linear: list[bool]) -> tuple[list[bool], slice]:
    carry = scan_parts(eqn)[1]
    return _in_loop(eqn.params["jaxpr"], linear, carry), carry


def _in_while(eqn: Equation, linear: list[bool]) -> tuple[list[bool], slice]:
    """The loop's arguments are the condition's constants, the body's, and the carry."""
    body = eqn.params["body_jaxpr"]
    n_argument = len(body.in_avals)
    carry = slice(n_argument - len(body.out_avals), None)
    return _in_loop(body, linear[-n_argument:], carry), carry


def _is_harmless(atom: core.Var | core.Literal) -> bool:
    """Whether it is a written number that is neither zero nor infinite."""
    return isinstance(atom, core.Literal) and bool(np.all(np.isfinite(atom.val) & (atom.val != 0)))


def _product(eqn: Equation, values: list[Array], linear: list[bool]) -> Array:
    """A `mul` or `div` of a cotangent."""
    if any(map(_is_harmless, eqn.invars)):
        return bind(eqn, values)
    a, b = values
    zero = (a == 0) | (b == 0) if eqn.primitive.name == "mul" else a == 0
    return jnp.where(zero, 0, bind(eqn, values))


def _sum_of_products(eqn: Equation, values: list[Array], linear: list[bool]) -> Array:
    """A cotangent that is not finite spoils only the sums in which its factor is not zero.

    A factor that is not finite, and meets a cotangent that is not zero, has spoilt the loss.
    """
    if all(linear):  # not a step of the chain rule, so neither may be dropped
        return bind(eqn, values)
    pairs = zip(values, linear, strict=True)
    marks = [(~jnp.isfinite(a) if own else a != 0).astype(a.dtype) for a, own in pairs]
    finite = [jnp.where(jnp.isfinite(a), a, 0) for a in values]
    return jnp.where(bind(eqn, marks) != 0, jnp.nan, bind(eqn, finite))


def _call(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    return _backward(called(eqn), values, linear)


def _guarded(program: Program, linear: Sequence[bool]) -> Program:
    return jax.make_jaxpr(lambda *args: _backward(program, args, linear))(*program.in_avals)


def _checkpoint(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    inner = _guarded(called(eqn), linear)
    return bind(eqn, values, **({} if inner.consts else {"jaxpr": inner.jaxpr}))


def _scan(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    inside, _ = _in_scan(eqn, linear)
    return bind(eqn, values, jaxpr=_guarded(eqn.params["jaxpr"], inside))


def _while(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    """JAX transposes no such loop, so this one is from a hand-written rule, such as Equinox's."""
    inside, _ = _in_while(eqn, linear)
    return bind(eqn, values, body_jaxpr=_guarded(eqn.params["body_jaxpr"], inside))


def _cond(eqn: Equation, values: list[Array], linear: list[bool]) -> list[Array]:
    branches = tuple(_guarded(branch, linear[1:]) for branch in eqn.params["branches"])
    return bind(eqn, values, branches=branches)


_RULES: dict[str, Callable[[Equation, list[Array], list[bool]], Any]] = {
    "mul": _product,
    "div": _product,
    "dot_general": _sum_of_products,
    "conv_general_dilated": _sum_of_products,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    **dict.fromkeys(CALLS, _call),  # a derivative rule of their own has done its work by now
    "remat2": _checkpoint,
}


def _backward(program: Program, args: Sequence[Array], linear: Sequence[bool]) -> list[Array]:
    """Run a backward pass. `linear` says which of its arguments are cotangents."""
    cotangents = _cotangents(program, linear)

    def apply(eqn: Equation, values: list[Array]) -> Any:
        own = _linear(eqn.invars, cotangents)
        if any(own) and eqn.primitive.name in _RULES:
            return _RULES[eqn.primitive.name](eqn, values, own)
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
