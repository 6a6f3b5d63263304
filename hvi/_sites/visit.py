"""A visit to a site: draws from its posterior, and the better factor that they lead to.

All is worked out in the frame u = mean + F eps, in which the site's posterior is standard normal.
With r = log(likelihood / factor), the importance weights exp(a r) turn the draws into those of a
target. At the power a = 1 that is the exact posterior, and matching its moments is expectation
propagation (Minka 2001). Where the weights would degenerate, a lower power gives a target that
lies among the draws (Minka 2004). A visit moves at most to its target, so it cannot run away, and
a wild draw gets no weight.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hvi._jax.arrays import namespace
from hvi._sites.factor import Factors, Integrated, Normals, Scatter, frame_of, inverse_frame
from hvi._sites.noise import Keys, balanced_normals
from hvi._sites.settings import Space
from hvi._sites.stacks import (
    Matrices,
    Vectors,
    apply,
    diagonal,
    dot,
    eye_like,
    flip,
    inverse,
    outer,
    symmetrised,
    times,
)
from hvi._sites.work import Backend, ByPoint, BySite, Evaluation, LogLikelihood, Points

_TINY = np.finfo(float).tiny


class Pace(NamedTuple):
    """What the course of the fit asks of a visit. Each is one number.

    Attributes:
        least_rate: The least share by which a visit changes a factor. Above 0, the factor keeps
            up with a likelihood that is still changing.
        whole: 1 where the likelihood is that of all the site's rows, and 0 for one window of them.
        stretched: 1 where the draws may be wider than the posterior, and else 0.
    """

    least_rate: np.ndarray
    whole: np.ndarray
    stretched: np.ndarray


class Tally(NamedTuple):
    """What a site remembers of its visits. Most are running means.

    Attributes:
        clock: The visits so far, where one that had to stop short counts in part.
        pooling: The variance of the factor, over that which a single visit would leave.
        noise: The mean square of a visit's change, in posterior sds.
        power: That of the importance weights.
        roughness: The mean outer product of the gradient of a r, as `roughness_of` gives it.
        gap: For each coordinate's mean and variance, the gradients' estimate less the draws' own.
        gap_square: The mean square of that.
        lost: The share of the draws that were not finite.
        loss: Minus the site's log evidence, as `pooled_by_evidence` gives it.
    """

    clock: BySite
    pooling: BySite
    noise: BySite
    power: BySite
    roughness: Matrices
    gap: Float[np.ndarray, "2 coordinate site"]
    gap_square: Float[np.ndarray, "2 coordinate site"]
    lost: BySite
    loss: BySite

    @staticmethod
    def empty(size: int, n_site: int) -> Tally:
        zeros = np.zeros(n_site)
        ones = np.ones(n_site)
        gaps = np.zeros((2, size, n_site))
        roughness = np.zeros((size, size, n_site))
        return Tally(zeros, ones, zeros, ones, roughness, gaps, gaps, zeros, zeros)

    def rate(self, space: Space) -> BySite:
        """The share by which the next visit changes the factor.

        It falls with the visits, so that their noise averages out. But it falls no further than
        the `tolerance` needs, since a factor that changes slowly lags behind the population.
        """
        xp = namespace(self.clock)
        settings = space.settings
        pooled = xp.maximum(self.clock - settings.burn_in, xp.minimum(self.clock, 1))
        by_visits = settings.forgetting / (pooled + settings.forgetting)
        return xp.maximum(by_visits, 1 / xp.maximum(self.noise / space.tolerance**2, 1))

    def memory(self, space: Space) -> BySite:
        """The next visit's share in what must be remembered, however fast the factor changes."""
        return space.settings.forgetting / (self.clock + space.settings.forgetting)

    def settled(self, space: Space) -> Bool[np.ndarray, " site"]:
        """Where a visit hardly changes the factor."""
        return (self.noise < space.tolerance**2) & (self.clock >= space.settings.least_visits)


class Proposal(NamedTuple):
    """What the draws came from.

    Attributes:
        mean, frame: The site's posterior.
        whiten: The frame's inverse.
        log_thinning: At each draw, the log of that density over the wider one that was drawn from.
        divergence: That of the posterior from the population, at the site's centre.
    """

    mean: Vectors
    frame: Matrices
    whiten: Matrices
    log_thinning: ByPoint
    divergence: BySite


class Sample(NamedTuple):
    """Draws in the frame of their posterior.

    Attributes:
        log_ratio: r, with the constant that makes its mean the expected log likelihood.
        residual: The gradient of r in `eps`.
    """

    eps: Points
    log_ratio: ByPoint
    residual: Points


