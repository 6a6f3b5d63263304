"""NUTS's coordinates for the whole model of site effects: the sites, the weights and Omega.

All above the sites is a linear map of its noise, by `joint_of`. Each site is drawn from its
Gaussian under that population, so it follows Omega, and there is no funnel. The network is exact.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._chains.nuts import Coordinates, Target, target_of
from hvi._errors import warn
from hvi._guide.guide import Guide, LogTerms
from hvi._guide.latents import SITES
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.site_effects.joint import covariance_in, joint_of
from hvi._guide.site_effects.population import DRAWN_OMEGA
from hvi._guide.site_effects.weights import SHIFT, NetworkWeights, moved_weights
from hvi._guide.state import PopulationDraws
from hvi._model.parameters import Zeta
from hvi._objective.loss import Objective, stage_P
from hvi._predict.draws import draws_at
from hvi._problem.alone import require_population
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Scalar

_OMEGA_SD = 0.3  # where the fit has only a point


@dataclasses.dataclass(frozen=True)
class WithPopulation:
    """Makes the coordinates. `guide` draws at given weights, those at `index`, and Omega."""

    guide: Guide
    index: tuple[int, ...]

    def __call__(self, objective: Objective, target: Target) -> Coordinates:
        return _Coordinates(self, objective, target)


class _Coordinates(Coordinates):
    def __init__(self, kind: WithPopulation, objective: Objective, target: Target) -> None:
        self._kind, self._objective, self._target = kind, objective, target
        self._covariance, self._n_site = covariance_in(kind.guide), len(target.batch.number)
        self.size = len(target.shared[0]) + len(kind.guide.pars.M) * self._n_site

    def _drawn(self, eps: Float[Array, " size"]) -> tuple[Zeta, LogTerms, Array, Array]:
        (values, batch, (centre, factor)), guide = self._target, self._kind.guide
        above, own = jnp.split(eps.astype(guide.g.dtype), [len(centre)])
        n_shift = len(centre) - len(self._covariance)
        shift, omega = jnp.split((centre + factor @ above)[:, None], [n_shift])
        q = values.q | {SHIFT: shift, DRAWN_OMEGA: self._covariance.values(omega)}
        noise = guide.noise(1, self._n_site, {SITES: own.reshape(-1, 1, self._n_site)})
        zeta, _, by_site = guide.draw(values._replace(q=q), batch, noise)
        return zeta, by_site, shift, omega

    def kept(self, eps: Float[Array, " size"]) -> Float[Array, " value"]:
        zeta, _, *above = self._drawn(eps)
        return jnp.concatenate([a.ravel() for a in (*zeta, *above)])

    def potential(self, eps: Float[Array, " size"]) -> Scalar:
        (zeta, by_site, shift, omega), model = self._drawn(eps), self._objective.model
        (values, batch, _), latent = self._target, model.guide.find(NetworkWeights)
        assert latent is not None
        weights = moved_weights(values.weights, self._kind.index, shift[len(zeta.P) :, 0])
        total = stage_P(self._objective, zeta, batch, np.ones(1, model.dtype)).total
        total += jnp.sum(by_site.neg_log_prior - by_site.entropy)
        total += latent.of_weights(model.guide, weights) + self._covariance.neg_log_prior(omega)[0]
        if model.weight_penalty is not None:
            total += model.weight_penalty(model.network.penalised(weights, values.frozen))
        return total.astype(eps.dtype)


def population_target(prob: HybridProblem) -> tuple[WithPopulation, Target]:
    guide, arrays = prob.model.guide, jax.tree.leaves(prob.built.weights)
    require_population(prob, "population=True")
    covariance_in(guide, "population=True")
    if guide.all_of(SharedEffect):
        raise ValueError(
            "population=True cannot sample groups or a spatial effect. Leave it out to sample the "
            "globals and the sites, with those effects at their centre."
        )
    joint = joint_of(guide, prob.state, _OMEGA_SD)
    if held := sum(a.size for k, a in enumerate(arrays) if k not in joint.index):
        warn(
            f"g is too large to sample whole, so {held:,} of its weights stay as they were fitted."
        )
    none = np.zeros((0, 0))
    draws = PopulationDraws(np.array(joint.index, int), none, none, none, none, linearised=False)
    guide = guide.for_prediction(dataclasses.replace(prob.state, draws=draws))
    shared = tuple(a.astype(prob.model.dtype) for a in (joint.centre, joint.factor))
    return WithPopulation(guide, joint.index), target_of(prob)._replace(shared=shared)


def sampled_population(
    prob: HybridProblem, kind: WithPopulation, kept: Float[np.ndarray, "draw value"]
) -> PopulationDraws:
    shift, omega = np.split(kept.T, [kept.shape[1] - len(covariance_in(kind.guide))])
    return draws_at(prob, kind.index, shift, omega, False)
