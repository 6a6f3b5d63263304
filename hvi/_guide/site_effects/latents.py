"""The sites' own Gaussians, and the network's weights as a latent."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._guide.families import Gaussian
from hvi._guide.guide import Fitted
from hvi._guide.latents import GLOBALS, SITES, Draw, Latent, Sites, Trace, coupled
from hvi._guide.site_effects import laplace
from hvi._guide.site_effects.natural import NaturalGradient
from hvi._guide.site_effects.population import OMEGA, omega_values, population
from hvi._guide.sources import Source, Table
from hvi._guide.state import SITE, Role, Slot, State
from hvi._guide.training import Hook, Optimiser, Training, next_review
from hvi._jax.coordinates import each, total
from hvi._jax.packing import Packing
from hvi._jax.random import Stream
from hvi._types import Array, Arrays, PyTree

_FIRST_OCCAM_STEP = 200


@dataclass(frozen=True)
class SiteEffects(Sites):
    """Each fitted site has a Gaussian of its own. New sites are drawn from the population."""

    sources: tuple[Source, ...] = (Table("log_var"), Table("rho"))

    replaces_priors = True

    def slots(self) -> tuple[Slot, ...]:
        layout = self.pars.M
        mean = Slot("mean", np.full(len(layout), np.nan), SITE, Role.LOCATION, layout.scale)
        return mean, *(dataclasses.replace(slot, plate=SITE) for slot in super().slots())

    def own_values(self, trace: Trace) -> Arrays:
        return trace.batch.rows

    def draw(self, trace: Trace) -> Draw:
        layout, q = self.pars.M, trace.values.q
        if trace.batch.rows is None:
            return self.around(trace, trace.centre, omega_values(q), None)
        own = self.own_values(trace)
        centre = own["mean"][:, None]
        if trace.offset is not None:  # a site's own observations hold it back
            precision = jnp.linalg.inv(population(layout, q).covariance())
            response = Gaussian()(layout, own).covariance() @ precision[None]
            offset = jnp.broadcast_to(trace.offset, (len(layout), *trace.noise[SITES].shape[1:]))
            centre = centre + jnp.einsum("sjk,kds->jds", response, offset)
        return self.around(trace, centre, own, own.get("coupling"))

    def neg_log_prior(self, trace: Trace) -> Any:
        effects = each(jnp.subtract, trace.draws[SITES], trace.centre)
        return population(self.pars.M, trace.values.q).neg_log_density(effects)

    def control_variate(self, trace: Trace) -> Any:
        """Where a site's Gaussian is exact, it leaves no noise in the gradient of its values.

        That matters most for B: the globals move far less than a site does, and the errors of
        many sites would make their variance much too small.
        """
        own, eps = trace.batch.rows, trace.noise[SITES]
        normal = Gaussian()(self.pars.M, own)
        score, moved = jax.lax.stop_gradient((normal.score(eps), trace.moved))
        zeta = each(lambda mean, z: mean[None] + z, own["mean"], normal(eps))
        zeta = coupled(zeta, own["coupling"], moved) if self.coupling else zeta
        term = normal.entropy(eps)[None] - total(each(jnp.multiply, score, zeta))
        return term - jax.lax.stop_gradient(term)

    def derived(self, state: State) -> Arrays:
        return {}

    def for_prediction(self, state: State) -> Latent:
        return _PredictedEffects(**vars(self))

    def site_optimiser(self, packing: Packing) -> Optimiser:
        return NaturalGradient(packing, self.pars)


class _PredictedEffects(SiteEffects):
    def own_values(self, trace: Trace) -> Arrays:
        """A site whose own values were never fitted gets those of the population."""
        rows = trace.batch.rows
        new = {name: a[:, None] for name, a in omega_values(trace.values.q).items()}
        new["mean"] = jnp.stack(trace.predicted.mean)
        unfitted = jnp.isnan(rows["mean"][0])
        return rows | {name: jnp.where(unfitted[None], a, rows[name]) for name, a in new.items()}


@dataclass(frozen=True)
class NetworkWeights(Latent):
    """The network's weights: a point under a normal prior, then `laplace`'s Gaussian."""

    prior_sd: float

    name = "g"

    def neg_log_prior(self, trace: Trace) -> Any:
        weights, q = trace.values.weights, trace.values.q
        precisions = laplace.weight_precisions(trace.guide, weights, self.prior_sd)
        pairs = zip(jax.tree.leaves(weights), precisions, strict=True)
        prior = sum(0.5 * precision * jnp.sum(w * w) for w, precision in pairs)
        occam: PyTree = q.get("occam", {})
        return prior + sum(jnp.sum(slope * (q[key] - at)) for key, (slope, at) in occam.items())

    def inactive(self, q: dict[str, np.ndarray]) -> dict[str, PyTree]:
        return {"occam": {key: (np.zeros_like(q[key]), q[key]) for key in OMEGA.values()}}

    def hooks(self) -> tuple[Hook[Any], ...]:
        return (_Occam(self.prior_sd),)

    def conclude(self, fitted: Fitted, converged: bool) -> State:
        spread = laplace.network_spread(fitted, self.prior_sd, converged)
        return dataclasses.replace(fitted.state, spread=spread)

    def for_prediction(self, state: State) -> Latent:
        if state.spread is None:
            return self
        index = tuple(np.asarray(state.spread.index).tolist())
        return _UncertainWeights(self.prior_sd, index, state.spread.factor.shape[1])


@dataclass(frozen=True)
class _UncertainWeights(NetworkWeights):
    """Draws of the weights at `index`, around their fitted values, in the linearised network."""

    index: tuple[int, ...]
    n_weight: int

    channel = Stream.NETWORK - Stream.GLOBALS

    @property
    def n_noise(self) -> int:
        return self.n_weight

    def derived(self, state: State) -> Arrays:
        assert state.spread is not None
        return {"weights_factor": np.asarray(state.spread.factor, state.q["mu_P"].dtype)}

    def draw(self, trace: Trace) -> Draw:
        moved = trace.values.q["weights_factor"] @ trace.noise[self.name]
        if len(moved) > self.n_weight:  # the globals' own Gaussian is conditional on the weights
            trace.draws[GLOBALS] += moved[self.n_weight :]
        return Draw(moved[: self.n_weight])

    def offset(self, trace: Trace) -> Array:
        J = laplace.jacobians(trace.guide, self.index, trace.values, trace.batch.xM)
        return jnp.einsum("sjw,wd->jds", J, trace.draws[self.name])


@dataclass
class _Occam(Hook[Training]):
    """Keeps the slope of the Occam term up to date."""

    prior_sd: float

    def next_stop(self, fit: Training) -> int:
        return next_review(fit.step, _FIRST_OCCAM_STEP, fit.per_epoch)

    def act(self, fit: Training) -> None:
        if fit.step == next_review(fit.step - 1, _FIRST_OCCAM_STEP, fit.per_epoch):
            fit.set_inactive(occam=laplace.occam_slopes(fit.fitted(), self.prior_sd))
