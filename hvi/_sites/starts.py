"""Other starts for a site's search, in case it has ended in a poor mode or found nothing finite.

They are drawn from the population and improved side by side by BFGS, with one evaluation a step.
All is in the site's standardised effects, eta.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hvi._jax.arrays import namespace
from hvi._sites.factor import Scatter
from hvi._sites.noise import Keys, normals
from hvi._sites.settings import Space
from hvi._sites.stacks import Matrices, Vectors, apply, dot, eye_like, flip, inverse, outer, times
from hvi._sites.work import Backend, ByPoint, BySite, Evaluation, LogLikelihood, Points, chosen

_LONGER = 2.0  # what the next step is multiplied by where the loss fell without bending upwards
_SHORTER = 0.25  # the same where it rose


class Descents(NamedTuple):
    """Each start's best point, with the gradient of its loss, and the point that is being tried.

    Attributes:
        covariance: The estimate of the inverse Hessian.
        length: The multiple of the quasi-Newton step that is tried.
    """

    eta: Points
    loss: ByPoint
    gradient: Points
    covariance: Float[Matrices, "effect effect point site"]
    length: ByPoint
    trial: Points


def _points(space: Space, eta: Points, centres: Vectors, scatter: Scatter) -> Points:
    return (centres[:, None] + times(scatter.root, eta)).astype(space.dtype)


def random_starts(space: Space, keys: Keys, centres: Vectors, scatter: Scatter) -> Points:
    """Draws of eta from a widened population. Under a vague prior, they stay within reach."""
    xp = namespace(centres)
    settings = space.settings
    eta = settings.start_spread * normals(keys, len(scatter.whiten), settings.n_start)
    moves = xp.abs(times(scatter.root, eta)) / space.widths(centres)[:, None]
    return eta / xp.maximum(xp.max(moves, axis=0, keepdims=True) / (2 * settings.reach), 1)


def first_descents(
    space: Space, eta: Points, precision: Matrices, centres: Vectors, scatter: Scatter
) -> tuple[Descents, Points]:
    """Each begins with the likelihood's curvature at the present mode, `precision`."""
    narrowing = times(flip(scatter.root), precision, scatter.root)
    ones = namespace(eta).ones(eta.shape[1:])
    covariance = inverse(narrowing + eye_like(narrowing))[:, :, None] * ones[None, None]
    descents = Descents(eta, np.inf * ones, 0 * eta, covariance, ones, eta)
    return descents, _points(space, eta, centres, scatter)


def bfgs_update(covariance: Matrices, step: Vectors, rise: Vectors) -> Matrices:
    """C <- (I - s y' / s'y) C (I - y s' / s'y) + s s' / s'y, for the step s and gradients' rise y.

    Where s'y is not positive, C stays.
    """
    xp = namespace(step)
    bend = dot(step, rise)
    scaled = step * xp.where(bend > 0, 1 / xp.where(bend > 0, bend, 1), 0)[None]
    moved = apply(covariance, rise)
    along = outer(scaled, step + dot(rise, moved)[None] * scaled - moved)
    return covariance + along - outer(moved, scaled)


def next_descents(
    space: Space, descents: Descents, found: Evaluation, centres: Vectors, scatter: Scatter
) -> tuple[Descents, Points]:
    """Take each trial that has lowered the loss, and propose the next."""
    xp = namespace(found.u)
    found = found.cleaned()
    trial = descents.trial
    loss = 0.5 * dot(trial, trial) - found.value
    gradient = trial - times(flip(scatter.root), found.gradient)
    better = loss < descents.loss
    step = better[None] * (trial - descents.eta)
    rise = better[None] * (gradient - descents.gradient)
    covariance = bfgs_update(descents.covariance, step, rise)
    straight = xp.any(step != 0, axis=0) & (dot(step, rise) <= 0)
    length = xp.where(straight, _LONGER * descents.length, xp.minimum(_LONGER * descents.length, 1))
    length = xp.where(better, length, _SHORTER * descents.length)
    eta = xp.where(better[None], trial, descents.eta)
    gradient = xp.where(better[None], gradient, descents.gradient)
    direction = xp.nan_to_num(-apply(covariance, gradient))
    # No step goes further than one of the population's sds.
    direction = direction / xp.maximum(xp.max(xp.abs(direction), axis=0, keepdims=True), 1)
    trial = eta + xp.clip(length[None] * direction, -1, 1)
    loss = xp.minimum(loss, descents.loss)
    descents = Descents(eta, loss, gradient, covariance, length, trial)
    return descents, _points(space, trial, centres, scatter)


def best_descent(space: Space, descents: Descents) -> tuple[Vectors, BySite]:
    best = namespace(descents.loss).argmin(descents.loss, axis=0)
    return chosen(descents.eta, best), chosen(descents.loss, best)


def descend(
    run: Backend,
    log_likelihood: LogLikelihood,
    starts: Points,
    precision: Matrices,
    centres: Vectors,
    scatter: Scatter,
    n_step: int,
) -> tuple[Vectors, BySite]:
    """The best eta that `n_step` evaluations from each start find at a site, and its loss."""
    descents, points = run(first_descents, starts, precision, centres, scatter)
    for _ in range(n_step):
        found = log_likelihood.explore(points)
        descents, points = run(next_descents, descents, found, centres, scatter)
    return run(best_descent, descents)
