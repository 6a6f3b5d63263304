"""A scan as one GPU kernel, and its gradient as another, through Pallas.

Each thread takes one lane through all steps, with the carry in its registers. The forward kernel
keeps each step's carry. From those the backward kernel repeats the steps, last one first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hvi._jax.jaxpr import Program, pruned
from hvi._jax.loops.arithmetic import Arithmetic, arithmetic_of
from hvi._jax.loops.scans import Operands, Scanned
from hvi._jax.zeros import with_strong_zeros
from hvi._types import Array, PyTree

THREADS = 128  # in a block: the warpgroup, on which Mosaic's operations work
Ref: TypeAlias = Any  # an array in the GPU's memory, ([step,] number, row, column)
Registers: TypeAlias = list[list[jax.Array]]  # for each array and each of its numbers, (THREADS,)


class ThreadBlock(NamedTuple):
    """The lanes of one block of threads: a part of one row.

    Attributes:
        constant: Gives each thread its own copy of a number. Mosaic would hold one for all, which
            a loop's carry cannot become, and which loses an integer's sign in a choice.
    """

    row: jax.Array
    columns: Any
    constant: Callable[[np.generic], jax.Array]

    def read(self, refs: Sequence[Ref], *step: jax.Array) -> Registers:
        def numbers(ref: Ref) -> list[jax.Array]:
            row = self.row if ref.shape[-2] > 1 else 0
            return [ref[*step, k, row, self.columns] for k in range(ref.shape[-3])]

        return list(map(numbers, refs))

    def write(self, refs: Sequence[Ref], values: Registers, *step: jax.Array) -> None:
        for ref, numbers in zip(refs, values, strict=True):
            for k, number in enumerate(numbers):
                ref[*step, k, self.row, self.columns] = number


def launch(
    body: Callable[..., None], grid: tuple[int, int], inputs: list[Array], outputs: list[Any]
) -> list[Array]:
    """Run `body(block, *refs)` for each row and block of columns. `outputs` are their shapes."""
    # Imported here, because that takes a third of a second.
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    def constant(number: np.generic) -> jax.Array:
        by_thread = mosaic_gpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
        return mosaic_gpu.layout_cast(jax.lax.full((THREADS,), np.asarray(number)), by_thread)

    def time_loop(*refs: Ref) -> None:
        columns = pallas.ds(jax.lax.axis_index("block") * THREADS, THREADS)
        body(ThreadBlock(jax.lax.axis_index("row"), columns, constant), *refs)

    # Under the other semantics Mosaic infers layouts, which takes minutes for a long step.
    settings = mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane)
    shapes: dict[str, Any] = {
        "out_type" if jax.__version_info__ >= (0, 11) else "out_shape": outputs
    }
    kernel = mosaic_gpu.kernel(
        time_loop, **shapes, grid=grid, grid_names=("row", "block"), compiler_params=settings
    )
    return kernel(*inputs)


def _stored_as(dtype: np.dtype) -> np.dtype:
    """Mosaic cannot keep booleans in memory."""
    return np.dtype(np.int32) if dtype == np.bool_ else dtype


def is_float(a: Any) -> bool:
    return jnp.issubdtype(a.dtype, jnp.floating)


def _on_stored(fn: Callable[..., list[Array]], avals: Sequence[Any]) -> Arithmetic:
    """That of a function of arrays like these, which takes and gives them as they are stored."""

    def converted(*stored: Array) -> list[Array]:
        results = fn(*(a.astype(aval.dtype) for a, aval in zip(stored, avals, strict=True)))
        return [jnp.asarray(a, _stored_as(jnp.result_type(a))) for a in results]

    shapes = [jax.ShapeDtypeStruct(aval.shape, _stored_as(aval.dtype)) for aval in avals]
    return arithmetic_of(pruned(jax.make_jaxpr(converted)(*shapes)))


@dataclass(frozen=True)
class _Lanes:
    """The rows and columns of lanes, and how arrays over them are handed to a kernel."""

    n_row: int
    n_column: int

    @property
    def n_block(self) -> int:
        return -(-self.n_column // THREADS)

    def packed(self, arrays: Sequence[Array], n_lead: int = 0) -> list[Array]:
        """With one axis for a lane's numbers after `n_lead` others, and whole blocks of columns."""

        def one(a: Array) -> Array:
            a = jnp.broadcast_to(a, (*a.shape[:-1], self.n_column)).astype(_stored_as(a.dtype))
            a = a.reshape(*a.shape[:n_lead], math.prod(a.shape[n_lead:-2]), *a.shape[-2:])
            return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -self.n_column % THREADS)])

        return list(map(one, arrays))

    def room(self, avals: Sequence[Any], *lead: int) -> list[Any]:
        """The packed shapes of arrays with such a value at each lane."""
        lanes = self.n_row, self.n_block * THREADS
        return [jax.ShapeDtypeStruct((*lead, a.size, *lanes), _stored_as(a.dtype)) for a in avals]

    def unpacked(self, arrays: Sequence[Array], avals: Sequence[Any]) -> list[Array]:
        def one(a: Array, aval: Any) -> Array:
            shape = *a.shape[:-3], *aval.shape, self.n_row, self.n_column
            return a[..., : self.n_column].reshape(shape).astype(aval.dtype)

        return list(map(one, arrays, avals))

    def run(self, body: Callable[..., None], inputs: PyTree, outputs: PyTree) -> PyTree:
        """`launch` for a `body(block, inputs, outputs)` on trees."""
        structure = jax.tree.structure((inputs, outputs))

        def on_leaves(block: ThreadBlock, *refs: Ref) -> None:
            body(block, *jax.tree.unflatten(structure, refs))

        grid = self.n_row, self.n_block
        results = launch(on_leaves, grid, jax.tree.leaves(inputs), jax.tree.leaves(outputs))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _summed_to(slope: Array, like: Array) -> Array:
    """Over the lanes that share an argument."""
    shared = tuple(axis for axis in (-2, -1) if like.shape[axis] == 1)
    return slope.sum(axis=shared, keepdims=True)


