"""The search for each site's mode, by Newton steps that must lower its loss.

A site's loss is minus its log likelihood, plus |eta|**2 / 2 for its own effects. Curvature comes
from differences of gradients, since ODE solvers and host models have no Hessian. Gradients only
propose: whether a step is taken is decided by values.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hvi._jax.arrays import namespace
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, frame_of
from hvi._sites.settings import Space
from hvi._sites.stacks import (
    Matrices,
    Vectors,
    diagonal_matrix,
    eigen,
    flip,
    inverse,
    invert_lower,
    symmetrised,
    times,
)
from hvi._sites.work import Backend, ByPoint, BySite, Evaluation, LogLikelihood, Points, chosen


class Modes(NamedTuple):
    """Where the search stands at each site.

    Attributes:
        u: The best point so far.
        frame: Its columns are the steps of the latest differences.
        tilt: The slope of the volume around u, in the coordinates that sites share.
        loss: That at u. It is infinite where no point has been finite.
        gain: How much the latest step lowered it.
    """

    u: Vectors
    frame: Matrices
    tilt: Vectors
    loss: BySite
    gain: BySite

    @staticmethod
    def at(u: Vectors) -> Modes:
        size, n_site = u.shape
        unknown = np.full(n_site, np.inf)
        return Modes(u, np.zeros((size, size, n_site)), np.zeros(u.shape), unknown, unknown)


def difference_points(
    space: Space, factors: Factors, modes: Modes, centres: Normals, scatter: Scatter
) -> tuple[Points, Matrices]:
    """Each site's u, then one posterior sd up each axis, and then down; and those steps."""
    xp = namespace(modes.u)
    settings = space.settings
    widths = space.widths(modes.u)
    least = diagonal_matrix(~space.own * (settings.least_shared_step * widths) ** 2)
    centres = centres._replace(covariance=centres.covariance + least)
    sites = Integrated(factors.precision, scatter.root)
    covariance = sites.posterior(factors.slope(centres.mean), centres).covariance
    # inv(inv(C) + inv(W)) is the lesser of the covariance C and the squared widths W.
    widest = diagonal_matrix(widths**2)
    covariance = times(widest, inverse(covariance + widest), covariance)
    covariance = 0.5 * (covariance + flip(covariance))
    covariance = covariance + settings.narrowing**2 * times(modes.frame, flip(modes.frame))
    frame = frame_of(space, Normals(modes.u, covariance))
    steps = xp.concatenate([0 * frame[:, :1], frame, -frame], axis=1)
    return (modes.u[:, None] + steps).astype(space.dtype), frame


def curvature(space: Space, found: Evaluation, frame: Matrices) -> Matrices:
    """Minus the Hessian of the log likelihood, with absolute eigenvalues in the site's own effects.

    Along each axis of the frame, the one-sided differences c are averaged with the weights
    1 / (1 + |c|). So a side that lies beyond a wall counts for nothing, however wild it is.
    """
    xp = namespace(found.u)
    size = len(space)
    whiten = invert_lower(frame)
    steps = times(whiten, found.u[:, 1:] - found.u[:, :1])
    falls = times(flip(frame), found.gradient[:, :1] - found.gradient[:, 1:])
    finite = xp.isfinite(found.value[1:])
    weights = finite / (1 + xp.abs((steps * falls).sum(axis=0)))
    total = weights[:size] + weights[size:]
    # Where neither side is finite, the steps must become shorter.
    blocked = diagonal_matrix(total == 0)
    up = (weights[:size] / xp.where(total == 0, 1, total))[None]
    down = (weights[size:] / xp.where(total == 0, 1, total))[None]
    step = up * steps[:, :size] - down * steps[:, size:] + blocked
    fall = up * falls[:, :size] - down * falls[:, size:] + blocked / space.settings.narrowing
    # Rounding has moved the points, so `step` is only near the identity.
    hessian = times(fall, flip(step), inverse(times(step, flip(step))))
    # A shared coordinate takes tiny steps, so its row is far more exact than its column.
    hessian = symmetrised(hessian, 1.0 * space.own)
    rows = np.flatnonzero(space.has_effect)
    if len(rows):
        values, axes = eigen(hessian[rows][:, rows])
        axes = times(np.eye(size)[:, rows, None], axes)
        hessian = hessian + times(axes * (xp.abs(values) - values)[None], flip(axes))
    return times(flip(whiten), hessian, whiten)


def volume_slope(space: Space, found: Evaluation) -> Vectors:
    """The slope of -sum_j log(c_j) / 2 in the shared coordinates, as in Laplace's approximation.

    c_j is the second difference of the loss along a site's own axis j, which is 1 where the step
    is one posterior sd. Without this term, an estimated noise would shrink to nothing wherever a
    site has as many effects as observations.
    """
    xp = namespace(found.u)
    size = len(space)
    up = np.s_[..., 1 : 1 + size, :]
    down = np.s_[..., 1 + size :, :]
    bend = 2 * found.value[:1] - found.value[up] - found.value[down]
    usable = space.own & xp.isfinite(bend)
    bend = xp.where(usable, bend, 0)
    slopes = 2 * found.gradient[:, :1] - found.gradient[up] - found.gradient[down]
    shares = usable * xp.sign(bend) / xp.maximum(xp.abs(bend), 1)
    return -0.5 * ~space.own * (slopes * shares[None]).sum(axis=1)


