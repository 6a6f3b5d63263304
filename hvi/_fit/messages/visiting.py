"""The stages that visit the sites: while inner networks learn, and then until all has settled."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from hvi._fit.messages.engine import Engine, Phase, Progress, Schedule, Stage
from hvi._fit.messages.inner import Weights
from hvi._fit.messages.likelihoods import Sites
from hvi._fit.messages.strays import with_strays_returned
from hvi._fit.messages.sweeps import total_loss
from hvi._fit.messages.workers import Chunk, at_sites
from hvi._population import mode
from hvi._population.population import Estimate, Population
from hvi._sites.factor import Factors, Integrated, Normals
from hvi._sites.noise import new_key, site_keys
from hvi._sites.stacks import diagonal
from hvi._sites.visit import Pace, Tally, visit

_WORTH_AN_UPDATE = 0.6  # the share of the factors that must be new
_SETTLED = 0.35  # in posterior sds, the move between two reviews
_SETTLED_EARLY = 0.06  # the same, before `_ENOUGH_VISITS`
_MOST_EXPLAINED = 0.7  # the same, where the sites are noisy
_DRIFT = 2.0  # the same, where two moves in a row show that the fit is still on its way
_FORGOTTEN = 0.75  # the share of the pooled visits that then no longer count
_LEAST_VISITS = 8
_ENOUGH_VISITS = 32  # from then on, a fit may end although its sites are still noisy
_STRICTER = 0.6  # sites' moves count in so many of their sds, since they are averaged
_CREEP = 0.1  # in Omega's sds, a move of g that does not count
# The visits' bias falls as they are pooled, and the population of more sites would show that as a
# move of many sds. So its moves are judged by the sds that it would have with so many sites.
_MOST_SITES_JUDGED = 100_000
# The form of g is chosen before the first visit, and again after so many:
_SECOND_FORM = 4  # if the fit has moved far since
_LAST_FORM = 12  # when the factors of a hard fit have come near their end

LEAST_BATCHES = 8  # in a visit, after each of which the inner networks take a step
_BATCH = 512  # sites, at the most
_LEARNING_STEPS = (600, 6000)  # the least and the most before the rate decays
_LEVEL = 0.005  # nats for each observation: a loss that falls less has lowered errors by under 0.5%
_KEEPING_UP = 0.5  # the share of a factor that a visit renews while the networks learn


def n_batch_of(n_site: int) -> int:
    """How many steps the inner networks take in a visit to all sites."""
    return min(max(-(-n_site // _BATCH), LEAST_BATCHES), n_site)


def is_review(age: int) -> bool:
    """After 4, 6, 8, 12, 16, 24, ... visits."""
    return age >= 4 and age // (age & -age) in (1, 3)


def _visited(
    engine: Engine, progress: Progress, sites: Sites, pace: Pace, key: np.ndarray, learning: bool
) -> tuple[Progress, Weights]:
    """After a visit to these sites; and while `learning`, the inner networks' gradient there."""
    population = engine.population
    scatter = population.scatter(population.cavity(progress.estimate))
    setting = progress.setting(turn=1 + int(progress.course.age))
    inner = engine.workers.likelihoods.inner

    def work(
        chunk: Chunk, factors: Factors, tally: Tally, centres: Normals
    ) -> tuple[Factors, Tally, Weights]:
        keys = site_keys(key, chunk.source.identities)
        found = visit(chunk.run, chunk.log_likelihood, keys, factors, tally, centres, scatter, pace)
        if not learning:
            return *found, {}
        return *found, inner.pull_back(setting.inner, chunk.source.for_M, chunk.source.slopes)

    factors, tally = jax.tree.map(np.copy, (progress.factors, progress.tally))
    targets = jax.tree.leaves((factors, tally))
    gradients = []
    arguments = at_sites((factors, tally, progress.estimate.centres), sites)
    for members, (*found, gradient) in engine.workers.each(work, sites, setting, *arguments):
        for target, part in zip(targets, jax.tree.leaves(found), strict=True):
            target[..., sites[members]] = part[..., : len(members)]
        gradients.append(gradient)
    total = jax.tree.map(lambda *a: np.sum(a, axis=0, dtype=float), *gradients) if learning else {}
    return progress._replace(factors=factors, tally=tally), total


def _pace(engine: Engine, least_rate: float, stretched: bool) -> Pace:
    numbers = least_rate, not engine.windowed, stretched and not engine.windowed
    return Pace(*(np.array(number, float) for number in numbers))


