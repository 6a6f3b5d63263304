"""The population of sites: N(g(x), Omega)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from hvi._guide.families import Gaussian, Normal
from hvi._guide.latents import Latent, Trace
from hvi._guide.state import Slot
from hvi._jax.coordinates import each, total
from hvi._model.parameters import Layout, Parameters
from hvi._types import Arrays

OMEGA = {"log_var": "log_var_omega", "rho": "rho_omega"}
# Fresh sites are narrow and alike: Omega would shrink onto them, and be slow to recover. And at
# the end the sites must catch up with it, since the network's uncertainty rests on the small
# difference between their covariances and Omega.
_REST_EPOCHS = 20


def omega_values(q: Arrays) -> Arrays:
    """Omega's values, under the names that a site's own have."""
    return {name: q[key] for name, key in OMEGA.items()}


def population(layout: Layout, q: Arrays) -> Normal:
    """N(0, Omega)."""
    return Gaussian()(layout, omega_values(q))


@dataclass(frozen=True)
class Omega(Latent):
    """The covariance of the sites around the network, as a point."""

    layout: Layout

    name = "omega"

    def slots(self) -> tuple[Slot, ...]:
        starts = Gaussian().starts(self.layout) | {"log_var": 2 * np.log(self.layout.scale)}
        return tuple(Slot(OMEGA[k], a, rest_epochs=_REST_EPOCHS) for k, a in starts.items())

    def neg_log_prior(self, trace: Trace) -> Any:
        """A weak prior that keeps Omega away from singular, up to a constant.

        Each sd is half-Cauchy with the scale of the user's prior, as a density of its log, and
        the correlation matrix is LKJ(2).
        """
        omega = population(self.layout, trace.values.q)
        ratio = each(
            jnp.subtract, omega.log_var, numbers=[[2 * math.log(p.scale) for p in self.layout]]
        )
        return (
            total(each(lambda r: jnp.logaddexp(0.0, r) - 0.5 * r, ratio))
            - omega.log_det_correlation()
        )

    def carry_over(self, fitted: dict[str, np.ndarray], pars: Parameters) -> Arrays:
        if self.layout.meanings != pars.M.meanings:
            return {}
        return {
            key: Gaussian().carry_over(name, fitted[key], self.layout, pars.M)
            for name, key in OMEGA.items()
        }