class Kernels:
    """Those of one step, for any number of steps and lanes. Raises `Unfit` if there are none.

    Attributes:
        varies: For each argument, whether a slope is wanted. It is for each float of the carry.
    """

    def __init__(self, step: Program, varies: Operands) -> None:
        self.varies = varies
        self._step = step
        self._avals = jax.tree.unflatten(jax.tree.structure(varies), step.in_avals)
        self._y_avals = step.out_avals[len(varies.carry) :]
        self._forward_step = _on_stored(core.jaxpr_as_fun(step), step.in_avals)
        self._backward_step = self._pulled_back() if self.has_slopes else None

    @property
    def has_slopes(self) -> bool:
        return any(jax.tree.leaves(self.varies))

    def _pulled_back(self) -> Arithmetic:
        """From a step's operands and its float results' cotangents, to the wanted slopes."""
        n_operand = len(self._step.in_avals)

        def floats(varied: Operands, operands: Operands) -> list[jax.Array]:
            values = jax.tree.leaves(operands.with_others(self.varies, varied))
            results = map(jnp.asarray, core.jaxpr_as_fun(self._step)(*values))
            return list(filter(is_float, results))

        def pulled_back(*values: Array) -> list[Array]:
            operands = jax.tree.unflatten(jax.tree.structure(self.varies), values[:n_operand])
            # No later rewrite can reach into a kernel, so it always has strong zeros.
            step = with_strong_zeros(floats)
            _, pull_back = jax.vjp(
                lambda varied: step(varied, operands), operands.where(self.varies)
            )
            return jax.tree.leaves(pull_back(list(values[n_operand:])))

        cotangents = list(filter(is_float, self._step.out_avals))
        return _on_stored(pulled_back, [*self._step.in_avals, *cotangents])

    def forward(self, operands: Operands, n_step: int, keep: bool) -> tuple[Scanned, list[Array]]:
        """The results; and if they are to be kept, the carries for `backward`."""
        lanes = _Lanes(*operands.lanes)
        avals = self._avals
        step = self._forward_step

        def body(block: ThreadBlock, inputs: Operands, outputs: tuple[list[Ref], ...]) -> None:
            last, ys, kept = outputs
            constants = block.read(inputs.constants)

            def advance(t: jax.Array, carry: Registers) -> Registers:
                if keep:
                    block.write(kept, carry, t)
                results = step([*constants, *carry, *block.read(inputs.xs, t)], block.constant)
                block.write(ys, results[len(carry) :], t)
                return results[: len(carry)]

            first = block.read(inputs.carry)
            block.write(last, jax.lax.fori_loop(np.int32(0), np.int32(n_step), advance, first))

        constants, carry, xs = operands
        inputs = Operands(lanes.packed(constants), lanes.packed(carry), lanes.packed(xs, 1))
        room_to_keep = lanes.room(avals.carry, n_step) if keep else []
        outputs = lanes.room(avals.carry), lanes.room(self._y_avals, n_step), room_to_keep
        last, ys, kept = lanes.run(body, inputs, outputs)
        return (lanes.unpacked(last, avals.carry), lanes.unpacked(ys, self._y_avals)), kept

    def backward(
        self, n_step: int, operands: Operands, kept: list[Array], cotangents: Scanned
    ) -> Operands:
        """The slopes in the operands that vary, from the cotangents of the float results."""
        lanes = _Lanes(*operands.lanes)
        varied = operands.where(self.varies)
        avals = self._avals.where(self.varies)
        step = self._backward_step
        assert step is not None
        n_sum = len(varied.constants)
        n_carry = len(varied.carry)

        def body(block: ThreadBlock, inputs: tuple[list[Ref], ...], slopes: Operands) -> None:
            constant_refs, kept, xs, carry_bar, ys_bar = inputs
            constants = block.read(constant_refs)

            def retreat(k: jax.Array, state: tuple[Registers, Registers]) -> tuple[Registers, ...]:
                sums, carry_bar = state
                t = n_step - 1 - k
                at_step = [*constants, *block.read(kept, t), *block.read(xs, t)]
                found = step([*at_step, *carry_bar, *block.read(ys_bar, t)], block.constant)
                block.write(slopes.xs, found[n_sum + n_carry :], t)
                sums = jax.tree.map(jnp.add, sums, found[:n_sum])
                return sums, found[n_sum : n_sum + n_carry]

            zeros = [[block.constant(a.dtype.type(0))] * a.size for a in avals.constants]
            state = zeros, block.read(carry_bar)
            state = jax.lax.fori_loop(np.int32(0), np.int32(n_step), retreat, state)
            block.write(slopes.constants, state[0])
            block.write(slopes.carry, state[1])

        given = lanes.packed(operands.constants), kept, lanes.packed(operands.xs, 1)
        inputs = *given, lanes.packed(cotangents[0]), lanes.packed(cotangents[1], 1)
        outputs = Operands(
            lanes.room(avals.constants), lanes.room(avals.carry), lanes.room(avals.xs, n_step)
        )
        slopes = Operands(*map(lanes.unpacked, lanes.run(body, inputs, outputs), avals))
        return jax.tree.map(_summed_to, slopes, varied)
