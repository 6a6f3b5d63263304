"""Draws from the posterior of all that lies above the sites.

The globals and the hyperparameters are sampled by Hamiltonian Monte Carlo. Given those, the
network's weights and the shared effects are Gaussian. Where chains are too costly, the
hyperparameters are drawn from a normal with a width for each side, and all else follows linearly.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, special

from hvi._data.batch import parts
from hvi._model.densities import Points
from hvi._population.covariates import Square
from hvi._population.density import Conditional, Correction, Linearised
from hvi._population.hamiltonian import Plan, hamiltonian, n_leap, stratified_normals, within_basin
from hvi._population.mode import with_prior
from hvi._population.population import Estimate, Population, at_least
from hvi._population.terms import Hyper
from hvi._sites.stacks import dot

PLANS = Plan(64, 8, 64), Plan(64, 6, 32), Plan(32, 6, 32), Plan(16, 6, 32)
_SECONDS = 0.7  # what the chains may cost; but the last plan may take up to
_SECONDS_IF_NEEDED = 10.0  # where a hyperparameter's sd is above
_FAR_FROM_NORMAL = 0.15
_MOST_DRAWS = 4096
_LEAST_DRAWS = 1024  # where they would otherwise take more than
_MOST_NUMBERS = 1 << 22
_LEAST_LEFT = 0.3  # the share of the expected curvature that noisy estimates of it must leave
_MOST_DIFFERENCES = 24  # with more hyperparameters, their curvature is the average information
_DIFFERENCE = 0.05  # in sds
_MOST_PROBED = 12  # principal axes
_PROBE = 2.0  # in sds
_RISES = (0.5, 8.0)  # in nats there, which make a side from twice to half as wide as the normal


class Draws(NamedTuple):
    """Joint draws, as the last axis.

    Attributes:
        shift: How far the uncertain values of beta lie from the estimate's.
        divergence: A term whose mean is the divergence of the values from their prior.
    """

    shift: Float[np.ndarray, "value draw"]
    hyper: Points
    values: Float[np.ndarray, "value draw"]
    divergence: Float[np.ndarray, " draw"]


class Gaussian(NamedTuple):
    """The normal that fits the posterior at its mode.

    Attributes:
        information: The precision of the hyperparameters.
        response: The slope in them of the unknowns' mean.
    """

    information: Square
    response: Float[np.ndarray, "unknown free"]


def antithetic(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Standard normal draws, whose second half along the last axis is minus the first."""
    half = rng.standard_normal((*shape[:-1], shape[-1] // 2))
    return np.concatenate([half, -half], axis=-1)


def _gaussian(model: Linearised, here: Conditional, hyper: Hyper) -> Gaussian:
    """With the observed curvature, by differences of the gradient, where that is affordable."""
    information, response = here.average_information()
    if not len(hyper):
        return Gaussian(information, response)
    information = with_prior(model.terms, hyper, information)
    if len(hyper) > _MOST_DIFFERENCES:
        return Gaussian(information, response)
    steps = _DIFFERENCE * np.diag(information) ** -0.5
    ends = [model.at(hyper + step).with_gradient()[2] for step in np.diag(steps)]
    observed = (np.hstack(ends) - here.with_gradient()[2]) / steps
    return Gaussian(at_least(0.5 * (observed + observed.T), _LEAST_LEFT * information), response)


def _corrected(
    here: Conditional, gaussian: Gaussian, correction: Correction
) -> tuple[Gaussian, Correction]:
    """With as much of the correction as leaves `_LEAST_LEFT` of the curvature in each direction."""
    if not (correction.own.any() or correction.cross.any()):
        return gaussian, correction
    n_x = here.system.n_x
    of_x = np.linalg.inv(here.system.of_x[0])
    cross = -of_x @ gaussian.response[:n_x]
    own = gaussian.information - cross.T @ gaussian.response[:n_x]
    joint = np.block([[of_x, cross], [cross.T, own]])
    added = np.block([[0 * of_x, correction.cross], [correction.cross.T, correction.own]])
    lowest = linalg.eigvals(linalg.solve(joint, added, assume_a="sym")).real.min()
    share = 1 / max(-lowest / (1 - _LEAST_LEFT), 1)
    correction = correction._replace(own=share * correction.own, cross=share * correction.cross)
    pushed = np.pad(correction.cross, ((0, len(gaussian.response) - n_x), (0, 0)))
    response = gaussian.response - here.system.solve(pushed[None])[0]
    information = own + correction.own + (cross + correction.cross).T @ response[:n_x]
    return Gaussian(0.5 * (information + information.T), response), correction


def _seconds_per_point(model: Linearised) -> float:
    """About those of one gradient, as measured on a server's core."""
    n_site, size, n_x = model.J.shape
    design = model.design
    n_dense = n_x + design.n_dense
    at_a_site = 60 * size**2 + 3 * size**3 + size * n_x * (4 * size + 0.2 * n_x)
    at_a_site += 25 * design.n_slot**2
    above = n_dense**2 * (0.1 * n_dense + 30 + 0.3 * (design.n_value - design.n_dense))
    return 1e-9 * (n_site * at_a_site + above + 1e4)


def _plan(model: Linearised, now: Estimate, size: int) -> Plan | None:
    """The longest that is affordable, for a point of this size."""
    if not size:
        return None
    for plan in PLANS:
        n_gradient = plan.n_chain * (plan.n_warmup + plan.n_kept) * n_leap(size)
        seconds = n_gradient * _seconds_per_point(model)
        needed = plan is PLANS[-1] and np.any(now.hyper_sd > _FAR_FROM_NORMAL)
        if seconds <= (_SECONDS_IF_NEEDED if needed else _SECONDS):
            return plan
    return None


class Density:
    """Minus the log density of points: the globals' shift, and then the hyperparameters."""

    def __init__(self, population: Population, now: Estimate, model: Linearised) -> None:
        self._population = population
        self._model = model
        self.n_global = population.g.n_global
        self._centre = now.beta[: self.n_global, None]
        self._slope = population.globals_prior(self._centre)[1]
        self._curvature = population.globals_precision(now)

    def conditional(self, points: Points) -> Conditional:
        return Conditional(self._model, points[self.n_global :], points[: self.n_global])

    def __call__(self, points: Points) -> tuple[Float[np.ndarray, " point"], Points]:
        here = self.conditional(points)
        energy, by_global, by_hyper = here.with_gradient()
        # The globals' own prior takes the place of the normal that stood for it.
        shift = points[: self.n_global]
        prior, slope = self._population.globals_prior(self._centre + shift)
        bend = self._curvature @ shift
        energy += prior - dot(self._slope + 0.5 * bend, shift)
        gradient = np.vstack([by_global + slope - self._slope - bend, by_hyper])
        usable = here.is_trusted & np.isfinite(energy)
        return np.where(usable, energy, np.inf), np.where(usable, gradient, 0)


def _by_chains(
    rng: np.random.Generator,
    density: Density,
    now: Estimate,
    here: Conditional,
    gaussian: Gaussian,
    plan: Plan,
    n_draw: int,
) -> tuple[Points, Points, Float[np.ndarray, " draw"]]:
    """The hyperparameters, the unknowns and their divergence."""
    n = density.n_global
    of_hyper = np.linalg.cholesky(np.linalg.inv(gaussian.information))
    of_globals = np.linalg.cholesky(here.system.of_x[0, :n, :n])
    root = linalg.block_diag(of_globals, of_hyper)
    root[:n, n:] = gaussian.response[:n] @ of_hyper
    centre = np.pad(now.hyper, (n, 0))[:, None]
    points = hamiltonian(rng, within_basin(density, centre), centre, root, plan)
    each = max(n_draw // points.shape[1], 1)
    drawn = []
    divergences = []
    for part in parts(points.shape[1], plan.n_chain):
        given = density.conditional(points[:, part])
        shape = *given.mode.shape[:2], each
        noise = antithetic(rng, *shape) if each > 1 else rng.standard_normal(shape)
        unknowns = given.mode + given.system.coloured(noise)
        drawn.append(unknowns.swapaxes(0, 1).reshape(shape[1], shape[0] * each))
        divergences.append(given.divergence(unknowns).ravel())
    points = points.repeat(each, axis=1)
    return points[n:], np.vstack([points[:n], np.hstack(drawn)]), np.concatenate(divergences)


def split_normal(model: Linearised, hyper: Hyper, information: Square, noise: Points) -> Points:
    """Moves from `hyper`, with a width of their own to each side of each principal axis.

    The density at a probe on that side sets the width. Only the longest axes are probed: skew is
    worst along the ridge on which an sd trades off against a range.
    """
    if not len(hyper):
        return noise
    values, axes = np.linalg.eigh(information)
    axes = axes * np.copysign(1, axes.sum(axis=0)) / np.sqrt(values)
    energy, _, gradient = model.at(hyper).with_gradient()
    tilt = axes.T @ gradient
    widths = np.ones((2, len(hyper), 1))
    for k in range(min(len(hyper), _MOST_PROBED)):
        for side, length in enumerate((-_PROBE, _PROBE)):
            point = hyper + length * axes[:, k]
            there = model.at(point).energy + model.terms.neg_log_prior(point[:, None])[0]
            rise = np.nan_to_num(there - energy - length * tilt[k], nan=0.5 * _PROBE**2)
            widths[side, k] = _PROBE / np.sqrt(2 * np.clip(rise, *_RISES))
    below, above = widths
    level = special.ndtr(noise) * (below + above)
    lower = below * special.ndtri(level / (2 * below))
    upper = -above * special.ndtri((below + above - level) / (2 * above))
    return axes @ (np.where(level < below, lower, upper) - np.clip(tilt, -1, 1))


def _by_normals(
    rng: np.random.Generator, model: Linearised, now: Estimate, gaussian: Gaussian, n_draw: int
) -> tuple[Points, Points, Float[np.ndarray, " draw"]]:
    """The same as `_by_chains`."""
    noise = stratified_normals(rng, len(now.hyper), n_draw)
    moved = split_normal(model, now.hyper, gaussian.information, noise)
    here = model.at(now.hyper)
    unknowns = here.mode + here.system.coloured(antithetic(rng, *here.mode.shape[:2], n_draw))
    divergence = here.divergence(unknowns)[0]
    return now.hyper[:, None] + moved, unknowns[0] + gaussian.response @ moved, divergence


def draw_population(
    rng: np.random.Generator,
    population: Population,
    now: Estimate,
    model: Linearised,
    here: Conditional,
    correction: Correction,
) -> Draws:
    """`here` is the model's conditional at the estimate."""
    gaussian, correction = _corrected(here, _gaussian(model, here, now.hyper), correction)
    model = dataclasses.replace(model, correction=correction)
    basis = population.basis(now)
    n_draw = _MOST_DRAWS
    if n_draw * (len(basis.directions) + len(now.values)) > _MOST_NUMBERS:
        n_draw = _LEAST_DRAWS
    plan = _plan(model, now, population.g.n_global + len(now.hyper))
    if plan is None:
        hyper, unknowns, divergence = _by_normals(rng, model, now, gaussian, n_draw)
    else:
        density = Density(population, now, model)
        hyper, unknowns, divergence = _by_chains(rng, density, now, here, gaussian, plan, n_draw)
    x, change = np.split(unknowns, [here.system.n_x])
    shift = basis.directions @ x + basis.rest @ antithetic(rng, basis.rest.shape[1], x.shape[1])
    tails = population.tail_root(now, model, here)
    shift += tails @ antithetic(rng, tails.shape[1], x.shape[1])
    return Draws(shift, hyper, now.values[:, None] + change, divergence)
