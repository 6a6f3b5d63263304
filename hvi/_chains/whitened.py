"""The exact posterior in the coordinates in which the fitted one is standard normal.

    zeta_P = mu_P + L_P eps_P,      zeta_i = m_i + B (zeta_P - mu_P) + L_i eps_i

The map is triangular with a constant diagonal, also where m_i depends on zeta_P. So its Jacobian
is a constant, and the potential of eps is stage P's loss at zeta. Arrays end in (1, site).
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.batch import Sites, sites_last
from hvi._devices.place import places_of
from hvi._fit.fitter import started_rows
from hvi._objective.loss import (
    Objective,
    Weights,
    Zeta,
    draw_globals,
    draw_sites,
    full_precision,
    network_means,
    stage_P,
)
from hvi._predict.selection import select
from hvi._problem.model import Given
from hvi._problem.problem import HybridProblem


class Target(NamedTuple):
    """The arrays of a fitted problem, with all of its sites."""

    params: Any
    frozen: Any
    rows: Any
    xM: Any
    sites: Sites
    given: Given


def target_of(prob: HybridProblem) -> Target:
    """Read a fitted problem's values and training data."""
    chunk = select(prob).chunk(0, prob.n_site, observed=True)
    own = started_rows(prob, places_of(None))
    params, rows = {"g": prob.built.weights, "q": prob.state.q}, sites_last(own)
    return Target(params, prob.built.frozen, rows, chunk.xM, chunk.sites, chunk.given)


class Whitened:
    """Functions of the flat vector eps. Make it outside of any loop: that runs the network."""

    def __init__(self, objective: Objective, target: Target) -> None:
        self._objective, self._target, model = objective, target, objective.model
        self._n_P, self._n_site = len(model.pars.P), target.xM.shape[1]
        self.size = self._n_P + len(model.pars.M) * self._n_site
        self._network = target.params["g"], target.frozen, target.xM
        with full_precision():
            self._at_mean = model.predict(*self._network, target.params["q"]["mu_P"], None)
            self.centre, self.slope = jax.linearize(self._drawn, jnp.zeros(self.size, model.dtype))

    def _drawn(self, eps: Any) -> Zeta:
        (params, frozen, rows, xM, *_), model = self._target, self._objective.model
        eps_M = eps[self._n_P :].reshape(-1, 1, self._n_site)
        zeta_P = draw_globals(model, params["q"], eps[: self._n_P, None])[0]
        at = Zeta(zeta_P, eps_M)
        return Zeta(zeta_P, draw_sites(self._objective, params, frozen, rows, xM, None, at)[0])

    def zeta(self, eps: Any) -> Zeta:
        """The parameters on the unconstrained scale."""
        eps = eps.astype(self._objective.model.dtype)
        with full_precision():
            if self._objective.model.pars.pbm_covars:
                return self._drawn(eps)
            return jax.tree.map(jnp.add, self.centre, self.slope(eps))

    def potential(self, eps: Any) -> Any:
        """Minus the log posterior density, up to a constant, in the type of `eps`."""
        zeta, target, model = self.zeta(eps), self._target, self._objective.model
        once = Weights(np.ones(1, model.dtype), np.ones(self._n_site, model.dtype))
        total = stage_P(self._objective, target.given, zeta, target.sites, once).total
        if model.site_effects is not None:  # the learned prior, which stage M holds in a fit
            with full_precision():
                means = network_means(model, *self._network, None, zeta.P, self._at_mean)
            effects = [z - mean for z, mean in zip(zeta.M, means, strict=True)]
            population = model.site_effects.population(model.pars, target.params["q"])
            total += jnp.sum(population.neg_log_density(effects))
        return total.astype(eps.dtype)


@functools.partial(jax.jit, static_argnums=0)
def fitted_moments(objective: Objective, target: Target) -> tuple[Zeta, Zeta]:
    """The fitted posterior's means and sds. With `pbm_covars`, g is linearised in the globals."""
    whitened, pars = Whitened(objective, target), objective.model.pars
    # No site's noise reaches another site, so one direction serves a parameter at all sites.
    repeats = [1] * len(pars.P) + [target.xM.shape[1]] * len(pars.M)
    directions = jnp.repeat(jnp.eye(len(repeats), dtype=target.xM.dtype), np.array(repeats), axis=1)
    with full_precision():
        slopes = jax.vmap(whitened.slope)(directions)
    return whitened.centre, jax.tree.map(lambda a: jnp.sqrt(jnp.sum(a * a, axis=0)), slopes)
