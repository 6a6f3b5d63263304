"""Starting a model that steps through time in balance with its first rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from hvi._errors import listing, require_count
from hvi._jax.jaxpr import arguments_read
from hvi._model.fixed_point import Vector, fixed_point
from hvi._model.process import named_states
from hvi._types import Array, Arrays, PyTree

Advance = Callable[[PyTree, PyTree], PyTree]  # from a state and one row, to the next state


@dataclass(frozen=True)
class SteadyState:
    """A `StepModel`'s spin-up: states start where repeating the first rows would leave them.

    With `F` the run through those rows, it solves `F(state) = state` at each site and draw, from
    the guess that `init` gives. So a slow pool costs no more than a fast one.

    Attributes:
        states: The names of the states that start so. The others start as `init` says, although
            those that the named ones depend on come into balance with them during the spin-up.
        steps: The number of first rows that are repeated, such as those of one or more whole years.
        then: `then(state, theta)` turns that state into the start, for a site that is not in
            balance. It returns all states, as `init` does.

    Examples:
        >>> import hvi, numpy as np
        >>> def year(theta, state, x):
        ...     soil = state["soil"] + x["litter"] - state["soil"] / theta["turnover"]
        ...     return {"soil": soil}, soil
        >>> spin_up = hvi.SteadyState(["soil"], steps=2)
        >>> f = hvi.StepModel(year, lambda theta, x: {"soil": 0.0}, spin_up=spin_up)
        >>> f({"turnover": 100.0}, {"litter": np.array([3.0, 3.0, 13.0])}).round().tolist()
        [300.0, 300.0, 310.0]
    """

    states: Sequence[str]
    steps: int
    then: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        names = (self.states,) if isinstance(self.states, str) else self.states
        names = tuple(names) if isinstance(names, Iterable) else ()
        if not (names and all(isinstance(name, str) for name in names)):
            raise ValueError(
                f'A SteadyState needs the names of states, such as ["soil"], got {self.states!r}.'
            )
        if not (self.then is None or callable(self.then)):
            raise TypeError("A SteadyState's then must be a function of (state, theta).")
        object.__setattr__(self, "states", names)
        object.__setattr__(self, "steps", require_count("steps", self.steps))

    def _named(self, states: Arrays) -> list[str]:
        """The arrays that it names. The name of a container stands for all that is in it."""
        named = []
        for given in self.states:
            found = [name for name in states if f"{name}/".startswith(f"{given}/")]
            if not found:
                raise ValueError(
                    f"The SteadyState names {given!r}, and init gives the states "
                    f"{listing(states, 30)}. Name some of those."
                )
            named += found
        whole = [name for name in named if not _is_float(states[name])]
        if whole:
            raise ValueError(
                f"The SteadyState names {listing(whole)}, which init gives as whole numbers or "
                "flags. Start each at a float, such as 0.0, or leave it out."
            )
        return named

    def balanced(self, advance: Advance, guess: PyTree, rows: PyTree) -> tuple[PyTree, Arrays]:
        """`guess` with the named states in balance, and by name whether a state finds none.

        Args:
            advance: Gives the next state from a state and one row.
            guess: What `init` gave, as arrays.
            rows: The series.

        Returns:
            The state before `then`, and those flags.
        """
        states = named_states(guess)
        named = self._named(states)
        rows = jax.tree.map(lambda a: a[: self.steps], rows)
        n_step = len(jax.tree.leaves(rows)[0])

        def as_state(changed: Arrays) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(guess), (states | changed).values())

        def run(start: Arrays) -> tuple[Arrays, Arrays]:
            """These states after the rows, and their largest sizes on the way."""

            def step(so_far: tuple[PyTree, Arrays], row: PyTree) -> tuple[PyTree, None]:
                state = advance(so_far[0], row)
                now = named_states(jax.lax.stop_gradient(state))
                sizes = {k: jnp.maximum(a, jnp.abs(now[k])) for k, a in so_far[1].items()}
                return (state, sizes), None

            first = as_state(start), jax.tree.map(jnp.zeros_like, start)
            (last, sizes), _ = jax.lax.scan(step, first, rows)
            return {name: named_states(last)[name] for name in start}, sizes

        def named_ends(ends: Arrays) -> list[Array]:
            return [ends[name] for name in named]

        floats = {name: states[name] for name in sorted(states) if _is_float(states[name])}
        is_read = arguments_read(lambda start: named_ends(run(start)[0]), floats)
        unknowns = {name: floats[name] for name in (*named, *itertools.compress(floats, is_read))}
        vector, unravel = ravel_pytree(unknowns)

        @jax.jit  # so that it is traced once
        def cycle(vector: Vector) -> tuple[Vector, Vector]:
            end, sizes = run(unravel(jnp.asarray(vector)))
            return ravel_pytree(end)[0], ravel_pytree(sizes)[0]

        root, settled = fixed_point(cycle, vector, n_step)
        found = unravel(jnp.asarray(root))
        lacking = jax.tree.map(jnp.any, unravel(jnp.asarray(~settled, vector.dtype)))
        return as_state({name: found[name] for name in named}), lacking


def no_steady_state(names: Iterable[str], where: str = "") -> str:
    """The message for states that do not settle."""
    return (
        f"The spin-up finds no steady state for {listing(names)}{where}. When the first rows are "
        "repeated, such a state grows for ever, swings, is not finite, or never forgets its start. "
        "Give it a loss that rises with its size, or a nearer guess in init. Leave a running total "
        "out of the SteadyState, and make a clock a driver. A turnover time of millions of steps "
        'needs dtype="float64".'
    )


def _is_float(a: Array) -> bool:
    return bool(jnp.issubdtype(a.dtype, jnp.floating))
