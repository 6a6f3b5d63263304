"""The exact posterior in the coordinates in which the fitted one is standard normal.

    zeta_P = mu_P + L_P eps_P,      zeta_i = m_i + B (zeta_P - mu_P) + L_i eps_i

The map is triangular with a constant diagonal, also where m_i depends on zeta_P. So its Jacobian
is a constant, and the potential of eps is stage P's loss at zeta. Arrays end in (1, site).
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, take
from hvi._devices.hosts import Hosts
from hvi._guide.latents import GLOBALS, SITES
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._jax.static import program
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective, stage_P
from hvi._predict.selection import select
from hvi._problem.problem import HybridProblem, fitted_of
from hvi._types import Array, Scalar


class Target(NamedTuple):
    """The arrays of a fitted problem, with all of its sites."""

    values: Values
    batch: Batch


def target_of(prob: HybridProblem) -> Target:
    fitted, batch = fitted_of(prob), select(prob).chunk(0, prob.n_site, observed=True).batch
    rows = {name: take(a, slice(None)) for name, a in fitted.started_rows(Hosts(1, 0)).items()}
    return Target(fitted.values, batch._replace(rows=rows))


class Whitened:
    """Functions of the flat vector eps. Make it outside of any loop: that runs the network.

    Latents other than the globals and the sites stay at their centres.
    """

    def __init__(self, objective: Objective, target: Target) -> None:
        self._objective, self._target, guide = objective, target, objective.guide
        self._n_P, self._n_site = len(guide.pars.P), len(target.batch.number)
        self.size = self._n_P + len(guide.pars.M) * self._n_site
        with full_precision():
            shared, _ = guide.draw_shared(target.values, guide.noise(1, self._n_site, {}))
            self._trace = guide.trace_at(shared, target.batch)
            self.centre, self.slope = jax.linearize(
                self._drawn, jnp.zeros(self.size, guide.g.dtype)
            )

    def _drawn(self, eps: Float[Array, " size"]) -> Zeta:
        guide, (of_P, of_M) = self._objective.guide, jnp.split(eps, [self._n_P])
        noise = {GLOBALS: of_P[:, None], SITES: of_M.reshape(-1, 1, self._n_site)}
        return guide.draw(*self._target, guide.noise(1, self._n_site, noise))[0]

    def zeta(self, eps: Float[Array, " size"]) -> Zeta:
        """The parameters on the unconstrained scale."""
        guide, eps = self._objective.guide, eps.astype(self._objective.model.dtype)
        with full_precision():
            zeta = jax.tree.map(jnp.add, self.centre, self.slope(eps))
            if not guide.pars.pbm_covars:
                return zeta
            # The network is not linear in the globals. A shift by them leaves the Jacobian alone.
            of_P = jnp.where(np.arange(self.size) < self._n_P, eps, 0)
            return zeta._replace(M=self._drawn(of_P).M + self.slope(eps - of_P).M)

    def potential(self, eps: Float[Array, " size"]) -> Scalar:
        """Minus the log posterior density, up to a constant, in the type of `eps`."""
        zeta, guide = self.zeta(eps), self._objective.guide
        total = stage_P(self._objective, zeta, self._target.batch, np.ones(1, guide.g.dtype)).total
        draws = self._trace.draws | {GLOBALS: zeta.P, SITES: list(zeta.M)}
        trace = dataclasses.replace(self._trace, draws=draws)
        with full_precision():  # a learned prior, which stage M holds in a fit
            learned = sum(one.neg_log_prior(trace) for one in guide.latents if one.replaces_priors)
        return (total + jnp.sum(jnp.asarray(learned, total.dtype))).astype(eps.dtype)


@program()
def fitted_moments(objective: Objective, target: Target) -> tuple[Zeta, Zeta]:
    """The fitted posterior's means and sds, as far as it is linear in its noise."""
    whitened, model = Whitened(objective, target), objective.model
    # No site's noise reaches another site, so one direction serves a parameter at all sites.
    repeats = [1] * len(model.pars.P) + [len(target.batch.number)] * len(model.pars.M)
    directions = jnp.repeat(jnp.eye(len(repeats), dtype=model.dtype), np.array(repeats), axis=1)
    with full_precision():
        slopes = jax.vmap(whitened.slope)(directions)
    return whitened.centre, jax.tree.map(lambda a: jnp.sqrt(jnp.sum(a * a, axis=0)), slopes)
