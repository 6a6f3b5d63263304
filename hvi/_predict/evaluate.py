"""The one walk over chunks of sites, and the samplers that give it draws of zeta."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt32

from hvi._data.arrays import Ids
from hvi._data.batch import BATCH_AXES, Batch, padded, power_of_two_from, site_bytes
from hvi._devices.placement import BY_SITE
from hvi._guide.guide import Guide, LogTerms
from hvi._guide.state import State, Values
from hvi._jax.programs import program
from hvi._jax.random import Stream, derive, normals, seed_of
from hvi._jax.tuning import draw_options, tile_options, unoptimised_options
from hvi._model.parameters import ZETA_AXES, Zeta
from hvi._objective.gradient import run_ahead
from hvi._objective.loss import Objective, Terms, site_terms
from hvi._objective.tiles import is_tiled
from hvi._predict.draws import at_centre, drawn_state
from hvi._predict.selection import Chunk, Selection
from hvi._problem.failures import naming_sites
from hvi._problem.problem import HybridProblem
from hvi._types import Array, Arrays, Key, Scalar, Seed

T = TypeVar("T")
USUAL_DRAWS = 200  # a prediction's by default; what draws as many shares its compiled code
_CHUNK_BYTES = 32 << 20
# In the matrices of all draws at all sites. Unoptimised code takes up to 20 ms for so many, and
# optimising it takes over ten times as long.
_FEW_NUMBERS = 1 << 18


class Drawn(NamedTuple):
    """Draws for a chunk of sites. Only those from a guide have more than `zeta`.

    Attributes:
        noise: The standard normal noise behind them, by latent.
        terms: Each site's learned prior and entropy, (draw, site).
        entropy: That of the latents which belong to no site, and that of the chunk's sites.
    """

    zeta: Zeta
    noise: Arrays = {}  # noqa: RUF012  it is never changed
    terms: LogTerms | None = None
    entropy: tuple[Scalar | float, Scalar | float] = (0.0, 0.0)


Sampler = Callable[[Chunk], Drawn]  # all chunks share its draws of the globals


class Visit(NamedTuple):
    """A chunk and its draws. `zeta` and `batch` are on stage P's devices."""

    objective: Objective
    chunk: Chunk
    drawn: Drawn
    zeta: Zeta
    batch: Batch

    def ahead(self) -> object:
        """The process model's result, if it must be made outside compiled code."""
        return run_ahead(self.objective, self.zeta, lambda: self.chunk.batch).y

    def naming_sites(self) -> AbstractContextManager[None]:
        """A context in which an error of the process model names its site."""
        chunk, width = self.chunk, len(self.chunk.batch.number)

        def arguments() -> tuple[Zeta, Batch, Ids]:
            return self.zeta, chunk.batch, chunk.data.site_ids[padded(chunk.n_site, width)]

        return naming_sites(self.objective.model, arguments)

    def compiled(self, fn: Callable[..., T], *static: Hashable, **options: Any) -> Callable[..., T]:
        """`fn(objective, *static, ...)`, as a program that runs the process model here."""
        objective = self.objective
        tiled = is_tiled(objective, self.chunk.batch, math.prod(self.zeta.shape))
        tuned = tile_options() if tiled else draw_options(objective.places.P.platform)
        return objective.programs.jit(fn, objective, *static, compiler_options=tuned, **options)

    def terms(self) -> Terms:
        """Stage P's terms for each (draw, site), padding included."""
        compiled = self.compiled(site_terms)
        with self.naming_sites():
            return jax.block_until_ready(compiled(self.zeta, self.batch, self.ahead()))


def evaluate(
    selection: Selection,
    objective: Objective,
    sampler: Sampler,
    width: int,
    observed: bool = True,
    first: int = 0,
) -> Iterator[Visit]:
    """Draw at each chunk of `width` sites from the `first` on, and bring it to stage P."""
    selection = dataclasses.replace(selection, place=objective.places.M)
    for chunk in selection.chunks(width, observed, first):
        yield visit_at(objective, chunk, sampler(chunk))


def visit_at(objective: Objective, chunk: Chunk, drawn: Drawn) -> Visit:
    placed = objective.places.P.put((drawn.zeta, chunk.batch.for_P), (ZETA_AXES, BATCH_AXES))
    return Visit(objective, chunk, drawn, *placed)


def chunk_width(selection: Selection, objective: Objective, n_draw: int, kept: int = 0) -> int:
    """A number of observed sites whose draws fit in a bounded amount of memory.

    `kept` is the bytes of each site's results that the caller holds.
    """
    sample = selection.prob.prepare(selection.chunk(0, 2).data)
    of_data = site_bytes(sample.by_site)
    most = objective.sites_at_once(
        _CHUNK_BYTES // (of_data * n_draw + 1),
        lambda: kept + n_draw * (of_data + objective.model.run_bytes(sample.for_f.take())),
    )
    return even_width(selection, objective, most)


