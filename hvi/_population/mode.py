"""Moving an estimate of the population towards its mode, under the sites' factors.

Given the hyperparameters, beta and the shared effects go to their mode. The hyperparameters take
steps of Fisher scoring with those integrated out, as in restricted maximum likelihood. Otherwise
Omega would be too small by what the network can memorise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

from hvi._population.covariates import Beta, Square, linearised
from hvi._population.density import MOST_WIDENING, Conditional, Linearised
from hvi._population.population import Estimate, Population, at_least
from hvi._population.system import System
from hvi._population.terms import Hyper, Terms
from hvi._sites.factor import Factors, Integrated
from hvi._sites.stacks import Vectors, apply, diagonal

ITERATIONS = 16  # of the search for beta; the next update goes on from there
_SETTLED = 0.01  # in beta's sds, a gradient at which that search ends
_REACH = 0.5  # in `widths`, how far the centres may move from where the factors were measured
_SITES_REACH = 2.0  # the same for each site, in its sds: as far as its draws went
_HYPER_REACH = 1.0  # the longest step of a hyperparameter: a factor of e in an sd
_LEAST_GAIN = 1e-3  # in nats, what such a step must promise: a move of 0.04 sds
_NOT_FINITE = 1e38  # the loss that stands for that, from which a line search backs off
_LENGTHS = (1.0, 0.5, 0.2, 0.05)  # the shares of a scoring step that are tried in turn
_DAMPING = (1.0, 0.5, 0.2, 0.05)  # the same for a change of the factors
_STEP = 1e-4  # of the differences that give the curvature of the hyperparameters' prior


class Target(NamedTuple):
    """Where the factors would have an estimate go."""

    beta: Beta
    values: Float[np.ndarray, " value"]
    centres: Vectors


def relinearised(
    population: Population, now: Estimate, factors: Factors, rng: np.random.Generator
) -> Estimate:
    """With the network linearised at the estimate, if its weights are fitted."""
    if not population.fits_weights:
        return now
    by_site = Integrated(factors.precision, population.scatter(now.hyper).root).precision()
    linearisation = linearised(population.network(now), now.beta, by_site, rng)
    return now._replace(linearisation=linearisation)


def prepared(
    population: Population, now: Estimate, factors: Factors, rng: np.random.Generator
) -> Estimate:
    """For an update. A linearisation is costly, so it is renewed twice as the updates double."""
    before, after = np.floor(2 * np.log2([now.n_update + 1, now.n_update + 2]))
    now = now._replace(n_update=np.array(now.n_update + 1))
    return relinearised(population, now, factors, rng) if after > before else now


def finite(loss: float, gradient: np.ndarray) -> tuple[float, np.ndarray]:
    """For a line search."""
    if not np.isfinite(loss + gradient.sum()):
        return _NOT_FINITE, np.zeros_like(gradient)
    return loss, gradient


class _Profile:
    """Minus the log density of beta, with the shared effects at their mode.

    g is fitted to the sites as they are, so `unseen` has no part in it.
    """

    def __init__(
        self, population: Population, now: Estimate, here: Conditional, model: Linearised
    ) -> None:
        self._population = population
        self._now = now
        self._g = population.network(now)
        design = population.design
        self._by_site = np.ascontiguousarray(np.moveaxis(here.by_site[0], 0, -1))
        self._pull = here.first_pull[0, ..., 0].T
        self._added = population.known.mean + design(now.values) - now.centres.mean
        self._precisions = [prior.precision for prior in here.priors]
        self._held = design.by_block(self._precisions, now.values[None, :, None])
        self._effects = System(
            design, here.by_site, model.J[..., :0], np.zeros((0, 0)), here.priors
        )

    def following(self, moved: Vectors) -> Float[np.ndarray, "1 value 1"]:
        """How the values change if beta moves the centres so."""
        design = self._population.design
        if not design.n_value:
            return self._held
        slope = self._pull - apply(self._by_site, moved)
        return self._effects.solve(design.pull_back(slope.T[None, ..., None]) - self._held)

    def moved(self, beta: Beta) -> tuple[Vectors, Float[np.ndarray, "1 value 1"], float]:
        """The change of the centres and of the values, and the weight penalty."""
        centres, penalty = self._g.centres(beta)
        moved = centres + self._added
        change = self.following(moved)
        if change.size:
            moved = moved + self._population.design(change[0, :, 0])
        return moved, change, penalty

    def __call__(self, beta: Beta) -> tuple[float, Beta]:
        g = self._g
        moved, change, penalty = self.moved(beta)
        bend = apply(self._by_site, moved)
        weighed = self._population.design.by_block(self._precisions, change)
        prior, slope = g.neg_log_prior(beta[:, None], None, bool(self._now.anchored))
        total = np.vdot(0.5 * bend - self._pull, moved) + penalty + prior[0]
        total += np.vdot(self._held + 0.5 * weighed, change)
        gradient = g.pull_back(beta, bend - self._pull) + slope[:, 0]
        return finite(total, gradient)


def target_of(
    population: Population, now: Estimate, model: Linearised, here: Conditional
) -> tuple[Estimate, Target]:
    """The mode of beta and the values, by L-BFGS in units of beta's posterior sds.

    A user's optimiser takes the first steps. The search goes on from the best of them, and leaves
    alone the weights that it has frozen. The estimate that is returned has its progress.
    """
    g = population.network(now)
    loss = _Profile(population, now, here, model)
    origin = now.beta
    descent = now.descent
    if population.fits_weights and not now.resting.any():
        origin, descent = population.optimiser.descend(g, loss, origin, descent)
    movable = population.movable & descent.trainable & ~now.resting
    basis = population.basis(now)
    root = np.hstack([basis.directions @ here.system.root_of_x[0], basis.rest])
    scales = now.linearisation.scales
    others = np.flatnonzero(scales)

    def beta_at(step: np.ndarray) -> Beta:
        change = np.zeros(len(origin))
        change[g.uncertain] = root @ step[len(others) :]
        change[others] = scales[others] * step[: len(others)]
        return origin + movable * change

    def loss_by_step(step: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = loss(beta_at(step))
        gradient = movable * gradient
        return total, np.concatenate([(scales * gradient)[others], root.T @ gradient[g.uncertain]])

    step = np.zeros(len(others) + root.shape[1])
    if movable.any():
        options = {"maxiter": ITERATIONS, "gtol": _SETTLED, "ftol": 0, "maxls": ITERATIONS}
        step = optimize.minimize(loss_by_step, step, jac=True, method="L-BFGS-B", options=options).x
    beta = beta_at(step)
    moved, change, _ = loss.moved(beta)
    target = Target(beta, now.values + change[0, :, 0], now.centres.mean + moved + now.unseen)
    return now._replace(descent=descent), target


def distance_to(population: Population, now: Estimate, target: Target) -> float:
    """In `widths`, the root mean square over sites, in the coordinate that moves most."""
    moves = (target.centres - now.centres.mean) / population.space.widths(now.centres.mean)
    return float(np.sqrt(np.mean(moves**2, axis=1)).max())


def _displacement(population: Population, now: Estimate, factors: Factors, target: Target) -> float:
    """How far the site that moves most follows its centre, in its posterior sds.

    A factor holds only where its site's draws went. A mean over the sites would let a few of them
    leave that region, and those are just the ones whose factors hold them least.
    """
    sites = Integrated(factors.precision, population.scatter(now.hyper).root)
    variances = diagonal(sites.posterior(factors.slope(now.centres.mean), now.centres).covariance)
    moves = apply(sites.response(), target.centres - now.centres.mean)
    squares = np.nan_to_num(moves**2 / variances)[population.rows]
    return float(np.sqrt(squares.max(initial=0)))


def towards(population: Population, now: Estimate, target: Target, share: float) -> Estimate:
    """The estimate that has gone this share of the way."""
    beta = now.beta + share * (target.beta - now.beta)
    return population.at(now, beta, now.values + share * (target.values - now.values))


def with_anchor(population: Population, now: Estimate) -> Estimate:
    """Anchored from now on, if the network has collapsed."""
    trains = population.fits_weights and not now.resting.any()
    collapsed = trains and population.network(now).has_collapsed(now.beta)
    return now._replace(anchored=np.array(now.anchored or collapsed))


def with_prior(terms: Terms, hyper: Hyper, information: Square) -> Square:
    """`information`, with the curvature of the hyperparameters' prior, or 1 where that is less."""
    slopes = terms.neg_log_prior(hyper[:, None] + _STEP * np.eye(len(hyper), len(hyper) + 1))[1]
    prior = np.diag(np.maximum((np.diag(slopes) - slopes[:, -1]) / _STEP, 1))
    return at_least(information + prior, prior)