class Moments(NamedTuple):
    """How a target differs from the standard normal: its mean, and its covariance less I."""

    mean: Vectors
    excess: Matrices

    def marginals(self) -> Float[np.ndarray, "2 coordinate site"]:
        return namespace(self.mean).stack([self.mean, diagonal(self.excess)])


def draw(
    space: Space,
    keys: Keys,
    factors: Factors,
    centres: Normals,
    scatter: Scatter,
    widening: BySite,
) -> tuple[Points, Proposal]:
    """Draws from each site's posterior, stretched in its own effects by the share `widening`."""
    xp = namespace(keys)
    sites = Integrated(factors.precision, scatter.root)
    slope = factors.slope(centres.mean)
    posterior = sites.posterior(slope, centres)
    frame = frame_of(space, posterior)
    noise = balanced_normals(keys, len(space), space.n_draw)
    n_own = sum(space.has_effect)
    # The weights' variance grows with n_own * stretch**2, so that product is held.
    most = space.settings.stretch * min(1, np.sqrt(2 / max(n_own, 1)))
    stretch = (1 + most * space.own * widening[None])[:, None]
    log_thinning = (xp.log(stretch) - 0.5 * (stretch**2 - 1) * noise**2).sum(axis=0)
    narrowed = (sites.root * sites.pulled).sum(axis=(0, 1))
    divergence = scatter.neg_log_density(sites.effects(slope)) + sites.half_log_det - 0.5 * narrowed
    points = posterior.mean[:, None] + times(frame, stretch * noise)
    whiten = inverse_frame(space, frame)
    proposal = Proposal(posterior.mean, frame, whiten, log_thinning, divergence)
    return points.astype(space.dtype), proposal


def sample_of(space: Space, found: Evaluation, factors: Factors, proposal: Proposal) -> Sample:
    found = found.cleaned()
    frame = proposal.frame
    eps = times(proposal.whiten, found.u - proposal.mean[:, None])
    slope = apply(flip(frame), factors.slope(proposal.mean))[:, None]
    precision = times(flip(frame), factors.precision, frame)
    bend = times(precision, eps)
    log_factor = dot(slope - 0.5 * bend, eps) + 0.5 * diagonal(precision).sum(axis=0)[None]
    residual = times(flip(frame), found.gradient) - slope + bend
    return Sample(eps, found.value - log_factor, residual)


def normalised(log_weights: ByPoint) -> tuple[ByPoint, BySite]:
    """Weights that sum to 1, or are all zero; and the log of their mean before that."""
    xp = namespace(log_weights)
    top = xp.max(log_weights, axis=0, keepdims=True)
    weights = xp.exp(log_weights - xp.where(xp.isfinite(top), top, 0))
    total = xp.maximum(weights.sum(axis=0, keepdims=True), _TINY)
    return weights / total, (top + xp.log(total / len(weights)))[0]


def power_for(log_ratio: ByPoint, log_thinning: ByPoint) -> BySite:
    """The highest, up to 1, at which no draw outweighs a typical one as much as all draws do.

    With m the median of r over the n draws that are finite: log thinning + a (r - m) <= log n.
    """
    xp = namespace(log_ratio)
    finite = xp.isfinite(log_ratio)
    rank = (log_ratio[None] > log_ratio[:, None]).sum(axis=1)
    upper_half = finite & (2 * rank <= finite.sum(axis=0, keepdims=True))
    median = xp.min(xp.where(upper_half, log_ratio, np.inf), axis=0, keepdims=True)
    lead = xp.where(finite, log_ratio - median, 0)
    room = np.log(len(log_ratio)) - xp.minimum(log_thinning, 0)
    return 1 / xp.maximum(xp.max(lead / room, axis=0), 1)


def _mean(values: Points, weights: ByPoint) -> Vectors:
    return (values * weights[None]).sum(axis=1)


def moments_by_values(eps: Points, weights: ByPoint, plain: ByPoint) -> Moments:
    """The weighted moments of the draws, less those under the `plain` weights of power 0.

    Where the factor is exact the two are the same, and no noise is left.
    """
    mean = _mean(eps, weights)
    excess = times(eps * (weights - plain)[None], flip(eps)) - outer(mean, mean)
    return Moments(mean - _mean(eps, plain), excess)


def moments_by_gradients(eps: Points, gradient: Points, weights: ByPoint) -> Moments:
    """By Stein's identity: E[eps] = E[g] and Cov(eps) - I = Cov(g, eps), where g = a grad r."""
    mean = _mean(gradient, weights)
    return Moments(mean, times((gradient - mean[:, None]) * weights[None], flip(eps)))


