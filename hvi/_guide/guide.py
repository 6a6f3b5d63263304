"""The guide: a list of latents, which together are stage M's approximate posterior."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from hvi._data.batch import BATCH_AXES, Batch, padded, parts, take
from hvi._data.site_data import SiteData
from hvi._devices.hosts import Hosts
from hvi._devices.placement import (
    BY_DRAW,
    BY_PARTICLE,
    BY_SITE,
    BY_WEIGHT,
    WHOLE,
    Axes,
    Place,
    host,
)
from hvi._errors import listing
from hvi._guide.families import Family, PointMass
from hvi._guide.latents import GLOBALS, SITES, Latent, Trace
from hvi._guide.state import SITE, Role, Slot, State, Structure, Values, weight_slots
from hvi._jax.arrays import full_precision
from hvi._jax.coordinates import each, joined
from hvi._jax.programs import Programs, program
from hvi._jax.random import key_of
from hvi._model.network import Keys, Regression
from hvi._model.parameters import Parameters, Zeta
from hvi._types import Array, Arrays, PyTree

L = TypeVar("L", bound=Latent)
_SITES_PER_CHUNK = 16_384


class LogTerms(NamedTuple):
    """What the latents of one plate add to the loss, for each particle and member."""

    neg_log_prior: Any
    entropy: Any


def _centred(latent: Latent) -> Latent:
    return latent.reshaped(lambda _: PointMass())


@dataclass(frozen=True)
class Guide:
    """The latents, in the order that they are drawn within each plate."""

    programs: Programs
    latents: tuple[Latent, ...]
    pars: Parameters = field(compare=False)
    g: Regression = field(compare=False)

    def __post_init__(self) -> None:
        names = [latent.name for latent in self.latents], [slot.name for slot in self.slots]
        if repeated := {name for some in names for name in some if some.count(name) > 1}:
            raise ValueError(f"Two latents or slots are named {listing(repeated)}. Rename one.")

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for latent in self.latents for slot in latent.slots())

    def slots_on(self, plate: str | None, role: Role | None = None) -> list[Slot]:
        return [s for s in self.slots if s.plate == plate and role in (None, s.role)]

    def find(self, kind: type[L]) -> L | None:
        """The latent of this class, for readers that report on it."""
        return next(iter(self.all_of(kind)), None)

    def all_of(self, kind: type[L]) -> tuple[L, ...]:
        return tuple(latent for latent in self.latents if isinstance(latent, kind))

    @property
    def replaces_priors(self) -> bool:
        """Whether the sites' prior is learned, in place of the user's."""
        return any(latent.replaces_priors for latent in self.latents)

    @property
    def locates_sites(self) -> bool:
        """Whether a site's own observations move its centre."""
        return bool(self.slots_on(SITE, Role.LOCATION))

    def unfitted(self, state: State, at: Int[np.ndarray, " site"]) -> Bool[np.ndarray, " site"]:
        """Which of these sites lack the centre that a fit gives them, as after `replace`."""
        lacking = np.zeros(len(at), bool)
        for slot in self.slots_on(SITE, Role.LOCATION):
            lacking |= np.isnan(state.rows[slot.name][at]).any(axis=1)
        return lacking

    @property
    def noise_axes(self) -> dict[str, Axes]:
        return {latent.name: BY_DRAW if latent.plate else BY_PARTICLE for latent in self.latents}

    def axes(self, values: Values) -> Values:
        """How a mesh holds these values, by their slots. Frozen arrays lie as weights do."""
        own = {slot.name: slot.axes for slot in self.slots_on(None)}
        weights = jax.tree.map(lambda slot: slot.axes, weight_slots(values.weights))
        q: PyTree = {name: own.get(name, WHOLE) for name in values.q}
        return Values(weights, BY_WEIGHT, q)

    def put(self, values: Values, place: Place) -> Values:
        return place.put(values, self.axes(values))

    def _with(self, change: Callable[[Latent], Latent]) -> Guide:
        return dataclasses.replace(self, latents=tuple(map(change, self.latents)))

    def reshaped(self, change: Callable[[Family], Family]) -> Guide:
        return self._with(lambda latent: latent.reshaped(change))

    def centred(self) -> Guide:
        """With every latent at its centre."""
        return self._with(_centred)

    def sites_alone(self) -> Guide:
        """With all that sites share at its centre."""
        return self._with(lambda one: _centred(one) if one.is_shared else one)

    def without_priors(self) -> Guide:
        return self._with(lambda latent: latent.without_priors())

    def for_prediction(self, state: State) -> Guide:
        return self._with(lambda latent: latent.for_prediction(state))

    def q_of(self, state: State) -> Arrays:
        """The shared values that it needs outside a fit."""
        return state.q | {k: a for latent in self.latents for k, a in latent.derived(state).items()}

    def structure(self, data: SiteData, state: State) -> dict[str, Structure]:
        """That of each latent which has one, with `data` as the training sites."""
        each = {
            one.name: one.structure(data, state.structure.get(one.name)) for one in self.latents
        }
        return {name: own for name, own in each.items() if own is not None}

    def inputs(
        self, state: State, at: Int[np.ndarray, " site"], data: SiteData | None = None
    ) -> dict[str, Arrays] | None:
        """`Batch.inputs` for the sites `at` these positions in `data`, or among the fitted ones."""
        inputs = {}
        for one in (one for one in self.latents if one.name in state.structure):
            own = state.structure[one.name]
            places: Any = own["places"] if data is None else one.places(data, own)
            inputs[one.name] = one.inputs(own, places[at], self.g.dtype)
        return inputs or None

    def noise(self, n_particle: int, n_site: int, chosen: Arrays) -> Arrays:
        """Noise of zeros, but for the `chosen` latents. Theirs may lack the axis of sites."""

        def of(latent: Latent) -> Array:
            shape = latent.n_noise, n_particle, *[n_site] * bool(latent.plate)
            eps = chosen.get(latent.name) if latent.n_noise else None
            if eps is None:
                return jnp.zeros(shape, self.g.dtype)
            return jnp.broadcast_to(eps if eps.ndim == len(shape) else eps[..., None], shape)

        return {latent.name: of(latent) for latent in self.latents}

    def _pass(self, trace: Trace, plate: str | None) -> LogTerms:
        prior, entropy = 0.0, 0.0
        for latent in self.latents:
            if latent.plate == plate:
                trace.draws[latent.name], own = latent.draw(trace)
                prior, entropy = prior + latent.neg_log_prior(trace), entropy + own
        return LogTerms(prior, entropy)

    def _pass_of_moved_sites(self, trace: Trace) -> LogTerms:
        """Fitted sites with other covariates keep their own effects: zeta + g(new) - g(old)."""
        batch = trace.batch._replace(xM=trace.batch.xM_fitted)
        as_fitted = self.trace_at(trace, batch, trace.keys)  # the two share their draws
        terms = self._pass(as_fitted, SITE)
        trace.draws[SITES] = each(
            lambda zeta, new, old: zeta + (new - old),
            trace.draws[SITES],
            trace.centre,
            as_fitted.centre,
        )
        return terms

    def trace_at(self, trace: Trace, batch: Batch, keys: Keys = None) -> Trace:
        """`trace`, with the network run at some sites."""
        weights, frozen, _ = trace.values
        predicted = self.g(weights, frozen, batch.xM, trace.values.mu_P, keys)
        return dataclasses.replace(trace, batch=batch, predicted=predicted, keys=keys)

    def draw_shared(self, values: Values, noise: Arrays) -> tuple[Trace, LogTerms]:
        """The latents that belong to no site."""
        trace = Trace(self, values, noise, {})
        return trace, self._pass(trace, None)

    def draw(
        self,
        values: Values,
        batch: Batch,
        noise: Arrays,
        place: Place | None = None,
        dropout: UInt32[Array, "2 site"] | None = None,
    ) -> tuple[Zeta, LogTerms, LogTerms]:
        """zeta, the terms that belong to no site, and those of each (particle, site).

        The devices of `place` share out the work at the sites. `dropout` holds each site's seed.
        """

        def at_sites(
            values: Values, noise: Arrays, draws: Arrays, batch: Batch, dropout: Array | None
        ) -> tuple[Array, LogTerms]:
            keys = None if dropout is None else key_of(dropout.T)
            trace = self.trace_at(Trace(self, values, noise, dict(draws)), batch, keys)
            if batch.xM_fitted is None:
                terms = self._pass(trace, SITE)
            else:
                terms = self._pass_of_moved_sites(trace)
            shape = noise[SITES].shape[1:]
            full = [jnp.broadcast_to(jnp.asarray(term, self.g.dtype), shape) for term in terms]
            zeta_M = joined(each(lambda z: jnp.broadcast_to(z, shape), trace.draws[SITES]))
            return zeta_M, LogTerms(*full)

        axes = WHOLE, self.noise_axes, BY_PARTICLE, BATCH_AXES, BY_SITE
        with full_precision():
            trace, shared = self.draw_shared(values, noise)
            run = at_sites
            # Without site parameters there is no work to share out, and XLA refuses to.
            if place is not None and self.pars.M:
                run = place.with_weights(at_sites, axes, BY_DRAW)
            zeta_M, by_site = run(values, noise, trace.draws, batch, dropout)
        return Zeta(trace.draws[GLOBALS], zeta_M), shared, by_site

    def means(self, values: Values, xM: Float[Array, "covariate site"]) -> Float[Array, "par site"]:
        """g(x), with the globals at their centre."""
        with full_precision():
            return joined(self.g(values.weights, values.frozen, xM, values.mu_P).mean)

    def carry_over(self, state: State, pars: Parameters) -> tuple[dict[str, Any], dict[str, Any]]:
        """What remains of `q` and `rows` with other parameters."""
        fitted, kept = state.q | state.rows, Arrays()
        for latent in self.latents:
            kept |= latent.carry_over({s.name: fitted[s.name] for s in latent.slots()}, pars)
        q, rows = ({k: kept[k] for k in part if k in kept} for part in (state.q, state.rows))
        return q, rows