def scored(
    now: Estimate, model: Linearised, here: Conditional
) -> tuple[Estimate, Conditional, float]:
    """After one step of Fisher scoring, which must raise the density; and its gain in nats."""
    terms = model.terms
    if not terms.size:
        return now, here, 0.0
    energy, _, gradient = here.with_gradient()
    covariance = np.linalg.pinv(with_prior(terms, now.hyper, here.average_information()[0]), 0)
    now = now._replace(hyper_sd=np.sqrt(np.diag(covariance)))
    step = -covariance @ np.nan_to_num(gradient[:, 0])
    if not -0.5 * step @ gradient[:, 0] > _LEAST_GAIN:
        return now, here, 0.0
    step /= max(np.abs(step).max() / _HYPER_REACH, 1)
    points = now.hyper[:, None] + step[:, None] * np.array(_LENGTHS)
    for point, prior in zip(points.T, terms.neg_log_prior(points)[0], strict=True):
        there = model.at(point)
        gain = float(energy[0] - there.energy[0] - prior)
        if gain > 0 and there.is_trusted[0]:
            return now._replace(hyper=point), there, gain
    return now, here, 0.0


def damped(
    population: Population, now: Estimate, before: Factors, factors: Factors
) -> tuple[Linearised, Conditional]:
    """The model with `factors`, or with a share of the way to them from those `before`.

    All sites change at once, and their errors add up in what they share. Together they may widen
    its posterior by `MOST_WIDENING` at the most.
    """
    variances = np.mean(diagonal(now.centres.covariance), axis=-1)
    for share in _DAMPING:
        model = population.linearised(now, factors.towards(before, 1 - share))
        here = model.at(now.hyper)
        widened = np.diagonal(here.at_sites[0].mean(axis=0)) > MOST_WIDENING * variances
        if here.is_trusted[0] and not widened.any():
            return model, here
    return population.conditional(now, model.factors)


def within_reach(
    population: Population, now: Estimate, factors: Factors, target: Target
) -> Estimate:
    """As near to the target as the factors can be trusted."""
    of_centres = distance_to(population, now, target) / _REACH
    share = 1 / max(of_centres, _displacement(population, now, factors, target) / _SITES_REACH, 1)
    return with_anchor(population, towards(population, now, target, share))


def updated(
    population: Population,
    now: Estimate,
    before: Factors,
    factors: Factors,
    rng: np.random.Generator,
) -> tuple[Estimate, Factors]:
    """After one move of beta and the values, and one step of the hyperparameters.

    `before` are the factors that the estimate was fitted to. The new ones come back as they were
    used: damped, and bounded for the new estimate.
    """
    model, here = damped(population, now, before, population.bounded(now, factors))
    factors = model.factors
    if not here.is_trusted[0]:
        return now, factors
    now, target = target_of(population, now, model, here)
    del model, here  # with many sites, they are large
    now = prepared(population, within_reach(population, now, factors, target), factors, rng)
    model, here = population.conditional(now, factors)
    if here.is_trusted[0]:
        now = population.with_spread(now, here)
        now = scored(now, model, here)[0]
    return now, population.bounded(now, factors)
