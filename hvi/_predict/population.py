"""Draws of the population under site effects, from the posterior or from the prior."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from hvi._devices.placement import host, host_places
from hvi._errors import require_count, warn
from hvi._guide.site_effects.joint import covariance_in, joint_of
from hvi._guide.state import PopulationDraws, State
from hvi._jax.random import Stream, derive, seed_of
from hvi._jax.settings import own_settings
from hvi._labelled import LabelledArray
from hvi._objective.loss import Objective
from hvi._predict.evaluate import Sampler, drawn_state, prior_draws, state_sampler
from hvi._problem.problem import HybridProblem
from hvi._problem.regression import Regressor
from hvi._problem.results import Fit, Population, runnable
from hvi._types import Key


def labelled_population(prob: HybridProblem, draws: PopulationDraws) -> Population:
    """On the host."""
    covariance = covariance_in(prob.model.guide)
    omega = np.moveaxis(covariance.matrix(np.asarray(draws.omega, float)), -1, 0)
    sd, names = np.sqrt(np.einsum("djj->dj", omega)), prob.model.pars.names_M
    cor = omega / np.maximum(sd[:, None] * sd[..., None], 1e-300)
    cor[:, range(len(names)), range(len(names))] = 1
    labels = {"par": names, "par2": names}
    labels |= {"covariate": prob.schema.covariates} if prob.schema.covariates else {}

    def named(values: np.ndarray, *dims: str) -> LabelledArray:
        coords = {dim: labels[dim] for dim in dims if dim in labels}
        return LabelledArray(values.astype(prob.model.dtype), ("draw", *dims), coords)

    slope = named(np.moveaxis(draws.slope, -1, 0), "covariate", "par") if len(draws.slope) else None
    return Population(
        named(draws.mean.T, "par"), slope, named(sd, "par"), named(cor, "par", "par2")
    )


def draws_at(
    prob: HybridProblem, index: tuple[int, ...], shift: np.ndarray, omega: np.ndarray, linear: bool
) -> PopulationDraws:
    """Draws with the network's means and slopes worked out."""
    g = Regressor(prob, host())
    lines = g.lines(g.start, np.asarray(shift, float), linear)
    return PopulationDraws(np.array(index, int), shift, omega, lines[0], lines[1:], linear)


def posterior_draws(key: Key, prob: HybridProblem, n_draw: int) -> PopulationDraws:
    """The state's own, or else draws from its Gaussian, in which Omega is a point."""
    if (draws := drawn_state(key, prob.state, n_draw).draws) is not None:
        return draws
    joint, rng = joint_of(prob.model.guide, prob.state), np.random.default_rng(seed_of(key))
    points = (
        joint.centre[:, None] + joint.factor @ rng.standard_normal((n_draw, len(joint.centre))).T
    )
    shift, omega = np.split(points, [joint.n_shift])
    return draws_at(prob, joint.index, shift, omega, True)


@own_settings()
def sample_population(key: Key, prob: Fit | HybridProblem, n_sample: int = 1000) -> Population:
    """Draw the population of sites, `N(g(x), Omega)`, from its posterior.

    With the same key, these are the draws behind those of `predict_hvi`. A fit holds from 1,024
    to 4,096 of them, and more repeat those.

    Args:
        key: An int seed or a JAX key.
        prob: A fit, or a fitted problem, with site effects.
        n_sample: The number of draws.

    Returns:
        On the host and the unconstrained scale: `mean` (draw, par), `slope` (draw, covariate, par),
        `sd` (draw, par) and `cor` (draw, par, par2).

    Examples:
        >>> import hvi
        >>> prob = hvi.examples.double_mm.problem("sites20")
        >>> prob = prob.replace(approx=hvi.SiteEffectsApproximation())
        >>> fit = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0)
        >>> hvi.sample_population(0, fit, 500).sd.sizes
        {'draw': 500, 'par': 2}
    """
    prob, n_draw = runnable(prob), require_count("n_sample", n_sample)
    covariance_in(prob.model.guide, "sample_population")
    if prob.state.stage != "posterior":
        raise ValueError("The population is not fitted yet. Solve with hvi.HybridPosteriorSolver.")
    if prob.state.draws is None:
        message = "Omega is a point in this fit, so sd and cor show no uncertainty. "
        if prob.train_data is None and prob.schema.n_covariate:
            message += "Without training data, slopes are those at the mean covariates. "
        warn(message + 'Solve again with method="messages".')
    return labelled_population(prob, posterior_draws(key, prob, n_draw))


def _prior_state(key: Key, prob: HybridProblem, objective: Objective, n_draw: int) -> State:
    covariance, seed, g = covariance_in(prob.model.guide), seed_of(key), Regressor(prob, host())
    one = np.zeros(1, np.uint32)
    shared = np.asarray(prior_draws(objective, n_draw, seed, one).P, float)
    numbers = np.arange(n_draw, dtype=np.uint32)
    chosen = covariance.sd_priors.draw_prior(
        derive(seed, Stream.NETWORK), numbers, one, prob.model.dtype
    )
    rngs = [np.random.default_rng([*seed, k]) for k in range(n_draw)]
    omega = list(map(covariance.draw_prior, rngs, np.asarray(chosen)[..., 0].T))
    weights = [rng.normal(0, g.precision**-0.5) for rng in rngs]
    shift = np.vstack([shared, np.transpose(weights)]) - g.start[:, None]
    index = tuple(range(len(jax.tree.leaves(prob.built.weights))))
    draws = draws_at(prob, index, shift, np.transpose(omega), False)
    return dataclasses.replace(prob.state, draws=draws)


def population_prior(
    key: Key, prob: HybridProblem, objective: Objective, n_draw: int
) -> tuple[Sampler, PopulationDraws]:
    """Sites from the model of site effects: globals, weights and Omega come from their priors."""
    alone = dataclasses.replace(objective, places=host_places())
    state = _prior_state(key, prob, alone, objective.places.padded(n_draw, "particles"))
    sampler = state_sampler(key, prob, state, objective, n_draw)
    assert state.draws is not None
    return lambda chunk: sampler(chunk._replace(batch=chunk.batch._replace(rows=None))), state.draws
