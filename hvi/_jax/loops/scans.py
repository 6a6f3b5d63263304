"""A long scan, and the interface of the ways to run one.

A lane is one pair of a draw and a site. Arrays end in two axes of lanes, and an axis along which
an array does not vary has length 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from hvi._jax.jaxpr import CALLS, Program, called, equations, scan_parts
from hvi._types import Array, PyTree

Scanned: TypeAlias = tuple[list[Any], list[Any]]  # the carry, and the outputs
MANY_STEPS = 48  # a shorter loop is not worth laying out
_OPEN_ENDED = 256  # the steps that a `while` loop counts for


class Operands(NamedTuple):
    """Those of a scan, or of one of its steps. For a scan, `xs` have a first axis of steps.

    The lists hold arrays, or something about each array, such as a flag or a shape.
    """

    constants: list[Any]
    carry: list[Any]
    xs: list[Any]

    @property
    def lanes(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(a.shape[-2:] for a in jax.tree.leaves(self)))

    @property
    def at_a_step(self) -> Operands:
        """A scan's, with the shapes that one step gets of `xs`."""
        return self._replace(xs=[jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in self.xs])

    def where(self, flags: Operands) -> Operands:
        return Operands(
            *(list(itertools.compress(*part)) for part in zip(self, flags, strict=True))
        )

    def with_others(self, flags: Operands, others: Operands) -> Operands:
        """With `others` in the places that `where` takes."""
        new = iter(jax.tree.leaves(others))
        return jax.tree.map(lambda flag, a: next(new) if flag else a, flags, self)


class Scan(NamedTuple):
    """A loop of a known length.

    Attributes:
        step: One step at one lane, from the flat operands to the flat results.
        on_lanes: The same on arrays with axes of lanes.
    """

    step: Program
    on_lanes: Callable[[Operands], Scanned]
    n_step: int

    def plain(self, operands: Operands, unroll: int = 1) -> Scanned:
        """As XLA's own loop. The gradient keeps only each step's carry, and repeats the rest."""

        def step(carry: list[Array], x: list[Array]) -> Scanned:
            return self.on_lanes(Operands(operands.constants, carry, x))

        if self.n_step >= MANY_STEPS:
            step = jax.checkpoint(step, prevent_cse=False)
        return jax.lax.scan(step, operands.carry, operands.xs, self.n_step, unroll=unroll)


class Looping:
    """How long scans run on one kind of processor.

    Attributes:
        notes: What it has made of the scans so far, in words for `FitInfo.time_loop`.
    """

    def __init__(self) -> None:
        self.notes: set[str] = set()

    def site_by_site(self, n_draw: int) -> bool:
        """Whether a program with a long scan is best run on one site's draws at a time."""
        return False

    def run(self, scan: Scan, operands: Operands) -> Scanned:
        """The last carry, and the outputs of all steps. There is no forward-mode derivative."""
        raise NotImplementedError

    def note_plain(self, reason: object) -> None:
        self.notes.add(f"XLA's loop, because {reason}")


def longest_loop(program: Program) -> int:
    """The steps of a program's longest loop, or 0 if that is too short to be worth tuning."""
    longest = 0
    for eqn in equations(program):
        if eqn.primitive.name == "scan":
            longest = max(longest, eqn.params["length"])
        if eqn.primitive.name == "while":
            longest = max(longest, _OPEN_ENDED)
    return longest if longest >= MANY_STEPS else 0


def footprint(program: Program) -> int:
    """About the most bytes that one lane of a program takes, with its gradient.

    The gradient needs the operands of products and functions, and each step's carry. It also has a
    cotangent for each value, but XLA fuses most values away. So each of them counts once.
    """
    total = 0
    for eqn in program.eqns:
        name = eqn.primitive.name
        sizes = [bytes_of(var.aval) for var in eqn.outvars]
        if name in CALLS:
            total += footprint(called(eqn))
        elif name == "scan":
            n_carry = len(eqn.invars[scan_parts(eqn)[1]])
            total += eqn.params["length"] * sum(sizes[:n_carry]) + sum(sizes)
            total += footprint(eqn.params["jaxpr"])
        elif name == "while":
            total += _OPEN_ENDED * sum(sizes)
        else:
            total += sum(sizes)
    return total


def bytes_of(shapes: PyTree) -> int:
    """Those of the arrays of numbers among these arrays or shapes."""
    return sum(
        math.prod(a.shape) * a.dtype.itemsize
        for a in jax.tree.leaves(shapes)
        if hasattr(a, "dtype") and not jnp.issubdtype(a.dtype, jax.dtypes.extended)
    )