def roughness_of(space: Space, gradient: Points, weights: ByPoint, proposal: Proposal) -> Matrices:
    """E[g g'] in u, where g is taken about its mean along the coordinates that sites share.

    A factor's wrong slope is the same at all draws, so gradients measure it without noise. The
    draws' own moments err by a share of the posterior's sd, which in a shared coordinate is that
    of all sites together. A site that relied on them there could come to outweigh all the others.
    """
    varying = gradient - (~space.own * _mean(gradient, weights))[:, None]
    in_frame = times(varying * weights[None], flip(varying))
    return times(flip(proposal.whiten), in_frame, proposal.whiten)


def blended(
    space: Space, by_gradients: Moments, by_values: Moments, tally: Tally, proposal: Proposal
) -> Moments:
    """The two estimates, each weighted by its precision: values + inv(I + R / 2) (their gap).

    R is the roughness. Gradients are mostly far less noisy. But they miss a wall or a step, on
    which few draws fall, so R is raised where the two estimates have long disagreed.
    """
    xp = namespace(by_values.mean)
    settings = space.settings
    variance = xp.maximum(tally.gap_square - tally.gap**2, 0)
    # About the variance of the gap's running mean, over that of one visit's.
    pooling = tally.memory(space)[None, None]
    chance = settings.agreement**2 * variance * pooling + settings.tolerance**2
    doubt = space.own * xp.max(xp.maximum(tally.gap**2 * (1 - pooling) / chance - 1, 0), axis=0)
    # A step in a shared coordinate takes the site along, so its gradient has a part of the doubt.
    frame = proposal.frame
    along = times(proposal.whiten, space.own[:, None] * frame)
    noise = times(flip(frame), tally.roughness, frame) / settings.value_noise
    noise = noise + times(flip(along), doubt[:, None] * along)
    trust = inverse(eye_like(noise) + noise)
    mean = by_values.mean + apply(trust, by_gradients.mean - by_values.mean)
    excess = by_values.excess + times(trust, by_gradients.excess - by_values.excess)
    return Moments(mean, symmetrised(excess, diagonal(noise)))


def moved(
    space: Space, factors: Factors, proposal: Proposal, target: Moments, share: BySite
) -> tuple[Factors, BySite]:
    """The factors whose posteriors have gone `share` of the way to the target; and the share taken.

        mean = s m,      covariance = I + s X + s (1 - s) m m'

    That is the mixture of the old posterior and the target, so the visits' draws are pooled. The
    last term is left out in shared coordinates, where all sites' would add up.
    """
    xp = namespace(target.mean)
    square = times(target.excess, target.excess)
    largest = (square**2).sum(axis=(0, 1)) ** 0.25  # at least X's largest eigenvalue
    share = share / xp.maximum(share * largest / space.settings.most_change, 1)
    own = space.own * target.mean
    spread = target.excess + (1 - share)[None, None] * outer(own, own)
    precision = inverse(eye_like(spread) + share[None, None] * spread)
    whiten = proposal.whiten
    added = times(flip(whiten), precision - eye_like(precision), whiten)
    slope = apply(flip(whiten), apply(precision, share[None] * target.mean))
    change = Factors.around(proposal.mean, slope, added)
    usable = xp.isfinite(change.shift).all(axis=0)
    new_precision = factors.precision + xp.where(usable[None, None], change.precision, 0)
    new_shift = factors.shift + xp.where(usable[None], change.shift, 0)
    return Factors(new_precision, new_shift), xp.where(usable, share, 0)


def _mean_deviation(values: ByPoint) -> BySite:
    """Of the finite values, from their mean."""
    xp = namespace(values)
    finite = xp.isfinite(values)
    weights = finite / xp.maximum(finite.sum(axis=0, keepdims=True), 1)
    values = xp.where(finite, values, 0)
    return (weights * xp.abs(values - (weights * values).sum(axis=0, keepdims=True))).sum(axis=0)


def is_refuted(
    space: Space, offsets: Points, log_ratio: ByPoint, factors: Factors, mean: Vectors
) -> Bool[np.ndarray, " site"]:
    """Where the draws, at `mean + offsets`, fit far better without the factor's shared part.

        deviation(r) > refuting * (1 + deviation(r + log(factor / its own part)))

    One site's wild slope in a global would move the whole population, faster than visits mend it.
    """
    shared = np.flatnonzero(~space.own)
    twice_across = factors.precision[shared] * (1 + space.own)[None]
    slopes = factors.slope(mean)[shared, None] - 0.5 * times(twice_across, offsets)
    without = log_ratio + dot(slopes, offsets[shared])
    return _mean_deviation(log_ratio) > space.settings.refuting * (1 + _mean_deviation(without))


