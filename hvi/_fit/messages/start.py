"""From a problem to the engine that fits it, and to the first state of that fit."""

from __future__ import annotations

import numpy as np

from hvi._fit.messages.engine import Course, Engine, Phase, Progress
from hvi._fit.messages.populations import Kind
from hvi._fit.messages.visiting import position
from hvi._fit.tempering import weighted_streams
from hvi._guide.families import Gaussian
from hvi._guide.guide import Guide
from hvi._guide.inner import InnerWeights
from hvi._guide.latents import Block, Globals
from hvi._guide.shared.effect import SharedEffect
from hvi._guide.shared.groups import NewLevels
from hvi._guide.site_effects.joint import covariance_in
from hvi._guide.site_effects.latents import SiteEffects
from hvi._guide.site_effects.population import Omega
from hvi._guide.site_effects.weights import NetworkWeights
from hvi._population.covariates import Linearisation
from hvi._population.population import Estimate
from hvi._problem.model import Model
from hvi._problem.weights import weights_in
from hvi._sites.factor import Factors, Normals
from hvi._sites.search import Modes
from hvi._sites.settings import Settings, Space
from hvi._sites.stacks import Vectors, diagonal_matrix
from hvi._sites.visit import Tally

_FIRST_HYPER_SD = 0.5  # until the sites say more


def suits(guide: Guide) -> bool:
    """Whether messages can fit this guide: that of site effects, with nothing added or changed."""
    optional = InnerWeights, SharedEffect, NewLevels
    kinds = [type(latent) for latent in guide.latents if not isinstance(latent, optional)]
    families = {latent.family for latent in guide.latents if isinstance(latent, Block)}
    return kinds == [Globals, NetworkWeights, Omega, SiteEffects] and families == {Gaussian()}


def space_of(model: Model, n_site: int, wanted_draws: int) -> Space:
    """A visit has the draws that were asked for, or more: their pairs must span the coordinates."""
    both = model.pars.both
    n_global = len(model.pars.P)
    effects = covariance_in(model.guide).effects
    has_effect = tuple(j - n_global in effects for j in range(len(both)))
    n_draw = max(wanted_draws + wanted_draws % 2, Settings().least_draws, 2 * len(both))
    loc = tuple(both.loc.tolist())
    scale = tuple(both.scale.tolist())
    return Space(n_global, has_effect, loc, scale, model.dtype, n_draw, n_site)


def _first_points(kind: Kind, centres: Vectors) -> Vectors:
    """A site starts where it was fitted, or else at the network's prediction."""
    n = kind.g.n_global
    u = kind.g.centres(kind.g.start)[0] - kind.g.centres(kind.start.beta)[0] + centres
    fitted = kind.prob.state.rows["mean"][kind.order].T
    u[n:] = np.where(np.isnan(fitted).any(axis=0), u[n:], fitted)
    return np.where(kind.space.own, u, centres)


def first_progress(kind: Kind, engine: Engine) -> Progress:
    prob = kind.prob
    population = engine.population
    space = engine.space
    g = kind.g
    beta, values, hyper = kind.start
    was_fitted = prob.state.stage == "posterior" and np.isfinite(prob.state.rows["mean"]).any()
    estimate = Estimate(
        beta=beta,
        values=values,
        hyper=hyper,
        hyper_sd=np.full(len(hyper), _FIRST_HYPER_SD),
        centres=Normals(np.zeros(0), np.zeros(0)),
        penalty=np.zeros(()),
        linearisation=Linearisation.uninformed(g, beta),
        anchored=np.array(was_fitted and g.is_anchored(beta)),
        descent=population.optimiser.first_descent(g, beta),
        n_update=np.array(0),
        form=g.form,
        tails=np.zeros(len(beta)),
        resting=np.zeros(len(beta), bool),
        unseen=np.zeros((len(space), g.n_site)),
    )
    centres = population.at(estimate, beta, values).centres.mean
    u = _first_points(kind, centres)
    # The first factors only set the steps of the first differences.
    variances = (space.settings.first_sd * space.widths(u)) ** 2
    factors = Factors.around(u, 0 * u, diagonal_matrix(space.own / variances))
    spread = Normals(centres, diagonal_matrix(~space.own * variances))
    estimate = population.at(estimate._replace(centres=spread), beta, values)
    weights = None
    if weighted_streams(prob):
        each = weights_in(prob.built, prob.likelihood_weight).values()
        weights = np.array([*each], float)[:, kind.order]
    inner = prob.model.inner_weights(prob.state.q)
    places = position(population, estimate, factors)[0]
    return Progress(
        course=Course.first(Phase.MODES if was_fitted else Phase.APPROACH),
        factors=factors,
        fitted=factors,
        modes=Modes.at(u),
        tally=Tally.empty(len(space), g.n_site),
        estimate=estimate,
        counts=np.zeros(g.n_site),
        weights=weights,
        training=engine.first_training(inner),
        reviewed=places,
        last_moves=[np.zeros(a.shape) for a in places],
    )
