"""Joining the small arrays of a pytree into one, so that an update is one kernel, not dozens."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from hvi._jax.arrays import namespace
from hvi._types import Array, PyTree


@dataclass(frozen=True)
class Packing:
    """Turns a pytree into a list: one vector of its small arrays, then each large array.

    Arrays may have further axes (sites) after those of the pytree it was made from.
    """

    structure: PyTree
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    dtype: str
    largest: float

    @staticmethod
    def of(tree: PyTree, dtype: str, largest: float = math.inf) -> "Packing":
        """The packing of trees like `tree`, which joins arrays of up to `largest` numbers."""
        leaves, structure = jax.tree.flatten(tree)
        shapes, dtypes = (tuple(a.shape for a in leaves)), tuple(a.dtype.name for a in leaves)
        return Packing(structure, shapes, dtypes, dtype, largest)

    @property
    def size(self) -> int:
        """The count of all numbers."""
        return sum(map(math.prod, self.shapes))

    @property
    def like(self) -> PyTree:
        """The pytree, with shapes for arrays."""
        shapes = map(jax.ShapeDtypeStruct, self.shapes, self.dtypes)
        return jax.tree.unflatten(self.structure, list(shapes))

    def large(self, tree: PyTree) -> list[PyTree]:
        """Those leaves of `tree` that stand for the large arrays."""
        pairs = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        return [leaf for leaf, shape in pairs if math.prod(shape) > self.largest]

    def pack(self, tree: PyTree) -> list[Array]:
        small, large = [], []
        for leaf, shape in zip(jax.tree.leaves(tree), self.shapes, strict=True):
            if math.prod(shape) > self.largest:
                large.append(leaf)
            else:
                flat = leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :])
                small.append(flat.astype(self.dtype))
        joined = namespace(*small).concatenate(small) if small else np.zeros(0, self.dtype)
        return [joined, *large]

    def unpack(self, packed: list[Array]) -> PyTree:
        joined, large = packed[0], iter(packed[1:])
        sizes = [math.prod(shape) for shape in self.shapes if math.prod(shape) <= self.largest]
        small = iter(namespace(joined).split(joined, np.cumsum(sizes)[:-1]) if sizes else ())
        leaves = [
            next(large)
            if math.prod(shape) > self.largest
            else next(small).reshape(shape + joined.shape[1:]).astype(dtype)
            for shape, dtype in zip(self.shapes, self.dtypes, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)
