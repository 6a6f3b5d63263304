"""Stage M for prediction: independent draws of zeta, at fitted sites or new ones."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import BY_DRAW, BY_SITE, WHOLE, Axes
from hvi._fit.laplace import covariance, jacobians
from hvi._jax.noise import Stream, global_normals, normals, substreams
from hvi._jax.random import key_words
from hvi._objective.loss import (
    ZETA_AXES,
    Objective,
    Terms,
    Zeta,
    draw_globals,
    draw_sites,
    full_precision,
)
from hvi._predict.selection import Chunk
from hvi._problem.model import Model
from hvi._problem.problem import HybridProblem


class Drawn(NamedTuple):
    """Draws for a chunk of sites, on stage M's devices.

    Attributes:
        zeta: The draws. Arrays end in (draw, site).
        eps: The standard normal noise behind them.
        terms: Each site's entropy and learned-prior term, (draw, site).
        entropy_P: The entropy of the globals.
    """

    zeta: Zeta
    eps: Zeta
    terms: Terms
    entropy_P: Any


def posterior_params(prob: HybridProblem) -> dict[str, Any]:
    """The shared values that prediction needs."""
    q, rows = dict(prob.state.q), prob.state.rows
    if "log_var" in rows and not prob.model.site_effects:
        q["median_log_var"] = np.median(rows["log_var"], axis=0)
    return {"g": prob.built.weights, "q": q}


def _unfitted_as_new(model: Model, params: Any, frozen: Any, rows: Any, xM: Any) -> Any:
    """Give a site whose own values were never fitted those of the population."""
    q = params["q"]
    mean = jnp.stack(model.predict(params["g"], frozen, xM, q["mu_P"], None).mean)
    new = {"mean": mean, "log_var": q["log_var_omega"][:, None], "rho": q["rho_omega"][:, None]}
    unfitted = jnp.isnan(rows["mean"][0])
    return rows | {name: jnp.where(unfitted[None], a, rows[name]) for name, a in new.items()}


def _network_shift(model: Model, J: Any, q: Any, rows: Any, delta: Any) -> Any:
    """How far sites move with the network's weights. Their own observations hold them back."""
    if rows is not None:
        S = covariance(rows["log_var"], rows["rho"], model)
        J = (S @ jnp.linalg.inv(covariance(q["log_var_omega"], q["rho_omega"], model))[None]) @ J
    return jnp.einsum("sjw,wd->jds", J, delta)


@functools.lru_cache(maxsize=64)
def compiled_draws(objective: Objective, n_draw: int, index: tuple[int, ...]) -> Any:
    """The jitted draws. `index` names the network's uncertain arrays, if any."""
    model, place = objective.model, objective.places.M
    n_P, n_M = len(model.pars.P), len(model.pars.M)

    def at_sites(params: Any, frozen: Any, rows: Any, xM: Any, draws: Zeta, delta: Any) -> Any:
        if model.site_effects and rows is not None:
            rows = _unfitted_as_new(model, params, frozen, rows, xM)
        zeta, terms = draw_sites(objective, params, frozen, rows, xM, None, draws)
        if index:
            J = jacobians(model, index, params["g"], frozen, params["q"]["mu_P"], xM)
            zeta = zeta + _network_shift(model, J, params["q"], rows, delta)
        return jnp.broadcast_to(zeta, draws.M.shape), terms

    def draws(words: Any, params: Any, frozen: Any, factor: Any, chunk: Any) -> Drawn:
        number, xM, rows = chunk
        particles = np.arange(n_draw, dtype=np.uint32)
        sites = Stream.NEW_SITES if rows is None else Stream.FITTED_SITES
        own, of_globals, of_weights = substreams(words, sites, Stream.GLOBALS, Stream.NETWORK)
        eps = Zeta(
            global_normals(of_globals, n_P, particles, model.dtype),
            normals(own, n_M, particles, number, model.dtype),
        )
        if objective.kind == "point":
            eps = jax.tree.map(jnp.zeros_like, eps)
        eps, delta = place.pin(eps, ZETA_AXES), None
        with full_precision():
            zeta_P, spread = draw_globals(model, params["q"], eps.P)
            if index:
                n_weight = factor.shape[1]
                moved = factor @ global_normals(of_weights, n_weight, particles, model.dtype)
                delta = moved[:n_weight]
                zeta_P = zeta_P + moved[n_weight:] if len(factor) > n_weight else zeta_P
            axes = WHOLE, WHOLE, BY_SITE, BY_SITE, ZETA_AXES, Axes(particles=-1)
            zeta_M, terms = place.spread(at_sites, axes, BY_DRAW)(
                params, frozen, rows, xM, Zeta(zeta_P, eps.M), delta
            )
        entropy = jnp.asarray(spread.entropy(), model.dtype)
        kept = Terms(
            None, terms.neg_log_prior if model.site_effects else None, None, terms.entropy, None
        )
        return Drawn(place.pin(Zeta(zeta_P, zeta_M), ZETA_AXES), eps, kept, entropy)

    return jax.jit(draws)


class Sampler:
    """Draws from a problem's posterior, chunk after chunk. All chunks share the globals' draws.

    Attributes:
        n_draw: The number of draws, padded so that the devices can share them out.
    """

    def __init__(
        self, key: Any, prob: HybridProblem, objective: Objective, n_draw: int, network: bool = True
    ) -> None:
        self.objective, self.n_draw = objective, objective.places.padded(n_draw, "particles")
        spread = prob.state.spread if network and prob.model.site_effects else None
        index = () if spread is None else tuple(np.asarray(spread.index).tolist())
        factor = None if spread is None else np.asarray(spread.factor, prob.model.dtype)
        values = key_words(key), posterior_params(prob), prob.built.frozen, factor
        self._values = objective.places.M.put(values)
        self._draws = compiled_draws(objective, self.n_draw, index)

    def __call__(self, chunk: Chunk) -> Drawn:
        sites = self.objective.places.M.put((chunk.number, chunk.xM, chunk.rows), BY_SITE)
        return self._draws(*self._values, sites)
