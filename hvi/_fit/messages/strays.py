"""Bringing back sites that their factors have led astray, so that visits cannot run away.

A factor holds only near where it was measured. If the population moves on, a poor one can take
its site to where every draw fits badly, and the population would follow that site ever further.
"""

from __future__ import annotations

import numpy as np

from hvi._fit.messages.engine import Engine, Progress
from hvi._fit.messages.likelihoods import Sites
from hvi._fit.messages.sweeps import CATCHING_UP, newton_sweep, site_losses
from hvi._fit.messages.workers import Chunk, at_sites, with_sites
from hvi._sites.search import Modes, losses_of
from hvi._sites.stacks import Vectors
from hvi._sites.visit import Tally
from hvi._sites.work import ByPoint, Points

_DOUBTFUL = 0.1  # a power of the importance weights, at which a factor errs by 35 nats
_ASTRAY = 3.0  # nats for each coordinate; a typical draw is half of one above the mode


def _strays(engine: Engine, progress: Progress, sites: Sites, modes: Vectors) -> Sites:
    """Those of `sites` whose posterior mean has a far higher loss than their `modes`."""
    scatter = engine.population.scatter(progress.estimate.hyper)
    means = engine.population.site_means(progress.estimate, progress.factors)
    means, centres, modes = at_sites((means, progress.estimate.centres.mean, modes), sites)

    def work(chunk: Chunk, points: Points, centres: Vectors) -> ByPoint:
        return losses_of(chunk.run, chunk.log_likelihood, points, centres, scatter)

    points = np.stack([modes, means], axis=1)
    at_modes, at_means = engine.workers.map(work, sites, progress.setting(0), points, centres)
    return sites[at_means > at_modes + _ASTRAY * len(engine.space)]


def with_strays_returned(engine: Engine, progress: Progress) -> Progress:
    """Each stray searches on from the mode that it had, and its visits begin again.

    With windows, that mode is only the first window's, and says too little.
    """
    tally = progress.tally
    doubtful = np.flatnonzero((tally.power < _DOUBTFUL) | ~np.isfinite(tally.loss))
    if engine.windowed or not len(doubtful):
        return progress
    u: Vectors = np.where(engine.space.own, progress.modes.u, progress.estimate.centres.mean)
    strays = _strays(engine, progress, doubtful, u)
    if not len(strays):
        return progress
    fresh = Modes.at(u[:, strays]), Tally.empty(len(u), len(strays))
    modes, tally = with_sites((progress.modes, tally), strays, fresh)
    progress = progress._replace(modes=modes, tally=tally)
    for _ in range(CATCHING_UP):
        progress = newton_sweep(engine, progress, strays)
    losses = with_sites(tally.loss, strays, site_losses(engine, progress)[strays])
    return progress._replace(tally=tally._replace(loss=losses))
