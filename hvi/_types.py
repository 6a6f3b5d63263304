"""The names that annotations share. Shapes are written with jaxtyping."""

from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
Key: TypeAlias = int | np.integer | Array  # an int seed or a JAX key, as users give it
PyTree: TypeAlias = Any  # arrays in nested containers, whose structure the user's code decides
