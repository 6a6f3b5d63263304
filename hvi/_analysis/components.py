"""The loss at a problem's current values: its terms and its gradient."""

import dataclasses
import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from hvi._data.batch import Batch, padded, take
from hvi._data.site_data import SiteData
from hvi._devices.hosts import Hosts
from hvi._devices.movers import GDevs
from hvi._devices.placement import BY_PARTICLE, BY_SITE, fetch, places_of
from hvi._errors import require_choice, require_count
from hvi._guide.latents import GLOBALS, SITES
from hvi._guide.state import Values
from hvi._jax.random import seed_of
from hvi._jax.settings import own_settings
from hvi._model.process import Crossing
from hvi._objective.clusters import Clusters, has_clusters, pooled, shares_of
from hvi._objective.gradient import cotangent
from hvi._objective.loss import OBJECTIVES, Terms, penalty_parts, stage_M
from hvi._objective.particles import Particles
from hvi._predict.evaluate import Drawn, Visit, chunk_width, evaluate
from hvi._predict.selection import NEW, Chunk, observed_selection
from hvi._problem.alone import with_true_priors
from hvi._problem.defaults import settled_if_unsolved
from hvi._problem.problem import HybridProblem, fitted_of, values_of
from hvi._problem.results import Fit, runnable
from hvi._types import Arrays, Indices, Key, PyTree, Seed


@dataclass(frozen=True)
class Components:
    """The terms of the loss, each averaged over draws and summed over sites.

    Attributes:
        nLy: Minus the log likelihood.
        neg_log_prior: Minus the log priors, learned ones included.
        neg_log_jac: Minus the log Jacobian of the transforms.
        entropy: The posterior's entropy on the unconstrained scale.
        loss_penalty: The site penalties and the weight penalty.
        total: `nLy + neg_log_prior + neg_log_jac - entropy + loss_penalty`.
        gradient: If asked for, that of `total`: `{"g": weights, "q": shared, "rows": per site}`.
        penalties: What the site penalty returns, by name. One number is named "penalty".
    """

    nLy: float
    neg_log_prior: float
    neg_log_jac: float
    entropy: float
    loss_penalty: float
    total: float
    gradient: PyTree = None
    penalties: dict[str, float] = field(default_factory=dict)


def _stage_M(
    particles: Particles,
    seed: Seed,
    values: Values,
    batch: Batch,
    chosen: Arrays,
    slopes: Crossing | None,
) -> PyTree:
    """The draws and the terms; or, given the cotangent of what crosses, the gradient.

    `chosen` is the user's noise.
    """
    objective, place = particles.objective, particles.objective.places.M
    noise = particles.noise(seed, 0, 0, batch.number) | chosen

    def of(shared: PyTree, rows: Arrays | None) -> PyTree:
        own = values._replace(weights=shared["g"], q=shared["q"])
        sites = batch._replace(rows=rows, series=None, n_window=None)
        zeta, loss = stage_M(objective, own, sites, noise, particles.weights(0))
        sent = Crossing(zeta, objective.model.inner(own.q, batch))
        return (place.pin(sent, sent.axes), loss.total), loss.terms

    shared = {"g": values.weights, "q": values.q}
    (sent, total), pull_back, terms = jax.vjp(of, shared, batch.rows, has_aux=True)
    if slopes is None:
        return sent.zeta, terms
    by_shared, by_row = pull_back((slopes, jnp.ones_like(total)))
    axes = objective.guide.axes(values)
    return place.pin(by_shared, {"g": axes.weights, "q": axes.q}), by_row


def _users_noise(eps: tuple[ArrayLike, ArrayLike], prob: HybridProblem, n_site: int) -> Arrays:
    """The user's noise, checked and laid out as the stages take it."""
    pars = prob.model.pars
    eps_P, eps_M = (np.asarray(e, prob.model.dtype) for e in eps)
    wanted = (len(eps_M), len(pars.P)), (len(eps_M), n_site, len(pars.M))
    if (eps_P.shape, eps_M.shape) != wanted:
        raise ValueError(
            f"eps must be a pair of arrays (draw, par) and (draw, site, par), here {wanted}. "
            f"Got {eps_P.shape} and {eps_M.shape}."
        )
    return {GLOBALS: eps_P.T, SITES: np.moveaxis(eps_M, 2, 0)}


