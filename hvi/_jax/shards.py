"""Large arrays, cut into one piece for each device of a mesh.

Outside compiled code JAX wants equal pieces, so such an array is kept with padding. Inside, the
pieces may differ, and it is `opened` to its own shape. Nothing that computes sees the padding.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hvi._jax.arrays import namespace
from hvi._types import Array, PyTree

_LARGEST_WHOLE = 4096  # numbers; a smaller array costs less to copy than to exchange in pieces


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sharded:
    """An array of this `shape`, which NumPy can read. `sharding` is that of both forms."""

    padded: Array
    shape: tuple[int, ...] = field(metadata={"static": True})
    sharding: NamedSharding = field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.padded.dtype

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self.padded)[tuple(map(slice, self.shape))], dtype, copy=copy)


def is_sharded(node: object) -> bool:
    return isinstance(node, Sharded)


def is_large(array: Array) -> bool:
    return np.size(array) > _LARGEST_WHOLE


def cut(array: Array | Sharded, mesh: Mesh) -> Array | Sharded:
    """A large array, ready to be split along its longest axis. A small one stays as it is."""
    if isinstance(array, Sharded) or not is_large(array):
        return array
    shape = array.shape
    axis, padding = int(np.argmax(shape)), [(0, 0)] * len(shape)
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, *mesh.axis_names))
    if missing := -shape[axis] % mesh.size:
        padding[axis] = 0, missing
        if isinstance(array, jax.core.Tracer):
            array = jax.lax.with_sharding_constraint(array, sharding)
        array = namespace(array).pad(array, padding)
    return Sharded(array, shape, sharding)


def opened(tree: PyTree) -> PyTree:
    """In compiled code: `tree` with plain arrays, whose pieces stay where they are."""

    def plain(node: PyTree) -> PyTree:
        if not isinstance(node, Sharded):
            return node
        own = jax.lax.slice(node.padded, [0] * len(node.shape), node.shape)
        return jax.lax.with_sharding_constraint(own, node.sharding)

    if not any(map(is_sharded, jax.tree.leaves(tree, is_leaf=is_sharded))):
        return tree
    return jax.tree.map(plain, tree, is_leaf=is_sharded)
