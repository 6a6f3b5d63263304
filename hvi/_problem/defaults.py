"""Settling the approximation and the network of a problem that names neither.

Site effects are the default. Some ways of fitting cannot have them, and get the approximation
that HybridVariationalInference.jl has. The problem's settings still name none, so that the next
fit settles them again.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from hvi._devices.hosts import Hosts
from hvi._devices.placement import host_places
from hvi._guide.approximations import Approximation, MeanHVIApproximation, SiteEffectsApproximation
from hvi._guide.latents import Latent
from hvi._guide.state import SITE, Role, State
from hvi._model.adaptive import AdaptiveNetwork
from hvi._problem.alone import takes_users_priors
from hvi._problem.build import assemble
from hvi._problem.networks import deep_network, default_network, suits_features
from hvi._problem.problem import HybridProblem, adopted, fitted_of, rebuilt
from hvi._types import PyTree


def settled(prob: HybridProblem, site_effects: bool) -> HybridProblem:
    """`prob` with the approximation that it names, or else with or without `site_effects`."""
    if prob.n_site > 1 and prob.train_data is not None and takes_users_priors(prob):
        prob = _standardised_anew(prob)
    if not prob.model.pars.both:  # only inner networks are left, and gradients fit those
        site_effects = False
        if isinstance(prob.settings["approx"], SiteEffectsApproximation):
            raise ValueError(
                "Site effects need a parameter in theta_M or theta_P, and this problem has only "
                "networks to fit. Leave approx out."
            )
    default = SiteEffectsApproximation() if site_effects else MeanHVIApproximation()
    if prob.settings["approx"] is not None or prob.approx == default:
        return prob
    return _under(prob, default)


def settled_if_unsolved(prob: HybridProblem, site_effects: bool) -> HybridProblem:
    """For calls that fit nothing. They take a fit as it is."""
    return settled(prob, site_effects) if prob.state.stage == "start" else prob


def with_default_network(prob: HybridProblem, by_messages: bool) -> HybridProblem:
    """With the default network of this method of fitting, unless the user has given one.

    Only messages choose features. A posterior that they fitted with another network keeps it.
    """
    has_features = isinstance(prob.model.network, AdaptiveNetwork)
    needs_features = by_messages and suits_features(prob.settings, prob.model.pars)
    keeps_its_own = by_messages and prob.state.stage == "posterior"
    if prob.settings["g"] is not None or has_features == needs_features or keeps_its_own:
        return prob
    state = prob.state
    start = prob.model.pars.M.unconstrain(prob.theta_M)
    if state.trained:
        start = _centres(prob).mean(axis=0)
        state = dataclasses.replace(state, stage="restart", spread=None, draws=None)
    latents = prob.model.guide.latents
    if needs_features:
        return reassembled(prob, state, _default_network(prob, latents, start))
    sizes = _n_input(prob), sum(latent.n_output for latent in latents)
    return reassembled(prob, state, deep_network(prob.init_key, *sizes, prob.model.scaling, start))


def _standardised_anew(prob: HybridProblem) -> HybridProblem:
    """For sites that were conditioned on the fit of one, whose covariates had no spread."""
    state = State(q=prob.state.q, rows=prob.state.rows, stage="restart", approx=prob.approx)
    return rebuilt(prob, state)


def _under(prob: HybridProblem, approx: Approximation) -> HybridProblem:
    """With another approximation. The globals, the sites' centres and users' networks start it."""
    was = prob.state
    latents = approx.latents(prob.model.pars)
    state = State(
        schema=was.schema,
        site_ids=was.site_ids,
        x_mean=was.x_mean,
        x_sd=was.x_sd,
        scaling=was.scaling,
        q={"mu_P": was.q["mu_P"], **prob.model.inner_weights(was.q)},
        stage=was.stage,
        inputs=was.inputs,
        domain=was.domain,
        made_up_site=was.made_up_site,
        approx=approx,
    )
    users_network = None if prob.settings["g"] is None else prob.g
    if not was.trained:
        return reassembled(prob, state, users_network)

    centres = _centres(prob)
    slots = [slot for latent in latents for slot in latent.slots()]
    rows = {s.name: centres for s in slots if s.plate == SITE and s.role is Role.LOCATION}
    if users_network is not None:
        return reassembled(prob, dataclasses.replace(state, rows=rows, stage="point"), prob.g)
    # A default network that was fitted without site effects has memorised the sites' scatter.
    g = _default_network(prob, latents, centres.mean(axis=0))
    return reassembled(prob, dataclasses.replace(state, rows=rows, stage="restart"), g)


def _centres(prob: HybridProblem) -> Float[np.ndarray, "site par"]:
    """Where each fitted site lies, on the unconstrained scale."""
    fitted = fitted_of(prob)
    for slot in prob.model.guide.slots_on(SITE, Role.LOCATION):
        return fitted.started_rows(Hosts.of(host_places()))[slot.name]
    return fitted.means(np.arange(prob.n_site))


def _n_input(prob: HybridProblem) -> int:
    return prob.schema.n_covariate + len(prob.model.pars.pbm_covars)


def _default_network(
    prob: HybridProblem, latents: Sequence[Latent], start: Float[np.ndarray, " par"]
) -> PyTree:
    model = prob.model
    return default_network(prob.settings, model.pars, latents, _n_input(prob), model.scaling, start)


def reassembled(prob: HybridProblem, state: State, g: PyTree) -> HybridProblem:
    """The same settings with this state and network. Each such model is compiled only once."""
    programs = prob.model.programs
    key = reassembled, type(state.approx).__name__, type(g).__name__
    built = assemble({**prob.settings, "g": g}, state, prob.model.pars.both, programs.find(key))
    programs.put(key, built.model)
    return adopted(prob.settings, built)
