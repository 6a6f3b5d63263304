"""Other starts for the globals, in case they have ended in a poor mode.

A few sites, all with the same parameters, are searched as if they were one site. What that finds is
then judged by the loss of those sites, once each has found its own mode there.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from hvi._data.batch import site_sample
from hvi._fit.messages.engine import Engine, Progress
from hvi._fit.messages.likelihoods import Sites
from hvi._fit.messages.sweeps import newton_sweep, site_losses
from hvi._fit.messages.workers import Chunk, at_sites
from hvi._sites.factor import Integrated, Scatter
from hvi._sites.search import Modes
from hvi._sites.stacks import Vectors, apply, diagonal, eigen, flip, times
from hvi._sites.starts import descend, random_starts
from hvi._sites.work import Backend, Evaluation, LogLikelihood, Points

_SEARCHED_SITES = 4  # few, so that many starts are affordable
_JUDGED_SITES = 16
_SCREENING_STEPS = 4  # from each of many starts; only the best of each set goes on
_STEPS_PER_COORDINATE = 3  # of BFGS, which needs about one to learn the curvature in each
_STEPS = (12, 40)  # the least and the most
_SWEEPS = 3  # in which the sites find their own modes at the new globals
_SAME_MODE = 0.05  # in `widths`; globals that end so near the present ones have found nothing new


@dataclass(frozen=True)
class _Pooled:
    """The summed log likelihood of some sites, when all are moved alike from their centres.

    Its own sites are sets of starts. u is the mean of the moved centres.
    """

    engine: Engine
    progress: Progress
    sites: Sites

    def explore(self, u: Points) -> Evaluation:
        size, n_point, n_set = u.shape
        centres = self.progress.estimate.centres.mean[:, self.sites]
        apart = centres - centres.mean(axis=1, keepdims=True)
        points = (u[..., None] + apart[:, None, None]).astype(u.dtype).reshape(size, n_point, -1)

        def work(chunk: Chunk, points: Points) -> Evaluation:
            return chunk.log_likelihood.explore(points)

        lanes = np.tile(self.sites, n_set)
        found = self.engine.workers.map(work, lanes, self.progress.setting(0), points)
        value = found.value.reshape(n_point, n_set, -1).sum(axis=-1, dtype=float)
        return Evaluation(u, value, found.gradient.reshape(*u.shape, -1).sum(axis=-1, dtype=float))

    __call__ = explore


def _best_pooled(
    engine: Engine, progress: Progress, sites: Sites, rng: np.random.Generator
) -> Vectors | None:
    """The move of all centres that fits these sites best, (coordinate, 1), if any is finite."""
    space = engine.space
    n_set = space.settings.n_start
    centre = progress.estimate.centres.mean[:, sites].mean(axis=1, keepdims=True)
    free = space.own[:, 0] | (np.arange(len(space)) < space.n_global)
    scatter = Scatter.of(np.diag(space.widths(centre)[:, 0])[:, free, None])
    values, axes = eigen(progress.factors.precision[..., sites].sum(axis=-1, keepdims=True))
    precision = times(axes * np.abs(values)[None], flip(axes))
    run = Backend(space)
    pooled: LogLikelihood = _Pooled(engine, progress, sites)
    starts = random_starts(space, rng.integers(2**32, size=n_set, dtype=np.uint32), centre, scatter)
    screened = descend(run, pooled, starts, precision, centre, scatter, _SCREENING_STEPS)[0]
    n_step = int(np.clip(_STEPS_PER_COORDINATE * free.sum(), *_STEPS))
    eta, loss = descend(run, pooled, screened[..., None], precision, centre, scatter, n_step)
    return apply(scatter.root, eta) if np.isfinite(loss[0]) else None


def _loss_at(engine: Engine, progress: Progress, sites: Sites) -> float:
    """That of these sites, and of the globals' prior."""
    mu_P = progress.estimate.beta[: engine.space.n_global, None]
    return float(
        site_losses(engine, progress)[sites].sum() + engine.population.globals_prior(mu_P)[0][0]
    )


def _with_globals_moved(
    engine: Engine, progress: Progress, move: Float[np.ndarray, " global"]
) -> Progress:
    population = engine.population
    now = progress.estimate
    beta = now.beta.copy()
    beta[: len(move)] += population.movable[: len(move)] * move
    estimate = population.at(now, beta, now.values)
    u = np.where(engine.space.own, progress.modes.u, estimate.centres.mean)
    return progress._replace(estimate=estimate, modes=progress.modes._replace(u=u))


def _way_back(
    engine: Engine, progress: Progress, sites: Sites, move: Float[np.ndarray, " global"]
) -> Float[np.ndarray, " global"]:
    """These sites' Newton step in each global alone, as far as it undoes `move`.

    Pooled sites take their differences for noise, which they give up once each has its own mode.
    """
    factors, centres = at_sites((progress.factors, progress.estimate.centres.mean), sites)
    scatter = engine.population.scatter(progress.estimate.hyper)
    integrated = Integrated(factors.precision, scatter.root)
    slope = integrated.at(factors.slope(centres))[1].sum(axis=1)
    bend = np.maximum(diagonal(integrated.precision()).sum(axis=1), 0)
    step = np.nan_to_num(slope / bend)[: len(move)]
    return np.clip(step, np.minimum(-move, 0), np.maximum(-move, 0))


def better_start(engine: Engine, progress: Progress, rng: np.random.Generator) -> Progress | None:
    """The progress at another start of the globals, if one gains clearly."""
    n_global = engine.space.n_global
    if not (engine.population.movable[:n_global].any() or engine.n_site == 1):
        return None
    usable = engine.sites if progress.failed.all() else np.flatnonzero(~progress.failed)
    sites = usable[site_sample(len(usable), _JUDGED_SITES)]
    move = _best_pooled(engine, progress, sites[site_sample(len(sites), _SEARCHED_SITES)], rng)
    if move is None:
        return None
    of_globals = move[:n_global, 0]
    moved = _with_globals_moved(engine, progress, of_globals)
    modes = Modes.at(moved.estimate.centres.mean + engine.space.own * move)
    moved = moved._replace(modes=modes._replace(frame=progress.modes.frame))
    for _ in range(_SWEEPS):
        moved = newton_sweep(engine, moved, sites)
    enough = _loss_at(engine, progress, sites) - engine.space.settings.margin
    if _loss_at(engine, moved, sites) < enough:
        return moved
    back = _way_back(engine, moved, sites, of_globals)
    widths = engine.space.widths(progress.estimate.centres.mean[:, :1])[:n_global, 0]
    if np.all(np.abs(of_globals + back) < _SAME_MODE * widths):
        return None
    moved = newton_sweep(engine, _with_globals_moved(engine, moved, back), sites)
    return moved if _loss_at(engine, moved, sites) < enough else None
