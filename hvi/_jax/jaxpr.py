"""Running a traced program again, with each operation done another way."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core


def replay(
    program: Any,
    args: Sequence[Any],
    apply: Callable[[Any, list[Any]], Any],
    constant: Callable[[Any, Any], Any] = lambda value, aval: value,
) -> list[Any]:
    """The results of a closed jaxpr, where `apply(eqn, values)` stands in for each operation.

    Literals and the program's constants pass through `constant(value, aval)`.
    """
    known = dict(zip(program.jaxpr.invars, args, strict=True))
    for var, value in zip(program.jaxpr.constvars, program.consts, strict=True):
        known[var] = constant(value, var.aval)

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for eqn in program.eqns:
        found = apply(eqn, [read(atom) for atom in eqn.invars])
        known.update(
            zip(eqn.outvars, found if eqn.primitive.multiple_results else [found], strict=True)
        )
    return [read(atom) for atom in program.jaxpr.outvars]
