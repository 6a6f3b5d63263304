"""The end of a fit by messages: the draws of the population."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from hvi._data.batch import site_sample
from hvi._devices.threads import one_blas_thread
from hvi._fit.messages.engine import Engine, Progress
from hvi._fit.messages.workers import Chunk, at_sites
from hvi._population import mode
from hvi._population.correction import correction_of, missed_curvature, missed_slope
from hvi._population.density import Correction, Linearised
from hvi._population.draws import Draws, draw_population
from hvi._sites.factor import Factors, Normals
from hvi._sites.noise import new_key, site_keys
from hvi._sites.stacks import Vectors
from hvi._sites.visit import draw, sample_of

_MOST_SITES = 512  # at which is measured what the factors miss
_MOST_COORDINATES = 36  # of Omega, which are those of eight effects; more would be all noise
_LONGEST_STEP = 0.4  # of a log sd; the draws do not cover a population that is wider still
_DRAWS = 256  # for each of two estimates; fewer leave an error of a tenth in the sds of Omega
_EXACT = 0.9  # the least mean power at which a site's weights are those of its exact posterior


def _correction(
    engine: Engine, progress: Progress, model: Linearised, rng: np.random.Generator
) -> Correction:
    """What the factors miss, from further draws at a sample of the sites."""
    population = engine.population
    usable = np.flatnonzero((progress.tally.power > _EXACT) & ~progress.failed)
    if not (len(usable) and 0 < len(population.terms.each[0].start) <= _MOST_COORDINATES):
        return model.correction
    sites = usable[site_sample(len(usable), _MOST_SITES)]
    space = dataclasses.replace(engine.space, n_draw=_DRAWS)
    hyper = population.cavity(progress.estimate)
    scatter = population.scatter(hyper)
    key = new_key(rng)

    steps = np.minimum(np.sqrt(3) * progress.estimate.hyper_sd, _LONGEST_STEP)

    def half(chunk: Chunk, factors: Factors, centres: Vectors, repeat: int) -> list[np.ndarray]:
        given = Normals(centres, np.zeros(factors.precision.shape))
        keys = site_keys(key, chunk.source.identities, np.uint32(repeat))
        points, proposal = draw(space, keys, factors, given, scatter, np.ones(len(keys)))
        sample = sample_of(space, chunk.log_likelihood(points), factors, proposal)
        slope = missed_slope(population, hyper, steps, centres, proposal, sample)
        return [slope, *missed_curvature(model, hyper, scatter, factors, centres, proposal, sample)]

    def work(chunk: Chunk, factors: Factors, centres: Vectors) -> list[np.ndarray]:
        halves = [half(chunk, factors, centres, repeat) for repeat in range(2)]
        return [np.stack(pair) for pair in zip(*halves, strict=True)]

    arguments = at_sites((progress.factors, progress.estimate.centres.mean), sites)
    slope, own, cross = engine.workers.map(work, sites, progress.setting(0), *arguments)
    scale = len(usable) / len(sites)
    cross = scale * np.einsum("sjx,hjks->hxk", model.J[sites], cross)
    # A sample's slope is not scaled up: its noise would outgrow the skew, which does not grow.
    return correction_of(model, hyper, slope.sum(axis=-1), scale * own.sum(axis=-1), cross)


def concluded(engine: Engine, progress: Progress, exact: bool) -> tuple[Progress, Draws | None]:
    """With the population's spread up to date; and its draws, unless it has no posterior.

    If `exact`, the process model is run once more, for what the factors miss.
    """
    population = engine.population
    rng = engine.rng(progress)
    with one_blas_thread:
        estimate = mode.relinearised(population, progress.estimate, progress.factors, rng)
        model, here = population.conditional(estimate, progress.factors)
    if not here.is_trusted[0]:
        return progress, None
    progress = progress._replace(estimate=population.with_spread(estimate, here))
    correction = _correction(engine, progress, model, rng) if exact else model.correction
    with one_blas_thread, contextlib.suppress(np.linalg.LinAlgError):
        draws = draw_population(rng, population, progress.estimate, model, here, correction)
        return progress, draws
    return progress, None
