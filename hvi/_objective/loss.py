"""The loss, written once, as two pure stages.

Stage M turns covariates and noise into draws of zeta, and gives the entropy and learned-prior
terms. Stage P turns zeta into the likelihood, prior and penalty terms. All trainable values
live with M, and only zeta crosses from one to the other.

Arrays end in (particle, site). `params` is `{"g": weights, "q": shared posterior values}`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hvi._data.batch import Sites
from hvi._devices.place import BY_DRAW, BY_SITE, WHOLE, Axes, Place, Places
from hvi._guide.approximations import Predicted
from hvi._guide.families import Gaussian, ranked
from hvi._jax.random import as_key
from hvi._jax.trailing import map_trailing
from hvi._model.likelihood import neg_log_likelihood
from hvi._problem.model import Given, Model


class Zeta(NamedTuple):
    """Unconstrained draws, or their noise: P (par, particle), M (par, particle, site)."""

    P: Any
    M: Any


ZETA_AXES = Zeta(Axes(particles=-1), BY_DRAW)


class Weights(NamedTuple):
    """What each particle and each site counts in the loss. Padding counts zero."""

    particle: Any
    site: Any


class Terms(NamedTuple):
    """The parts of the loss. `total` is their sum, with the entropy taken away."""

    nLy: Any = 0.0
    neg_log_prior: Any = 0.0
    neg_log_jac: Any = 0.0
    entropy: Any = 0.0
    loss_penalty: Any = 0.0

    @property
    def total(self) -> Any:
        return self.nLy + self.neg_log_prior + self.neg_log_jac - self.entropy + self.loss_penalty


class Loss(NamedTuple):
    """One stage's share of the loss. A step uses only `total`, so the rest costs it nothing."""

    total: Any
    terms: Terms


@dataclass(frozen=True)
class Objective:
    """Which loss, and where: `kind` is "elbo", "julia" or "point"."""

    model: Model
    places: Places
    kind: str = "elbo"
    omit_priors: bool = False

    def __post_init__(self) -> None:
        if self.model.on_host and self.places.P.spans_hosts:
            raise ValueError("A HostModel cannot be split over hosts. Use gdev_P=hvi.identity.")


def full_precision() -> Any:
    """GPUs otherwise round float32 matrix products to 10 bits."""
    return jax.default_matmul_precision("highest")


def _weighted(shared: Terms, by_site: Terms, weights: Weights) -> Loss:
    """Sum terms of shape (particle,) and (particle, site)."""

    def summed(once: Any, each: Any) -> Any:
        return jnp.sum(weights.particle * (once + jnp.sum(weights.site[None] * each, axis=-1)))

    return Loss(summed(shared.total, by_site.total), Terms(*map(summed, shared, by_site)))


def _filled(terms: Terms, like: Any) -> Terms:
    return Terms(*(jnp.broadcast_to(jnp.asarray(t, like.dtype), like.shape) for t in terms))


def draw_globals(model: Model, q: Any, eps_P: Any) -> tuple[Any, Gaussian]:
    """zeta_P, and its distribution around mu_P."""
    spread = Gaussian(q["log_var_P"], q["rho_P"], model.pars.blocks_P)
    if not model.pars.P:
        return eps_P, spread
    return q["mu_P"][:, None] + jnp.stack(spread.scale(eps_P)), spread


def network_means(
    model: Model, weights: Any, frozen: Any, xM: Any, keys: Any, zeta_P: Any, at_mean: Predicted
) -> list[Any]:
    """The network's means for each draw of the globals, which it may not see at all."""
    if not model.pars.pbm_covars:
        return [mean[None] for mean in at_mean.mean]
    return jax.vmap(lambda z: model.predict(weights, frozen, xM, z, keys).mean, 1)(zeta_P)


def _coupled(zeta: list[Any], coupling: Any, moved: Any) -> list[Any]:
    """`zeta + B moved`, where `moved` (global, particle) is zeta_P - mu_P."""
    for k in range(len(moved)):
        by_draw = moved[k][:, None]
        zeta = [z + ranked(coupling[j, k], by_draw) * by_draw for j, z in enumerate(zeta)]
    return zeta


