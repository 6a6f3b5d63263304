"""Draws of the population under site effects, from the posterior or from the prior."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.batch import site_sample
from hvi._devices.placement import host, host_places
from hvi._errors import require_count, warn
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.shared.field import Field
from hvi._guide.shared.groups import GroupEffect
from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.state import PopulationDraws
from hvi._jax.random import Stream, derive, seed_of
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._model.adaptive import AdaptiveNetwork
from hvi._objective.loss import Objective
from hvi._population.covariance import Covariance
from hvi._predict.draws import draws_at, omega_is_point, posterior_draws
from hvi._predict.evaluate import Drawn, Sampler, batch_sampler, prior_draws
from hvi._predict.selection import Chunk
from hvi._problem.alone import require_population
from hvi._problem.features import regressor_of
from hvi._problem.networks import default_prior
from hvi._problem.problem import HybridProblem, adopted, with_state
from hvi._problem.results import Fit, GroupDraws, Population, SpatialDraws, runnable
from hvi._types import Array, Key

_SITES_FOR_FEATURES = 512  # whose covariates place the features of the default g's prior


def _sd_and_cor(covariance: Covariance, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.moveaxis(covariance.matrix(np.asarray(free, float)), -1, 0)
    sd = np.sqrt(np.einsum("djj->dj", matrix))
    cor = matrix / np.maximum(sd[:, None] * sd[..., None], 1e-300)
    np.einsum("djj->dj", cor)[...] = 1
    return sd, cor


def labelled_population(prob: HybridProblem, draws: PopulationDraws) -> Population:
    """On the host."""
    guide, names = prob.model.guide, prob.model.pars.M.labels
    labels = {"par": names, "par2": names}
    labels |= {"covariate": prob.schema.covariates} if prob.schema.covariates else {}

    def named(values: Array, *dims: str, **own: np.ndarray) -> LabelledArray:
        coords = {dim: labels[dim] for dim in dims if dim in labels}
        return LabelledArray(values.astype(prob.model.dtype), ("draw", *dims), coords | own)

    def spread(covariance: Covariance, free: np.ndarray) -> tuple[LabelledArray, LabelledArray]:
        sd, cor = _sd_and_cor(covariance, free)
        return named(sd, "par"), named(cor, "par", "par2")

    groups, spatial = {}, None
    for one in guide.all_of(GroupEffect):
        own, levels = draws.structure[one.name], prob.state.structure[one.name]["nodes"]
        effect = named(one.spread_out(own["value"]).T, "level", "par", level=levels)
        groups[one.group] = GroupDraws(*spread(one.covariance, own["hyper"]), effect)
    if field := guide.find(Field):
        shapes = field.shapes(np.asarray(draws.structure[field.name]["hyper"], float))
        spatial = SpatialDraws(
            **{k: named(field.spread_out(a).T, "par") for k, a in shapes.items()}
        )
    slope = named(np.moveaxis(draws.slope, -1, 0), "covariate", "par") if len(draws.slope) else None
    omega = spread(covariance_in(guide), draws.omega)
    return Population(named(draws.mean.T, "par"), slope, *omega, groups, spatial)


@own_settings()
def sample_population(key: Key, prob: Fit | HybridProblem, n_sample: int = 1000) -> Population:
    """Draw the population of sites, `N(g(x), Omega)`, from its posterior.

    With the same key, these are the draws behind those of `predict_hvi`. A fit holds from 1,024
    to 4,096 of them, and more repeat those.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem, with site effects and more than one site.
        n_sample: The number of draws.

    Returns:
        On the host and the unconstrained scale: `mean` (draw, par), `slope` (draw, covariate, par),
        `sd` (draw, par) and `cor` (draw, par, par2). Each of `groups` has `sd`, `cor` and `effect`
        (draw, level, par). `spatial` has `sd` and `range` (draw, par), or is None.

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> prob = prob.replace(approx=hvi.SiteEffectsApproximation())
        >>> fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
        >>> hvi.sample_population(0, fit, 500).sd.sizes
        {'draw': 500, 'par': 2}
    """
    prob, n_draw = runnable(prob), require_count("n_sample", n_sample)
    require_population(prob, "sample_population")
    covariance_in(prob.model.guide, "sample_population")
    if prob.state.stage != "posterior":
        raise ValueError("The population is not fitted yet. Solve with hvi.HybridPosteriorSolver.")
    if omega_is_point(prob):
        warn(
            "Omega is a point in this fit, so sd and cor show no uncertainty. Solve again from it."
        )
    return labelled_population(prob, posterior_draws(key, prob, n_draw))


def _prior_weights(
    prob: HybridProblem, rngs: list[np.random.Generator]
) -> tuple[HybridProblem, Float[np.ndarray, "weight draw"]]:
    """Draws of all weights of g. The default one first gets features that no data have chosen."""
    g = regressor_of(prob, host())
    if not isinstance(prob.model.network, AdaptiveNetwork):
        return prob, np.transpose([rng.normal(0, g.precision**-0.5) for rng in rngs])
    x = g.xM.T[site_sample(g.n_site, _SITES_FOR_FEATURES)].astype(float)
    if len(x) == 1:  # a fit without its data
        x = np.random.default_rng(0).standard_normal((_SITES_FOR_FEATURES, x.shape[1]))
    network, drawn = default_prior(prob.model.guide.latents, prob.model.scaling).drawn(x, rngs)
    _, weights, frozen = network.split(prob.model.dtype)
    built = prob.built._replace(weights=weights.astype(prob.model.dtype), frozen=frozen)
    return adopted(prob.settings, built), drawn


def _with_prior_draws(
    key: Key, prob: HybridProblem, objective: Objective, n_draw: int
) -> HybridProblem:
    covariance = covariance_in(prob.model.guide)
    seed = seed_of(key)
    one = np.zeros(1, np.uint32)
    shared = np.asarray(prior_draws(objective, n_draw, seed, one).P, float)
    rngs = [np.random.default_rng([*seed, k]) for k in range(n_draw)]
    omega = covariance.prior_draws(derive(seed, Stream.NETWORK), rngs, prob.model.dtype)
    prob, weights = _prior_weights(prob, rngs)
    shift = np.vstack([shared, weights]) - regressor_of(prob, host()).start[:, None]
    index = tuple(range(len(jax.tree.leaves(prob.built.weights))))
    structure = {
        one.name: one.prior_draws(derive(seed, one.channel), rngs, prob.state, prob.model.dtype)
        for one in prob.model.guide.all_of(SharedEffect)
    }
    draws = draws_at(prob, index, shift, omega, False)._replace(structure=structure)
    return with_state(prob, draws=draws)


def population_prior(
    key: Key, prob: HybridProblem, objective: Objective, n_draw: int
) -> tuple[Sampler, PopulationDraws]:
    """Sites from the model of site effects: globals, weights and Omega come from their priors."""
    alone = dataclasses.replace(objective, places=host_places())
    prob = _with_prior_draws(key, prob, alone, objective.places.padded(n_draw, "particles"))
    state = prob.state
    at_sites = batch_sampler(key, prob, state, objective, n_draw)

    def as_new_sites(chunk: Chunk) -> Drawn:
        return at_sites(chunk.batch.for_M._replace(rows=None), chunk.n_selected)

    assert state.draws is not None
    return as_new_sites, state.draws
