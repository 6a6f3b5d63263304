"""Mapping a function of one site over trailing (particle, site) axes.

`jax.vmap` moves mapped axes to the front, so the innermost loop runs over a site's few
observations. With sites innermost, a CPU works on full vectors and is several times faster. So a
function made of plain operations, or one that scans over many steps, is traced for one site and
replayed on arrays that keep their trailing axes. Any other goes through `vmap`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from hvi._jax import products, series
from hvi._jax.jaxpr import (
    CALLS,
    ELEMENTWISE,
    Equation,
    Program,
    bind,
    called,
    calls_python,
    equations,
    pruned,
    replay,
    scan_parts,
)
from hvi._jax.loops.blocks import InBlocks
from hvi._jax.loops.iteration import is_iteration, iteration_parts
from hvi._jax.loops.scans import MANY_STEPS, Looping, Operands, Scan, Scanned, longest_loop
from hvi._jax.powers import with_quick_powers
from hvi._types import Array, PyTree

_ALONG_LEADING_AXES = frozenset({
    "concatenate", "cumsum", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum",
    "rev", "split", "squeeze", "stack", "unstack",
})  # fmt: skip
_BY_VMAP = frozenset({"dynamic_slice", "gather", "iota", "pad", "reshape", "slice", "transpose"})
# Forms that keep the lanes in a CPU's vectors, in programs with a long scan. Each may decline.
_IN_VECTORS: dict[str, Callable[..., Array | None]] = {
    "slice": series.sliced,
    "conv_general_dilated": series.convolved,
    "dot_general": products.on_lanes,
}
_FEW_STEPS = 4  # the least that make a block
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
    nested = "jit", "custom_jvp_call", "call_hi_primitive"
    return all(
        _is_plain(called(eqn)) if eqn.primitive.name in nested else eqn.primitive.name in _KNOWN
        for eqn in program.eqns
    )


def _is_long_scan(program: Program) -> bool:
    """Solvers with steps of their own choosing are best left whole."""
    loops = (eqn for eqn in equations(program) if eqn.primitive.name == "while")
    simple = all(map(is_iteration, loops)) and not calls_python(program)
    return simple and longest_loop(program) > 0


def _widened(a: Array, trailing: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(a, a.shape[:-2] + trailing)


def _with_trailing_axes(value: Array, aval: jax.core.ShapedArray) -> jax.Array:
    typed = value if hasattr(value, "dtype") and value.dtype == aval.dtype else None
    return jnp.asarray(value, aval.dtype if typed is None else None)[..., None, None]


@dataclass(frozen=True)
class _Replay:
    """Runs a program of one site on arrays with two trailing axes.

    Attributes:
        repeats: Whether the program runs through a series again and again, as a spin-up does.
            Laying out such a scan then pays even if it is short: it halves a gradient's time.
    """

    looping: Looping
    long: bool
    repeats: bool = False

    def __call__(self, program: Program, args: Sequence[Any]) -> list[Any]:
        return replay(program, args, self._apply, _with_trailing_axes)

    def _scan(self, eqn: Equation, args: list[Any], trailing: tuple[int, ...]) -> list[Any]:
        constants, carry, xs = (args[part] for part in scan_parts(eqn))
        step = eqn.params["jaxpr"]
        ordered = (lambda a: a[::-1]) if eqn.params["reverse"] else (lambda a: a)

        def on_lanes(now: Operands) -> Scanned:
            results = replace(self, repeats=False)(step, jax.tree.leaves(now))
            new = [_widened(a, b.shape[-2:]) for a, b in zip(results, now.carry, strict=False)]
            return new, results[len(new) :]

        scan = Scan(step, on_lanes, eqn.params["length"])
        carry = [_widened(a, trailing) for a in carry]
        arguments = Operands(constants, carry, list(map(ordered, xs)))
        least = _FEW_STEPS if self.repeats and xs else MANY_STEPS
        if scan.n_step < least:
            carry, ys = scan.plain(arguments)
        else:
            carry, ys = self.looping.run(scan, arguments)
        return [*carry, *map(ordered, ys)]

    def _iteration(self, eqn: Equation, args: list[Any], trailing: tuple[int, ...]) -> list[Any]:
        """A lane that is done keeps its values, so that they do not depend on the other lanes."""
        constants, first = (args[part] for part in iteration_parts(eqn))

        def trip(carry: list[Array]) -> list[Array]:
            new = self(eqn.params["body_jaxpr"], [*constants, *carry])
            pairs = zip(carry, new, strict=True)
            return [jnp.where(jnp.broadcast_to(carry[0], a.shape), a, b) for a, b in pairs]

        carry = [_widened(a, trailing) for a in first]
        return jax.lax.while_loop(lambda carry: ~carry[0].all(), trip, carry)

    def _apply(self, eqn: Equation, args: list[Any]) -> Any:
        name, trailing = (
            eqn.primitive.name,
            jnp.broadcast_shapes((1, 1), *(a.shape[-2:] for a in args)),
        )
        if name == "jit":
            return self(eqn.params["jaxpr"], args)
        if name == "scan":
            return self._scan(eqn, args, trailing)
        if is_iteration(eqn):
            return self._iteration(eqn, args, trailing)
        if self.long and name in _IN_VECTORS:
            result = _IN_VECTORS[name](eqn, *args)
            if result is not None:
                return result
        own = eqn.outvars[0].aval.shape
        if name in ELEMENTWISE:
            return bind(eqn, [jnp.broadcast_to(a, own + trailing) for a in args])
        if name in _ALONG_LEADING_AXES:
            return bind(eqn, [_widened(a, trailing) for a in args])
        if name == "broadcast_in_dim":
            kept = (*eqn.params["broadcast_dimensions"], len(own), len(own) + 1)
            return jax.lax.broadcast_in_dim(args[0], own + trailing, kept)
        if name in CALLS:  # vmap leaves axes in place if all arrays have them
            args = [_widened(a, trailing) for a in args]
        if not args:
            return jax.tree.map(lambda a: a[..., None, None], bind(eqn, ()))
        return _vmapped(lambda *values: bind(eqn, values), trailing, *args)


def _over_steps(
    run: _Replay, program: Program, shape: tuple[int, ...], arrays: list[Array]
) -> list[Array]:
    """With the longer of the two axes innermost, or else one site at a time."""
    n_draw, n_site = shape
    if run.looping.site_by_site(n_draw) and n_site > 1:
        own = {k: jnp.moveaxis(a, -1, 0) for k, a in enumerate(arrays) if a.shape[-1] > 1}

        def at_site(own: dict[int, Any]) -> list[Array]:
            some = [own[k][..., None] if k in own else a for k, a in enumerate(arrays)]
            return [a[..., 0] for a in _over_steps(run, program, (n_draw, 1), some)]

        results = jax.lax.scan(lambda _, own: (None, at_site(own)), None, own, n_site)[1]
        return [jnp.moveaxis(a, 0, -1) for a in results]
    turned = (lambda a: a.swapaxes(-2, -1)) if n_draw > n_site else (lambda a: a)
    return [_widened(turned(a), shape) for a in run(program, list(map(turned, arrays)))]


def map_trailing(
    fn: Callable[..., Any],
    shape: tuple[int, ...],
    *args: PyTree,
    loss: bool = True,
    looping: Looping | None = None,
) -> Any:
    """Apply `fn` to each (particle, site), given as the last two axes of every array in `args`.

    An axis of length 1 is shared. Each result ends in `shape`. In the `loss`, powers give up
    their last digit for speed. Predictions are exact, and are wanted with sites in front anyway.
    Long scans run by the `looping`, or else as on a CPU.
    """
    looping = looping or InBlocks()
    args = jax.tree.map(jnp.asarray, args)
    one_site = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-2], a.dtype), args)
    program, results = jax.make_jaxpr(fn, return_shape=True)(*one_site)
    program = pruned(program) if (scans := _is_long_scan(program)) else program
    program, arrays = with_quick_powers(program) if loss else program, jax.tree.leaves(args)
    if scans:
        repeats = any(map(is_iteration, equations(program)))
        leaves = _over_steps(_Replay(looping, True, repeats), program, shape, arrays)
    elif loss and _is_plain(program):
        leaves = [_widened(a, shape) for a in _Replay(looping, False)(program, arrays)]
    else:
        leaves = _vmapped(core.jaxpr_as_fun(program), shape, *arrays)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)
