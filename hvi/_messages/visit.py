"""A visit to some sites: draws from their posteriors, and the messages that those lead to.

The likelihood's gradients are regressed on the draws, and minus the slope is the message's
precision. With equal weights that is Gaussian variational inference by natural gradients (Khan and
Lin 2017). With importance weights it matches the moments of the site's exact posterior, by Stein's
identity, which is expectation propagation (Minka 2001). Where those degenerate, a power of them
leads to a posterior between the two (Minka 2004).

Updates are worked out in the frame in which the site's posterior is standard normal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from hvi._messages.algebra import Messages, Normals
from hvi._stacks import (
    Matrices,
    Vectors,
    apply,
    cholesky,
    diagonal,
    dot,
    eigen,
    eye_like,
    flip,
    inverse,
    invert_lower,
    outer,
    times,
)

Draws: TypeAlias = Float[np.ndarray, "coordinate draw site"]
ByDraw: TypeAlias = Float[np.ndarray, "draw site"]
BySite: TypeAlias = Float[np.ndarray, " site"]
# From draws to the same as they were rounded, their log likelihoods, and the gradients of those.
LogLikelihood: TypeAlias = Callable[[Draws], tuple[Draws, ByDraw, Draws]]

_RIDGE = 0.03  # in a direction that the draws hardly cover, the message stays
_MOST_NARROWING, _MOST_WIDENING, _MOST_MOVE = 2.0, 2.0, 2.0  # of a precision; in sds
_WIDER, _EFFECTIVE, _LEAST_POWER = 0.3, (0.2, 0.3), 1e-3
_AGREEMENT, _ROUGH = 2.5, 2.0  # in standard errors; where gradients and draws count alike
_LEASH = 1.0  # how far a site may stray from its pooled draws, in sds
_MOST_SURPRISE = 8.0  # how much more or less than its share one visit's draws can count
_ABYSS = 100.0, 30.0  # below the median draw: in nats, and in the best draw's lead over it
_TRIES, _FORGETTING = 3, 0.2


def antithetic_normals(rng: np.random.Generator, size: int, n_draw: int, n_site: int) -> Draws:
    """Standard normal draws in opposite pairs, of which any `size` in a row are orthogonal."""
    n_pair = -(-n_draw // 2)
    frame = min(size, n_pair)
    eps = rng.standard_normal((frame, size, -(-n_pair // frame), n_site))
    lengths = np.sqrt(np.einsum("ki...,ki...->k...", eps, eps))
    for k in range(frame):
        if k:
            eps[k] -= apply(flip(eps[:k]), apply(eps[:k], eps[k]))
        eps[k] /= np.sqrt(dot(eps[k], eps[k]))
    half = np.moveaxis(eps * lengths[:, None], 0, 2).reshape(size, -1, n_site)[:, :n_pair]
    return np.concatenate([half, -half], axis=1)[:, :n_draw]


class Sample(NamedTuple):
    """Draws at some sites, in the frame `u = mean + factor eps` of their posteriors.

    Attributes:
        log_ratio: The log of likelihood over message, up to a constant that makes its mean the
            expected log likelihood.
        log_thinning: The log of the posterior's density over that which the draws came from.
        residual: The gradient of `log_ratio` in `eps`.
        finite: Which draws the model gave finite results for. The others hold zeros.
    """

    n_global: int
    mean: Vectors
    factor: Matrices
    whiten: Matrices
    u: Draws
    eps: Draws
    gradient: Draws
    residual: Draws
    log_ratio: ByDraw
    log_thinning: ByDraw
    finite: Bool[np.ndarray, "draw site"]

    def weights(self, power: BySite | float = 1.0) -> tuple[ByDraw, BySite]:
        """Normalised weights, and their log mean. Power 0 is the Gaussian, and 1 the exact one."""
        log = np.where(self.finite, self.log_thinning + power * self.log_ratio, -np.inf)
        top = np.where(self.finite.any(axis=0), log.max(axis=0), 0)
        weights = np.exp(log - top)
        total = np.maximum(weights.sum(axis=0), 1e-300)
        return weights / total, top + np.log(total / len(log))

    def bound(self, weighted: bool) -> float:
        """The likelihood's part of the evidence lower bound, which importance weights tighten."""
        if weighted:
            return float(np.sum(self.weights()[1], where=self.finite.any(axis=0)))
        return float(np.sum(self.weights(0)[0] * self.log_ratio))


