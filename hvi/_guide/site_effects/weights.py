"""The network's weights as a latent: a point in a fit, and then a Gaussian or given draws."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._guide.guide import Fitted, Guide
from hvi._guide.latents import GLOBALS, Draw, Latent, Trace
from hvi._guide.site_effects import laplace
from hvi._guide.site_effects.population import OMEGA
from hvi._guide.state import State
from hvi._guide.training import Hook, Training, next_review
from hvi._jax.coordinates import joined
from hvi._jax.random import Stream
from hvi._types import Array, Arrays, PyTree

SHIFT = "drawn_shift"  # in `q`
_FIRST_OCCAM_STEP = 200


@dataclass(frozen=True)
class NetworkWeights(Latent):
    """The network's weights: a point under a normal prior, then `laplace`'s Gaussian."""

    prior_sd: float

    name = "g"

    def of_weights(self, guide: Guide, weights: PyTree) -> Any:
        """Minus their log prior, up to a constant."""
        precisions = laplace.weight_precisions(guide, weights, self.prior_sd)
        pairs = zip(jax.tree.leaves(weights), precisions, strict=True)
        return sum(0.5 * precision * jnp.sum(w * w) for w, precision in pairs)

    def neg_log_prior(self, trace: Trace) -> Any:
        prior, q = self.of_weights(trace.guide, trace.values.weights), trace.values.q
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
        if state.draws is not None:
            kind = _DrawnWeights if state.draws.linearised else _ExactWeights
            return kind(self.prior_sd, tuple(np.asarray(state.draws.index).tolist()))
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


def moved_weights(
    weights: PyTree, index: tuple[int, ...], shift: Float[Array, " weight"]
) -> PyTree:
    """`weights`, with the arrays at `index` moved."""
    arrays, structure = jax.tree.flatten(weights)
    ends = np.cumsum([arrays[k].size for k in index])
    for k, part in zip(index, jnp.split(shift, ends[:-1]), strict=False):
        arrays[k] = arrays[k] + part.reshape(arrays[k].shape)
    return jax.tree.unflatten(structure, arrays)


@dataclass(frozen=True)
class _DrawnWeights(NetworkWeights):
    """The globals and the weights at `index`, in the network as linearised at its fitted ones."""

    index: tuple[int, ...]

    def derived(self, state: State) -> Arrays:
        assert state.draws is not None
        return {SHIFT: np.asarray(state.draws.shift, state.q["mu_P"].dtype)}

    def draw(self, trace: Trace) -> Draw:
        mu_P = trace.values.mu_P
        of_globals, of_weights = jnp.split(trace.values.q[SHIFT], [len(mu_P)])
        trace.draws[GLOBALS] = mu_P[:, None] + of_globals
        return Draw(of_weights)

    def offset(self, trace: Trace) -> Array | None:
        if not self.index:
            return None
        J = laplace.jacobians(trace.guide, self.index, trace.values, trace.batch.xM)
        return jnp.einsum("sjw,wd->jds", J, trace.draws[self.name])


class _ExactWeights(_DrawnWeights):
    """The same in the network itself."""

    def offset(self, trace: Trace) -> Array:
        weights, frozen, _ = trace.values

        def of(shift: Array, zeta_P: Array) -> Array:
            both = moved_weights(weights, self.index, shift), weights
            new, old = (trace.guide.g(w, frozen, trace.batch.xM, zeta_P).mean for w in both)
            return joined(new) - joined(old)

        return jax.vmap(of, 1, 1)(trace.draws[self.name], trace.draws[GLOBALS])


@dataclass
class _Occam(Hook[Training]):
    """Keeps the slope of the Occam term up to date."""

    prior_sd: float

    def next_stop(self, fit: Training) -> int:
        return next_review(fit.step, _FIRST_OCCAM_STEP, fit.per_epoch)

    def act(self, fit: Training) -> None:
        if fit.step == next_review(fit.step - 1, _FIRST_OCCAM_STEP, fit.per_epoch):
            fit.set_inactive(occam=laplace.occam_slopes(fit.fitted(), self.prior_sd))
