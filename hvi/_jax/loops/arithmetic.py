"""A program on small arrays, taken apart into operations on single numbers.

A GPU thread holds one lane's numbers in registers, which cannot be indexed. So whatever only moves
or sums numbers is resolved here, once, and what is left is a straight line of arithmetic.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from hvi._jax.jaxpr import CALLS, Equation, Program, bind, called, replay, scan_parts
from hvi._jax.loops.elementary import FORMULAS, NATIVE, converted_flag

_MOST_NUMBERS = 256  # in one array, which is as many as a thread has registers
_MOST_OPERATIONS = 12_000  # each takes about a millisecond to compile, once more for the trial
# Operations each of whose results is a sum of some numbers. From the count of their operands, these
# give the positions of those that hold the numbers. The others are indices.
_LINEAR: dict[str, Callable[[int], list[int]]] = {
    **dict.fromkeys(
        (
            "broadcast_in_dim", "concatenate", "cumsum", "pad", "reduce_sum", "reshape", "rev",
            "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack",
        ),
        lambda n_operand: list(range(n_operand)),
    ),
    **dict.fromkeys(("dynamic_slice", "gather"), lambda _: [0]),
    **dict.fromkeys(("scatter", "scatter-add"), lambda _: [0, 2]),
    "dynamic_update_slice": lambda _: [0, 1],
}  # fmt: skip
_REDUCTIONS = {
    "reduce_and": jax.lax.bitwise_and,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_or": jax.lax.bitwise_or,
    "reduce_prod": jax.lax.mul,
}


class Unfit(Exception):
    """Why a step cannot be one kernel. The message follows the word "because"."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A number that is known only when the program runs. An argument has no `eqn`."""

    eqn: Equation | None = None
    operands: tuple[Number, ...] = ()


Number: TypeAlias = Symbol | np.generic
Numbers: TypeAlias = list[Number]  # those of one array, row by row


class Arithmetic(NamedTuple):
    """A program as a straight line.

    Attributes:
        operations: In an order in which each comes after its operands.
    """

    arguments: list[Numbers]
    operations: list[Symbol]
    results: list[Numbers]

    def __call__(
        self, arguments: list[list[jax.Array]], constant: Callable[[np.generic], jax.Array]
    ) -> list[list[jax.Array]]:
        """The results, where each number is a vector of lanes, as `constant` makes them."""
        symbols = itertools.chain(*self.arguments)
        values = dict(zip(symbols, itertools.chain(*arguments), strict=True))

        def read(number: Number) -> jax.Array:
            return values[number] if isinstance(number, Symbol) else constant(number)

        for symbol in self.operations:
            values[symbol] = bind(symbol.eqn, list(map(read, symbol.operands)))
        return [list(map(read, numbers)) for numbers in self.results]


def _is_known(numbers: Numbers) -> bool:
    return not any(isinstance(number, Symbol) for number in numbers)


def _numbers(value: Any, aval: Any) -> Numbers:
    return list(np.asarray(value, aval.dtype).ravel())


def _array(numbers: Numbers, aval: Any) -> np.ndarray:
    return np.array(numbers, aval.dtype).reshape(aval.shape)


def _positions(aval: Any) -> Int[np.ndarray, "..."]:
    return np.arange(aval.size).reshape(aval.shape)


def _listed(eqn: Equation, results: Any) -> list[Any]:
    return results if eqn.primitive.multiple_results else [results]


@functools.cache
def _equation(operation: Callable[..., jax.Array], *dtypes: np.dtype) -> Equation:
    """That of an operation of `jax.lax` on single numbers."""
    (eqn,) = jax.make_jaxpr(operation)(*(jax.ShapeDtypeStruct((), one) for one in dtypes)).eqns
    return eqn