def own_part(space: Space, factors: Factors, mean: Vectors) -> Factors:
    """The factors with the shared coordinates held at `mean`."""
    precision = factors.precision * outer(space.own, space.own)
    return Factors.around(mean, space.own * factors.slope(mean), precision)


def _running(old: Vectors, new: Vectors, share: BySite) -> Vectors:
    return old + share.reshape(*[1] * (old.ndim - 1), -1) * (new - old)


def pooled_by_evidence(
    space: Space, tally: Tally, log_evidence: BySite, rate: BySite, exactness: BySite
) -> tuple[BySite, BySite]:
    """This visit's share among all visits, and their pooled log evidence.

        pooled Z = (1 - rate) earlier Z + rate Z,      share = rate Z / pooled Z

    Each visit's weights sum to 1. But one whose draws have met a heavy tail has found more
    evidence Z, and must count for more. Otherwise the tails would be too light at all sites alike.
    Evidence is compared only as far as the draws measure it: by their `exactness`, from 0 to 1.
    """
    xp = namespace(log_evidence)
    leeway = np.log(space.settings.evidence_ratio) * exactness * xp.minimum(tally.clock, 1)
    earlier = xp.clip(xp.nan_to_num(-tally.loss - log_evidence), -leeway, leeway)
    pooled = (1 - rate) * xp.exp(earlier) + rate
    return rate / pooled, log_evidence + xp.log(pooled)


def update(
    space: Space, found: Evaluation, factors: Factors, proposal: Proposal, tally: Tally, pace: Pace
) -> tuple[Factors, Tally]:
    """Each site's factor and tally, after these draws."""
    xp = namespace(found.u)
    eps, log_ratio, residual = sample_of(space, found, factors, proposal)
    finite = xp.isfinite(log_ratio)
    seen = finite.any(axis=0)
    rate = xp.maximum(tally.rate(space), pace.least_rate)
    # One window stands for all rows, so it is trusted only as far as the factor moves.
    power = xp.minimum(power_for(log_ratio, proposal.log_thinning), xp.maximum(rate, pace.whole))
    log_weights = proposal.log_thinning + power[None] * xp.where(finite, log_ratio, 0)
    weights = normalised(xp.where(finite, log_weights, -np.inf))[0]
    plain = normalised(proposal.log_thinning)[0]
    gradient = xp.where(weights[None] > 0, power[None, None] * residual, 0)
    by_values = moments_by_values(eps, weights, plain)
    by_gradients = moments_by_gradients(eps, gradient, weights)

    memory = tally.memory(space)
    roughness = roughness_of(space, gradient, weights, proposal)
    gap = by_gradients.marginals() - by_values.marginals()
    tally = tally._replace(
        pooling=(1 - rate) ** 2 * tally.pooling + rate**2,
        power=_running(tally.power, power, rate),
        roughness=_running(tally.roughness, roughness, rate),
        gap=_running(tally.gap, gap, memory),
        gap_square=_running(tally.gap_square, gap**2, memory),
        lost=_running(tally.lost, 1 - finite.mean(axis=0, dtype=float), rate),
    )
    target = blended(space, by_gradients, by_values, tally, proposal)
    log_evidence = normalised(proposal.log_thinning + log_ratio)[1] - proposal.divergence
    due, log_evidence = pooled_by_evidence(space, tally, log_evidence, rate, power * pace.whole)
    better, share = moved(space, factors, proposal, target, seen * xp.minimum(due / power, 1))
    if not all(space.has_effect):
        offsets = found.u - proposal.mean[:, None]
        refuted = is_refuted(space, offsets, log_ratio, factors, proposal.mean) & (pace.whole > 0)
        better = own_part(space, factors, proposal.mean).where(refuted, better)
    mean, variance = target.marginals()
    # In a coordinate that sites share, the errors of all add up.
    squares = np.where(space.own, 1, space.n_site) * (mean**2 + variance**2 / 4)
    noise = xp.max(xp.nan_to_num(squares), axis=0) / xp.maximum(power**2, _TINY**0.5)
    return better, tally._replace(
        clock=tally.clock + xp.where(seen, share * power / due, 1),
        noise=_running(tally.noise, seen * noise, memory),
        loss=-log_evidence,
    )


def visit(
    run: Backend,
    log_likelihood: LogLikelihood,
    keys: Keys,
    factors: Factors,
    tally: Tally,
    centres: Normals,
    scatter: Scatter,
    pace: Pace,
) -> tuple[Factors, Tally]:
    """Draw at each site, run its likelihood there, and improve its factor."""
    points, proposal = run(draw, keys, factors, centres, scatter, pace.stretched * tally.power)
    return run(update, log_likelihood(points), factors, proposal, tally, pace)
