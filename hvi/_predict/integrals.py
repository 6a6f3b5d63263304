"""Importance sampling at each site, from its fitted posterior at given draws of all above it.

A quarter of the draws come from a wider Gaussian, since a likelihood can have longer tails.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch
from hvi._devices.placement import BY_SITE, fetch
from hvi._devices.threads import n_core, side_by_side
from hvi._guide.alone import under_users_priors
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.state import State, Values
from hvi._jax.programs import program
from hvi._model.parameters import ZETA_AXES
from hvi._objective.loss import Objective
from hvi._objective.tiles import is_tiled
from hvi._predict.evaluate import Drawn, Visit, chunk_width, even_width, visit_at
from hvi._predict.selection import Chunk, Selection
from hvi._problem.alone import takes_users_priors, with_true_priors
from hvi._types import Arrays

_WIDE_EVERY, _WIDER = 4, 1.5
_COPIES = 2  # of all the ratios of a chunk, that a caller holds
_KEPT_BYTES = 16 << 20  # of those; wider chunks are no quicker
ROUND = 2 * _WIDE_EVERY  # so many draws in a row hold the whole mixture, in opposite pairs


class Ratios(NamedTuple):
    """One further draw of a chunk's sites at each shared draw. Logs are (draw, site).

    Attributes:
        eps: Its standard normal noise, widened at times.
        joint: The log of likelihood times the site's prior, over the density that it came from.
        fitted: The same with the fitted posterior in place of the prior.
        globals: The shared draws of the globals, and the entropy of the latents above the sites.
    """

    eps: Float[np.ndarray, "par draw site"]
    joint: Float[np.ndarray, "draw site"]
    fitted: Float[np.ndarray, "draw site"]
    globals: tuple[Float[np.ndarray, "par_P draw"], float]


@program(2)
def _drawn(
    objective: Objective, guide: Guide, values: Values, batch: Batch, noise: Arrays
) -> Drawn:
    place, (_, n_draw, n_site) = objective.places.M, noise[SITES].shape
    noise = place.pin(guide.noise(n_draw, n_site, noise), guide.noise_axes)
    zeta, shared, by_site = guide.draw(values, batch, noise, place)
    return Drawn(place.pin(zeta, ZETA_AXES), terms=by_site, entropy=(shared.entropy, 0.0))


def _ratios(visit: Visit, eps: np.ndarray, wide: float) -> Ratios:
    count, model, batch = visit.chunk.n_site, visit.objective.model, visit.chunk.batch
    results = fetch((visit.terms(), visit.drawn.terms, visit.zeta.P, visit.drawn.entropy[0]))
    terms, own, zeta_P, entropy = jax.tree.map(lambda a: np.asarray(a, float), results)
    squares, size = np.sum(eps**2, axis=0), len(eps)
    thinning = -np.logaddexp(
        math.log(1 - 1 / _WIDE_EVERY),
        0.5 * squares * (1 - wide**-2) - size * math.log(wide) - math.log(_WIDE_EVERY),
    )
    for name, py in model.observations.items():
        weight = 1 if batch.tempering is None else batch.tempering[name]
        thinning -= weight * py.constant * batch.mask[name].sum(axis=0)
    neg_log_q = own.entropy + 0.5 * (squares - size)
    logs = neg_log_q - terms.total - own.neg_log_prior, -terms.nLy - terms.loss_penalty
    joint, fitted = (np.nan_to_num(a + thinning, nan=-np.inf, neginf=-np.inf) for a in logs)
    return Ratios(eps[..., :count], joint[:, :count], fitted[:, :count], (zeta_P, entropy.mean()))


def _width(selection: Selection, objective: Objective, n_draw: int, kept: int) -> int:
    """The sites of a chunk, where the ratios of each take `kept` bytes.

    A CPU steps through time at one site after the other, so it never holds all sites' series.
    """
    if objective.model.process.has_state and objective.looping.site_by_site(n_draw):
        most = min(_KEPT_BYTES // kept + 1, chunk_width(selection, objective, 1))
        return even_width(selection, objective, most)
    return chunk_width(selection, objective, n_draw, kept)


def site_ratios(
    rng: np.random.Generator,
    selection: Selection,
    objective: Objective,
    guide: Guide,
    state: State,
    shape: tuple[int, int],
) -> Iterator[tuple[Chunk, Iterator[Ratios]]]:
    """Each chunk, with its ratios in turn. `shape` is the shared draws, and the rounds at each."""
    (n_draw, n_round), prob, place = shape, selection.prob, objective.places.M
    if takes_users_priors(prob):
        objective = dataclasses.replace(objective, model=with_true_priors(prob).model)
        guide = under_users_priors(guide)
    guide, dtype = guide.for_prediction(state), prob.model.dtype
    values = guide.put(Values(prob.built.weights, prob.built.frozen, guide.q_of(state)), place)
    shared = {
        latent.name: rng.standard_normal((latent.n_noise, n_draw)).astype(dtype)
        for latent in guide.latents
        if not latent.plate
    }
    size = len(guide.pars.M)
    kept = _COPIES * 8 * (size + 2) * n_draw * n_round * ROUND
    width = _width(selection, objective, n_draw, kept)
    wide = 1 + _WIDER / math.sqrt(max(size, 1))
    seed = rng.integers(1 << 32, size=2).tolist()

    def visits(chunk: Chunk) -> Iterator[tuple[Visit, np.ndarray]]:
        batch = place.put(chunk.batch.for_M, BY_SITE)
        # A site's noise follows its id, so that chunks and devices change no result.
        of_sites = [np.random.default_rng([*seed, one]) for one in chunk.batch.identity.tolist()]
        for pair in range(n_round * _WIDE_EVERY):
            eps = np.stack([one.standard_normal((size, n_draw)) for one in of_sites], axis=-1)
            eps = eps.astype(dtype) * (1 if pair % _WIDE_EVERY else wide)
            for own in (eps, -eps):
                noise = shared | {SITES: own}
                noise = place.put(noise, {name: guide.noise_axes[name] for name in noise})
                drawn = _drawn(objective, guide, values, batch, noise)
                yield visit_at(objective, chunk, drawn), own.astype(float)

    def ratios(chunk: Chunk) -> Iterator[Ratios]:
        n_thread = n_core() if is_tiled(objective, chunk.batch, n_draw * width) else 1
        each = side_by_side(lambda job: _ratios(*job, wide), visits(chunk), n_thread)
        return (found for _, found in each)

    return ((chunk, ratios(chunk)) for chunk in selection.chunks(width, True))