@own_settings()
def elbo_components(
    key: Key,
    prob: Fit | HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = NEW,
    i_sites: Indices | None = None,
    n_MC: int = 12,
    objective: str = "elbo",
    omit_priors: bool = False,
    gdevs: GDevs | str | None = None,
    eps: tuple[ArrayLike, ArrayLike] | None = None,
    gradient: bool = False,
    clusters: Clusters = None,
    cluster_rep: float = 1,
) -> Components:
    """The terms of the loss at the problem's current values. Every site's likelihood counts once.

    Args:
        key: An int seed or a JAX key.
        prob: The problem, or a fit.
        data: Sites with observations. None means the fitted sites.
        sites: As in `predict_hvi`.
        i_sites: As in `predict_hvi`.
        n_MC: The number of draws, in antithetic pairs as in a fit.
        objective: "elbo", "julia", or "point" for the loss of the point solver.
        omit_priors: Leave the priors' densities out.
        gdevs: Where the two stages run.
        eps: Standard normal noise to use instead of drawing it: a pair of arrays, (draw, par)
            for the globals and (draw, site, par) for the sites.
        gradient: Also give the gradient.
        clusters: As in `solve`, for all sites of the data.
        cluster_rep: As in `solve`.

    Returns:
        Each term as one number, and any gradient in the shapes of the problem's values.
    """
    require_choice("objective", objective, tuple(OBJECTIVES))
    plain = objective == "elbo" and not omit_priors and not has_clusters(clusters, cluster_rep)
    prob = settled_if_unsolved(runnable(prob), site_effects=plain)
    selection = observed_selection(prob, data, sites, i_sites)
    places = places_of(gdevs)
    loss = OBJECTIVES[objective](prob.model, places, bool(omit_priors)).trainable()
    loss = dataclasses.replace(loss, model=with_true_priors(prob).model)
    in_cluster = shares_of(prob.model, selection.data, clusters, cluster_rep)
    users = {} if eps is None else _users_noise(eps, prob, len(selection))
    particles = Particles.of(loss, users[SITES].shape[1] if users else require_count("n_MC", n_MC))
    rows = fitted_of(prob).started_rows(Hosts.of(places)) if selection.fitted is not None else {}
    values = values_of(prob)
    values = loss.guide.put(values._replace(q=loss.start(values.q)), places.M)
    compiled = loss.programs.jit(_stage_M, particles)
    stage = functools.partial(compiled, places.M.put(seed_of(key)), values)

    def weighted(chunk: Chunk, counts: bool) -> Batch:
        batch = chunk.batch._replace(weight=chunk.batch.weight * counts)
        if in_cluster is None:
            return batch
        own = in_cluster[selection.positions[chunk.part]][padded(chunk.n_site, width)]
        return pooled(batch._replace(weight=batch.weight * own), own)

    def inputs(chunk: Chunk, counts: bool = True) -> tuple[Batch, Arrays]:
        batch, chosen = weighted(chunk, counts).for_M, Arrays()
        own = {name: take(a, batch.number) for name, a in rows.items()}
        batch = batch._replace(rows=own or None)
        if users and loss.draws:
            draws, at = padded(particles.count, particles.width), padded(chunk.n_site, width)
            chosen = {name: a[:, draws] for name, a in users.items()}
            chosen[SITES] = chosen[SITES][..., chunk.part.start + at]
        axes = {name: loss.guide.noise_axes[name] for name in chosen}
        return places.M.put((batch, chosen), (BY_SITE, axes))

    def share(visit: Visit, counts: bool = True) -> tuple[Terms, PyTree, PyTree]:
        """A chunk's terms, and its gradients by the shared values and by its own rows."""
        args, own = inputs(visit.chunk, counts), weighted(visit.chunk, counts)
        weight, tempering = places.P.put((own.weight, own.tempering), BY_SITE)
        batch = visit.batch._replace(weight=weight, tempering=tempering)
        weights = places.P.put(particles.weights(0), BY_PARTICLE)
        of_P, back = cotangent(loss, visit.zeta, batch, weights)
        slopes = stage(*args, places.M.put(back, back.axes)) if gradient else (None, None)
        parts = fetch(((stage(*args, None)[1], of_P.terms), *slopes))
        terms, by_shared, by_row = jax.tree.map(lambda a: np.asarray(a, np.float64), parts)
        by_row = jax.tree.map(lambda a: np.moveaxis(a, -1, 0)[: visit.chunk.n_site], by_row or {})
        return Terms(*np.add(*terms)), by_shared, by_row

    def penalties_at(visit: Visit) -> dict[str, float]:
        compiled = loss.programs.jit(penalty_parts, loss)
        parts = (
            fetch(compiled(visit.zeta, visit.batch, visit.ahead())) if prob.model.penalty else {}
        )
        weights = np.outer(particles.weights(0), weighted(visit.chunk, True).weight)
        return {name: float(np.sum(weights * part, dtype=float)) for name, part in parts.items()}

    def sampler(chunk: Chunk) -> Drawn:
        return Drawn(stage(*inputs(chunk), None)[0])

    width, shares = chunk_width(selection, loss, particles.width), []
    penalties: list[dict[str, float]] = []
    for visit in evaluate(selection, loss, sampler, width):
        with visit.naming_sites():
            shares.append(share(visit))
            penalties.append(penalties_at(visit))
    terms, slopes = jax.tree.map(lambda *a: sum(a), *(part[:2] for part in shares))
    if len(shares) > 1:  # every chunk holds the terms that belong to no site
        once = share(visit, counts=False)[:2]
        terms, slopes = jax.tree.map(lambda a, b: a - (len(shares) - 1) * b, (terms, slopes), once)
    if gradient:
        slopes["rows"] = jax.tree.map(lambda *a: np.concatenate(a), *(part[2] for part in shares))
    numbers = {name: float(term) for name, term in terms._asdict().items()}
    named = jax.tree.map(lambda *a: sum(a), *penalties)
    return Components(**numbers, total=float(terms.total), gradient=slopes, penalties=named)
