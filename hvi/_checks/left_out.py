"""What a fit would predict of each year of a site, had it not seen that year. No refit is needed.

The parameters have absorbed part of the fitted residuals. Measure them in their posterior sds, and
let a period's weighted loss have the gradient g and the curvature C. Without that period they move
by one Newton step:

    move = inv(I - C) g
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hvi._checks.series import ByDirection, ByRow, Series, in_order
from hvi._data.domain import SECONDS_PER_DAY, median_steps
from hvi._model_error.marginal import Level, features, heights
from hvi._model_error.residuals import Residuals
from hvi._problem.problem import HybridProblem
from hvi._problem.weights import weights_at

_YEAR = 365.25 * SECONDS_PER_DAY
# A series is cut into years, but into so many periods at the least and at the most. Half a record
# is much less than a fit has seen, and an eighth is next to nothing.
_FEWEST_PERIODS = 3
MOST_PERIODS = 8
_UNDATED_PERIODS = 4
# The least precision that is left without a period. Where it holds nearly all that is known, the
# step would reach further than a line can be trusted.
_LEAST_LEFT = 0.2


class LeftOut(NamedTuple):
    """The period of each row of a stream, and the parameters' move without it."""

    period: Int[np.ndarray, "site obs"]
    moves: Float[np.ndarray, "site period direction"]

    def shift(self, change: ByDirection) -> ByRow:
        """That of values which change so along the directions, each without its own period."""
        return np.take_along_axis(change @ self.moves.mT, self.period[..., None], axis=2)[..., 0]


def _periods(series: Series, dated: bool) -> Int[np.ndarray, "site obs"]:
    """Of equal length, between each site's first and last observation. Other rows have -1."""
    clock = series.clock
    first = np.min(clock, axis=1, keepdims=True, where=series.seen, initial=np.inf)
    span = np.max(clock, axis=1, keepdims=True, where=series.seen, initial=-np.inf) - first
    years = np.clip(np.round(span / _YEAR), _FEWEST_PERIODS, MOST_PERIODS)
    count = years if dated else _UNDATED_PERIODS
    inside = (clock >= first) & (clock - first <= span) & (span > 0)
    return np.where(inside, np.minimum(count * (clock - first) / span, count - 1), -1).astype(int)


def _newton_steps(
    gradients: Float[np.ndarray, "site period direction"],
    curvatures: Float[np.ndarray, "site period direction direction"],
) -> Float[np.ndarray, "site period direction"]:
    """inv(I - C) g for each period."""
    # Differences can find more curvature than the posterior has. Then that counts as all there is.
    values, axes = np.linalg.eigh(curvatures.sum(axis=1, keepdims=True))
    precision = (axes * np.maximum(values, 1)[..., None, :]) @ axes.mT
    values, axes = np.linalg.eigh(precision - curvatures)
    along = (axes.mT @ gradients[..., None])[..., 0] / np.maximum(values, _LEAST_LEFT)
    return (axes @ along[..., None])[..., 0]


def left_out(
    prob: HybridProblem, at: Int[np.ndarray, " site"], streams: dict[str, Series], name: str
) -> LeftOut:
    """For the stream `name` at the fitted sites `at`. Others with its rows lose its periods too."""
    series = streams[name]
    dated = series.times is not None and prob.model.observations[name].clock is None
    period = _periods(series, dated)
    weights = weights_at(prob.built, prob.likelihood_weight, at, len(at))
    n_direction = series.change.shape[2]
    shape = len(at), max(period.max() + 1, 1), n_direction
    gradients = np.zeros(shape)
    curvatures = np.zeros((*shape, n_direction))
    for other, own in streams.items():
        if not np.array_equal(own.clock, series.clock, equal_nan=True):
            continue
        weighed = own.change if weights is None else weights[other][:, None, None] * own.change
        for k in range(shape[1]):
            inside = (weighed * (period == k)[..., None]).mT
            gradients[:, k] += (inside @ own.slope[..., None])[..., 0]
            curvatures[:, k] += inside @ own.bend
    # Without effects of their own, sites are where the network puts them, whatever they lose.
    free = np.arange(n_direction) >= (0 if prob.model.guide.locates_sites else series.n_own)
    curvatures = np.nan_to_num(0.5 * (curvatures + curvatures.mT)) * np.outer(free, free)
    moves = _newton_steps(np.nan_to_num(free * gradients), curvatures)
    return LeftOut(np.maximum(period, 0), moves.astype(series.change.dtype))


def _features(series: Series, level: Level) -> Float[np.ndarray, "site obs feature"]:
    """Each row's, from its neighbours in time, whether or not those are observed."""
    order = np.argsort(series.clock, axis=1, kind="stable")
    y = np.where(np.isnan(series.clock), np.nan, series.y)
    y = np.pad(in_order(y, order), ((0, 0), (1, 1)), constant_values=np.nan)
    each = heights(y, Level(level.mean[:, None], level.sd[:, None]))
    read = np.asarray(features(each[..., :-2], each[..., 1:-1], each[..., 2:]))
    return in_order(np.moveaxis(read, 0, -1), np.argsort(order, axis=1))


def _steps(series: Series) -> Float[np.ndarray, " site"]:
    """Each site's median time from one row to the next, or NaN."""
    if series.times is None:
        return np.full(len(series.seen), np.nan)
    steps = np.diff(np.sort(series.clock, axis=1), axis=1)
    return median_steps(np.where(steps > 0, steps, np.nan))


def residuals_of(series: Series, without: LeftOut) -> Residuals:
    """Those of a series that has standardised ones."""
    z = series.standardised
    assert z is not None
    count = series.seen.sum(axis=1)
    y = np.where(series.seen, series.y, 0)
    mean = y.sum(axis=1) / np.maximum(count, 1).astype(y.dtype)
    squares = np.sum((y - mean[:, None]) ** 2, axis=1, where=series.seen)
    sd = np.sqrt(squares / np.maximum(count, 1).astype(y.dtype))
    order = series.order
    by_row = (
        np.where(series.seen, series.clock, 0),
        z.centre + without.shift(z.change),
        z.drawn,
        z.replicated,
        z.censored,
        _features(series, Level(mean, sd)),
    )
    return Residuals(count, _steps(series), mean, sd, *(in_order(a, order) for a in by_row))
