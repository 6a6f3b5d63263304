"""Weighting the likelihood for errors that are not independent.

A site's score is a sum over its observations. If the likelihood is right, the score's variance
equals the curvature. Where errors are correlated it is larger, and a weight of curvature over
variance gives the posterior the spread that the estimate really has: a sandwich estimate.

An observation's score is the likelihood's slope in its prediction, times the prediction's slope in
the parameters. So any likelihood has one. The variance of their sum is the long-run variance, cut
off by Geyer's (1992) initial monotone sequence. That is a little too large even for white noise,
so a test with a fixed window first decides whether the weight is 1.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import fft, special

from hvi._checks.series import Series, centred, in_order, of_series, series_in
from hvi._devices.placement import Places
from hvi._problem.problem import HybridProblem
from hvi._problem.weights import ByStream, is_asked_for

BySite: TypeAlias = Float[np.ndarray, " site"]

_LEAST_WEIGHT = 1e-4  # a series of ten thousand rows still counts as one observation
_HARMLESS = 1.2  # an inflation of the variance that widens intervals by under a tenth
_FALSE_ALARMS = 1e-3  # the chance that a stream with just that inflation is weighted
_LOUDEST = 3.5  # in sds, the most that one site says of the others
# Of the positive part of a standard normal number.
_MEAN_EXCESS = (2 * np.pi) ** -0.5
_SD_OF_EXCESS = (0.5 - _MEAN_EXCESS**2) ** 0.5
_MOST_LEVERAGE = 10.0  # times its own estimate, the most that one site counts in the mean


def autocovariances(
    scores: Float[np.ndarray, "site obs direction"],
) -> Float[np.ndarray, "site lag"]:
    """The sums of products at each lag, over all directions. The number of lags is even."""
    n_row = scores.shape[1]
    size = fft.next_fast_len(2 * n_row + 2, real=True)
    waves = fft.rfft(scores.mT.astype(float), size)
    power = np.sum(waves.real**2 + waves.imag**2, axis=1)
    return fft.irfft(power, size)[:, : n_row + n_row % 2]


def long_run_variance(lagged: Float[np.ndarray, "site lag"]) -> tuple[BySite, BySite]:
    """The variance of the sum over observations, from `autocovariances`; and the lags it took."""
    pairs = np.minimum.accumulate(np.maximum(lagged[:, ::2] + lagged[:, 1::2], 0), axis=1)
    # Late lags of a short series, and the sum of all lags of a centred one, are 0 but for rounding.
    variance = 2 * pairs.sum(axis=1) - lagged[:, 0]
    rounding = 1e-6 * lagged[:, 0]
    n_lag = 4 * np.sum(pairs > rounding[:, None], axis=1) - 1
    return np.where(variance > rounding, variance, 0), n_lag


class _Sandwich(NamedTuple):
    """What the sites say along one kind of directions. Ratios are of variance to curvature.

    Attributes:
        ratio, n_lag: By `long_run_variance`. The ratio is NaN where there is none.
        windowed, degrees: By Bartlett's window; and the degrees of freedom of that estimate.
        correlated: The part of `windowed` that comes from correlation, and not from larger noise.
    """

    counts: BySite
    ratio: BySite
    n_lag: BySite
    windowed: BySite
    degrees: BySite
    correlated: BySite

    @staticmethod
    def of(series: Series, order: Int[np.ndarray, "site obs"], directions: slice) -> _Sandwich:
        count = series.seen.sum(axis=1)
        change = series.change[..., directions]
        scores = in_order(centred(series.slope[..., None] * change, series.seen), order)
        curvature = np.sum(change * series.bend[..., directions], axis=(1, 2), dtype=float)
        lagged = autocovariances(scores)
        variance, n_lag = long_run_variance(lagged)
        # Centring takes away the share of the series that the lags cover.
        variance /= 1 - np.clip(n_lag / np.maximum(count, 1), 0, 0.5)
        ratio = np.where((variance > 0) & (curvature > 0), variance / curvature, np.nan)

        width = np.ceil(np.cbrt(count))
        window = np.maximum(1 - np.arange(lagged.shape[1]) / width[:, None], 0)
        windowed = (2 * np.sum(window * lagged, axis=1) - lagged[:, 0]) / curvature
        # Where a few rows have most of the variance, only those count. For normal scores, all do.
        squares = np.sum(np.square(scores, dtype=float), axis=2)
        n_effective = np.minimum(3 * squares.sum(axis=1) ** 2 / np.sum(squares**2, axis=1), count)
        correlated = windowed / np.maximum(lagged[:, 0] / curvature, 1)
        return _Sandwich(count, ratio, n_lag, windowed, 1.5 * n_effective / width, correlated)

    def _is_inflated(self, known: Bool[np.ndarray, " site"]) -> Bool[np.ndarray, " site"]:
        """Of those that are `known`: all if they clearly are as a whole, or the clear ones.

        One site's curvature can be small by chance, as where its counts are nearly all zero. So a
        site alone is judged only by the correlation of its scores.
        """
        degrees = self.degrees[known]
        chances = special.chdtrc(degrees, degrees * self.windowed[known] / _HARMLESS)
        # Sites whose noise is overstated must not make up for the others, so only excess counts.
        excess = np.clip(-special.ndtri(chances), 0, _LOUDEST)
        of_all = special.ndtr((_MEAN_EXCESS - excess.mean()) * np.sqrt(len(excess)) / _SD_OF_EXCESS)
        alone = special.chdtrc(degrees, degrees * self.correlated[known] / _HARMLESS)
        return (of_all < _FALSE_ALARMS) | (alone < _FALSE_ALARMS / len(alone))

    def inflation(self) -> BySite:
        """Each site's ratio, or 1 if it may well be that. Short series borrow from the others."""
        inflation = np.ones(len(self.counts))
        known = np.flatnonzero(~np.isnan(self.ratio))
        if not len(known):
            return inflation
        inflated = self._is_inflated(known)
        if not inflated.any():
            return inflation
        at = known[inflated]
        ratio = self.ratio[at]
        noise = 2 * np.maximum(self.n_lag[at], 1) / self.counts[at]
        log_ratio = np.log(ratio)
        between = max(np.var(log_ratio) - noise.mean(), 0)
        typical = np.exp(log_ratio.mean())
        shrunk = typical * (ratio / typical) ** (between / (between + noise))
        bias = np.mean(np.minimum(ratio / shrunk, _MOST_LEVERAGE))  # a mean of logs is too low
        if inflated.all():
            inflation[:] = bias * typical
        inflation[at] = bias * shrunk
        # However alike they are, a site's observations are worth one, unless they say otherwise.
        return np.minimum(inflation, np.fmax(self.counts, self.ratio))


