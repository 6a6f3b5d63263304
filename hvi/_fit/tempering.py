"""Errors that are not independent: noticing them, and weighting the likelihood for them.

A site's score is a sum over its observations. If the likelihood is right, the score's variance
equals the curvature. Where errors are correlated it is larger, and a weight of curvature over
variance gives the posterior the spread that the estimate really has: a sandwich estimate.

An observation's score is the likelihood's slope in its prediction, times the prediction's slope in
the parameters. So any likelihood has one. The variance of their sum is the long-run variance, cut
off by Geyer's (1992) initial monotone sequence. Observations count in the order of their rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import fft

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import BY_SITE, Places, host_places
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.state import Values
from hvi._jax.static import program
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._objective.gradient import on_one_device
from hvi._objective.loss import Objective, site_terms
from hvi._predict.evaluate import Drawn, chunk_width, evaluate
from hvi._predict.selection import Chunk, select
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Arrays

_STEP = 0.5  # in posterior sds
_LEAST_SERIES, _MOST_SITES = 20, 64
_STRONG, _LEAST_WEIGHT = 0.5, 1e-4  # a correlation of neighbouring residuals


@program(2)
def _around(guide: Guide, moved: bool, values: Values, batch: Batch) -> Zeta:
    """The posterior's centre; and if `moved`, a step up each of a site's axes, and one down."""
    steps = _STEP * np.eye(len(guide.pars.M), moved * len(guide.pars.M), dtype=guide.g.dtype)
    eps = np.hstack([np.zeros((len(steps), 1), steps.dtype), steps, -steps])
    return guide.draw(values, batch, guide.noise(eps.shape[1], len(batch.number), {SITES: eps}))[0]


@program()
def _residuals(objective: Objective, zeta: Zeta, batch: Batch, y: Result) -> tuple[Arrays, Arrays]:
    """Each stream's predictions, and the slope of minus the log likelihood in them."""
    model, batch = objective.model, batch._replace(tempering=None)
    y = model.run(zeta, batch, y).y.result
    slope = jax.grad(lambda y: site_terms(objective, zeta, batch, y).nLy.sum())(y)
    y, slope = model.outputs(y).by_name, model.outputs(slope).by_name
    return {name: y[name] for name in batch.mask}, {name: slope[name] for name in batch.mask}


class _Series(NamedTuple):
    """One stream at some sites, with zeros where nothing is observed."""

    sites: slice
    seen: Float[np.ndarray, "obs 1 site"]
    y: Float[np.ndarray, "obs point site"]
    slope: Float[np.ndarray, "obs point site"]


def _series(prob: HybridProblem, places: Places, at: np.ndarray, moved: bool) -> Iterator[_Series]:
    objective, selection = on_one_device(Objective(prob.model, places)), select(prob, i_sites=at)
    values, guide = objective.places.M.put(values_of(prob)), prob.model.guide

    def sampler(chunk: Chunk) -> Drawn:
        batch = objective.places.M.put(chunk.batch.for_M, BY_SITE)
        return Drawn(_around(guide, moved, values, batch))

    width = chunk_width(selection, objective, 4 + 8 * moved * len(guide.pars.M))
    for visit in evaluate(selection, objective, sampler, width):
        with visit.naming_sites():
            both = jax.device_get(_residuals(objective, visit.zeta, visit.batch, visit.ahead()))
        for name, mask in visit.chunk.batch.mask.items():
            seen = mask[:, None, : visit.chunk.n_site]
            y, slope = (a[name].reshape(len(mask), -1, width)[..., : seen.shape[2]] for a in both)
            usable = seen & np.isfinite(y + slope).all(axis=1, keepdims=True)
            y, slope = (np.where(usable, a, 0).astype(float) for a in (y, slope))
            yield _Series(visit.chunk.part, usable.astype(float), y, slope)