_means = program()(Guide.means)


class Fitted(NamedTuple):
    """A guide with its values on the host, and a way to read covariates by site position."""

    guide: Guide
    values: Values
    state: State
    covariates: Callable[[np.ndarray], Float[Array, "site covariate"]]

    @property
    def n_site(self) -> int:
        assert self.state.site_ids is not None
        return len(self.state.site_ids)

    def chunks(self, positions: Int[np.ndarray, " site"], most: int) -> Iterator[tuple[int, Batch]]:
        """Batches of equal width, with `xM` and `number`, and how many sites each really has."""
        width = min(most, len(positions))
        for part in parts(len(positions), width):
            index = padded(count := part.stop - part.start, width)
            yield (
                count,
                Batch(take(self.covariates(positions[part]), index), positions[part][index]),
            )

    def rows_at(self, positions: Int[np.ndarray, " site"]) -> Arrays:
        """The sites' own values, with sites last."""
        return {name: take(a, positions) for name, a in self.state.rows.items()}

    def means(self, positions: Int[np.ndarray, " site"]) -> Float[np.ndarray, "site par"]:
        """g(x) on the unconstrained scale."""
        values = host().put(self.values)
        return np.concatenate(
            [
                np.asarray(_means(self.guide, values, batch.xM)).T[:count]
                for count, batch in self.chunks(positions, _SITES_PER_CHUNK)
            ]
        )

    def started_rows(self, hosts: Hosts) -> dict[str, np.ndarray]:
        """The sites' own values, with those that have no location yet put at the network's."""
        rows = dict(self.state.rows)
        for slot in self.guide.slots_on(SITE, Role.LOCATION):
            if (fresh := np.flatnonzero(np.isnan(rows[slot.name]).any(axis=1))).size:
                rows[slot.name] = np.array(rows[slot.name])
                rows[slot.name][fresh] = hosts.shared_out(self.means, fresh)
        return rows
