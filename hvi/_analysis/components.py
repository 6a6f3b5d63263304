"""The loss at a problem's current values: its terms and its gradient."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._data.site_data import SiteData
from hvi._devices.movers import GDevs
from hvi._devices.place import BY_SITE, Axes, fetch, places_of
from hvi._errors import require_choice, require_count
from hvi._fit.fitter import objective_of, started_rows, uncoupled
from hvi._fit.solvers import HybridPointSolver, HybridPosteriorSolver, Solver
from hvi._jax.random import key_words
from hvi._objective.gradient import guarded_cotangent
from hvi._objective.loss import (
    ZETA_AXES,
    Objective,
    Terms,
    Weights,
    Zeta,
    stage_M,
)
from hvi._objective.particles import Particles
from hvi._objective.seam import cotangent
from hvi._predict.draws import posterior_params
from hvi._predict.selection import Chunk
from hvi._predict.shares import chunk_width, observed_selection
from hvi._problem.problem import HybridProblem

_WEIGHT_AXES = Weights(Axes(particles=-1), BY_SITE)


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
    """

    nLy: float
    neg_log_prior: float
    neg_log_jac: float
    entropy: float
    loss_penalty: float
    total: float
    gradient: Any = None


@functools.partial(jax.jit, static_argnums=0)
def _noise(particles: Particles, words: Any, site: Any) -> Zeta:
    return particles.noise(words, 0, 0, site)


@functools.partial(jax.jit, static_argnums=0)
def _stage_M(objective: Objective, values: Any, inputs: Any, zeta_bar: Zeta | None) -> Any:
    """The draws and the terms; or, given the draws' cotangent, the gradient."""
    frozen, xM, eps, weights = inputs

    def of(params: Any, rows: Any) -> Any:
        zeta, loss = stage_M(objective, params, frozen, rows, xM, None, eps, weights)
        return (objective.places.M.pin(zeta, ZETA_AXES), loss.total), loss.terms

    (zeta, total), pull_back, terms = jax.vjp(of, *values, has_aux=True)
    return (zeta, terms) if zeta_bar is None else pull_back((zeta_bar, jnp.ones_like(total)))


def _given_noise(eps: Any, prob: HybridProblem, n_site: int) -> Zeta:
    """The user's noise, checked and laid out as the stages take it."""
    pars = prob.model.pars
    eps_P, eps_M = (np.asarray(e, prob.model.dtype) for e in eps)
    wanted = (len(eps_M), len(pars.P)), (len(eps_M), n_site, len(pars.M))
    if (eps_P.shape, eps_M.shape) != wanted:
        raise ValueError(
            f"eps must be a pair of arrays (draw, par) and (draw, site, par), here {wanted}. "
            f"Got {eps_P.shape} and {eps_M.shape}."
        )
    return Zeta(eps_P.T, np.moveaxis(eps_M, 2, 0))


def elbo_components(
    key: Any,
    prob: HybridProblem,
    data: SiteData | None = None,
    *,
    sites: str = "new",
    i_sites: Any = None,
    n_MC: int = 12,
    objective: str = "elbo",
    omit_priors: bool = False,
    gdevs: GDevs | str | None = None,
    eps: Any = None,
    gradient: bool = False,
) -> Components:
    """The terms of the loss at the problem's current values. Every site counts once.

    Args:
        key: An int seed or a JAX key.
        prob: The problem.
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
    """
    require_choice("objective", objective, ("elbo", "julia", "point"))
    selection, places = observed_selection(prob, data, sites, i_sites), places_of(gdevs)
    solver: Solver = HybridPointSolver(omit_priors=omit_priors)
    if objective != "point":
        solver = HybridPosteriorSolver(objective=objective, omit_priors=omit_priors)
    loss, dtype = objective_of(prob, solver, places), prob.model.dtype
    noise = None if eps is None else _given_noise(eps, prob, len(selection))
    count = require_count("n_MC", n_MC) if noise is None else noise.M.shape[1]
    particles = Particles.of(loss, 1 if objective == "point" else count)
    params = posterior_params(prob)
    own = started_rows(prob, places) if selection.fitted is not None else {}
    params["q"] = uncoupled(params["q"]) if objective == "julia" else params["q"]
    params, frozen, words = places.M.put((params, prob.built.frozen, key_words(key)))

    on_host = prob.model.on_host

    def evaluate(chunk: Chunk, counted: int) -> tuple[Terms, Any, Any]:
        positions = np.arange(len(chunk.number))
        weights = Weights(particles.weights(0), (positions < counted).astype(dtype))
        number, xM = places.M.put((chunk.number, chunk.xM), BY_SITE)
        if noise is None:
            drawn = _noise(particles, words, number)
        else:
            draws = np.minimum(np.arange(particles.width), count - 1)
            at = chunk.part.start + np.minimum(positions, chunk.count - 1)
            drawn = places.M.put(Zeta(noise.P[:, draws], noise.M[:, draws][..., at]), ZETA_AXES)
        rows = {name: np.moveaxis(a[chunk.number], 0, -1) for name, a in own.items()} or None
        args = (
            (params, places.M.put(rows, BY_SITE)),
            (frozen, xM, drawn, places.M.put(weights, _WEIGHT_AXES)),
        )
        zeta, of_M = _stage_M(loss, *args, None)
        of_P, zeta_bar = (guarded_cotangent if places.P.split and not on_host else cotangent)(
            loss,
            places.P.put(chunk.given),
            places.P.put(zeta, ZETA_AXES),
            places.P.put(chunk.sites, BY_SITE),
            places.P.put(weights, _WEIGHT_AXES),
        )
        slopes = (
            _stage_M(loss, *args, places.M.put(zeta_bar, ZETA_AXES)) if gradient else (None, None)
        )
        terms, shared, by_row = jax.tree.map(
            lambda a: np.asarray(a, np.float64), fetch(((of_M, of_P.terms), *slopes))
        )
        return Terms(*np.add(*terms)), shared, jax.tree.map(lambda a: a[..., :counted], by_row)

    width = chunk_width(selection, loss, particles.width)
    found = [evaluate(chunk, chunk.count) for chunk in selection.chunks(width, observed=True)]
    terms, shared = jax.tree.map(lambda *a: sum(a), *(part[:2] for part in found))
    if len(found) > 1:  # every chunk holds the terms that belong to no site
        once = evaluate(selection.chunk(0, width, observed=True), 0)[:2]
        terms, shared = jax.tree.map(lambda a, b: a - (len(found) - 1) * b, (terms, shared), once)
    if gradient:
        joined = jax.tree.map(
            lambda *a: np.moveaxis(np.concatenate(a, -1), -1, 0), *(p[2] for p in found)
        )
        shared = shared | {"rows": joined or {}}
    numbers = {name: float(term) for name, term in terms._asdict().items()}
    return Components(**numbers, total=float(terms.total), gradient=shared)
