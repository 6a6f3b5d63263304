"""The stages that find modes. No step is taken unless it lowers the loss, so they cannot run away.

First the sites and the globals approach their modes under the user's priors. Then the population
moves too, and at last the sites try other starts.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from hvi._fit.messages.engine import Engine, Phase, Progress, Schedule, Stage
from hvi._fit.messages.global_starts import better_start
from hvi._fit.messages.sweeps import CATCHING_UP, newton_sweep, search_loss, with_other_starts
from hvi._fit.messages.workers import Chunk
from hvi._population import mode
from hvi._population.hamiltonian import stratified_normals
from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors
from hvi._sites.search import Modes, follow
from hvi._sites.work import ByPoint, Points

_SHARES = (10.0, 3.0, 1.6, 1.0, 0.5, 0.2, 0.06, 0.01)  # of the population's step, that are tried
_SCORING_STEPS = 3  # in a sweep, at the most
_SCANS = 3  # in a sweep, of each global without a gradient
_LOST_SWEEPS = 3  # in so many first sweeps, a site with nothing finite tries other starts
_MOST_APPROACHES = 20  # sweeps
_MOST_SWEEPS = 60
_MOST_RESTARTS = 4
# Gains in nats for each coordinate, which are half the square of a move in posterior sds.
_NEAR = 0.5  # below it on average, the population may move
_FOUND = 0.25  # below it on average, visits are the better way on
_STRAGGLING = 10  # the most that any one site may gain, as a multiple of those
_SUSPECTS = 8  # the worst fitted of so many sites tries so many times more starts
_LEAST_SUSPECTS = 4


def _is_small(engine: Engine, gains: Float[np.ndarray, " site"], above: float, most: float) -> bool:
    """Whether the sites' gains, and that `above` them, are within `most` for each coordinate."""
    most = most * len(engine.space)
    gains = np.nan_to_num(gains)
    return bool(gains.sum() + above <= most * len(gains) and gains.max() <= _STRAGGLING * most)


def _best_of(
    engine: Engine, population: Population, progress: Progress, tried: list[Estimate]
) -> tuple[Progress, float]:
    """At the best of these estimates, with the sites following, if that gains; and the gain."""
    now = progress.estimate
    scatter = population.scatter(now.hyper)

    def work(
        chunk: Chunk, factors: Factors, modes: Modes, centres: np.ndarray, others: Points
    ) -> tuple[Points, ByPoint]:
        return follow(chunk.run, chunk.log_likelihood, factors, modes, centres, others, scatter)

    modes = progress.modes
    others = np.stack([one.centres.mean for one in tried], axis=1)
    arguments = progress.factors, modes, now.centres.mean, others
    u, losses = engine.workers.map(work, engine.sites, progress.setting(0), *arguments)
    finite = np.isfinite(modes.loss)
    priors = population.priors(now.hyper)
    before = modes.loss[finite].sum() + population.neg_log_prior(now, priors)
    after = losses[:, finite].sum(axis=1) + [population.neg_log_prior(one, priors) for one in tried]
    best = int(np.argmin(np.nan_to_num(after, nan=np.inf)))
    if not after[best] < before:
        return progress, 0.0
    volume = np.sum(modes.tilt * (u[:, best] - modes.u), axis=0)
    modes = modes._replace(u=u[:, best].copy(), loss=losses[best] + volume)
    estimate = mode.with_anchor(population, tried[best])
    return progress._replace(modes=modes, estimate=estimate), float(before - after[best])


def _moved_above(
    engine: Engine, population: Population, progress: Progress, target: mode.Target
) -> tuple[Progress, float]:
    """After the best of some steps towards the target; and its gain."""
    now = progress.estimate
    distance = mode.distance_to(population, now, target)
    if not distance > 0:
        return progress, 0.0
    shares = np.array(_SHARES) / max(distance, 1)
    shares = np.minimum(shares, engine.space.settings.reach / distance)
    tried = [mode.towards(population, now, target, share) for share in shares]
    return _best_of(engine, population, progress, tried)


def _scanned(engine: Engine, progress: Progress, rng: np.random.Generator) -> Progress:
    """After trying other values of each global without a gradient, whose loss has many steps."""
    population = engine.population
    movable = np.flatnonzero(population.movable[: engine.space.n_global])
    for j in np.repeat(np.intersect1d(engine.blind, movable).astype(int), _SCANS):
        now = progress.estimate
        width = engine.space.widths(now.centres.mean[:, :1])[j, 0]
        unit = np.arange(len(now.beta)) == j
        moves = width * stratified_normals(rng, 1, len(_SHARES))[0]
        tried = [population.at(now, now.beta + move * unit, now.values) for move in moves]
        progress = _best_of(engine, population, progress, tried)[0]
    return progress


