"""Weighting the likelihood for errors that are not independent.

A site's score is a sum over its observations. If the likelihood is right, the score's variance
equals the curvature. Where errors are correlated it is larger, and a weight of curvature over
variance gives the posterior the spread that the estimate really has: a sandwich estimate.

An observation's score is the likelihood's slope in its prediction, times the prediction's slope in
the parameters. So any likelihood has one. The variance of their sum is the long-run variance, cut
off by Geyer's (1992) initial monotone sequence. Observations count in the order of their rows.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy import fft

from hvi._checks.series import Series, centred, of_series
from hvi._devices.hosts import Hosts
from hvi._devices.placement import Places
from hvi._problem.problem import HybridProblem

_LEAST_WEIGHT = 1e-4  # a series of ten thousand rows still counts as one observation


def long_run_variance(
    scores: Float[np.ndarray, "obs direction site"],
) -> tuple[Float[np.ndarray, " site"], Float[np.ndarray, " site"]]:
    """The variance of the sum over observations, summed over directions; and the lags it took."""
    size = fft.next_fast_len(2 * len(scores) + 2, real=True)
    waves = fft.rfft(scores, size, axis=0)
    power = np.einsum("fks,fks->fs", waves.real, waves.real)
    power += np.einsum("fks,fks->fs", waves.imag, waves.imag)
    lagged = fft.irfft(power, size, axis=0)[: len(scores) + len(scores) % 2]
    pairs = np.minimum.accumulate(np.maximum(lagged[::2] + lagged[1::2], 0), axis=0)
    # Late lags of a short series, and the sum of all lags of a centred one, are 0 but for rounding.
    variance = 2 * pairs.sum(axis=0) - lagged[0]
    rounding = 1e-10 * lagged[0]
    return np.where(variance > rounding, variance, 0), 4 * np.sum(pairs > rounding, axis=0) - 1


def _sandwich(series: Series) -> tuple[slice, Float[np.ndarray, "4 site"]]:
    """The score's variance, the curvature, the lags that the first took, and the observations."""
    sites, seen, y, slope = series
    change, bend = (np.subtract(*np.split(a[:, 1:], 2, axis=1)) for a in (y, slope))
    variance, lags = long_run_variance(centred(slope[:, :1] * change, seen))
    count = seen.sum((0, 1))
    # Centring takes away the share of the series that the lags cover.
    variance /= 1 - np.clip(lags / np.maximum(count, 1), 0, 0.5)
    return sites, np.array([variance, np.sum(change * bend, (0, 1), float), lags, count])


def derived_weights(prob: HybridProblem, places: Places) -> Float[np.ndarray, " site"]:
    """Each fitted site's weight, at most 1. Short series borrow from the other sites."""
    variance, curvature, lags, count = sums = np.zeros((4, prob.n_site))
    hosts = Hosts.of(places)
    here = np.flatnonzero(hosts.owns(np.arange(prob.n_site), prob.n_site))

    def measured() -> Iterator[tuple[Int[np.ndarray, " site"], Float[np.ndarray, "4 site"]]]:
        if len(here):
            for part, found in of_series(_sandwich, prob, places, here, len(prob.model.pars.M)):
                yield here[part], found

    for sites, found in hosts.pooled(measured):
        sums[:, sites] += found
    if not (known := (variance > 0) & (curvature > 0)).any():
        return np.ones(prob.n_site)
    ratio = variance[known] / curvature[known]
    noise = 2 * np.maximum(lags, 1)[known] / count[known]
    log_ratio = np.log(ratio)
    between = max(np.var(log_ratio) - noise.mean(), 0)
    inflation = np.full(prob.n_site, np.exp(log_ratio.mean()))
    inflation[known] *= np.exp((log_ratio - log_ratio.mean()) * between / (between + noise))
    inflation *= np.mean(np.minimum(ratio / inflation[known], 10))  # a mean of logs is too low
    return np.clip(1 / inflation, _LEAST_WEIGHT, 1)
