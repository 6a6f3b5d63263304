"""Arrays that may be NumPy's or traced ones."""

from contextlib import AbstractContextManager
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from hvi._types import Array

UNTRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any array is being traced, and NumPy otherwise."""
    return jnp if any(isinstance(a, jax.core.Tracer) for a in arrays) else np


def ranked(values: Array, like: Array) -> Array:
    """`values` with leading axes of length 1, up to the rank of `like`. Scalars stay scalars."""
    missing = jnp.ndim(like) - jnp.ndim(values)
    return values[(None,) * missing] if missing > 0 and jnp.ndim(values) else values


def full_precision() -> AbstractContextManager[None]:
    """GPUs otherwise round float32 matrix products to 10 bits."""
    return jax.default_matmul_precision("highest")