def inner_gradient(engine: Engine, progress: Progress) -> Weights:
    """That which `Learning` follows, at all sites. It is zero where the weights have their mode."""
    assert progress.training is not None
    pace = _pace(engine, 0, stretched=False)
    key = new_key(engine.rng(progress))
    gradient = _visited(engine, progress, engine.sites, pace, key, True)[1]
    return engine.workers.likelihoods.inner.with_prior(progress.training.weights, gradient, 1)


def _adapted(engine: Engine, progress: Progress) -> Progress:
    """With the form of g chosen anew."""
    estimate = engine.complexity.adapted(engine.population, progress.estimate, progress.factors)
    return progress._replace(estimate=estimate)


def _ready(engine: Engine, progress: Progress) -> Progress:
    """For a visit. Before the first, with factors that leave the population a posterior."""
    age = progress.course.age
    if age == _LAST_FORM or (age == _SECOND_FORM and progress.course.moved > _SETTLED):
        return _adapted(engine, progress)
    if age:
        return progress
    population = engine.population
    # g may have collapsed only because Omega started wide, so it gets a second try.
    anchored = np.array(progress.estimate.anchored and not population.fits_weights)
    progress = _adapted(
        engine, progress._replace(estimate=progress.estimate._replace(anchored=anchored))
    )
    model, here = population.conditional(progress.estimate, progress.factors)
    estimate = population.with_spread(progress.estimate, here)
    factors = model.factors
    places = position(population, estimate, factors)[0]
    # Visits need no steps of differences, which at many sites take much memory.
    modes = progress.modes._replace(frame=np.broadcast_to(0.0, progress.modes.frame.shape))
    progress = progress._replace(modes=modes, estimate=estimate, reviewed=places)
    return progress._replace(factors=factors, fitted=factors)


def _with_population(engine: Engine, progress: Progress, rng: np.random.Generator) -> Progress:
    """With the population fitted to the factors."""
    arguments = progress.estimate, progress.fitted, progress.factors, rng
    estimate, factors = mode.updated(engine.population, *arguments)
    progress = progress._replace(estimate=estimate, factors=factors, fitted=factors)
    return progress.with_course(fresh=0)