def draw_sites(
    objective: Objective, params: Any, frozen: Any, rows: Any, xM: Any, words: Any, draws: Zeta
) -> tuple[Any, Terms]:
    """zeta_M, and stage M's terms for each particle and site.

    `draws` holds zeta_P and the sites' noise. `rows` is None at new sites. `words` (2, site)
    are dropout keys, or None to turn dropout off.
    """
    model, q = objective.model, params["q"]
    keys = None if words is None else as_key(words.T)
    at_mean = model.predict(params["g"], frozen, xM, q["mu_P"], keys)
    if objective.kind == "point":
        centre = rows["mean"] if rows and "mean" in rows else jnp.stack(at_mean.mean)
        return centre[:, None], _filled(Terms(), draws.M[0])
    predicted = network_means(model, params["g"], frozen, xM, keys, draws.P, at_mean)
    site = model.approx.site_gaussian(model.pars, q, rows, at_mean)
    means = predicted if site.mean is None else site.mean[:, None]
    zeta = [mean + noise for mean, noise in zip(means, site.spread.scale(draws.M), strict=True)]
    if site.coupling is not None:
        moved = [draws.P[k] - q["mu_P"][k] for k in range(len(model.pars.P))]
        zeta = _coupled(zeta, site.coupling, moved)
    prior = 0.0
    if model.site_effects is not None:
        effects = [z - mean for z, mean in zip(zeta, predicted, strict=True)]
        prior = model.site_effects.population(model.pars, q).neg_log_density(effects)
    entropy = site.spread.entropy(marginal=objective.kind == "julia")
    return jnp.stack(zeta), _filled(Terms(neg_log_prior=prior, entropy=entropy), draws.M[0])


def weight_precisions(model: Model, weights: Any) -> Any:
    """The prior precision of each array of weights, under site effects."""
    assert model.site_effects is not None
    unit = model.site_effects.weight_prior_sd**-2
    return jax.tree.map(lambda w: unit * max(model.network.fan_in(w.shape), 1), weights)


def _network_terms(model: Model, params: Any, frozen: Any) -> Terms:
    prior: Any = 0.0
    penalty: Any = 0.0
    if model.site_effects is not None:
        precisions = weight_precisions(model, params["g"])
        each = jax.tree.map(lambda w, p: 0.5 * p * jnp.sum(w * w), params["g"], precisions)
        prior = sum(jax.tree.leaves(each))
        prior += model.site_effects.neg_log_omega_prior(model.pars, params["q"])
        for name, (slope, at) in params["q"].get("occam", {}).items():  # see laplace.py
            prior += jnp.sum(slope * (params["q"][name] - at))
    if model.weight_penalty.value is not None:
        penalty = model.weight_penalty.value(model.network.penalised(params["g"], frozen))
        if jnp.shape(penalty) != ():
            raise ValueError(f"weight_penalty must return one number, not {jnp.shape(penalty)}.")
        penalty = jnp.asarray(penalty, model.dtype)
    return Terms(neg_log_prior=prior, loss_penalty=penalty)


def stage_M(
    objective: Objective,
    params: Any,
    frozen: Any,
    rows: Any,
    xM: Any,
    words: Any,
    eps: Zeta,
    weights: Weights,
) -> tuple[Zeta, Loss]:
    """Draw zeta, and give the terms that need the trainable values."""
    model, place = objective.model, objective.places.M
    with full_precision():
        zeta_P, spread = draw_globals(model, params["q"], eps.P)
        zeta_M, by_site = place.spread(
            lambda *args: _spread_over(draw_sites(objective, *args), args[-1].M),
            (WHOLE, WHOLE, BY_SITE, BY_SITE, BY_SITE, ZETA_AXES),
            BY_DRAW,
        )(params, frozen, rows, xM, words, Zeta(zeta_P, eps.M))
        shared = _network_terms(model, params, frozen)
        if objective.kind != "point":
            shared = shared._replace(entropy=spread.entropy(marginal=objective.kind == "julia"))
        return Zeta(zeta_P, zeta_M), _weighted(shared, by_site, weights)