def _swept_above(
    engine: Engine, population: Population, progress: Progress, n_scoring: int
) -> tuple[Progress, float]:
    """Steps of the hyperparameters, and then one of beta and the shared effects; and their gain."""
    now = progress.estimate
    model, here = population.conditional(now, progress.factors)
    if not here.is_trusted[0]:
        return progress, 0.0
    total = 0.0
    for _ in range(n_scoring):
        now, here, gain = mode.scored(now, model, here)
        total += gain
        if gain < _NEAR:
            break
    now, target = mode.target_of(population, population.with_spread(now, here), model, here)
    del model, here  # with many sites, they are large
    # The sites' losses were those under the former scatter.
    effects = progress.modes.u - now.centres.mean
    change = population.scatter(now.hyper).neg_log_density(effects)
    change -= population.scatter(progress.estimate.hyper).neg_log_density(effects)
    modes = progress.modes._replace(loss=progress.modes.loss + change)
    progress = progress._replace(estimate=now, modes=modes)
    progress, gain = _moved_above(engine, population, progress, target)
    return progress, total + gain


def _counted(progress: Progress) -> Progress:
    return progress.with_course(age=progress.course.age + 1, n_sweep=progress.course.n_sweep + 1)


def _swept_sites(engine: Engine, progress: Progress, rng: np.random.Generator) -> Progress:
    """A Newton step at each site. At first, one with nothing finite looks elsewhere."""
    progress = newton_sweep(engine, progress, engine.sites)
    lost = np.flatnonzero(~np.isfinite(progress.modes.loss))
    if len(lost) and progress.course.n_sweep < _LOST_SWEEPS:
        progress, changed = with_other_starts(engine, progress, lost, rng)
        progress = newton_sweep(engine, progress, changed)
    return _scanned(engine, progress, rng)


class Approach(Stage):
    """The sites and the globals move. A population that followed wild sites would lose its way."""

    def __init__(self, engine: Engine) -> None:
        self._population = engine.population.with_weights_held()

    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        rng = engine.rng(progress)
        progress = _counted(_swept_sites(engine, progress, rng))
        progress, gain = _swept_above(engine, self._population, progress, n_scoring=0)
        loss = search_loss(engine, progress)
        near = _is_small(engine, progress.modes.gain, gain, _NEAR)
        if not near and progress.course.age < _MOST_APPROACHES:
            return progress, loss
        if progress.course.n_sweep <= _MOST_APPROACHES:
            better = better_start(engine, progress, rng)
            if better is not None:
                return better, loss
        return progress.entering(Phase.MODES), loss


class JointModes(Stage):
    """Everything moves, with each site's likelihood taken as the Gaussian at its mode."""

    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        rng = engine.rng(progress)
        progress = _counted(_swept_sites(engine, progress, rng))
        estimate = mode.prepared(engine.population, progress.estimate, progress.factors, rng)
        progress = progress._replace(estimate=estimate)
        progress, gain = _swept_above(engine, engine.population, progress, _SCORING_STEPS)
        course = progress.course
        loss = search_loss(engine, progress)
        # With a noisy likelihood, Omega and the modes can keep gaining from each other in turn.
        gain = min(gain, course.recent[0] - loss - progress.modes.gain.sum())
        progress = progress.with_course(recent=[course.recent[1], loss])
        if _is_small(engine, progress.modes.gain, gain, _FOUND) or course.n_sweep >= _MOST_SWEEPS:
            again = course.n_restart < _MOST_RESTARTS and any(engine.space.has_effect)
            progress = progress.entering(Phase.OTHER_STARTS if again else engine.after_search)
        return progress, loss


class OtherStarts(Stage):
    """Each site tries other starts once. Those that fit worst try many more, and again later."""

    def _sites(self, engine: Engine, progress: Progress) -> np.ndarray:
        """With a repeat for each set of starts."""
        misfit = progress.modes.loss / np.maximum(progress.counts, 1)
        n_suspect = max(engine.n_site // _SUSPECTS, _LEAST_SUSPECTS)
        suspects = np.argsort(-misfit, kind="stable")[:n_suspect].repeat(_SUSPECTS)
        return suspects if progress.course.n_restart else np.concatenate([engine.sites, suspects])

    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        before = progress.modes.loss
        sites = self._sites(engine, progress)
        progress, changed = with_other_starts(engine, progress, sites, engine.rng(progress))
        for _ in range(CATCHING_UP):
            progress = newton_sweep(engine, progress, changed)
        progress = progress.with_course(n_restart=progress.course.n_restart + 1)
        gain = np.nan_to_num(before[changed] - progress.modes.loss[changed]).sum()
        found = gain <= _FOUND * len(engine.space) * engine.n_site
        progress = progress.entering(engine.after_search if found else Phase.MODES)
        return progress, search_loss(engine, progress)
