"""The search for each site's mode, by Newton steps that must lower its loss.

A site's loss is minus its log likelihood, plus |eta|**2 / 2 for its own effects. Curvature comes
from differences of gradients, since ODE solvers and host models have no Hessian. Gradients only
propose: whether a step is taken is decided by values.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hvi._jax.arrays import namespace
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, frame_of, inverse_frame
from hvi._sites.settings import Space
from hvi._sites.stacks import (
    Matrices,
    Vectors,
    apply,
    diagonal,
    diagonal_matrix,
    dot,
    eigen,
    flip,
    inverse,
    outer,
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
        smoothness: How far its gradients can be trusted, from 0 to 1.
        loss: That at u. It is infinite where no point has been finite.
        gain: How much the latest step lowered it.
    """

    u: Vectors
    frame: Matrices
    tilt: Vectors
    smoothness: BySite
    loss: BySite
    gain: BySite

    @staticmethod
    def at(u: Vectors) -> Modes:
        size, n_site = u.shape
        unknown = np.full(n_site, np.inf)
        frame = np.zeros((size, size, n_site))
        return Modes(u, frame, np.zeros(u.shape), np.ones(n_site), unknown, unknown)


def difference_points(
    space: Space, factors: Factors, modes: Modes, centres: Normals, scatter: Scatter
) -> tuple[Points, Matrices]:
    """Each site's u, then one posterior sd up each axis, and then down; and those steps.

    What sites share is far better known than one site could tell, and so short a step would
    measure only noise. There the step is the sd that one site alone would leave, within bounds.

    Such a step takes the site along, as the factor says. That was measured before the site's
    latest Newton step, so it counts by 1 / (1 + that step's gain).
    """
    xp = namespace(modes.u)
    settings = space.settings
    widths = space.widths(modes.u)
    shortest, longest = (share * widths for share in settings.shared_steps)
    alone = xp.clip(space.n_site * diagonal(centres.covariance), shortest**2, longest**2)
    added = ~space.own * xp.maximum(alone - diagonal(centres.covariance), 0)
    centres = centres._replace(covariance=centres.covariance + diagonal_matrix(added))
    outdated = xp.where(space.across, modes.gain, 0)
    sites = Integrated(factors.precision / (1 + outdated), scatter.root)
    covariance = sites.posterior(factors.slope(centres.mean), centres).covariance
    # inv(inv(C) + inv(W)) is the lesser of the covariance C and the squared widths W.
    widest = diagonal_matrix(widths**2)
    covariance = times(widest, inverse(covariance + widest), covariance)
    covariance = 0.5 * (covariance + flip(covariance))
    covariance = covariance + settings.narrowing**2 * times(modes.frame, flip(modes.frame))
    frame = frame_of(space, Normals(modes.u, covariance))
    steps = xp.concatenate([0 * frame[:, :1], frame, -frame], axis=1)
    return (modes.u[:, None] + steps).astype(space.dtype), frame


def _symmetric(space: Space, hessian: Matrices) -> Matrices:
    """The Hessian from its two estimates of each entry.

    A shared coordinate can take shorter steps, which leaves its row more exact than its column.
    But the row is spoilt where a site's own step crosses a kink, so it may not exceed the column.
    """
    xp = namespace(hessian)
    columns = xp.abs(hessian) * space.own[:, None]
    most = xp.where(space.across, columns + flip(columns), np.inf)
    return xp.clip(symmetrised(hessian, 1.0 * space.own), -most, most)


def curvature(space: Space, found: Evaluation, frame: Matrices) -> Matrices:
    """Minus the Hessian of the log likelihood, with absolute eigenvalues in the site's own effects.

    Along each axis of the frame, the gradient's one-sided differences c are averaged with weights
    1 / (1 + |c|). So a side that lies beyond a wall counts for nothing, however wild it is.
    """
    xp = namespace(found.u)
    size = len(space)
    whiten = inverse_frame(space, frame)
    steps = times(whiten, found.u[:, 1:] - found.u[:, :1])
    falls = times(flip(frame), found.gradient[:, :1] - found.gradient[:, 1:])
    finite = xp.isfinite(found.value[1:])
    weights = finite / (1 + xp.sqrt(dot(falls, falls)))
    total = weights[:size] + weights[size:]
    # Where neither side is finite, the steps must become shorter.
    blocked = diagonal_matrix(total == 0)
    up = (weights[:size] / xp.where(total == 0, 1, total))[None]
    down = (weights[size:] / xp.where(total == 0, 1, total))[None]
    step = up * steps[:, :size] - down * steps[:, size:] + blocked
    fall = up * falls[:, :size] - down * falls[:, size:] + blocked / space.settings.narrowing
    # Rounding has moved the points, so `step` is only near the identity.
    hessian = times(fall, flip(step), inverse(times(step, flip(step))))
    hessian = _symmetric(space, hessian)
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


