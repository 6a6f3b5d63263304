"""Draws of zeta from the user's priors, as a function of the key, the draw and the site."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import BY_SITE
from hvi._jax.noise import Stream, normals, substream, threefry
from hvi._jax.random import as_key, key_words
from hvi._model.parameters import Parameter
from hvi._model.transforms import Transform
from hvi._objective.loss import ZETA_AXES, Objective, Terms, Zeta
from hvi._predict.draws import Drawn
from hvi._predict.selection import Chunk

_MOST_TRIES = 10_000


def _unconstrained(transform: Transform, theta: Any) -> Any:
    """zeta, which is NaN outside the transform's range."""
    if transform.kind == "custom":
        return transform.custom.inv(theta)
    h = (theta - transform.loc) / transform.scale
    if transform.kind == "identity":
        return h
    return jnp.log(h) if transform.kind == "exp" else jnp.log(h) - jnp.log1p(-h)


def _one_draw(p: Parameter, dtype: str, words: Any) -> Any:
    """A transform that covers only part of the support cuts the prior off, as it does in a fit."""
    prior = jax.tree.map(lambda a: np.asarray(a, dtype), p.prior)

    def attempt(so_far: tuple[Any, Any]) -> tuple[Any, Any]:
        theta = prior.sample(jax.random.fold_in(as_key(words), so_far[0]))
        return so_far[0] + np.int32(1), _unconstrained(p.transform, theta).astype(dtype)

    def wanted(so_far: tuple[Any, Any]) -> Any:
        return jnp.isnan(so_far[1]) & (so_far[0] < _MOST_TRIES)

    return jax.lax.while_loop(wanted, attempt, (np.int32(0), np.array(np.nan, dtype)))[1]


def _group(group: tuple[Parameter, ...], words: Any, draws: Any, sites: Any, dtype: str) -> Any:
    """zeta (par, draw, site)."""
    eps, found = normals(words, len(group), draws, sites, dtype), []
    for j, p in enumerate(group):
        if p.prior is None:
            found.append(p.loc + p.scale * eps[j])
        else:
            own = substream(words, Stream.SIMULATOR, j)
            each = jnp.stack(threefry(own, draws[:, None], sites[None]), axis=-1)
            found.append(jax.vmap(jax.vmap(functools.partial(_one_draw, p, dtype)))(each))
    return jnp.stack(found) if found else eps


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prior_draws(objective: Objective, n_draw: int, words: Any, number: Any) -> Zeta:
    pars, dtype = objective.model.pars, objective.model.dtype
    draws, once = np.arange(n_draw, dtype=np.uint32), np.zeros(1, np.uint32)
    zeta = Zeta(
        _group(pars.P, substream(words, Stream.GLOBALS), draws, once, dtype)[..., 0],
        _group(pars.M, substream(words, Stream.NEW_SITES), draws, number, dtype),
    )
    return objective.places.P.pin(zeta, ZETA_AXES)


def without_entropy(zeta: Zeta) -> Drawn:
    """Draws that do not come from the approximation, in the form that prediction takes."""
    zeros = np.zeros((1, zeta.M.shape[2]), zeta.M.dtype)
    return Drawn(zeta, Zeta(None, None), Terms(entropy=zeros), zeros[0, 0])


class PriorSampler:
    """Draws from the priors on stage P's devices. All chunks share the globals' draws."""

    def __init__(self, key: Any, objective: Objective, n_draw: int) -> None:
        self._objective, self._n_draw = objective, objective.places.padded(n_draw, "particles")
        self._words = objective.places.P.put(key_words(key))

    def __call__(self, chunk: Chunk) -> Drawn:
        number = self._objective.places.P.put(chunk.number, BY_SITE)
        return without_entropy(_prior_draws(self._objective, self._n_draw, self._words, number))
