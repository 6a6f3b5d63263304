"""Mapping a function of one site over trailing (particle, site) axes.

`jax.vmap` moves mapped axes to the front, so the innermost loop runs over a site's few
observations. With sites innermost, a CPU works on full vectors and is several times faster. So a
function made of plain operations is traced for one site and replayed on arrays that keep their
trailing axes. Any other function (loops, solvers, callbacks) goes through `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from hvi._jax.jaxpr import ELEMENTWISE, Equation, Program, bind, replay
from hvi._jax.powers import with_quick_powers
from hvi._types import Array, PyTree

_ALONG_LEADING_AXES = frozenset({
    "concatenate", "cumsum", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum",
    "rev", "split", "squeeze",
})  # fmt: skip
_BY_VMAP = frozenset({"dynamic_slice", "gather", "iota", "pad", "reshape", "slice", "transpose"})
_KNOWN = ELEMENTWISE | _ALONG_LEADING_AXES | _BY_VMAP | {"broadcast_in_dim"}


def _vmapped(fn: Callable[..., Any], shape: tuple[int, ...], *args: PyTree) -> Any:
    def over(inner: Callable[..., Any], size: int, axis: int) -> Callable[..., Any]:
        def mapped(*values: PyTree) -> Any:
            axes = jax.tree.map(lambda a: None if a.shape[axis] == 1 else axis, values)
            values = jax.tree.map(lambda a: a.squeeze(axis) if a.shape[axis] == 1 else a, values)
            return jax.vmap(inner, in_axes=axes, out_axes=axis, axis_size=size)(*values)

        return mapped

    return over(over(fn, shape[1], -1), shape[0], -2)(*args)


def _is_plain(program: Program) -> bool:
    nested = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
    return all(
        _is_plain(eqn.params[nested[eqn.primitive.name]])
        if eqn.primitive.name in nested
        else eqn.primitive.name in _KNOWN
        for eqn in program.eqns
    )


def _apply(eqn: Equation, args: list[Any]) -> Any:
    """One operation, on arguments with two trailing axes."""
    if eqn.primitive.name == "jit":
        return _replay(eqn.params["jaxpr"], args)
    name, own = eqn.primitive.name, eqn.outvars[0].aval.shape
    trailing = jnp.broadcast_shapes((1, 1), *(a.shape[-2:] for a in args))
    if name in ELEMENTWISE:
        return bind(eqn, [jnp.broadcast_to(a, own + trailing) for a in args])
    if name in _ALONG_LEADING_AXES:
        return bind(eqn, [jnp.broadcast_to(a, a.shape[:-2] + trailing) for a in args])
    if name == "broadcast_in_dim":
        kept = (*eqn.params["broadcast_dimensions"], len(own), len(own) + 1)
        return jax.lax.broadcast_in_dim(args[0], own + trailing, kept)
    if name == "custom_jvp_call":  # vmap leaves axes in place if all arrays have them
        args = [jnp.broadcast_to(a, a.shape[:-2] + trailing) for a in args]
    if not args:
        return bind(eqn, ())[..., None, None]
    return _vmapped(lambda *values: bind(eqn, values), trailing, *args)


def _with_trailing_axes(value: Array, aval: jax.core.ShapedArray) -> jax.Array:
    return jnp.asarray(value, aval.dtype)[..., None, None]


def _replay(program: Program, args: Sequence[Any]) -> list[Any]:
    return replay(program, args, _apply, _with_trailing_axes)


def map_trailing(
    fn: Callable[..., Any], shape: tuple[int, ...], *args: PyTree, loss: bool = True
) -> Any:
    """Apply `fn` to each (particle, site), given as the last two axes of every array in `args`.

    An axis of length 1 is shared. Each result ends in `shape`. In the `loss`, powers give up
    their last digit for speed. Predictions are exact, and are wanted with sites in front anyway.
    """
    args = jax.tree.map(jnp.asarray, args)
    one_site = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-2], a.dtype), args)
    program, results = jax.make_jaxpr(fn, return_shape=True)(*one_site)
    program, arrays = with_quick_powers(program) if loss else program, jax.tree.leaves(args)
    if loss and _is_plain(program):
        leaves = [jnp.broadcast_to(a, a.shape[:-2] + shape) for a in _replay(program, arrays)]
    else:
        leaves = _vmapped(core.jaxpr_as_fun(program), shape, *arrays)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)
