"""Random keys: an int seed and any JAX key are both reduced to two 32-bit words."""

from typing import Any

import jax
import numpy as np


def key_words(key: Any) -> np.ndarray:
    """The two words of `key`. An int seed gives those of `jax.random.key(seed)`."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if type(key) is int:
        key = np.uint64(key % 2**64)
    found = np.asarray(key) if isinstance(key, np.ndarray | np.generic | jax.Array) else None
    if found is not None and found.shape == () and found.dtype.kind in "iu":
        return np.array(divmod(int(found) % 2**64, 2**32), np.uint32)
    if found is not None and found.shape in ((2,), (4,)) and found.dtype == np.uint32:
        words = found.astype(np.uint32)
        return words if len(words) == 2 else np.random.SeedSequence(words).generate_state(2)
    raise TypeError(f"key must be an int seed or one JAX key, got {key!r}.")


def as_key(words: Any) -> Any:
    """The JAX key with these two words."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")
