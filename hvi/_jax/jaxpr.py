"""Traced programs: what is in them, running them another way, and telling them apart."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from hvi._jax.random import is_key
from hvi._types import Array, PyTree

Program: TypeAlias = core.ClosedJaxpr
Equation: TypeAlias = Any  # a core.JaxprEqn, whose values are all arrays
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "cbrt", "ceil", "clamp", "convert_element_type", "copy", "cos", "cosh", "digamma", "div", "eq",
    "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow",
    "is_finite", "le", "lgamma", "log", "log1p", "log2", "logistic", "lt", "max", "min", "mul",
    "ne", "neg", "not", "or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor",
})  # fmt: skip
# Operations that only run a program, perhaps with a derivative rule of their own.
CALLS = frozenset({
    "call_hi_primitive", "closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit",
    "remat2",
})  # fmt: skip


def equations(program: Program | core.Jaxpr) -> Iterator[Equation]:
    """Each operation of a program, and of the programs inside it."""
    for eqn in program.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def operations(program: Program | core.Jaxpr) -> Iterator[str]:
    """The names of its `equations`."""
    return (eqn.primitive.name for eqn in equations(program))


def pruned(program: Program) -> Program:
    """Without the work that no result needs, also inside loops."""
    jaxpr, _ = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    return core.ClosedJaxpr(jaxpr, program.consts)


def arguments_read(fn: Callable[[PyTree], PyTree], argument: PyTree) -> list[bool]:
    """For each array of `argument`, whether a result of `fn` is computed from it."""
    program = jax.make_jaxpr(fn)(argument)
    return dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))[1]


def calls_python(program: Program) -> bool:
    callbacks = {"pure_callback", "io_callback", "debug_callback", "debug_print"}
    return not callbacks.isdisjoint(operations(program))


def literals(program: Program | core.Jaxpr) -> Iterator[float]:
    """The numbers that are written into a program, and into the programs inside it."""
    for eqn in equations(program):
        written = (atom.val for atom in eqn.invars if isinstance(atom, core.Literal))
        yield from (float(a) for a in written if np.isrealobj(a) and not np.ndim(a))


def called(eqn: Equation) -> Program:
    """The program inside a call, a checkpoint or a function with its own derivative rule."""
    if eqn.primitive.name == "call_hi_primitive":  # what JAX is turning all of those into
        traced = jax.jit(lambda *values: bind(eqn, values)).trace(*(a.aval for a in eqn.invars))
        return traced.lojax.jaxpr
    inner = next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)
    return inner if isinstance(inner, core.ClosedJaxpr) else core.ClosedJaxpr(inner, ())


def bind(eqn: Equation, values: Sequence[Any], **changes: Any) -> Any:
    """The operation of `eqn` on other values, with some of its settings changed."""
    return eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params | changes))


def scan_parts(eqn: Equation) -> tuple[slice, slice, slice]:
    """Which arguments of a scan are constants, its carry, and those that it steps through."""
    body = eqn.params["jaxpr"]
    n_carry, n_whole = (
        sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))
        for outer, inner in ((eqn.outvars, body.out_avals), (eqn.invars, body.in_avals))
    )
    return slice(n_whole - n_carry), slice(n_whole - n_carry, n_whole), slice(n_whole, None)


def _as_it_is(value: Any, aval: Any) -> Any:
    return value


def run_equations(
    eqns: Sequence[Equation],
    known: dict[core.Var, Any],
    wanted: Sequence[core.Var | core.Literal],
    apply: Callable[[Equation, list[Any]], Any] = bind,
    constant: Callable[[Any, Any], Any] = _as_it_is,
) -> list[Any]:
    """The values that are `wanted`, once the equations have added theirs to those `known`."""

    def read(atom: core.Var | core.Literal) -> Array:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for eqn in eqns:
        results = apply(eqn, [read(atom) for atom in eqn.invars])
        results = results if eqn.primitive.multiple_results else [results]
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in wanted]


def replay(
    program: Program,
    args: Sequence[Array],
    apply: Callable[[Equation, list[Any]], Any],
    constant: Callable[[Any, Any], Any] = _as_it_is,
) -> list[Any]:
    """The results of `program`, where `apply(eqn, values)` stands in for each operation.

    Literals and the program's constants pass through `constant(value, aval)`.
    """
    known = dict(zip(program.jaxpr.invars, args, strict=True))
    for var, value in zip(program.jaxpr.constvars, program.consts, strict=True):
        known[var] = constant(value, var.aval)
    return run_equations(program.eqns, known, program.jaxpr.outvars, apply, constant)


def _numbers(value: Array) -> Hashable:
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)  # type: ignore[arg-type]
    return array.dtype, array.shape, array.tobytes()


def contents(part: object) -> Hashable:
    """A program, or an operation's setting, in full, as nested tuples."""
    if isinstance(part, core.ClosedJaxpr):
        return tuple(map(_numbers, part.consts)), _wiring(part.jaxpr)
    if isinstance(part, core.Jaxpr):
        return _wiring(part)
    if isinstance(part, tuple | list):
        return tuple(map(contents, part))
    if isinstance(part, np.ndarray | jax.Array):
        return _numbers(part)
    return part if isinstance(part, Hashable) else object()


def _wiring(jaxpr: core.Jaxpr) -> Hashable:
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    position = {var: k for k, var in enumerate(made)}

    def read(atoms: Sequence[core.Var | core.Literal]) -> Hashable:
        return tuple(_numbers(a.val) if isinstance(a, core.Literal) else position[a] for a in atoms)

    def operation(eqn: Equation) -> Hashable:
        # A derivative rule is a new object in each trace, and plays no part in running it.
        settings = [item for item in sorted(eqn.params.items()) if item[0] != "jvp_jaxpr_fun"]
        return eqn.primitive, contents(settings), read(eqn.invars)

    return tuple(var.aval for var in made), tuple(map(operation, jaxpr.eqns)), read(jaxpr.outvars)


class Traced:
    """A function as it is now, for arguments like these. It is not for differentiating.

    Calling it runs the trace, not the function. So two that are equal, which takes the same
    operations on the same constants, can share compiled code whatever their functions do later.
    """

    def __init__(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        # Under a new function object, so that JAX does not answer with an earlier trace.
        self.program, self.shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
        self._results = jax.tree.structure(self.shapes)
        self._contents = jax.tree.structure(args), self._results, contents(self.program)
        self._hash = hash(self._contents)

    def __call__(self, *args: PyTree) -> PyTree:
        results = core.jaxpr_as_fun(self.program)(*jax.tree.leaves(args))
        return jax.tree.unflatten(self._results, results)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._contents == other._contents
