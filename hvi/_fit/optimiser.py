"""The optimisers of the shared values and of the sites' rows."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from hvi._fit.solvers import Alg
from hvi._guide.state import step_unit
from hvi._guide.training import Optimiser, Push
from hvi._jax.jaxpr import Traced, calls_python
from hvi._jax.packing import Packing
from hvi._jax.programs import Programs
from hvi._jax.signatures import digest_of, is_elementwise, signatures
from hvi._types import Array, PyTree

# The rate, b1 and b2. Short memories, because gradients fall by orders of magnitude in the first
# steps. A site's values get only one step an epoch, so theirs are shorter still.
FOR_SHARED, FOR_SITES = (0.01, 0.9, 0.99), (0.1, 0.8, 0.9)


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """Optax mixes step counts with floats, which a user's strict promotion would refuse."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclass(frozen=True)
class _Optax(ABC):
    """Values that move by a change which Optax works out."""

    packing: Packing

    @abstractmethod
    def _change(
        self, packed: list[Array], state: PyTree, push: Push
    ) -> tuple[list[Array], PyTree]: ...

    def update(self, packed: list[Array], state: PyTree, push: Push) -> tuple[list[Array], PyTree]:
        with _lenient():
            change, new = self._change(packed, state, push)
        moved = [p + (push.factor * u).astype(p.dtype) for p, u in zip(packed, change, strict=True)]
        return moved, jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, state)


@dataclass(frozen=True)
class Adam(_Optax):
    """The default, whose steps are in each value's own `step_unit`."""

    rate: float
    b1: float
    b2: float

    @property
    def digest(self) -> str:
        return f"Adam(rate={self.rate}, b1={self.b1}, b2={self.b2})"

    def init(self, packed: list[Array]) -> PyTree:
        return optax.scale_by_adam(self.b1, self.b2).init(packed)

    def _change(self, packed: list[Array], state: PyTree, push: Push) -> tuple[list[Array], PyTree]:
        directions, new = optax.scale_by_adam(self.b1, self.b2).update(push.gradient, state)
        each = zip(directions, packed, push.units, strict=True)  # type: ignore[arg-type]
        return [-self.rate * u * step_unit(p, unit) for u, p, unit in each], new


@dataclass(frozen=True)
class _Users(_Optax):
    """A user's optimiser, as it was traced on packed values."""

    digest: str
    init: Traced
    step: Traced
    by_name: bool

    rate = None

    def _change(self, packed: list[Array], state: PyTree, push: Push) -> tuple[list[Array], PyTree]:
        return self.step(push.gradient, state, packed)


@_lenient()
def users_optimiser(alg: Alg, packing: Packing, programs: Programs) -> Optimiser:
    """`alg` as it computes now. It sees the values' names only if it may treat them differently."""
    assert alg is not None
    tree = packing.like
    packed = programs.get(packing, lambda: jax.eval_shape(packing.pack, tree))

    def start(values: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jnp.array(a, jnp.result_type(a)), alg.init(values))

    def both(gradient: PyTree, state: PyTree, values: PyTree) -> PyTree:
        return alg.update(gradient, state, values), alg.init(values)

    def arguments(values: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        return values, jax.eval_shape(lambda v: alg.init(v), values), values

    def step_by_name(gradient: list[Array], state: PyTree, values: list[Array]) -> PyTree:
        change, new = alg.update(packing.unpack(gradient), state, packing.unpack(values))
        return packing.pack(change), new

    def on_packed(digest: str, by_name: bool) -> _Users:
        init = Traced(lambda values: start(packing.unpack(values) if by_name else values), packed)
        step = Traced(step_by_name if by_name else alg.update, packed, init.shapes, packed)
        return _Users(packing, digest, init, step, by_name)

    # One vector is traced in a tenth of the time that its arrays take one by one.
    last = programs.find((alg, packing))
    if last is not None and not last.by_name and on_packed(last.digest, False) == last:
        return last
    try:
        named = arguments(tree)
        traced = Traced(both, *named)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ValueError(
            f"The optimiser fails on the values to fit, which are named {list(tree)}: {error}\n"
            "Use a first-order one that needs only gradients, and match masks to those names."
        ) from error

    def make() -> Optimiser:
        try:
            alike = is_elementwise(both, arguments(packed[0]), named, len(packing.shapes))
        except Exception:  # masks and labels by name fail on a vector, each in its own way
            alike = False
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(named[1])]
        digest = digest_of(paths, *(s.digest for s in signatures(both, named)))
        return on_packed(digest, not alike or calls_python(traced.program))

    return programs.put((alg, packing), programs.get((traced, packing), make))


@dataclass(frozen=True)
class PerSite:
    """An optimiser of one site's values, run for each site of a batch."""

    one: Optimiser

    @property
    def packing(self) -> Packing:
        return self.one.packing

    @property
    def rate(self) -> float | None:
        return self.one.rate

    @property
    def digest(self) -> str:
        return self.one.digest

    def init(self, packed: list[Array]) -> PyTree:
        return self.one.init(packed)

    def update(self, packed: list[Array], state: PyTree, push: Push) -> tuple[list[Array], PyTree]:
        axes: PyTree = -1, -1, Push(-1, None, None)  # type: ignore[arg-type]
        return jax.vmap(self.one.update, axes, -1)(packed, state, push)
