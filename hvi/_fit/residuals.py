"""Noticing that the covariates do not explain the sites.

At a site whose posterior is right, the loss has no slope in the site's mean. The network cannot
meet every site's mean, and the slope that is left, in units of the posterior's sd, is the
distance to where the site's own observations would put it. If the covariates explain the sites,
that distance is just the noise, with a mean square of at most 1.
"""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hvi._devices.place import places_of
from hvi._errors import SiteVariationWarning
from hvi._objective.loss import Objective, Weights, Zeta, draw_sites, full_precision
from hvi._objective.seam import cotangent
from hvi._predict.draws import posterior_params
from hvi._predict.selection import select
from hvi._predict.shares import chunk_width
from hvi._problem.problem import HybridProblem

_MOST_SITES, _LIMIT = 512, 2.0


@functools.partial(jax.jit, static_argnums=0)
def _sigma_points(objective: Objective, params: Any, frozen: Any, rows: Any, xM: Any) -> Zeta:
    """The points m ± sqrt(par) L e_j. A mean over them is exact for cubic functions."""
    n_M, mu_P = len(objective.model.pars.M), params["q"]["mu_P"]
    eps = (np.sqrt(n_M) * np.hstack([np.eye(n_M), -np.eye(n_M)])).astype(mu_P.dtype)
    at = Zeta(
        jnp.broadcast_to(mu_P[:, None], (len(mu_P), 2 * n_M)),
        jnp.broadcast_to(eps[:, :, None], (*eps.shape, xM.shape[1])),
    )
    with full_precision():
        return at._replace(M=draw_sites(objective, params, frozen, rows, xM, None, at)[0])


def site_misfit(prob: HybridProblem, objective: Objective) -> np.ndarray:
    """For a sample of sites, the mean square of that distance over the site parameters."""
    objective = dataclasses.replace(objective, places=places_of(None))
    chosen = np.sort(np.random.default_rng(0).permutation(prob.n_site)[:_MOST_SITES])
    selection, dtype, n_M = select(prob, i_sites=chosen), prob.model.dtype, len(prob.model.pars.M)
    width, put, found = chunk_width(selection, objective, 2 * n_M), objective.places.M.put, []
    values = put((posterior_params(prob), prob.built.frozen))
    weights = Weights(np.ones(2 * n_M, dtype), np.ones(width, dtype))
    for chunk in selection.chunks(width, observed=True):
        zeta = _sigma_points(objective, *values, *put((chunk.rows, chunk.xM)))
        slope = cotangent(objective, *put((chunk.given, zeta, chunk.sites, weights)))[1].M
        up, down = np.split(np.asarray(zeta.M, np.float64), 2, axis=1)
        with np.errstate(all="ignore"):
            L = (up - down) / (2 * np.sqrt(n_M))
            distance = np.sum(L * np.asarray(slope).mean(axis=1, keepdims=True), axis=0)
            found.append(np.mean(distance**2, axis=0)[: chunk.count])
    return np.concatenate(found)


def warn_of_site_variation(prob: HybridProblem, objective: Objective) -> None:
    """Warn if a covariate-only fit leaves sites far from where their observations put them."""
    if prob.model.site_effects:
        return
    misfit = site_misfit(prob, objective)
    misfit = misfit[np.isfinite(misfit)]
    if len(misfit) and misfit.mean() > _LIMIT + 6 / np.sqrt(len(misfit)):
        warnings.warn(
            f"The covariates do not explain the sites: their own observations put them "
            f"{np.sqrt(misfit.mean()):.1f} posterior sds from the network's prediction, where "
            "about 1 is expected. Intervals will be too narrow. Use site effects, "
            "approx=hvi.SiteEffectsApproximation(), or check that y_sd is not too small.",
            SiteVariationWarning,
            stacklevel=3,
        )
