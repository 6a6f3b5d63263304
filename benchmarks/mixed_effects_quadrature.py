"""The exact fit of `sparse_mm` at too many sites for NUTS: maximum likelihood, by quadrature.

With so many sites the priors do not matter, and the posterior is normal around that maximum.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# log sigma; the means of log Vmax and log K, their slopes and their log sds; atanh(correlation)
_START = np.array([0, 2.3, 0.7, 0.3, -0.4, np.log(0.4), np.log(0.7), np.arctanh(0.5)])
_K_GRID = np.linspace(-5.5, 5.5, 45)  # in the sds of its effect
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(14)  # for log Vmax, around its mode
_NEWTON_STEPS = 7  # to that mode
_SCORING_STEPS = 3  # from the simulation's values, which lie within a few sds of the maximum
_SITES_AT_ONCE = 2000


def _log_evidence(values: Any, S: Any, y: Any, observed: Any, x: Any) -> Any:
    """One site's, but for a constant."""
    log_sigma, mean_V, mean_K, slope_V, slope_K, log_sd_V, log_sd_K, atanh_cor = values
    correlation = jnp.tanh(atanh_cor)
    variance = jnp.exp(2 * log_sd_V) * (1 - correlation**2)  # of log Vmax, given K

    def given_K(effect: Any) -> Any:
        K = jnp.exp(mean_K + slope_K * x + jnp.exp(log_sd_K) * effect)
        centre = mean_V + slope_V * x + correlation * jnp.exp(log_sd_V) * effect
        saturation = observed * S / (K + S) / jnp.exp(log_sigma)
        scaled = y / jnp.exp(log_sigma)
        square = saturation @ saturation
        product = saturation @ scaled
        mode = jnp.maximum(centre, jnp.log(jnp.maximum(product / square, 1e-3)))
        for _ in range(_NEWTON_STEPS):
            V = jnp.exp(mode)
            slope = V * (product - V * square)
            curvature = V**2 * square + jnp.maximum(-slope, 0) + 1 / variance
            mode += (slope - (mode - centre) / variance) / curvature
        mode, width = jax.lax.stop_gradient((mode, 1.1 / jnp.sqrt(curvature)))
        log_V = mode + width * _NODES
        squares = scaled @ scaled - 2 * jnp.exp(log_V) * product + jnp.exp(2 * log_V) * square
        squares += (log_V - centre) ** 2 / variance + effect**2 - _NODES**2
        return jax.nn.logsumexp(-squares / 2, b=width * _WEIGHTS)

    integral = jax.nn.logsumexp(jax.vmap(given_K)(_K_GRID))
    return integral - observed.sum() * log_sigma - jnp.log(variance) / 2


def exact_fit(c: Any) -> tuple[np.ndarray, np.ndarray]:
    """The globals and the population, as `hvi.summary` lists them; and the sd of each."""
    x = (c.xM[:, 0] - c.xM.mean()) / c.xM.std()
    data = np.nan_to_num(c.xP["S"], nan=1), np.nan_to_num(c.y), ~np.isnan(c.y), x

    @jax.jit
    def scores_at(values: Any, data: Any) -> Any:
        def of_site(site: Any) -> Any:
            return jax.grad(_log_evidence)(values, *site)

        return jax.lax.map(of_site, data, batch_size=_SITES_AT_ONCE)

    values = _START
    for _ in range(_SCORING_STEPS):
        with jax.enable_x64():
            scores = np.asarray(scores_at(values, data))
        covariance = np.linalg.inv(scores.T @ scores)
        values = values + covariance @ scores.sum(axis=0)
    sigma, *sds = np.exp(values[[0, 5, 6]])
    correlation = np.tanh(values[7])
    slopes = np.array([sigma, 1, 1, 1, 1, *sds, 1 - correlation**2])
    return np.array([sigma, *values[1:5], *sds, correlation]), slopes * np.sqrt(np.diag(covariance))