def smoothness(space: Space, found: Evaluation) -> BySite:
    """From 1, where the gradients account for the values, to 0 where they are noise.

    An adaptive solver's gradient can be many times too large. For each step, the trapezoid rule's
    error e is taken relative to the change of the value. The better side of the worst axis counts,
    and the result is 1 / (1 + e**4), which falls faster than such a gradient grows.
    """
    xp = namespace(found.u)
    size = len(space)
    steps = found.u[:, 1:] - found.u[:, :1]
    promised = 0.5 * dot(found.gradient[:, 1:] + found.gradient[:, :1], steps)
    change = found.value[1:] - found.value[:1]
    error = xp.nan_to_num(xp.abs(promised - change) / (1 + xp.abs(change)))
    return 1 / (1 + xp.max(xp.minimum(error[:size], error[size:]), axis=0) ** 4)


def slope_by_values(space: Space, found: Evaluation, frame: Matrices) -> Vectors:
    """Central differences. Their tanh is taken, so that a wall on one side does not decide all."""
    xp = namespace(found.u)
    size = len(space)
    in_frame = xp.tanh(0.5 * xp.nan_to_num(found.value[1 : 1 + size] - found.value[1 + size :]))
    return apply(flip(inverse_frame(space, frame)), in_frame)


def newton_points(
    space: Space,
    found: Evaluation,
    former: Matrices,
    modes: Modes,
    centres: Vectors,
    scatter: Scatter,
) -> tuple[Points, Matrices, Modes]:
    """Points along each site's Newton step, from u on; the curvature; and what else was seen.

    Where gradients are noise, values give the slope. The `former` curvature in the site's own
    effects then stays. In the shared coordinates it is the square of the slope, whose sum over
    sites estimates the information (Berndt, Hall, Hall and Hausman 1974).
    """
    xp = namespace(found.u)
    frame = modes.frame
    found = found.cleaned()
    u = found.u[:, 0]
    finite = xp.isfinite(found.value[:1])
    # Noise is not seen in every sweep, so the trust that it took returns only by degrees.
    smooth = xp.minimum(smoothness(space, found), xp.sqrt(modes.smoothness))[None]
    shared_slope = ~space.own * found.gradient[:, 0]
    former = former * outer(space.own, space.own) + outer(shared_slope, shared_slope)
    # Far from the mode that square is vast, so even a small share of it would hold a global fast.
    share = xp.where(smooth > 0.5, 1, smooth)[None]
    precision = share * curvature(space, found, frame) + (1 - share) * former
    precision = xp.where(finite[None], precision, 0)
    slope = xp.where(smooth > 0.5, found.gradient[:, 0], slope_by_values(space, found, frame))
    slope = Factors.around(u, slope, precision).slope(centres)
    step = centres + Integrated(precision, scatter.root).effects(slope) - u
    step = xp.where(space.own & xp.isfinite(step), step, 0)
    size = xp.max(xp.abs(step) / space.widths(u), axis=0, keepdims=True)
    lengths = np.array([0, *space.settings.lengths])[:, None] / xp.maximum(size, 1)
    lengths = lengths / xp.maximum(lengths * size / space.settings.reach, 1)
    points = u[:, None] + step[:, None] * lengths[None]
    modes = modes._replace(tilt=volume_slope(space, found), smoothness=smooth[0])
    return points.astype(space.dtype), precision, modes


def losses_at(found: Evaluation, centres: Vectors, scatter: Scatter) -> ByPoint:
    """The loss at each cleaned point. `centres` has an axis for the points."""
    return scatter.neg_log_density(found.u - centres) - found.value


