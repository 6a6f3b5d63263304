"""The population of sites: N(g(x), Omega)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._guide.families import Gaussian, Normal
from hvi._guide.latents import Draw, Latent, Trace
from hvi._guide.state import Slot, State
from hvi._jax.coordinates import joined
from hvi._model.parameters import Layout, Parameters
from hvi._population.covariance import Covariance
from hvi._types import Arrays

OMEGA = {"log_var": "log_var_omega", "rho": "rho_omega"}
DRAWN_OMEGA = "drawn_omega"  # in `q`


def omega_values(q: Arrays) -> Arrays:
    """Omega's values, under the names that a site's own have."""
    return {name: q[key] for name, key in OMEGA.items()}


def population(layout: Layout, q: Arrays) -> Normal:
    """N(0, Omega)."""
    return Gaussian()(layout, omega_values(q))


@dataclass(frozen=True)
class Omega(Latent):
    """The covariance of the sites around the network, as a point.

    Attributes:
        learned: Whether it is an unknown. For one site it only stands for the user's priors.
    """

    covariance: Covariance
    learned: bool = True

    name = "omega"

    @property
    def layout(self) -> Layout:
        return self.covariance.layout

    def slots(self) -> tuple[Slot, ...]:
        starts = self.covariance.values(self.covariance.start[:, None])
        starts = {name: a[:, 0] for name, a in starts.items()}
        plain = ~np.isin(self.layout.labels, self.covariance.sd_priors.labels)
        starts["log_var"][plain] = 2 * np.log(self.layout.scale[plain])  # to the last digit
        return tuple(Slot(OMEGA[k], a) for k, a in starts.items())

    def neg_log_prior(self, trace: Trace) -> Any:
        """Up to a constant, as a density of the log of each sd and of the correlations."""
        if not self.learned:
            return 0.0
        omega = population(self.layout, trace.values.q)
        log_sds = 0.5 * joined(omega.log_var)
        of_effects = log_sds[np.array(self.covariance.effects, int), None]
        prior = self.covariance.neg_log_default_priors(of_effects)[0] - omega.log_det_correlation()
        for own in self.covariance.sd_priors:
            log_sd = log_sds[self.layout.labels.index(own.name)]
            prior += own.neg_log_prior(own.transform.traced_inverse(jnp.exp(log_sd))) - log_sd
        return prior

    def for_prediction(self, state: State) -> Latent:
        return self if state.draws is None else _DrawnOmega(self.covariance, self.learned)

    def carry_over(self, fitted: dict[str, np.ndarray], pars: Parameters) -> Arrays:
        if self.layout.meanings != pars.M.meanings:
            return {}
        return {
            key: Gaussian().carry_over(name, fitted[key], self.layout, pars.M)
            for name, key in OMEGA.items()
        }


class _DrawnOmega(Omega):
    """At the draws in a state."""

    def derived(self, state: State) -> Arrays:
        assert state.draws is not None
        values = self.covariance.values(np.asarray(state.draws.omega, float))
        return {DRAWN_OMEGA: jax.tree.map(lambda a: a.astype(state.q["mu_P"].dtype), values)}

    def draw(self, trace: Trace) -> Draw:
        return Draw(trace.values.q[DRAWN_OMEGA])
