"""Errors that are not independent: noticing them, and weighting the likelihood for them.

A site's score is a sum over its observations. If the likelihood is right, the score's variance
equals the curvature. Where errors are correlated it is larger, and a weight of curvature over
variance gives the posterior the spread that the estimate really has: a sandwich estimate.

An observation's score is the likelihood's slope in its prediction, times the prediction's slope in
the parameters. So any likelihood has one. The variance of their sum is the long-run variance, cut
off by Geyer's (1992) initial monotone sequence. Observations count in the order of their rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import fft

from hvi._data.arrays import streams_of
from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import BY_SITE, Places, host_places
from hvi._devices.threads import n_core, side_by_side
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.state import Values
from hvi._jax.arrays import full_precision
from hvi._jax.loops import VECTOR
from hvi._jax.static import program
from hvi._jax.tuning import tile_options
from hvi._model.parameters import Zeta
from hvi._model.process import Result
from hvi._objective.loss import Objective, after_process, nLy_at_site
from hvi._objective.tiles import is_tiled
from hvi._predict.evaluate import Drawn, Visit, chunk_width, evaluate
from hvi._predict.selection import Chunk, select
from hvi._problem.model import Outputs
from hvi._problem.problem import HybridProblem, values_of
from hvi._types import Arrays

T = TypeVar("T")
_STEP = 0.5  # in posterior sds
_LEAST_SERIES, _MOST_SITES = 20, 64
_STRONG, _LEAST_WEIGHT = 0.5, 1e-4  # a correlation of neighbouring residuals


@program(2)
def _around(guide: Guide, n_step: int, values: Values, batch: Batch) -> Zeta:
    """The posterior's centre, a step up each of a site's first `n_step` axes, and one down."""
    steps = _STEP * np.eye(len(guide.pars.M), n_step, dtype=guide.g.dtype)
    eps = np.hstack([np.zeros((len(steps), 1), steps.dtype), steps, -steps])
    eps = np.pad(eps, ((0, 0), (0, -eps.shape[1] % VECTOR * (eps.shape[1] > VECTOR // 2))))
    return guide.draw(values, batch, guide.noise(eps.shape[1], len(batch.number), {SITES: eps}))[0]


def _residuals(objective: Objective, zeta: Zeta, batch: Batch, y: Result) -> Arrays:
    """By stream, (site, obs, point): predictions, and minus the log likelihood's slope in them."""

    def one_site(theta: Arrays, x: Arrays, y: Outputs, y_o: Arrays, *rest: Arrays) -> Arrays:
        own = {name: y.by_name[name].reshape(a.shape) for name, a in y_o.items()}
        slope = jax.grad(lambda y: nLy_at_site(objective.model, theta, x, y, y_o, *rest))(own)
        return {name: (own[name], slope[name]) for name in own}

    with full_precision():
        both = after_process(objective, one_site, zeta, batch, y)
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), both)


class _Series(NamedTuple):
    """One stream at some sites, with zeros where nothing is observed."""

    sites: slice
    seen: Float[np.ndarray, "obs 1 site"]
    y: Float[np.ndarray, "obs point site"]
    slope: Float[np.ndarray, "obs point site"]


def _of_series(
    fn: Callable[[_Series], T], prob: HybridProblem, places: Places, at: np.ndarray, n_step: int
) -> Iterator[T]:
    """`fn` of each stream at each chunk of the sites `at`."""
    objective = Objective(prob.model, Places(places.M.for_network, places.P.one))
    guide, selection = prob.model.guide, select(prob, i_sites=at)
    values = guide.put(values_of(prob), objective.places.M)
    sample = selection.chunk(0, 2).batch
    tiled = is_tiled(objective, sample, len(at) * (1 + 2 * n_step))
    options = tile_options() if tiled else {}
    compiled = objective.programs.jit(_residuals, objective, compiler_options=options)

    def sampler(chunk: Chunk) -> Drawn:
        batch = objective.places.M.put(chunk.batch.for_M, BY_SITE)
        return Drawn(_around(guide, n_step, values, batch))

    def of(visit: Visit) -> list[T]:
        with visit.naming_sites():
            both = jax.device_get(compiled(visit.zeta, visit.batch, visit.ahead()))
        results, count = [], visit.chunk.n_site
        for name, mask in visit.chunk.batch.mask.items():
            y, slope = (np.moveaxis(a[:count, :, : 1 + 2 * n_step], 0, -1) for a in both[name])
            seen = mask[:, None, :count] & np.isfinite((y + slope).sum(axis=1, keepdims=True))
            y, slope = (np.where(seen, a, 0) for a in (y, slope))
            results.append(fn(_Series(visit.chunk.part, seen.astype(float), y, slope)))
        return results

    visits = evaluate(
        selection, objective, sampler, chunk_width(selection, objective, 4 + 8 * n_step)
    )
    for _, results in side_by_side(of, visits, n_core() if tiled else 1):
        yield from results


def _centred(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return (values - values.sum(axis=0, dtype=float) / np.maximum(seen.sum(axis=0), 1)) * seen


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
    variance, rounding = 2 * pairs.sum(axis=0) - lagged[0], 1e-10 * lagged[0]
    return np.where(variance > rounding, variance, 0), 4 * np.sum(pairs > rounding, axis=0) - 1


def _sandwich(series: _Series) -> tuple[slice, Float[np.ndarray, "4 site"]]:
    """The score's variance, the curvature, the lags that the first took, and the observations."""
    sites, seen, y, slope = series
    change, bend = (np.subtract(*np.split(a[:, 1:], 2, axis=1)) for a in (y, slope))
    variance, lags = long_run_variance(_centred(slope[:, :1] * change, seen))
    count = seen.sum((0, 1))
    # Centring takes away the share of the series that the lags cover.
    variance /= 1 - np.clip(lags / np.maximum(count, 1), 0, 0.5)
    return sites, np.array([variance, np.sum(change * bend, (0, 1), float), lags, count])


def derived_weights(prob: HybridProblem, places: Places) -> Float[np.ndarray, " site"]:
    """Each fitted site's weight, at most 1. Short series borrow from the other sites."""
    variance, curvature, lags, count = sums = np.zeros((4, prob.n_site))
    every, n_step = np.arange(prob.n_site), len(prob.model.pars.M)
    for sites, own in _of_series(_sandwich, prob, places, every, n_step):
        sums[:, sites] += own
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
    for _, seen, _, slope in _of_series(lambda series: series, prob, host_places(), at, 0):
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
