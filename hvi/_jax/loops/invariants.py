"""Taking out of a scan the work that is the same at every step.

Users write such work into their step: a matrix of rates, a unit hydrograph, `log(Q10)`. XLA does
not move its gradient out of the loop, and that can be most of a step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import jax
from jax.extend import core

from hvi._jax.jaxpr import Equation, pruned, run_equations
from hvi._jax.loops.scans import Operands, Scan, Scanned


def _variables(atoms: Iterable[core.Var | core.Literal]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _following(eqns: list[Equation], sources: Collection[core.Var]) -> set[core.Var]:
    """The `sources`, and all that is computed from any of them."""
    reached = set(sources)
    for eqn in eqns:
        if not reached.isdisjoint(_variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def hoisted(scan: Scan, operands: Operands) -> tuple[Scan, Operands]:
    """The same scan. Its constants are now all that its step makes of the former ones alone.

    Work on plain numbers stays in the step too, where the compiler simplifies it.
    """
    program, shapes = jax.make_jaxpr(scan.on_lanes, return_shape=True)(operands.at_a_step)
    program = pruned(program)
    jaxpr = program.jaxpr
    constants = jaxpr.invars[: len(operands.constants)]
    changing = jaxpr.invars[len(operands.constants) :]
    varying = _following(jaxpr.eqns, changing)
    invariant = _following(jaxpr.eqns, constants) - varying
    before = [eqn for eqn in jaxpr.eqns if varying.isdisjoint(eqn.outvars)]
    within = [eqn for eqn in jaxpr.eqns if invariant.isdisjoint(eqn.outvars)]
    read = _variables([*(atom for eqn in within for atom in eqn.invars), *jaxpr.outvars])
    handed_in = [var for var in dict.fromkeys(read) if var in invariant]
    numbers = dict(zip(jaxpr.constvars, program.consts, strict=True))

    def on_lanes(now: Operands) -> Scanned:
        known = dict(zip([*handed_in, *changing], jax.tree.leaves(now), strict=True))
        results = run_equations(within, numbers | known, jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    known = dict(zip(constants, operands.constants, strict=True))
    once = run_equations(before, numbers | known, handed_in)
    return scan._replace(on_lanes=on_lanes), operands._replace(constants=once)
