"""The optimisers of the shared values and of the per-site rows."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hvi._fit.signatures import Signature, digest_of, signatures
from hvi._jax.packing import Packing
from hvi._jax.static import Keyed
from hvi._model.parameters import Parameters


class Adam(NamedTuple):
    """The default optimiser's learning rate, and the decay rates of its two moments."""

    rate: float
    b1: float
    b2: float


# Short memories, because gradients fall by orders of magnitude in the first steps. A site's
# values get only one step an epoch, so theirs are shorter still.
FOR_SHARED, FOR_SITES = Adam(0.01, 0.9, 0.99), Adam(0.1, 0.8, 0.9)


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """Optax mixes step counts with floats, which a user's strict promotion would refuse."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclass(frozen=True)
class Optimiser:
    """An Optax optimiser that works on packed values. Equal ones share compiled code.

    Attributes:
        rate: The default optimiser's learning rate; None for a user's.
        digest: What a user's optimiser computes.
        elementwise: Whether it treats all numbers alike, and so need not see their names.
        only: The optimiser itself, if it calls Python, and so equals no other.
    """

    packing: Packing
    rate: float | None
    digest: str = ""
    elementwise: bool = True
    alg: Any = field(default=None, compare=False)
    only: Keyed | None = None

    def _view(self, packed: list[Any]) -> Any:
        return packed if self.elementwise else self.packing.unpack(packed)

    def init(self, packed: list[Any]) -> Any:
        with _lenient():
            return self.alg.init(self._view(packed))

    def update(self, packed: Any, state: Any, gradient: Any, factor: Any, caps: Any) -> Any:
        """New values and state. `factor` is the schedule's, and `caps` are `step_caps`."""
        with _lenient():
            change, new = self.alg.update(self._view(gradient), state, self._view(packed))
        change = change if self.elementwise else self.packing.pack(change)
        if self.rate is not None:
            change = [
                -self.rate * u * step_unit(p, cap)
                for u, p, cap in zip(change, packed, caps, strict=True)
            ]
        moved = [p + (factor * u).astype(p.dtype) for p, u in zip(packed, change, strict=True)]
        return moved, jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, state)


def step_unit(value: Any, cap: Any) -> Any:
    """The unit that a default optimiser moves `value` in: its own size, between 1 and `cap`."""
    return jnp.minimum(cap, jnp.maximum(jnp.abs(value), 1))


def step_caps(pars: Parameters, packing: Packing, tree: Any) -> list[Any]:
    """Each value's cap on its `step_unit`, packed.

    Means have their prior's width as the cap, so that neither a tight nor a vague prior needs
    another rate.
    """
    scale_P, scale_M = (np.array([p.scale for p in group]) for group in (pars.P, pars.M))
    known = {"mu_P": scale_P, "mean": scale_M, "coupling": scale_M[:, None] / scale_P}
    caps = jax.tree.map(lambda a: np.ones(a.shape), tree)
    named = caps.get("q", caps)
    named.update({name: cap for name, cap in known.items() if name in named})
    joined, *large = packing.pack(caps)
    return [joined, *(np.ones((), packing.dtype) for _ in large)]


def _same_for_all(alg: Any, tree: Any, packed: Any) -> bool:
    """Whether `alg` does to each array of `tree` just what it does to one vector of them all."""
    vector, n_leaf = packed[0], len(jax.tree.leaves(tree))

    def run(gradient: Any, state: Any, values: Any) -> Any:
        return alg.update(gradient, state, values), alg.init(values)

    def per_array(slots: Any, values: Any) -> list[Any]:
        """Repeat what belongs to the vector for each array of the tree."""
        return [
            value._replace(sources=frozenset({k}) if value.sources else value.sources)
            if slot.ndim
            else value
            for slot, value in zip(jax.tree.leaves(slots), values, strict=True)
            for k in range(n_leaf if slot.ndim else 1)
        ]

    try:
        args = vector, jax.eval_shape(alg.init, vector), vector
        labels = [
            Signature(str(k), frozenset({0} if a.ndim else ()))
            for k, a in enumerate(jax.tree.leaves(args))
        ]
        joined = signatures(run, args, labels)
        apart = signatures(
            run, (tree, jax.eval_shape(alg.init, tree), tree), per_array(args, labels)
        )
        expected = per_array(jax.eval_shape(run, *args), joined)
    except Exception:  # masks and labels by name fail on a vector, each in its own way
        return False
    return apart == expected and not any("mixed" in s.sources for s in joined)


@functools.lru_cache(maxsize=64)
@_lenient()
def _users(alg: Any, packing: Packing) -> Optimiser:
    arrays = map(jax.ShapeDtypeStruct, packing.shapes, packing.dtypes)
    tree = jax.tree.unflatten(packing.structure, list(arrays))
    try:
        args = tree, jax.eval_shape(alg.init, tree), tree
        found = signatures(lambda g, s, p: (alg.update(g, s, p), alg.init(p)), args)
        program = jax.make_jaxpr(alg.update)(*args)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ValueError(
            f"The optimiser fails on the values to fit, which are named {list(tree)}: {error}\n"
            "Use a first-order one that needs only gradients, and match masks to those names."
        ) from error
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(args[1])]
    digest = digest_of(paths, *(s.digest for s in found))
    if program.effects or "pure_callback" in str(program):  # what Python does cannot be compared
        return Optimiser(packing, None, digest, False, alg, Keyed(alg))
    if _same_for_all(alg, tree, jax.eval_shape(packing.pack, tree)):
        return Optimiser(packing, None, digest, True, alg)
    return Optimiser(packing, None, digest, False, alg)


def optimiser_for(alg: Any, packing: Packing, default: Adam) -> Optimiser:
    """The user's `alg`, or for None the `default`."""
    if alg is None:
        return Optimiser(
            packing, default.rate, repr(default), alg=optax.scale_by_adam(*default[1:])
        )
    return _users(alg, packing)