def _tamed(value: ByDraw, gradient: Draws) -> tuple[ByDraw, Draws]:
    """The log likelihood, falling only by its logarithm far below a site's usual draws.

    No posterior has mass there. But where errors are proportional to a prediction that decays, one
    such draw can have a gradient of 1e20, and the messages would never forget it. Draws that
    are not finite have the value -inf.
    """
    ordered = -np.sort(-value, axis=0)
    middle = ordered[np.isfinite(value).sum(axis=0) // 2, np.arange(value.shape[1])]
    depth = _ABYSS[0] + _ABYSS[1] * (ordered[0] - middle)
    beyond = np.maximum((middle - value) / depth, 1)
    return np.where(beyond > 1, middle - depth * (1 + np.log(beyond)), value), gradient / beyond


def draw(
    rng: np.random.Generator,
    log_likelihood: LogLikelihood,
    messages: Messages,
    posterior: Normals,
    n_draw: int,
    wider: BySite | float,
    n_global: int,
) -> Sample:
    """Run the model at draws from `posterior`; in the sites' part, `wider` by up to 1 step."""
    size, n_site = posterior.mean.shape
    factor = cholesky(posterior.covariance)
    whiten, n_own = invert_lower(factor), size - n_global
    noise = antithetic_normals(rng, size, n_draw, n_site)
    stretch = 1 + wider * _WIDER * min(1, np.sqrt(2 / n_own))
    thinning = n_own * np.log(stretch) - 0.5 * (stretch**2 - 1) * dot(*[noise[n_global:]] * 2)
    noise[n_global:] *= stretch
    u, value, gradient = log_likelihood(posterior.mean[:, None] + times(factor, noise))
    finite = np.isfinite(value) & np.isfinite(gradient).all(axis=0)
    value, gradient = _tamed(np.where(finite, value, -np.inf), gradient)
    if not finite.all():
        value, gradient = np.where(finite, value, 0), np.where(finite, gradient, 0)
    eps = times(whiten, u - posterior.mean[:, None])
    slope = apply(flip(factor), messages.slope(posterior.mean))[:, None]
    precision = times(flip(factor), messages.precision, factor)
    bend = times(precision, eps)
    log_message = dot(slope - 0.5 * bend, eps) + 0.5 * diagonal(precision).sum(axis=0)
    residual = times(flip(factor), gradient) - slope + bend
    frame = n_global, posterior.mean, factor, whiten
    return Sample(*frame, u, eps, gradient, residual, value - log_message, thinning, finite)


class Pool(NamedTuple):
    """What a site keeps of its draws: weighted moments of `u`, of the gradient `g` and of `s`.

    Attributes:
        s: The gradient of the log density that the weighted draws stood for when they were
            made. Whatever that was, its mean should be zero, and its covariance with u minus one.
        rough: The mean square of the residual gradient, in the frames of the visits.
        log_mass: The log of the mean importance weight.
        effective: The share of the draws that their importance weights leave.
        power: That of the importance weights. It is lowered until they leave enough.
        error: The variance of a pooled mean, relative to that of one draw.
        failures: How many visits in a row gave no finite draw.
        lost: The share of the latest draws that were not finite.
    """

    u: Vectors
    g: Vectors
    s: Vectors
    rough: Vectors
    uu: Matrices
    gu: Matrices
    su: Matrices
    log_mass: BySite
    effective: BySite
    power: BySite
    error: BySite
    failures: BySite
    lost: BySite

    @staticmethod
    def empty(size: int, n_site: int) -> Pool:
        vectors, (uu, gu) = np.zeros((4, size, n_site)), np.zeros((2, size, size, n_site))
        ones, zeros = np.ones((3, n_site)), np.zeros((2, n_site))
        matrices, log_mass = (uu, gu, gu - eye_like(gu)), np.full(n_site, np.nan)
        return Pool._make([*vectors, *matrices, log_mass, *ones, *zeros])

    def at(self, sites: slice) -> Pool:
        return Pool(*(a[..., sites] for a in self))

    @property
    def exact(self) -> Bool[np.ndarray, " site"]:
        """Where whole importance weights can be used."""
        return self.power == 1

    @property
    def failed(self) -> Bool[np.ndarray, " site"]:
        return self.failures >= _TRIES

    def merged(self, sample: Sample, share: float, weighted: bool) -> Pool:
        """With new draws, which count for `share` of the whole if their weights are as usual."""
        seen, effective, log_mass = sample.finite.any(axis=0), self.effective, self.log_mass
        weights, log_mean = sample.weights(weighted * (power := self.power))
        squares = np.maximum(np.sum(weights**2, axis=0), 1e-300)
        part = np.where(self.failures > 0, 1, np.full(seen.shape, share))
        s, su, rough = self.s, self.su, self.rough
        if weighted:
            effective = effective + 0.4 * seen * (1 / (len(weights) * squares) - effective)
            change = np.select(
                [effective < _EFFECTIVE[0], effective > _EFFECTIVE[1]], [0.7, 1.2], 1
            )
            power = np.clip(change * power, _LEAST_POWER, 1)
            # Normalising each visit's few weights on their own would bias the moments.
            before = np.where(np.isnan(log_mass) | ~self.exact, log_mean, log_mass)
            ratio = np.exp(
                np.clip(log_mean - before, -np.log(_MOST_SURPRISE), np.log(_MOST_SURPRISE))
            )
            growth = 1 - part + part * ratio
            part, log_mass = part * ratio / growth, np.where(seen, before + np.log(growth), np.nan)
        part = part * seen
        u, g = (np.einsum("kds,ds->ks", a, weights) for a in (sample.u, sample.gradient))
        du = sample.u - u[:, None]
        weighed, step = flip(du * weights), u - self.u

        def pooled(old: Matrices, draws: Draws, moved: Vectors) -> Matrices:
            new = times(draws, weighed) + (1 - part) * outer(moved, step)
            return (1 - part) * old + part * new

        if weighted:
            residual = self.power * sample.residual
            rough = rough + part * (np.einsum("kds,ds->ks", residual**2, weights) - rough)
            score = times(flip(sample.whiten), residual - sample.eps)
            mean = np.einsum("kds,ds->ks", score, weights)
            s, su = s + part * (mean - s), pooled(su, score, mean - s)
        return Pool(
            self.u + part * step,
            self.g + part * (g - self.g),
            s,
            rough,
            pooled(self.uu, du, step),
            pooled(self.gu, sample.gradient - g[:, None], g - self.g),
            su,
            log_mass,
            effective,
            power,
            (1 - part) ** 2 * self.error + part**2 * squares,
            np.where(seen, 0, self.failures + 1),
            self.lost + _FORGETTING * (1 - sample.finite.mean(axis=0) - self.lost),
        )


def _checked(
    cross: Matrices, pull: Vectors, pool: Pool, sample: Sample
) -> tuple[Matrices, Vectors]:
    """The residual's covariance with eps, and its mean; corrected by the draws' own moments.

    By Stein's identity these are the same, and the gradient's are mostly far less noisy. But they
    miss a steep wall, since few draws fall on it, and one draw on it outweighs all others. So the
    draws count where the two disagree, and the more, the rougher the residual is.
    """
    p, z = slice(sample.n_global), slice(sample.n_global, None)
    back, unit = flip(sample.factor), eye_like(cross)
    gaps = -times(back, pool.su + unit, flip(sample.whiten)), -apply(back, pool.s)
    # A wall mostly lies across one direction, so each coordinate is judged alone.
    squares = (gaps[0] ** 2 / (1 + unit))[z, z]
    square = np.max([diagonal(squares), squares.mean(axis=1), gaps[1][z] ** 2], axis=0)
    share = pool.rough / (pool.rough + _ROUGH)
    share[z] = np.maximum(share[z], 1 - _AGREEMENT**2 * pool.error / (square + 1e-300))
    rows = unit * share
    # A step in a global moves z along, so the gradient in z counts in its row too.
    along = flip(times(sample.whiten[z, z], sample.factor[z, p]))
    rows[p, z] = along * share[z] * (1 - share[p, None])
    return cross + times(rows, gaps[0]), pull + apply(rows, gaps[1])


def updated(
    messages: Messages, pool: Pool, sample: Sample, rate: BySite | float, weighted: bool
) -> Messages:
    """Messages that have moved by `rate` towards the pool's regression, as far as is safe."""
    factor, whiten = sample.factor, sample.whiten
    spread = times(whiten, pool.uu, flip(whiten))
    cross = times(flip(factor), pool.gu + times(messages.precision, pool.uu), flip(whiten))
    push = apply(flip(factor), pool.g - messages.slope(pool.u))
    cross, push = _checked(cross, push, pool, sample) if weighted else (cross, push)
    if weighted:  # slower while the pool's draws are few for its coordinates
        rate = rate / (1 + pool.error * (len(push) - sample.n_global))
    change = -times(cross, inverse(spread + _RIDGE * eye_like(spread)))
    # Each cross term is estimated twice. The globals' rows are far less noisy than the site's.
    noise = np.einsum("kds,kds,ds->ks", sample.residual, sample.residual, sample.finite) + 1e-300
    change = change * noise[None] / (noise[None] + noise[:, None])
    change = change + flip(change)
    push += apply(change, home := apply(whiten, pool.u - sample.mean))
    # A site that has far to go says little on how it will follow the globals. Carried along its
    # move, their slope can even turn round, as that of a noise level does.
    p, z = slice(sample.n_global), slice(sample.n_global, None)
    calm = 1 / np.maximum(dot(push[z], push[z]) / len(push[z]), 1)
    push[p] -= (1 - calm) * apply(flip(factor[z, p]), apply(flip(whiten[z, z]), push[z]))
    change[p, z] *= calm
    change[z, p] *= calm
    usable = (pool.failures == 0) & np.isfinite(change).all(axis=(0, 1))
    push, (growth, axes) = np.where(usable, push, 0), eigen(np.where(usable, rate * change, 0))
    allowed = np.clip(growth, 1 / _MOST_WIDENING - 1, _MOST_NARROWING - 1)
    damping = rate * np.divide(allowed, growth, out=np.ones_like(growth), where=growth != 0)
    move = np.clip(damping * apply(flip(axes), push) / (1 + allowed), -_MOST_MOVE, _MOST_MOVE)
    added, move = times(axes * allowed[None], flip(axes)), apply(axes, move)
    move = np.clip(move, home - _LEASH, home + _LEASH) if weighted else move
    move[p] = 0
    pushed = move + apply(added, move)
    pushed[p] += rate * push[p]
    added = times(flip(whiten), added, whiten)
    shift = messages.shift + apply(flip(whiten), pushed) + apply(added, sample.mean)
    both = zip((messages.precision + added, shift), messages, strict=True)
    usable &= np.isfinite(shift).all(axis=0)
    return Messages(*(np.where(pool.failed, 0, np.where(usable, new, old)) for new, old in both))


def floored(
    messages: Messages,
    centre: Vectors,
    part: slice,
    precision: Matrices,
    factor: Float[np.ndarray, "coordinate column"],
    least: float,
) -> Messages:
    """Messages whose `precision` in a `part` of u is at least `least`, in the frame of `factor`.

    A likelihood that is not log-concave can widen a prior. If it did so without bound, a slightly
    wider population would leave no posterior. The slope at `centre` is kept: that of the draws,
    since elsewhere it is extrapolated, and would drive the site further from them.
    """
    relative = times(flip(factor[..., None]), precision, factor[..., None])
    low = np.flatnonzero(np.isnan(diagonal(cholesky(relative - least * eye_like(relative)))[-1]))
    if not len(low):
        return messages
    values, axes = eigen(np.nan_to_num(relative[..., low]))
    back = times(np.linalg.pinv(factor).T[..., None], axes)
    added = times(back * np.maximum(least - values, 0)[None], flip(back))
    precision, shift = messages.precision.copy(), messages.shift.copy()
    precision[part, part, low] += added
    shift[part, low] += apply(added, centre[part, low])
    return Messages(precision, shift)
