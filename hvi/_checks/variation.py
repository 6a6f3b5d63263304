"""Noticing that the covariates do not explain the sites, from a sample of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from hvi._checks.finding import Examined, Finding, Inspection
from hvi._checks.scatter import Scatter, find_scatter
from hvi._data.batch import Batch, padded, site_bytes, site_sample
from hvi._devices.placement import host, host_places
from hvi._errors import SiteVariationWarning
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES, Globals
from hvi._guide.state import Values
from hvi._jax.programs import program
from hvi._model.parameters import Zeta
from hvi._model.process import Crossing, Result
from hvi._objective.gradient import run_ahead
from hvi._objective.loss import Objective, site_terms
from hvi._predict.evaluate import Drawn, Visit, chunk_width, evaluate
from hvi._predict.selection import Chunk, select
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Array, Scalar

_FEWEST_SITES = 32  # however long their series, since fewer show little scatter
_MOST_SITES = 512  # more would only show scatter that is too small to matter
_MOST_BYTES = 256 << 20  # the test holds its whole sample in memory


@program()
def _sigma_points(guide: Guide, values: Values, batch: Batch) -> Zeta:
    """The points m ± sqrt(par) L e_j. A mean over them is exact for cubic functions."""
    n_M = len(guide.pars.M)
    eps = (np.sqrt(n_M) * np.hstack([np.eye(n_M), -np.eye(n_M)])).astype(guide.g.dtype)
    return guide.draw(values, batch, guide.noise(2 * n_M, len(batch.number), {SITES: eps}))[0]


def sigma_visits(prob: HybridProblem, objective: Objective) -> Iterator[Visit]:
    """A sample of sites at their sigma points, on the host.

    There are none for another loss, or where sites have their own centres or no parameters.
    """
    guide = objective.guide
    if guide.locates_sites or not objective.is_bound or not guide.pars.M:
        return iter(())
    objective = dataclasses.replace(objective, places=host_places())
    one = prob.prepare(select(prob, i_sites=np.arange(1)).chunk(0, 2).data)
    count = min(max(_MOST_BYTES // (site_bytes(one.by_site) + 1), _FEWEST_SITES), _MOST_SITES)
    selection = select(prob, i_sites=site_sample(prob.n_site, count))
    values = host().put(values_of(prob))

    def sampler(chunk: Chunk) -> Drawn:
        return Drawn(_sigma_points(guide, values, host().put(chunk.batch.for_M)))

    width = chunk_width(selection, objective, 2 * len(guide.pars.M))
    return evaluate(selection, objective, sampler, width)


def factor_at(visit: Visit) -> Float[np.ndarray, "par par site"]:
    """Each site's L."""
    up, down = np.split(np.asarray(visit.zeta.M, np.float64), 2, axis=1)
    return (up - down) / (2 * np.sqrt(len(up)))


@program()
def _likelihood_gradient(
    objective: Objective, zeta: Zeta, batch: Batch, weights: Float[Array, " site"], y: Result
) -> tuple[tuple[Zeta, Result], Float[Array, " site"]]:
    """At one particle, the cotangents of `zeta` and `y` under these weights, and each nLy."""

    def total(zeta: Zeta, y: Result) -> tuple[Scalar, Array]:
        nLy = site_terms(objective, zeta, batch, y).nLy[0]
        return jnp.sum(weights * nLy), nLy

    return jax.grad(total, (0, 1), has_aux=True)(zeta, y)


class _Slopes(NamedTuple):
    nLy: Float[np.ndarray, " site"]
    P: Float[np.ndarray, " global"]
    M: Float[np.ndarray, "par site"]


def _slopes(visit: Visit, zeta: Zeta, weights: Float[np.ndarray, " site"], wanted: bool) -> _Slopes:
    """At a chunk's own sites. A host model's slopes take further runs, so only if `wanted`."""
    objective = visit.objective
    n_site = visit.chunk.n_site
    index = padded(n_site, len(visit.chunk.batch.number))
    own = weights[index] * (np.arange(len(index)) < n_site)
    parts = zeta.P[:, None], zeta.M[:, None, index], own
    P, M, own = (np.asarray(a, objective.model.dtype) for a in parts)
    at = Zeta(P, M)  # it follows the batch to the host, which is quicker than a move of its own
    y, pull_back = run_ahead(objective, at, lambda: visit.chunk.batch)
    (slope, y_bar), nLy = _likelihood_gradient(objective, at, visit.batch, own, y)
    slope = pull_back(Crossing(slope, y=y_bar)).zeta if wanted else slope
    nLy, P, M = (np.asarray(a, np.float64) for a in (nLy, *slope))
    return _Slopes(nLy[:n_site], P[:, 0], M[:, 0, :n_site])