def best_step(
    space: Space,
    found: Evaluation,
    precision: Matrices,
    modes: Modes,
    centres: Vectors,
    scatter: Scatter,
) -> tuple[Factors, Modes]:
    """The best of the `newton_points`, and the factor that has the likelihood's slope there.

    That slope promises a further gain. It is believed only in the ratio of this step's gain to what
    was promised for it. At a ratio of zero, the factor has its mode at the point itself.
    """
    xp = namespace(found.u)
    found = found.cleaned()
    losses = losses_at(found, centres[:, None], scatter)
    best = xp.argmin(losses, axis=0)
    loss = chosen(losses, best)
    # What was rounded in the shared coordinates is put back.
    u = xp.where(space.own, chosen(found.u, best), centres)
    gain = xp.where(xp.isfinite(loss), losses[0] - loss, 0)
    own_precision = times(flip(scatter.whiten), scatter.whiten)
    first_slope = found.gradient[:, 0] - apply(own_precision, found.u[:, 0] - centres)
    along = apply(flip(Integrated(precision, scatter.root).root), first_slope)
    trust = xp.clip(xp.nan_to_num(2 * gain / dot(along, along)), 0, 1)
    slope = chosen(found.gradient, best)
    unused = space.own * (slope - apply(own_precision, u - centres))
    slope = xp.where(xp.isfinite(loss)[None], slope - (1 - trust)[None] * unused + modes.tilt, 0)
    return Factors.around(u, slope, precision), modes._replace(u=u, loss=loss, gain=gain)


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
    arguments = found, factors.precision, modes._replace(frame=frame), centres.mean, scatter
    points, precision, modes = run(newton_points, *arguments)
    found = log_likelihood.explore(points)
    return run(best_step, found, precision, modes, centres.mean, scatter)


def following_points(
    space: Space, factors: Factors, modes: Modes, centres: Vectors, others: Points, scatter: Scatter
) -> Points:
    """For each of the `others` as the site's centre: u as it would follow, and then u held."""
    xp = namespace(modes.u)
    moves = others - centres[:, None]
    response = Integrated(factors.precision, scatter.root).response()
    moves = xp.concatenate([times(response, moves), ~space.own[:, None] * moves], axis=1)
    return (modes.u[:, None] + moves).astype(space.dtype)


def _better_half(found: Evaluation, others: Points, scatter: Scatter) -> tuple[Evaluation, ByPoint]:
    """Each of the `others` has a point in both halves of `found`. The better, and its loss."""
    xp = namespace(found.u)
    count = others.shape[1]
    found = found.cleaned()
    losses = losses_at(found, xp.concatenate([others, others], axis=1), scatter)
    first = losses[:count] < losses[count:]
    better = (xp.where(first, a[..., :count, :], a[..., count:, :]) for a in found)
    return Evaluation(*better), xp.minimum(losses[:count], losses[count:])


def corrected_points(
    space: Space, found: Evaluation, precision: Matrices, others: Points, scatter: Scatter
) -> Points:
    """The better of each pair after a Newton step with the present curvature, and then without."""
    found = _better_half(found, others, scatter)[0]
    root = Integrated(precision, scatter.root).root
    slope = found.gradient - times(flip(scatter.whiten), scatter.whiten, found.u - others)
    step = times(root, times(flip(root), slope))
    xp = namespace(step)
    size = xp.max(xp.abs(step) / space.widths(others[:, 0])[:, None], axis=0, keepdims=True)
    step = step / xp.maximum(size, 1)
    return xp.concatenate([found.u + step, found.u], axis=1).astype(space.dtype)


def best_following(
    space: Space, found: Evaluation, modes: Modes, others: Points, scatter: Scatter
) -> tuple[Points, ByPoint]:
    """The better of each pair of points, and its loss with the change of the volume."""
    found, losses = _better_half(found, others, scatter)
    u = namespace(losses).where(space.own[:, None], found.u, others)
    return u, losses - (modes.tilt[:, None] * (u - modes.u[:, None])).sum(axis=0)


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
    found = log_likelihood.explore(run(following_points, factors, modes, centres, others, scatter))
    if len(set(run.space.has_effect)) > 1:
        # A move of a shared coordinate takes a site along a valley, which may be curved.
        points = run(corrected_points, found, factors.precision, others, scatter)
        found = log_likelihood.explore(points)
    return run(best_following, found, modes, others, scatter)


def _cleaned_losses(space: Space, found: Evaluation, centres: Vectors, scatter: Scatter) -> ByPoint:
    return losses_at(found.cleaned(), centres[:, None], scatter)


def losses_of(
    run: Backend, log_likelihood: LogLikelihood, u: Points, centres: Vectors, scatter: Scatter
) -> ByPoint:
    """The loss at each of these points, which is infinite where the model fails."""
    found = log_likelihood.explore(u.astype(run.space.dtype))
    return run(_cleaned_losses, found, centres, scatter)


def laplace_losses(factors: Factors, modes: Modes, scatter: Scatter) -> BySite:
    """Minus each site's log evidence by Laplace's approximation: loss + log det(I + L'A L) / 2."""
    return modes.loss + Integrated(factors.precision, scatter.root).half_log_det