def position(
    population: Population, now: Estimate, factors: Factors
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Where the centres, the sites and the hyperparameters lie; and the variances to judge by.

    Each array's rows are judged alone, by a mean over its columns.
    """
    scatter = population.scatter(now.hyper)
    sites = Integrated(factors.precision, scatter.root)
    posterior = sites.posterior(factors.slope(now.centres.mean), now.centres)
    widening = max(population.space.n_site / _MOST_SITES_JUDGED, 1)
    # Only some of a large network's weights are uncertain, and the others never come to rest.
    creep = _CREEP**2 * np.sum(scatter.root**2, axis=1)
    of_centres = widening * diagonal(now.centres.covariance) + creep
    rows = population.rows
    of_sites = _STRICTER**2 * diagonal(posterior.covariance)[rows]
    sds = population.terms.sds
    others = np.delete(np.arange(len(now.hyper)), sds)
    hyper = now.hyper[sds, None], now.hyper[None, others]
    variances = widening * now.hyper_sd**2
    of_hyper = variances[sds, None], variances[None, others]
    return [now.centres.mean, posterior.mean[rows], *hyper], [of_centres, of_sites, *of_hyper]


def _largest_product(moves: list[np.ndarray], others: list[np.ndarray]) -> float:
    """Over all rows, of the mean over a row's columns."""
    means = [np.mean(a * b, axis=1) for a, b in zip(moves, others, strict=True) if a.size]
    return float(np.nan_to_num(np.concatenate(means).max(), nan=np.inf))


def _reviewed(engine: Engine, progress: Progress) -> Progress:
    """With the largest move since the last review, as a root mean square in sds.

    Where two moves in a row were long and alike, the fit is still on its way. Earlier visits are
    then outdated, and the sites forget most of them.
    """
    places, variances = position(engine.population, progress.estimate, progress.factors)
    moves = [
        np.where(place == before, 0, (place - before) / np.sqrt(variance))
        for place, before, variance in zip(places, progress.reviewed, variances, strict=True)
    ]
    # Of many rows the largest is mostly noise, so it counts half, beside the mean of its kind.
    typical = max(np.mean(np.nan_to_num(a, nan=np.inf) ** 2) for a in moves if a.size)
    moved = max(np.sqrt(typical), 0.5 * np.sqrt(_largest_product(moves, moves)))
    tally = progress.tally
    if _largest_product(moves, progress.last_moves) > _DRIFT**2:
        pooled = np.maximum(tally.clock - engine.space.settings.burn_in, 0)
        tally = tally._replace(clock=tally.clock - _FORGOTTEN * pooled)
    progress = progress._replace(tally=tally, reviewed=places, last_moves=moves)
    error = np.sqrt(np.median(tally.noise * tally.pooling))
    age = progress.course.age
    quiet = np.mean(tally.noise * tally.pooling) < engine.space.tolerance**2
    early = quiet and age >= _LEAST_VISITS and moved <= _SETTLED_EARLY
    # A move is no reason to go on where the sites' own Monte Carlo error explains it.
    explained = min(np.sqrt(2) * error / _STRICTER, _MOST_EXPLAINED)
    converged = early or (age >= _ENOUGH_VISITS and moved <= max(_SETTLED, explained))
    return progress.with_course(moved=moved, converged=converged)


class Visits(Stage):
    """Visits with importance weights, until two reviews agree to within part of the spread.

    Between reviews, a site that has settled is left alone.
    """

    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        rng = engine.rng(progress)
        age = int(progress.course.age) + 1
        progress = _ready(engine, progress)
        review = is_review(age)
        due = np.flatnonzero(review | ~progress.tally.settled(engine.space))
        rates = progress.tally.rate(engine.space)[due]
        key = new_key(rng)
        progress = _visited(engine, progress, due, _pace(engine, 0, True), key, False)[0]
        progress = with_strays_returned(engine, progress)
        fresh = progress.course.fresh + rates.sum() / engine.n_site
        progress = progress.with_course(age=age, fresh=fresh)
        if review or fresh >= _WORTH_AN_UPDATE or schedule.n_left == 1:
            progress = _with_population(engine, progress, rng)
        if review:
            progress = _reviewed(engine, progress)
        return progress, total_loss(engine, progress, progress.tally.loss)


def _is_level(losses: Float[np.ndarray, " step"], counts: Float[np.ndarray, " site"]) -> bool:
    """Whether the last quarter of `losses` is hardly below the quarter before it."""
    before, after = np.array_split(losses[len(losses) // 2 :].astype(float), 2)
    return not np.median(before) - np.median(after) > _LEVEL * counts.sum()


class Learning(Stage):
    """Visits in batches of sites, after each of which the inner networks take a step.

    Their learning rate stays level until the loss does, and then falls to zero in half that time.
    """

    def _with_level(self, engine: Engine, progress: Progress, schedule: Schedule) -> Progress:
        """With the age at which the rate begins to fall, if that has come."""
        age = int(progress.course.age)
        n_step = age * n_batch_of(engine.n_site)
        if progress.course.level_at or not age:
            return progress
        least, most = _LEARNING_STEPS
        due = n_step >= most or (schedule.n_left is not None and schedule.n_left <= 1.5 * age)
        if n_step >= least and age >= _LEAST_VISITS and is_review(age):
            due |= _is_level(schedule.losses[-age:], progress.counts)
        return progress.with_course(level_at=age * due)

    def step(
        self, engine: Engine, progress: Progress, schedule: Schedule
    ) -> tuple[Progress, float]:
        assert engine.inner_optimiser is not None
        rng = engine.rng(progress)
        progress = self._with_level(engine, _ready(engine, progress), schedule)
        age = int(progress.course.age)
        level_at = int(progress.course.level_at)
        left = 1 - 2 * (age - level_at) / level_at if level_at else 1.0
        pace = _pace(engine, _KEEPING_UP * left, stretched=False)
        key = new_key(rng)
        n_batch = n_batch_of(engine.n_site)
        inner = engine.workers.likelihoods.inner
        for batch in rng.permutation(n_batch):
            sites = engine.sites[batch::n_batch]
            progress, gradient = _visited(engine, progress, sites, pace, key, True)
            training = progress.training
            assert training is not None
            gradient = inner.with_prior(training.weights, gradient, engine.n_site / len(sites))
            if all(np.isfinite(a).all() for a in gradient.values()):
                training = engine.inner_optimiser.stepped(training, gradient, left)
                progress = progress._replace(training=training)
        progress = _with_population(engine, progress.with_course(age=age + 1), rng)
        if level_at and 2 * (age + 1 - level_at) >= level_at:
            clock = np.minimum(progress.tally.clock, engine.space.settings.burn_in)
            progress = progress._replace(tally=progress.tally._replace(clock=clock))
            progress = progress.entering(Phase.VISITS)
        return progress, total_loss(engine, progress, progress.tally.loss)
