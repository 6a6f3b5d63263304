"""The ways to give a process-based model, and how each is run and differentiated.

Arrays end in (particle, site). An axis that an argument does not vary along has length 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from hvi._data.batch import INNER_AXES, Batch, Inner, by_particle
from hvi._errors import listing
from hvi._jax.loops.scans import Looping
from hvi._jax.trailing import map_trailing
from hvi._model.entries import Parameter
from hvi._model.parameters import ZETA_AXES, Parameters, Zeta
from hvi._types import Array, Arrays, PyTree

Result: TypeAlias = Any  # what f returns: an array, a dict of them, or a pair of such
_MOST_DIFFERENCES = 500
_MANY_SITES = (
    "This f gets every parameter as (site,) and drivers as (site, ...). To combine them, write "
    'theta["name"][:, None].'
)


class Crossing(NamedTuple):
    """What stage P gets from stage M, with any result `y` that was made ahead; or its cotangent."""

    zeta: Zeta
    inner: Inner | None = None
    y: Result = None

    @property
    def axes(self) -> PyTree:
        """How it is split over a mesh, when it has no `y`."""
        return Crossing(ZETA_AXES, self.inner and INNER_AXES)


class Ahead(NamedTuple):
    """What a process model did before stage P's compiled code. By default, nothing.

    Attributes:
        y: Its result.
        pull_back: From the cotangents in compiled code, to those that include what `y` adds.
    """

    y: Result = None
    pull_back: Callable[[Crossing], Crossing] = lambda slopes: slopes


class Call(NamedTuple):
    """How a process model is run.

    Attributes:
        varying: The parameters that have an entry for each step.
        loss: Whether it may give up a last digit for speed.
        looping: How its long loops run. None is as on a CPU.
    """

    dtype: str
    varying: tuple[str, ...] = ()
    loss: bool = False
    looping: Looping | None = None


class Start(NamedTuple):
    """What a run needs to carry on from an earlier one.

    Attributes:
        past, last: Where the model looks back at its own steps, the latest of those, and the
            last row of its result.
        errors: What the model's own errors go on from, by stream. The run does not read them.
    """

    state: PyTree
    past: PyTree = None
    last: PyTree = None
    errors: PyTree = None


class Course(NamedTuple):
    """A run in full.

    Attributes:
        states: The state after each step.
        end: Where a later run would start.
        joins: Whether the `past` that it started from was long enough.
        unsettled: For each state of a spin-up, whether it found no steady state.
    """

    y: Result
    states: PyTree
    end: Start
    joins: Any = True
    unsettled: Arrays = {}  # noqa: RUF012  it is never changed


def named_states(state: PyTree) -> Arrays:
    """The arrays of a state. One in a nested container has a name such as "soil/top"."""
    named = jax.tree.leaves_with_path(state)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/") or "state": a for path, a in named
    }


class Process:
    """How `f` is run: inside compiled code by `run`, or else before it by `run_ahead`.

    Attributes:
        traceable: Whether it runs inside compiled code.
        has_state: Whether it has a `course`.
        hint: What to tell a user whose arrays do not broadcast.
        warm_up: The first rows of each series, whose observations are not fitted or scored.
    """

    traceable, has_state = True, False
    warm_up = 0
    hint = ""

    @property
    def spin_up_steps(self) -> int:
        """The first rows, which it repeats to find its start."""
        return 0

    def without_spin_up(self) -> Process:
        """As it runs when it carries on from an earlier run."""
        return self

    def require_spin_up_rows(self, n_step: int) -> None:
        """Raise unless a series of so many steps holds the rows that it repeats."""
        if n_step < self.spin_up_steps:
            raise ValueError(
                f"The spin-up repeats the first {self.spin_up_steps:,} steps, and the series has "
                f"{n_step:,}. Give longer drivers or the SteadyState fewer steps, or carry on from "
                "an earlier prediction with start=."
            )

    @property
    def own_gradient(self) -> bool:
        """Whether the user wrote the `pull_back` of `run_ahead`, which must then be checked."""
        return False

    def series(self, shapes: Mapping[str, tuple[int, ...]], n_row: int) -> list[str]:
        """Of drivers with these shapes at a site, those with an entry for each of its rows."""
        return [name for name, shape in shapes.items() if shape[:1] == (n_row,)]

    def n_step(self, shapes: Mapping[str, tuple[int, ...]], n_row: int = 0) -> int:
        """The length of its series, where there are `n_row` observations; 0 if none are known."""
        return n_row or max((shape[0] for shape in shapes.values() if shape), default=0)

    def require_drivers(self, names: Collection[str]) -> None:
        """Raise if its settings name other drivers than these."""

    def at_one_site(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        """The result at one draw and site."""
        raise NotImplementedError

    def course(
        self, call: Call, theta: Arrays, x: Arrays, start: Start | None, length: Int[Array, ""]
    ) -> Course:
        """The same with its states, where the site has `length` steps before any padding."""
        raise NotImplementedError

    def run(self, call: Call, theta: Arrays, x: Arrays, shape: tuple[int, ...]) -> Result:
        """The result, ending in `shape`."""
        one_site = functools.partial(self.at_one_site, call)
        return map_trailing(one_site, shape, theta, x, loss=call.loss, looping=call.looping)

    def run_ahead(self, pars: Parameters, zeta: Zeta, batch: Callable[[], Batch]) -> Ahead:
        """Run on the host at the sites of `batch()`, if `run` cannot."""
        return Ahead()


def drivers(batch: Batch) -> Arrays:
    """All drivers by name."""
    shared = {name: a[..., None, None] for name, a in batch.shared.items()}
    return shared | {name: a[..., None, :] for name, a in batch.x.items()}


def _converted(y: Result, convert: Callable[[Any], Array]) -> Result:
    """What a user's function returned, as arrays. A pair is `(y, extra)`."""

    def part(y: Result) -> Result:
        if isinstance(y, Mapping):
            if nested := [name for name, a in y.items() if a is None or isinstance(a, Mapping)]:
                raise TypeError(f"f's {listing(nested)} is not an array. Return one flat dict.")
            return {name: convert(a) for name, a in y.items()}
        if y is None or isinstance(y, tuple):
            raise TypeError(
                f"f returned {type(y).__name__}. Return an array or a dict of them, or a pair "
                "(y, extra) of such."
            )
        return convert(y)

    if isinstance(y, tuple) and len(y) == 2:
        return part(y[0]) if y[1] is None else (part(y[0]), part(y[1]))
    return part(y)


