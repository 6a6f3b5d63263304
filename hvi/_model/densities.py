"""The priors of a layout's coordinates in NumPy float64, with their slopes."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._devices.placement import host
from hvi._jax.programs import Programs
from hvi._model.parameters import Layout
from hvi._types import Array, PyTree

Points: TypeAlias = Float[np.ndarray, "par point"]


def _traced(layout: Layout, zeta: Array) -> PyTree:
    total, pull_back = jax.vjp(lambda zeta: sum(layout.prior_terms(zeta)), zeta)
    return total, pull_back(jnp.ones_like(total))[0]


def neg_log_prior(
    programs: Programs, layout: Layout, zeta: Points
) -> tuple[Float[np.ndarray, " point"], Points]:
    """Minus the log density on the unconstrained scale, and its gradient."""
    if all(p.prior is None for p in layout):
        z = (zeta - layout.loc[:, None]) / layout.scale[:, None]
        constant = np.sum(np.log(layout.scale * np.sqrt(2 * np.pi)))
        return 0.5 * np.sum(z * z, axis=0) + constant, z / layout.scale[:, None]
    with jax.enable_x64():
        return jax.device_get(programs.jit(_traced, layout)(host().put(zeta)))