def _centred(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return (values - values.sum(axis=0) / np.maximum(seen.sum(axis=0), 1)) * seen


def long_run_variance(
    scores: Float[np.ndarray, "obs direction site"],
) -> tuple[Float[np.ndarray, " site"], Float[np.ndarray, " site"]]:
    """The variance of the sum over observations, summed over directions; and the lags it took."""
    size = fft.next_fast_len(2 * len(scores) + 2, real=True)
    power = np.sum(np.abs(fft.rfft(scores, size, axis=0)) ** 2, axis=1)
    lagged = fft.irfft(power, size, axis=0)[: len(scores) + len(scores) % 2]
    pairs = np.minimum.accumulate(np.maximum(lagged[::2] + lagged[1::2], 0), axis=0)
    return np.maximum(2 * pairs.sum(axis=0) - lagged[0], 0), 4 * np.sum(pairs > 0, axis=0) - 1


def derived_weights(prob: HybridProblem, places: Places) -> Float[np.ndarray, " site"]:
    """Each fitted site's weight, at most 1. Short series borrow from the other sites."""
    variance, curvature, lags, count = np.zeros((4, prob.n_site))
    for sites, seen, y, slope in _series(prob, places, np.arange(prob.n_site), True):
        change, bend = (np.subtract(*np.split(a[:, 1:], 2, axis=1)) for a in (y, slope))
        own, window = long_run_variance(_centred(slope[:, :1] * change, seen))
        # Centring takes away the share of the series that the window covers.
        variance[sites] += own / (1 - np.clip(window / np.maximum(seen.sum((0, 1)), 1), 0, 0.5))
        curvature[sites] += np.sum(change * bend, axis=(0, 1))
        lags[sites], count[sites] = lags[sites] + window, count[sites] + seen.sum((0, 1))
    if not (known := (variance > 0) & (curvature > 0)).any():
        return np.ones(prob.n_site)
    ratio, noise = variance[known] / curvature[known], 2 * np.maximum(lags, 1)[known] / count[known]
    log_ratio = np.log(ratio)
    between = max(np.var(log_ratio) - noise.mean(), 0)
    inflation = np.full(prob.n_site, np.exp(log_ratio.mean()))
    inflation[known] *= np.exp((log_ratio - log_ratio.mean()) * between / (between + noise))
    inflation *= np.mean(np.minimum(ratio / inflation[known], 10))  # a mean of logs is too low
    return np.clip(1 / inflation, _LEAST_WEIGHT, 1)


def autocorrelation(prob: HybridProblem) -> str | None:
    """What to tell the user, if neighbouring residuals are alike and the fit does not allow it."""
    longest = max(y.shape[1] for y in streams_of(prob.require_data().y_o).values())
    if prob.likelihood_weight != 1 or longest < _LEAST_SERIES:
        return None
    each, at = [np.zeros(0)], site_sample(prob.n_site, _MOST_SITES)
    for _, seen, _, slope in _series(prob, host_places(), at, False):
        # With the observed rows first, the neighbours are the next observations.
        order = np.argsort(-seen, axis=0, kind="stable")
        residual = np.take_along_axis(_centred(slope, seen), order, 0)[:, 0]
        total, long = np.sum(residual**2, axis=0), seen.sum((0, 1)) >= _LEAST_SERIES
        long &= seen[..., long].sum() > 0.5 * seen.sum()
        each.append((np.sum(residual[1:] * residual[:-1], axis=0) / (total + 1e-300))[long])
    medians = [np.median(one) for one in each if len(one)]
    if not medians or (rho := max(medians)) < _STRONG:
        return None
    return (
        f"Neighbouring residuals have a correlation of {rho:.2f}, which the likelihood ignores. So "
        f"each observation counts about {(1 + rho) / (1 - rho):.0f} times too much, and intervals "
        'are too narrow. Give the problem likelihood_weight="auto", or model the correlation with '
        "py=hvi.ar1_likelihood(...)."
    )
