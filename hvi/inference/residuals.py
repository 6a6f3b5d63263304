"""Noticing that the covariates do not explain the sites.

At a site whose posterior is right, the loss has no slope in the site's mean. The network cannot
meet every site's mean, and the slope that is left, in units of the posterior's sd, is the
distance to where the site's own observations would put it. If the covariates explain the sites,
that distance is just the noise, with a mean square of at most 1.
"""

import dataclasses
import warnings

import jax
import numpy as np

from hvi.devices.place import places_of
from hvi.errors import SiteVariationWarning
from hvi.inference.draws import Sampler
from hvi.inference.objective import Objective, Weights, Zeta
from hvi.inference.seam import cotangent
from hvi.inference.selection import select
from hvi.inference.shares import chunk_width
from hvi.model.problem import HybridProblem

_MOST_SITES, _DRAWS, _LIMIT = 512, 32, 2.0


def site_misfit(prob: HybridProblem, objective: Objective) -> np.ndarray:
    """For a sample of sites, the mean square of that distance over the site parameters."""
    objective = dataclasses.replace(objective, places=places_of(None))
    chosen = np.sort(np.random.default_rng(0).permutation(prob.n_site)[:_MOST_SITES])
    selection, dtype, found = select(prob, i_sites=chosen), prob.model.dtype, []
    width, sampler = chunk_width(selection, objective, _DRAWS), Sampler(0, prob, objective, _DRAWS)
    weights = Weights(np.ones(_DRAWS, dtype), np.ones(width, dtype))
    for chunk in selection.chunks(width, observed=True):
        zeta, eps = jax.device_get(sampler(chunk)[:2])
        slope = cotangent(
            objective, *objective.places.P.put((chunk.given, Zeta(*zeta), chunk.sites, weights))
        )
        # Regress on the noise: the intercepts are values at the mean, and zeta's slopes are L.
        noise = np.concatenate([np.broadcast_to(eps.P[..., None], (*eps.P.shape, width)), eps.M])
        design = np.concatenate([np.ones((1, _DRAWS, width)), noise]).T
        if design.shape[2] > _DRAWS - 4:
            design = design[..., [0, *range(-len(eps.M), 0)]]
        with np.errstate(all="ignore"):
            solver = np.linalg.pinv(design)
            at_mean = (solver @ np.asarray(slope[1].M).T)[:, :1]
            L = (solver @ zeta.M.T)[:, -len(eps.M) :]
            found.append(np.mean(np.sum(L * at_mean, axis=2) ** 2, axis=1)[: chunk.count])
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