def _sources(eqn: Equation, args: list[Numbers], data: list[int]) -> list[np.ndarray]:
    """For each result of a linear operation, which numbers of the data it sums: (number, datum)."""
    avals = [atom.aval for atom in eqn.invars]
    dtype = avals[0].dtype if jnp.issubdtype(avals[0].dtype, jnp.floating) else np.float32
    sizes = [avals[k].size for k in data]
    units = np.split(np.eye(sum(sizes), dtype=dtype), np.cumsum(sizes)[:-1], axis=1)

    def at_unit(*parts: jax.Array) -> list[jax.Array]:
        given = {k: part.reshape(avals[k].shape) for k, part in zip(data, parts, strict=True)}
        values = [given[k] if k in given else _array(args[k], avals[k]) for k in range(len(args))]
        return [a.ravel() for a in _listed(eqn, bind(eqn, values))]

    with jax.ensure_compile_time_eval():
        return [np.asarray(a).T for a in jax.jit(jax.vmap(at_unit))(*units)]


class _Builder:
    """Runs a program on `Numbers`, and notes each operation once."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Symbol] = {}

    def run(self, program: Program, args: Sequence[Numbers]) -> list[Numbers]:
        def apply(eqn: Equation, values: list[Numbers]) -> Any:
            results = self._results(eqn, values)
            return results if eqn.primitive.multiple_results else results[0]

        return replay(program, args, apply, _numbers)  # type: ignore[arg-type]

    def _operation(self, eqn: Equation, *operands: Number) -> Symbol:
        # By their bytes, since 0.0 equals -0.0 and NaN does not equal itself.
        names = tuple(a if isinstance(a, Symbol) else (a.dtype, a.tobytes()) for a in operands)
        key = eqn.primitive, tuple(eqn.params.items()), names
        if len(self.made) > _MOST_OPERATIONS:
            raise Unfit(f"the step has over {_MOST_OPERATIONS:,} operations on single numbers")
        return self.made.setdefault(key, Symbol(eqn, operands))

    def _folded(self, operation: Callable[..., jax.Array], terms: Numbers, dtype: Any) -> Number:
        """The terms joined by a binary operation. Only a sum may have none."""
        if not terms:
            return dtype.type(0)
        eqn = _equation(operation, dtype, dtype)
        return functools.reduce(functools.partial(self._operation, eqn), terms)

    def _results(self, eqn: Equation, args: list[Numbers]) -> list[Numbers]:
        name = eqn.primitive.name
        avals = [atom.aval for atom in eqn.invars]
        if any(math.prod(getattr(v.aval, "shape", ())) > _MOST_NUMBERS for v in eqn.outvars):
            raise Unfit(f"the step has an array of over {_MOST_NUMBERS} numbers")
        if name in CALLS:
            return self.run(called(eqn), args)
        if name in FORMULAS:
            formula = functools.partial(FORMULAS[name], **eqn.params)
            return self.run(jax.make_jaxpr(formula)(*avals), args)
        if name == "convert_element_type" and np.bool_ in (
            avals[0].dtype,
            eqn.outvars[0].aval.dtype,
        ):
            formula = functools.partial(converted_flag, dtype=eqn.outvars[0].aval.dtype)
            return self.run(jax.make_jaxpr(formula)(*avals), args)
        if name == "scan":
            return self._unrolled(eqn, args)
        if name == "cond":
            return self._chosen(eqn, args)
        if all(map(_is_known, args)) and not eqn.effects:
            with jax.ensure_compile_time_eval():
                values = _listed(eqn, bind(eqn, list(map(_array, args, avals))))
            return [_numbers(a, var.aval) for a, var in zip(values, eqn.outvars, strict=True)]
        if name in NATIVE:
            return [self._elementwise(eqn, args)]
        if name in _LINEAR:
            return self._linear(eqn, args)
        if name in _REDUCTIONS:
            return [self._reduced(eqn, args[0])]
        if name == "dot_general":
            return [self._product(eqn, *args)]
        raise Unfit(f"the step uses {name}")

    def _elementwise(self, eqn: Equation, args: list[Numbers]) -> Numbers:
        shape = eqn.outvars[0].aval.shape
        operands = [
            [numbers[k] for k in np.broadcast_to(_positions(atom.aval), shape).flat]
            for numbers, atom in zip(args, eqn.invars, strict=True)
        ]
        return [self._operation(eqn, *these) for these in zip(*operands, strict=True)]

    def _linear(self, eqn: Equation, args: list[Numbers]) -> list[Numbers]:
        data = _LINEAR[eqn.primitive.name](len(args))
        if not all(_is_known(numbers) for k, numbers in enumerate(args) if k not in data):
            raise Unfit("the step indexes an array by a value that is not written in it")
        numbers = [number for k in data for number in args[k]]
        dtype = eqn.outvars[0].aval.dtype
        sources = _sources(eqn, args, data)
        if not all(np.isin(a, (0, 1)).all() for a in sources):
            raise Unfit("the step indexes beyond the end of an array")
        return [
            [self._folded(jax.lax.add, [*itertools.compress(numbers, row)], dtype) for row in rows]
            for rows in sources
        ]

    def _reduced(self, eqn: Equation, numbers: Numbers) -> Numbers:
        aval = eqn.invars[0].aval
        axes = eqn.params["axes"]
        groups = np.moveaxis(_positions(aval), axes, range(-len(axes), 0))
        operation = _REDUCTIONS[eqn.primitive.name]
        return [
            self._folded(operation, [numbers[k] for k in group], aval.dtype)
            for group in groups.reshape(eqn.outvars[0].aval.size, -1)
        ]

    def _product(self, eqn: Equation, left: Numbers, right: Numbers) -> Numbers:
        dtype = eqn.outvars[0].aval.dtype
        if any(atom.aval.dtype != dtype for atom in eqn.invars):
            raise Unfit("the step has a matrix product of mixed types")

        def arranged(side: int) -> Int[np.ndarray, "batch free summed"]:
            summed, batch = (list(axes[side]) for axes in eqn.params["dimension_numbers"])
            at = _positions(eqn.invars[side].aval)
            free = [k for k in range(at.ndim) if k not in summed + batch]
            sizes = [math.prod(at.shape[k] for k in axes) for axes in (batch, free, summed)]
            return at.transpose(batch + free + summed).reshape(sizes)

        times = functools.partial(self._operation, _equation(jax.lax.mul, dtype, dtype))
        results = []
        for rows, columns in zip(arranged(0), arranged(1), strict=True):
            for row, column in itertools.product(rows, columns):
                terms: Numbers = [
                    times(left[j], right[k]) for j, k in zip(row, column, strict=True)
                ]
                results.append(self._folded(jax.lax.add, terms, dtype))
        return results

    def _unrolled(self, eqn: Equation, args: list[Numbers]) -> list[Numbers]:
        """A loop inside the step, such as one over parts of a day."""
        constants, carry, xs = (args[part] for part in scan_parts(eqn))
        length = eqn.params["length"]
        outputs = {}
        for t in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            now = [x[t * len(x) // length : (t + 1) * len(x) // length] for x in xs]
            results = self.run(eqn.params["jaxpr"], [*constants, *carry, *now])
            outputs[t] = results[len(carry) :]
            carry = results[: len(carry)]
        by_output = zip(*(outputs[t] for t in range(length)), strict=True)
        return [*carry, *([*itertools.chain(*steps)] for steps in by_output)]

    def _chosen(self, eqn: Equation, args: list[Numbers]) -> list[Numbers]:
        """Every branch runs, as under `vmap`, and the index picks among their results."""

        def all_branches(index: jax.Array, *operands: jax.Array) -> list[jax.Array]:
            first, *others = (replay(one, operands, bind) for one in eqn.params["branches"])
            for k, results in enumerate(others, start=1):
                first = [jnp.where(index == k, a, b) for a, b in zip(results, first, strict=True)]
            return first

        return self.run(jax.make_jaxpr(all_branches)(*(a.aval for a in eqn.invars)), args)


def arithmetic_of(program: Program) -> Arithmetic:
    """Without the operations that no result needs. Raises `Unfit` if there is no such form."""
    if any(aval.size > _MOST_NUMBERS for aval in program.in_avals):
        raise Unfit(f"the step has an array of over {_MOST_NUMBERS} numbers")
    builder = _Builder()
    arguments: list[Numbers] = [[Symbol() for _ in range(a.size)] for a in program.in_avals]
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = builder.run(program, arguments)
    needed = {number for numbers in results for number in numbers if isinstance(number, Symbol)}
    for symbol in reversed(builder.made.values()):
        if symbol in needed:
            needed.update(a for a in symbol.operands if isinstance(a, Symbol))
    return Arithmetic(arguments, [v for v in builder.made.values() if v in needed], results)