def even_width(selection: Selection, objective: Objective, most: int) -> int:
    """The width of equal chunks of at most about `most` sites, which the devices can share out.

    Each new width compiles programs, which are kept. So it is a power of two where it can be,
    unless a host model would have to run on the padding.
    """
    n_chunk = -(-len(selection) // most)
    width = -(-len(selection) // n_chunk)
    if objective.model.process.traceable:
        width = min(power_of_two_from(width), most)
    return objective.places.padded(width, "sites")


def _draw_numbers(objective: Objective, n_draw: int) -> UInt32[np.ndarray, " draw"]:
    return np.arange(objective.places.padded(n_draw, "particles"), dtype=np.uint32)


def _posterior_draws(
    objective: Objective, guide: Guide, n_draw: int, seed: Seed, values: Values, batch: Batch
) -> Drawn:
    place, dtype = objective.places.M, objective.model.dtype
    draws = _draw_numbers(objective, n_draw)
    at_sites = Stream.NEW_SITES if batch.rows is None else Stream.FITTED_SITES
    streams = [(at_sites if one.plate else Stream.GLOBALS) + one.channel for one in guide.latents]
    seeds = derive(seed, np.array(streams, np.uint32)).T  # one hash for all compiles faster
    noise = {
        one.name: normals(own, one.n_noise, draws, one.numbers(batch) if one.plate else None, dtype)
        for one, own in zip(guide.latents, seeds, strict=True)
    }
    noise = place.pin(noise, guide.noise_axes)
    zeta, shared, by_site = guide.draw(values, batch, noise, place)

    def mean(term: Array) -> Array:
        return term[:n_draw].mean(axis=0) if jnp.ndim(term) else jnp.asarray(term, dtype)

    entropy = mean(shared.entropy), jnp.sum(batch.weight * mean(by_site.entropy))
    return Drawn(place.pin(zeta, ZETA_AXES), noise, by_site, entropy)


def posterior_sampler(
    key: Key,
    prob: HybridProblem,
    objective: Objective,
    n_draw: int,
    guide: Guide | None = None,
    network: bool = False,
) -> Sampler:
    """Independent draws from `guide`, or the objective's. `network` lets its weights vary too."""
    if network:
        state = drawn_state(key, prob, objective.places.padded(n_draw, "particles"))
    else:
        state = at_centre(prob.state)
    at_sites = batch_sampler(key, prob, state, objective, n_draw, guide)
    return lambda chunk: at_sites(chunk.batch.for_M, chunk.n_selected)


def batch_sampler(
    key: Key,
    prob: HybridProblem,
    state: State,
    objective: Objective,
    n_draw: int,
    guide: Guide | None = None,
) -> Callable[[Batch, int], Drawn]:
    """Draws from `guide` at this state, whose draws of the population are taken in their order.

    The sampler takes stage M's part of a batch, and the number of sites in all such batches.
    """
    guide, place = (guide or objective.guide).for_prediction(state), objective.places.M
    values = Values(prob.built.weights, prob.built.frozen, guide.q_of(state))
    shared = place.put(seed_of(key)), guide.put(values, place)

    def drawn(batch: Batch, n_site: int) -> Drawn:
        is_small = n_draw * n_site * len(guide.pars.M) ** 2 <= _FEW_NUMBERS
        on_cpu = place.platform == "cpu"
        options = unoptimised_options() if is_small and on_cpu else draw_options(place.platform)
        draws = objective.programs.jit(
            _posterior_draws, objective, guide, n_draw, compiler_options=options
        )
        return draws(*shared, place.put(batch, BY_SITE))

    return drawn


def evaluate_posterior(
    key: Key, selection: Selection, objective: Objective, n_draw: int, guide: Guide | None = None
) -> Iterator[Visit]:
    """`evaluate` at observed sites and independent draws, with the network's weights as fitted."""
    sampler = posterior_sampler(key, selection.prob, objective, n_draw, guide)
    return evaluate(selection, objective, sampler, chunk_width(selection, objective, n_draw))


@program(2)
def prior_draws(
    objective: Objective, n_draw: int, seed: Seed, sites: UInt32[Array, " site"]
) -> Zeta:
    pars, dtype = objective.model.pars, objective.model.dtype
    draws = _draw_numbers(objective, n_draw)
    zeta_P = pars.P.draw_prior(derive(seed, Stream.GLOBALS), draws, np.zeros(1, np.uint32), dtype)
    zeta_M = pars.M.draw_prior(derive(seed, Stream.NEW_SITES), draws, sites, dtype)
    return objective.places.P.pin(Zeta(zeta_P[..., 0], zeta_M), ZETA_AXES)


def prior_sampler(key: Key, objective: Objective, n_draw: int) -> Sampler:
    """Draws from the user's priors, made on stage P's devices."""
    place = objective.places.P
    seed = place.put(seed_of(key))
    return lambda chunk: Drawn(
        prior_draws(objective, n_draw, seed, place.put(chunk.batch.identity, BY_SITE))
    )