def typed(y: Result, dtype: str) -> Result:
    return _converted(y, lambda a: jnp.asarray(a, dtype))


@dataclass(frozen=True)
class _SiteModel(Process):
    """A plain function of one site."""

    f: Callable[..., Result]

    def at_one_site(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        return typed(self.f(theta, x), call.dtype)


@dataclass(frozen=True)
class PopulationModel(Process):
    """A JAX process model that handles many sites at once.

    `f(theta, x)` gets dicts with a leading site axis on every entry, global and fixed parameters
    included, and returns (site, obs) or a dict of such arrays. Sites must not affect each other.

    Attributes:
        f: That function.
    """

    f: Callable[..., Any]

    hint = _MANY_SITES

    def at_one_site(self, call: Call, theta: Arrays, x: Arrays) -> Result:
        theta, x = ({k: a if callable(a) else a[None] for k, a in d.items()} for d in (theta, x))
        return jax.tree.map(lambda a: a[0], typed(self.f(theta, x), call.dtype))

    def run(self, call: Call, theta: Arrays, x: Arrays, shape: tuple[int, ...]) -> Result:
        def by_site(a: Array, n_particle: int) -> Array:
            full = jnp.broadcast_to(a, (*a.shape[:-2], n_particle, shape[1]))
            return jnp.moveaxis(full, (-2, -1), (0, 1))

        x = {name: by_site(a, 1)[0] for name, a in x.items()}
        networks = jax.tree.map(
            lambda a: a[..., 0, 0], {k: a for k, a in theta.items() if callable(a)}
        )
        theta = {name: by_site(a, shape[0]) for name, a in theta.items() if name not in networks}
        y = jax.vmap(lambda one: typed(self.f(one | networks, x), call.dtype))(theta)
        for leaf in jax.tree.leaves(y):
            if leaf.shape[1:2] != shape[1:]:
                raise ValueError(
                    f"For {shape[1]} sites the PopulationModel returned shape {leaf.shape[1:]}. "
                    "Return (site, obs), with sites first."
                )
        return jax.tree.map(lambda a: jnp.moveaxis(a, (0, 1), (-2, -1)), y)


@dataclass(frozen=True)
class HostModel(Process):
    """A process model that JAX cannot trace: NumPy, a compiled library or another language.

    It runs on the CPU, on the thread that called hvi, while the network stays on `gdev_M`.

    Attributes:
        f: `f(theta, x)` as for `PopulationModel`, with float64 NumPy arrays. The leading axis
            holds every pair of draw and site, and its entries must not affect each other.
        vjp: `vjp(theta, x, y_bar)` returns, for each estimated parameter by name, the gradient
            of `sum(y_bar * f(theta, x))`, shaped as in `theta`. `y_bar` is shaped like the result
            of `f`. Without it, central differences call `f` twice more per estimated number.
    """

    f: Callable[..., Any]
    vjp: Callable[..., Any] | None = None

    traceable = False
    hint = _MANY_SITES

    def run_ahead(self, pars: Parameters, zeta: Zeta, batch: Callable[[], Batch]) -> Ahead:
        call = _HostCall(self, pars, zeta, batch())
        return Ahead(call.y, call.pull_back)

    @property
    def own_gradient(self) -> bool:
        return self.vjp is not None


def as_process(f: object) -> Process:
    """What users give as `f`."""
    if isinstance(f, Process):
        return f
    if not callable(f):
        raise TypeError(
            "f must be a function f(theta, x), or a StepModel, PopulationModel or HostModel."
        )
    return _SiteModel(f)


class _HostCall:
    """A host model at draws of zeta. All draws and sites go into each call, along one axis."""

    def __init__(self, model: HostModel, pars: Parameters, zeta: Zeta, batch: Batch) -> None:
        self._model, self._layout, self._n_P = model, pars.both, len(pars.P)
        zeta, fixed, x, shared = jax.device_get((zeta, batch.fixed, batch.x, batch.shared))
        self._shape, self._dtype = zeta.M.shape[1:], zeta.M.dtype
        self._zeta = [self._rows(z) for z in (*zeta.P[..., None], *zeta.M)]
        self._drifts = jax.device_get(batch.drift) or {}
        for _, at in self._layout.spans_of(self._drifts):
            self._zeta[at] = [z[:, None] for z in self._zeta[at]]
        for label, drift in self._drifts.items():
            k = self._layout.labels.index(label)
            self._zeta[k] = self._zeta[k] + self._rows(by_particle(drift))
        self._theta = {name: self._rows(a[..., None, None]) for name, a in fixed.items()}
        self._theta |= self._layout.on_host(self._zeta)
        self._x = {k: self._rows(a) for k, a in drivers(Batch(x=x, shared=shared)).items()}
        self._result = self._call(self._theta)

    def _rows(self, a: Array) -> np.ndarray:
        full = np.moveaxis(np.broadcast_to(a, a.shape[:-2] + self._shape), (-2, -1), (0, 1))
        kind = a.dtype if a.dtype.kind in "bi" else np.float64
        return np.array(full, kind, order="C").reshape(full.shape[0] * full.shape[1], *a.shape[:-2])

    def _copies(self, theta: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Compiled models may write to their arguments, so each call gets its own."""
        return {k: a.copy() for k, a in theta.items()}, {k: a.copy() for k, a in self._x.items()}

    def _call(self, theta: dict[str, Any]) -> Result:
        y, n_row = self._model.f(*self._copies(theta)), len(self._zeta[0])
        one_a_site = isinstance(y, tuple) and len(y) == n_row != 2
        y = _converted(list(y) if one_a_site else y, np.array)
        for leaf in jax.tree.leaves(y):
            if leaf.shape[:1] != (n_row,):
                raise ValueError(
                    f"For {n_row} sites the HostModel returned shape {leaf.shape}. "
                    "Return (site, obs), with sites first."
                )
        return y

    @property
    def y(self) -> Result:
        """The result, ending in (particle, site)."""

        def trailing(a: np.ndarray) -> np.ndarray:
            split = a.reshape(self._shape + a.shape[1:])
            with np.errstate(over="ignore"):
                return np.moveaxis(split, (0, 1), (-2, -1)).astype(self._dtype, order="C")

        return jax.tree.map(trailing, self._result)

    def pull_back(self, slopes: Crossing) -> Crossing:
        slopes = jax.device_get(slopes)
        y_bar, (direct, inner, _) = jax.tree.map(self._rows, slopes.y), slopes
        with np.errstate(invalid="ignore", over="ignore"):
            each = self._differences(y_bar) if self._model.vjp is None else self._own_vjp(y_bar)
            by_name = dict(zip(self._layout.labels, each, strict=True))
            if inner is not None:
                over_draws = {
                    k: by_name[k].reshape(*self._shape, -1).sum(axis=0) for k in self._drifts
                }
                drift = {k: a + over_draws[k].T.astype(a.dtype) for k, a in inner.drift.items()}
                inner = inner._replace(drift=drift)
            both = np.array([a.reshape(*self._shape, -1).sum(axis=-1) for a in each])
            at_P, at_M = both[: self._n_P].sum(axis=2), both[self._n_P :]
            whole = Zeta(direct.P + at_P.astype(self._dtype), direct.M + at_M.astype(self._dtype))
        return Crossing(whole, inner)

    def _own_vjp(self, y_bar: Result) -> list[np.ndarray]:
        assert self._model.vjp is not None
        theta_bar, n_row = self._model.vjp(*self._copies(self._theta), y_bar), len(self._zeta[0])
        named = theta_bar if isinstance(theta_bar, Mapping) else {}
        shapes = {name: self._theta[name].shape for name in self._layout.names}
        if bad := [name for name, shape in shapes.items() if np.shape(named.get(name, 0)) != shape]:
            series = ", and one for each step where it varies in time" * bool(self._drifts)
            raise ValueError(
                f"The HostModel's vjp must return a dict with one gradient per site, shape "
                f"({n_row},), for each estimated parameter{series}. It did not for {listing(bad)}. "
                f"Shape each as in theta: {shapes[bad[0]]} for {bad[0]!r}."
            )
        return self._layout.pull_back(self._zeta, theta_bar)

    def _differences(self, y_bar: Result) -> list[np.ndarray]:
        """Central differences on the unconstrained scale, which never leave the support."""
        single = any(a.dtype == np.float32 for a in jax.tree.leaves(self._result))
        relative = float(np.finfo(np.float32 if single else np.float64).eps) ** (1 / 3)
        if (count := sum(len(drift) for drift in self._drifts.values())) > _MOST_DIFFERENCES:
            raise ValueError(
                f"The parameters that vary in time have {count:,} values a site, and differences "
                f"would call f twice for each; {_MOST_DIFFERENCES} is the most. Give the HostModel "
                "a vjp, or the problem a shorter window=."
            )

        def slope(
            p: Parameter, own: list[np.ndarray], k: int, direction: np.ndarray | int
        ) -> np.ndarray:
            zeta, one = own[k], p.coordinates[k]
            size = np.abs(zeta).reshape(len(zeta), -1).max(axis=1)
            linear = one.transform.kind == "identity"
            h = relative * (np.maximum(size, min(one.scale, 1.0)) if linear else np.ones_like(size))
            step = np.multiply.outer(h, direction)
            moved = (p.on_host([*own[:k], zeta + d, *own[k + 1 :]]) for d in (step, -step))
            up, down = (jax.tree.leaves(self._call(self._theta | {p.name: a})) for a in moved)
            change = sum(
                np.where(bar == 0, 0, bar * (a - b)).reshape(len(zeta), -1).sum(axis=1)
                for bar, a, b in zip(jax.tree.leaves(y_bar), up, down, strict=True)
            )
            return change / (2 * h)

        return [
            slope(p, self._zeta[at], k, 1)
            if zeta.ndim == 1
            else np.stack([slope(p, self._zeta[at], k, one) for one in np.eye(zeta.shape[1])], 1)
            for p, at in self._layout.spans
            for k, zeta in enumerate(self._zeta[at])
        ]