def site_control(model: Model, rows: Any, moved: Any, eps_M: Any, weights: Weights) -> Any:
    """Zero, with a gradient of mean zero that cancels the noise in that of each site's own values.

    Where a site's Gaussian is exact, none is left. That matters most for B: the globals move far
    less than a site does, and the errors of many sites would make their spread much too small.
    """
    spread = Gaussian(rows["log_var"], rows["rho"], model.pars.blocks_M)
    score, moved = jax.lax.stop_gradient((spread.slope(eps_M), moved))
    draws = [mean[None] + z for mean, z in zip(rows["mean"], spread.scale(eps_M), strict=True)]
    if "coupling" in rows:
        draws = _coupled(draws, rows["coupling"], moved)
    each = spread.entropy()[None] - sum(s * z for s, z in zip(score, draws, strict=True))
    total = jnp.sum(weights.particle[:, None] * weights.site[None] * each)
    return total - jax.lax.stop_gradient(total)


def _spread_over(drawn: tuple[Any, Terms], like: Any) -> tuple[Any, Terms]:
    return jnp.broadcast_to(drawn[0], like.shape), drawn[1]


def _prior_terms(objective: Objective, parameters: Any, zeta: Any) -> Terms:
    pairs = list(zip(parameters, zeta, strict=True))
    prior = 0.0 if objective.omit_priors else sum(p.neg_log_prior(z) for p, z in pairs)
    if objective.kind == "point":  # the mode is sought on the parameters' own scale
        return Terms(neg_log_prior=prior)
    return Terms(
        neg_log_prior=prior, neg_log_jac=-sum(p.transform.log_jacobian(z) for p, z in pairs)
    )


def site_terms(objective: Objective, given: Given, zeta: Zeta, sites: Sites, y: Any) -> Terms:
    """Stage P's terms for each particle and site. `y` is a host model's result, or None."""
    model, shape = objective.model, zeta.M.shape[1:]
    zeta_M = list(zeta.M)
    theta, x = model.theta(list(zeta.P), zeta_M, given), model.drivers(sites.x, given)
    y = model.run(theta, x, shape, loss=True) if y is None else y

    def one_site(y: Any, theta: Any, x: Any, y_o: Any, unc: Any, mask: Any) -> tuple[Any, Any]:
        outputs = model.outputs(y)
        nLy = sum(
            neg_log_likelihood(
                py.value, y_o[k], outputs[k].reshape(y_o[k].shape), unc.get(k), mask[k], theta, x
            )
            for k, py in model.py
        )
        return nLy, 0.0 if model.penalty.value is None else model.penalty.value(y, theta, x)

    observed = jax.tree.map(lambda a: a[..., None, :], (sites.y, sites.unc, sites.mask))
    nLy, penalty = map_trailing(one_site, shape, y, theta, x, *observed)
    priors = Terms() if model.site_effects else _prior_terms(objective, model.pars.M, zeta_M)
    return _filled(priors._replace(nLy=nLy, loss_penalty=penalty), zeta.M[0])


def spread_site_terms(objective: Objective, place: Place) -> Any:
    """`site_terms`, run on each device's share of the sites or particles."""
    return place.spread(
        lambda *args: site_terms(objective, *args), (WHOLE, ZETA_AXES, BY_SITE, BY_DRAW), BY_DRAW
    )


def stage_P(
    objective: Objective, given: Given, zeta: Zeta, sites: Sites, weights: Weights, y: Any = None
) -> Loss:
    """Run the process model at zeta, and give the likelihood, prior and penalty terms."""
    with full_precision():
        by_site = spread_site_terms(objective, objective.places.P)(given, zeta, sites, y)
        shared = _prior_terms(objective, objective.model.pars.P, list(zeta.P))
        return _weighted(shared, by_site, weights)