def weighted_streams(prob: HybridProblem) -> list[str]:
    """Those whose weights a fit derives: by default the series, and if it is asked to, all."""
    if is_asked_for(prob.likelihood_weight):
        return list(prob.model.observations)
    return series_in(prob) if prob.likelihood_weight == "auto" else []


def derived_weights(prob: HybridProblem, places: Places) -> ByStream:
    """Each fitted site's. They are low enough for its own parameters, and for the globals."""
    names = weighted_streams(prob)

    def measured(at: np.ndarray, streams: dict[str, Series]) -> tuple[np.ndarray, np.ndarray]:
        found = []
        for name in names:
            series = streams[name]
            order = series.order
            kinds = slice(series.n_own), slice(series.n_own, None)
            found.append([_Sandwich.of(series, order, directions) for directions in kinds])
        return at, np.array(found)

    sums = np.zeros((len(names), 2, len(_Sandwich._fields), prob.n_site))
    for at, found in of_series(measured, prob, places, np.arange(prob.n_site)):
        sums[..., at] = found
    weights = {name: np.ones(prob.n_site) for name in prob.model.observations}
    for name, kinds in zip(names, sums, strict=True):
        inflation = np.max([_Sandwich(*one).inflation() for one in kinds], axis=0)
        weights[name] = 1 / np.clip(inflation, 1, 1 / _LEAST_WEIGHT)
    return weights
