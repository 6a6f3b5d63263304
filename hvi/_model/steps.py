"""Process models that step through time, and what a later run needs of an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from hvi._errors import listing, require_count
from hvi._model.process import Call, Course, Process, Result, Start, typed
from hvi._types import Array, Arrays, PyTree

_ROUNDING = 1e-4


class _Series(NamedTuple):
    """The arguments of `finish`, as far as they have an entry for each step."""

    outputs: Result
    theta: Arrays
    x: Arrays


def _as_state(value: PyTree, dtype: str) -> PyTree:
    """Numbers become floats, so that a state may start at a plain 0."""

    def typed(a: Array) -> Array:
        counts = isinstance(a, bool | np.generic | np.ndarray | jax.Array) and not (
            jnp.issubdtype(jnp.result_type(a), np.floating) or getattr(a, "weak_type", False)
        )
        return jnp.asarray(a, None if counts else dtype)

    return jax.tree.map(typed, value)


def _like(new: PyTree, old: PyTree) -> PyTree:
    """The state that a step returned, in the types of the one that it got."""
    structure: Any = jax.tree.structure(new)
    if structure != jax.tree.structure(old):
        forms = (list(s) if isinstance(s, Mapping) else jax.tree.structure(s) for s in (old, new))
        raise ValueError(
            "The step got a state of {}, and returned one of {}. Return the same entries as init "
            "does, and then the outputs.".format(*forms)
        )
    leaves = []
    for (path, a), b in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True):
        name = f"state{jax.tree_util.keystr(path)}"
        if jnp.shape(a) != b.shape:
            raise ValueError(
                f"The step changes the shape of {name} from {b.shape} to {jnp.shape(a)}. A state "
                f"keeps its shape: let init give it that one, as with jnp.zeros({jnp.shape(a)})."
            )
        if jnp.issubdtype(jnp.result_type(a), np.floating) > jnp.issubdtype(b.dtype, np.floating):
            raise ValueError(f"init gives {name} as {b.dtype}, and the step as a float. Use 0.0.")
        leaves.append(jnp.asarray(a, b.dtype))
    return jax.tree.unflatten(structure, leaves)


@dataclass(frozen=True)
class StepModel(Process):
    """A process model that is written for one site and one time step.

    Every driver that has an axis at a site is a series along that axis. The model can be called
    like a plain `f`, as `model(theta, x)`.

    Called so, it takes a parameter that is as long as its drivers for a series, unless you pass
    `varying=()`.

    Attributes:
        step: `step(theta, state, x)` returns the next state and this step's outputs, an array
            or a dict of them. `x` holds the step's drivers and the site's constants.
        init: `init(theta, x)` returns the first state, such as a dict of numbers or arrays. It
            sees the whole series.
        finish: `finish(outputs, theta, x)` turns the whole series of outputs into the result, as
            routing does.
        warm_up: The first steps, whose observations are not fitted or scored.
        constants: Drivers that have an axis and are no series, such as the depths of layers.
        memory: How many steps `finish` looks back at the most. A prediction keeps so many, for
            `start=`.

    Examples:
        >>> import hvi, numpy as np
        >>> def day(theta, state, x):
        ...     store = state["store"] + x["rain"]
        ...     flow = theta["k"] * store
        ...     return {"store": store - flow}, {"discharge": flow}
        >>> f = hvi.StepModel(day, init=lambda theta, x: {"store": 0.0})
        >>> f({"k": 0.5}, {"rain": np.array([8.0, 0.0, 0.0])})["discharge"].tolist()
        [4.0, 2.0, 1.0]
    """

    step: Callable[..., Any]
    init: Callable[..., Any]
    finish: Callable[..., Any] | None = None
    warm_up: int = 0
    _: KW_ONLY
    constants: Sequence[str] = ()
    memory: int = 100

    has_state = True

    def __post_init__(self) -> None:
        for name, form in (("step", "theta, state, x"), ("init", "theta, x")):
            if not callable(getattr(self, name)):
                raise TypeError(f"A StepModel's {name} must be a function of ({form}).")
        if not (self.finish is None or callable(self.finish)):
            raise TypeError("A StepModel's finish must be a function of (outputs, theta, x).")
        names = (self.constants,) if isinstance(self.constants, str) else tuple(self.constants)
        object.__setattr__(self, "constants", names)
        object.__setattr__(self, "warm_up", require_count("warm_up", self.warm_up, 0))
        object.__setattr__(self, "memory", require_count("memory", self.memory))

    def __call__(
        self, theta: Mapping[str, Any], x: Mapping[str, Any], varying: Sequence[str] | None = None
    ) -> Result:
        """The result at one site.

        `varying` names the parameters whose first axis is time. By default they are the vectors
        with an entry for each step.
        """
        x = {name: jnp.asarray(a) for name, a in x.items()}
        n_step = self.n_step({name: a.shape for name, a in x.items()})
        arrays = {k: jnp.asarray(a) for k, a in theta.items() if not callable(a)}
        if varying is None:
            varying = [name for name, a in arrays.items() if a.shape == (n_step,)]
        varying = (varying,) if isinstance(varying, str) else tuple(varying)
        if bad := [k for k in varying if k not in arrays or arrays[k].shape[:1] != (n_step,)]:
            raise ValueError(
                f"varying names {listing(bad)}. Name parameters whose first axis has an entry for "
                f"each of the {n_step:,} steps."
            )
        floats = [a for a in (*arrays.values(), *x.values()) if a.dtype.kind == "f"]
        call = Call(jnp.result_type(float, *floats).name, varying)
        return self.at_one_site(call, {**theta, **arrays}, x)

    def series(self, shapes: Mapping[str, tuple[int, ...]], n_row: int) -> list[str]:
        return [name for name, shape in shapes.items() if shape and name not in self.constants]

    def n_step(self, shapes: Mapping[str, tuple[int, ...]], n_row: int = 0) -> int:
        lengths = {name: shapes[name][0] for name in self.series(shapes, n_row)}
        if not lengths:
            raise ValueError(
                "A StepModel takes one step for each entry of its drivers, and none is a series. "
                "Give xP one of shape (site, step), or (1, step) for all sites; the time will do."
            )
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The drivers have unequal lengths: "
                f"{', '.join(f'{name!r} has {n:,}' for name, n in lengths.items())}. Give each "
                "series one entry for each step, and name any that is no series in "
                "StepModel(constants=...)."
            )
        return next(iter(lengths.values()))

    def _steps(
        self, call: Call, theta: Arrays, x: Arrays, state: PyTree, length: Array | None
    ) -> tuple[PyTree, PyTree, _Series]:
        """The state after `length` steps and after each one, and the series."""
        shapes = {name: jnp.shape(a) for name, a in x.items()}
        rows = np.arange(self.n_step(shapes), dtype=np.int32)
        series = _Series(
            None, {k: theta[k] for k in call.varying}, {k: x[k] for k in self.series(shapes, 0)}
        )

        def step(state: PyTree, entry: tuple[Array, _Series]) -> tuple[PyTree, PyTree]:
            row, now = entry
            result = self.step(theta | now.theta, state, x | now.x)
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("The step must return a pair: the next state, and its outputs.")
            new = kept = _like(result[0], state)
            if length is not None:
                kept = jax.tree.map(lambda a, b: jnp.where(row < length, a, b), new, state)
            return kept, (new, typed(result[1], call.dtype))

        last, (states, outputs) = jax.lax.scan(step, state, (rows, series))
        return last, states, series._replace(outputs=outputs)

    def _finished(self, call: Call, theta: Arrays, x: Arrays, series: _Series) -> Result:
        if self.finish is None:
            return series.outputs
        outputs = jax.tree.map(lambda a: a, series.outputs)  # finish may write to its dict
        return typed(self.finish(outputs, theta | series.theta, x | series.x), call.dtype)

    def at_one_site(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        state = _as_state(self.init(theta, x), call.dtype)
        return self._finished(call, theta, x, self._steps(call, theta, x, state, None)[2])

    def course(
        self, call: Call, theta: Arrays, x: Arrays, start: Start | None, length: Int[Array, ""]
    ) -> Course:
        first = self.init(theta, x) if start is None else start.state
        state, states, series = self._steps(call, theta, x, _as_state(first, call.dtype), length)
        n_step = len(jax.tree.leaves(series.x)[0])
        if self.finish is None:
            return Course(series.outputs, states, Start(state))
        if start is not None:
            series = jax.tree.map(lambda *a: jnp.concatenate(a), start.past, series)
        n_row, y = len(jax.tree.leaves(series.x)[0]), self._finished(call, theta, x, series)
        n_past, end = n_row - n_step, n_row - n_step + length

        def stepwise(y: Result, fn: Callable[[Array], Array], other: Callable[[Array], Any]) -> Any:
            return jax.tree.map(lambda a: fn(a) if a.shape[:1] == (n_row,) else other(a), y)

        def rows(a: Array, count: int) -> Array:
            """The last ones before `end`, with zeros before the first."""
            padded = jnp.concatenate([jnp.zeros((count, *a.shape[1:]), a.dtype), a])
            return jax.lax.dynamic_slice_in_dim(padded, end, count)

        joins: Any = True
        if start is not None:
            again = stepwise(y, lambda a: a[n_past - 1 : n_past], lambda a: None)
            for a, b in zip(*map(jax.tree.leaves, (again, start.last)), strict=True):
                joins &= jnp.allclose(a, b, _ROUNDING, 1e-30, equal_nan=True)
        past = jax.tree.map(lambda a: rows(a, min(self.memory, n_row)), series)
        after = Start(state, past, stepwise(y, lambda a: rows(a, 1), lambda a: None))
        return Course(stepwise(y, lambda a: a[n_past:], lambda a: a), states, after, joins)

    def require_drivers(self, names: Collection[str]) -> None:
        if unknown := [name for name in self.constants if name not in names]:
            raise ValueError(f"constants names {listing(unknown)}; drivers are {listing(names)}.")
