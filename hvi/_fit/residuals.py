"""Noticing that the covariates do not explain the sites.

At a site whose posterior is right, the loss has no slope in the site's mean. The network cannot
meet every site's mean, and the slope that is left, in units of the posterior's sd, is the
distance to where the site's own observations would put it. If the covariates explain the sites,
that distance is just the noise, with a mean square of at most 1.
"""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Float

from hvi._data.batch import Batch, site_sample
from hvi._devices.placement import host, host_places
from hvi._errors import SiteVariationWarning, warn
from hvi._guide.guide import Guide
from hvi._guide.latents import SITES
from hvi._guide.state import Values
from hvi._jax.static import program
from hvi._model.parameters import Zeta
from hvi._objective.gradient import cotangent
from hvi._objective.loss import Objective
from hvi._predict.evaluate import Drawn, chunk_width, evaluate
from hvi._predict.selection import Chunk, select
from hvi._problem.problem import HybridProblem, values_of

_MOST_SITES, _LIMIT = 512, 2.0


@program()
def _sigma_points(guide: Guide, values: Values, batch: Batch) -> Zeta:
    """The points m ± sqrt(par) L e_j. A mean over them is exact for cubic functions."""
    n_M = len(guide.pars.M)
    eps = (np.sqrt(n_M) * np.hstack([np.eye(n_M), -np.eye(n_M)])).astype(guide.g.dtype)
    return guide.draw(values, batch, guide.noise(2 * n_M, len(batch.number), {SITES: eps}))[0]


def site_misfit(prob: HybridProblem, objective: Objective) -> Float[np.ndarray, " site"]:
    """For a sample of sites, the mean square of that distance over the site parameters.

    It is empty where it means nothing: for another loss, or where sites have their own centres.
    """
    guide, n_M = objective.guide, len(prob.model.pars.M)
    if guide.locates_sites or not objective.is_bound:
        return np.zeros(0)
    objective = dataclasses.replace(objective, places=host_places())
    selection = select(prob, i_sites=site_sample(prob.n_site, _MOST_SITES))
    values = host().put(values_of(prob))

    def sampler(chunk: Chunk) -> Drawn:
        return Drawn(_sigma_points(guide, values, host().put(chunk.batch.for_M)))

    misfits, weights = [], np.ones(2 * n_M, prob.model.dtype)
    for visit in evaluate(
        selection, objective, sampler, chunk_width(selection, objective, 2 * n_M)
    ):
        slope = cotangent(objective, visit.zeta, visit.batch, weights)[1].M
        up, down = np.split(np.asarray(visit.zeta.M, np.float64), 2, axis=1)
        with np.errstate(all="ignore"):
            L = (up - down) / (2 * np.sqrt(n_M))
            distance = np.sum(L * np.asarray(slope).mean(axis=1, keepdims=True), axis=0)
            misfits.append(np.mean(distance**2, axis=0)[: visit.chunk.n_site])
    return np.concatenate(misfits)


def warn_of_site_variation(prob: HybridProblem, objective: Objective) -> None:
    """Warn if a covariate-only fit leaves sites far from where their observations put them."""
    misfit = site_misfit(prob, objective)
    misfit = misfit[np.isfinite(misfit)]
    if len(misfit) and misfit.mean() > _LIMIT + 6 / np.sqrt(len(misfit)):
        warn(
            f"The covariates do not explain the sites: their own observations put them "
            f"{np.sqrt(misfit.mean()):.1f} posterior sds from the network's prediction, where "
            "about 1 is expected. Intervals will be too narrow. Use site effects, "
            "approx=hvi.SiteEffectsApproximation(), or check that y_sd is not too small.",
            SiteVariationWarning,
        )
