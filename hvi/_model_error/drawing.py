"""Drawing one stream's standardised errors in compiled code. Arrays end in (draw, site)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Bool, Float, Int, UInt32

from hvi._jax.random import normals_at
from hvi._model_error.learned import FURTHEST_SCORE, PooledErrors, SiteErrors
from hvi._model_error.marginal import Level, Marginal, Shape, features, heights
from hvi._model_error.through_time import Covariance, Lanes, Process, Rows, Terms
from hvi._model_error.variances import N_TERM
from hvi._types import Array, PyTree

T = TypeVar("T")
Seeds: TypeAlias = UInt32[Array, "2 a b"]

N_CARRIED = 6 + (N_TERM + 2) * N_TERM  # the numbers of one lane in a `Carried`
_ALIKE = 0.15  # a new site's donor is among about this share of them, to each side of its own size
_PRIOR_ROWS = 10.0  # a new site's level counts as much as its donor's, when it has so many rows
_SETTINGS, _OWN, _SHARED, _LAST_ROWS = range(4)  # the independent uses of a seed


class Timeline(NamedTuple):
    """A stream's rows in the order of time. The axis of draws has length 1, and that of sites may.

    Attributes:
        order: Which row comes at each place; None if they are in order.
        lags: The steps since the row before. They are 0 in a site's padding.
        stamps: A number for each date, by which sites share their noise.
        counted: The rows between the warm-up and the padding.
    """

    order: Int[Array, "row 1 site"] | None
    lags: Float[Array, "row 1 site"]
    stamps: UInt32[Array, "row 1 site"]
    counted: Bool[Array, "row 1 site"]


class Latest(NamedTuple):
    """Each site's last observations. A further row, with none, reaches the end of the series.

    Attributes:
        places: Theirs in the timeline.
        lags: The steps since the one before, or since the row before the series.
    """

    places: Int[Array, "row 1 site"]
    lags: Float[Array, "row 1 site"]
    seen: Bool[Array, "row 1 site"]


class Carried(NamedTuple):
    """A draw of each site's errors at one time, from which they go on.

    Attributes:
        variances: Those of the `Process`.
        terms: Its terms.
        covariance: Theirs, given the observations so far.
        height: That of the last prediction, or NaN.
    """

    size: Lanes
    level: Level
    variances: Float[Array, "1+term a b"]
    terms: Terms
    covariance: Covariance
    height: Float[Array, "2 a b"]


class Source(NamedTuple):
    """What the errors of one stream are drawn from.

    Attributes:
        own, shared: The seeds of each draw at each site, and at all of them.
        y: The predictions, in their rows.
    """

    timeline: Timeline
    own: Seeds
    shared: Seeds
    y: Rows

    def in_order(self, rows: Array) -> Array:
        order = self.timeline.order
        return rows if order is None else jnp.take_along_axis(rows, order, axis=0)

    def in_rows(self, ordered: Rows) -> Rows:
        order = self.timeline.order
        return ordered if order is None else jnp.take_along_axis(ordered, order.argsort(0), axis=0)


def _own_level(source: Source) -> tuple[Level, Lanes]:
    """That of each lane's predictions, and how many there are."""
    y = source.in_order(source.y)
    usable = source.timeline.counted & jnp.isfinite(y)
    count = jnp.maximum(usable.sum(axis=0), 1).astype(y.dtype)
    mean = jnp.where(usable, y, 0).sum(axis=0) / count
    return Level(mean, jnp.sqrt(jnp.where(usable, (y - mean[None]) ** 2, 0).sum(0) / count)), count


def begun(pooled: PooledErrors, sites: SiteErrors, source: Source) -> Carried:
    """Errors before a series. `sites` has its sites last.

    A new site takes the size and the variances of a fitted one whose predictions are about as
    large, which is drawn anew for each draw.
    """
    dtype = source.y.dtype
    donors = pooled.donors
    noise = normals_at(source.own, 0, 2 + len(pooled.scales), dtype.name, _SETTINGS)
    level, count = _own_level(source)
    n_donor = len(donors.size)
    magnitudes = Level(donors.mean, donors.sd).magnitude
    rank = jnp.sum(magnitudes[:, None, None] < level.magnitude[None], axis=0).astype(dtype)
    rank = jnp.abs(rank + _ALIKE * n_donor * noise[0])
    donor = jnp.clip(n_donor - jnp.abs(n_donor - rank), 0, n_donor - 1).astype(np.int32)
    n_pick = len(sites.picks)
    pick = jnp.minimum(n_pick * ndtr(noise[1]), n_pick - 1).astype(np.int32)

    is_new = jnp.isnan(sites.size)[None]
    share = count / (count + _PRIOR_ROWS)
    mean = share * level.mean + (1 - share) * donors.mean[donor]
    sd = share * level.sd + (1 - share) * donors.sd[donor]
    picked = jnp.where(is_new, donors.picks[donor, pick], jnp.take_along_axis(sites.picks, pick, 0))
    variances = pooled.candidates.T[:, picked.astype(np.int32)]
    common = normals_at(source.shared, 0, len(pooled.scales), dtype.name, _SETTINGS)
    return Carried(
        size=jnp.where(is_new, donors.size[donor], sites.size[None]),
        level=Level(
            jnp.where(is_new, mean, sites.mean[None]), jnp.where(is_new, sd, sites.sd[None])
        ),
        variances=variances,
        terms=jnp.sqrt(variances[1:]) * _mixed(pooled.shared[1:], noise[2:], common),
        covariance=Process(pooled.scales, variances).stationary,
        height=jnp.full((2, *count.shape), np.nan, dtype),
    )