def newton_points(
    space: Space, found: Evaluation, frame: Matrices, centres: Vectors, scatter: Scatter
) -> tuple[Points, Matrices, Vectors]:
    """Points along each site's Newton step, from u itself on; the curvature; and the tilt."""
    xp = namespace(found.u)
    found = found.cleaned()
    u = found.u[:, 0]
    finite = xp.isfinite(found.value[:1])
    precision = xp.where(finite[None], curvature(space, found, frame), 0)
    slope = Factors.around(u, found.gradient[:, 0], precision).slope(centres)
    step = centres + Integrated(precision, scatter.root).effects(slope) - u
    step = xp.where(space.own & xp.isfinite(step), step, 0)
    size = xp.max(xp.abs(step) / space.widths(u), axis=0, keepdims=True)
    lengths = np.array([0, *space.settings.lengths])[:, None] / xp.maximum(size, 1)
    lengths = lengths / xp.maximum(lengths * size / space.settings.reach, 1)
    points = u[:, None] + step[:, None] * lengths[None]
    return points.astype(space.dtype), precision, volume_slope(space, found)


def losses_at(found: Evaluation, centres: Vectors, scatter: Scatter) -> ByPoint:
    """The loss at each cleaned point. `centres` has an axis for the points."""
    return scatter.neg_log_density(found.u - centres) - found.value


def best_step(
    space: Space,
    found: Evaluation,
    precision: Matrices,
    frame: Matrices,
    tilt: Vectors,
    centres: Vectors,
    scatter: Scatter,
) -> tuple[Factors, Modes]:
    """The best of the `newton_points`, and the factor that has the likelihood's slope there."""
    xp = namespace(found.u)
    found = found.cleaned()
    losses = losses_at(found, centres[:, None], scatter)
    best = xp.argmin(losses, axis=0)
    loss = chosen(losses, best)
    # What was rounded in the shared coordinates is put back.
    u = xp.where(space.own, chosen(found.u, best), centres)
    factors = Factors.around(u, chosen(found.gradient, best) + tilt, precision)
    gain = xp.where(xp.isfinite(loss), losses[0] - loss, 0)
    return factors, Modes(u, frame, tilt, loss, gain)


def newton_step(
    run: Backend,
    log_likelihood: LogLikelihood,
    factors: Factors,
    modes: Modes,
    centres: Normals,
    scatter: Scatter,
) -> tuple[Factors, Modes]:
    """One step of each site's own effects, with all that sites share held."""
    points, frame = run(difference_points, factors, modes, centres, scatter)
    found = log_likelihood(points)
    points, precision, tilt = run(newton_points, found, frame, centres.mean, scatter)
    found = log_likelihood.explore(points)
    return run(best_step, found, precision, frame, tilt, centres.mean, scatter)


def following_points(
    space: Space, factors: Factors, modes: Modes, centres: Vectors, others: Points, scatter: Scatter
) -> Points:
    """For each of the `others` as the site's centre: u as it would follow, and then u held."""
    xp = namespace(modes.u)
    moves = others - centres[:, None]
    response = Integrated(factors.precision, scatter.root).response()
    moves = xp.concatenate([times(response, moves), ~space.own[:, None] * moves], axis=1)
    return (modes.u[:, None] + moves).astype(space.dtype)


def best_following(
    space: Space, found: Evaluation, modes: Modes, others: Points, scatter: Scatter
) -> tuple[Points, ByPoint]:
    """The better of each pair of `following_points`, and its loss with the change of the volume."""
    xp = namespace(found.u)
    count = others.shape[1]
    found = found.cleaned()
    losses = losses_at(found, xp.concatenate([others, others], axis=1), scatter)
    follows = losses[:count] < losses[count:]
    u = xp.where(follows[None], found.u[:, :count], found.u[:, count:])
    u = xp.where(space.own[:, None], u, others)
    volume = (modes.tilt[:, None] * (u - modes.u[:, None])).sum(axis=0)
    return u, xp.minimum(losses[:count], losses[count:]) - volume


def follow(
    run: Backend,
    log_likelihood: LogLikelihood,
    factors: Factors,
    modes: Modes,
    centres: Vectors,
    others: Points,
    scatter: Scatter,
) -> tuple[Points, ByPoint]:
    """Where each site would lie if its centre were one of the `others`, and its loss there."""
    points = run(following_points, factors, modes, centres, others, scatter)
    return run(best_following, log_likelihood.explore(points), modes, others, scatter)


def laplace_losses(factors: Factors, modes: Modes, scatter: Scatter) -> BySite:
    """Minus each site's log evidence by Laplace's approximation: loss + log det(I + L'A L) / 2."""
    return modes.loss + Integrated(factors.precision, scatter.root).half_log_det
