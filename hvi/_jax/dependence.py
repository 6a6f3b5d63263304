"""Which results of a traced function are computed from some marked entries of its arguments.

Marks are carried through the program beside the values. Unlike a trial value or a NaN, a mark
also passes a threshold, a cast to a class code and a table look-up. It stops at a branch that is
not taken, and at a factor that is zero and unmarked.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jaxtyping import Bool

from hvi._jax.jaxpr import CALLS, ELEMENTWISE, Equation, Program, bind, called, replay, scan_parts
from hvi._jax.loops.iteration import is_iteration, iteration_parts
from hvi._types import Array, PyTree

Mark: TypeAlias = Bool[Array, "..."]


class Opaque(Exception):
    """A mark reached an operation that cannot be followed, such as a `while` loop."""


class _Marked(NamedTuple):
    """A value, and which of its entries are marked; None if no mark can reach it."""

    value: Any
    mark: Mark | None = None

    @property
    def full(self) -> Mark:
        return jnp.zeros(jnp.shape(self.value), bool) if self.mark is None else self.mark

    @property
    def counts(self) -> Mark:
        """Where it is, or could be, other than zero."""
        return (self.value != 0) | self.full


def _any(eqn: Equation, args: list[_Marked]) -> Mark:
    marks = functools.reduce(jnp.logical_or, (a.mark for a in args if a.mark is not None))
    return jnp.broadcast_to(marks, eqn.outvars[0].aval.shape)


def _product(eqn: Equation, args: list[_Marked]) -> Mark:
    return _any(eqn, args) & args[0].counts & args[1].counts


def _selected(eqn: Equation, args: list[_Marked]) -> Mark:
    return args[0].full | bind(eqn, [args[0].value, *(a.full for a in args[1:])])


def _moved(eqn: Equation, args: list[_Marked]) -> Any:
    return bind(eqn, [a.full for a in args])


def _moved_by_index(indices: slice, eqn: Equation, args: list[_Marked]) -> Mark:
    operands = [a.full.astype(a.value.dtype) for a in args]
    operands[indices] = [a.value for a in args[indices]]
    return (bind(eqn, operands) != 0) | jnp.array([a.full.any() for a in args[indices]]).any()


def _gathered(eqn: Equation, args: list[_Marked]) -> Mark:
    source, index = args
    mark = bind(eqn, [source.full, index.value], fill_value=False)
    if index.mark is None:
        return mark
    outside = jnp.where(index.mark, -1, 0)  # so that a marked index gives the fill value
    fill = {"mode": jax.lax.GatherScatterMode.FILL_OR_DROP, "fill_value": True}
    return mark | bind(eqn, [jnp.zeros_like(source.full), outside], **fill)


def _reduced(eqn: Equation, args: list[_Marked]) -> Mark:
    return cast(Mark, args[0].full.any(axis=tuple(eqn.params["axes"])))


def _sorted(eqn: Equation, args: list[_Marked]) -> list[Mark]:
    lines = _any(eqn, args).any(axis=eqn.params["dimension"], keepdims=True)
    return [jnp.broadcast_to(lines, a.value.shape) for a in args]


def _accumulated(eqn: Equation, args: list[_Marked]) -> Mark:
    return (
        jax.lax.cummax(jnp.asarray(args[0].full, int), eqn.params["axis"], eqn.params["reverse"])
        > 0
    )


def _sum_of_products(eqn: Equation, args: list[_Marked]) -> Mark:
    def summed(a: Mark, b: Mark) -> Mark:
        return bind(eqn, [a.astype("f4"), b.astype("f4")], preferred_element_type=None) > 0.5

    return summed(args[0].full, args[1].counts) | summed(args[0].counts, args[1].full)


def _scan(eqn: Equation, args: list[_Marked]) -> list[_Marked]:
    constants, carry, xs = (args[part] for part in scan_parts(eqn))

    def step(carry: list[_Marked], x: list[_Marked]) -> tuple[list[_Marked], list[_Marked]]:
        results = _follow(eqn.params["jaxpr"], [*constants, *carry, *x])
        return [a._replace(mark=a.full) for a in results[: len(carry)]], results[len(carry) :]

    start = [a._replace(mark=a.full) for a in carry]
    last, ys = jax.lax.scan(step, start, xs, eqn.params["length"], eqn.params["reverse"])
    return [*last, *ys]


def _iteration(eqn: Equation, args: list[_Marked]) -> list[_Marked]:
    constants, first = (args[part] for part in iteration_parts(eqn))

    def trip(carry: list[_Marked]) -> list[_Marked]:
        results = _follow(eqn.params["body_jaxpr"], [*constants, *carry])
        return [a._replace(mark=a.full | carry[0].full) for a in results]

    start = [a._replace(mark=a.full) for a in first]
    return jax.lax.while_loop(lambda carry: ~carry[0].value, trip, start)


def _cond(eqn: Equation, args: list[_Marked]) -> list[_Marked]:
    def branch(program: Program) -> list[_Marked]:
        return [a._replace(mark=a.full | args[0].full) for a in _follow(program, args[1:])]

    branches = [functools.partial(branch, program) for program in eqn.params["branches"]]
    return jax.lax.switch(args[0].value, branches)


def _call(eqn: Equation, args: list[_Marked]) -> list[_Marked]:
    return _follow(called(eqn), args)


_NESTED = {"cond": _cond, "scan": _scan, **dict.fromkeys((*CALLS, "custom_vmap_call"), _call)}
_MORE_ELEMENTWISE = (
    "eq_to igamma igammac le_to lt_to nextafter regularized_incomplete_beta shift_right_logical "
    "xla_metadata_value"
)
_MOVES = "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose"
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_RULES: dict[str, Callable[[Equation, list[_Marked]], Any]] = {
    **dict.fromkeys((*ELEMENTWISE, *_MORE_ELEMENTWISE.split()), _any),
    **dict.fromkeys((*_MOVES.split(), "unstack"), _moved),
    **dict.fromkeys(_REDUCTIONS.split(), _reduced),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _accumulated),
    **dict.fromkeys(("conv_general_dilated", "dot_general"), _sum_of_products),
    **dict.fromkeys(("scatter", "scatter-add"), functools.partial(_moved_by_index, slice(1, 2))),
    "dynamic_slice": functools.partial(_moved_by_index, slice(1, None)),
    "dynamic_update_slice": functools.partial(_moved_by_index, slice(2, None)),
    "gather": _gathered,
    "mul": _product,
    "and": _product,
    "select_n": _selected,
    "sort": _sorted,
}


def _apply(eqn: Equation, args: list[_Marked]) -> Any:
    name, marks = eqn.primitive.name, None
    if any(a.mark is not None for a in args):
        if name in _NESTED:
            return _NESTED[name](eqn, args)
        if is_iteration(eqn):
            return _iteration(eqn, args)
        if name not in _RULES:
            raise Opaque
        marks = _RULES[name](eqn, args)
    values = bind(eqn, [a.value for a in args])
    if eqn.primitive.multiple_results:
        return list(map(_Marked, values, marks or [None] * len(values)))
    return _Marked(values, marks)


def _follow(program: Program, args: Sequence[Any]) -> list[_Marked]:
    def constant(value: Array, aval: jax.core.ShapedArray) -> _Marked:
        return _Marked(jnp.asarray(value, aval.dtype))

    return replay(program, args, _apply, constant)


def follow(fn: Callable[[PyTree], PyTree], args: PyTree, marks: PyTree) -> tuple[PyTree, PyTree]:
    """`fn(args)` and its marks. `marks` is shaped like `args`, with None for an unmarked array.

    Raises:
        Opaque: If the marks cannot be followed.
    """
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(args)
    paired = jax.tree.map(_Marked, args, marks)
    leaves = jax.tree.leaves(paired, is_leaf=lambda a: isinstance(a, _Marked))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = _follow(program, leaves)
    parts = [a.value for a in results], [a.full for a in results]
    return tuple(jax.tree.unflatten(jax.tree.structure(shapes), part) for part in parts)
