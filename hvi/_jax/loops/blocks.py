"""Long scans on a CPU.

Starting a kernel takes longer there than one step's arithmetic on a few vectors. So the steps run
in blocks that fit the cache, and XLA is asked to compile a block's loop as one kernel.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from hvi._jax.jaxpr import CALLS, ELEMENTWISE, operations
from hvi._jax.loops.invariants import hoisted
from hvi._jax.loops.scans import Looping, Operands, Scan, Scanned, bytes_of
from hvi._jax.series import rows
from hvi._types import Array, PyTree

VECTOR = 16  # the numbers that a CPU works on at once
_BLOCK_BYTES = 240 << 10  # XLA makes no one kernel of a loop over 256 KiB
_LEAST_BLOCK = 4  # steps; fewer gain nothing
# What XLA can put in such a kernel, also in a gradient. It fails on library calls, and a user's own
# derivative rule could hold one.
_IN_ONE_KERNEL = ELEMENTWISE | (CALLS - {"custom_vjp_call"}) | {
    "argmax", "argmin", "broadcast_in_dim", "concatenate", "cond", "cumsum", "dot_general",
    "dynamic_slice", "dynamic_update_slice", "gather", "iota", "le_to", "lt_to", "pad",
    "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "reshape",
    "rev", "scan", "scatter", "scatter-add", "slice", "split", "squeeze", "stack", "transpose",
    "unstack",
}  # fmt: skip


def _as_one_kernel(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """XLA in JAX 0.10 aborts where it has simplified an argument away, so each gets a use."""

    def with_uses(*args: PyTree) -> PyTree:
        return fn(*args), [a.ravel()[:1] for a in jax.tree.leaves(args)]

    both = set_xla_metadata(
        jax.jit(with_uses)(*args), xla_cpu_small_call="true", inlineable="false"
    )
    return jax.lax.optimization_barrier(both)[0]


def _in_kernels(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn` as one kernel, and its gradient as another, which runs `fn` again."""

    def backward(args: PyTree, bar: PyTree) -> PyTree:
        return jax.vjp(fn, *args)[1](bar)

    wrapped = jax.custom_vjp(lambda *args: _as_one_kernel(fn, *args))
    wrapped.defvjp(
        lambda *args: (_as_one_kernel(fn, *args), args),
        lambda args, bar: _as_one_kernel(backward, args, bar),
    )
    return wrapped


def _block_length(n_step: int, most: int) -> int:
    """Of the lengths near `most`, the one that leaves the least padding."""
    lengths = range(min(most, n_step), min(most, n_step) // 2, -1)
    return min(lengths, key=lambda length: -n_step % length)


def _in_blocks(scan: Scan, operands: Operands, length: int) -> Scanned:
    n_step = scan.n_step
    n_padding = -n_step % length

    def block(constants: PyTree, carry: PyTree, xs: PyTree) -> Scanned:
        def step(carry: PyTree, now: PyTree) -> Scanned:
            x, is_real = now
            new, y = scan.on_lanes(Operands(constants, carry, x))
            if n_padding:
                new = jax.tree.map(lambda a, b: jnp.where(is_real, a, b), new, carry)
            return new, y

        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), carry, xs, length)

    def split(a: Array) -> Array:
        last = jax.lax.stop_gradient(jnp.broadcast_to(a[-1:], (n_padding, *a.shape[1:])))
        return (jnp.concatenate([a, last]) if n_padding else a).reshape(-1, length, *a.shape[1:])

    real = (np.arange(n_step + n_padding) < n_step).reshape(-1, length)
    blocks = jax.tree.map(split, operands.xs), real if n_padding else None
    run = _in_kernels(block)
    carry, ys = jax.lax.scan(
        lambda carry, xs: run(operands.constants, carry, xs), operands.carry, blocks, len(real)
    )

    def joined(y: Array) -> Array:
        y = y.reshape(-1, *y.shape[2:])
        return rows(y, 0, n_step) if n_padding else y

    return carry, jax.tree.map(joined, ys)


class InBlocks(Looping):
    """How long scans run on a CPU."""

    def site_by_site(self, n_draw: int) -> bool:
        return n_draw >= VECTOR

    def run(self, scan: Scan, operands: Operands) -> Scanned:
        scan, operands = hoisted(scan, operands)
        step = jax.jit(scan.on_lanes)  # so that it is traced once
        scan = scan._replace(on_lanes=step)
        one = operands.at_a_step
        traced = step.trace(one)
        others = set(operations(traced.lojax.jaxpr)) - _IN_ONE_KERNEL
        if others:
            self.note_plain(f"the step uses {min(others)}")
            return scan.plain(operands)
        room = _BLOCK_BYTES - bytes_of(operands.constants)
        most = room // max(bytes_of((one.xs, traced.out_info)), 1)
        if most < _LEAST_BLOCK:
            self.note_plain("a step is too large for blocks that fit the cache")
            return scan.plain(operands)
        self.notes.add("one CPU kernel for each block of steps")
        return _in_blocks(scan, operands, _block_length(scan.n_step, most))