def _mixed(shared: Float[Array, " term"], own: Terms, common: Terms) -> Terms:
    """Standard normal noise, of which sites have this share in common."""
    shared = shared[:, None, None]
    return jnp.sqrt(1 - shared) * own + jnp.sqrt(shared) * common


def _turned(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a.swapaxes(-2, -1), tree)


def _longer_axis_last(fn: PyTree) -> PyTree:
    """Run `fn(pooled, start, ...)` with the longer axis of lanes innermost, as suits a CPU."""

    @functools.wraps(fn)
    def turned(pooled: PooledErrors, start: Carried, *others: PyTree) -> PyTree:
        n_draw, n_site = start.size.shape
        if n_draw <= n_site:
            return fn(pooled, start, *others)
        return _turned(fn(pooled, *_turned((start, *others))))

    return turned


def _noise(pooled: PooledErrors, source: Source, place: Array, stamp: Array) -> Terms:
    size = len(pooled.shared)
    own = normals_at(source.own, place, size, source.y.dtype.name, _OWN)
    common = normals_at(source.shared, stamp, size, source.y.dtype.name, _SHARED)
    return _mixed(pooled.shared, own, common)


def _ahead(y: Rows) -> Rows:
    """The row after each. The last has none."""
    return jnp.concatenate([y[1:], jnp.full_like(y[:1], np.nan)])


def _walked(
    pooled: PooledErrors, start: Carried, source: Source, kept: Callable[[Lanes, Shape], T]
) -> tuple[T, Terms]:
    """What is `kept` of each row's free score and its shape, in order; and the last terms."""
    process = Process(pooled.scales, start.variances)
    y = source.in_order(source.y)

    def step(carry: tuple[Terms, Array, Array], row: PyTree) -> tuple[PyTree, T]:
        terms, before, now = carry
        place, lag, stamp, y_after = row
        after = heights(y_after, start.level)
        terms, score = process.step(terms, lag, _noise(pooled, source, place, stamp))
        return (terms, now, after), kept(score, pooled.marginal(features(before, now, after)))

    timeline = source.timeline
    first = start.terms, start.height, heights(y[0], start.level)
    rows = np.arange(len(y), dtype=np.uint32), timeline.lags, timeline.stamps, _ahead(y)
    last, each = jax.lax.scan(step, first, rows)
    return each, last[0]


@_longer_axis_last
def drawn(pooled: PooledErrors, start: Carried, source: Source) -> tuple[Rows, Terms]:
    """The errors at each row, and the terms after the last."""
    errors, terms = _walked(
        pooled, start, source, lambda score, shape: start.size * shape.error(score)
    )
    return source.in_rows(errors), terms


def _shapes(marginal: Marginal, level: Level, before: Rows, now: Rows, after: Rows) -> PyTree:
    level = Level(level.mean[None], level.sd[None])
    return marginal(features(*(heights(y, level) for y in (before, now, after))))


def _misses(observed: Rows, scores: Rows, censored: Array) -> Rows:
    """What free scores miss the observed ones by. One that is below its bound misses nothing."""
    misses = jnp.nan_to_num(jnp.clip(observed, -FURTHEST_SCORE, FURTHEST_SCORE) - scores)
    return jnp.where(censored, jnp.minimum(misses, 0), misses)


class Observed(NamedTuple):
    """Standardised residuals of observations, and where they are upper bounds."""

    residuals: Rows
    censored: Bool[Array, "row a b"]


@_longer_axis_last
def filled(pooled: PooledErrors, start: Carried, source: Source, observed: Observed) -> Rows:
    """The errors at each row, given those that are observed. The others are NaN."""
    process = Process(pooled.scales, start.variances)
    timeline = source.timeline
    residuals, censored = map(source.in_order, observed)
    scores, shape = _walked(pooled, start, source, lambda score, shape: (score, shape))[0]
    misses = _misses(shape.score(residuals / start.size[None]), scores, censored)
    scores += process.smoothed(timeline.lags, misses, timeline.counted & jnp.isfinite(residuals))
    return source.in_rows(start.size[None] * shape.error(scores))


@_longer_axis_last
def ended(
    pooled: PooledErrors, start: Carried, source: Source, latest: Latest, observed: Observed | None
) -> Carried:
    """The errors after the series, given the residuals that are `observed` at its `latest` rows."""
    process = Process(pooled.scales, start.variances)
    y = source.in_order(source.y)

    def y_at(places: Array) -> Rows:
        return jnp.take_along_axis(y, jnp.clip(places, 0, len(y) - 1), axis=0)

    def step(terms: Terms, row: tuple[Lanes, Terms]) -> tuple[Terms, Lanes]:
        return process.step(terms, *row)

    places = np.arange(len(latest.lags), dtype=np.uint32)[:, None, None]
    noise = normals_at(source.own[:, None], places, len(pooled.shared), y.dtype.name, _LAST_ROWS)
    terms, scores = jax.lax.scan(step, start.terms, (latest.lags, noise.swapaxes(0, 1)))
    misses: Rows = jnp.zeros_like(scores)
    seen = latest.seen
    if observed is not None:
        around = (y_at(latest.places + k) for k in (-1, 0, 1))
        shape = _shapes(pooled.marginal, start.level, *around)
        found = shape.score(observed.residuals / start.size[None])
        misses = _misses(found, scores, observed.censored)
        seen = seen & jnp.isfinite(observed.residuals)
    correction, covariance = process.filtered(start.covariance, latest.lags, misses, seen)[0]
    height = heights(y_at(latest.places[-1:])[0], start.level)
    return start._replace(terms=terms + correction, covariance=covariance, height=height)
