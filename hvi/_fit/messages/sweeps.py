"""The sites' part of the search for modes, at any of a fit's sites.

With windows, the search keeps to each site's first one. That is enough for a safe start.
"""

from __future__ import annotations

import numpy as np

from hvi._fit.messages.engine import Engine, Progress
from hvi._fit.messages.likelihoods import Sites
from hvi._fit.messages.workers import Chunk, at_sites, with_sites
from hvi._sites.factor import Factors, Normals
from hvi._sites.noise import new_key, site_keys
from hvi._sites.search import Modes, laplace_losses, newton_step
from hvi._sites.stacks import Matrices, Vectors, apply
from hvi._sites.starts import descend, random_starts
from hvi._sites.work import BySite

_DESCENT_STEPS = 6  # from each other start; it need only beat a poor mode, not reach its own
CATCHING_UP = 4  # the sweeps of a site that begins again while the others have found their modes


def newton_sweep(engine: Engine, progress: Progress, sites: Sites) -> Progress:
    """After a Newton step at each of these sites, which are in order."""
    if not len(sites):
        return progress
    scatter = engine.population.scatter(progress.estimate.hyper)

    def work(
        chunk: Chunk, factors: Factors, modes: Modes, centres: Normals
    ) -> tuple[Factors, Modes, BySite]:
        found = newton_step(chunk.run, chunk.log_likelihood, factors, modes, centres, scatter)
        return *found, 1.0 * chunk.source.counts

    arguments = at_sites((progress.factors, progress.modes, progress.estimate.centres), sites)
    found = engine.workers.map(work, sites, progress.setting(0), *arguments)
    before = progress.factors, progress.modes, progress.counts
    factors, modes, counts = with_sites(before, sites, found)
    return progress._replace(factors=factors, modes=modes, counts=counts)


def with_other_starts(
    engine: Engine, progress: Progress, sites: Sites, rng: np.random.Generator
) -> tuple[Progress, Sites]:
    """With each site at another start, if that gains clearly; and those that have changed.

    A site tries a set of starts for each time that it stands in `sites`.
    """
    if not any(engine.space.has_effect):
        return progress, sites[:0]
    scatter = engine.population.scatter(progress.estimate.hyper)
    key = new_key(rng)
    sites = np.sort(sites)
    repeats = (np.arange(len(sites)) - np.searchsorted(sites, sites)).astype(np.uint32)

    def work(
        chunk: Chunk, repeats: np.ndarray, precision: Matrices, centres: Vectors
    ) -> tuple[Vectors, BySite]:
        keys = site_keys(key, chunk.source.identities, repeats)
        starts = chunk.run(random_starts, keys, centres, scatter)
        arguments = starts, precision, centres, scatter, _DESCENT_STEPS
        return descend(chunk.run, chunk.log_likelihood, *arguments)

    precision, centres = at_sites(
        (progress.factors.precision, progress.estimate.centres.mean), sites
    )
    eta, loss = engine.workers.map(work, sites, progress.setting(0), repeats, precision, centres)
    u = centres + apply(scatter.root, eta)
    best = np.lexsort((loss, sites))[repeats == 0]
    modes = progress.modes
    best = best[loss[best] < modes.loss[sites[best]] - engine.space.settings.margin]
    changed = sites[best]
    new_u, new_loss = with_sites((modes.u, modes.loss), changed, (u[:, best], loss[best]))
    return progress._replace(modes=modes._replace(u=new_u, loss=new_loss)), changed


def site_losses(engine: Engine, progress: Progress) -> BySite:
    """Minus each site's log evidence, by Laplace's approximation."""
    scatter = engine.population.scatter(progress.estimate.hyper)
    return laplace_losses(progress.factors, progress.modes, scatter)


def total_loss(engine: Engine, progress: Progress, losses: BySite) -> float:
    """Those of the sites that are finite, and the priors above them. NaN if none is."""
    finite = np.isfinite(losses)
    if not finite.any():
        return np.nan
    population = engine.population
    priors = population.priors(progress.estimate.hyper)
    return float(losses[finite].sum()) + population.neg_log_prior(progress.estimate, priors)


def search_loss(engine: Engine, progress: Progress) -> float:
    return total_loss(engine, progress, site_losses(engine, progress))
