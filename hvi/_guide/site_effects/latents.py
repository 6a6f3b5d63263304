"""The sites under site effects: each fitted one's own Gaussian, and the population for new ones.

A site's values hold its Gaussian N(m, S) under the fitted Omega. That is the population's density
times the site's message, so under a drawn Omega its precision changes as the population's does:

    inv(S') = inv(S) + D,      m' = m + S' D (g - m),      D = inv(Omega') - inv(Omega)

This is worked out in the frame in which S is the identity, so float32 will do for any site.
Under a far wider Omega, a message that widens its site can leave no posterior. S and m then stay.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._guide.families import Gaussian
from hvi._guide.latents import SITES, Draw, Latent, Sites, Trace
from hvi._guide.site_effects.population import Omega, omega_values, population
from hvi._guide.sources import Source, Table
from hvi._guide.state import SITE, Role, Slot, State
from hvi._jax.coordinates import apart, each, joined, total
from hvi._types import Array, Arrays, Coordinates, PyTree

_UNROLLED, _LEAST_PIVOT = 4, 0.25  # the second as a share of the drawn population's


@dataclass(frozen=True)
class SiteEffects(Sites):
    """Each fitted site has a Gaussian of its own. New sites are drawn from the population.

    Attributes:
        plain: The coordinates without an effect, which follow g. The site's other coordinates
            move with g's there by its `response`.
        learned: Whether their prior is the population. One site has the user's instead.
    """

    sources: tuple[Source, ...] = (Table("log_var"), Table("rho"))
    plain: tuple[int, ...] = ()
    learned: bool = True

    @property
    def replaces_priors(self) -> bool:  # type: ignore[override]
        return self.learned

    def slots(self) -> tuple[Slot, ...]:
        layout = self.pars.M
        mean = Slot("mean", np.full(len(layout), np.nan), SITE, Role.LOCATION, layout.scale)
        response = Slot("response", np.zeros((len(layout), len(self.plain))), SITE, Role.COUPLING)
        shape = (dataclasses.replace(slot, plate=SITE) for slot in super().slots())
        unseen = Slot("unseen", np.zeros(len(layout)), SITE, Role.COUPLING)
        return mean, unseen, *shape, *[response] * bool(self.plain)

    def own_values(self, trace: Trace) -> Arrays:
        return trace.batch.rows

    def population_values(self, trace: Trace) -> Arrays:
        return omega_values(trace.values.q)

    def centre(self, trace: Trace) -> Coordinates:
        """The population's at each site. A fitted one's lacks what g has memorised of it."""
        if trace.batch.rows is None:
            return trace.centre
        return each(jnp.add, trace.centre, trace.batch.rows["unseen"][:, None])

    def own_mean(self, trace: Trace, own: Arrays) -> Float[Array, "par particle site"]:
        """Where a fitted site lies at each draw of the network."""
        layout, centre = self.pars.M, own["mean"][:, None]
        if trace.offset is not None:  # a site's own observations hold it back
            whiten = population(layout, trace.values.q).inverse_rows()
            response = jnp.matmul(Gaussian()(layout, own).covariance(), (whiten.T @ whiten)[None])
            if self.plain:
                response = response.at[..., self.plain].add(jnp.moveaxis(own["response"], -1, 0))
            offset = jnp.broadcast_to(trace.offset, (len(layout), *trace.noise[SITES].shape[1:]))
            centre = centre + jnp.einsum("sjk,kds->jds", response, offset)
        return centre

    def fitted_draw(self, trace: Trace) -> Draw:
        own = self.own_values(trace)
        return self.around(trace, self.own_mean(trace, own), own, own.get("coupling"))

    def draw(self, trace: Trace) -> Draw:
        if trace.batch.rows is None or not self.pars.M:
            drawn = self.around(trace, trace.centre, self.population_values(trace), None)
        else:
            drawn = self.fitted_draw(trace)
        if not self.plain:
            return drawn
        plain = [[float(j in self.plain) for j in range(len(self.pars.M))]]
        zeta = each(lambda z, g, p: jnp.where(p, g, z), drawn.value, trace.centre, numbers=plain)
        return drawn._replace(value=zeta)

    def neg_log_prior(self, trace: Trace) -> Any:
        if not self.learned:
            return 0.0
        effects = each(jnp.subtract, trace.draws[SITES], self.centre(trace))
        prior = Gaussian()(self.pars.M, self.population_values(trace)).neg_log_density(effects)
        if not (self.plain and self.n_noise):
            return prior
        # A plain coordinate's noise reaches nothing. With this, its prior and entropy cancel.
        return prior + 0.5 * jnp.sum(trace.noise[SITES][np.array(self.plain)] ** 2, axis=0)

    def derived(self, state: State) -> Arrays:
        return {}

    def for_prediction(self, state: State) -> Latent:
        return (_PredictedEffects if state.draws is None else _DrawnEffects)(**vars(self))


class _PredictedEffects(SiteEffects):
    def own_values(self, trace: Trace) -> Arrays:
        """A site whose own values were never fitted gets those of the population."""
        rows = trace.batch.rows
        new = {name: a[:, None] for name, a in omega_values(trace.values.q).items()}
        new["mean"] = joined(trace.predicted.mean)
        unfitted = jnp.isnan(rows["mean"][0])
        return rows | {name: jnp.where(unfitted[None], a, rows[name]) for name, a in new.items()}


def _shaken(
    precision: Float[Array, "par par ..."], push: Float[Array, "par ..."], eps: Array, least: Array
) -> tuple[Array, Array]:
    """A draw from the normal with these natural parameters, and the log of its Jacobian.

    Where a pivot is below the `least`, there is hardly such a normal, and the draw is `eps`.
    """
    size = len(push)
    rows = jnp.arange(size).reshape(size, *[1] * (push.ndim - 1))
    unroll = size <= _UNROLLED

    def eliminate(left: tuple[Array, Array], j: Array) -> tuple[Any, Any]:
        precision, push = left
        proper = precision[j, j] > least[j] ** 2
        pivot = jnp.sqrt(jnp.where(proper, precision[j, j], 1))
        column = jnp.where((rows > j) & proper[None], precision[j] / pivot[None], 0)
        solved = push[j] / pivot
        left = precision - column[:, None] * column[None], push - column * solved[None]
        return left, (column, pivot, solved, proper)

    start = jnp.broadcast_to(precision, (size, *push.shape)), push
    columns, pivots, solved, proper = jax.lax.scan(
        eliminate, start, jnp.arange(size), unroll=unroll
    )[1]

    def substitute(x: PyTree, known: PyTree) -> tuple[PyTree, None]:
        j, column, pivot, target = known
        return jnp.where(rows == j, ((target - jnp.sum(column * x, axis=0)) / pivot)[None], x), None

    known = jnp.arange(size), columns, pivots, solved + eps
    x = jax.lax.scan(substitute, jnp.zeros_like(push), known, reverse=True, unroll=unroll)[0]
    proper = proper.all(axis=0)
    return jnp.where(proper[None], x, eps), jnp.where(proper, -jnp.sum(jnp.log(pivots), axis=0), 0)


class _DrawnEffects(_PredictedEffects):
    """Sites under each draw's own Omega."""

    def population_values(self, trace: Trace) -> Arrays:
        return {name: a[..., None] for name, a in trace.draws[Omega.name].items()}

    def fitted_draw(self, trace: Trace) -> Draw:
        layout, eps, own = self.pars.M, trace.noise[SITES], self.own_values(trace)
        mean = jnp.broadcast_to(self.own_mean(trace, own), eps.shape)
        if self.coupling and self.pars.P:
            mean += jnp.einsum("jks,kd->jds", own["coupling"], joined(trace.moved))
        gap = joined(self.centre(trace)) - mean
        normal = Gaussian()(layout, own)
        root = jnp.moveaxis(normal.factor(), 0, -1)[:, :, None]
        precision, push = (
            jnp.eye(len(layout), dtype=eps.dtype)[..., None, None],
            jnp.zeros_like(gap),
        )
        fitted = {name: a[:, None] for name, a in super().population_values(trace).items()}
        for sign, values in ((-1, fitted), (1, trace.draws[Omega.name])):
            whiten = Gaussian()(layout, values).inverse_rows()[..., None]
            seen, away = _times(whiten, root), _times(whiten, gap[:, None])
            precision = precision + sign * _times(seen.swapaxes(0, 1), seen)
            push = push + sign * _times(seen.swapaxes(0, 1), away)[:, 0]
        # From the last coordinate back, the drawn population's own pivots are on this diagonal.
        least = _LEAST_PIVOT * jnp.moveaxis(jnp.diagonal(seen), -1, 0)
        x, log_jacobian = _shaken(precision[::-1, ::-1], push[::-1], eps[::-1], least[::-1])
        x = x[::-1]
        entropy = normal.entropy(eps)[None] + log_jacobian
        return Draw(apart(mean + _times(root, x[:, None])[:, 0]), entropy)


def _times(a: Float[Array, "i k ..."], b: Float[Array, "k j ..."]) -> Float[Array, "i j ..."]:
    if len(b) <= _UNROLLED:
        return total([a[:, k, None] * b[None, k] for k in range(len(b))])
    return jnp.einsum("ik...,kj...->ij...", a, b)
