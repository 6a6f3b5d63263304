"""Process models that step through time, and what a later run needs of an earlier one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from hvi._errors import listing, require_count
from hvi._model.process import Call, Course, Process, Result, Start, typed
from hvi._model.steady_state import SteadyState, no_steady_state
from hvi._types import Array, Arrays, PyTree

_ROUNDING = 1e-4
_STEP = "The step"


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


def _like(new: PyTree, old: PyTree, who: str = _STEP) -> PyTree:
    """The state that a step or `then` returned, in the types of the one that it got."""
    structure: Any = jax.tree.structure(new)
    if structure != jax.tree.structure(old):
        forms = (list(s) if isinstance(s, Mapping) else jax.tree.structure(s) for s in (old, new))
        raise ValueError(
            "{} got a state of {}, and returned one of {}. Return the same entries as init does"
            "{}.".format(who, *forms, ", and then the outputs" if who == _STEP else "")
        )
    leaves = []
    for (path, a), b in zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True):
        name = f"state{jax.tree_util.keystr(path)}"
        if jnp.shape(a) != b.shape:
            raise ValueError(
                f"{who} changes the shape of {name} from {b.shape} to {jnp.shape(a)}. A state "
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
        spin_up: A `SteadyState`, which starts some states in balance with the first rows. `init`
            then gives a first guess for those.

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
    spin_up: SteadyState | None = None

    has_state = True

    def __post_init__(self) -> None:
        for name, form in (("step", "theta, state, x"), ("init", "theta, x")):
            if not callable(getattr(self, name)):
                raise TypeError(f"A StepModel's {name} must be a function of ({form}).")
        if not (self.finish is None or callable(self.finish)):
            raise TypeError("A StepModel's finish must be a function of (outputs, theta, x).")
        if not isinstance(self.spin_up, SteadyState | None):
            raise TypeError(
                "A StepModel's spin_up must be an hvi.SteadyState(states, steps). A function that "
                "gives the first state goes in init."
            )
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
        self.require_spin_up_rows(n_step)
        theta = {**theta, **arrays}
        state, unsettled = self._first_state(call, theta, x)
        known = {k: flag for k, flag in unsettled.items() if not isinstance(flag, jax.core.Tracer)}
        if any(known.values()):
            raise ValueError(no_steady_state(name for name, flag in known.items() if flag))
        return self._result(call, theta, x, state)

    @property
    def spin_up_steps(self) -> int:
        """The first rows, which it repeats to find its start."""
        return 0 if self.spin_up is None else self.spin_up.steps

    def without_spin_up(self) -> StepModel:
        return replace(self, spin_up=None)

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

    def _series(self, call: Call, theta: Arrays, x: Arrays) -> _Series:
        shapes = {name: jnp.shape(a) for name, a in x.items()}
        varying = {name: theta[name] for name in call.varying}
        return _Series(None, varying, {name: x[name] for name in self.series(shapes, 0)})

    def _step(self, theta: Arrays, x: Arrays, state: PyTree, now: _Series) -> tuple[PyTree, Result]:
        result = self.step(theta | now.theta, state, x | now.x)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("The step must return a pair: the next state, and its outputs.")
        return _like(result[0], state), result[1]

    def _first_state(self, call: Call, theta: Arrays, x: Arrays) -> tuple[PyTree, Arrays]:
        """Where a run starts, and for each state of the spin-up whether it fails to settle."""
        state = _as_state(self.init(theta, x), call.dtype)
        if self.spin_up is None:
            return state, {}

        def advance(state: PyTree, now: _Series) -> PyTree:
            return self._step(theta, x, state, now)[0]

        state, unsettled = self.spin_up.balanced(advance, state, self._series(call, theta, x))
        if self.spin_up.then is not None:
            own = jax.tree.map(lambda a: a, state)  # then may write to its dict
            state = _like(self.spin_up.then(own, theta), state, "The SteadyState's then")
        return state, unsettled

    def _steps(
        self, call: Call, theta: Arrays, x: Arrays, state: PyTree, length: Array | None
    ) -> tuple[PyTree, PyTree, _Series]:
        """The state after `length` steps and after each one, and the series."""
        shapes = {name: jnp.shape(a) for name, a in x.items()}
        rows = np.arange(self.n_step(shapes), dtype=np.int32)
        series = self._series(call, theta, x)

        def step(state: PyTree, entry: tuple[Array, _Series]) -> tuple[PyTree, PyTree]:
            row, now = entry
            new, outputs = self._step(theta, x, state, now)
            kept = new
            if length is not None:
                kept = jax.tree.map(lambda a, b: jnp.where(row < length, a, b), new, state)
            return kept, (new, typed(outputs, call.dtype))

        last, (states, outputs) = jax.lax.scan(step, state, (rows, series))
        return last, states, series._replace(outputs=outputs)

    def _finished(self, call: Call, theta: Arrays, x: Arrays, series: _Series) -> Result:
        if self.finish is None:
            return series.outputs
        outputs = jax.tree.map(lambda a: a, series.outputs)  # finish may write to its dict
        return typed(self.finish(outputs, theta | series.theta, x | series.x), call.dtype)

    def _result(self, call: Call, theta: Arrays, x: Arrays, first: PyTree) -> Result:
        return self._finished(call, theta, x, self._steps(call, theta, x, first, None)[2])

    def at_one_site(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        return self._result(call, theta, x, self._first_state(call, theta, x)[0])

    def course(
        self, call: Call, theta: Arrays, x: Arrays, start: Start | None, length: Int[Array, ""]
    ) -> Course:
        if start is None:
            first, unsettled = self._first_state(call, theta, x)
        else:
            first = _as_state(start.state, call.dtype)
            unsettled = {}
        state, states, series = self._steps(call, theta, x, first, length)
        n_step = len(jax.tree.leaves(series.x)[0])
        if self.finish is None:
            return Course(series.outputs, states, Start(state), unsettled=unsettled)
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
        own_rows = stepwise(y, lambda a: a[n_past:], lambda a: a)
        return Course(own_rows, states, after, joins, unsettled)

    def require_drivers(self, names: Collection[str]) -> None:
        if unknown := [name for name in self.constants if name not in names]:
            raise ValueError(f"constants names {listing(unknown)}; drivers are {listing(names)}.")