class _Likelihood:
    """The `SiteLikelihood` of the visited sites, for any process model.

    The test goes where the fit never went. A model that raises an error there must not cost the
    fit, so after one good run an error counts as a likelihood that is not finite.
    """

    def __init__(self, visits: list[Visit]) -> None:
        self._visits = visits
        self._has_run = False

    def _at(self, zeta: Zeta, weights: Float[np.ndarray, " site"], wanted: bool) -> _Slopes:
        parts = []
        first = 0
        for visit in self._visits:
            own = slice(first, first + visit.chunk.n_site)
            first = own.stop
            at = Zeta(zeta.P, zeta.M[:, own])
            try:
                parts.append(_slopes(visit, at, weights[own], wanted))
            except Exception:
                if not self._has_run:
                    raise
                parts.append(_Slopes(*(np.full(a.shape, np.nan) for a in (weights[own], *at))))
        self._has_run = True
        nLy, P, M = zip(*parts, strict=True)
        return _Slopes(np.concatenate(nLy), np.sum(P, axis=0), np.hstack(M))

    def values(self, zeta: Zeta) -> Float[np.ndarray, " site"]:
        return self._at(zeta, np.zeros(zeta.M.shape[1]), wanted=False).nLy

    def slopes(
        self, zeta: Zeta, weights: Float[np.ndarray, " site"]
    ) -> tuple[Float[np.ndarray, " site"], Zeta]:
        nLy, P, M = self._at(zeta, weights, wanted=True)
        return nLy, Zeta(P, M)


def _scatter_of(prob: HybridProblem, objective: Objective) -> Scatter | None:
    visits = list(sigma_visits(prob, objective))
    if not visits:
        return None
    pars = prob.model.pars
    shared = objective.guide.find(Globals)
    assert shared is not None
    mean = [np.mean(np.asarray(v.zeta.M, np.float64), axis=1)[:, : v.chunk.n_site] for v in visits]
    with np.errstate(all="ignore"):
        sds = [np.linalg.norm(factor_at(v), axis=1)[:, : v.chunk.n_site] for v in visits]
    centre = Zeta(np.asarray(prob.state.q["mu_P"], np.float64), np.hstack(mean))
    sd = Zeta(np.sqrt(shared.variances(prob.state.q)), np.hstack(sds))
    xM = np.hstack([v.chunk.batch.xM[:, : v.chunk.n_site] for v in visits]).astype(np.float64)
    n_weight = sum(a.size for a in jax.tree.leaves(prob.built.weights))
    can_memorise = len(xM) and prob.n_site <= n_weight
    return find_scatter(_Likelihood(visits), pars, centre, sd, xM if can_memorise else None)


class SiteVariation(Inspection):
    """A covariate-only fit's sites differ more than it explains."""

    name = "site_variation"
    category = SiteVariationWarning

    def findings(self, fit: Examined) -> Iterator[Finding]:
        scatter = _scatter_of(fit.prob, fit.objective)
        if scatter is None:
            return
        name = fit.prob.model.pars.names_M[scatter.position]
        size = f"an sd of about {scatter.sd:.2g} on the unconstrained scale"
        if scatter.memorised:
            yield self.found(
                f"The covariates do not explain the sites: {name!r} differs by {size} between "
                "sites with like covariates, and the network has enough weights to memorise that. "
                "Predictions at new sites are then wrong, and their intervals too narrow.",
                "Use site effects, approx=hvi.SiteEffectsApproximation(). If it truly jumps with a "
                "covariate, hvi.cross_validate will show that this fit holds.",
            )
        else:
            yield self.found(
                "The covariates do not explain the sites: their observations are far likelier if "
                f"{name!r} scatters around the network's prediction, with {size}. Other parameters "
                "may do so too. The intervals are then wrong, globals can be biased, and an "
                "estimated noise is too large.",
                "Use site effects, approx=hvi.SiteEffectsApproximation(), or check that the "
                "likelihood allows for all the noise: y_sd may be too small.",
            )
