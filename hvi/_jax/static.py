"""Making users' objects usable as keys of the compilation cache."""

from typing import Any

import jax
import numpy as np


class Keyed:
    """Holds any object, and compares by its value if it can be hashed, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash, self._by_value = hash(value), True
        except TypeError:
            self._hash, self._by_value = id(value), False

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Keyed) or self._hash != other._hash:
            return False
        return self.value is other.value or (self._by_value and bool(self.value == other.value))


class Static:
    """Nested labels or settings, compared by value, as the static part of a pytree."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static):
            return False
        (a, a_shape), (b, b_shape) = jax.tree.flatten(self.value), jax.tree.flatten(other.value)
        return len({a_shape, b_shape}) == 1 and all(
            x is y or np.array_equal(x, y) for x, y in zip(a, b, strict=True)
        )
