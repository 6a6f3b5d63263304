"""What is static under `jit` must be hashable. This makes it so."""

from typing import Generic, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def _same(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray | jax.Array) and isinstance(b, np.ndarray | jax.Array):
        return np.array_equal(a, b)
    try:
        return hash(a) == hash(b) and bool(a == b)
    except TypeError:  # what cannot be hashed can change, so it equals only itself
        return False


class Static(Generic[T]):
    """Makes any pytree hashable. It is compared leaf by leaf, and its arrays by their numbers."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        (a, a_shape), (b, b_shape) = jax.tree.flatten(self.value), jax.tree.flatten(other.value)
        return len({a_shape, b_shape}) == 1 and all(map(_same, a, b))
